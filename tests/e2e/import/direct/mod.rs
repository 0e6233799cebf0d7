//! The transport `direct`, as far as it differs from the others. `every_way` covers the rest, and
//! `scripts/test` leaves out the two modules here where there can be no `direct`.

mod hostile;
mod writing;

use longshore_tests::*;

use super::{has_direct, is_gvisor, plain_transport};

const DIRECT: &[&str] = &["--transport", "direct"];

/// An import with `auto`, through `wrapper`.
fn import_under(wrapper: &[&str], tree: &Tree, sandbox: &Sandbox, dest: &str) -> Value {
    let mut command = longshore_at_full_privilege(&["import", "--json"]);
    command.arg(tree.path()).arg(format!("{}:{dest}", sandbox.name));
    wrapped(wrapper, &command).run().json()
}

#[test]
fn auto_takes_it_only_where_it_can_be_used() {
    let (tree, sandbox) = (Tree::small(), Sandbox::run(GNU, &[]));
    let expected = if has_direct() { "direct" } else { plain_transport() };
    assert_eq!(import_under(&[], &tree, &sandbox, "/a").assert_succeeded()["transport"], expected);
    let stopped = Sandbox::create(GNU, &[]);
    assert_eq!(import_under(&[], &tree, &stopped, "/a").assert_succeeded()["transport"], "archive");

    let mut by_name = longshore(&["import", "--json", "--transport", "direct"]);
    let event = by_name.arg(tree.path()).arg(format!("{}:/b", sandbox.name)).run().json();
    event.assert_failed("not_allowed", "kept");
    assert!(event.text("/data/error/message").contains("CAP_SYS_PTRACE"), "{event}");
    if is_root() {
        import(&tree, &stopped, "/b", DIRECT).assert_failed("dest_not_writable", "kept");
        // There the container's number is another process's, or nobody's.
        let elsewhere =
            import_under(&["unshare", "--pid", "--fork", "--mount-proc"], &tree, &sandbox, "/c");
        assert_eq!(elsewhere.assert_succeeded()["transport"], plain_transport());
        sandbox.listing("/c").assert_is(&tree.expected(0, 0));
    }
    if is_gvisor() {
        import(&tree, &sandbox, "/b", DIRECT).assert_failed("dest_not_writable", "kept");
    }
}
