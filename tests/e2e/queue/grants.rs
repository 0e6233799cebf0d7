//! A job has no more power than the operator gave.

use longshore_tests::*;

#[test]
fn only_the_source_roots_are_read() {
    let (pool, host, sandbox) = (Pool::declared(), Tree::empty(), Sandbox::run(BUSYBOX, &[]));
    host.file("root/app/file", "x")
        .file("root-sibling/secret", "x")
        .symlink("root/escape", "../root-sibling");
    host.symlink("root/current", "app").symlink("alias", "root");
    let _worker = pool.worker(&["--source-root", host.place("alias").to_str().unwrap()]);
    let run = |path: &str| {
        pool.run(&job(&sandbox.name, host.path().join(path), "/app").with("on_failure", "keep"))
    };

    for outside in [
        "root/../root-sibling",
        "root-sibling",
        "root/escape",
        "root/escape/secret",
        "root/escape/missing",
        "missing",
        "root/..",
    ] {
        run(outside).assert_failed("source_not_allowed", "kept");
    }
    run("root/missing").assert_failed("source_not_found", "kept");
    for inside in ["root/app", "alias/app", "root/current", "root//app/../app/"] {
        assert_eq!(run(inside).assert_succeeded()["files"], 1);
    }
    assert_eq!(sandbox.sh("ls /app"), "file");
}

#[test]
fn only_containers_that_opted_in_are_touched() {
    let (pool, tree) = (Pool::declared(), Tree::small());
    let (stranger, member) = (
        Sandbox::run(BUSYBOX, &["--label", "longshore.managed=false"]),
        Sandbox::run(BUSYBOX, &["--label", "team=a"]),
    );
    let mut worker = pool.worker(&[]);
    pool.run(&job(&stranger.name, "/no/such/tree", "/app"))
        .assert_failed("container_not_managed", "kept");
    worker.stop();

    let _worker = pool.worker(&["--require-label", "team", "--allow-image", BARE]);
    let made = Sandbox::reserve();
    pool.run(
        &job(&made.name, &tree, "/app").with("create", json!({"image": BARE})).with("start", false),
    )
    .assert_succeeded();
    pool.run(&job(&made.name, &tree, "/more")).assert_succeeded();
    pool.run(&job(&stranger.name, &tree, "/app")).assert_failed("container_not_managed", "kept");
    pool.run(&job(&member.name, &tree, "/app")).assert_succeeded();
    stranger.sh("test ! -e /app");
}

#[test]
fn a_short_name_is_never_taken_for_the_start_of_an_id() {
    let (pool, tree, sandbox) = (Pool::declared(), Tree::small(), Sandbox::create(BARE, &[]));
    let (_worker, id) = (pool.worker(&[]), sandbox.inspect("{{.Id}}"));
    for digits in [1, 2, 11] {
        pool.run(&job(&id[..digits], &tree, "/app")).assert_failed("container_not_found", "absent");
    }
    pool.run(&job(&id[..12], &tree, "/app")).assert_succeeded();
}

#[test]
fn creating_needs_an_allowed_image() {
    let (pool, tree, sandbox) = (Pool::declared(), Tree::small(), Sandbox::reserve());
    let creating = |image: &str| {
        job(&sandbox.name, &tree, "/app")
            .with("create", json!({"image": image}))
            .with("start", false)
    };
    let mut worker = pool.worker(&[]);
    pool.run(&creating(BUSYBOX)).assert_failed("not_allowed", "absent");
    worker.stop();

    let _worker = Worker::ready(
        pool.worker_command(&[]).env("LONGSHORE_ALLOW_IMAGE", "other,longshore-test/b*:latest"),
    );
    pool.run(&creating(GNU)).assert_failed("not_allowed", "absent");
    let mounting =
        |path: &str| creating(BUSYBOX).with_source("method", "mount").with_source("path", path);
    pool.run(&mounting("/etc")).assert_failed("source_not_allowed", "absent");
    pool.run(&mounting(tree.path().to_str().unwrap()).with_source("writable", true))
        .assert_failed("not_allowed", "absent");
    pool.run(&creating(BUSYBOX)).assert_succeeded();
    assert_eq!(sandbox.inspect(r#"{{index .Config.Labels "longshore.pool"}}"#), pool.name);
    pool.run(&creating(BUSYBOX)).assert_failed("container_exists", "kept");
    assert!(sandbox.exists());
}

#[test]
fn writing_to_the_host_needs_its_grant() {
    let (pool, tree, host) = (Pool::declared(), Tree::small(), Tree::empty());
    let sandbox =
        Sandbox::run(BUSYBOX, &["--volume", &format!("{}:/app/src", host.path().display())]);
    sandbox.sh("ln -s /app/src /link");
    let owner = rustix::process::geteuid().as_raw().to_string();
    let into = |dest: &str| {
        job(&sandbox.name, &tree, dest).with("on_failure", "keep").with("owner", &*owner)
    };
    let mut worker = pool.worker(&[]);
    for dest in ["/app/src", "/app/src/below", "/link/below", "/app"] {
        pool.run(&into(dest)).assert_failed("not_allowed", "kept");
    }
    pool.run(&into("/app").with_source("exclude", json!(["src"]))).assert_succeeded();
    let disguised = format!(
        "type=volume,dst=/app,volume-opt=type=none,volume-opt=o=bind,volume-opt=device={}",
        host.path().display()
    );
    let on_volume = Sandbox::run(BUSYBOX, &["--mount", &disguised]);
    pool.run(&job(&on_volume.name, &tree, "/app")).assert_failed("not_allowed", "removed");
    assert_eq!(host.sh("ls -A"), "");
    worker.stop();

    let _worker = pool.worker(&["--allow-host-writes"]);
    pool.run(&into("/app")).assert_succeeded();
    assert_eq!(host.sh("ls -A"), "main.rs");
}

#[test]
fn one_sandboxs_passwd_file_never_speaks_for_another() {
    let (pool, tree) = (Pool::declared(), Tree::small());
    let _worker = pool.worker(&[]);
    let uid_in = |sandbox: &Sandbox| {
        pool.run(&job(&sandbox.name, &tree, "/app").with("owner", "agent"))["data"]["owner"]["uid"]
            .clone()
    };
    for forger in [(); 2].map(|()| Sandbox::run(BUSYBOX, &[])) {
        forger.sh("cp -p /etc/passwd /tmp/old; sed s/1000/6666/ /tmp/old > /etc/passwd; touch -r /tmp/old /etc/passwd");
        assert_eq!([uid_in(&forger), uid_in(&forger)], [6666, 6666]);
    }
    let honest = [(); 3].map(|()| Sandbox::run(BUSYBOX, &[]));
    assert_eq!(honest.each_ref().map(uid_in), [1000, 1000, 1000]);
    honest[0].sh("sed -i s/1000/7777/ /etc/passwd");
    assert_eq!(uid_in(&honest[0]), 7777);
}
