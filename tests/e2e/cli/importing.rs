//! `longshore import`, and what all commands have in common.

use std::process::Command;

use longshore_tests::*;
use rustix::process::Signal;

#[test]
fn it_takes_a_relative_path_and_ends_with_one_line() {
    let (tree, sandbox) =
        (Tree::small(), Sandbox::run(BUSYBOX, &["--label", "longshore.managed=false"]));
    let target = format!("{}:/app", sandbox.name);
    let ran = longshore(&["import", "..", &target, "--id", "mine", "--exclude", ".hidden"])
        .current_dir(tree.place("src"))
        .run();
    assert!(
        ran.ok().starts_with(&format!(
            "mine succeeded: 2 files, 19 B, 1 excluded, into {} in ",
            sandbox.name
        )),
        "{ran:?}"
    );
    assert_eq!(ran.stdout.lines().count(), 1);
}

#[test]
fn the_exit_status_tells_what_happened_and_a_typo_costs_no_container() {
    let sandbox = Sandbox::create(BARE, &[]);
    let target = format!("{}:/app", sandbox.name);
    longshore(&["import", "/no/such/tree", &target]).run().assert_exit(1, "was kept");
    longshore(&["import", ".", &sandbox.name]).run().assert_exit(2, "CONTAINER:DEST");
    longshore(&["import", ".", "box:relative"])
        .run()
        .assert_exit(2, "error: DEST: expected an absolute");
    longshore(&["import", ".", "y?force=1:/app"]).run().assert_exit(2, "error: CONTAINER:");
    longshore(&["import", "--job", "/no/such/job"]).run().assert_exit(2, "/no/such/job");
    longshore(&["import", ".", &target])
        .env("DOCKER_HOST", "unix:///no/such/socket")
        .run()
        .assert_exit(3, "/no/such/socket");
    assert!(sandbox.exists());
    longshore(&["import", "/no/such/tree", &target, "--on-failure", "remove"])
        .run()
        .assert_exit(1, "was removed");
    assert!(!sandbox.exists());
}

#[test]
fn a_job_file_removes_only_a_container_that_opted_in_or_that_it_names_for_removal() {
    let failing = |sandbox: &Sandbox| job(&sandbox.name, "/no/such/tree", "/app");
    let stranger = Sandbox::create(BARE, &["--label", "longshore.managed=false"]);
    import_job(&failing(&stranger)).assert_failed("source_not_found", "kept");
    assert!(stranger.exists());
    import_job(&failing(&stranger).with("on_failure", "remove"))
        .assert_failed("source_not_found", "removed");
    import_job(&failing(&Sandbox::create(BARE, &[]))).assert_failed("source_not_found", "removed");
}

#[test]
fn on_the_command_line_a_file_goes_inside_a_directory() {
    let (tree, sandbox) = (Tree::small(), Sandbox::run(BUSYBOX, &[]));
    let file = tree.place("README.md");
    for (dest, path) in
        [("/new/", "/new/README.md"), ("/home", "/home/README.md"), ("/named", "/named")]
    {
        assert!(import(&file, &sandbox, dest, &[]).warning_codes().is_empty());
        assert_eq!(sandbox.sh(&format!("cat {path}")), "hello");
    }
    import_job(&job(&sandbox.name, &file, "/in-a-job/")).assert_succeeded();
    assert_eq!(sandbox.sh("cat /in-a-job/README.md"), "hello");
}

#[test]
fn a_dry_run_shows_the_plan_and_changes_nothing() {
    let (tree, sandbox) = (Tree::small(), Sandbox::run(GNU, &["--tmpfs", "/scratch"]));
    longshore(&["import", "--dry-run", ".", &format!("{}:/scratch/app", sandbox.name)])
        .current_dir(tree.path())
        .run()
        .assert_exit(0, "plan for /scratch/app: `exec`: GNU tar unpacks in /scratch/app");
    assert_eq!(sandbox.sh("ls -A /scratch"), "");
}

#[test]
fn flags_can_create_the_container() {
    let (tree, sandbox) = (Tree::small(), Sandbox::reserve());
    let flags = [
        "--image",
        BARE,
        "--no-start",
        "--user",
        "7:8",
        "--env",
        "A=b=c",
        "--metadata",
        r#"{"n":1}"#,
        "--",
        "/opt/busybox",
        "true",
    ];
    assert_eq!(import(&tree, &sandbox, "/app", &flags)["data"]["metadata"], json!({"n": 1}));
    assert!(
        sandbox
            .inspect("{{.Config.User}} {{.Config.Cmd}} {{.Config.Env}}")
            .starts_with("7:8 [/opt/busybox true] [A=b=c")
    );
}

#[test]
fn flags_override_single_fields_of_a_job_file() {
    let (tree, sandbox) = (Tree::small(), Sandbox::reserve());
    let job =
        job(&sandbox.name, &tree, "/app").with("create", json!({"image": "other", "user": "7:8"}));
    longshore(&["import", "--job", "-", "--image", BARE, "--no-start"])
        .run_with(job.to_string())
        .ok();
    assert_eq!(sandbox.inspect("{{.Config.Image}} {{.Config.User}}"), format!("{BARE} 7:8"));
}

#[test]
fn the_engine_is_found_through_the_current_context() {
    let (tree, config, sandbox) = (Tree::small(), Tree::empty(), Sandbox::create(BARE, &[]));
    let proxy = Proxy::to_engine(&Engine::default());
    let configured = |mut command: Command| {
        command.env("DOCKER_CONFIG", config.path()).env_remove("DOCKER_HOST").run()
    };
    configured(Engine::default().command(&[
        "context",
        "create",
        "relay",
        "--docker",
        &format!("host={}", proxy.address),
    ]))
    .ok();
    configured(Engine::default().command(&["context", "use", "relay"])).ok();
    configured(longshore(&[
        "import",
        tree.path().to_str().unwrap(),
        &format!("{}:/app", sandbox.name),
    ]))
    .ok();
    assert_eq!(proxy.requests("PUT /v1.").len(), 1);
}

#[test]
fn a_dry_run_lists_what_would_travel_and_why_not() {
    let tree = Tree::small();
    tree.file(".gitignore", "src\n").sh("mkfifo pipe");
    let ran =
        longshore(&["import", ".", "nobody:/app", "--dry-run", "--gitignore", "--exclude", ".*"])
            .current_dir(tree.path())
            .run();
    let mut lines: Vec<_> = ran.ok().lines().collect();
    lines.sort_unstable();
    let expected = [
        "omit  /app/.gitignore  (exclude)",
        "omit  /app/.hidden  (exclude)",
        "omit  /app/pipe  (special_file)",
        "omit  /app/src  (gitignore)",
        "send  /app/",
        "send  /app/README.md",
    ];
    assert_eq!(lines, expected);
}

#[test]
fn ctrl_c_stops_an_import_that_has_shown_its_progress() {
    let (tree, sandbox, proxy) =
        (Tree::bulky(), Sandbox::run(BUSYBOX, &[]), Proxy::to_engine(&Engine::default()));
    proxy.inject(UPLOAD, Fault::HoldAfter(1 << 20));
    let mut command = longshore(&["import", "--json", "--on-failure", "remove"]);
    let mut running = command
        .arg(tree.path())
        .arg(format!("{}:/app", sandbox.name))
        .env("DOCKER_HOST", &proxy.address)
        .start();
    running.wait_until_it_says("/4 files");
    running.signal(Signal::INT);
    let ran = running.finish();
    ran.json().assert_failed("cancelled", "removed");
    assert!(ran.code == Some(1) && !ran.stderr.contains('\x1b'), "{ran:?}");
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    for arguments in [
        &["schema", "job"][..],
        &["completions", "bash"],
        &["import", ".", "box:/app", "--dry-run"],
        &["--help"],
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = longshore(arguments).stdout(writer).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{arguments:?}: {output:?}");
    }
}

#[test]
fn the_schema_command_prints_the_committed_schemas() {
    for name in ["job", "event"] {
        let committed = std::fs::read_to_string(
            repository().join(format!("messages/schemas/{name}.schema.json")),
        )
        .unwrap();
        assert_eq!(longshore(&["schema", name]).run().stdout, committed);
    }
}

#[test]
fn no_password_is_ever_printed() {
    let state = Tree::empty();
    for url in [
        "amqp://user:s3cret@127.0.0.1:1/",
        "amqp://user:s3cret/x@127.0.0.1:1",
        "amqp://user:s3cret#@127.0.0.1:1",
        "user:s3cret@127.0.0.1",
    ] {
        for arguments in [
            &["worker", "--help"][..],
            &["doctor"],
            &["declare"],
            &["status"],
            &["submit", ".", "box:/app"],
        ] {
            let ran = longshore(arguments)
                .env("LONGSHORE_AMQP_URL", url)
                .env("LONGSHORE_STATE_DIR", state.path())
                .run();
            assert!(!format!("{ran:?}").contains("s3cret"), "{ran:?}");
        }
    }
    let misplaced = longshore(&["declare", "amqp://user:s3cret@127.0.0.1:1"]).run();
    assert!(misplaced.code == Some(2) && !misplaced.stderr.contains("s3cret"), "{misplaced:?}");

    let pool = Pool::declared();
    state.file("url", pool.url.replace("guest:guest", "guest:s3cret") + "\n");
    let worker = Worker::start(
        pool.worker_command(&["--log-level", "trace", "--amqp-url-file"]).arg(state.place("url")),
    );
    worker.process.wait_until_it_says("ACCESS");
    assert!(!worker.process.stderr().contains("s3cret"));
}
