//! `status`, `dead`, `doctor` and `health`.

use longshore_tests::*;

use crate::queue::Rig;

#[test]
fn status_shows_queues_and_jobs() {
    let rig = Rig::new();
    let _worker = rig.worker(&["--concurrency", "1"]);
    let (finished, running) = (rig.job().with("container", "longshore-test-nobody"), rig.job());
    let verdict = rig.pool.run(&finished);
    rig.stall(&running);
    rig.pool.publish(&rig.job());

    let status = rig.pool.command(&["status", "--json"]).run().json();
    assert_eq!(status["queues"][rig.pool.queue("jobs")], json!({"messages": 1, "consumers": 1}));
    assert_eq!(
        (&status["running"][0]["job_id"], &status["recent"][0]["event"]),
        (&running["id"], &verdict)
    );
    rig.pool.command(&["status", finished.text("/id")]).run().assert_exit(0, "container_not_found");
    rig.pool.command(&["status", "unknown"]).run().assert_exit(3, "no record");
    // The ledger's half needs no broker.
    rig.pool
        .command(&["status", "--amqp-url", "amqp://127.0.0.1:1"])
        .run()
        .assert_exit(3, "running: 1");
}

#[test]
fn dead_letters_are_listed_masked_replayed_and_purged() {
    let pool = Pool::declared();
    let mut worker = pool.worker(&["--concurrency", "1"]);
    let bodies = [
        r#"{"id": "first", "create": {"image": "x", "env": {"TOKEN": "s3cret"}}}"#,
        r#"{"id": "second", "create": {"enviroment": ["TOKEN=s3cret"], "vars": {"A": "s3cret"}}}"#,
        r#"{"id": "third", "create": {"env": "TOKEN=s3cret"}}"#,
        r#"{"id": "broken", "create": {"env": {"TOKEN": "s3cret""#,
        r#""{\"create\": {\"env\": {\"TOKEN\": \"s3cret\"}}}""#,
    ];
    for body in bodies {
        pool.publish_raw(body.as_bytes(), Default::default());
        assert!(!pool.next_result().to_string().contains("s3cret"), "{body}");
    }
    worker.stop();

    let dead = |arguments: &[&str], left: u32| {
        let ran = pool.command(&["dead"]).args(arguments).run();
        assert!(!ran.ok().contains("s3cret"), "{ran:?}");
        wait_until("the dead letters to be back", || pool.waiting("dead") == left);
        ran
    };
    dead(&["list"], 5).assert_exit(0, r#""TOKEN":"***""#);
    let listed = dead(&["list", "--json"], 5).json();
    assert_eq!(
        (listed.text("/0/job_id"), listed.text("/0/code"), listed.text("/4/job_id")),
        ("first", "invalid_job", "_")
    );
    pool.command(&["dead", "replay", "unknown"]).run().assert_exit(1, "no dead letter has the id");
    wait_until("the dead letters to be back", || pool.waiting("dead") == 5);
    assert_eq!(dead(&["replay", "second", "--json"], 4).json(), json!({"replayed": 1}));
    assert_eq!(pool.amqp.take(&pool.queue("jobs")).unwrap().data, bodies[1].as_bytes());
    assert_eq!(dead(&["purge", "--json"], 0).json(), json!({"purged": 4}));
}

#[test]
fn doctor_names_each_problem_and_its_remedy() {
    let (pool, profiles) = (Pool::declared(), Tree::empty());
    assert_eq!(pool.command(&["doctor", "--json"]).run().json()["ok"], true);
    profiles.file("bad.json", r#"{"HostConfig": {"Memry": 1}}"#);
    let mut doctor = pool.command(&[
        "doctor",
        "--json",
        "--amqp-url",
        "amqp://127.0.0.1:1",
        "--source-root",
        "/no/such/root",
    ]);
    doctor
        .arg("--state-dir")
        .arg(profiles.place("bad.json").join("state"))
        .arg("--profiles")
        .arg(profiles.path());
    let ran = doctor.env("DOCKER_HOST", "unix:///no/such/socket").run();
    let report = ran.json();
    for (index, remedy) in
        ["check that it runs", "DOCKER_HOST", "--source-root", "--state-dir", "HostConfig.Memry"]
            .iter()
            .enumerate()
    {
        assert!(
            report["checks"][index]["ok"] == false
                && report["checks"][index].text("/detail").contains(remedy),
            "{report}"
        );
    }
    assert_eq!(ran.code, Some(1));
}

#[test]
fn doctor_knows_that_another_state_directory_holds_the_pool() {
    let (pool, elsewhere) = (Pool::declared(), Tree::empty());
    let _worker = pool.worker(&[]);
    pool.command(&["doctor"]).run().ok();
    pool.command(&["doctor", "--state-dir"])
        .arg(elsewhere.path())
        .run()
        .assert_exit(1, "another state directory");
}

#[test]
fn workers_with_different_grants_are_pointed_out() {
    let pool = Pool::declared();
    let first = pool.worker(&["--allow-image", "a", "--allow-image", "b"]);
    let same = pool.worker(&["--allow-image", "b,a"]);
    assert!(!same.process.stderr().contains("different grants"));
    pool.command(&["doctor"]).run().assert_exit(1, "--allow-image a --allow-image b");
    let other = pool.worker(&[]);
    assert!(other.process.stderr().contains("different grants"));
    pool.command(&["status"]).run().assert_exit(0, "different grants");
    drop((first, same));
    pool.command(&["doctor"]).run().ok();
}

#[test]
fn a_worker_refuses_settings_that_cannot_work() {
    let (pool, profiles) = (Pool::declared(), Tree::empty());
    pool.worker_command(&["--source-root", "/no/such/root"]).run().assert_exit(2, "--source-root");
    pool.worker_command(&["--concurrency", "0"]).run().assert_exit(2, "--concurrency");
    pool.worker_command(&["--profiles"])
        .arg(profiles.file("default.json", "{").path())
        .run()
        .assert_exit(2, "default.json");
    let first = pool.worker(&[]);
    pool.worker_command(&["--listen", &first.address]).run().assert_exit(3, "its own --listen");
}

#[test]
fn health_follows_readiness() {
    let rig = Rig::new();
    let mut worker = rig.worker(&[]);
    let address = worker.address.clone();
    let health = |flags: &[&str]| longshore(&["health", "--listen", &address]).args(flags).run();
    health(&[]).assert_exit(0, "ready");
    rig.proxy.go_down();
    worker.wait_until_not_ready("engine");
    health(&[]).assert_exit(1, "engine");
    health(&["--live"]).assert_exit(0, "alive");
    worker.stop();
    health(&["--live"]).assert_exit(1, "no worker answers");
}

#[test]
fn a_profile_that_would_not_be_applied_stops_the_worker_and_is_named() {
    let pool = Pool::declared();
    let cases = [
        ("default.yaml", "HostConfig: {}", "default.yaml"),
        ("Default.JSON", "{}", "Default.JSON"),
        ("default.json.txt", "{}", "default.json.txt"),
        (
            "default.json",
            r#"{"HostConfig": {"Memory": "2g"}}"#,
            "`HostConfig.Memory` must be given once, and be a whole number of bytes",
        ),
    ];
    for (name, content, saying) in cases {
        let profiles = Tree::empty();
        let flags = ["--profiles", profiles.file(name, content).path().to_str().unwrap()];
        pool.worker_command(&flags).start().finish().assert_exit(2, saying);
        pool.command(&["doctor"]).args(flags).run().assert_exit(1, saying);
    }
}
