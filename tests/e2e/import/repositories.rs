//! A repository that is imported over an earlier copy of itself.

use longshore_tests::*;

use super::every_way;

#[test]
fn head_the_index_and_each_ref_are_the_sources_and_no_object_is_lost() {
    let state = "git rev-parse HEAD main side v1; git write-tree; git status --porcelain";
    for way in every_way(&["--tmpfs", "/scratch"]) {
        let dest = if way.is_busybox_tar() { "/scratch/app" } else { "/app" };
        let tree = Tree::small();
        tree.sh("git init -q -b main; git add .; git commit -qm one; git branch side; git tag v1");
        way.import(&tree, dest, &[]).assert_succeeded();
        let first = tree.sh("git rev-parse HEAD");
        way.sandbox.sh(&format!("echo {first} > {dest}/.git/refs/heads/mine"));
        tree.sh("echo more >> README.md; git commit -qa --amend -m two; git branch -f side
                 git tag -f v1; git reflog expire --expire=now --all; git gc -q --prune=now");
        assert!(way.import(&tree, dest, &[]).warning_codes().is_empty());

        let copy = Tree::empty();
        let name = &way.sandbox.name;
        copy.sh(&format!("docker exec {name} tar -c -C {dest} . | tar -x --no-same-owner"));
        assert_eq!(copy.sh(state), tree.sh(state));
        assert_eq!(copy.sh("git fsck --no-dangling; git log --format=%s mine"), "one");
    }
}
