//! A job that waits holds no slot, shows that it waits, and can be cancelled or expire.

use longshore_tests::*;

use super::Rig;

#[test]
fn jobs_that_wait_for_one_container_do_not_hold_up_a_job_for_another() {
    let (rig, other) = (Rig::new(), Sandbox::create(BARE, &[]));
    let worker = rig.worker(&["--concurrency", "2"]);
    rig.stall(&rig.job());
    let small = |container: &str| job(container, rig.tree.place("src"), "/small");
    let queued: Vec<_> = (0..30).map(|_| small(&rig.sandbox.name)).collect();
    queued.iter().for_each(|job| rig.pool.publish(job));
    rig.pool.run(&small(&other.name)).assert_succeeded();

    worker.wait_for_metric(r#"longshore_jobs_waiting{reason="container_busy"}"#, 30.);
    worker.wait_for_metric("longshore_jobs_in_flight", 1.);
    let status = rig.pool.status(&queued[0]).unwrap();
    assert_eq!((status.text("/state"), status.text("/waiting_for")), ("waiting", "container_busy"));
    assert_eq!(worker.logged("waiting").len(), 30);
    rig.proxy.mend();
    for _ in 0..31 {
        let verdict = rig.pool.next_result();
        assert_eq!((verdict.kind(), &verdict["data"]["attempt"]), ("succeeded", &json!(1)));
    }
    assert_eq!(worker.metric("longshore_jobs_waiting"), 0.);
}

#[test]
fn a_job_that_waits_can_be_cancelled_or_expire_and_its_removal_waits_too() {
    // During an upload the engine answers nothing about the container; during an exec it does.
    for transport in ["archive", "exec"] {
        let rig = Rig::new();
        let _worker = rig.worker(&[]);
        let running = rig.job().with("transport", transport);
        rig.stall(&running);
        let expired = rig.job().with("deadline", "2001-01-01T00:00:00Z").with("on_failure", "keep");
        rig.pool.run(&expired).assert_failed("expired", "kept");

        let cancelled = rig.job();
        rig.pool.publish(&cancelled);
        rig.pool.wait_until_it_waits(&cancelled, "container_busy");
        rig.pool.command(&["cancel", cancelled.text("/id")]).run().ok();
        rig.pool.result_of(&cancelled).assert_failed("cancelled", "pending");
        rig.proxy.mend();
        rig.pool.result_of(&running).assert_succeeded();
        wait_until("the removal", || !rig.sandbox.exists());
    }
}

#[test]
fn a_job_that_follows_a_creating_job_at_once_waits_for_it() {
    let (pool, tree) = (Pool::declared(), Tree::large());
    let _workers = [(); 2].map(|()| pool.worker(&["--allow-image", GNU]));
    for _ in 0..3 {
        let sandbox = Sandbox::reserve();
        let creator = job(&sandbox.name, &tree, "/app").with("create", json!({"image": GNU}));
        pool.publish(&creator.with_source("exclude", json!(["*/*"])));
        pool.publish(&job(&sandbox.name, tree.place("1"), "/second"));
        for _ in 0..2 {
            pool.next_result().assert_succeeded();
        }
        sandbox.sh("test -d /app/1 -a -f /second/1");
    }
}

#[test]
fn a_job_also_waits_for_a_creating_job_that_a_busy_worker_has_not_begun() {
    let (rig, made, tree) = (Rig::new(), Sandbox::reserve(), Tree::small());
    let (pool, link) = (&rig.pool, Proxy::to_broker(&rig.pool.url));
    // The stall limit must not free the slot while the test waits.
    let one_slot = ["--concurrency", "1", "--stall-timeout", "1h"];
    let _busy =
        rig.worker(&[one_slot, ["--allow-image", GNU, "--amqp-url", &link.address]].concat());
    rig.stall(&rig.job());
    // On its next connection the worker gets another job, though its one slot is still taken.
    link.go_down();
    wait_for("the stalled job's message", || pool.amqp.take(&pool.queue("jobs")));
    let creator = job(&made.name, &tree, "/app").with("create", json!({"image": GNU}));
    pool.publish(&creator);
    link.mend();
    wait_until("the creating job's record", || pool.status(&creator).is_some());

    let _idle = pool.worker(&["--allow-image", GNU]);
    let follower = job(&made.name, &tree, "/second");
    pool.publish(&follower);
    pool.wait_until_it_waits(&follower, "container_being_created");
    rig.proxy.mend();
    pool.result_of(&follower).assert_succeeded();
    made.sh("test -f /app/README.md -a -f /second/README.md");
}

#[test]
fn of_two_jobs_that_create_one_name_one_succeeds_even_after_a_crash() {
    let (rig, made) = (Rig::new(), Sandbox::reserve());
    let doomed = rig.worker(&["--allow-image", GNU]);
    rig.proxy.gate(|request| request.starts_with(b"POST "));
    let jobs =
        [(); 2].map(|()| job(&made.name, &rig.tree, "/app").with("create", json!({"image": GNU})));
    jobs.iter().for_each(|job| rig.pool.publish(job));
    wait_until("both jobs to be under way", || {
        let is_waiting =
            |job| rig.pool.status(job).is_some_and(|job| job["waiting_for"].is_string());
        rig.proxy.requests("/containers/create").len()
            + jobs.iter().filter(|job| is_waiting(job)).count()
            == 2
    });
    drop(doomed);

    let _worker = rig.pool.worker(&["--allow-image", GNU]);
    let mut verdicts = [(); 2].map(|()| rig.pool.next_result());
    verdicts.sort_by_key(|verdict| verdict.kind().to_owned());
    verdicts[0].assert_failed("container_exists", "kept");
    verdicts[1].assert_succeeded();
}

#[test]
fn a_suspect_that_waits_to_run_alone_shows_and_can_be_cancelled() {
    let (rig, other) = (Rig::new(), Sandbox::create(BARE, &[]));
    rig.proxy.inject(UPLOAD, Fault::HoldAfter(0));
    rig.pool.publish(&rig.job());
    for _ in 0..2 {
        let doomed = rig.worker(&[]);
        rig.proxy.wait_until_holding(1);
        drop(doomed);
        rig.proxy.cut_all();
        rig.proxy.wait_until_holding(0);
    }
    let message = wait_for("its message", || rig.pool.amqp.take(&rig.pool.queue("jobs")));
    let (worker, waiting) = (rig.worker(&[]), serde_json::from_slice(&message.data).unwrap());
    rig.pool.publish(&job(&other.name, &rig.tree, "/app"));
    rig.proxy.wait_until_holding(1);
    rig.pool.publish(&waiting);
    rig.pool.wait_until_it_waits(&waiting, "isolation");
    worker.wait_for_metric(r#"longshore_jobs_waiting{reason="isolation"}"#, 1.);
    rig.pool.command(&["cancel", waiting.text("/id")]).run().ok();
    rig.pool.result_of(&waiting).assert_failed("cancelled", "removed");
}

#[test]
fn the_time_limit_covers_a_container_on_which_the_engine_hangs() {
    let rig = Rig::new();
    let _worker = rig.worker(&[]);
    rig.proxy.inject(&rig.sandbox.name, Fault::HoldAfter(0));
    let verdict = rig.pool.run(&rig.job().with("timeout_secs", 1));
    verdict.assert_failed("timeout", "kept");
    assert_eq!(verdict["data"]["attempt"], 1);
}
