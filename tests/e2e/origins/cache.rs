//! One fetch for many jobs, whatever is killed, and never a stale or a half entry.

use longshore_tests::*;

use super::{AUDIT, Rig};

#[test]
fn jobs_in_several_workers_fetch_once_and_wait_without_a_slot() {
    let rig = Rig::new();
    let workers = [(); 2].map(|()| rig.worker(&["--concurrency", "1"]));
    let sandboxes = [(); 3].map(|()| Sandbox::create(BARE, &[]));
    let cases = [
        (
            "archive",
            json!({"url": rig.web.at("app.tgz"), "sha256": rig.web.root.sha256("app.tgz")}),
            "app.tgz",
        ),
        ("file", json!({"url": rig.web.at("app/answer")}), "answer"),
        ("git", json!({"url": rig.web.at("app"), "ref": rig.commit("main")}), "info/refs"),
    ];
    for (origin, fields, request) in cases {
        rig.web.inject(request, 1, Answer::Hold);
        let jobs = sandboxes
            .each_ref()
            .map(|sandbox| job_from(&sandbox.name, origin, fields.clone(), &unique("/dest")));
        rig.pool.publish(&jobs[0]);
        rig.web.wait_until_holding(1);
        for job in &jobs[1..] {
            rig.pool.publish(job);
            rig.pool.wait_until_it_waits(job, "fetch");
        }
        workers[0].wait_for_metric(r#"longshore_jobs_waiting{reason="fetch"}"#, 2.);
        rig.run("file", json!({"text": "the other slot is free"})).assert_succeeded();

        rig.web.mend();
        let verdicts = jobs.map(|_| rig.pool.next_result());
        assert_eq!(
            verdicts.iter().filter(|verdict| verdict.assert_succeeded()["cached"] == true).count(),
            2
        );
        assert!(verdicts.iter().all(|verdict| verdict["data"]["attempt"] == 1));
        // Git lists the refs first.
        assert_eq!(
            rig.web.take_traffic().0.iter().filter(|head| head.contains(request)).count(),
            if origin == "git" { 2 } else { 1 }
        );
    }
}

#[test]
fn a_url_is_served_from_the_cache_only_if_it_is_known_not_to_have_changed() {
    let rig = Rig::new();
    let _worker = rig.worker(&[]);
    let load = |fields: Value| {
        let verdict = rig.run("file", fields);
        let report = verdict.assert_succeeded();
        let content = rig.sandbox.sh(&format!("cat {}", report.text("/dest")));
        (content, report["cached"] == true, rig.web.take_traffic().1)
    };
    let url = rig.web.at("data");
    for has_etags in [false, true] {
        rig.web.set(Settings { has_etags, ..Settings::default() });
        for content in ["one", "two"] {
            rig.web.root.file("data", content);
            assert_eq!(load(json!({"url": url})).0, content);
            let sent = if has_etags { 0 } else { 3 };
            assert_eq!(load(json!({"url": url})), (content.to_owned(), has_etags, sent));
        }
    }

    let signed = |signature: &str| json!({"url": format!("{url}?{signature}"), "sha256": rig.web.root.sha256("data")});
    let mut job = rig.job("file", signed("first"));
    let verdict = rig.pool.run(&job);
    job["sources"][0]["file"] = signed("second");
    assert_eq!((rig.pool.run(&job), rig.web.take_traffic().0.len()), (verdict, 0));
}

#[test]
fn a_kill_in_mid_fetch_leaves_no_process_and_no_half_entry() {
    let rig = Rig::new();
    rig.web.root.sh("cd app; head -c 1000000 /dev/urandom > bulk; git add .; git commit -qm bulk; tar -cf ../bulk.tar bulk");
    let cases = [
        (
            "git",
            json!({"url": rig.web.at("app"), "ref": rig.commit("main")}),
            "app/git-upload-pack",
        ),
        ("archive", json!({"url": rig.web.at("bulk.tar")}), "bulk.tar"),
    ];
    for (origin, fields, request) in cases {
        let (doomed, job) = (rig.worker(&[]), rig.job(origin, fields));
        rig.web.inject(request, 1, Answer::Hold);
        rig.pool.publish(&job);
        rig.web.wait_until_holding(1);
        assert_eq!(super::faults::has_process_for(&rig.web), origin == "git");
        drop(doomed);
        wait_until("git to end", || !super::faults::has_process_for(&rig.web));
        rig.web.mend();

        let worker = rig.worker(&[]);
        let verdict = rig.pool.result_of(&job);
        assert_eq!(rig.inside(&verdict, "sha256sum bulk")[..64], rig.web.root.sha256("app/bulk"));
        wait_until("the leftovers to go", || rig.pool.state.sh("ls cache/v1/scratch").is_empty());
        rig.pool.assert_drained(worker);
    }
}

#[test]
fn an_entry_in_use_outlasts_eviction_and_pruning() {
    let (rig, engine, other) =
        (Rig::new(), Proxy::to_engine(&Engine::default()), Sandbox::create(BARE, &[]));
    let tree = Tree::bulky();
    rig.web.root.sh(&format!("tar -czf bulky.tgz -C {} .", tree.path().display()));
    let worker = Worker::ready(
        rig.worker_command(&["--cache-size", "1"]).env("DOCKER_HOST", &engine.address),
    );
    let slow = rig.job("archive", json!({"url": rig.web.at("bulky.tgz")}));
    engine.inject(
        &format!("{}/archive?path=%2F&", rig.sandbox.inspect("{{.Id}}")),
        Fault::HoldAfter(1 << 20),
    );
    rig.pool.publish(&slow);
    engine.wait_until_holding(1);

    rig.pool
        .run(&job_from(&other.name, "archive", json!({"url": rig.web.at("app.tgz")}), "/app"))
        .assert_succeeded();
    worker.wait_for_metric("longshore_cache_evictions_total", 1.);
    rig.pool.command(&["cache", "prune"]).run().assert_exit(0, "kept 1 entry");
    let [entry] = &rig.cached()[..] else { panic!("{:?}", rig.cached()) };
    assert_eq!(
        (entry.text("/source"), &entry["in_use"]),
        (&*rig.web.at("bulky.tgz"), &json!(true))
    );
    assert!(worker.metric("longshore_cache_bytes") > 32e6);

    engine.mend();
    let verdict = rig.pool.result_of(&slow);
    rig.sandbox.listing(verdict.assert_succeeded().text("/dest")).assert_is(&tree.expected(0, 0));
    worker.wait_for_metric("longshore_cache_entries", 0.);
}

#[test]
fn a_damaged_repository_in_the_cache_is_fetched_anew() {
    let rig = Rig::new();
    let _worker = rig.worker(&[]);
    rig.run("git", json!({"url": rig.web.at("app")})).assert_succeeded();
    rig.pool.state.sh("for pack in cache/v1/entries/*/content/objects/pack/*.pack; do chmod u+w $pack; : > $pack; done");
    for reference in [rig.commit("main"), "v1".to_owned()] {
        let verdict = rig.run("git", json!({"url": rig.web.at("app"), "ref": reference}));
        assert_eq!(rig.with_git(&verdict, AUDIT), "1");
    }
    rig.pool.command(&["cache", "list"]).run().assert_exit(0, "4 entries");
    wait_until("an empty cache", || {
        rig.pool.command(&["cache", "prune", "--json"]).run().json()["kept"] == 0
    });
}

#[test]
fn an_etag_counts_only_for_the_url_that_gave_it() {
    let rig = Rig::new();
    let _worker = rig.worker(&[]);
    rig.web.set(Settings { has_etags: true, ..Settings::default() });
    rig.web.root.file("v1", "one").file("v2", "two");
    rig.web.inject("latest", 1, Answer::Redirect("v1".to_owned()));
    rig.run("file", json!({"url": rig.web.at("latest")})).assert_succeeded();
    rig.web.inject("latest", usize::MAX, Answer::Redirect("v2".to_owned()));
    // This is how a server answers whose two files happen to have one ETag.
    rig.web.inject("v2", 1, Answer::Status(304, ""));
    let verdict = rig.run("file", json!({"url": rig.web.at("latest")}));
    assert_eq!(verdict.assert_succeeded()["sha256"], rig.web.root.sha256("v2"));
}

#[test]
fn files_whose_whole_path_is_too_long_for_the_system_count_and_are_deleted() {
    let rig = Rig::new();
    let deep = vec!["d".repeat(250); 16].join("/");
    rig.web.root.sh(&format!(
        "head -c 2M /dev/zero > bulk; tar -czf deep.tgz --transform 's,^,{deep}/e/,' bulk"
    ));
    let _worker = rig.worker(&[]);
    rig.run("archive", json!({"url": rig.web.at("deep.tgz")})).assert_succeeded();
    assert!(rig.cached()[0]["bytes"].as_u64().unwrap() > 2 << 20);
    wait_until("the cache to be empty", || {
        rig.pool.command(&["cache", "prune"]).run().ok();
        rig.pool.state.sh("find cache/v1/entries cache/v1/scratch -mindepth 1 -prune").is_empty()
    });
}
