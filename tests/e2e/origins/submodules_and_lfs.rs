//! The parts of a commit that live elsewhere.

use longshore_tests::*;

use super::{AUDIT, Rig};

/// The repository `top` has the submodule `lib`, which has `app` at `v1` as a submodule of its own
/// and the file `big.bin` in LFS.
pub const NESTED: &str = r#"
    mkdir lfs; head -c 100000 /dev/urandom > big; id=$(sha256sum big | cut -c -64); cp big lfs/$id
    link() {
        git update-index --add --cacheinfo "160000,$(git -C ../$1 rev-parse "$2^{commit}"),$3"
        printf '[submodule "%s"]\npath = %s\nurl = ../%s\n' $1 "$3" $1 > .gitmodules
        git add .gitmodules; git commit -qm link
    }
    git init -q lib; cd lib; echo '*.bin filter=lfs -text' > .gitattributes
    printf 'version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 100000\n' $id > big.bin
    echo 'no pointer' > small.bin; git add .; link app v1 'deep er/app'
    git init -q ../top; cd ../top; link lib HEAD lib"#;

#[test]
fn they_arrive_when_asked_for_and_earn_a_warning_when_not() {
    let rig = Rig::new();
    rig.web.root.sh(NESTED);
    let _worker = rig.worker(&[]);
    let load = |submodules, lfs| {
        rig.run("git", json!({"url": rig.web.at("top"), "submodules": submodules, "lfs": lfs}))
    };
    assert_eq!(load(false, true).warning_codes(), ["submodules_skipped"]);
    for _ in ["fetched", "cached"] {
        let verdict = load(true, false);
        assert_eq!(verdict.warning_codes(), ["lfs_skipped"]);
        assert_eq!(verdict.text("/data/warnings/0/path"), rig.web.at("top/lib/big.bin"));
    }

    let whole = load(true, true);
    assert!(whole.warning_codes().is_empty() && whole.assert_succeeded()["cached"] == false);
    assert_eq!(rig.inside(&whole, "sha256sum lib/big.bin")[..64], rig.web.root.sha256("big"));
    let script = format!(
        "git submodule status --recursive | grep -c '^ '; for d in . lib 'lib/deep er/app'; do (cd \"$d\"; {AUDIT}); done
         cd 'lib/deep er/app'; cat src/n; git remote get-url origin"
    );
    assert_eq!(rig.with_git(&whole, &script), format!("2\n1\n1\n1\n2\n{}", rig.web.at("app")));

    // A new commit needs neither the submodule nor the large file again.
    rig.web.root.sh("git -C top commit -q --allow-empty -m more");
    rig.web.take_traffic();
    load(true, true).assert_succeeded();
    assert!(rig.web.take_traffic().0.iter().all(|request| request.contains(" /top/")));
}

#[test]
fn their_addresses_need_the_grant_too() {
    let (rig, other) = (Rig::new(), WebServer::start());
    rig.web.root.sh(NESTED);
    let root = rig.web.root.path().to_str().unwrap();
    let _worker = rig.worker(&["--source-root", root]);
    for url in [
        other.at("lib"),
        format!("file://{root}/lib"),
        format!("{root}/lib"),
        "ext::true".to_owned(),
    ] {
        rig.web.root.sh(&format!("cd top; git config -f .gitmodules submodule.lib.url '{url}'; git add .gitmodules; git commit -qm url"));
        let verdict = rig.run("git", json!({"url": rig.web.at("top"), "submodules": true}));
        verdict.assert_failed("source_not_allowed", "kept");
    }
    let with_lfs = || rig.run("git", json!({"url": rig.web.at("lib"), "lfs": true}));
    rig.web.set(Settings { lfs_url: Some(other.url.clone()), ..Settings::default() });
    let verdict = with_lfs();
    verdict.assert_failed("source_not_allowed", "kept");
    assert!(!verdict.to_string().contains("s3cret"), "{verdict}");

    rig.web.set(Settings::default());
    rig.web.root.sh("head -c 100000 /dev/zero | tee lfs/* > /dev/null");
    with_lfs().assert_failed("checksum_mismatch", "kept");
    rig.web.root.sh(&format!(
        "cd lib; git config -f .lfsconfig lfs.url {}; git add .lfsconfig; git commit -qm x",
        other.url
    ));
    with_lfs().assert_failed("source_not_allowed", "kept");
    assert_eq!(other.take_traffic().0, [""; 0]);
}
