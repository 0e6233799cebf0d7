//! Nothing of an attempt that broke off spoils the next one, or a later job.

use longshore_tests::*;

use super::Rig;

/// The source's large file vanishes while it is sent, which fails the first attempt.
fn run_while_a_file_vanishes(rig: &Rig, job: &Value) -> Value {
    rig.tree.hole("bulk", 32 << 20);
    rig.stall(job);
    std::fs::remove_file(rig.tree.place("bulk")).unwrap();
    rig.proxy.mend();
    let verdict = rig.pool.result_of(job);
    assert_eq!((verdict.kind(), &verdict["data"]["attempt"]), ("succeeded", &json!(2)));
    verdict
}

#[test]
fn what_has_left_the_source_is_deleted_by_the_next_attempt() {
    let rig = Rig {
        sandbox: Sandbox::run(GNU, &["--user", "agent", "--tmpfs", "/scratch"]),
        ..Rig::new()
    };
    let _worker = rig.worker(&[]);
    rig.tree.chmod("", 0o750);
    for (transport, dest) in [("archive", "/one/app"), ("exec", "/two"), ("exec", "/scratch/app")] {
        let job = rig.job().with("transport", transport).with_source("dest", dest);
        assert!(run_while_a_file_vanishes(&rig, &job).warning_codes().is_empty());
        rig.sandbox.listing(dest).assert_is(&rig.tree.expected(1000, 1000));
    }
}

#[test]
fn a_created_containers_volume_is_cleared_too_if_it_outlives_the_container() {
    let (rig, made, host, profiles) =
        (Rig::new(), Sandbox::reserve(), Tree::empty(), Tree::empty());
    let binds = [format!("{}:/shared", host.path().display())];
    profiles.file(
        "default.json",
        json!({"HostConfig": {"Binds": binds, "NetworkMode": "none"}}).to_string(),
    );
    let profiles = profiles.path().to_str().unwrap();
    let _worker =
        rig.worker(&["--allow-image", GNU, "--allow-host-writes", "--profiles", profiles]);
    let owner = rustix::process::geteuid().as_raw().to_string();
    let job = job(&made.name, &rig.tree, "/shared/app").with("create", json!({"image": GNU}));
    run_while_a_file_vanishes(&rig, &job.with("owner", owner));
    assert_eq!(host.sh("ls app"), "README.md\nsrc");
}

#[test]
fn a_retry_deletes_only_what_the_job_wrote() {
    let rig = Rig::new();
    let (_worker, retries) = (rig.worker(&[]), rig.pool.subscribe("retrying"));
    rig.sandbox.sh("mkdir /old; echo mine > /old/mine");
    for (transport, dest) in [("archive", "/old"), ("exec", "/new")] {
        rig.tree.hole("bulk", 32 << 20).file("a/gone/file", "").file("a/used/file", "");
        let job = rig.job().with("transport", transport).with_source("dest", dest);
        rig.stall(&job);
        rig.tree.sh("rm -r bulk a");
        rig.proxy.mend();
        rig.pool.next_event(&retries);
        // The next attempt comes a second later, and waits here until the sandbox has written.
        rig.proxy.inject("/json", Fault::HoldAfter(0));
        rig.sandbox.sh(&format!("cd {dest}; echo mine > mine; mkdir -p a/used; touch a/used/mine"));
        rig.proxy.mend();
        assert!(rig.pool.result_of(&job).warning_codes().is_empty());
        let found = rig.sandbox.sh(&format!("cd {dest}; echo $(find * | sort)"));
        assert_eq!(found, "README.md a a/used a/used/mine mine src src/main.rs");
    }
}

#[test]
fn a_retry_never_clears_what_another_job_has_written_meanwhile() {
    let rig = Rig::new();
    assert_is_spared(&rig, &rig.sandbox);

    let host = Tree::empty();
    let flags = ["--volume", &format!("{}:/work", host.path().display())];
    assert_is_spared(
        &Rig { sandbox: Sandbox::run(GNU, &flags), ..Rig::new() },
        &Sandbox::run(GNU, &flags),
    );
}

/// Between two attempts of a job, another writes inside its `dest` through `neighbour`.
fn assert_is_spared(rig: &Rig, neighbour: &Sandbox) {
    let owner = rustix::process::geteuid().as_raw().to_string();
    let broken_off = rig.job().with_source("dest", "/work/app").with("owner", &*owner);
    let worker = rig.worker(&["--allow-host-writes"]);
    rig.stall(&broken_off);
    drop(worker);
    rig.proxy.cut_all();
    rig.proxy.mend();
    rig.pool.wait_until_nobody_consumes();
    wait_for("the job to be back", || rig.pool.amqp.take(&rig.pool.queue("jobs")));

    let _worker = rig.worker(&["--allow-host-writes"]);
    let other = job(&neighbour.name, rig.tree.place("src"), "/work/app/other").with("owner", owner);
    rig.pool.run(&other).assert_succeeded();
    rig.pool.run(&broken_off).assert_succeeded();
    assert_eq!(rig.sandbox.sh("ls /work/app/other"), "main.rs");
}

#[test]
fn a_restart_between_two_sources_fails_the_attempt() {
    let rig = Rig { sandbox: Sandbox::run(GNU, &["--tmpfs", "/scratch"]), ..Rig::new() };
    let _worker = rig.worker(&[]);
    let source = |dest| json!({"path": rig.tree.place("src"), "dest": dest});
    rig.proxy.inject(UPLOAD, Fault::HoldAfter(0));
    rig.pool
        .publish(&rig.job().with("sources", json!([source("/scratch/first"), source("/second")])));
    rig.proxy.wait_until_holding(1);
    rig.sandbox.docker(&["restart", "-t", "0"]);
    rig.proxy.mend();
    rig.pool.next_result().assert_succeeded();
    rig.sandbox.sh("test -f /scratch/first/main.rs -a -f /second/main.rs");
}

#[test]
fn a_container_that_died_under_a_job_is_reported() {
    let rig = Rig::new();
    let _worker = rig.worker(&[]);
    rig.proxy.inject(UPLOAD, Fault::HoldAfter(0));
    rig.pool.publish(&rig.job());
    rig.proxy.wait_until_holding(1);
    rig.sandbox.docker(&["kill"]);
    rig.proxy.mend();
    assert_eq!(rig.pool.next_result().warning_codes(), ["container_exited"]);
}

#[test]
fn no_job_writes_while_an_earlier_jobs_tar_may_live() {
    let rig = Rig::new();
    let _worker = rig.worker(&[]);
    let (first, second) =
        (rig.job().with("transport", "exec").with("on_failure", "keep"), rig.job());
    rig.stall(&first);
    rig.sandbox.docker(&["pause"]);
    rig.proxy.mend();
    rig.pool.command(&["cancel", first.text("/id")]).run().ok();
    rig.pool.result_of(&first).assert_failed("cancelled", "kept");

    (0..4).for_each(|_| {
        rig.pool.publish(&rig.job().with("timeout_secs", 2).with("on_failure", "keep"))
    });
    (0..4).for_each(|_| rig.pool.next_result().assert_failed("timeout", "kept"));
    rig.pool.publish(&second);
    rig.pool.wait_until_it_waits(&second, "earlier_transfer");
    rig.sandbox.docker(&["unpause"]);
    rig.pool.result_of(&second).assert_succeeded();
    rig.assert_filled();
}

#[test]
#[cfg(target_os = "linux")]
fn a_worker_that_is_out_of_descriptors_spends_no_attempt() {
    use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

    let rig = Rig::new();
    let (worker, job) = (rig.worker(&[]), rig.job());
    rig.tree.file("d/".repeat(100) + "deep", "x");
    let (pid, usual) =
        (Pid::from_raw(worker.process.pid().cast_signed()), getrlimit(Resource::Nofile));
    prlimit(pid, Resource::Nofile, Rlimit { current: Some(64), ..usual }).unwrap();
    rig.pool.publish(&job);
    wait_until("the attempt to end", || {
        rig.pool
            .status(&job)
            .is_some_and(|job| job["event"].is_object() || job["waiting_for"] == "resources")
    });
    prlimit(pid, Resource::Nofile, usual).unwrap();
    let verdict = rig.pool.result_of(&job);
    assert_eq!((verdict.kind(), &verdict["data"]["attempt"]), ("succeeded", &json!(1)));
}
