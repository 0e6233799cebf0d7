//! What is asked of a git server, and how its answers are read.

use longshore_tests::*;

use super::{NESTED, Rig};

#[test]
fn only_the_wanted_ref_and_the_tags_are_listed() {
    let rig = Rig::new();
    rig.web.root.sh("cd app; id=$(git rev-parse main)
        for kind in heads/topic pull; do seq -f \"$id refs/$kind/%g/x\" 1000 2000; done > .git/packed-refs");
    let _worker = rig.worker(&[]);
    for reference in ["HEAD", "main", "v1", "refs/pull/1500/x", &rig.commit("main~2")] {
        rig.run("git", json!({"url": rig.web.at("app"), "ref": reference})).assert_succeeded();
        let (_, bytes) = rig.web.take_traffic();
        assert!(bytes < 10_000, "{bytes} bytes for {reference}");
    }
}

#[test]
fn a_commit_that_jgit_lacks_is_not_found_at_once() {
    let (sandbox, id) = (Sandbox::create(BARE, &[]), "1".repeat(40));
    let answer = format!("ERR want {id} not valid");
    // This stands in for ssh and the server behind it.
    let server = format!("printf %04x%s {} '{answer}'; cat > /dev/null; true", answer.len() + 4);
    let (source, target) =
        (format!("ssh://gerrit.invalid/app#{id}"), format!("{}:/work", sandbox.name));
    let mut import = longshore(&["import", "--json", &source, &target]);
    import.env("GIT_SSH_COMMAND", server).env("GIT_SSH_VARIANT", "ssh");
    import.run().json().assert_failed("source_not_found", "kept");
}

#[test]
fn an_ssh_submodule_on_its_parents_server_is_fetched_the_parents_way_unless_ssh_is_granted() {
    let rig = Rig::new();
    rig.web.root.sh(NESTED);
    let load = |url: &str| {
        rig.web.root.sh(&format!("cd top; git config -f .gitmodules submodule.lib.url '{url}'; git add .gitmodules; git commit -qm url"));
        rig.run("git", json!({"url": rig.web.at("top"), "submodules": true}))
    };
    let mut worker = rig.worker(&[]);
    for url in ["git@127.0.0.1:lib", "ssh://git@127.0.0.1:2222/lib"] {
        let found =
            rig.with_git(&load(url), "git config submodule.lib.url; cat lib/deep*/app/src/n");
        assert_eq!(found, format!("{}\n2", rig.web.at("lib")));
    }
    load("git@other.invalid:lib").assert_failed("source_not_allowed", "kept");
    worker.stop();

    // It has no key, so it never connects.
    let _worker = rig.worker(&["--allow-url", &rig.web.url, "--allow-url", "ssh://127.0.0.1"]);
    load("git@127.0.0.1:lib").assert_failed("source_unreadable", "kept");
}

#[test]
fn an_ssh_address_means_what_it_means_to_git() {
    let (rig, files) = (Rig::new(), Tree::empty());
    let root = &rig.web.root;
    root.sh(&format!("({NESTED}); mkdir My%20Project; cp -r app My%20Project; cp -r app a@b"));
    // This stands in for ssh and the server behind it.
    let script = r#"echo "$*" >> asked; for command; do :; done; eval "$command""#;
    files.file("ssh", format!("cd {}; {script}", root.path().display()));
    let asked_for = |url: &str, flags: &[&str]| {
        let mut import = rig.import(url, flags);
        import.env("GIT_SSH_COMMAND", format!("sh {}", files.place("ssh").display()));
        import.env("GIT_SSH_VARIANT", "ssh").run().ok();
        root.sh(
            "sed 's/-o SendEnv=GIT_PROTOCOL //; s/git-upload-pack //' asked | sort -u; rm asked",
        )
    };
    for (url, expected) in [
        ("git@host:My%20Project/app", "git@host 'My%20Project/app'"),
        ("me@corp.example@host:a@b", "me@corp.example@host 'a@b'"),
        ("[git@host:2222]:app", "-p 2222 git@host 'app'"),
    ] {
        assert_eq!(asked_for(url, &[]), expected);
    }
    for (url, expected) in
        [("alias:lib", "alias 'lib'"), ("[me@host:2222]:lib", "-p 2222 me@host 'lib'")]
    {
        root.sh(&format!("cd top; git config -f .gitmodules submodule.lib.url '{url}'; git add .gitmodules; git commit -qm url"));
        let asked = asked_for("git@host:top", &["--submodules"]);
        assert!(
            asked.contains(expected) && asked.contains(&expected.replace("lib", "app")),
            "{asked}"
        );
    }
}
