//! Every kind of `dest` for an overlay, and the copy that takes its place where there can be none.

use longshore_tests::*;

use super::Overlaid;
use crate::import::is_podman;

#[test]
fn it_hides_what_the_image_had_there_wherever_that_is() {
    let tree = Tree::small();
    tree.chmod("", 0o750);
    let dests = [
        "/home",
        "/new/parents/app/",
        "/var/run/app",
        "/-x $(y),lowerdir=:é",
        "/scratch/app",
        "/dev/.longshore-x",
    ];
    for dest in dests {
        let overlaid = Overlaid::new(&tree, dest, json!({"Tmpfs": {"/scratch": ""}}), |job| job);
        if is_podman() && dest.contains(',') {
            overlaid.event.assert_failed("create_failed", "absent");
        } else if !is_podman() || !["/scratch/app", "/dev/.longshore-x"].contains(&dest) {
            overlaid.assert_shows(dest, &tree.expected(1000, 1000));
        }
    }
    // An engine would fill a volume that is still empty at the start.
    Overlaid::new(&tree, "/home", json!({}), |job| job.with("start_first", true))
        .assert_shows("/home", &tree.expected(1000, 1000));
}

#[test]
fn the_dest_of_a_mount_never_chooses_what_is_mounted() {
    let (tree, secret) = (Tree::small(), Tree::empty());
    secret.file("secret", "x");
    let dest = format!("/app,source={}", secret.path().display());
    let mounted = Overlaid::new(&tree, &dest, json!({}), |job| job.with_source("method", "mount"));
    if is_podman() {
        mounted.event.assert_failed("create_failed", "absent");
    } else {
        assert_eq!(mounted.sandbox.listing(&dest).file_names(), tree.expected(0, 0).file_names());
    }
}

#[test]
fn overlays_nest() {
    let tree = Tree::small();
    let overlaid = Overlaid::new(&tree, "/app", json!({}), |mut job| {
        let inner = job["sources"][0].clone().with("dest", "/app/src");
        job["sources"].as_array_mut().unwrap().push(inner);
        job.with("start_first", true)
    });
    // Copies of the two are merged.
    if !is_podman() {
        overlaid.assert_shows("/app/src", &tree.expected(1000, 1000));
    }
    let changed = "cd /app; echo inner > src/README.md; cat README.md";
    assert_eq!(overlaid.sandbox.sh_as("agent", changed), "hello");
}

#[test]
fn where_a_mount_would_hide_it_the_tree_is_copied() {
    let tree = Tree::small();
    for tmpfs in ["/app", "/app/src"] {
        let profile = json!({"Tmpfs": {tmpfs: ""}});
        let overlaid =
            Overlaid::new(&tree, "/app", profile, |job| job.with("create", json!({"image": GNU})));
        assert_ne!(overlaid.event.assert_succeeded()["transport"], "overlay");
        assert_eq!(overlaid.event.warning_codes(), ["overlay_unavailable"]);
        assert_eq!(overlaid.sandbox.listing("/app").file_names(), tree.expected(0, 0).file_names());
    }
    // The second job had made a base before it found that out. This one takes it, and removes it.
    let unreached = json!({"Tmpfs": {"/app/cache": ""}});
    let overlaid = Overlaid::new(&tree, "/app", unreached, |job| job.with("owner", "0:0"));
    assert_eq!(overlaid.event.assert_succeeded()["transport"] == "overlay", !is_podman());
}

#[test]
fn a_failure_leaves_neither_the_container_nor_a_helper() {
    let tree = Tree::small();
    let same = |job| job;
    let failures = [
        (Overlaid::new(tree.place("README.md"), "/app", json!({}), same), "source_unreadable"),
        (
            Overlaid::new(&tree, "/app", json!({}), |job| job.with("owner", "nobody")),
            "owner_not_found",
        ),
        (Overlaid::new(&tree, "/etc/passwd", json!({}), same), "dest_conflict"),
        (Overlaid::new(&tree, "/proc/app", json!({}), same), "dest_not_writable"),
    ];
    for (Overlaid { sandbox, event }, code) in &failures {
        assert!(
            event.text("/data/error/code") == *code || is_podman() && event.kind() == "failed",
            "{event}"
        );
        let helpers = format!("label=longshore.helps={}", event.text("/subject"));
        assert_eq!(Engine::default().docker(&["ps", "-aq", "--filter", &helpers]).ok(), "");
        assert!(!sandbox.exists());
    }
    Overlaid::new(&tree, "/app", json!({}), same).assert_shows("/app", &tree.expected(1000, 1000));
}

#[test]
fn an_images_own_volumes_stay_as_they_would_be() {
    let (tree, original) = (Tree::small(), Sandbox::create(BUSYBOX, &[]));
    let image = unique("longshore-test/volumes");
    let changes =
        r#"-c 'VOLUME ["/home/agent/", "/app"]' -c 'ENV PATH=/bin' -c 'CMD ["sleep", "999"]'"#;
    tree.sh(&format!("docker export {} | docker import {changes} - {image}", original.name));
    let overlaid =
        Overlaid::new(&tree, "/app", json!({}), |job| job.with("create", json!({"image": image})));
    let written =
        Engine::default().docker(&["exec", &overlaid.sandbox.name, "touch", "/home/agent/new"]);
    overlaid.assert_shows("/app", &tree.expected(0, 0));
    drop(overlaid);
    Engine::default().docker(&["rmi", &image]).ok();
    written.ok();
}

#[test]
fn a_profiles_named_volume_at_dest_keeps_its_mode() {
    let (tree, volume) = (Tree::small(), unique("shared"));
    tree.chmod("", 0o700);
    let profile = json!({"Binds": [format!("{volume}:/app")]});
    let overlaid = Overlaid::new(&tree, "/app", profile, |job| job);
    let (warnings, mode) =
        (overlaid.event.warning_codes().join(" "), overlaid.sandbox.sh("stat -c %a /app"));
    let engine = Engine::default();
    engine.docker(&["rm", "-f", "-v", &overlaid.sandbox.name]).ok();
    engine.docker(&["volume", "rm", &volume]).ok();
    assert_eq!((warnings.as_str(), mode.as_str()), ("overlay_unavailable", "755"));
}

#[test]
fn missing_parents_are_the_owners_as_for_a_copy() {
    let tree = Tree::small();
    for method in ["overlay", "mount"] {
        let dest = "/home/agent/.cache/hub/models";
        let overlaid =
            Overlaid::new(&tree, dest, json!({}), |job| job.with_source("method", method));
        overlaid.event.assert_succeeded();
        overlaid.sandbox.sh_as("agent", "mkdir /home/agent/.cache/pip /home/agent/.cache/hub/data");
        assert_eq!(overlaid.sandbox.stat("/home"), "0:0 755");
    }
}

#[test]
fn a_mounted_passwd_decides_the_owner_of_the_files_and_in_the_verdict() {
    let (tree, host) = (Tree::small(), Tree::empty());
    host.file("passwd", "root:x:0:0::/:/bin/sh\nagent:x:1500:1600::/:/bin/sh\n");
    let binds = [format!("{}:/etc/passwd:ro", host.place("passwd").display())];
    let overlaid = Overlaid::new(&tree, "/work", json!({"Binds": binds}), |job| job);
    if is_podman() {
        // It cannot read a file that is mounted by itself.
        overlaid.event.assert_failed("engine_error", "removed");
        return;
    }
    assert_eq!(overlaid.event["data"]["owner"], json!({"uid": 1500, "gid": 1600}));
    overlaid.sandbox.listing("/work").assert_is(&tree.expected(1500, 1600));
}

#[test]
fn on_a_rootless_engine_the_tree_is_copied_at_once() {
    let (tree, sandbox, proxy) =
        (Tree::small(), Sandbox::reserve(), Proxy::to_engine(&Engine::default()));
    proxy.inject("/info", Fault::Answer(r#"{"SecurityOptions": ["name=rootless"]}"#));
    let mut import = longshore(&["import", "--json", "--job", "-"]);
    let job = super::overlay_job(&sandbox, &tree, "/work");
    let verdict = import.env("DOCKER_HOST", &proxy.address).run_with(job.to_string()).json();
    assert_eq!(verdict.warning_codes(), ["overlay_unavailable"]);
    assert_eq!(proxy.requests("/containers/create").len(), 1);
    sandbox.listing("/work").assert_is(&tree.expected(1000, 1000));
}
