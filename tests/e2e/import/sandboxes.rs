//! Containers that the job creates.

use longshore_tests::*;

fn creating(sandbox: &Sandbox, tree: &Tree, create: Value) -> Value {
    job(&sandbox.name, tree, "/workspace/app").with("create", create)
}

/// Private engines have no network to attach a container to.
fn profiles() -> Tree {
    let profiles = Tree::empty();
    profiles.file("default.json", r#"{"HostConfig": {"NetworkMode": "none"}}"#);
    profiles
}

fn import_with(profiles: &Tree, job: &Value) -> Value {
    longshore(&["import", "--json", "--job", "-", "--profiles"])
        .arg(profiles.path())
        .run_with(job.to_string())
        .json()
}

#[test]
fn a_sandbox_is_created_filled_and_started() {
    let (tree, shared, sandbox, profiles) =
        (Tree::small(), Tree::small(), Sandbox::reserve(), profiles());
    let hardened = json!({
        "Env": ["FROM_PROFILE=1", "TOKEN=old"],
        "HostConfig": {"NetworkMode": "none", "CapDrop": ["ALL"], "Tmpfs": {"/scratch": ""}},
    });
    profiles.file("hardened.json", hardened.to_string());
    let create = json!({
        "image": GNU, "profile": "hardened", "user": "agent", "workdir": "/workspace/app", "env": {"TOKEN": "new"}, "labels": {"team": "a"},
        "command": ["sh", "-c", "cat README.md > /scratch/seen; exec sleep 999"],
    });
    let job = creating(&sandbox, &tree, create).with(
        "sources",
        json!([
            {"path": tree.path(), "dest": "/workspace/app"},
            {"path": shared.path(), "dest": "/shared", "method": "mount"},
            {"path": tree.path(), "dest": "/scratch/app"},
        ]),
    );
    let event = import_with(&profiles, &job);
    event.assert_succeeded();
    let transports: Vec<_> = event["data"]["sources"]
        .as_array()
        .unwrap()
        .iter()
        .map(|source| source.text("/transport"))
        .collect();
    assert_eq!(transports, ["archive", "mount", "exec"]);
    sandbox.listing("/workspace/app").assert_is(&tree.expected(1000, 1000));
    sandbox.listing("/scratch/app").assert_is(&tree.expected(1000, 1000));
    assert_eq!(
        sandbox.sh(
            "cat /scratch/seen /shared/README.md; echo $FROM_PROFILE $TOKEN; ! touch /shared/new"
        ),
        "hello\nhello\n1 new"
    );
    let labels: Value = serde_json::from_str(&sandbox.inspect("{{json .Config.Labels}}")).unwrap();
    assert_eq!(
        (&labels["team"], &labels["longshore.managed"], &labels["longshore.job"]),
        (&json!("a"), &json!("true"), &job["id"])
    );
}

#[test]
fn start_false_leaves_it_created() {
    let (tree, sandbox) = (Tree::small(), Sandbox::reserve());
    import_job(&creating(&sandbox, &tree, json!({"image": BARE})).with("start", false))
        .assert_succeeded();
    assert_eq!(sandbox.inspect("{{.State.Running}}"), "false");
}

#[test]
fn a_failure_at_any_step_leaves_no_container() {
    let (tree, sandbox, profiles) = (Tree::small(), Sandbox::reserve(), profiles());
    profiles.file("misspelt.json", r#"{"HostConfig": {"NetworkMod": "none"}}"#);
    profiles.file(
        "refused.json",
        r#"{"HostConfig": {"Runtime": "no-such-runtime", "Binds": ["not:a:valid:bind"]}}"#,
    );
    let plain = || creating(&sandbox, &tree, json!({"image": BUSYBOX}));
    let failures = [
        (plain().with_source("path", "/no/such/tree"), "source_not_found", "absent"),
        (
            plain().with("create", json!({"image": BUSYBOX, "profile": "unknown"})),
            "not_allowed",
            "absent",
        ),
        (
            plain().with("create", json!({"image": BUSYBOX, "profile": "misspelt"})),
            "create_failed",
            "absent",
        ),
        (
            plain().with("create", json!({"image": BUSYBOX, "profile": "refused"})),
            "create_failed",
            "absent",
        ),
        // The pull goes to a port on loopback where nothing listens.
        (
            plain().with("create", json!({"image": "127.0.0.1:1/missing"})),
            "create_failed",
            "absent",
        ),
        (plain().with("owner", "nobody"), "owner_not_found", "removed"),
        (plain().with_source("dest", "/etc/passwd"), "dest_conflict", "removed"),
        (
            plain().with("create", json!({"image": BUSYBOX, "command": ["/no/such/program"]})),
            "start_failed",
            "removed",
        ),
    ];
    for (job, code, compensation) in failures {
        import_with(&profiles, &job).assert_failed(code, compensation);
        assert!(!sandbox.exists(), "{code}");
    }
}

#[test]
fn a_name_that_is_taken_costs_its_holder_nothing() {
    let (tree, holder) = (Tree::small(), Sandbox::reserve());
    let job = creating(&holder, &tree, json!({"image": BUSYBOX}));
    import_with(&profiles(), &job).assert_succeeded();
    let id = holder.inspect("{{.Id}}");
    import_job(&job).assert_failed("container_exists", "kept");
    import_job(&job.with("id", "another")).assert_failed("container_exists", "kept");
    assert_eq!(holder.inspect("{{.Id}} {{.State.Running}}"), format!("{id} true"));
}

#[test]
fn a_snapshot_has_the_writes_or_its_runtime_is_refused() {
    let (pool, parent, child) = (Pool::declared(), Sandbox::reserve(), Sandbox::reserve());
    let profiles = profiles();
    let mut command = pool.worker_command(&["--allow-image", BUSYBOX, "--profiles"]);
    let worker = Worker::ready(command.arg(profiles.path()));
    pool.command(&["submit", &parent.name, "--id=parent", "--image", BUSYBOX, "--idle"]).run().ok();
    parent.sh("echo written > /state");
    let taken = pool.command(&["snapshot", "parent"]).run();
    if super::is_gvisor() {
        taken.assert_exit(1, "a kernel of its own");
    } else {
        pool.command(&["submit", &child.name, "--id=child", "--snapshot", taken.ok()]).run().ok();
        assert_eq!(child.sh("cat /state"), "written");
        pool.command(&["release", "child"]).run().ok();
        pool.command(&["snapshots", "remove", taken.ok()]).run().ok();
        worker
            .wait_for_metric(r#"longshore_sandbox_snapshot_removals_total{reason="removed"}"#, 1.);
    }
    assert_eq!(parent.sh("cat /state"), "written");
}
