//! The broker or the engine is out of reach, and `/readyz` says so.

use longshore_tests::*;

use super::Rig;

#[test]
fn a_worker_may_start_before_its_broker_and_its_engine() {
    let rig = Rig::new();
    let link = Proxy::to_broker(&rig.pool.url);
    link.go_down();
    rig.proxy.go_down();
    let (worker, job) =
        (Worker::start(&mut rig.worker_command(&["--amqp-url", &link.address])), rig.job());
    rig.pool.publish(&job);
    worker.process.wait_until_it_says("waiting for the broker");
    worker.wait_until_not_ready("broker");
    assert_eq!(
        (
            worker.get("/healthz").0,
            worker.metric("longshore_broker_up"),
            worker.metric("longshore_engine_up")
        ),
        (200, 0., 0.)
    );

    link.mend();
    worker.wait_until_not_ready("engine");
    assert_eq!(rig.pool.amqp.depth(&rig.pool.queue("jobs")), Some((1, 0)));
    rig.proxy.mend();
    worker.wait_until_ready();
    rig.pool.result_of(&job).assert_succeeded();
}

#[test]
fn an_engine_outage_costs_no_attempt() {
    let rig = Rig::new();
    let (worker, job) = (rig.worker(&[]), rig.job());
    rig.stall(&job);
    rig.proxy.go_down();
    worker.wait_until_not_ready("engine");
    wait_until("the job to wait in the queue", || {
        rig.pool.amqp.depth(&rig.pool.queue("jobs")) == Some((1, 0))
    });
    rig.proxy.mend();
    assert_eq!(rig.pool.result_of(&job)["data"]["attempt"], 1);
    rig.assert_filled();
}

#[test]
fn a_frozen_engine_costs_no_attempt_either() {
    let rig = Rig::new();
    let (worker, job) = (rig.worker(&["--stall-timeout", "2"]), rig.job());
    rig.stall(&job);
    rig.proxy.inject("", Fault::HoldAfter(0));
    worker.wait_until_not_ready("engine");
    wait_until("the attempt to end", || rig.pool.status(&job).unwrap()["state"] != "running");
    rig.proxy.cut_all();
    rig.proxy.mend();
    let verdict = rig.pool.result_of(&job);
    assert_eq!((verdict.kind(), &verdict["data"]["attempt"]), ("succeeded", &json!(1)));
    rig.assert_filled();
}

#[test]
fn a_job_that_brings_the_engine_down_every_time_ends() {
    let rig = Rig::new();
    let (_worker, job) = (rig.worker(&[]), rig.job());
    rig.stall(&job);
    rig.proxy.go_down();
    rig.pool.wait_until_it_waits(&job, "engine");
    // This stands for the rounds in between, which the unit tests of the policy cover.
    rig.pool
        .ledger()
        .execute_batch("UPDATE jobs SET record = json_set(record, '$.outages', 5, '$.attempts', 4)")
        .unwrap();
    rig.proxy.inject(UPLOAD, Fault::HoldAfter(0));
    rig.proxy.wait_until_holding(1);
    rig.proxy.go_down();
    rig.pool.result_of(&job).assert_failed("engine_error", "pending");
}

#[test]
fn deleted_queues_are_declared_again() {
    let rig = Rig::new();
    let (worker, job) = (rig.worker(&[]), rig.job());
    for kind in ["results", "jobs", "control", "claim"] {
        rig.pool.amqp.delete(&rig.pool.queue(kind));
        if kind != "results" {
            wait_until(kind, || matches!(rig.pool.amqp.depth(&rig.pool.queue(kind)), Some((_, 1))));
            worker.wait_until_ready();
        }
        rig.pool.publish(&job);
        // Not merely for the queue: the broker fails a read from one that it is still making.
        wait_until("a verdict", || {
            matches!(rig.pool.amqp.depth(&rig.pool.queue("results")), Some((1.., _)))
        });
        rig.pool.result_of(&job).assert_succeeded();
    }
}

#[test]
fn a_pool_is_kept_to_one_state_directory() {
    let (pool, elsewhere) = (Pool::declared(), Tree::empty());
    let (first, flags) = (pool.worker(&[]), ["--state-dir", elsewhere.path().to_str().unwrap()]);
    pool.worker_command(&flags).run().assert_exit(3, "another state directory");
    first.wait_until_ready();
    drop(first);
    pool.worker(&flags).stop();
}
