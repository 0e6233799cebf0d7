//! What travels and what stays behind. With `gitignore`, git itself is the judge.

mod global_rules;
mod rules_out_of_reach;

use std::collections::BTreeSet;

use longshore_tests::*;

/// The event, and the files that arrived outside any `.git`.
fn selected(source: impl AsRef<std::path::Path>, flags: &[&str]) -> (Value, BTreeSet<String>) {
    let sandbox = Sandbox::run(BUSYBOX, &[]);
    let event = import(source, &sandbox, "/app", flags);
    event.assert_succeeded();
    let mut names = sandbox.listing("/app").file_names();
    names.retain(|name| !name.split('/').any(|part| part == ".git"));
    (event, names)
}

/// The files outside any `.git` that a dry run to `/app` lists.
#[track_caller]
fn listed(ran: &Ran) -> BTreeSet<String> {
    let sent = ran.ok().lines().filter_map(|line| line.strip_prefix("send  /app/"));
    let is_file = |name: &&str| !name.is_empty() && !name.ends_with('/');
    let is_outside_git = |name: &&str| name.split('/').all(|part| part != ".git");
    sent.filter(is_file).filter(is_outside_git).map(str::to_owned).collect()
}

fn dry_run(command: &str, source: impl AsRef<std::path::Path>) -> std::process::Command {
    let mut command = longshore(&[command, "--dry-run", "--gitignore"]);
    command.arg(source.as_ref()).arg("longshore-test-nobody:/app");
    command
}

fn names(list: &str) -> BTreeSet<String> {
    list.split([' ', '\0']).filter(|name| !name.is_empty()).map(str::to_owned).collect()
}

#[test]
fn exclude_follows_gitignore_syntax() {
    let tree = Tree::empty();
    for name in [
        "a.log",
        "keep.log",
        "sub/b.log",
        "top",
        "sub/top",
        "target/x",
        "sub/target",
        "docs/a/b/c.tmp",
        "{a,b}",
    ] {
        tree.file(name, "x");
    }
    let patterns = ["*.log", "!keep.log", "/top", "target/", "docs/**/*.tmp", "{a,c}"];
    let (event, found) = selected(&tree, &patterns.map(|pattern| ["--exclude", pattern]).concat());
    assert_eq!(found, names("keep.log sub/top sub/target {a,b}"));
    assert_eq!(event["data"]["sources"][0]["excluded"], 5);
}

#[test]
fn exclude_does_not_damage_a_repository() {
    let (tree, copy, sandbox) = (Tree::small(), Tree::empty(), Sandbox::run(BUSYBOX, &[]));
    tree.file("build/out", "x")
        .sh("git init -q -b build/fix; git add src; git commit -qm first; touch .git/local");
    let flags = ["--exclude", "build/", "--exclude", "logs", "--exclude", ".git/local"];
    assert_eq!(import(&tree, &sandbox, "/app", &flags).assert_succeeded()["excluded"], 2);
    copy.sh(&format!("docker exec {} tar -c -C /app . | tar -x --no-same-owner", sandbox.name));
    assert_eq!(
        copy.sh("git log --format=%s; git fsck; test ! -e build -a ! -e .git/local"),
        "first"
    );
}

#[test]
fn gitignore_agrees_with_git() {
    let layouts = [
        "git init -q",
        "git init -q --object-format=sha256",
        "git init -q; git config index.version 4; git config core.splitIndex true",
    ];
    for init in layouts {
        let tree = Tree::empty();
        tree.file(
            ".gitignore",
            "\u{feff}build/\r\n*.o\n!keep.o\n/top\n[[:digit:]]*.tmp\nHEAD\nlogs\n\\#hash\n",
        );
        tree.file("sub/.gitignore", "!*.o\nlocal\n/anchored\n").file("build/.gitignore", "!junk\n");
        for name in "build/keep.txt build/junk build/deep/kept build/deep/junk a.o keep.o tracked.o untracked.o sub/b.o top sub/top local sub/local sub/anchored sub/x/anchored 1.tmp a.tmp #hash private".split(' ') {
            tree.file(name, name);
        }
        tree.sh(&format!(
            "{init}; mkdir -p .git/info; echo private > .git/info/exclude
             git add .; git add -f build/keep.txt build/deep/kept tracked.o untracked.o; git commit -qm first
             git rm -q --cached untracked.o; echo changed >> a.tmp; echo new > new"
        ));
        let sandbox = Sandbox::run(BUSYBOX, &[]);
        assert!(import(&tree, &sandbox, "/app", &["--gitignore"]).warning_codes().is_empty());

        let copy = Tree::empty();
        copy.sh(&format!("docker exec {} tar -c -C /app . | tar -x --no-same-owner", sandbox.name));
        assert_eq!(
            copy.sh("git status --porcelain; git fsck"),
            tree.sh("git status --porcelain; git fsck"),
            "{init}"
        );
        assert_eq!(
            names(&copy.sh("git ls-files -z -co")),
            names(&tree.sh("git ls-files -z -co --exclude-standard")),
            "{init}"
        );
    }
}

/// A repository with random names, rules and settings, of which some files are tracked.
fn random_repository(rng: &mut fastrand::Rng) -> Tree {
    const NAMES: [&str; 8] =
        [".env", "PROD.ENV", "a.env", "Main.o", "main.c", "LOG", "notes", "x y"];
    const DIRECTORIES: [&str; 7] =
        ["", "svc/", "svc/api/", "svc/api/Build/", "svc/build/", "docs/", "svc/api/logs/"];
    const RULES: [&str; 14] = [
        ".env",
        "*.env",
        "*.ENV",
        "!a.env",
        "*.o",
        "!Main.o",
        "build/",
        "/notes",
        "log",
        "api/*.c",
        "**/logs/**",
        "svc/api/LOG",
        "[mn]*.c",
        "x\\ y",
    ];
    let tree = Tree::empty();
    tree.sh("git init -q");
    for (directory, name) in
        DIRECTORIES.iter().flat_map(|directory| NAMES.map(|name| (directory, name)))
    {
        tree.file(format!("{directory}{name}"), "x");
    }
    for file in
        [".gitignore", "svc/.gitignore", "svc/api/.gitignore", ".git/info/exclude", "more-rules"]
    {
        let count = rng.usize(..5);
        tree.file(file, rng.choose_multiple(RULES, count).join("\n"));
    }
    let place = rng.choice([
        "git config",
        "git config include.path extra; git config -f .git/extra",
        "git config includeIf.gitdir:./.path unused; git config 'includeIf.onbranch:m*.path' extra; git config -f .git/extra",
        "git config extensions.worktreeConfig true; git config --worktree",
    ]);
    let (place, ignores_case) = (place.unwrap(), rng.bool());
    tree.sh(&format!(
        "{place} core.ignoreCase {ignores_case}; {place} core.excludesFile more-rules"
    ));
    for _ in 0..5 {
        tree.sh(&format!(
            "git add -f '{}{}'",
            rng.choice(DIRECTORIES).unwrap(),
            rng.choice(NAMES).unwrap()
        ));
    }
    tree
}

#[test]
fn gitignore_agrees_with_git_on_generated_repositories_and_their_subdirectories() {
    for seed in (super::random_trees::first_seed()..).take(25) {
        let tree = random_repository(&mut fastrand::Rng::with_seed(seed));
        for source in [".", "svc", "svc/api"] {
            let sent = listed(&dry_run("import", tree.place(source)).run());
            // The helper's own `git` would override `core.excludesFile`.
            let wanted =
                tree.sh(&format!("cd {source}; command git ls-files -co --exclude-standard"));
            assert_eq!(
                sent,
                wanted.lines().map(str::to_owned).collect(),
                "LONGSHORE_TEST_SEED={seed}, in {source}"
            );
        }
    }
}

#[test]
fn a_submodule_has_its_own_rules_and_index() {
    let tree = Tree::empty();
    tree.sh(
        "git init -q library; cd library; echo '*.gen' > .gitignore; touch tracked.gen code.o; git add -f .; git commit -qm first; cd ..
         git init -q app; cd app; echo '*.o' > .gitignore; git submodule -q add ../library lib; touch lib/junk.gen lib/new.o main.o",
    );
    let (event, found) = selected(tree.place("app"), &["--gitignore"]);
    assert_eq!(
        found,
        names(".gitignore .gitmodules lib/.gitignore lib/tracked.gen lib/code.o lib/new.o")
    );
    assert!(event.warning_codes().is_empty());
}

#[test]
fn rules_from_above_do_not_apply_to_an_ignored_source_but_the_index_does() {
    let tree = Tree::empty();
    tree.file(".gitignore", "app/\n*.txt\n").file("app/.gitignore", "*.gen\n");
    tree.file("app/a.txt", "")
        .file("app/junk.gen", "")
        .file("app/tracked.gen", "")
        .sh("git init -q; git add -f app/tracked.gen");
    assert_eq!(
        selected(tree.place("app"), &["--gitignore"]).1,
        names(".gitignore a.txt tracked.gen")
    );
    assert_eq!(selected(tree.place("app"), &[]).1, names(".gitignore a.txt junk.gen tracked.gen"));
}

#[test]
fn a_repository_whose_data_lies_outside_gets_a_warning() {
    let tree = Tree::empty();
    tree.sh(
        "git init -q main; cd main; echo '*.gen' > .gitignore; touch tracked.gen; git add -f .; git commit -qm first
         git worktree add -q ../linked; git clone -q --shared . ../borrower; git submodule -q add ../borrower module; touch ../linked/junk.gen",
    );
    for source in ["linked", "borrower", "main/module"] {
        let (event, found) = selected(tree.place(source), &["--gitignore"]);
        assert_eq!(event.warning_codes(), ["git_outside_tree"], "{source}");
        assert_eq!(found, names(".gitignore tracked.gen"), "{source}");
    }
}

#[test]
fn a_damaged_index_is_not_guessed_at() {
    let tree = Tree::small();
    tree.file(".gitignore", "*.md").sh("git init -q; git add -f .; truncate -s 80 .git/index");
    import(&tree, &Sandbox::create(BARE, &[]), "/app", &["--gitignore"])
        .assert_failed("source_unreadable", "kept");
}

#[test]
fn an_empty_selection_succeeds_with_a_warning() {
    for (tree, flags) in [(Tree::empty(), &[][..]), (Tree::small(), &["--exclude", "*"])] {
        let (event, found) = selected(&tree, flags);
        assert_eq!((event.warning_codes(), found), (vec!["empty_source"], names("")));
    }
}

#[test]
fn symlinks_can_be_skipped() {
    let (event, found) =
        selected(Tree::empty().file("file", "").symlink("link", "file"), &["--symlinks", "skip"]);
    assert_eq!(found, names("file"));
    assert_eq!(event.text("/data/sources/0/skipped_paths/0/reason"), "symlink");
}
