//! A broker that restarts, raises an alarm, or gives up on a consumer.

use longshore_tests::*;
use rustix::process::Signal;

use crate::queue::Rig;

#[test]
fn jobs_survive_an_alarm_and_a_crash_of_the_broker() {
    let broker = PrivateBroker::start(&[]);
    let mut rig = Rig::on(Pool::on(&broker.url), &Engine::default());
    let (worker, job) = (rig.worker(&[]), rig.job());
    rig.stall(&job);
    broker.ctl(&["set_disk_free_limit", "9000GB"]);
    worker.wait_until_not_ready("alarm");
    rig.proxy.mend();
    wait_until("the import to finish", || {
        rig.pool.status(&job).is_some_and(|status| status["state"] == "succeeded")
    });
    rig.pool.command(&["doctor"]).run().assert_exit(1, "alarm");
    broker.ctl(&["set_disk_free_limit", "50MB"]);
    rig.pool.result_of(&job).assert_succeeded();
    worker.wait_until_ready();

    // Second, because RabbitMQ 3.10 does not recover a queue declared a moment before a crash.
    let job = rig.job();
    rig.stall(&job);
    broker.act("kill");
    worker.wait_until_not_ready("broker");
    rig.proxy.mend();
    worker.process.wait_until_it_says("cannot publish");
    broker.act("start");
    rig.pool.reconnect();
    // The broker delivers the job again, and that delivery repeats the verdict.
    for _ in 0..2 {
        rig.pool.result_of(&job).assert_succeeded();
    }
    worker.wait_until_ready();
    assert_eq!(rig.proxy.requests(UPLOAD).len(), 2);

    rig.pool.assert_drained(worker);
}

#[test]
fn a_job_that_outlasts_the_consumer_timeout_still_ends_once() {
    let broker = PrivateBroker::start(&[(
        "advanced.config",
        "[{rabbit,[{channel_tick_interval,500},{consumer_timeout,2000}]}].",
    )]);
    let rig = Rig::on(Pool::on(&broker.url), &Engine::default());
    let (worker, job) = (rig.worker(&["--concurrency", "1"]), rig.job());
    rig.stall(&job);
    // RabbitMQ 3 closes the channel and says why. From 4.3 on it only cancels the consumer.
    wait_until("the broker to give up on the worker", || {
        let log = worker.process.stderr();
        log.contains("delivery acknowledgement") || log.contains("outlasted its consumer timeout")
    });
    worker.wait_until_ready();
    rig.proxy.mend();
    let verdict = rig.pool.next_result();
    verdict.assert_succeeded();
    assert_eq!((rig.pool.next_result(), rig.proxy.requests(UPLOAD).len()), (verdict, 1));
    rig.pool.assert_drained(worker);
}

#[test]
fn a_clean_stop_loses_no_acknowledgement_to_a_slow_broker() {
    let broker = PrivateBroker::start(&[]);
    let rig = Rig::on(Pool::on(&broker.url), &Engine::default());
    let (mut worker, job) = (rig.worker(&[]), rig.job());
    rig.stall(&job);
    // The job queue stands still, as on a busy disk. The worker's cancel blocks its channel, and
    // the acknowledgement waits behind that.
    let queue = format!("'%2F_{}'", rig.pool.queue("jobs"));
    let pause = format!(
        "spawn(fun() -> sys:suspend({queue}), timer:sleep(4000), sys:resume({queue}) end)."
    );
    broker.ctl(&["eval", &pause]);
    worker.process.signal(Signal::TERM);
    worker.wait_until_not_ready("shutting down");
    rig.proxy.mend();
    rig.pool.result_of(&job).assert_succeeded();
    worker.process.finish().ok();

    // A job that had come back would be ahead of this one.
    rig.pool.wait_until_nobody_consumes();
    rig.pool.publish_raw(b"next", Default::default());
    assert_eq!(wait_for("a message", || rig.pool.amqp.take(&rig.pool.queue("jobs"))).data, b"next");
}
