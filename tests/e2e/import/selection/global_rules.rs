//! `import` and `submit` leave out what their caller's own git leaves out.

use std::process::Command;

use longshore_tests::*;

use super::{dry_run, listed, names};

fn as_user<'a>(home: &Tree, command: &'a mut Command) -> &'a mut Command {
    command.env("HOME", home.path()).env("GIT_CONFIG_SYSTEM", home.place("system"));
    command.env_remove("XDG_CONFIG_HOME").env_remove("GIT_CONFIG_GLOBAL")
}

/// A home with the repository `work/app`, in which the patterns in `rules` match several files.
fn home() -> Tree {
    let home = Tree::empty();
    home.file("rules", "\u{feff}*.env\r\n# Comment\n\n/top\nIcon\r\r\n");
    for name in "a.env B.ENV kept.env tracked.env top Icons sub/top sub/c.env".split(' ') {
        home.file(format!("work/app/{name}"), "");
    }
    home.file("work/app/.gitignore", "!kept.env").file("work/app/Icon\r", "");
    home.sh("cd work/app; git init -q -b main; git add -f tracked.env");
    home
}

#[test]
fn the_global_file_is_found_and_ranked_as_git_does() {
    let settings = [
        "mkdir -p .config/git; cp rules .config/git/ignore",
        "git config -f system core.excludesFile '~/rules'",
        "mkdir -p .config/git; git config -f .config/git/config core.excludesFile '~/rules'",
        "git config -f more core.excludesFile '~/rules'; git config -f .gitconfig 'includeIf.gitdir:~/work/.path' more",
        "git config -f .gitconfig core.excludesFile '~/rules'; git config -f .gitconfig core.ignoreCase true",
        "git config -f .gitconfig core.excludesFile '~/rules'; cd work/app; rm Icon?; echo sub/top > own; git config core.excludesFile own",
    ];
    for setting in settings {
        let home = home();
        home.sh(setting);
        for (command, source) in [("import", "work/app"), ("submit", "work/app/sub")] {
            let mut git = Command::new("git");
            git.args(["ls-files", "-zco", "--exclude-standard"]).current_dir(home.place(source));
            let sent = listed(&as_user(&home, &mut dry_run(command, home.place(source))).run());
            assert_eq!(sent, names(as_user(&home, &mut git).run().ok()), "{setting}: {source}");
        }
    }
}

#[test]
fn a_plain_directory_and_each_repository_in_it_get_their_own_global_file() {
    let home = home();
    home.file(".config/git/ignore", "*.log").file("work/a.log", "").file("work/plain.env", "");
    home.file("work/app/odd [*].env", "").sh(
        "git config -f more core.excludesFile '~/rules'; git config -f .gitconfig includeIf.gitdir:app/.path more",
    );
    assert_eq!(
        listed(&as_user(&home, &mut dry_run("import", home.place("work"))).run()),
        names(
            "plain.env app/.gitignore app/B.ENV app/kept.env app/tracked.env app/Icons app/sub/top"
        )
    );
}

#[test]
fn a_worker_gets_the_rules_of_whoever_submits_a_job_file() {
    let (home, pool, sandbox) = (home(), Pool::declared(), Sandbox::run(BUSYBOX, &[]));
    home.sh("git config -f elsewhere core.excludesFile '~/rules'");
    let _worker = pool.worker(&[]);
    let job = job(&sandbox.name, home.place("work/app"), "/app").with_source("gitignore", true);
    let mut submit = pool.command(&["submit", "--job", "-"]);
    as_user(&home, &mut submit).env("GIT_CONFIG_GLOBAL", home.place("elsewhere"));
    submit.run_with(job.to_string()).ok();
    assert_eq!(sandbox.sh("cd /app; echo *.env sub/*"), "kept.env tracked.env sub/top");
}

#[test]
fn global_settings_that_cannot_be_read_stop_the_command() {
    for (damage, culprit) in
        [("mkdir -p .config/git/ignore", "git/ignore"), ("echo [ > .gitconfig", ".gitconfig")]
    {
        let home = home();
        home.sh(damage);
        as_user(&home, &mut dry_run("import", home.place("work/app")))
            .run()
            .assert_exit(2, culprit);
    }
}

#[test]
fn a_rule_out_of_reach_gives_a_verdict_whatever_the_global_settings_are() {
    let home = home();
    home.sh("git config -f .gitconfig core.ignoreCase true; ln -s ../../../rules work/app/sub/.gitignore");
    let ran = as_user(&home, &mut dry_run("import", home.place("work/app"))).run();
    ran.assert_exit(1, "sub/.gitignore");
}
