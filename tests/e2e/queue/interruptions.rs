//! Retries, time limits and cancels.

use longshore_tests::*;

use super::Rig;

#[test]
fn a_passing_fault_is_retried_and_a_permanent_one_is_not() {
    let rig = Rig::new();
    let (worker, retries) = (rig.worker(&[]), rig.pool.subscribe("retrying"));
    for transport in ["archive", "exec"] {
        rig.sandbox.sh("rm -rf /app");
        rig.proxy.inject("", Fault::CutAfter(1 << 20));
        rig.pool.publish(&rig.job().with("transport", transport));
        assert_eq!(rig.pool.next_event(&retries).text("/data/error/code"), "engine_error");
        rig.proxy.mend();
        rig.pool.next_result().assert_succeeded();
        rig.assert_filled();
    }
    let retried = worker.metric("longshore_retries_total");
    assert_eq!(rig.pool.run(&rig.job().with("owner", "nobody"))["data"]["attempt"], 1);
    assert!(retried >= 2. && worker.metric("longshore_retries_total") == retried);
}

#[test]
fn a_fault_that_does_not_pass_fails_the_fifth_attempt() {
    let rig = Rig::new();
    let _worker = rig.worker(&[]);
    rig.proxy.inject(UPLOAD, Fault::Refuse);
    let event = rig.pool.run(&rig.job());
    event.assert_failed("engine_error", "removed");
    assert_eq!((&event["data"]["attempt"], rig.proxy.requests(UPLOAD).len()), (&json!(5), 5));
}

#[test]
fn a_stalled_upload_times_out_and_its_container_is_still_removed() {
    let limits = [
        (&["--stall-timeout", "2"][..], Value::Null),
        (&["--job-timeout", "2s"], Value::Null),
        (&[], json!(2)),
    ];
    for ((flags, timeout), transport) in limits.into_iter().zip(["archive", "exec", "archive"]) {
        let rig = Rig::new();
        let _worker = rig.worker(flags);
        rig.proxy.inject("", Fault::HoldAfter(1 << 20));
        rig.pool
            .run(&rig.job().with("timeout_secs", timeout).with("transport", transport))
            .assert_failed("timeout", "removed");
        assert!(!rig.sandbox.exists());
    }
}

#[test]
fn a_job_past_its_deadline_expires() {
    let rig = Rig::new();
    let _worker = rig.worker(&[]);
    rig.pool.run(&rig.job().with("deadline", "2999-01-01T00:00:00+02:00")).assert_succeeded();
    rig.pool
        .run(&rig.job().with("deadline", "2001-01-01T00:00:00Z"))
        .assert_failed("expired", "removed");
    assert_eq!(rig.proxy.requests(UPLOAD).len(), 1);
}

#[test]
fn a_running_job_is_cancelled_whichever_worker_has_it() {
    let rig = Rig::new();
    let (_workers, job) = ([(); 3].map(|()| rig.worker(&[])), rig.job());
    rig.stall(&job);
    rig.pool.command(&["cancel", job.text("/id")]).run().ok();
    rig.pool.result_of(&job).assert_failed("cancelled", "removed");
}

#[test]
fn a_queued_job_is_cancelled_and_a_finished_one_is_not() {
    let (rig, other) = (Rig::new(), Sandbox::create(BARE, &[]));
    let worker = rig.worker(&["--concurrency", "1"]);
    let (running, queued) = (rig.job(), job(&other.name, &rig.tree, "/app"));
    rig.stall(&running);
    rig.pool.publish(&queued);
    rig.pool.command(&["cancel", queued.text("/id")]).run().ok();
    worker.process.wait_until_it_says("cancel noted");
    rig.proxy.mend();
    let verdict = rig.pool.result_of(&running);
    rig.pool.result_of(&queued).assert_failed("cancelled", "removed");

    rig.pool.command(&["cancel", running.text("/id")]).run().ok();
    wait_until("the second cancel", || {
        worker.process.stderr().matches("cancel noted").count() == 2
    });
    assert_eq!(rig.pool.run(&running), verdict);
    rig.assert_filled();
}

#[test]
fn a_cancel_that_waited_beside_its_job_for_a_worker_still_counts() {
    let rig = Rig::new();
    let job = job(&rig.sandbox.name, rig.tree.place("src"), "/app");
    rig.pool.publish(&job);
    for index in 0..40 {
        assert!(rig.pool.amqp.publish(
            &rig.pool.queue("control"),
            json!({"cancel": index.to_string()}).to_string().as_bytes(),
            Default::default()
        ));
    }
    rig.pool.command(&["cancel", job.text("/id")]).run().ok();
    let _worker = rig.worker(&[]);
    rig.pool.result_of(&job).assert_failed("cancelled", "removed");
}
