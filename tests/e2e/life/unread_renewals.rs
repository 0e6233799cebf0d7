//! No lease ends while a renewal that was sent in time may be unread.

use std::time::{Duration, SystemTime};

use longshore_tests::*;
use rustix::process::Signal;

use super::{CREATING, worker};

const HOUR: u64 = 3600;

/// A leased sandbox, whose worker has stopped.
fn unattended() -> (Pool, Sandbox, Value) {
    let (pool, sandbox) = (Pool::declared(), Sandbox::reserve());
    let (mut worker, job) =
        (worker(&pool, &[]), creating(&sandbox).with("start", false).with("ttl_secs", HOUR));
    pool.run(&job).assert_succeeded();
    worker.stop();
    (pool, sandbox, job)
}

/// Gives the queue that the answer will go to.
fn send_renewal(pool: &Pool, job: &Value) -> String {
    pool.send_control(&json!({"renew": job["id"], "ttl_secs": HOUR}))
}

#[track_caller]
fn assert_renewed(pool: &Pool, inbox: &str, sandbox: &Sandbox) {
    assert_eq!(pool.next_event(inbox).kind(), "renewed");
    assert!(sandbox.exists());
}

fn worker_without_broker(pool: &Pool, flags: &[&str]) -> (Worker, Proxy) {
    let link = Proxy::to_broker(&pool.url);
    link.go_down();
    let flags = [&CREATING[..], &["--amqp-url", &link.address], flags].concat();
    (Worker::start(&mut pool.worker_command(&flags)), link)
}

#[test]
fn while_the_broker_is_away() {
    let (pool, sandbox, job) = unattended();
    let inbox = send_renewal(&pool, &job);
    pool.end_every_lease();
    let (worker, link) = worker_without_broker(&pool, &[]);
    wait_until("some tries", || worker.logged("waiting for the broker").len() > 4);
    link.mend();
    assert_renewed(&pool, &inbox, &sandbox);
}

#[test]
fn but_not_for_longer_than_the_grace() {
    let (pool, sandbox, _) = unattended();
    pool.end_every_lease();
    let _cut_off = worker_without_broker(&pool, &["--lease-grace", "1s"]);
    wait_until("the lease's end", || !sandbox.exists());
}

#[test]
fn behind_more_releases_than_a_worker_takes_at_a_time() {
    let (pool, sandbox, job) = unattended();
    let releases = (0..1200).map(|number| json!({"release": format!("job-{number}")}).to_string());
    pool.amqp.flood(&pool.queue("control"), releases);
    let inbox = send_renewal(&pool, &job);
    pool.end_every_lease();
    let _worker = worker(&pool, &[]);
    assert_renewed(&pool, &inbox, &sandbox);
}

#[test]
fn while_the_ledger_cannot_be_written() {
    let (pool, sandbox, job) = unattended();
    let _worker = worker(&pool, &[]);
    let (end, ledger) = (pool.renew(&job, 3).time("/data/expires_at"), pool.ledger());
    ledger.execute_batch("BEGIN IMMEDIATE").unwrap();
    // The first holds up the second.
    pool.send_control(&json!({"cancel": "other"}));
    let inbox = send_renewal(&pool, &job);
    wait_until("the lease to be over", || SystemTime::now() > end + Duration::from_secs(2));
    drop(ledger);
    assert_renewed(&pool, &inbox, &sandbox);
}

#[test]
fn in_the_hands_of_a_frozen_worker() {
    let (pool, sandbox, job) = unattended();
    let (reader, _standing_by) = (worker(&pool, &[]), worker(&pool, &[]));
    reader.process.signal(Signal::STOP);
    let inbox = send_renewal(&pool, &job);
    pool.end_every_lease();
    assert_renewed(&pool, &inbox, &sandbox);
}

/// The broker may have come back a moment before, and its producers not yet.
#[test]
fn or_unsent_because_a_new_worker_is_the_first_to_connect() {
    let (pool, sandbox, _) = unattended();
    pool.end_every_lease();
    let began = SystemTime::now();
    let _worker = worker(&pool, &[]);
    wait_until("the lease's end", || !sandbox.exists());
    assert!(began.elapsed().unwrap() >= Duration::from_secs(5));
}
