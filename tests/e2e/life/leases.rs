//! Leases, renewals and releases.

use std::time::{Duration, SystemTime};

use longshore_tests::*;
use rustix::process::Signal;

use super::{CREATING, held_up, run_until_set_up, worker};
use crate::queue::Rig;

const HOUR: u64 = 3600;

/// The length of the lease that an event tells of, to the nearest ten seconds.
fn ttl(event: &Value) -> u64 {
    let left = event.time("/data/expires_at").duration_since(event.time("/time")).unwrap();
    (left.as_secs() + 5) / 10 * 10
}

fn filling(sandbox: &Sandbox) -> Value {
    creating(sandbox).with("create", Value::Null)
}

/// Returns once the pool has let a lease expire that ended later than any before this call.
fn wait_for_an_expiry(pool: &Pool) {
    let other = Sandbox::create(BARE, &[]);
    pool.run(&filling(&other).with("ttl_secs", 2)).assert_succeeded();
    wait_until("another container's end", || !other.exists());
}

#[test]
fn a_lease_ends_the_container_and_tells_subscribers_only() {
    let (pool, good, kept) = (Pool::declared(), Sandbox::reserve(), Sandbox::reserve());
    let (worker, releases) = (worker(&pool, &[]), pool.subscribe("released"));
    let failing = creating(&kept).with("on_failure", "keep").with("setup", json!([shell("false")]));
    for (job, sandbox) in [(creating(&good), &good), (failing, &kept)] {
        let job = job.with("ttl_secs", 1).with("metadata", json!({"task": 7}));
        let verdict = pool.run(&job);
        let released = pool.next_event(&releases);
        released.assert_released("ttl", "removed");
        assert!(released.time("/time") >= verdict.time("/data/expires_at") && !sandbox.exists());
        for field in ["job_id", "container", "metadata"] {
            assert_eq!(released["data"][field], verdict["data"][field]);
        }
        // The next message in the results queue is the same verdict again, and nothing else.
        pool.publish(&job);
        assert_eq!(pool.next_result(), verdict);
    }
    assert_eq!(worker.metric(r#"longshore_releases_total{reason="ttl"}"#), 2.);
}

#[test]
fn a_lease_outlasts_its_worker_and_a_renewal_that_was_sent_in_time_counts() {
    let (pool, left, renewed) = (Pool::declared(), Sandbox::reserve(), Sandbox::reserve());
    let doomed = worker(&pool, &[]);
    let jobs = [&left, &renewed].map(|sandbox| creating(sandbox).with("ttl_secs", HOUR));
    jobs.iter().for_each(|job| drop(pool.run(job)));
    drop(doomed);
    pool.wait_until_nobody_consumes();
    let inbox = pool.send_control(&json!({"renew": jobs[1]["id"], "ttl_secs": 600}));
    pool.end_every_lease();

    let _worker = worker(&pool, &[]);
    wait_until("the lease's end", || !left.exists());
    assert_eq!(ttl(&pool.next_event(&inbox)), 600);
    assert!(renewed.exists());
}

#[test]
fn a_renewal_sets_the_end_and_never_revives() {
    let (pool, sandbox) = (Pool::declared(), Sandbox::reserve());
    let (_worker, releases) = (worker(&pool, &[]), pool.subscribe("released"));
    let job = creating(&sandbox);
    assert!(pool.run(&job)["data"]["expires_at"].is_null());
    assert_eq!([600, HOUR, 60].map(|seconds| ttl(&pool.renew(&job, seconds))), [600, HOUR, 60]);
    assert_eq!(pool.renew(&job, 1).kind(), "renewed");
    pool.next_event(&releases).assert_released("ttl", "removed");
    pool.renew(&job, HOUR).assert_released("gone", "removed");

    let (other, unknown) = (creating(&sandbox), creating(&sandbox));
    pool.renew(&unknown, 1).assert_released("gone", "absent");
    pool.run(&other).assert_succeeded();
    sandbox.docker(&["rm", "-f"]);
    assert_eq!(pool.renew(&other, HOUR).text("/data/reason"), "gone");
    // Asking about a job too early has not harmed it.
    assert!(pool.run(&unknown)["data"]["expires_at"].is_null() && sandbox.exists());
}

#[test]
fn a_renewal_that_the_broker_delivers_again_does_not_undo_a_later_one() {
    let (pool, sandbox) = (Pool::declared(), Sandbox::reserve());
    let job = creating(&sandbox);
    let mut first = worker(&pool, &[]);
    pool.run(&job).assert_succeeded();
    let later = pool.renew(&job, HOUR);
    first.stop();
    let inbox = pool.send_control(&json!({"renew": job["id"], "ttl_secs": 1}));
    Amqp::connect(&pool.url).unwrap().borrow(&pool.queue("control")).unwrap().unwrap();

    let _worker = worker(&pool, &[]);
    assert_eq!(pool.next_event(&inbox)["data"]["expires_at"], later["data"]["expires_at"]);
}

#[test]
fn a_renewal_before_the_verdict_holds_even_if_it_overtakes_its_job() {
    let (pool, sandbox) = (Pool::declared(), Sandbox::reserve());
    let _worker = worker(&pool, &[]);
    let job = creating(&sandbox).with("ttl_secs", 1).with("setup", json!([held_up()]));
    run_until_set_up(&pool, &job);
    let renewed = pool.renew(&job, HOUR);
    sandbox.sh("touch /go");
    assert_eq!(pool.result_of(&job).time("/data/expires_at"), renewed.time("/data/expires_at"));

    let overtaken = filling(&sandbox).with("ttl_secs", 1);
    pool.renew(&overtaken, 10 * HOUR).assert_released("gone", "absent");
    assert!(ttl(&pool.run(&overtaken)) > 9 * HOUR);
}

#[test]
fn renewals_take_effect_in_their_order_however_many_workers_there_are() {
    let (pool, sandbox) = (Pool::declared(), Sandbox::create(BARE, &[]));
    let (workers, job) = ([(); 2].map(|()| worker(&pool, &[])), filling(&sandbox));
    pool.run(&job).assert_succeeded();
    let (renewals, control) = (pool.subscribe("renewed"), pool.queue("control"));
    let send = |ttl_secs| json!({"renew": job["id"], "ttl_secs": ttl_secs}).to_string();
    for slow in &workers {
        slow.process.signal(Signal::STOP);
        pool.amqp.flood(&control, [600, HOUR, 600, HOUR].map(send).into_iter());
        wait_until("their delivery", || pool.waiting("control") == 0);
        slow.process.signal(Signal::CONT);
        let authors = [(); 4].map(|()| pool.next_event(&renewals)["data"]["worker"].take());
        assert!(authors.iter().all(|author| *author == authors[0]), "{authors:?}");
        let listed = pool.command(&["sandboxes", "--json"]).run().json();
        assert!(listed.time("/0/expires_at") > SystemTime::now() + Duration::from_secs(HOUR / 2));
    }
}

#[test]
fn a_release_removes_the_recorded_container_and_never_a_namesake() {
    let (pool, sandbox) = (Pool::declared(), Sandbox::reserve());
    let _worker = worker(&pool, &[]);
    let (released, replaced) = (creating(&sandbox), creating(&sandbox).with("ttl_secs", HOUR));
    let verdict = pool.run(&released);
    pool.release(&released).assert_released("requested", "removed");
    assert!(!sandbox.exists());

    pool.run(&replaced).assert_succeeded();
    sandbox.docker(&["rm", "-f"]);
    sandbox.make(&["create"], BARE, &[]);
    pool.release(&replaced).assert_released("requested", "absent");
    pool.release(&released).assert_released("requested", "removed");
    pool.renew(&released, 1).assert_released("gone", "removed");
    assert_eq!(pool.run(&released), verdict);

    // A job that was refused its container cannot release it either.
    let refused = creating(&sandbox).with("ttl_secs", 1);
    pool.run(&refused).assert_failed("container_exists", "kept");
    pool.release(&refused).assert_released("requested", "absent");
    wait_for_an_expiry(&pool);
    assert!(sandbox.exists());
}

#[test]
fn a_release_cancels_a_job_that_is_running_or_unseen_whatever_it_would_keep() {
    let (pool, running, existing) =
        (Pool::declared(), Sandbox::reserve(), Sandbox::create(BARE, &[]));
    let _worker = worker(&pool, &[]);
    let job = creating(&running).with("on_failure", "keep").with("setup", json!([held_up()]));
    run_until_set_up(&pool, &job);
    pool.release(&job).assert_released("requested", "removed");
    assert!(!running.exists());
    pool.result_of(&job).assert_failed("cancelled", "removed");

    for (unseen, compensation) in [(creating(&running), "absent"), (filling(&existing), "removed")]
    {
        pool.release(&unseen).assert_released("requested", "absent");
        // A cancel that follows must not weaken the release.
        pool.command(&["cancel", unseen.text("/id")]).run().ok();
        pool.renew(&unseen, HOUR).assert_released("gone", "absent");
        pool.run(&unseen.with("on_failure", "keep")).assert_failed("cancelled", compensation);
    }
    assert!(!running.exists() && !existing.exists());
}

#[test]
fn neither_an_expiry_nor_a_release_removes_a_container_under_a_writer() {
    for is_released in [false, true] {
        let rig = Rig::new();
        let (pool, worker) = (&rig.pool, rig.worker(&[]));
        let (first, writer, releases) =
            (filling(&rig.sandbox), rig.job(), pool.subscribe("released"));
        pool.run(&first.clone().with("ttl_secs", HOUR)).assert_succeeded();
        rig.stall(&writer);
        if is_released {
            pool.release(&first).assert_released("requested", "pending");
            pool.next_event(&releases).assert_released("requested", "pending");
        } else {
            assert_eq!(pool.renew(&first, 1).kind(), "renewed");
        }
        worker.wait_for_metric("longshore_overdue_leases", 1.);
        assert!(rig.proxy.requests("DELETE ").is_empty());

        rig.proxy.mend();
        pool.result_of(&writer).assert_succeeded();
        let reason = if is_released { "requested" } else { "ttl" };
        pool.next_event(&releases).assert_released(reason, "removed");
        assert!(!rig.sandbox.exists() && worker.metric("longshore_overdue_leases") == 0.);
    }
}

#[test]
fn a_removal_that_the_engine_refuses_is_tried_until_it_works() {
    let rig = Rig::new();
    let (pool, doomed, job) = (&rig.pool, rig.worker(&[]), filling(&rig.sandbox));
    pool.run(&job).assert_succeeded();
    rig.proxy.inject("DELETE ", Fault::Refuse);
    pool.release(&job).assert_released("requested", "pending");
    pool.run(&rig.job().with("on_failure", "keep")).assert_failed("container_not_found", "absent");
    drop(doomed);
    rig.proxy.mend();
    let _worker = rig.worker(&[]);
    wait_until("the removal", || !rig.sandbox.exists());
}

#[test]
fn of_several_jobs_leases_on_one_container_the_longest_holds() {
    let (pool, sandbox) = (Pool::declared(), Sandbox::reserve());
    let (_worker, releases) = (worker(&pool, &[]), pool.subscribe("released"));
    let (creator, short) =
        (creating(&sandbox).with("ttl_secs", 600), filling(&sandbox).with("ttl_secs", 1));
    let end = pool.run(&creator).time("/data/expires_at");
    for job in [&short, &filling(&sandbox)] {
        assert_eq!(pool.run(job).time("/data/expires_at"), end);
    }
    assert_eq!(ttl(&pool.run(&filling(&sandbox).with("ttl_secs", HOUR))), HOUR);

    pool.renew(&short, 1);
    let told = [(); 2].map(|()| pool.next_event(&releases)["subject"].take());
    assert!(told.contains(&creator["id"]) && told.contains(&short["id"]) && !sandbox.exists());
}

#[test]
fn the_operators_terms_bind_the_pools_own_containers_only() {
    let pool = Pool::declared();
    let sandboxes = [Sandbox::reserve(), Sandbox::reserve(), Sandbox::create(BARE, &[])];
    let [plain, greedy, foreign] = &sandboxes;
    let _worker = worker(&pool, &["--default-ttl", "1m", "--max-ttl", "10m"]);
    assert_eq!(ttl(&pool.run(&creating(plain))), 60);

    let (creator, follower) = (creating(greedy), filling(greedy));
    let events = [
        pool.run(&creator.clone().with("ttl_secs", HOUR)),
        pool.run(&follower.clone().with("ttl_secs", HOUR)),
        pool.renew(&creator, HOUR),
        pool.renew(&follower, HOUR),
    ];
    for event in events {
        assert_eq!((ttl(&event), event.warning_codes()), (600, vec!["ttl_shortened"]));
    }
    assert!(pool.run(&filling(foreign))["data"]["expires_at"].is_null());
    let end = pool.run(&filling(foreign).with("ttl_secs", HOUR)).time("/data/expires_at");
    assert!(end > SystemTime::now() + Duration::from_secs(HOUR / 2));

    let contradiction = [&CREATING[..], &["--default-ttl", "2h", "--max-ttl", "1h"]].concat();
    pool.worker_command(&contradiction).run().assert_exit(2, "longer than --max-ttl");
}

#[test]
fn a_control_message_that_makes_no_sense_is_answered_and_changes_nothing() {
    let (pool, sandbox) = (Pool::declared(), Sandbox::reserve());
    let (_worker, job) = (worker(&pool, &[]), creating(&sandbox));
    pool.run(&job).assert_succeeded();
    let id = &job["id"];
    let messages = [
        json!({"renew": id}),
        json!({"renew": id, "ttl_secs": 0}),
        json!({"renew": id, "ttl_secs": u64::MAX}),
        json!({"renew": id, "release": id, "ttl_secs": 1}),
        json!({"release": id, "ttl_secs": 60}),
        json!({"release": "#"}),
        json!({"relase": id}),
        json!([id]),
        json!({"verdict": id, "sha256": "short"}),
    ];
    for message in messages {
        let answer = pool.next_event(&pool.send_control(&message));
        assert_eq!((answer.kind(), answer.text("/data/error/code")), ("rejected", "invalid_job"));
    }
    assert!(sandbox.exists() && pool.waiting("results") == 0);
}

#[test]
fn a_later_job_that_fails_keeps_a_leased_container_unless_it_says_remove() {
    let (pool, sandbox) = (Pool::declared(), Sandbox::reserve());
    let _worker = worker(&pool, &[]);
    pool.run(&creating(&sandbox).with("ttl_secs", 600)).assert_succeeded();
    let mistyped = || job_from(&sandbox.name, "file", json!({"text": ""}), "/hello/below");
    pool.run(&mistyped()).assert_failed("dest_conflict", "kept");
    pool.run(&mistyped().with("on_failure", "remove")).assert_failed("dest_conflict", "removed");
}

#[test]
fn the_producer_learns_that_its_container_has_stopped() {
    let (pool, sandbox) = (Pool::declared(), Sandbox::reserve());
    let (_worker, stops) = (worker(&pool, &[]), pool.subscribe("stopped"));
    let job = creating(&sandbox).with("ttl_secs", HOUR);
    pool.run(&job).assert_succeeded();
    sandbox.docker(&["kill"]);
    for event in [pool.next_event(&stops), pool.renew(&job, HOUR)] {
        assert_eq!(
            (&event["subject"], event.warning_codes()),
            (&job["id"], vec!["container_exited"])
        );
        assert_eq!(event["data"]["warnings"][0]["exit_code"], 137);
    }
    sandbox.docker(&["start"]);
    wait_until("a renewal with no warning", || {
        pool.renew(&job, HOUR)["data"]["warnings"].is_null()
    });
}
