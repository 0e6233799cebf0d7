//! Repositories under a source root.

use longshore_tests::*;

use super::{AUDIT, NESTED, Rig};

#[test]
fn a_work_tree_a_linked_one_a_bare_one_and_a_shared_clone_give_their_commit() {
    let rig = Rig::new();
    let root = &rig.web.root;
    root.sh(NESTED);
    root.sh(
        "git -C app worktree add -q ../linked v1; git clone -q --bare app bare.git; git clone -q --shared app shared
         git clone -q --depth 2 file://$PWD/app shallow; echo unsaved > app/src/n
         install -D big lib/.git/lfs/objects/$(ls lfs | sed -E 's,(..)(..).*,\\1/\\2/&,')
         for key in core.fsmonitor uploadpack.packObjectsHook core.alternateRefsCommand; do git -C app config $key \"touch $PWD/ran\"; done",
    );
    let _worker = rig.worker(&["--source-root", root.path().to_str().unwrap()]);
    for (name, found) in [
        ("app", "3\n3"),
        ("linked", "2\n2"),
        ("bare.git", "3\n3"),
        ("shared", "3\n3"),
        ("shallow", "3\n2"),
    ] {
        let verdict = rig.run("git", json!({"url": root.place(name), "depth": 0}));
        assert_eq!(rig.with_git(&verdict, &format!("cat src/n; {AUDIT}")), found, "{name}");
    }
    let whole = rig.run("git", json!({"url": root.place("top"), "submodules": true, "lfs": true}));
    assert_eq!(rig.inside(&whole, "sha256sum lib/big.bin")[..64], root.sha256("big"));
    assert!(!root.place("ran").exists());
}

#[test]
fn nothing_that_a_repository_names_leads_out_of_the_roots() {
    let (rig, inside) = (Rig::new(), Tree::empty());
    let outside = rig.web.root.place("app");
    inside.sh(&format!(
        "o={}; git -C $o worktree add -q $PWD/linked v1; git clone -q --shared $o shared; git clone -q --shared shared twice
         mkdir symlinked plain; ln -s $o/.git symlinked/.git
         git -C $o gc -q; git clone -q $o packs; rm packs/.git/objects/pack/*; ln -s $o/.git/objects/pack/* packs/.git/objects/pack",
        outside.display()
    ));
    let _worker = rig.worker(&["--source-root", inside.path().to_str().unwrap()]);
    let names = ["linked", "shared", "twice", "symlinked", "packs"].map(|name| inside.place(name));
    for path in names.into_iter().chain([outside]) {
        rig.run("git", json!({"url": path})).assert_failed("source_not_allowed", "kept");
    }
    for name in ["plain", "missing"] {
        rig.run("git", json!({"url": inside.place(name)}))
            .assert_failed("source_not_found", "kept");
    }
}

#[test]
fn a_line_break_in_a_real_path_names_no_second_repository() {
    let (rig, inside) = (Rig::new(), Tree::empty());
    let outside = rig.web.root.place("app");
    inside.sh(&format!(
        "git init -q 'x\n{0}'; mkdir plain; ln -s \"$PWD/x\n{0}/.git\" plain/.git",
        outside.display()
    ));
    let _worker = rig.worker(&["--source-root", inside.path().to_str().unwrap()]);
    let verdict = rig.run("git", json!({"url": inside.place("plain"), "ref": rig.commit("main")}));
    verdict.assert_failed("fetch_failed", "kept");
}

#[test]
fn a_clone_finds_its_submodules_by_its_origin_and_its_history_once_it_has_it() {
    let (rig, inside) = (Rig::new(), Tree::empty());
    rig.web.root.sh(NESTED);
    inside.sh(&format!("git clone -q {0}/top; git clone -q --depth 1 {0}/app", rig.web.url));
    let _worker = rig.worker(&["--source-root", inside.path().to_str().unwrap()]);
    let nested = rig.run("git", json!({"url": inside.place("top"), "submodules": true}));
    assert_eq!(rig.inside(&nested, "cat lib/deep*/app/src/n"), "2");

    let load = |depth| {
        let verdict = rig.run("git", json!({"url": inside.place("app"), "depth": depth}));
        (rig.with_git(&verdict, AUDIT), verdict.warning_codes() == ["history_incomplete"])
    };
    assert_eq!([0, 2].map(load), [("1".into(), true), ("1".into(), true)]);
    inside.sh("git -C app fetch -q --unshallow");
    assert_eq!([0, 2].map(load), [("3".into(), false), ("2".into(), false)]);
}
