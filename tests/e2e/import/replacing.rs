//! `replace` makes a destination equal to the selection, and deletes nothing else.

use longshore_tests::*;

use super::{every_way, is_gvisor};

const REPLACE: &[&str] = &["--replace"];
/// Fills the present directory with things that are hard to delete, and with two conflicts.
const CLUTTER: &str = "mkdir -p README.md locked/inner .git; touch src .old locked/inner/file
    touch \"$(printf 'a\\nb\\344')\" ./-rf; ln -s /etc outside; chmod 0 locked/inner locked";

#[test]
fn dest_becomes_equal_to_the_selection() {
    let tree = Tree::small();
    tree.directory(".git");
    for way in every_way(&["--user", "agent"]) {
        let mode = if is_gvisor() { 755 } else { 700 };
        let prepare = format!("mkdir -m {mode} /tmp/app; cd /tmp/app; {CLUTTER}");
        way.sandbox.sh_as("agent", &format!("{prepare}; touch excluded ../neighbour"));
        tree.file("excluded", "");
        let event = way.import(&tree, "/tmp/app", &["--replace", "--exclude", "excluded"]);
        assert_eq!((event.kind(), event.warning_codes()), ("succeeded", vec![]));
        let mut expected = tree.expected(1000, 1000);
        expected.0.remove(std::path::Path::new("excluded"));
        way.assert_holds("/tmp/app", expected);
        way.sandbox.sh("test -e /tmp/neighbour -a -e /etc/passwd");
    }
}

#[test]
fn a_process_that_works_in_dest_sees_the_new_tree() {
    let (tree, sandbox) = (Tree::small(), Sandbox::run(GNU, &[]));
    let waiting = "(read go < /tmp/go; echo * > /tmp/seen) < /dev/null > /dev/null 2>&1 &";
    sandbox.sh(&format!("mkdir /app; cd /app; touch old; mkfifo /tmp/go /tmp/seen; {waiting}"));
    import(&tree, &sandbox, "/app", REPLACE).assert_succeeded();
    assert_eq!(sandbox.sh("echo > /tmp/go; cat /tmp/seen"), "README.md src");
}

#[test]
fn the_engine_deletes_what_the_image_cannot() {
    // The engine cannot reach into a running gVisor sandbox.
    let make = if is_gvisor() { Sandbox::create } else { Sandbox::run };
    let (old, new) = (Tree::small(), Tree::empty());
    new.file("new", "x");
    let sandboxes =
        [make(BARE, &[]), make(BUSYBOX, &["--user", "agent"]), Sandbox::create(BUSYBOX, &[])];
    for sandbox in sandboxes {
        import(&old, &sandbox, "/app", &["--owner", "0:0"]).assert_succeeded();
        import(&new, &sandbox, "/app", &["--replace", "--owner", "0:0"]).assert_succeeded();
        sandbox.docker(&["start"]);
        sandbox.listing("/app").assert_is(&new.expected(0, 0));
    }
}

#[test]
fn a_mount_point_is_emptied_but_nothing_is_deleted_through_a_mount_below_it() {
    let (tree, host) = (Tree::small(), Tree::small());
    let (bind, before) = (format!("{}:/app/a[1]/host", host.path().display()), host.expected(0, 0));
    let below = ["--volume", &bind, "--volume", "/app/volume", "--tmpfs", "/app/a[1]/memory"];
    for top in [&["--volume", "/app"][..], &["--tmpfs", "/app"], &[]] {
        let sandbox = Sandbox::run(BUSYBOX, &[top, &below].concat());
        sandbox
            .sh(&format!("cd /app; {CLUTTER}; touch volume/kept 'a[1]/memory/kept' 'a[1]/old' a1"));
        import(&tree, &sandbox, "/app", REPLACE).assert_succeeded();
        let names = sandbox.listing("/app").file_names();
        let names: Vec<_> = names.iter().filter(|name| !name.starts_with("a[1]/host/")).collect();
        assert_eq!(
            names,
            [".hidden", "README.md", "a[1]/memory/kept", "src/main.rs", "volume/kept"]
        );
        host.expected(0, 0).assert_is(&before);
    }
}

#[test]
fn a_mount_point_that_cannot_be_emptied_is_a_failure() {
    let (tree, sandbox) = (Tree::small(), Sandbox::create(BUSYBOX, &["--volume", "/app"]));
    // While it is empty, there is nothing to delete.
    import(&tree, &sandbox, "/app", REPLACE).assert_succeeded();
    import(&tree, &sandbox, "/app", REPLACE).assert_failed("dest_not_writable", "kept");
    import(&tree, &sandbox, "/app", &["--replace", "--start"]).assert_succeeded();

    let sandbox = Sandbox::run(BUSYBOX, &["--user", "agent", "--tmpfs", "/app"]);
    sandbox.sh("mkdir /app/roots; touch /app/roots/file");
    let event = import(&tree, &sandbox, "/app", REPLACE);
    event.assert_failed("dest_not_writable", "kept");
    assert!(event.text("/data/error/message").contains("/app/roots"), "{event}");
    sandbox.sh("rm -r /app/roots /bin/find; touch /app/old");
    import(&tree, &sandbox, "/app", REPLACE).assert_failed("dest_not_writable", "kept");
}

#[test]
fn a_slip_deletes_neither_a_system_directory_nor_the_source() {
    let tree = Tree::small();
    let (bind, before) = (format!("{}:/app", tree.path().display()), tree.expected(0, 0));
    let sandbox = Sandbox::run(BUSYBOX, &["--volume", &bind]);
    sandbox.sh("ln -s /etc /settings; mkdir /data; touch /data/old");
    let slips = [
        (tree.path(), "/etc", "not_allowed"),
        (tree.path(), "/settings", "not_allowed"),
        (tree.path(), "/tmp", "not_allowed"),
        (tree.path(), "/app", "not_allowed"),
        (tree.path(), "/app/src", "not_allowed"),
        (&tree.place("src"), "/app", "not_allowed"),
        (&tree.place("missing"), "/data", "source_not_found"),
    ];
    for (source, dest, code) in slips {
        import(source, &sandbox, dest, REPLACE).assert_failed(code, "kept");
    }
    let target = format!("{}:/data", sandbox.name);
    let mut dry_run = longshore(&["import", "--replace", "--dry-run"]);
    dry_run.arg(tree.path()).arg(target).run().assert_exit(0, "empties it first");
    tree.expected(0, 0).assert_is(&before);
    sandbox.sh("test -e /etc/passwd -a -e /data/old");
}

#[test]
fn a_volume_below_a_tmpfs_is_emptied_too() {
    let (tree, sandbox) =
        (Tree::small(), Sandbox::run(BUSYBOX, &["--tmpfs", "/a", "--volume", "/a/b"]));
    sandbox.sh("mkdir /a/b/app; touch /a/b/app/old");
    import(&tree, &sandbox, "/a/b/app", REPLACE).assert_succeeded();
    sandbox.listing("/a/b/app").assert_is(&tree.expected(0, 0));
}
