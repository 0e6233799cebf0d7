//! Archives and single files. `host::archivers` has those that need other programs, and the
//! worker's unit tests the hostile ones.

use longshore_tests::*;

use super::Rig;

#[test]
fn an_archive_arrives_whole_from_a_url_a_path_or_the_job_itself() {
    let (rig, tree) = (Rig::new(), Tree::small());
    tree.symlink("out", "/etc/passwd")
        .hard_link("src/same", "README.md")
        .directory("empty")
        .chmod("src", 0o555);
    let root = &rig.web.root;
    root.sh(&format!("tar -czf tree.zip -C {} .", tree.path().display()));
    let _worker = rig.worker(&["--source-root", root.path().to_str().unwrap()]);
    let (sha256, bytes) = (root.sha256("tree.zip"), std::fs::read(root.place("tree.zip")).unwrap());
    for (field, value, shown) in [
        ("url", rig.web.at("tree.zip"), None),
        ("path", root.place("tree.zip").display().to_string(), None),
        ("base64", base64(bytes), Some("inline")),
    ] {
        let verdict = rig.run("archive", json!({field: value, "sha256": sha256.to_uppercase()}));
        let report = verdict.assert_succeeded();
        assert_eq!(
            [report.text("/path"), report.text("/sha256")],
            [shown.unwrap_or(&value), &sha256]
        );
        rig.sandbox.listing(report.text("/dest")).assert_is(&tree.expected(0, 0));

        let wrong = rig.job("archive", json!({field: value, "sha256": "0".repeat(64)}));
        rig.pool.run(&wrong).assert_failed("checksum_mismatch", "kept");
        rig.sandbox.sh(&format!("test ! -e {}", wrong.text("/sources/0/dest")));
    }
    let stripped = rig.run("archive", json!({"url": rig.web.at("app.tgz"), "strip_components": 1}));
    assert_eq!(rig.inside(&stripped, "ls"), "n");
    rig.run("archive", json!({"path": tree.place("README.md")}))
        .assert_failed("source_not_allowed", "kept");
    rig.run("archive", json!({"path": "/dev/stdin"})).assert_failed("source_not_allowed", "kept");
}

#[test]
fn a_file_gets_its_content_and_its_mode() {
    let rig = Rig::new();
    let _worker = rig.worker(&[]);
    let cases = [
        (json!({"text": ""}), "644 0", 0),
        (json!({"text": "é\n", "mode": "000"}), "0 3", 0),
        (json!({"base64": "AP8\n", "mode": "4755"}), "755 2", 1),
        (json!({"url": rig.web.at("app/answer"), "mode": "0700"}), "700 3", 0),
    ];
    for (fields, found, warnings) in cases {
        let verdict = rig.run("file", fields);
        let report = verdict.assert_succeeded();
        let seen =
            rig.sandbox.sh(&format!("stat -c '%a %s' {0}; sha256sum < {0}", report.text("/dest")));
        assert_eq!(seen, format!("{found}\n{}  -", report.text("/sha256")));
        assert_eq!(verdict.warning_codes().len(), warnings);
    }
}

#[test]
fn what_is_no_archive_or_too_large_is_refused_and_not_kept() {
    let rig = Rig::new();
    rig.web.root.sh(
        "echo '<!DOCTYPE html><title>Sign in</title>' > login.tgz; head -c 100 app.tgz > cut.tgz
         tar -cPf leaving.tar app/../app/run; truncate -s 100M zeros; tar -czf bomb.tgz zeros; tar -czf many.tgz app",
    );
    rig.web.inject("endless", 1, Answer::Endless);
    let _worker = rig.worker(&["--max-bytes", "1MB", "--max-files", "20"]);
    let cases = [
        ("login.tgz", "bad_archive", "a web page"),
        ("cut.tgz", "bad_archive", "was cut"),
        ("leaving.tar", "bad_archive", "app/../app/run"),
        ("missing.tgz", "source_not_found", "404"),
        ("endless", "limit_exceeded", "--max-bytes"),
        ("bomb.tgz", "limit_exceeded", "--max-bytes"),
        ("many.tgz", "limit_exceeded", "--max-files"),
    ];
    for (name, code, words) in cases {
        let verdict = rig.run("archive", json!({"url": rig.web.at(name)}));
        verdict.assert_failed(code, "kept");
        assert!(verdict.text("/data/error/message").contains(words), "{verdict}");
        assert_eq!(verdict["data"]["attempt"], 1);
    }
    wait_until("the cache to be empty", || rig.pool.state.sh("find cache -mindepth 3").is_empty());
}

#[test]
fn files_that_are_stripped_away_count_as_skipped() {
    let rig = Rig::new();
    let _worker = rig.worker(&[]);
    let (url, sha256) = (rig.web.at("app.tgz"), rig.web.root.sha256("app.tgz"));
    let bytes = std::fs::read(rig.web.root.place("app.tgz")).unwrap();
    for (fields, label, was_cached) in [
        (json!({"url": url, "sha256": sha256}), &*url, false),
        (json!({"url": url, "sha256": sha256}), &url, true),
        (json!({"base64": base64(bytes)}), "inline", false),
    ] {
        let verdict = rig.run("archive", fields.with("strip_components", 1));
        let report = verdict.assert_succeeded();
        let skipped = |name| json!({"path": format!("{label}/{name}"), "reason": "stripped"});
        assert_eq!(report["skipped_paths"], json!([skipped("run"), skipped("link")]));
        assert_eq!((&report["skipped"], &report["cached"]), (&json!(2), &json!(was_cached)));
    }
}

#[test]
fn the_owner_can_enter_every_directory_of_an_archive() {
    let (tree, sandbox) = (Tree::small(), Sandbox::run(GNU, &["--user", "agent"]));
    for mode in ["666", "0"] {
        tree.sh(&format!(
            "tar -cf closed.tar --no-recursion --mode {mode} . src; tar -rf closed.tar src/*"
        ));
        let verdict =
            import(tree.place("closed.tar"), &sandbox, &format!("/{mode}"), &["--unpack"]);
        assert_eq!(verdict.warning_codes(), ["mode_not_kept"]);
        assert_eq!(sandbox.sh_as("agent", &format!("cat /{mode}/src/*")), "fn main() {}");
    }
}

#[test]
fn other_global_ignore_rules_get_another_base() {
    let rig = Rig::new();
    let _worker = rig.worker(&["--allow-image", BUSYBOX]);
    for (ignored, left) in [("run", "link\nsrc"), ("link", "run\nsrc")] {
        let sandbox = Sandbox::reserve();
        let job = job_from(&sandbox.name, "archive", json!({"url": rig.web.at("app.tgz")}), "/app")
            .with("create", json!({"image": BUSYBOX}))
            .with_source("method", "overlay")
            .with_source("gitignore", true)
            .with_source("global_ignore", json!([ignored]));
        assert_eq!(rig.pool.run(&job).assert_succeeded()["transport"], "overlay");
        assert_eq!(sandbox.sh("ls /app"), left);
    }
    let engine = Engine::default();
    engine.command(&["volume", "rm", "-f"]).args(engine.volumes_of(&rig.pool.name)).run();
}
