//! SIGTERM and SIGINT cost a job neither an attempt nor its container.

use longshore_tests::*;
use rustix::process::Signal;

use super::Rig;

#[test]
fn running_jobs_finish_and_no_new_one_is_taken() {
    let rig = Rig::new();
    let mut worker = rig.worker(&[]);
    rig.stall(&rig.job());
    worker.process.signal(Signal::INT);
    worker.wait_until_not_ready("shutting down");
    rig.pool.publish(&rig.job());
    rig.proxy.mend();
    worker.process.finish().ok();
    rig.pool.next_result().assert_succeeded();
    wait_until("the second job to wait", || rig.pool.waiting("jobs") == 1);
    assert_eq!(rig.pool.waiting("results"), 0);
}

#[test]
fn after_the_grace_or_a_second_signal_jobs_are_requeued() {
    for (grace, signals) in [("1s", 1), ("1h", 2)] {
        let rig = Rig::new();
        let (mut worker, job) = (rig.worker(&["--shutdown-grace", grace]), rig.job());
        rig.stall(&job);
        for _ in 0..signals {
            worker.process.signal(Signal::TERM);
            worker.process.wait_until_it_says("shutting down");
        }
        worker.process.finish().ok();
        wait_until("the job to be back", || rig.pool.waiting("jobs") == 1);
        assert_eq!(rig.pool.waiting("results"), 0);

        rig.proxy.mend();
        let _worker = rig.worker(&[]);
        assert_eq!(rig.pool.result_of(&job)["data"]["attempt"], 1);
        rig.assert_filled();
    }
}
