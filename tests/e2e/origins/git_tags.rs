//! A checkout has the tags that its history reaches, as the repository has them, and no others.

use longshore_tests::*;

use super::{AUDIT, NESTED, Rig};

const TAGS: &str = "git for-each-ref --format='%(objectname) %(objecttype) %(refname)' refs/tags";

/// More tags for `app`. Only a tag of a commit can be reached.
const ODD_TAGS: &str = "cd app; git config advice.nestedTag false
    git tag -am first né/0.1 main~2; git tag plain v1^{}; git tag main main~2
    git tag -am inner inner v1; git tag -am outer outer inner; git tag -d inner
    git tag -am answer fixed refs/heads/main; git tag -am answer pulled refs/pull/7/head
    git tag -am answer blob refs/heads/main:answer; git tag tree refs/heads/main^{tree}; git tag old-blob v1:run";

/// Checks a checkout's tags against those that git finds in the served repository. Gives their number.
#[track_caller]
fn compare_tags(rig: &Rig, verdict: &Value, depth: usize) -> usize {
    let commit = verdict.assert_succeeded()["commit"].as_str().unwrap();
    let cut = if depth == 0 { String::new() } else { format!("--no-merged {commit}~{depth}") };
    let expected = rig.web.root.sh(&format!("cd app; {TAGS} --merged {commit} {cut}"));
    assert_eq!(rig.with_git(verdict, &format!("({AUDIT}) > /dev/null; {TAGS}")), expected);
    expected.lines().count()
}

#[test]
fn tags_arrive_as_they_are_from_every_kind_of_server_whatever_else_the_cache_has() {
    let rig = Rig::new();
    rig.web.root.sh(ODD_TAGS);
    rig.web.root.sh("ln -s app old; git clone -q --bare app dumb; git -C dumb update-server-info");
    let _worker = rig.worker(&["--source-root", rig.web.root.path().to_str().unwrap()]);
    let (app, local) = (rig.web.at("app"), rig.web.root.place("app").display().to_string());
    let (head, second) = ("refs/heads/main", rig.commit("v1"));
    // The whole history comes first, so that the cache has what must not arrive later.
    let cases = [
        (&app, head, 0, 7),
        (&app, &second, 0, 5),
        (&app, "outer", 1, 3),
        (&local, head, 2, 5),
        (&rig.web.at("old"), "v1", 0, 5),
        (&rig.web.at("dumb"), head, 2, 5),
    ];
    for (url, reference, depth, count) in cases {
        let (is_old, is_dumb) = (url.ends_with("/old"), url.ends_with("/dumb"));
        rig.web.set(Settings { is_old, is_dumb, ..Settings::default() });
        let verdict = rig.run("git", json!({"url": url, "ref": reference, "depth": depth}));
        assert_eq!(compare_tags(&rig, &verdict, depth), count, "{url} {reference}");
    }
}

#[test]
fn a_cached_checkout_follows_its_tags_and_outlasts_those_elsewhere() {
    let rig = Rig::new();
    rig.web.root.sh("git -C app branch stable v1");
    let _worker = rig.worker(&["--source-root", rig.web.root.path().to_str().unwrap()]);
    let by_name = json!({"url": rig.web.at("app"), "ref": "stable", "depth": 0});
    let local = json!({"url": rig.web.root.place("app"), "ref": rig.commit("v1"), "depth": 0});
    for (change, count, checkouts) in [
        ("true", 1, 2),
        ("git tag -am elsewhere v2 main", 1, 2),
        ("git tag -am new v0 main~2", 2, 4),
        ("git tag -fam moved v1 main; git tag -d v0", 0, 6),
    ] {
        rig.web.root.sh(&format!("cd app; {change}"));
        for fields in [&by_name, &local] {
            assert_eq!(compare_tags(&rig, &rig.run("git", fields.clone()), 0), count, "{change}");
        }
        let cached = rig.cached();
        assert_eq!(cached.iter().filter(|entry| entry["kind"] == "checkout").count(), checkouts);
    }
}

#[test]
fn an_older_commit_over_a_later_one_leaves_none_of_its_tags() {
    let rig = Rig::new();
    for commit in ["main", "main~2"] {
        let source = format!("{}#{}", rig.web.at("app"), rig.commit(commit));
        import(source, &rig.sandbox, "/work", &[]).assert_succeeded();
    }
    assert_eq!(rig.sandbox.copy_of("/work").sh("git tag"), "");
}

#[test]
fn a_submodule_has_its_tags_and_only_the_default_branch_is_origins_head() {
    let rig = Rig::new();
    rig.web.root.sh(NESTED);
    rig.web.root.sh("git -C app branch side main");
    let _worker = rig.worker(&[]);
    let nested = rig.run("git", json!({"url": rig.web.at("top"), "submodules": true}));
    assert_eq!(rig.with_git(&nested, "cd lib/deep*/app; git tag; git describe"), "v1\nv1");

    for (reference, head) in [("main", "refs/remotes/origin/main"), ("side", "")] {
        let verdict = rig.run("git", json!({"url": rig.web.at("app"), "ref": reference}));
        let script = "git symbolic-ref -q refs/remotes/origin/HEAD || true";
        assert_eq!(rig.with_git(&verdict, script), head);
    }
}
