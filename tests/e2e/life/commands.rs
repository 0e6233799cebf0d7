//! `sandboxes`, `release` and `renew`, and the flags for a sandbox's life.

use longshore_tests::*;

use super::{held_up, run_until_set_up, worker};

#[test]
fn a_person_makes_lists_renews_and_releases_a_sandbox() {
    let (pool, tree) = (Pool::declared(), Tree::small());
    let (sandbox, other, _worker) = (Sandbox::reserve(), Sandbox::reserve(), worker(&pool, &[]));
    let flags = ["--id", "mine", "--image", BUSYBOX, "--ttl", "2h", "--start-first"];
    let setup = [
        "[ -d /app ] && echo shell",
        r#"["echo", "$list"]"#,
        r#"{"command": ["false"], "check": false}"#,
    ];
    let mut submit = pool.command(&["submit"]);
    submit.arg(tree.path()).arg(format!("{}:/app", sandbox.name)).args(flags);
    let ran = submit.args(setup.into_iter().flat_map(|command| ["--setup", command])).run();
    for words in ["leased until", "  | shell\n", "  | $list\n", "setup[2]: exit code 1"] {
        ran.assert_exit(0, words);
    }

    let unfinished = creating(&other).with("setup", json!([held_up()]));
    run_until_set_up(&pool, &unfinished);
    sandbox.docker(&["pause"]);
    let table = pool.command(&["sandboxes"]).run();
    let rows: Vec<Vec<_>> =
        table.ok().lines().map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(rows[0], ["JOB", "CONTAINER", "AGE", "LEASE", "STATE"]);
    assert_eq!(
        [0, 1, 3, 4, 5].map(|at| rows[1][at]),
        ["mine", &sandbox.name, "1h59m", "left", "paused"]
    );
    assert_eq!([1, 3, 4].map(|at| rows[2][at]), [&other.name, "none", "preparing"]);

    let renewed = pool.command(&["renew", "mine", "15m", "--json"]).run().json();
    let listed = pool.command(&["sandboxes", "--json"]).run().json();
    assert_eq!(listed[0].text("/expires_at"), renewed.text("/data/expires_at"));
    for id in ["mine", unfinished.text("/id")] {
        pool.command(&["release", id]).run().assert_exit(0, "was removed");
    }
    pool.command(&["renew", "mine", "15m"]).run().assert_exit(1, "released");
    pool.command(&["status", "mine"])
        .run()
        .assert_exit(0, "now: the container is gone (requested)");
    assert_eq!(pool.command(&["sandboxes", "--json"]).run().json(), json!([]));
    assert!(!sandbox.exists() && !other.exists());
}

#[test]
fn submit_says_that_the_pool_is_full() {
    let (pool, holder, sandbox) = (Pool::declared(), Sandbox::reserve(), Sandbox::reserve());
    let (_worker, files) = (worker(&pool, &["--max-sandboxes", "1"]), Tree::empty());
    pool.run(&creating(&holder).with("start", false)).assert_succeeded();
    files.file("job.json", creating(&sandbox).to_string());
    let submit = pool.command(&["submit", "--job"]).arg(files.place("job.json")).start();
    submit.wait_until_it_says("waiting for a free place");
}

#[test]
fn what_cannot_work_is_refused_with_its_reason() {
    let pool = Pool::declared();
    let cases: [(&[&str], i32, &str); 7] = [
        (&["import", "/tmp", "box:/app", "--ttl", "5m"], 2, "use `submit`"),
        (
            &["submit", "/tmp", "box:/app", "--setup", "make"],
            2,
            "--setup: commands can only run in a new container; add --image",
        ),
        (
            &["submit", "/tmp", "box:/app", "--image", "x", "--setup", r#"{"cmd": []}"#],
            2,
            "--setup takes",
        ),
        (
            &["submit", "/tmp", "box:/app", "--image", "x", "--setup", r#"["echo""#],
            2,
            "--setup takes",
        ),
        (&["renew", "job", "0"], 2, "from 1 second"),
        (&["release", "job", "--wait-timeout", "1"], 3, "has no worker"),
        (&["worker", "--max-sandboxes", "0"], 2, "above 0"),
    ];
    for (arguments, code, saying) in cases {
        pool.command(arguments).run().assert_exit(code, saying);
    }
}
