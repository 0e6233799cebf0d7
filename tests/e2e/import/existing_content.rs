//! What a destination holds already is merged with, or refused, and never silently lost.

use longshore_tests::*;

use super::{every_way, has_lost_tars_words, is_gvisor};

#[test]
fn a_file_that_tar_cannot_read_is_not_replaced_by_a_directory() {
    let tree = Tree::small();
    for way in every_way(&["--user", "agent"]) {
        way.sandbox.sh("mkdir -m 777 /tmp/app; cd /tmp/app; echo secret > src; chmod 600 src");
        way.import(&tree, "/tmp/app", &[]).assert_failed("dest_conflict", "kept");
        way.import(&tree, "/tmp/app/src", &[]).assert_failed("dest_conflict", "kept");
        assert_eq!(way.sandbox.sh("cat /tmp/app/src"), "secret");

        way.sandbox.sh("cd /tmp/app; rm -f README.md; mv src README.md; mkdir -m 700 private");
        way.import(&tree, "/tmp/app", &[]).assert_succeeded();
        assert_eq!(way.sandbox.sh("cat /tmp/app/README.md"), "hello");
        let onto_directory = Tree::empty();
        way.import(onto_directory.file("private", ""), "/tmp/app", &[])
            .assert_failed("dest_conflict", "kept");
    }
}

#[test]
fn a_file_that_tar_may_not_replace_is_named() {
    let tree = Tree::small();
    for image in [GNU, BUSYBOX] {
        let sandbox = Sandbox::run(image, &["--user", "agent", "--tmpfs", "/scratch"]);
        sandbox.sh("echo old > /scratch/README.md");
        let event = import(&tree, &sandbox, "/scratch", &[]);
        if !has_lost_tars_words(&event) {
            event.assert_failed("dest_not_writable", "kept");
            assert_eq!(event.text("/data/error/path"), "/scratch/README.md");
        }
    }
}

#[test]
fn a_mounted_file_is_refused_before_anything_is_written() {
    let (tree, host) = (Tree::small(), Tree::small());
    let mount = format!("{}:/app/README.md", host.place("README.md").display());
    for way in every_way(&["--volume", &mount]) {
        for (source, dest) in [(tree.path(), "/app"), (&tree.place("README.md"), "/app/README.md")]
        {
            let event = way.import(source, dest, &[]);
            event.assert_failed("dest_not_writable", "kept");
            assert_eq!(event.text("/data/error/path"), "/app/README.md");
        }
        assert_eq!(way.sandbox.sh("ls -A /app"), "README.md");
    }
}

#[test]
fn a_tree_with_read_only_directories_can_be_imported_again_without_privileges() {
    let tree = Tree::empty();
    tree.file("locked/inner/file", "x").symlink("locked/up", "../elsewhere").file("top", "x");
    tree.chmod("locked/inner", 0o555).chmod("locked", 0o555).chmod("", 0o555);
    for (flags, id) in [(["--user", "agent"], 1000), (["--cap-drop", "ALL"], 0)] {
        let sandbox = Sandbox::run(GNU, &[&flags[..], &["--tmpfs", "/scratch"]].concat());
        for dest in ["/scratch/app", "/tmp/app"].into_iter().take(if is_gvisor() { 1 } else { 2 }) {
            for _ in 0..2 {
                import(&tree, &sandbox, dest, &["--transport", "exec"]).assert_succeeded();
                sandbox.listing(dest).assert_is(&tree.expected(id, id));
            }
        }
    }
}
