//! A container that has mounted something itself, which the engine knows nothing of.

use longshore_tests::*;

#[test]
fn a_copy_lands_where_the_containers_processes_see_it() {
    let tree = Tree::small();
    let sandbox = Sandbox::run(GNU, &["--cap-add=SYS_ADMIN", "--security-opt=apparmor=unconfined"]);
    sandbox.sh("mkdir -p /app/src; mount -t tmpfs none /tmp; mount -t tmpfs none /app/src");
    import(&tree, &sandbox, "/tmp/x", &[]).assert_succeeded();
    sandbox.listing("/tmp/x").assert_is(&tree.expected(0, 0));
    import(&tree, &sandbox, "/app", &[]).assert_succeeded();
    assert_eq!(sandbox.sh("cat /app/README.md /app/src/main.rs"), "hello\nfn main() {}");
    import(&tree, &sandbox, "/tmp/y", &["--transport", "archive"])
        .assert_failed("dest_not_writable", "kept");
}
