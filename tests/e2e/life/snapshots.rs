//! Snapshots from the command line, and a worker that dies while it takes one. The Python tests
//! cover what a snapshot holds, and `prepare`.

use longshore_tests::*;
use rustix::process::Signal;

use super::{CREATING, worker};

/// A sandbox whose root and overlay have changed.
fn parent(pool: &Pool, tree: &Tree) -> Sandbox {
    let sandbox = Sandbox::reserve();
    let job =
        job(&sandbox.name, tree, "/app").with_source("method", "overlay").with("id", "parent");
    let setup = json!([shell("echo root > /state; echo overlay > /app/state")]);
    pool.run(&job.with("create", json!({"image": BUSYBOX, "idle": true})).with("setup", setup))
        .assert_succeeded();
    sandbox
}

/// The containers, images and volumes that the pool has for snapshots.
fn parts(pool: &Pool) -> Vec<String> {
    let label = format!("label=longshore.pool={}", pool.name);
    let containers = Engine::default().docker(&["ps", "-af", &label, "--format", "{{.Names}}"]);
    let images =
        Engine::default().docker(&["images", "--format", "{{.Tag}}", "longshore-snapshot"]);
    let names = containers.ok().lines().chain(images.ok().lines()).map(str::to_owned);
    let all = names.chain(Engine::default().volumes_of(&pool.name));
    all.filter(|name| {
        name.ends_with(&format!(".{}", pool.name)) || name.starts_with("longshore-frozen-")
    })
    .collect()
}

#[test]
fn the_commands_take_list_use_and_remove_a_snapshot() {
    let (pool, tree, child) = (Pool::declared(), Tree::small(), Sandbox::reserve());
    let (worker, run) = (worker(&pool, &[]), |arguments: &[&str]| pool.command(arguments).run());
    let parent = parent(&pool, &tree);
    run(&["snapshot", &parent.name]).assert_exit(2, "with --container");
    let id = &run(&["snapshot", "parent", "--ttl", "2h"]).ok().to_owned();
    drop(parent);

    run(&["import", &child.name, "--snapshot", id]).assert_exit(2, "use `submit`");
    run(&["submit", &child.name, "--snapshot", &id[..12]]).assert_exit(1, "give its whole id");
    run(&["submit", &child.name, "--snapshot", id, "--prepare", "--no-start"])
        .assert_exit(2, "--prepare: needs a running container");
    run(&["submit", &child.name, "--id=child", "--snapshot", id]).ok();
    assert_eq!(run(&["exec", "child", "cat", "/state", "/app/state"]).ok(), "root\noverlay");
    run(&["snapshots"]).assert_exit(0, "1h59m left  1");
    run(&["doctor", "--allow-image", BUSYBOX]).assert_exit(0, "snapshots: 1 snapshot;");
    assert_eq!(worker.metric(r#"longshore_sandbox_snapshots{state="used"}"#), 1.);
    assert_eq!(worker.metric(r#"longshore_sandbox_snapshot_verdicts_total{result="taken"}"#), 1.);
    assert!(worker.metric("longshore_sandbox_snapshot_bytes") > 0.);

    run(&["snapshots", "remove", id]).assert_exit(0, "goes with the last sandbox");
    run(&["submit", &unique("late"), "--snapshot", id]).assert_exit(1, "snapshot_not_found");
    assert_eq!((child.sh("cat /app/state"), parts(&pool).len()), ("overlay".to_owned(), 3));
    run(&["release", "child"]).ok();
    worker.wait_for_metric(r#"longshore_sandbox_snapshot_removals_total{reason="removed"}"#, 1.);
    wait_until("the parts to go", || parts(&pool).is_empty());
    run(&["snapshots", "remove", id]).assert_exit(1, "has no snapshot");
}

/// The worker is killed just before each request, or just after it. Then either its job is run
/// again, or that is lost too.
#[test]
fn a_kill_at_any_step_leaves_the_sandbox_running_and_no_stray_part() {
    const STEPS: [&str; 6] =
        ["/pause", "/attach", "/unpause", "/images/load", "name=longshore-snapshot-", UPLOAD];
    let (pool, tree, engine) =
        (Pool::declared(), Tree::small(), Proxy::to_engine(&Engine::default()));
    let start =
        || Worker::ready(pool.worker_command(&CREATING).env("DOCKER_HOST", &engine.address));
    let mut worker = start();
    let sandbox = parent(&pool, &tree);
    for (index, step) in STEPS.into_iter().enumerate() {
        let job = json!({"id": unique("snapshot"), "container": sandbox.name, "snapshot": {}});
        engine.inject(step, Fault::HoldAfter(0));
        pool.publish(&job);
        engine.wait_until_holding(1);
        if step == "/attach" {
            let mut waiting = pool.command(&["exec", "parent", "true"]).start();
            wait_until("the call to be put off", || {
                worker.metric(r#"longshore_calls_total{code="snapshotting"}"#) > 0.
            });
            assert!(!waiting.has_ended());
        } else if step == UPLOAD {
            // The snapshot is not made yet, but its sandbox runs again.
            pool.command(&["exec", "parent", "true"]).run().ok();
        }
        worker.process.signal(Signal::STOP);
        if step != "/attach" && step != "/unpause" {
            engine.mend();
            engine.wait_until_holding(0);
        }
        worker.process.signal(Signal::KILL);
        worker.process.finish();
        engine.wait_until_holding(0);
        engine.mend();

        let is_lost = index % 2 == 1;
        if is_lost {
            wait_for("the job to come back", || pool.amqp.take(&pool.queue("jobs")));
        }
        worker = start();
        if !is_lost {
            let (verdict, child) = (pool.result_of(&job), Sandbox::reserve());
            let id = verdict.text("/data/snapshot_info/id");
            pool.command(&["submit", &child.name, "--snapshot", id]).run().ok();
            assert_eq!(child.sh("cat /state /app/state"), "root\noverlay", "{step}");
            pool.command(&["snapshots", "remove", id]).run().ok();
        }
        wait_until(step, || {
            sandbox.inspect("{{.State.Status}}") == "running" && parts(&pool).is_empty()
        });
    }
    assert_eq!(pool.command(&["snapshots", "--json"]).run().json(), json!([]));
}
