//! An engine that restarts or speaks TLS, and a state directory that fills up.

use std::process::Command;

use longshore_tests::*;

use super::mounts::Mounted;
use crate::queue::Rig;

#[test]
fn an_engine_restart_in_mid_upload_costs_nothing() {
    let private = PrivateEngine::start(&[]);
    let rig = Rig::on(Pool::declared(), &private.engine);
    let (worker, job) = (rig.worker(&[]), rig.job());
    rig.stall(&job);
    private.act("kill");
    worker.wait_until_not_ready("engine");
    rig.proxy.mend();
    private.act("start");
    let verdict = rig.pool.result_of(&job);
    assert_eq!(
        (&verdict.assert_succeeded()["files"], &verdict["data"]["attempt"]),
        (&json!(4), &json!(1))
    );
    rig.sandbox.docker(&["start"]);
    rig.assert_filled();
}

#[test]
fn both_transports_work_over_tcp_with_tls() {
    let (certificates, tree) = (Certificates::issue(), Tree::bulky());
    let [ca, cert, key] =
        ["ca.pem", "server.pem", "server-key.pem"].map(|name| certificates.file(name));
    // The engine has a network of its own, with nothing on it but loopback.
    let private = PrivateEngine::start(&[
        "--host",
        "tcp://0.0.0.0:2376",
        "--tlsverify",
        "--tlscacert",
        &ca,
        "--tlscert",
        &cert,
        "--tlskey",
        &key,
    ]);
    let beside_engine = || {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net={}", private.network_namespace()));
        command
    };
    beside_engine().args(["busybox", "ip", "link", "set", "lo", "up"]).run().ok();
    let sandbox = private.engine.run(GNU, &[]);
    let import = |certificates: &Certificates, transport: &str| {
        let mut command = beside_engine();
        command
            .arg(binary())
            .args(["import", "--transport", transport])
            .arg(tree.path())
            .arg(format!("{}:/{transport}", sandbox.name));
        command
            .env("DOCKER_HOST", "tcp://127.0.0.1:2376")
            .env("DOCKER_TLS_VERIFY", "1")
            .env("DOCKER_CERT_PATH", certificates.0.path())
            .run()
    };
    for transport in ["archive", "exec"] {
        import(&certificates, transport).ok();
        sandbox.listing(&format!("/{transport}")).assert_is(&tree.expected(0, 0));
    }
    import(&Certificates::issue(), "archive").assert_exit(3, "certificate");
}

#[test]
fn a_full_temporary_directory_costs_no_attempt() {
    let (rig, temporary) = (Rig::new(), Tree::empty());
    let _mounted = Mounted::tmpfs(temporary.path(), "size=4m");
    assert!(std::fs::write(temporary.place("filler"), vec![1; 5 << 20]).is_err());
    // The worker keeps a list of hard links, and these names outgrow its memory.
    for index in 0..300 {
        let name = format!("{}/{index}", vec!["n".repeat(250); 15].join("/"));
        rig.tree.file(&name, "").hard_link(format!("{name}-twin"), &name);
    }
    let _worker = Worker::ready(rig.worker_command(&[]).env("TMPDIR", temporary.path()));
    let job = rig.job();
    rig.pool.publish(&job);
    wait_until("the attempt to end", || {
        rig.pool.status(&job).is_some_and(|job| job["state"] != "running")
    });
    assert_eq!(rig.pool.status(&job).unwrap()["waiting_for"], "resources");
    std::fs::remove_file(temporary.place("filler")).unwrap();
    let verdict = rig.pool.result_of(&job);
    assert_eq!((verdict.kind(), &verdict["data"]["attempt"]), ("succeeded", &json!(1)));
}

#[test]
fn a_full_state_directory_loses_no_job() {
    let rig = Rig::new();
    let _mounted = Mounted::tmpfs(rig.pool.state.path(), "size=1m");
    let (worker, running, queued) =
        (rig.worker(&[]), rig.job(), rig.job().with("container", "longshore-test-nobody"));
    rig.stall(&running);
    let filler = rig.pool.state.place("filler");
    assert!(std::fs::write(&filler, vec![1; 1 << 20]).is_err());
    rig.proxy.mend();
    rig.pool.publish(&queued);
    worker.wait_until_not_ready("ledger");
    assert_eq!(rig.pool.waiting("results"), 0);

    std::fs::remove_file(filler).unwrap();
    let mut kinds =
        [rig.pool.next_result(), rig.pool.next_result()].map(|verdict| verdict.kind().to_owned());
    kinds.sort_unstable();
    assert_eq!(kinds, ["failed", "succeeded"]);
    rig.assert_filled();
    worker.wait_until_ready();
}

#[test]
fn an_engine_without_an_init_program_still_makes_sandboxes() {
    let private = PrivateEngine::start(&["--init-path", "/no/such/init"]);
    let sandbox = private.engine.reserve();
    let mut import = longshore(&["import", "--json", "--job", "-"]);
    import.env("DOCKER_HOST", private.engine.host()).run_with(creating(&sandbox).to_string()).ok();
    assert_eq!(sandbox.sh("cat /hello"), "hello");
}

#[test]
fn unused_bases_go_when_the_engines_disk_is_short_and_what_cannot_fit_is_refused_at_once() {
    let (disk, image) = (Tree::empty(), Tree::empty());
    let _mounted = Mounted::ext4(disk.path(), image.hole("disk", 120 << 20).place("disk"));
    let private = PrivateEngine::start(&["--data-root", disk.path().to_str().unwrap()]);
    let (pool, proxy) = (Pool::declared(), Proxy::to_engine(&private.engine));
    let mut command = pool.worker_command(&["--allow-image", BUSYBOX]);
    let _worker = Worker::ready(command.env("DOCKER_HOST", &proxy.address));
    // This holds the guest's volume, which would otherwise be uploaded again at some point.
    let idle = private.engine.reserve();
    pool.command(&["submit", &idle.name, "--image", BUSYBOX, "--no-start"]).run().ok();
    let load = |method: &str, mib: u64| {
        let (tree, sandbox) = (Tree::empty(), private.engine.reserve());
        let job = job(&sandbox.name, tree.hole("bulk", mib << 20), "/work");
        let job = job.with_source("method", method).with("start", false);
        pool.run(&job.with("create", json!({"image": BUSYBOX})))
    };
    for method in ["overlay", "overlay", "overlay", "overlay", "copy"] {
        let verdict = load(method, 30);
        assert_eq!((verdict.kind(), &verdict["data"]["attempt"]), ("succeeded", &json!(1)));
    }
    let uploads = proxy.requests(UPLOAD).len();
    for (method, compensation) in [("overlay", "absent"), ("copy", "removed")] {
        load(method, 200).assert_failed("no_space", compensation);
    }
    assert_eq!(proxy.requests(UPLOAD).len(), uploads);
}
