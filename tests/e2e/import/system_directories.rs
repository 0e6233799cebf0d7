//! An import never hands a system directory to the container's user.

use longshore_tests::*;

use super::every_way;

#[test]
fn a_missing_system_directory_is_made_for_root() {
    let tree = Tree::empty();
    tree.file("bin/tool", "x");
    for way in every_way(&[]) {
        assert_eq!(
            way.import(&tree, "/usr/local", &["--owner", "agent"]).warning_codes(),
            ["owner_not_set"]
        );
        way.import(&tree, "/usr/src/app", &["--owner", "agent"]).assert_succeeded();
        let owners = way
            .sandbox
            .sh("cd /usr; echo $(stat -c %u . local local/bin src local/bin/tool src/app)");
        assert_eq!(owners, "0 0 0 0 1000 1000");
    }
}

#[test]
fn a_system_directory_keeps_its_owner_also_below_dest() {
    let tree = Tree::empty();
    tree.file("bin/tool", "x").file("mine/file", "x").chmod("bin", 0o777);
    for way in every_way(&[]) {
        way.sandbox.sh("mkdir -p /usr/local/bin /etc/bin /usr/src/app /var/www");
        for dest in ["/etc", "/tmp", "/usr/local"] {
            let stat = format!("stat -c '%u:%g %a' {dest} /usr/local/bin /etc/bin");
            let before = way.sandbox.sh(&stat);
            let event = way.import(&tree, dest, &["--owner", "agent"]);
            assert_eq!((event.kind(), event.warning_codes()), ("succeeded", vec!["owner_not_set"]));
            assert_eq!(way.sandbox.sh(&stat), before);
            assert_eq!(
                way.sandbox.sh(&format!("stat -c %u {dest}/bin/tool {dest}/mine")),
                "1000\n1000"
            );
        }
        for dest in ["/usr/src/app", "/var/www"] {
            assert!(way.import(&tree, dest, &["--owner", "agent"]).warning_codes().is_empty());
            way.assert_holds(dest, tree.expected(1000, 1000));
        }
    }
}
