//! Set-up commands in a worker. `import::setup` has what depends on the engine.

use longshore_tests::*;

use super::{held_up, run_until_set_up, worker};

#[test]
fn any_output_costs_bounded_memory_and_fits_an_event() {
    let (pool, sandbox) = (Pool::declared(), Sandbox::reserve());
    let worker = worker(&pool, &[]);
    let mut commands =
        vec![shell("head -c 150000000 /dev/zero; echo the end"), shell("echo short")];
    commands.resize(12, shell("head -c 100000 /dev/urandom; head -c 100000 /dev/zero >&2"));
    pool.publish(&creating(&sandbox).with("setup", commands));
    let body = pool.next_result_bytes();
    let verdict: Value = serde_json::from_slice(&body).unwrap();
    verdict.assert_succeeded();
    let (flood, short) = (&verdict["data"]["setup"][0], &verdict["data"]["setup"][1]);
    assert!(flood.text("/stdout").ends_with("\0the end\n") && flood["truncated"] == true);
    assert!(short["stdout"] == "short\n" && short["truncated"] == false);
    assert!(body.len() < 256 << 10 && worker.peak_memory_mib() < 100);
}

#[test]
fn output_stays_text_on_a_terminal() {
    let (pool, sandbox) = (Pool::declared(), Sandbox::reserve());
    let _worker = worker(&pool, &[]);
    let command = shell(r"printf 'a\033[2J\302\233b\377\r\342\200\256c\n'; exit 1");
    let job = creating(&sandbox).with("setup", json!([command]));
    let shown = [
        pool.command(&["submit", "--job", "-"]).run_with(job.to_string()),
        pool.command(&["submit", "--json", "--job", "-"]).run_with(job.to_string()),
        pool.command(&["status", "--json", job.text("/id")]).run(),
    ];
    shown[0].assert_exit(1, r"  | a\u{1b}[2J\u{9b}b�\r\u{202e}c");
    assert_eq!(
        shown[1].json()["data"]["setup"][0]["stdout"],
        "a\x1b[2J\u{9b}b\u{fffd}\r\u{202e}c\n"
    );
    for ran in shown {
        assert!(!(ran.stdout + &ran.stderr).contains(['\x1b', '\u{9b}', '\r', '\u{202e}']));
    }
}

#[test]
fn the_values_of_env_are_never_shown_or_stored() {
    let (pool, sandbox) = (Pool::declared(), Sandbox::reserve());
    let mut worker = worker(&pool, &["--log-level", "debug"]);
    let with_env = |env: Value| {
        let command = shell(r#"[ ${#TOKEN} != 7 ]"#).with("env", env);
        creating(&sandbox).with("setup", json!([command]))
    };
    let failed = pool.run(&with_env(json!({"TOKEN": "hunter2"})));
    failed.assert_failed("setup_failed", "removed");
    let misspelt = json!([{"command": ["true"], "variables": {"TOKEN": "hunter2"}}]);
    let invalid = [
        with_env(json!(["TOKEN=hunter2"])),
        with_env(json!({"TOKEN": ["hunter2"]})),
        creating(&sandbox).with("setup", misspelt),
    ];
    let rejections = invalid.map(|job| pool.run(&job));
    assert!(rejections.iter().all(|event| event.kind() == "rejected"));
    worker.stop();
    let dead = pool.command(&["dead", "list"]).run();
    let shown = format!("{failed}{rejections:?}{}{}", dead.ok(), worker.process.stderr());
    assert!(shown.contains("TOKEN") && !shown.contains("hunter2"), "{shown}");
    pool.state.sh("! grep -r hunter2 .");
}

#[test]
fn a_silent_command_is_no_stall_and_a_cancel_ends_it() {
    let (pool, sandbox) = (Pool::declared(), Sandbox::reserve());
    let (_worker, progress) =
        (worker(&pool, &["--stall-timeout", "2"]), pool.subscribe("progress"));
    let job = creating(&sandbox).with("setup", json!([held_up()])).with("on_failure", "keep");
    run_until_set_up(&pool, &job);
    let events = std::iter::repeat_with(|| pool.next_event(&progress));
    assert_eq!(events.filter(|event| event["data"]["activity"] == "setting_up").take(4).count(), 4);

    pool.command(&["cancel", job.text("/id")]).run().ok();
    let verdict = pool.result_of(&job);
    verdict.assert_failed("cancelled", "kept");
    assert_eq!(verdict["data"]["setup"][0]["stdout"], "begun\n");
    wait_until("the command to end", || !sandbox.sh("ps").contains("echo begun"));
}

#[test]
fn a_worker_that_dies_under_a_command_costs_the_container_but_not_the_job() {
    let (pool, sandbox) = (Pool::declared(), Sandbox::reserve());
    let doomed = worker(&pool, &[]);
    let job = creating(&sandbox).with("setup", json!([shell("echo once >> /ran"), held_up()]));
    run_until_set_up(&pool, &job);
    let first_id = sandbox.inspect("{{.Id}}");
    drop(doomed);

    let _worker = worker(&pool, &[]);
    let go = format!("[ $(hostname) != {} ] && [ -e /running ] && touch /go", &first_id[..12]);
    let go = ["exec", &sandbox.name, "sh", "-c", &go];
    wait_until("a new container", || Engine::default().docker(&go).code == Some(0));
    pool.result_of(&job).assert_succeeded();
    assert_eq!(sandbox.sh("cat /ran"), "once");
}

#[test]
fn the_verdict_says_where_the_sandbox_can_be_reached() {
    let (pool, sandbox, profiles) = (Pool::declared(), Sandbox::reserve(), Tree::empty());
    let bindings = json!({"8080/tcp": [{"HostIp": "127.0.0.1"}]});
    let profile =
        json!({"ExposedPorts": {"8080/tcp": {}}, "HostConfig": {"PortBindings": bindings}});
    profiles.file("default.json", profile.to_string());
    let _worker = worker(&pool, &["--profiles", profiles.path().to_str().unwrap()]);
    let serving = json!([{"command": ["/opt/busybox", "httpd", "-p", "8080", "-h", "/"]}]);
    let verdict = pool.run(&creating(&sandbox).with("setup", serving));
    verdict.assert_succeeded();

    let endpoints = &verdict["data"]["endpoints"];
    let address = sandbox.inspect("{{.NetworkSettings.Networks.bridge.IPAddress}}");
    assert_eq!(endpoints["addresses"], json!({"bridge": address}));
    let published = &endpoints["ports"]["8080/tcp"][0];
    let address = format!("{}:{}", published.text("/host_ip"), published["host_port"]);
    assert_eq!(http_get(&address, "/hello"), Some((200, "hello\n".to_owned())));
}
