//! A created container works, or its job fails and says why.

use longshore_tests::*;

use super::is_podman;

fn created(sandbox: &Sandbox, create: Value) -> Value {
    import_job(&creating(sandbox).with("create", create.with("image", BUSYBOX)))
}

#[test]
fn an_init_reaps_orphans_and_processes_are_limited_unless_the_profile_says_otherwise() {
    let sandbox = Sandbox::reserve();
    created(&sandbox, json!({})).assert_succeeded();
    assert_eq!(sandbox.inspect("{{.HostConfig.PidsLimit}}"), "4096");
    sandbox.sh("for n in $(seq 20); do (true &); done");
    wait_until("the zombies to go", || !sandbox.sh("ps -o stat").contains('Z'));

    let (other, profiles) = (Sandbox::reserve(), Tree::empty());
    let host = json!({"NetworkMode": "none", "Init": false, "PidsLimit": 99});
    profiles.file("default.json", json!({"HostConfig": host}).to_string());
    let mut import = longshore(&["import", "--json", "--job", "-", "--profiles"]);
    import.arg(profiles.path()).run_with(creating(&other).to_string()).ok();
    assert_eq!(other.inspect("{{.HostConfig.PidsLimit}}"), "99");
    assert!(other.sh("cat /proc/1/cmdline").starts_with("/opt/busybox"));
}

#[test]
fn an_entrypoint_that_is_a_shell_is_named_and_can_be_replaced() {
    let (engine, image) = (Engine::default(), unique("longshore-test/shell"));
    let (base, change) = (Sandbox::create(BUSYBOX, &[]), r#"-c 'ENTRYPOINT ["/bin/sh"]'"#);
    Tree::empty().sh(&format!("docker export {} | docker import {change} - {image}", base.name));
    let create = json!({"image": image, "command": ["sleep", "1000"]});
    let attempt = |create: Value| {
        let sandbox = Sandbox::reserve();
        import_job(&creating(&sandbox).with("create", create))
    };
    let verdicts = [
        attempt(create.clone()),
        attempt(create.clone().with("entrypoint", json!([]))),
        attempt(create.with("entrypoint", json!(["env", "A=1"]))),
    ];
    engine.docker(&["rmi", &image]).ok();
    verdicts[0].assert_failed("start_failed", "removed");
    assert!(verdicts[0].text("/data/error/message").contains("`create.entrypoint`"));
    let mut replaced = verdicts[1..].iter();
    if is_podman() {
        // It takes an empty entrypoint for none.
        replaced.next().unwrap().assert_failed("start_failed", "removed");
    }
    for verdict in replaced {
        verdict.assert_succeeded();
        assert!(verdict.warning_codes().is_empty(), "{verdict}");
    }
}

#[test]
fn a_container_that_has_stopped_by_the_verdict_fails_the_job_with_its_log() {
    let sandbox = Sandbox::reserve();
    let verdict = created(&sandbox, json!({"command": ["sh", "-c", "echo no config >&2; exit 3"]}));
    verdict.assert_failed("start_failed", "removed");
    assert_eq!(verdict["data"]["error"]["exit_code"], 3);
    assert!(verdict.text("/data/error/message").ends_with("no config"), "{verdict}");

    let verdict = created(&sandbox, json!({"command": ["true"]}));
    verdict.assert_succeeded();
    assert_eq!(verdict.warning_codes(), ["container_exited"]);
    assert_eq!(verdict["data"]["endpoints"], json!({"addresses": {}, "ports": {}}));

    // This command is not the job's, so its end is a surprise.
    let ends_at_once = Sandbox::create(BUSYBOX, &["--entrypoint", "true"]);
    let job = creating(&ends_at_once).with("create", Value::Null).with("start", true);
    import_job(&job).assert_failed("start_failed", "removed");
}
