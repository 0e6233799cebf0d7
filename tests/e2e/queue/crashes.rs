//! The real process is killed at each step boundary, and another takes over.

use longshore_tests::*;

const CREATING: [&str; 2] = ["--allow-image", GNU];

/// Gives the verdict. `meanwhile` runs while no worker does.
fn crash_and_resume(pool: &Pool, step: &str, job: &Value, meanwhile: impl FnOnce()) -> Value {
    println!("crash at {step}");
    let fault = format!("{step}@{}", job.text("/id"));
    let mut doomed = Worker::ready(pool.worker_command(&CREATING).env("LONGSHORE_FAULT", fault));
    pool.publish(job);
    assert_eq!(doomed.process.finish().code, None);
    meanwhile();

    let worker = pool.worker(&CREATING);
    let verdict = pool.next_result_bytes();
    if step == "published" {
        assert_eq!(pool.next_result_bytes(), verdict);
    }
    pool.assert_drained(worker);
    assert_eq!(pool.waiting("results"), 0);
    serde_json::from_slice(&verdict).unwrap()
}

#[test]
fn a_good_job_succeeds_and_once_filled_is_left_alone() {
    let pool = Pool::declared();
    for step in [
        "locked",
        "identified",
        "attempting",
        "executing",
        "copied",
        "decided",
        "sealed",
        "published",
    ] {
        let (tree, sandbox) = (Tree::small(), Sandbox::run(GNU, &[]));
        let (job, expected) =
            (job(&sandbox.name, &tree, "/app").with("transport", "exec"), tree.expected(0, 0));
        let verdict = crash_and_resume(&pool, step, &job, || {
            // A second copy could only fail, and would take the container with it.
            if ["decided", "sealed", "published"].contains(&step) {
                std::fs::remove_dir_all(tree.path()).unwrap();
            }
        });
        verdict.assert_succeeded();
        sandbox.listing("/app").assert_is(&expected);
    }
}

#[test]
fn a_failing_job_fails_and_loses_its_container() {
    let (pool, tree) = (Pool::declared(), Tree::empty());
    for step in ["identified", "attempting", "copied", "decided", "removed", "sealed", "published"]
    {
        let (sandbox, source) = (Sandbox::create(BARE, &[]), tree.place(step));
        let verdict = crash_and_resume(&pool, step, &job(&sandbox.name, &source, "/app"), || {
            // Once decided, the verdict stands though the job would now succeed.
            if ["decided", "removed", "sealed", "published"].contains(&step) {
                tree.directory(step);
            }
        });
        verdict.assert_failed("source_not_found", "removed");
        assert!(!sandbox.exists());
    }
}

#[test]
fn a_creating_job_ends_with_one_running_container() {
    let (pool, tree) = (Pool::declared(), Tree::small());
    for step in ["creating", "created", "recorded", "copied", "filled", "started", "decided"] {
        let (sandbox, mut first_id) = (Sandbox::reserve(), None);
        let job = job(&sandbox.name, &tree, "/app").with("create", json!({"image": GNU}));
        let verdict = crash_and_resume(&pool, step, &job, || {
            first_id = sandbox.exists().then(|| sandbox.inspect("{{.Id}}"))
        });
        verdict.assert_succeeded();
        sandbox.listing("/app").assert_is(&tree.expected(0, 0));
        let is_the_first = first_id.as_deref() == Some(verdict.text("/data/container/id"));
        assert_eq!(is_the_first, ["filled", "started", "decided"].contains(&step));
        let label = format!("label=longshore.job={}", job.text("/id"));
        assert_eq!(
            Engine::default().docker(&["ps", "-aq", "--filter", &label]).ok().lines().count(),
            1
        );
    }
}

#[test]
fn a_retry_survives_a_crash_on_either_side_of_its_republishing() {
    for step in ["retrying", "postponed"] {
        let rig = super::Rig::new();
        let job = rig.job();
        let mut doomed = Worker::ready(
            rig.worker_command(&[]).env("LONGSHORE_FAULT", format!("{step}@{}", job.text("/id"))),
        );
        rig.proxy.inject(UPLOAD, Fault::Refuse);
        rig.pool.publish(&job);
        assert_eq!(doomed.process.finish().code, None);
        rig.proxy.mend();
        let _worker = rig.worker(&[]);
        assert_eq!(rig.pool.result_of(&job)["data"]["attempt"], 2);
        rig.assert_filled();
    }
}

#[test]
fn a_job_that_kills_every_worker_is_lost_alone() {
    let rig = super::Rig::new();
    let bystander = Sandbox::run(BUSYBOX, &[]);
    let (poison, innocent) = (
        job(&rig.sandbox.name, rig.tree.place("src"), "/app"),
        job(&bystander.name, &rig.tree, "/app"),
    );
    let doomed = || {
        Worker::start(
            rig.worker_command(&[])
                .env("LONGSHORE_FAULT", format!("copied@{}", poison.text("/id"))),
        )
    };
    let mut first = doomed();
    rig.stall(&innocent);
    rig.pool.publish(&poison);
    assert_eq!(first.process.finish().code, None);
    rig.proxy.mend();
    for _ in 1..5 {
        assert_eq!(doomed().process.finish().code, None);
    }

    let _survivor = doomed();
    let verdict_of = |job| {
        wait_for("a verdict", || {
            rig.pool.status(job).map(|mut status| status["event"].take()).filter(Value::is_object)
        })
    };
    verdict_of(&poison).assert_failed("worker_lost", "removed");
    verdict_of(&innocent).assert_succeeded();
    assert!(!rig.sandbox.exists());
}
