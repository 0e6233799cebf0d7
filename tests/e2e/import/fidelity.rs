//! Whatever a tree holds arrives as it is, through every transport.

use std::{
    ffi::OsStr,
    fs::File,
    os::unix::{ffi::OsStrExt, fs::FileExt, net::UnixListener},
    time::{Duration, SystemTime},
};

use longshore_tests::*;

use super::{every_way, is_gvisor, overlay::Overlaid};

/// As the container's root, and as its unprivileged user.
#[track_caller]
fn assert_arrives(tree: &Tree) -> Value {
    assert_arrives_in(&[], tree)
}

#[track_caller]
fn assert_arrives_in(container_flags: &[&str], tree: &Tree) -> Value {
    let mut report = Value::Null;
    for (user, id) in [("root", 0), ("agent", 1000)] {
        for way in every_way(&[&["--user", user], container_flags].concat()) {
            report = way.import(tree, "/tmp/tree", &[]).assert_succeeded().clone();
            assert_eq!(report["transport"], way.transport);
            way.assert_holds("/tmp/tree", tree.expected(id, id));
        }
    }
    for overlaid in Overlaid::both_ways(tree, "/tree") {
        overlaid.assert_shows("/tree", &tree.expected(1000, 1000));
        for count in ["files", "directories", "symlinks", "bytes", "skipped"] {
            assert_eq!(overlaid.event.assert_succeeded()[count], report[count]);
        }
    }
    report
}

#[test]
fn links_arrive_as_links_and_nothing_is_followed() {
    let tree = Tree::small();
    tree.symlink("NOTES.md", "README.md")
        .symlink("dangling", "no/such/file")
        .symlink("shadow", "/etc/shadow");
    tree.symlink("loop-a", "loop-b").symlink("loop-b", "loop-a").symlink("src/up", "..");
    tree.symlink("untidy", "a//b/./c/").symlink("untidy-long", "./".repeat(60) + "x");
    tree.file("a", "shared").hard_link("b", "a").hard_link("src/c", "a");
    let report = assert_arrives(&tree);
    assert_eq!(
        (&report["files"], &report["symlinks"], &report["directories"]),
        (&json!(6), &json!(8), &json!(1))
    );
}

#[test]
fn names_are_bytes_of_any_length() {
    let tree = Tree::empty();
    for name in [
        &b"caf\xe4"[..],
        b"new\nline",
        b"back\\slash\\n",
        b"-rf",
        b" space ",
        b"..dots",
        b"%2f?#&+",
    ] {
        tree.file(OsStr::from_bytes(name), name);
    }
    for length in [99, 100, 101, 255] {
        tree.file("n".repeat(length), "x").symlink(format!("link-{length}"), "t".repeat(length));
    }
    // Busybox under gVisor needs more than the stall limit to make 200 levels.
    let depth = if is_gvisor() { 60 } else { 200 };
    tree.symlink("far", "t/".repeat(150)).file("d/".repeat(depth) + "deep", "x");
    tree.file("h".repeat(200), "x").hard_link("i".repeat(200), "h".repeat(200));
    // On a volume, since fuse-overlayfs holds no name of more than 251 bytes.
    assert_arrives_in(&["--volume", "/tmp"], &tree);
}

#[test]
fn modes_and_mtimes_arrive_but_set_id_bits_on_files_do_not() {
    let tree = Tree::small();
    tree.directory("empty")
        .directory("sticky")
        .chmod("sticky", 0o1777)
        .directory("private")
        .chmod("private", 0o700);
    for mode in [0o755, 0o400, 0o666, 0o777, 0o4755, 0o2755] {
        tree.file(format!("mode-{mode:o}"), "x").chmod(format!("mode-{mode:o}"), mode);
    }
    let epoch = SystemTime::UNIX_EPOCH;
    let times =
        [epoch - Duration::from_secs(1), epoch, epoch + Duration::from_secs(10_413_792_000)];
    for (name, time) in ["before-1970", "1970", "2300"].into_iter().zip(times) {
        File::create(tree.place(name)).unwrap().set_modified(time).unwrap();
    }
    File::open(tree.place("src"))
        .unwrap()
        .set_modified(epoch + Duration::from_secs(1_000_000))
        .unwrap();
    tree.chmod("", 0o750);
    assert_arrives(&tree);
}

#[test]
fn a_read_only_directory_is_kept_or_warned_of() {
    let tree = Tree::empty();
    tree.file("locked/inner/file", "x").chmod("locked/inner", 0o555).chmod("locked", 0o555);
    tree.directory("shared").chmod("shared", 0o2775);
    for way in every_way(&["--user", "agent"]) {
        let event = way.import(&tree, "/tmp/tree", &[]);
        event.assert_succeeded();
        if way.is_busybox_tar() {
            assert_eq!(event.warning_codes(), ["mode_not_kept"]);
            assert_eq!(way.sandbox.sh("cat /tmp/tree/locked/inner/file"), "x");
        } else {
            way.assert_holds("/tmp/tree", tree.expected(1000, 1000));
        }
    }
    for overlaid in Overlaid::both_ways(&tree, "/tree") {
        overlaid.assert_shows("/tree", &tree.expected(1000, 1000));
    }
}

#[test]
fn holes_and_every_size_around_a_block_or_a_buffer_arrive() {
    let tree = Tree::empty();
    tree.hole("sparse", 3 << 20);
    File::options()
        .write(true)
        .open(tree.place("sparse"))
        .unwrap()
        .write_all_at(b"island", 1 << 20)
        .unwrap();
    for size in [0, 1, 511, 512, 513, (256 << 10) - 512, 256 << 10, (256 << 10) + 1] {
        tree.file(
            format!("size-{size}"),
            std::iter::repeat_with(|| fastrand::u8(..)).take(size).collect::<Vec<_>>(),
        );
    }
    assert_arrives(&tree);
}

#[test]
fn special_files_are_skipped_and_counted() {
    let tree = Tree::small();
    let _socket = UnixListener::bind(tree.place(".git/daemon.ipc")).unwrap();
    tree.sh("mkfifo \"$(printf 'fi\\nfo\\344')\"");
    let report = assert_arrives(&tree);
    assert_eq!(report["skipped"], 2);
    let escaped = format!("{}/fi\\nfo\\xe4", tree.path().display());
    assert!(
        report["skipped_paths"]
            .as_array()
            .unwrap()
            .contains(&json!({"path": escaped, "reason": "special_file"})),
        "{report}"
    );

    let sandbox = Sandbox::create(BARE, &[]);
    import(tree.place(".git/daemon.ipc"), &sandbox, "/socket", &[])
        .assert_failed("source_unreadable", "kept");
}

#[test]
fn a_hard_link_whose_twin_is_excluded_arrives_with_its_content() {
    let tree = Tree::empty();
    tree.file("a", "shared").hard_link("b", "a");
    for way in every_way(&[]) {
        for (excluded, kept) in [("a", "b"), ("b", "a")] {
            way.import(&tree, &format!("/no-{excluded}"), &["--exclude", excluded])
                .assert_succeeded();
            assert_eq!(
                way.sandbox.sh(&format!("cd /no-{excluded}; ls; cat {kept}")),
                format!("{kept}\nshared")
            );
        }
    }
}

#[test]
fn a_single_file_takes_the_name_of_its_dest() {
    let tree = Tree::small();
    tree.chmod("README.md", 0o664);
    for way in every_way(&["--user", "agent"]) {
        for dest in ["/tmp/notes", "/tmp/new/parents/notes", "/tmp/notes"] {
            assert_eq!(
                way.import(tree.place("README.md"), dest, &[]).assert_succeeded()["files"],
                1
            );
            assert_eq!(way.sandbox.stat(dest), "1000:1000 664");
            assert_eq!(way.sandbox.sh(&format!("cat {dest}")), "hello");
        }
        assert_eq!(
            (way.sandbox.stat("/tmp/new"), way.sandbox.stat("/tmp")),
            ("1000:1000 755".into(), "0:0 1777".into())
        );
    }
}
