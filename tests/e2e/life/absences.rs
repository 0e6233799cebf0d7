//! Workers that are frozen, and jobs that never come back.

use longshore_tests::*;
use rustix::process::Signal;

use super::{held_up, run_until_set_up, worker};

/// Waits until the log, `status` and a metric name the process, and gives the locks that it holds.
#[track_caller]
fn wait_until_named(pool: &Pool, witness: &Worker, pid: u32) -> String {
    witness.process.wait_until_it_says(&format!("process {pid} on"));
    wait_until("the metric", || {
        let is_it = |line: &str| {
            line.starts_with("longshore_stuck_lock_holder")
                && line.ends_with(&format!("-{pid}\"}} 1"))
        };
        witness.get("/metrics").1.lines().any(is_it)
    });
    let status = pool.command(&["status"]).run();
    let line = status.ok().lines().find(|line| line.starts_with(&format!("process {pid} on")));
    line.unwrap_or_else(|| panic!("{status:?}")).to_owned()
}

#[test]
fn the_container_of_a_job_that_never_comes_back_goes_and_frees_its_place() {
    let (pool, abandoned, next) = (Pool::declared(), Sandbox::reserve(), Sandbox::reserve());
    let flags = ["--max-ttl", "3s", "--max-sandboxes", "1", "--shutdown-grace", "0s"];
    let mut first = worker(&pool, &flags);
    run_until_set_up(&pool, &creating(&abandoned).with("setup", json!([held_up()])));
    first.stop();
    wait_for("the job's message", || pool.amqp.take(&pool.queue("jobs")));

    let _second = worker(&pool, &flags);
    pool.run(&creating(&next)).assert_succeeded();
    assert!(!abandoned.exists());
}

#[test]
fn a_frozen_worker_is_named_and_keeps_no_container_past_its_release_or_its_deadline() {
    let (pool, released, late) = (Pool::declared(), Sandbox::reserve(), Sandbox::reserve());
    let frozen = worker(&pool, &[]);
    let deadline = std::time::SystemTime::now() + std::time::Duration::from_secs(15);
    let jobs = [
        creating(&released),
        creating(&late).with("deadline", humantime::format_rfc3339(deadline).to_string()),
    ]
    .map(|job| job.with("setup", json!([held_up()])));
    jobs.iter().for_each(|job| run_until_set_up(&pool, job));
    // Between two of its writes, or else the ledger would stay locked.
    let ledger = pool.ledger();
    ledger.execute_batch("BEGIN IMMEDIATE").unwrap();
    frozen.process.signal(Signal::STOP);
    drop(ledger);

    let witness = worker(&pool, &[]);
    pool.send_control(&json!({"release": jobs[0]["id"]}));
    assert!(wait_until_named(&pool, &witness, frozen.process.pid()).contains(jobs[0].text("/id")));
    wait_until("both containers to go", || !released.exists() && !late.exists());

    frozen.process.signal(Signal::CONT);
    pool.result_of(&jobs[0]).assert_failed("cancelled", "removed");
    wait_until("the other verdict", || pool.status(&jobs[1]).unwrap()["state"] == "failed");
    witness.wait_for_metric("longshore_stuck_lock_holder", 0.);
}

#[test]
fn a_process_that_keeps_the_ledger_locked_is_named() {
    let (pool, sandbox) = (Pool::declared(), Sandbox::reserve());
    let (worker, ledger, job) = (worker(&pool, &[]), pool.ledger(), creating(&sandbox));
    ledger.execute_batch("BEGIN IMMEDIATE").unwrap();
    pool.publish(&job);
    assert!(wait_until_named(&pool, &worker, std::process::id()).contains("holds the ledger"));
    worker.process.wait_until_it_says("the ledger is locked by process");
    assert!(!worker.process.stderr().contains("free space"));
    drop(ledger);
    pool.result_of(&job).assert_succeeded();
}
