//! What `direct` can write that the other transports cannot, or not as fast.

use longshore_tests::*;

use super::{DIRECT, import_under};
use crate::import::is_remapped;

#[test]
fn it_serves_what_no_other_transport_can() {
    let (tree, flags) = (Tree::small(), ["--read-only", "--user", "7:7", "--cap-drop", "ALL"]);
    let sandbox = Sandbox::run(BARE, &[&flags[..], &["--tmpfs", "/scratch:size=1m"]].concat());
    for dest in ["/scratch/new/app", "/dev/shm/app"] {
        import(&tree, &sandbox, dest, DIRECT).assert_succeeded();
        sandbox.listing(dest).assert_is(&tree.expected(7, 7));
    }
    sandbox.docker(&["pause"]);
    import(&tree, &sandbox, "/scratch", &["--replace", "--transport", "direct"]).assert_succeeded();
    sandbox.docker(&["unpause"]);
    sandbox.listing("/scratch").assert_is(&tree.expected(7, 7));

    let event = import(Tree::bulky(), &sandbox, "/scratch/full", DIRECT);
    event.assert_failed("no_space", "kept");
    assert_eq!(event.text("/data/error/path"), "/scratch/full/bulk");
}

#[test]
fn several_threads_keep_hard_links_and_closed_directories() {
    let tree = Tree::empty();
    tree.file("original", "shared");
    for index in 0..300 {
        let directory = format!("{}/{}", index % 5, index % 60);
        tree.file(format!("{directory}/{index}"), index.to_string());
        tree.hard_link(format!("{directory}/link-{index}"), "original");
    }
    tree.chmod("1", 0o555).chmod("1/1", 0o500).chmod("2", 0o2775);
    // These are the least capabilities that the manual names.
    let more = if is_remapped() { ",+setuid,+setgid" } else { "" };
    let least = format!("-all,+chown,+dac_override,+fowner,+sys_ptrace{more}");
    let sandbox = Sandbox::run(BUSYBOX, &["--user", "other", "--tmpfs", "/scratch"]);
    for dest in ["/app", "/app", "/scratch/app"] {
        let wrapper = ["LONGSHORE_STREAMS=4", "setpriv", "--bounding-set", &least];
        let event = import_under(&wrapper, &tree, &sandbox, dest);
        assert_eq!(event.assert_succeeded()["transport"], "direct");
        assert_eq!(event.assert_succeeded()["files"], 601);
        sandbox.listing(dest).assert_is(&tree.expected(1001, 2000));
    }
}

#[test]
fn it_writes_across_mounts_but_deletes_none() {
    let (tree, host) = (Tree::small(), Tree::small());
    tree.hard_link("src/twin", "README.md").file("volume/new", "x");
    let file = format!("{}:/app/deep/mounted", host.place("README.md").display());
    let mounts = ["--tmpfs", "/app/src", "--volume", "/app/volume", "--volume", &file];
    let sandbox = Sandbox::run(BUSYBOX, &mounts);
    sandbox.sh("cd /app; touch old deep/old src/kept volume/kept; mkdir -p a/b; ln -s /etc a/b/c");
    import(&tree, &sandbox, "/app", &["--replace", "--transport", "direct"]).assert_succeeded();
    let names = "README.md deep/mounted src/kept src/main.rs src/twin volume/kept volume/new";
    assert_eq!(Vec::from_iter(sandbox.listing("/app").file_names())[1..].join(" "), names);
    assert_eq!(
        sandbox.sh("cat /app/deep/mounted /app/src/twin /etc/group | head -n 2"),
        "hello\nhello"
    );
}

#[test]
fn a_new_container_is_started_first_for_it() {
    let (tree, sandbox) = (Tree::small(), Sandbox::reserve());
    let job = job(&sandbox.name, &tree, "/app")
        .with("create", json!({"image": BUSYBOX, "user": "agent"}));
    assert_eq!(
        import_job(&job.with("transport", "direct")).assert_succeeded()["transport"],
        "direct"
    );
    sandbox.listing("/app").assert_is(&tree.expected(1000, 1000));
}

#[test]
fn auto_goes_on_without_it_where_it_fails() {
    let (tree, sandbox) = (Tree::small(), Sandbox::run(BUSYBOX, &[]));
    sandbox.sh(&format!("mkdir -p /app/{}", "d/".repeat(300)));
    let mut replacing = longshore_at_full_privilege(&["import", "--json", "--replace"]);
    let event = replacing.arg(tree.path()).arg(format!("{}:/app", sandbox.name)).run().json();
    assert_eq!(event.assert_succeeded()["transport"], "archive");
    sandbox.listing("/app").assert_is(&tree.expected(0, 0));
}

#[test]
fn a_worker_needs_the_grant_and_doctor_says_what_it_lacks() {
    let (tree, sandbox, pool) = (Tree::small(), Sandbox::run(BUSYBOX, &[]), Pool::declared());
    let doctor = |wrapper: &[&str], flags: &[&str]| {
        wrapped(wrapper, pool.command(&["doctor"]).args(flags)).run()
    };
    doctor(&[], &[]).assert_exit(0, "add --allow-direct");
    doctor(&[], &["--allow-direct"]).assert_exit(0, "direct: it reaches");
    doctor(&["setpriv", "--bounding-set", "-chown"], &["--allow-direct"])
        .assert_exit(1, "lacks CAP_CHOWN");
    doctor(&["unshare", "--pid", "--fork", "--mount-proc"], &["--allow-direct"])
        .assert_exit(1, "PID namespace");

    let job = || job(&sandbox.name, &tree, "/app").with("on_failure", "keep");
    let mut worker = pool.worker(&[]);
    assert_eq!(pool.run(&job()).assert_succeeded()["transport"], "archive");
    pool.run(&job().with("transport", "direct")).assert_failed("not_allowed", "kept");
    worker.stop();
    let _worker = pool.worker(&["--allow-direct"]);
    assert_eq!(pool.run(&job()).assert_succeeded()["transport"], "direct");
}
