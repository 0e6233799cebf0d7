//! What a sandbox gets of a repository.

use longshore_tests::*;

use super::{AUDIT, Rig};

#[test]
fn a_pool_with_no_source_root_fills_a_sandbox_from_git_an_archive_and_a_patch() {
    let (rig, made) = (Rig::new(), Sandbox::reserve());
    let _worker = rig.worker(&["--allow-image", BUSYBOX]);
    let patch = "--- a/src/n\n+++ b/src/n\n@@ -1 +1 @@\n-2\n+fixed\n";
    let sources = json!([
        {"git": {"url": rig.web.at("app"), "ref": "v1"}, "dest": "/work"},
        {"archive": {"url": rig.web.at("app.tgz?signature=1")}, "dest": "/data", "exclude": ["link"]},
        {"file": {"text": patch, "mode": "600"}, "dest": "/tmp/fix.patch"},
    ]);
    let job = job(&made.name, "/", "/").with("sources", sources).with("owner", "agent");
    let verdict = rig.pool.run(&job.with("create", json!({"image": BUSYBOX})));

    verdict.assert_succeeded();
    let told = |index: usize, field: &str| verdict.text(&format!("/data/sources/{index}/{field}"));
    assert_eq!([told(0, "path"), told(0, "commit")], [rig.web.at("app"), rig.commit("v1")]);
    assert_eq!(
        [told(1, "path"), told(1, "sha256")],
        [rig.web.at("app.tgz"), rig.web.root.sha256("app.tgz")]
    );
    assert_eq!(
        [told(2, "path"), told(2, "sha256")],
        ["inline", &made.sh("sha256sum /tmp/fix.patch")[..64]]
    );
    assert_eq!(
        [made.stat("/work/run"), made.stat("/tmp/fix.patch")],
        ["1000:1000 755", "1000:1000 600"]
    );
    assert_eq!(made.sh("ls /data"), "run\nsrc");
    let work = made.copy_of("/work");
    work.file(".git/fix.patch", made.sh("cat /tmp/fix.patch") + "\n");
    assert_eq!(
        work.sh("git update-index --refresh; git apply --index .git/fix.patch; cat src/n"),
        "fixed"
    );
}

#[test]
fn every_kind_of_ref_gives_a_clean_checkout_with_nothing_that_it_cannot_reach() {
    let rig = Rig::new();
    let _worker = Worker::ready(&mut wrapped(
        &["sh", "-c", "umask 077; exec \"$@\"", "sh"],
        &rig.pool.worker_command(&["--allow-url", &rig.web.url]),
    ));
    let (url, first) = (rig.web.at("app"), rig.commit("main~2"));
    // The whole history comes first, so that the cache has what must not arrive later.
    let cases = [
        (
            Value::Null,
            0,
            "main",
            "3\nheads/main\nremotes/origin/HEAD\nremotes/origin/main\ntags/later\ntags/v1",
        ),
        (json!("v1"), 1, "v1", "1\ntags/v1"),
        (json!("refs/pull/7/head"), 2, "refs/pull/7/head", "2\ntags/v1"),
        (json!(first.to_uppercase()), 5, "main~2", "1"),
        (json!("refs/tags/v1"), 0, "v1", "2\ntags/v1"),
    ];
    for (reference, depth, commit, history_and_refs) in cases {
        let verdict = rig.run("git", json!({"url": url, "ref": reference, "depth": depth}));
        let script = format!(
            "git rev-parse HEAD; git remote get-url origin; {AUDIT}; git for-each-ref --format='%(refname:lstrip=1)'"
        );
        assert_eq!(
            rig.with_git(&verdict, &script),
            format!("{}\n{url}\n{history_and_refs}", rig.commit(commit))
        );
        assert_eq!(
            rig.inside(&verdict, "find . ! -type l ! -perm -044; stat -c %a . src/n"),
            "755\n644"
        );
    }

    let bare = rig.job("git", json!({"url": url, "git_dir": false})).with_source("gitignore", true);
    assert_eq!(
        rig.inside(&rig.pool.run(&bare), "echo $(ls -A)"),
        ".gitattributes .gitignore answer link run src"
    );
}

#[test]
fn a_second_commit_brings_only_what_is_new_and_a_cached_one_makes_no_request() {
    let rig = Rig::new();
    let (worker, url) = (rig.worker(&[]), rig.web.at("app"));
    rig.web.root.sh("cd app; head -c 1000000 /dev/urandom > bulk; git add .; git commit -qm bulk");
    let load = |reference: &str| {
        let verdict = rig.run("git", json!({"url": url, "ref": reference}));
        assert_eq!(rig.with_git(&verdict, AUDIT), "1");
        let (requests, bytes) = rig.web.take_traffic();
        (verdict.assert_succeeded()["cached"] == true, requests.len(), bytes)
    };
    assert!(matches!(load("main"), (false, _, 1_000_000..)));
    rig.web.root.sh("cd app; echo 4 > src/n; git commit -qam four");
    assert!(matches!(load("main"), (false, _, ..10_000)));
    assert!(matches!(load("main"), (true, 1.., ..1000)));
    for commit in ["main", "main~1", "main"] {
        assert_eq!(load(&rig.commit(commit)), (true, 0, 0));
    }
    assert_eq!(worker.metric(r#"longshore_cache_lookups_total{result="hit"}"#), 4.);
    assert!(worker.metric("longshore_fetched_bytes_total") >= 1e6);
}

#[test]
fn every_attempt_loads_the_commit_that_the_ref_first_named() {
    let (rig, engine) = (Rig::new(), Proxy::to_engine(&Engine::default()));
    let worker = Worker::ready(
        rig.worker_command(&["--cache-size", "0"]).env("DOCKER_HOST", &engine.address),
    );
    let (job, first) =
        (rig.job("git", json!({"url": rig.web.at("app"), "ref": "main"})), rig.commit("main"));
    engine.inject(UPLOAD, Fault::Refuse);
    rig.pool.publish(&job);
    worker.process.wait_until_it_says("will try again");
    rig.web.root.sh("cd app; echo 4 > src/n; git commit -qam four");
    engine.mend();
    let verdict = rig.pool.result_of(&job);
    assert_eq!(
        (verdict.text("/data/sources/0/commit"), &*rig.inside(&verdict, "cat src/n")),
        (&*first, "3")
    );
}

#[test]
fn servers_that_hand_out_only_tips_or_only_files_work_too() {
    let rig = Rig::new();
    rig.web.root.sh("git clone -q --bare app dumb.git; git -C dumb.git update-server-info
                     git init -q --object-format=sha256 long; git -C long commit -q --allow-empty -m one");
    let _worker = rig.worker(&[]);
    let (old, dumb) = (
        || Settings { is_old: true, ..Settings::default() },
        Settings { is_dumb: true, ..Settings::default() },
    );
    let cases = [
        (old(), "app", "v1".to_owned(), "1"),
        (old(), "app", rig.commit("main~2"), "1"),
        (dumb, "dumb.git", "main".to_owned(), "1"),
        (Settings::default(), "long", "HEAD".to_owned(), "1"),
    ];
    for (settings, name, reference, commits) in cases {
        rig.web.set(settings);
        let verdict = rig.run("git", json!({"url": rig.web.at(name), "ref": reference}));
        assert_eq!(rig.with_git(&verdict, AUDIT), commits, "{name} {reference}");
    }
    rig.web.set(Settings { is_dumb: true, ..Settings::default() });
    let whole = rig.run("git", json!({"url": rig.web.at("dumb.git"), "depth": 0}));
    assert_eq!(rig.with_git(&whole, AUDIT), "3");
    rig.web.set(old());
    rig.run("git", json!({"url": rig.web.at("app"), "ref": "1".repeat(40)}))
        .assert_failed("source_not_found", "kept");
}

#[test]
fn what_is_missing_closed_or_too_large_fails_at_the_first_attempt() {
    let rig = Rig::new();
    rig.web.root.sh(
        "git init -q empty; git init -q -b main bomb; cd bomb; id=$(echo x | git hash-object -w --stdin); kind='100644 blob'
         git branch hostile $(git commit-tree -m x $(printf '%s %s\\t.git\\n' \"$kind\" $id | git mktree))
         for level in $(seq 30); do
             id=$(printf '%s %s\\t%s\\n' \"$kind\" $id a \"$kind\" $id b | git mktree); kind='040000 tree'
         done
         git branch main $(git commit-tree -m x $id)",
    );
    let _worker = rig.worker(&["--max-files", "1000"]);
    let tag = rig.web.root.sh("git -C app rev-parse v1");
    let cases = [
        ("nothing", "HEAD", "source_not_found"),
        ("empty", "HEAD", "source_not_found"),
        ("app", "no-such-branch", "source_not_found"),
        ("app", &"1".repeat(40), "source_not_found"),
        ("app", &tag, "source_not_found"),
        ("bomb", "main", "limit_exceeded"),
        ("bomb", "hostile", "fetch_failed"),
    ];
    for (name, reference, code) in cases {
        let verdict = rig.run("git", json!({"url": rig.web.at(name), "ref": reference}));
        verdict.assert_failed(code, "kept");
        assert_eq!(verdict["data"]["attempt"], 1, "{verdict}");
    }
    rig.web.set(Settings { login: Some("Bearer other".to_owned()), ..Settings::default() });
    let closed = rig.job("git", json!({"url": rig.web.at("app")})).with("on_failure", "remove");
    rig.pool.run(&closed).assert_failed("source_unreadable", "removed");
}
