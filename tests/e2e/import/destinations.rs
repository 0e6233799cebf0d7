//! Every kind of `dest`. Nothing above it changes, and nothing in the container is deleted.

use longshore_tests::*;

use super::{every_way, has_lost_tars_words, is_gvisor, is_podman, plain_transport};

#[test]
fn missing_parents_are_made_for_the_owner_and_existing_ones_stay() {
    let tree = Tree::small();
    for way in every_way(&[]) {
        way.import(&tree, "/tmp//a/b/c/", &["--owner", "other"]).assert_succeeded();
        way.assert_holds("/tmp/a/b/c", tree.expected(1001, 2000));
        assert_eq!(
            way.sandbox.sh("stat -c '%u:%g %a' /tmp /tmp/a /tmp/a/b"),
            "0:0 1777\n1001:2000 755\n1001:2000 755"
        );
    }
}

#[test]
fn an_unprivileged_user_gets_a_dest_where_only_root_may_write() {
    let tree = Tree::small();
    for way in every_way(&["--user", "agent", "--cap-drop", "ALL"]) {
        // The guest has only the user's rights, so `auto` must fall back.
        let event = match way.transport {
            "guest" => import(&tree, &way.sandbox, "/workspace/app", &[]),
            _ => way.import(&tree, "/workspace/app", &[]),
        };
        if is_gvisor() {
            event.assert_failed("dest_not_writable", "kept");
        } else {
            event.assert_succeeded();
            way.assert_holds("/workspace/app", tree.expected(1000, 1000));
        }
    }
}

#[test]
fn an_existing_dest_is_merged_into_and_keeps_its_mode() {
    let tree = Tree::small();
    for way in every_way(&[]) {
        way.sandbox.sh("mkdir -p /app/src; chmod 2770 /app; echo mine > /app/src/mine; echo old > /app/README.md");
        way.import(&tree, "/app", &["--owner", "agent"]).assert_succeeded();
        assert_eq!(
            way.sandbox.sh("stat -c '%u:%g %a' /app /app/src/mine"),
            "1000:1000 2770\n0:0 644"
        );
        assert_eq!(
            way.sandbox.sh("cat /app/src/mine /app/README.md /app/src/main.rs"),
            "mine\nhello\nfn main() {}"
        );
    }
}

#[test]
fn a_set_gid_directory_above_dest_lends_neither_its_group_nor_its_bit() {
    let tree = Tree::small();
    for way in every_way(&["--user", "agent"]).filter(|way| !way.is_busybox_tar()) {
        let as_staff =
            ["exec", "-u", "0:2000", &way.sandbox.name, "mkdir", "-m", "2777", "/shared"];
        Engine::default().docker(&as_staff).ok();
        assert_eq!(way.sandbox.stat("/shared"), "0:2000 2777");
        way.import(&tree, "/shared/app", &[]).assert_succeeded();
        way.assert_holds("/shared/app", tree.expected(1000, 1000));
    }
}

#[test]
fn symlinks_on_the_way_are_resolved_and_stay() {
    let tree = Tree::small();
    for way in every_way(&[]) {
        way.sandbox.sh(
            "mkdir /real; ln -s ../real /home/link; ln -s /made/later /dangling; ln -s loop /loop",
        );
        for (dest, real) in [
            ("/var/run/app", "/run/app"),
            ("/home/link", "/real"),
            ("/dangling/app", "/made/later/app"),
        ] {
            let event = way.import(&tree, dest, &[]);
            if is_podman() && way.transport != "direct" && dest.starts_with("/dangling") {
                event.assert_failed("dest_conflict", "kept");
                continue;
            }
            event.assert_succeeded();
            way.assert_holds(real, tree.expected(0, 0));
        }
        assert_eq!(
            way.sandbox.sh("readlink /var/run; readlink /home/link; readlink /dangling"),
            "/run\n../real\n/made/later"
        );
        way.import(&tree, "/loop/app", &[]).assert_failed("dest_conflict", "kept");
    }
}

#[test]
fn a_dest_is_only_ever_text() {
    let (tree, dest) = (Tree::small(), "/-x $(touch pwned) a\\nb&c=%41+é");
    for way in every_way(&[]) {
        way.import(&tree, dest, &[]).assert_succeeded();
        way.import(&tree, dest, &[]).assert_succeeded();
        way.assert_holds(dest, tree.expected(0, 0));
        way.sandbox.sh("test ! -e /pwned");
    }
}

#[test]
fn a_directory_and_a_file_never_replace_each_other() {
    let tree = Tree::bulky();
    let obstacles = [
        ("mkdir -p README.md; echo x > README.md/keep", "test -f README.md/keep"),
        ("mkdir README.md", "test -d README.md"),
        ("echo x > src", "test -f src"),
        ("ln -s /tmp src", "test -L src; test ! -e /tmp/main.rs"),
    ];
    for way in every_way(&[]) {
        for (index, (place, check)) in obstacles.into_iter().enumerate() {
            way.sandbox.sh(&format!("mkdir /d{index}; cd /d{index}; {place}"));
            way.import(&tree, &format!("/d{index}"), &[]).assert_failed("dest_conflict", "kept");
            way.sandbox.sh(&format!("cd /d{index}; {check}"));
        }
        way.import(&tree, "/etc/passwd", &[]).assert_failed("dest_conflict", "kept");
        way.import(&tree, "/etc/passwd/below", &[]).assert_failed("dest_conflict", "kept");
        let onto_directory = job(&way.sandbox.name, tree.place("README.md"), "/home");
        import_job(&onto_directory.with("transport", way.transport).with("on_failure", "keep"))
            .assert_failed("dest_conflict", "kept");
    }
}

#[test]
fn on_a_read_only_root_only_a_volume_takes_files() {
    let tree = Tree::small();
    for way in every_way(&[
        "--read-only",
        "--volume",
        "/data",
        "--volume",
        "/more",
        "--tmpfs",
        "/tmp",
        "--volume",
        "/tmp/inner",
    ]) {
        for dest in ["/data", "/more/below/app", "/tmp/inner"] {
            let event = way.import(&tree, dest, &["--owner", "agent"]);
            event.assert_succeeded();
            let mut expected = tree.expected(1000, 1000);
            // Some engines cannot give away the top of such a volume, and the event says so.
            if event.warning_codes() == ["owner_not_set"] {
                let top = std::path::PathBuf::new();
                expected.0.insert(top.clone(), way.sandbox.listing(dest).0[&top].clone());
            }
            way.assert_holds(dest, expected);
        }
        for dest in ["/app", "/proc/app", "/sys/app"] {
            way.import(&tree, dest, &[]).assert_failed("dest_not_writable", "kept");
        }
    }
}

#[test]
fn files_on_a_tmpfs_are_visible_to_the_container() {
    let tree = Tree::small();
    let flags = [
        "--user",
        "agent",
        "--cap-drop",
        "ALL",
        "--tmpfs",
        "/a",
        "--mount",
        "type=tmpfs,dst=/b",
        "--tmpfs",
        // gVisor cannot mount through a symlink.
        if is_gvisor() { "/run/c" } else { "/var/run/c" },
    ];
    for image in [GNU, BUSYBOX] {
        let sandbox = Sandbox::run(image, &flags);
        Engine::default()
            .docker(&["exec", &sandbox.name, "sh", "-c", "mkdir /a/real && ln -s real /a/link"])
            .ok();
        for dest in ["/a/x/app", "/b/app", "/run/c/app", "/dev/shm/app", "/a/link/app"] {
            import(&tree, &sandbox, dest, &[]).assert_succeeded();
            sandbox.listing(dest).assert_is(&tree.expected(1000, 1000));
        }
        assert_eq!(sandbox.sh("readlink /a/link"), "real");

        let event = import(&tree, &sandbox, "/b", &[]);
        event.assert_succeeded();
        assert_eq!(event.warning_codes(), ["owner_not_set"]);
        assert_eq!(sandbox.stat("/b/src/main.rs"), "1000:1000 644");
    }
}

#[test]
fn a_tmpfs_that_cannot_be_reached_is_a_failure() {
    let (tree, flags) = (Tree::small(), ["--tmpfs", "/scratch", "--tmpfs", "/frozen:ro"]);
    let running = Sandbox::run(GNU, &flags);
    import(&tree, &running, "/scratch/app", &["--transport", "archive"])
        .assert_failed("dest_not_writable", "kept");
    import(&tree, &running, "/frozen/app", &[]).assert_failed("dest_not_writable", "kept");
    import(&tree, &Sandbox::run(BARE, &flags), "/scratch/app", &[])
        .assert_failed("dest_not_writable", "kept");

    let stopped = Sandbox::create(GNU, &flags);
    import(&tree, &stopped, "/scratch/app", &[]).assert_failed("dest_not_writable", "kept");
    import(&tree, &stopped, "/scratch/app", &["--start"]).assert_succeeded();
    stopped.listing("/scratch/app").assert_is(&tree.expected(0, 0));
}

#[test]
fn a_tmpfs_below_dest_matters_only_if_the_tree_reaches_it() {
    let tree = Tree::small();
    for user in ["root", "agent"].into_iter().take(if is_gvisor() { 1 } else { 2 }) {
        let sandbox = Sandbox::run(GNU, &["--user", user, "--tmpfs", "/app/src"]);
        assert_eq!(
            import(&tree, &sandbox, "/app", &["--exclude", "src"]).assert_succeeded()["transport"],
            plain_transport()
        );
        assert_eq!(import(&tree, &sandbox, "/app", &[]).assert_succeeded()["transport"], "exec");
        assert_eq!(sandbox.sh("cat /app/src/main.rs"), "fn main() {}");
    }
}

#[test]
fn a_full_disk_is_no_space() {
    let tree = Tree::bulky();
    for image in [GNU, BUSYBOX] {
        let sandbox = Sandbox::run(image, &["--tmpfs", "/small:size=1m"]);
        let event = import(&tree, &sandbox, "/small/app", &[]);
        event.assert_failed(
            if has_lost_tars_words(&event) { "engine_error" } else { "no_space" },
            "kept",
        );
    }
    if !is_podman() {
        let sandbox = Sandbox::run(GNU, &["--mount", TMPFS_VOLUME]);
        import(&tree, &sandbox, "/small/app", &[]).assert_failed("no_space", "kept");
    }
}

/// Podman ignores these options, and makes an ordinary volume.
const TMPFS_VOLUME: &str =
    "type=volume,dst=/small,volume-opt=type=tmpfs,volume-opt=device=tmpfs,volume-opt=o=size=1m";

#[test]
fn a_volume_that_is_a_tmpfs_is_filled_only_once_its_container_runs() {
    let (tree, sandbox) = (Tree::small(), Sandbox::create(GNU, &["--mount", TMPFS_VOLUME]));
    import(&tree, &sandbox, "/small/app", &["--start"]).assert_succeeded();
    sandbox.listing("/small/app").assert_is(&tree.expected(0, 0));
}

#[test]
fn a_volume_that_is_a_ramfs_is_treated_as_a_tmpfs() {
    let mount = "type=volume,dst=/small,volume-opt=type=ramfs,volume-opt=device=ramfs";
    let (tree, sandbox) = (Tree::small(), Sandbox::create(GNU, &["--mount", mount]));
    import(&tree, &sandbox, "/small/app", &["--start"]).assert_succeeded();
    sandbox.listing("/small/app").assert_is(&tree.expected(0, 0));
}

#[test]
fn no_name_is_taken_for_the_start_of_a_compressed_stream() {
    let tree = Tree::empty();
    tree.file("BZh91AY&SY", "x");
    for way in every_way(&["--read-only", "--volume", "/data"]) {
        for dest in ["/data/BZh91AY", "/data/BZh9/below", "/data/\u{1f}\u{8b}\u{8}"] {
            way.import(&tree, dest, &[]).assert_succeeded();
            way.assert_holds(dest, tree.expected(0, 0));
        }
        way.import(tree.place("BZh91AY&SY"), "/data/BZh1", &[]).assert_succeeded();
    }
}

#[test]
fn a_files_name_never_chooses_the_error_code() {
    for name in ["No space left on device.txt", "a: Is a directory", "a: file name too long\nb"] {
        let tree = Tree::empty();
        tree.file(name, "x");
        for image in [GNU, BUSYBOX] {
            let sandbox = Sandbox::run(image, &["--user", "agent", "--tmpfs", "/closed:mode=755"]);
            let event = import(&tree, &sandbox, "/closed", &[]);
            if !has_lost_tars_words(&event) {
                event.assert_failed("dest_not_writable", "kept");
            }
        }
    }
}

#[test]
fn symlinks_may_climb_out_of_dest_wherever_it_is() {
    let tree = Tree::small();
    tree.symlink("src/up", "../../../../../../bin/sh").symlink("sibling", "../other");
    for way in every_way(&[]) {
        way.import(&tree, "/home/agent/new/app", &["--owner", "agent"]).assert_succeeded();
        way.assert_holds("/home/agent/new/app", tree.expected(1000, 1000));
        assert_eq!(way.sandbox.sh("stat -c %u /home /home/agent /home/agent/new"), "0\n0\n1000");
    }
    let read_only = Sandbox::run(GNU, &["--read-only", "--volume", "/data"]);
    import(&tree, &read_only, "/data/app", &[]).assert_succeeded();
    read_only.listing("/data/app").assert_is(&tree.expected(0, 0));
}

#[test]
fn nothing_is_written_where_starting_would_hide_it() {
    let (tree, sandbox) = (Tree::empty(), Sandbox::create(GNU, &["--tmpfs", "/app/current/tmp"]));
    tree.file("hosts", "mine").file("v1/tmp/data", "x").symlink("current", "v1");
    import(tree.place("hosts"), &sandbox, "/etc/hosts", &[])
        .assert_failed("dest_not_writable", "kept");
    import(&tree, &sandbox, "/etc", &[]).assert_failed("dest_not_writable", "kept");
    import(&tree, &sandbox, "/app", &["--start"]).assert_failed("dest_conflict", "kept");
}

#[test]
fn containers_that_are_not_running_take_files_too() {
    let (tree, created) = (Tree::small(), Sandbox::create(BARE, &[]));
    assert_eq!(import(&tree, &created, "/app", &[]).assert_succeeded()["transport"], "archive");
    import(&tree, &created, "/app", &["--transport", "exec"])
        .assert_failed("dest_not_writable", "kept");
    assert_eq!(created.inspect("{{.State.Running}}"), "false");
    created.docker(&["start"]);
    created.listing("/app").assert_is(&tree.expected(0, 0));
}

#[test]
fn a_stopped_containers_volumes_hide_nothing_that_arrived() {
    let (tree, host) = (Tree::small(), Tree::empty());
    tree.symlink("up", "../../elsewhere");
    let bind = format!("{}:/srv/bound", host.path().display());
    let mounts = ["--volume", "/srv/volume", "--volume", "/app/src", "--volume", &bind];
    let sandbox = Sandbox::run(GNU, &mounts);
    // An engine may fill an empty volume from what lies beneath it, which would mask the fault.
    sandbox.sh("touch /srv/volume/.hidden /app/src/main.rs");
    sandbox.docker(&["stop", "-t", "0"]);
    for dest in ["/srv/volume", "/srv/bound"] {
        import(&tree, &sandbox, dest, &[]).assert_succeeded();
    }
    if is_podman() {
        import(&tree, &sandbox, "/app", &[]).assert_failed("dest_not_writable", "kept");
    }
    import(&tree, &sandbox, "/app", &["--start"]).assert_succeeded();
    for dest in ["/srv/volume", "/srv/bound", "/app"] {
        // The top of a volume may keep its own mtime.
        let level = |listing: Listing| listing.changed(|entry| entry.mtime = 0);
        level(sandbox.listing(dest)).assert_is(&level(tree.expected(0, 0)));
    }
}
