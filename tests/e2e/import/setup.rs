//! Set-up commands, and what a verdict says of a started container. These depend on the engine.

use longshore_tests::*;

fn set_up(sandbox: &Sandbox, commands: Value) -> Value {
    import_job(&creating(sandbox).with("setup", commands))
}

#[test]
fn commands_run_in_order_each_with_its_own_settings() {
    let sandbox = Sandbox::reserve();
    let create = json!({"image": BUSYBOX, "workdir": "/etc", "user": "agent", "env": {"A": "box"}});
    let report = "echo $(id -u) $(pwd) $A $B";
    let commands = json!([
        shell(&format!("cat /hello; {report}")),
        shell(&format!("{report} >&2; exit 3"))
            .with("check", false)
            .with("user", "other")
            .with("workdir", "/tmp")
            .with("env", json!({"B": "own; $A"})),
        {"command": ["echo", "$A", "a  b"]},
        {"command": ["cat"]},
    ]);
    let verdict = import_job(&creating(&sandbox).with("create", create).with("setup", commands));
    verdict.assert_succeeded();
    let reports = verdict["data"]["setup"].as_array().unwrap().iter();
    let seen: Vec<_> = reports
        .map(|it| json!([it["exit_code"], it["stdout"], it["stderr"], it["truncated"]]))
        .collect();
    let expected = json!([
        [0, "hello\n1000 /etc box\n", "", false],
        [3, "", "1001 /tmp box own; $A\n", false],
        [0, "$A a  b\n", "", false],
        [0, "", "", false],
    ]);
    assert_eq!(json!(seen), expected);
}

#[test]
fn a_command_that_fails_or_cannot_run_ends_the_job() {
    let failing = [
        shell("echo why >&2; exit 7"),
        json!({"command": ["no-such-program"]}),
        shell("true").with("user", "no-such-user"),
    ];
    for command in failing {
        let sandbox = Sandbox::reserve();
        let verdict = set_up(&sandbox, json!([shell("true"), command, shell("true")]));
        verdict.assert_failed("setup_failed", "removed");
        let reports = verdict["data"]["setup"].as_array().unwrap();
        let output = format!("{}{}", reports[1].text("/stdout"), reports[1].text("/stderr"));
        assert!(
            reports.len() == 2 && reports[1]["exit_code"] != 0 && !output.is_empty(),
            "{verdict}"
        );
        assert!(verdict.text("/data/error/message").contains("setup[1]") && !sandbox.exists());
    }
}

#[test]
fn a_command_line_in_place_of_a_program_is_told_to_use_a_shell() {
    let verdict = set_up(&Sandbox::reserve(), json!([{"command": ["echo s3cret"]}]));
    verdict.assert_failed("setup_failed", "removed");
    let message = verdict.text("/data/error/message");
    assert!(message.contains(r#"["sh", "-c""#) && !message.contains("s3cret"), "{verdict}");
}

#[test]
fn a_container_that_stops_under_a_command_fails_the_job_even_unchecked() {
    let stops_when_told = "until [ -e /stop ]; do sleep 0.05; done; exit 5";
    for main in [stops_when_told, "exit 5"] {
        let sandbox = Sandbox::reserve();
        let job = creating(&sandbox)
            .with("create", json!({"image": BUSYBOX, "command": ["sh", "-c", main]}))
            .with("setup", json!([shell("touch /stop; sleep 1000").with("check", false)]));
        let verdict = import_job(&job);
        verdict.assert_failed("setup_failed", "removed");
        assert!(
            verdict.text("/data/error/message").contains("stopped with exit code 5"),
            "{verdict}"
        );
    }
}

#[test]
fn a_daemon_that_holds_the_output_open_does_not_hang_the_job() {
    let sandbox = Sandbox::reserve();
    let verdict =
        set_up(&sandbox, json!([shell("sleep 4321 & echo left").with("timeout_secs", 2)]));
    verdict.assert_succeeded();
    assert_eq!(verdict["data"]["setup"][0]["stdout"], "left\n");
    sandbox.sh("grep -aq 432[1] /proc/[0-9]*/cmdline");
}

#[test]
fn a_time_limit_ends_the_command_even_in_a_container_that_is_kept() {
    let endless = shell("echo so far; sleep 1000").with("check", false);
    for (job_limit, command) in [(600, endless.clone().with("timeout_secs", 2)), (8, endless)] {
        let sandbox = Sandbox::reserve();
        let job = creating(&sandbox).with("on_failure", "keep").with("timeout_secs", job_limit);
        let verdict = import_job(&job.with("setup", json!([command])));
        verdict.assert_failed("timeout", "kept");
        let report = &verdict["data"]["setup"][0];
        assert_eq!((&report["exit_code"], report.text("/stdout")), (&Value::Null, "so far\n"));
        assert!(verdict.text("/data/error/message").contains("setup[0]"), "{verdict}");
        wait_until("the command to end", || !sandbox.sh("ps").contains("sleep 1000"));
    }
}

#[test]
fn start_first_lets_exec_serve_a_new_container() {
    let (sandbox, tree) = (Sandbox::reserve(), Tree::small());
    let marks = "[ -e /app ] || touch /was-first; exec sleep 1000";
    let create = json!({"image": GNU, "command": ["sh", "-c", marks]});
    let job = job(&sandbox.name, &tree, "/app").with("create", create).with("start_first", true);
    let verdict = import_job(&job);
    verdict.assert_succeeded();
    sandbox.listing("/app").assert_is(&tree.expected(0, 0));
    sandbox.sh("test -e /was-first");
}

#[test]
fn a_container_that_is_started_first_and_stops_while_it_is_filled_is_the_jobs_fault() {
    let (sandbox, tree, proxy) =
        (Sandbox::reserve(), Tree::small(), Proxy::to_engine(&Engine::default()));
    let job = job(&sandbox.name, &tree, "/app").with("create", json!({"image": BUSYBOX}));
    let job = job.with("start_first", true).with("transport", "exec");
    tree.file("job.json", job.to_string());
    proxy.inject("/exec/", Fault::HoldAfter(0));
    let mut command = longshore(&["import", "--json", "--job"]);
    let mut import = command.arg(tree.place("job.json")).env("DOCKER_HOST", &proxy.address).start();
    proxy.wait_until_holding(1);
    sandbox.docker(&["stop", "-t", "0"]);
    proxy.mend();
    import.finish().json().assert_failed("start_failed", "removed");
}

#[test]
fn a_command_that_cannot_begin_gives_126_or_127() {
    let (sandbox, scripts) = (Sandbox::reserve(), Tree::empty());
    scripts.file("no-interpreter", "#!/no/such\n").file("crlf", "#!/bin/sh\r\ntrue\r\n");
    scripts.file("not-executable", "#!/bin/sh\n").sh("chmod +x no-interpreter crlf");
    let cases = [
        (json!(["/bin/missing"]), 127),
        (json!(["/scripts/no-interpreter"]), 127),
        (json!(["/scripts/crlf"]), 127),
        (json!(["/scripts/not-executable"]), 126),
        (json!(["true", "x".repeat(140_000)]), 126),
        (json!(["sh", "-c", "exit 1"]), 1),
    ];
    let commands = cases.iter().map(|(words, _)| json!({"command": words, "check": false}));
    let job = job(&sandbox.name, &scripts, "/scripts").with("create", json!({"image": BUSYBOX}));
    let verdict = import_job(&job.with("setup", Value::from_iter(commands)));
    for (index, (_, code)) in cases.iter().enumerate() {
        let report = &verdict["data"]["setup"][index];
        assert_eq!(report["exit_code"], *code, "{index}: {verdict}");
        assert_eq!(report.text("/stderr").is_empty(), *code == 1, "{index}: {verdict}");
    }
}

#[test]
fn a_command_that_passes_the_memory_limit_is_said_to() {
    let (sandbox, profiles) = (Sandbox::reserve(), Tree::empty());
    let limits = json!({"NetworkMode": "none", "Memory": 32 << 20, "MemorySwap": 32 << 20});
    profiles.file("default.json", json!({"HostConfig": limits}).to_string());
    let commands = json!([
        shell("kill -9 $$").with("check", false),
        {"command": ["dd", "if=/dev/zero", "of=/dev/null", "bs=200M", "count=1"]},
    ]);
    let mut import = longshore(&["import", "--json", "--job", "-", "--profiles"]);
    let job = creating(&sandbox).with("setup", commands);
    let verdict = import.arg(profiles.path()).run_with(job.to_string()).json();
    verdict.assert_failed("setup_failed", "removed");
    assert!(verdict.text("/data/error/message").contains("ran out of memory"), "{verdict}");
    let said = |index: usize| verdict["data"]["setup"][index]["out_of_memory"] == true;
    // Under gVisor the whole container is killed.
    assert!(!said(0) && (said(1) || super::is_gvisor()), "{verdict}");
}
