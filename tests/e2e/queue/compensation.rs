//! A failure at any stage removes the container, and the event says so.

use std::process::Command;

use longshore_tests::*;

use super::Rig;

/// Root reads anything, so its worker runs without that privilege.
fn unprivileged(worker: &Command) -> Command {
    let setpriv = ["setpriv", "--bounding-set", "-dac_override,-dac_read_search"];
    wrapped(if rustix::process::geteuid().is_root() { &setpriv } else { &[] }, worker)
}

#[test]
fn a_failure_at_each_stage_removes_the_container() {
    let rig = Rig::new();
    let worker = Worker::ready(&mut unprivileged(&rig.worker_command(&[])));
    let (closed_directory, closed_file) = (Tree::small(), Tree::bulky());
    closed_directory.chmod("src", 0o000);
    closed_file.chmod("src/main.rs", 0o000);
    let stages = [
        (
            "open",
            rig.job().with_source("path", json!(rig.tree.place("missing"))),
            "source_not_found",
            Some(rig.tree.place("missing")),
        ),
        (
            "walk",
            rig.job().with_source("path", json!(closed_directory.path())),
            "source_unreadable",
            Some(closed_directory.place("src")),
        ),
        (
            "read",
            rig.job().with_source("path", json!(closed_file.path())),
            "source_unreadable",
            Some(closed_file.place("src/main.rs")),
        ),
        ("owner", rig.job().with("owner", "nobody"), "owner_not_found", None),
        (
            "upload",
            rig.job().with_source("dest", "/taken"),
            "dest_conflict",
            Some("/taken/README.md".into()),
        ),
    ];
    for (stage, job, code, path) in stages {
        let sandbox = Sandbox::run(BUSYBOX, &["--volume", "/anonymous"]);
        let volume = sandbox.inspect("{{range .Mounts}}{{.Name}}{{end}}");
        sandbox.sh("mkdir -p /taken/README.md");
        let event = rig.pool.run(&job.with("container", &*sandbox.name));
        event.assert_failed(code, "removed");
        assert_eq!(event["data"]["error"]["path"], json!(path), "{stage}");
        assert!(!sandbox.exists(), "{stage}");
        assert_ne!(
            Engine::default().docker(&["volume", "inspect", &volume]).code,
            Some(0),
            "{stage}"
        );
    }
    assert_eq!(worker.metric(r#"longshore_compensations_total{result="removed"}"#), 5.);
}

#[test]
fn unreadable_entries_can_be_skipped_and_excluded_ones_are_not_entered() {
    let rig = Rig::new();
    let _worker = Worker::ready(&mut unprivileged(&rig.worker_command(&[])));
    rig.tree
        .file("listable/file", "")
        .chmod("listable", 0o444)
        .chmod("src", 0o000)
        .chmod("bulk", 0o000);

    let event = rig.pool.run(&rig.job().with_source("unreadable", "skip"));
    assert_eq!(
        (&event.assert_succeeded()["skipped"], event.warning_codes()),
        (&json!(3), vec!["unreadable_skipped"])
    );
    assert_eq!(rig.sandbox.sh("ls -A /app"), ".hidden\nREADME.md");

    let event =
        rig.pool.run(&rig.job().with_source("exclude", json!(["src/", "listable", "bulk"])));
    assert_eq!(event.assert_succeeded()["excluded"], 3);
}

#[test]
fn keep_keeps_the_container() {
    let rig = Rig::new();
    let _worker = rig.worker(&[]);
    rig.pool
        .run(&rig.job().with("owner", "nobody").with("on_failure", "keep"))
        .assert_failed("owner_not_found", "kept");
    assert!(rig.sandbox.exists());
}

#[test]
fn a_removal_that_fails_is_tried_until_it_works_even_by_another_worker() {
    let rig = Rig::new();
    let worker = rig.worker(&[]);
    rig.proxy.inject("DELETE ", Fault::Refuse);
    let failing = rig.job().with("owner", "nobody");
    let verdict = rig.pool.run(&failing);
    verdict.assert_failed("owner_not_found", "pending");
    worker.wait_for_metric("longshore_pending_removals", 1.);
    assert_eq!(rig.pool.status(&failing).unwrap()["owes_removal"], true);
    // Nobody is handed a container that is about to go.
    assert_eq!(
        rig.pool.run(&rig.job().with("on_failure", "keep")).text("/data/error/code"),
        "container_not_found"
    );

    drop(worker);
    rig.proxy.mend();
    let worker = rig.worker(&[]);
    wait_until("the removal", || !rig.sandbox.exists());
    worker.wait_for_metric("longshore_pending_removals", 0.);
    assert_eq!(rig.pool.run(&failing), verdict);
}

#[test]
fn a_creation_that_cannot_be_looked_for_is_pending_and_counted() {
    let (rig, made) = (Rig::new(), Sandbox::reserve());
    let worker = rig.worker(&["--allow-image", GNU]);
    let job = rig.job().with("container", &*made.name).with("create", json!({"image": GNU}));
    rig.proxy.gate(|request| request.starts_with(b"POST "));
    rig.pool.publish(&job);
    rig.proxy.wait_until_holding(1);
    rig.proxy.inject(&format!("/containers/{}/json", made.name), Fault::Refuse);
    rig.pool.command(&["cancel", job.text("/id")]).run().ok();
    rig.pool.result_of(&job).assert_failed("cancelled", "pending");
    worker.wait_for_metric("longshore_pending_removals", 1.);
    rig.proxy.mend();
    worker.wait_for_metric("longshore_pending_removals", 0.);
}

#[test]
fn the_search_for_a_late_container_ends() {
    let rig = Rig::new();
    let mut worker = rig.worker(&["--allow-image", "*"]);
    // The engine refuses a name of one letter.
    let job = rig.job().with("container", "x").with("create", json!({"image": GNU}));
    rig.pool.run(&job).assert_failed("create_failed", "absent");
    worker.stop();
    let is_searching = || rig.pool.has_row("sandboxes WHERE state != 'gone'");
    assert!(is_searching());
    rig.pool.end_every_lease();
    let _worker = rig.worker(&[]);
    wait_until("the search to end", || !is_searching());
}

#[test]
fn a_container_whose_creation_lands_late_is_swept() {
    let (rig, late) = (Rig::new(), Sandbox::reserve());
    let _worker = rig.worker(&["--allow-image", GNU]);
    rig.proxy.inject("/containers/create", Fault::HoldAfter(0));
    let job = rig
        .job()
        .with("container", &*late.name)
        .with("create", json!({"image": GNU}))
        .with("timeout_secs", 2);
    rig.pool.run(&job).assert_failed("timeout", "absent");
    assert_eq!(rig.proxy.requests("/containers/create").len(), 1);

    let labels = [
        "--label",
        &format!("longshore.pool={}", rig.pool.name),
        "--label",
        &format!("longshore.job={}", job.text("/id")),
    ];
    let namesake = Sandbox::create(GNU, &labels);
    late.make(&["create"], GNU, &labels);
    wait_until("the sweep", || !late.exists());
    assert!(namesake.exists());
}
