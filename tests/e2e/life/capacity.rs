//! `--max-sandboxes`.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
};

use lapin::BasicProperties;
use longshore_tests::*;

use super::{CREATING, held_up, run_until_set_up, worker};

/// A job whose container is cheap, since it is never started.
fn cheap(sandbox: &Sandbox) -> Value {
    creating(sandbox).with("start", false)
}

/// The pool then needs no helper, which is a container too.
fn hold_the_guests_volume(pool: &Pool) -> Sandbox {
    let (mut worker, first) = (worker(pool, &[]), Sandbox::reserve());
    let job = cheap(&first);
    pool.run(&job).assert_succeeded();
    let holder = Sandbox::create(BUSYBOX, &["-v", &format!("{}:/held", first.volumes()[0])]);
    pool.release(&job);
    worker.stop();
    holder
}

fn parked(pool: &Pool) -> u32 {
    pool.amqp.depth(&pool.parking_queue()).unwrap().0
}

/// Publishes the jobs one by one, so that they are parked in this order.
fn park(pool: &Pool, jobs: &[Value]) {
    for job in jobs {
        let before = parked(pool);
        pool.publish(job);
        pool.wait_until_it_waits(job, "capacity");
        wait_until("the job to be parked", || parked(pool) > before);
    }
}

#[test]
fn the_limit_is_exact_across_workers() {
    let (pool, proxy) = (Pool::declared(), Proxy::to_engine(&Engine::default()));
    let _holder = hold_the_guests_volume(&pool);
    // Before each request for a container, this counts those that the engine has or was asked for.
    let (asked_for, most) = (Mutex::new(0), Arc::new(Mutex::new(0)));
    let (seen_most, removed) = (Arc::clone(&most), Mutex::new(HashSet::new()));
    proxy.gate(move |request| {
        let line = String::from_utf8_lossy(request).lines().next().unwrap_or_default().to_owned();
        if line.starts_with("DELETE ") {
            removed.lock().unwrap().insert(line);
        } else if line.contains("/containers/create") {
            let mut asked_for = asked_for.lock().unwrap();
            *asked_for += 1;
            let mut most = seen_most.lock().unwrap();
            *most = (*asked_for - removed.lock().unwrap().len()).max(*most);
        }
        false
    });
    let mut command = pool.worker_command(&[&CREATING[..], &["--max-sandboxes", "3"]].concat());
    command.env("DOCKER_HOST", &proxy.address);
    let workers = [(); 3].map(|()| Worker::ready(&mut command));
    let sandboxes = [(); 15].map(|()| Sandbox::reserve());
    pool.amqp
        .flood(&pool.queue("jobs"), sandboxes.iter().map(|sandbox| cheap(sandbox).to_string()));
    workers[0].wait_for_metric(r#"longshore_jobs_waiting{reason="capacity"}"#, 12.);
    assert_eq!(workers[1].metric("longshore_sandboxes "), 3.);

    for _ in &sandboxes {
        let verdict = pool.next_result();
        assert_eq!((verdict.kind(), &verdict["data"]["attempt"]), ("succeeded", &json!(1)));
        pool.send_control(&json!({"release": verdict["subject"]}));
    }
    workers[2].wait_for_metric("longshore_sandboxes ", 0.);
    assert_eq!(*most.lock().unwrap(), 3);
}

#[test]
fn places_come_free_in_every_way_and_go_to_the_jobs_in_order() {
    let (pool, existing) = (Pool::declared(), Sandbox::create(BARE, &[]));
    let (worker, releases) = (worker(&pool, &["--max-sandboxes", "1"]), pool.subscribe("released"));
    let sandboxes = [(); 5].map(|()| Sandbox::reserve());
    let mut jobs = sandboxes.each_ref().map(cheap);
    jobs[3]["owner"] = "nobody".into();
    pool.run(&jobs[0]).assert_succeeded();
    park(&pool, &jobs[1..]);

    // What needs no place does not wait for one.
    pool.run(&cheap(&existing).with("create", Value::Null)).assert_succeeded();
    let forbidden = cheap(&Sandbox::reserve()).with("create", json!({"image": "other"}));
    let mistyped =
        cheap(&Sandbox::reserve()).with("create", json!({"image": BUSYBOX, "profile": "x"}));
    for refused in [forbidden, mistyped] {
        pool.run(&refused).assert_failed("not_allowed", "absent");
    }

    sandboxes[0].docker(&["rm"]);
    pool.next_event(&releases).assert_released("gone", "absent");
    assert_eq!(pool.next_result()["subject"], jobs[1]["id"]);
    pool.renew(&jobs[1], 1);
    assert_eq!(pool.next_result()["subject"], jobs[2]["id"]);
    pool.release(&jobs[2]);
    pool.next_result().assert_failed("owner_not_found", "removed");
    assert_eq!(pool.next_result()["subject"], jobs[4]["id"]);
    assert_eq!(sandboxes.each_ref().map(Sandbox::exists), [false, false, false, false, true]);
    pool.assert_drained(worker);
}

#[test]
fn a_parked_job_that_is_no_longer_wanted_is_answered_at_once_and_once() {
    let pool = Pool::declared();
    let _worker = worker(&pool, &["--max-sandboxes", "1"]);
    let sandboxes = [(); 6].map(|()| Sandbox::reserve());
    let [holder, first, cancelled, released, late, last] = sandboxes.each_ref().map(cheap);
    pool.run(&holder).assert_succeeded();
    park(&pool, &[first.clone(), released.clone()]);
    let (inbox, cancelled) = (pool.subscribe("none"), cancelled.with("metadata", json!({"n": 1})));
    let properties = BasicProperties::default().with_reply_to(inbox.as_str().into());
    pool.publish_raw(cancelled.to_string().as_bytes(), properties);
    pool.wait_until_it_waits(&cancelled, "capacity");

    pool.command(&["cancel", cancelled.text("/id")]).run().ok();
    let verdict = pool.next_result();
    verdict.assert_failed("cancelled", "absent");
    assert!(verdict["data"]["metadata"]["n"] == 1 && pool.next_event(&inbox) == verdict);
    pool.release(&released).assert_released("requested", "absent");
    pool.next_result().assert_failed("cancelled", "absent");
    let soon = std::time::SystemTime::now() + std::time::Duration::from_secs(2);
    let late = late.with("deadline", humantime::format_rfc3339(soon).to_string());
    pool.run(&late).assert_failed("expired", "absent");

    park(&pool, std::slice::from_ref(&last));
    for (leaving, next) in [(&holder, &first), (&first, &last)] {
        pool.release(leaving);
        assert_eq!(pool.next_result()["subject"], next["id"]);
    }
    assert_eq!(parked(&pool), 0);
}

#[test]
fn a_job_that_had_the_last_place_when_its_worker_died_gets_it_back() {
    let pool = Pool::declared();
    let doomed = worker(&pool, &["--max-sandboxes", "1"]);
    let sandboxes = [(); 3].map(|()| Sandbox::reserve());
    let [holder, behind] = [&sandboxes[0], &sandboxes[2]].map(cheap);
    let job = creating(&sandboxes[1]).with("setup", json!([held_up()]));
    pool.run(&holder).assert_succeeded();
    park(&pool, &[job.clone(), behind.clone()]);
    pool.release(&holder);
    run_until_set_up(&pool, &job);
    drop(doomed);

    let (started, _worker) = (pool.subscribe("started"), worker(&pool, &["--max-sandboxes", "1"]));
    assert_eq!(pool.next_event(&started)["subject"], job["id"]);
    assert!(!sandboxes[2].exists());
    pool.release(&job);
    pool.result_of(&behind).assert_succeeded();
}

#[test]
fn a_worker_that_is_busy_with_a_parked_job_leaves_other_jobs_to_an_idle_one() {
    let (pool, existing) = (Pool::declared(), Sandbox::create(BARE, &[]));
    let flags = ["--max-sandboxes", "2", "--concurrency", "1"];
    let (sandboxes, _busy) = ([(); 4].map(|()| Sandbox::reserve()), worker(&pool, &flags));
    let [first, second, next] = [0, 1, 3].map(|index| cheap(&sandboxes[index]));
    let long = creating(&sandboxes[2]).with("setup", json!([held_up()]));
    for holder in [&first, &second] {
        pool.run(holder).assert_succeeded();
    }
    park(&pool, &[long.clone(), next.clone()]);
    pool.release(&first);
    run_until_set_up(&pool, &long);

    // The busy worker has room in its prefetch, and sees the free place.
    let plain = cheap(&existing).with("create", Value::Null);
    pool.publish(&plain);
    pool.release(&second);
    let _idle = worker(&pool, &flags);
    let done = [(); 2].map(|()| pool.next_result()["subject"].take());
    assert!(done.contains(&plain["id"]) && done.contains(&next["id"]));
}
