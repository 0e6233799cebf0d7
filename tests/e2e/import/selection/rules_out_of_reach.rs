//! Each of git's rules applies, or the job fails and names its file.

use longshore_tests::*;

use super::{dry_run, listed, names};

#[test]
fn a_rule_that_cannot_be_read_fails_the_job_unless_all_is_tracked() {
    let cases = [
        ("git sparse-checkout set --no-cone /svc/", ".gitignore"),
        ("git update-index --skip-worktree .gitignore; rm .gitignore", ".gitignore"),
        ("mv .gitignore .git/rules; ln -s .git/rules .gitignore", ".gitignore"),
        ("truncate -s 2M .gitignore", ".gitignore"),
        ("git config core.excludesFile '%(prefix)/rules'", "rules"),
    ];
    for (damage, culprit) in cases {
        let tree = Tree::empty();
        tree.file(".gitignore", "*.log").file("svc/main.c", "");
        tree.sh(&format!("git init -q; git add .; git commit -qm first; {damage}"));
        let run =
            |source| dry_run("import", tree.place(source)).args(["--unreadable", "skip"]).run();
        assert_eq!(listed(&run("svc")), names("main.c"), "{damage}");
        tree.file("svc/.env", "");
        for source in [".", "svc"] {
            run(source).assert_exit(1, culprit);
        }
    }
}

#[test]
fn a_directory_that_a_sparse_index_sums_up_may_have_rules() {
    let tree = Tree::empty();
    tree.file("docs/deep/.gitignore", ".env").file("svc/main.c", "").sh(
        "git init -q; git add .; git commit -qm first; git sparse-checkout set --sparse-index svc",
    );
    tree.file("svc/new.c", "");
    assert_eq!(listed(&dry_run("import", &tree).run()), names("svc/main.c svc/new.c"));
    tree.file("docs/deep/.env", "");
    dry_run("import", &tree).run().assert_exit(1, "docs/.gitignore");
}

#[test]
fn a_conditional_include_applies_when_git_applies_it() {
    let tree = Tree::empty();
    tree.file("app/.env", "").file("rules", ".env").sh(
        "cd app; git init -q -b topic/a; git config -f .git/extra core.excludesFile ../rules; cp .git/config .git/plain",
    );
    let conditions = [
        ("gitdir:app/", true),
        ("gitdir:APP/", false),
        ("gitdir/i:APP/.git", true),
        ("gitdir:~/app/", true),
        ("gitdir:/app/", false),
        ("onbranch:topic/", true),
        ("onbranch:topic", false),
        ("hasconfig:remote.*.url:https://a.example/**", true),
        ("hasconfig:remote.*.url:https://b.example/**", false),
        ("unknown:app", false),
    ];
    for (condition, holds) in conditions {
        let by_git = tree.sh(&format!(
            "export HOME=$PWD; cd app; cp .git/plain .git/config; git config 'includeIf.{condition}.path' extra
             git remote add origin https://a.example/x/y; command git ls-files -o --exclude-standard"
        ));
        let sent = listed(&dry_run("import", tree.place("app")).env("HOME", tree.path()).run());
        assert_eq!((sent.is_empty(), by_git.is_empty()), (holds, holds), "{condition}");
    }
}

#[test]
fn a_worker_reads_outside_its_roots_only_what_no_tree_could_have_chosen() {
    let (pool, host, sandbox) = (Pool::declared(), Tree::empty(), Sandbox::run(BUSYBOX, &[]));
    host.sh("git init -q main; cd main; touch tracked.env; git add .; git commit -qm first
         echo '*.env' > .git/info/exclude; git worktree add -q ../root/linked; cd ..
         git init -q; echo '*.env' > .gitignore; git submodule -q add ./main root/module
         echo '*.env' > .git/modules/root/module/info/exclude
         cd root; mkdir part forged; touch part/tracked.env; git add -f part; cp linked/.git forged
         for name in naming including indexed broken; do git init -q $name; done
         git -C naming config core.excludesFile ../../.gitignore
         git -C including config include.path ../../../main/.git/config
         echo .env > indexed/.gitignore; ln -s ../../../main/.git/index indexed/.git/index
         echo [ >> broken/.git/config
         for name in *; do touch $name/.env; done");
    let _worker = pool.worker(&["--source-root", host.place("root").to_str().unwrap()]);
    let run = |name: &str| {
        let job = job(&sandbox.name, host.place("root").join(name), &format!("/app/{name}"));
        pool.run(&job.with_source("gitignore", true).with("on_failure", "keep"))
    };
    for name in ["part", "linked", "module"] {
        run(name).assert_succeeded();
    }
    for (name, culprit) in [
        ("forged", "info/exclude"),
        ("naming", ".gitignore"),
        ("including", "main/.git/config"),
        ("indexed", ".git/index"),
        ("broken", ".git/config"),
    ] {
        let verdict = run(name);
        verdict.assert_failed("source_unreadable", "kept");
        assert!(verdict.text("/data/error/path").ends_with(culprit), "{verdict}");
    }
    assert_eq!(
        sandbox.sh("cd /app; echo $(find . -name '*.env' | sort)"),
        "./linked/tracked.env ./module/tracked.env ./part/tracked.env"
    );
}
