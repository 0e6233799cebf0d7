//! Slots, backpressure and memory.

use std::collections::HashSet;

use longshore_tests::*;

use super::Rig;

fn publish_to_new_sandboxes(rig: &Rig, count: usize) -> Vec<Sandbox> {
    let tree = rig.tree.place("src");
    let publish = |_| {
        let sandbox = Sandbox::create(BARE, &[]);
        rig.pool.publish(&job(&sandbox.name, &tree, "/app"));
        sandbox
    };
    (0..count).map(publish).collect()
}

#[test]
fn concurrency_is_reached_and_never_exceeded() {
    let rig = Rig::new();
    let worker = rig.worker(&["--concurrency", "3"]);
    rig.proxy.inject(UPLOAD, Fault::HoldAfter(0));
    let _sandboxes = publish_to_new_sandboxes(&rig, 7);
    rig.proxy.wait_until_holding(3);
    assert_eq!((worker.metric("longshore_jobs_in_flight"), rig.pool.waiting("jobs")), (3., 4));
    assert_eq!(rig.proxy.requests(UPLOAD).len(), 3);
    rig.proxy.mend();
    for _ in 0..7 {
        rig.pool.next_result().assert_succeeded();
    }
    rig.pool.assert_drained(worker);
}

#[test]
fn the_bound_holds_across_a_reconnection() {
    let rig = Rig::new();
    let link = Proxy::to_broker(&rig.pool.url);
    let worker = rig.worker(&["--concurrency", "2", "--amqp-url", &link.address]);
    rig.proxy.inject(UPLOAD, Fault::HoldAfter(0));
    let _sandboxes = publish_to_new_sandboxes(&rig, 5);
    rig.proxy.wait_until_holding(2);
    link.cut_all();
    wait_until("a second connection", || {
        worker.process.stderr().matches("connected to the broker").count() == 2
    });
    wait_until("new deliveries", || rig.pool.amqp.depth(&rig.pool.queue("jobs")) == Some((3, 1)));
    assert_eq!(
        (worker.metric("longshore_jobs_in_flight"), rig.proxy.requests(UPLOAD).len()),
        (2., 2)
    );

    rig.proxy.mend();
    let mut verdicts = HashSet::new();
    while verdicts.len() < 5 {
        verdicts.insert(rig.pool.next_result_bytes());
    }
    assert_eq!(rig.proxy.requests(UPLOAD).len(), 5);
}

#[test]
fn two_workers_share_one_queue() {
    let rig = Rig::new();
    let _workers = [(); 2].map(|()| rig.worker(&["--concurrency", "1"]));
    rig.proxy.inject(UPLOAD, Fault::HoldAfter(0));
    let _sandboxes = publish_to_new_sandboxes(&rig, 4);
    rig.proxy.wait_until_holding(2);
    rig.proxy.mend();
    let verdicts: Vec<_> = (0..4).map(|_| rig.pool.next_result()).collect();
    let distinct = |pointer| {
        verdicts.iter().map(|verdict| verdict.text(pointer)).collect::<HashSet<_>>().len()
    };
    assert_eq!((distinct("/type"), distinct("/data/worker"), distinct("/subject")), (1, 2, 4));
}

#[test]
fn a_slow_engine_slows_the_walk_and_progress_says_so() {
    let rig = Rig::new();
    let (worker, progress) = (rig.worker(&[]), rig.pool.subscribe("progress"));
    rig.stall(&rig.job());
    let mut last = Value::Null;
    let stuck = wait_for("progress to stand still", || {
        let data = rig.pool.next_event(&progress)["data"].take();
        (std::mem::replace(&mut last, data["bytes"].clone()) == last && last != 0).then_some(data)
    });
    assert_eq!(
        (&stuck["total_files"], &stuck["total_bytes"]),
        (&json!(4), &json!((32 << 20) + 23))
    );
    assert!(stuck["bytes"].as_u64().unwrap() < 8 << 20, "{stuck}");
    rig.proxy.mend();
    rig.pool.next_result().assert_succeeded();
    assert!(worker.metric("longshore_backpressure_seconds_total") > 0.);
}

#[test]
#[cfg(target_os = "linux")]
fn a_file_of_2_gib_takes_less_than_64_mib() {
    let (pool, tree, sandbox) =
        (Pool::declared(), Tree::empty(), Sandbox::run(BUSYBOX, &["--volume", "/data"]));
    let worker = pool.worker(&[]);
    let (job, events) =
        (job(&sandbox.name, tree.hole("huge", 2 << 30), "/data"), pool.subscribe("*"));
    pool.publish(&job);
    // On a busy machine the copy outlasts one wait, so each sign of life starts another.
    while matches!(pool.next_event(&events).kind(), "started" | "progress") {}
    pool.result_of(&job).assert_succeeded();
    assert_eq!(sandbox.sh("stat -c %s /data/huge"), (2u64 << 30).to_string());
    assert!(worker.peak_memory_mib() < 64, "{} MiB", worker.peak_memory_mib());
}
