//! Past a limit, the import is refused before anything is written.

use longshore_tests::*;

#[test]
fn files_and_bytes_are_limited_over_the_whole_job() {
    let (tree, sandbox) = (Tree::small(), Sandbox::run(BUSYBOX, &[]));
    import(&tree, &sandbox, "/at-limit", &["--max-files", "3", "--max-bytes", "23"])
        .assert_succeeded();
    import(&tree, &sandbox, "/past", &["--max-files", "2"]).assert_failed("limit_exceeded", "kept");
    import(&tree, &sandbox, "/past", &["--max-bytes", "22"])
        .assert_failed("limit_exceeded", "kept");

    let twice =
        json!([{"path": tree.path(), "dest": "/past"}, {"path": tree.path(), "dest": "/again"}]);
    let job = job(&sandbox.name, &tree, "/past").with("sources", twice).with("on_failure", "keep");
    let event = longshore(&["import", "--json", "--max-files", "5", "--job", "-"])
        .run_with(job.to_string())
        .json();
    event.assert_failed("limit_exceeded", "kept");

    import(tree.hole("huge", 1 << 40), &sandbox, "/past", &[])
        .assert_failed("limit_exceeded", "kept");
    sandbox.sh("test ! -e /past");
}

#[test]
fn depth_and_path_length_are_limited() {
    let sandbox = Sandbox::create(BARE, &[]);
    import(Tree::empty().file("d/".repeat(300) + "file", ""), &sandbox, "/app", &[])
        .assert_failed("limit_exceeded", "kept");
    let long = format!("/{}", "n".repeat(250)).repeat(10);
    import(Tree::empty().file(&long[1..], ""), &sandbox, &long, &[])
        .assert_failed("limit_exceeded", "kept");
}

#[test]
fn a_huge_passwd_file_is_not_read() {
    let (tree, sandbox) = (Tree::small(), Sandbox::run(BUSYBOX, &[]));
    sandbox.sh("truncate -s 1G /etc/passwd");
    import(&tree, &sandbox, "/app", &["--owner", "agent"]).assert_failed("limit_exceeded", "kept");
}
