//! The owner is the container's to name. No user is assumed, and no host id travels.

use longshore_tests::*;

use super::{every_way, is_remapped};

#[test]
fn by_default_the_containers_user_owns_the_files() {
    let tree = Tree::small();
    let users = [
        (BUSYBOX, "other", (1001, 2000)),
        (BUSYBOX, "1001", (1001, 2000)),
        (BUSYBOX, "agent:staff", (1000, 2000)),
        (BARE, "1234:5678", (1234, 5678)),
        (BARE, "", (0, 0)),
    ];
    for (image, user, (uid, gid)) in users {
        let sandbox = Sandbox::create(image, &["--user", user]);
        let event = import(&tree, &sandbox, "/workspace/app", &["--start"]);
        event.assert_succeeded();
        assert_eq!(event["data"]["owner"], json!({"uid": uid, "gid": gid}));
        sandbox.listing("/workspace/app").assert_is(&tree.expected(uid, gid));
    }
}

#[test]
fn an_owner_may_be_given_by_name_or_by_number() {
    let (tree, sandbox) = (Tree::small(), Sandbox::run(BUSYBOX, &[]));
    for (owner, ids) in [
        ("agent", "1000:1000"),
        ("agent:staff", "1000:2000"),
        ("other:7", "1001:7"),
        ("4321", "4321:0"),
        ("5:staff", "5:2000"),
    ] {
        import(&tree, &sandbox, "/app", &["--owner", owner]).assert_succeeded();
        assert_eq!(sandbox.stat("/app/src/main.rs"), format!("{ids} 644"));
    }
    for owner in ["nobody", "agent:nogroup"] {
        import(&tree, &sandbox, "/app", &["--owner", owner])
            .assert_failed("owner_not_found", "kept");
    }
    import(&tree, &Sandbox::create(BARE, &[]), "/app", &["--owner", "agent"])
        .assert_failed("owner_not_found", "kept");
}

#[test]
fn passwd_may_be_a_symlink() {
    let (tree, sandbox) = (Tree::small(), Sandbox::run(BUSYBOX, &[]));
    sandbox.sh("mv /etc/passwd /etc/real; ln -s real /etc/passwd");
    assert_eq!(
        import(&tree, &sandbox, "/app", &["--owner", "other"])["data"]["owner"],
        json!({"uid": 1001, "gid": 2000})
    );
}

#[test]
fn an_id_too_large_for_an_octal_field_works_unless_ids_are_remapped() {
    let tree = Tree::small();
    if is_root() {
        tree.sh("chown -R 200000:200000 .");
    }
    for way in every_way(&["--tmpfs", "/scratch"]) {
        way.import(&tree, "/plain", &[]).assert_succeeded();
        way.assert_holds("/plain", tree.expected(0, 0));
        let dest = if way.transport == "exec" { "/scratch/large" } else { "/large" };
        let event = way.import(&tree, dest, &["--owner", "2097152:2097153"]);
        if is_remapped() {
            event.assert_failed("owner_not_found", "kept");
        } else {
            event.assert_succeeded();
            assert_eq!(way.sandbox.stat(&format!("{dest}/README.md")), "2097152:2097153 644");
        }
    }
}
