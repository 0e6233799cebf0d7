//! One verdict per job, however often and whenever it is delivered.

use longshore_tests::*;

use super::Rig;

#[test]
fn a_job_delivered_again_neither_rewrites_nor_removes_its_container() {
    let rig = Rig::new();
    let (mut worker, job) = (rig.worker(&[]), rig.job());
    rig.pool.publish(&job);
    let verdict = rig.pool.next_result_bytes();
    worker.stop();
    rig.sandbox.sh("echo edited > /app/README.md");
    std::fs::remove_dir_all(rig.tree.path()).unwrap();

    let worker = rig.worker(&[]);
    let respelt = job
        .clone()
        .with("metadata", json!({"new": 1}))
        .with("owner", Value::Null)
        .with("start", false)
        .with_source("dest", "/app/");
    for again in [job.to_string(), format!("{respelt:#}")] {
        rig.pool.publish_raw(again.as_bytes(), Default::default());
        assert_eq!(rig.pool.next_result_bytes(), verdict);
    }
    assert_eq!(rig.sandbox.sh("cat /app/README.md"), "edited");
    assert_eq!(worker.metric("longshore_jobs_total"), 0.);
}

#[test]
fn a_different_job_with_the_same_id_is_rejected() {
    let rig = Rig::new();
    let (_worker, job) = (rig.worker(&[]), rig.job());
    let verdict = rig.pool.run(&job);
    let rejection = rig.pool.run(&job.clone().with("owner", "nobody"));
    assert_eq!((rejection.kind(), rejection.text("/data/error/code")), ("rejected", "id_conflict"));
    assert!(rig.sandbox.exists() && rig.pool.waiting("dead") == 1);
    assert_eq!(rig.pool.run(&job), verdict);

    let file = longshore_tests::job(&rig.sandbox.name, rig.tree.place("README.md"), "/home");
    rig.pool.run(&file.clone().with_source("into_directory", true)).assert_succeeded();
    for other in
        [file.clone(), file.with_source("into_directory", true).with_source("dest", "/home/")]
    {
        assert_eq!(rig.pool.run(&other).text("/data/error/code"), "id_conflict");
    }
}

#[test]
fn concurrent_duplicates_import_once() {
    let rig = Rig::new();
    let (_workers, job) = ([(); 2].map(|()| rig.worker(&["--concurrency", "2"])), rig.job());
    rig.stall(&job);
    (0..4).for_each(|_| rig.pool.publish(&job));
    rig.pool.wait_for_a_postponed_job();
    rig.proxy.mend();
    let verdict = rig.pool.next_result_bytes();
    (0..4).for_each(|_| assert_eq!(rig.pool.next_result_bytes(), verdict));
    assert_eq!(
        (rig.proxy.requests(UPLOAD).len(), &rig.pool.status(&job).unwrap()["attempts"]),
        (1, &json!(1))
    );
}

#[test]
fn jobs_on_one_container_run_one_at_a_time() {
    // During an upload the engine answers nothing about the container; during an exec it does.
    for transport in ["archive", "exec"] {
        let rig = Rig::new();
        let _workers = [(); 2].map(|()| rig.worker(&["--concurrency", "1"]));
        let (first, second) =
            (rig.job().with("transport", transport), rig.job().with_source("dest", "/second"));
        rig.stall(&first);
        rig.pool.publish(&second);
        rig.pool.wait_for_a_postponed_job();
        assert_eq!(rig.proxy.requests("path=%2Fsecond").len(), 0);
        rig.proxy.mend();
        for verdict in [rig.pool.next_result(), rig.pool.next_result()] {
            assert_eq!((verdict.kind(), &verdict["data"]["attempt"]), ("succeeded", &json!(1)));
        }
    }
}

#[test]
fn a_job_waits_for_a_container_that_its_creator_may_still_replace() {
    let (rig, made) = (Rig::new(), Sandbox::reserve());
    let (_worker, retries) = (rig.worker(&["--allow-image", GNU]), rig.pool.subscribe("retrying"));
    let creator = job(&made.name, &rig.tree, "/app").with("create", json!({"image": GNU}));
    rig.proxy.inject(UPLOAD, Fault::Refuse);
    rig.pool.publish(&creator);
    (0..2).for_each(|_| assert_eq!(rig.pool.next_event(&retries)["subject"], creator["id"]));
    rig.proxy.mend();
    rig.pool.publish(&job(&made.name, &rig.tree, "/second"));
    for _ in 0..2 {
        rig.pool.next_result().assert_succeeded();
    }
    made.sh("test -f /app/README.md; test -f /second/README.md");
}

#[test]
fn a_container_that_takes_over_the_name_is_safe() {
    let rig = Rig::new();
    let (worker, job) = (rig.worker(&[]), rig.job());
    rig.stall(&job);
    drop(worker);
    rig.proxy.mend();
    rig.sandbox.docker(&["rm", "-f"]);
    rig.sandbox.make(&["run", "-d"], BUSYBOX, &[]);

    let _worker = rig.worker(&[]);
    assert_eq!(rig.pool.result_of(&job).text("/data/error/code"), "container_not_found");
    rig.sandbox.sh("test ! -e /app");
}
