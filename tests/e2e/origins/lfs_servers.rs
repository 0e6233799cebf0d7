//! What an LFS server may ask of us, and how its refusals are read.

use longshore_tests::*;

use super::{NESTED, Rig};

fn rig_with_lfs() -> Rig {
    let rig = Rig::new();
    rig.web.root.sh(NESTED);
    rig
}

#[test]
fn a_server_cannot_steer_a_request_that_carries_our_login() {
    let (rig, store, files) = (rig_with_lfs(), WebServer::start(), Tree::empty());
    store.root.sh(&format!("cp -r {} .", rig.web.root.place("lfs").display()));
    let logins = json!({&rig.web.url: {"bearer": "own"}, &store.url: {"bearer": "other"}});
    let logins = files.file("logins", logins.to_string()).place("logins");
    let import =
        || rig.import(&rig.web.at("lib"), &["--lfs", "--credentials", logins.to_str().unwrap()]);
    let headers =
        json!({"Host": "steered.invalid", "X-Forwarded-Host": "steered.invalid", "X-Job": "7"});
    for (server, authorization, login, has_its_say) in [
        (&store, None, "other", false),
        (&store, Some("Bearer given"), "given", true),
        (&rig.web, None, "own", true),
    ] {
        let mut lfs_headers = headers.clone();
        authorization.into_iter().for_each(|value| lfs_headers["Authorization"] = json!(value));
        rig.web.set(Settings {
            lfs_url: Some(server.url.clone()),
            lfs_headers,
            ..Settings::default()
        });
        import().run().ok();
        let head = server.take_traffic().0.pop().unwrap();
        assert!(head.contains(&format!("Bearer {login}")) && !head.contains("steered"), "{head}");
        assert_eq!(head.contains("x-job: 7"), has_its_say, "{head}");
    }

    rig.web.inject("/lib.git/info/lfs/objects/batch", 1, Answer::Redirect(store.at("api/build")));
    import().run().json().assert_failed("source_unreadable", "kept");
    assert_eq!(store.take_traffic().0, [""; 0]);
}

#[test]
fn links_that_expire_are_asked_for_again() {
    let rig = rig_with_lfs();
    rig.web.root.sh(r#"cd lib; for n in 1 2 3 4 5 6 7; do
            id=$(echo $n | sha256sum | cut -c -64); echo $n > ../lfs/$id
            printf 'version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 2\n' $id > $n.bin
        done; git add *.bin; git commit -qm more"#);
    let import = |uses| {
        rig.web.set(Settings {
            lfs_link_uses: Some(uses),
            has_ranges: true,
            ..Settings::default()
        });
        rig.import(&rig.web.at("lib"), &["--lfs"]).run().json()
    };
    // No one link lasts for the whole of the large file.
    rig.web.inject(&rig.web.root.sha256("big"), usize::MAX, Answer::CutAt(20_000));
    assert_eq!(
        rig.inside(&import(2), "echo $(cat ?.bin; wc -c < big.bin)"),
        "1 2 3 4 5 6 7 100000"
    );
    import(0).assert_failed("source_unreadable", "kept");
}

#[test]
fn a_refusal_shows_the_servers_own_words() {
    let rig = rig_with_lfs();
    let said = "This repository exceeded its LFS budget.\x1b[2J";
    rig.web.inject("objects/batch", 1, Answer::Message(403, said));
    let verdict = rig.import(&rig.web.at("lib"), &["--lfs"]).run().json();
    verdict.assert_failed("source_unreadable", "kept");
    let message = verdict.text("/data/error/message");
    assert!(message.contains(r"exceeded its LFS budget.\u{1b}"), "{message}");
    assert!(!message.contains("credentials"), "{message}");
}

#[test]
fn a_server_that_is_no_shell_is_asked_as_git_lfs_asks_it() {
    let (rig, files) = (rig_with_lfs(), Tree::empty());
    let root = rig.web.root.path().display();
    // This stands in for ssh and the server behind it.
    let import = |authenticate: &str| {
        let script = format!(
            r#"for command; do :; done; case $command in
                git-upload-pack*) cd {root}; eval "$command";;
                'git-lfs-authenticate lib download') {authenticate};;
                *) echo 'FATAL: suspicious characters loitering about' >&2; exit 1;;
            esac"#
        );
        let ssh = format!("sh {}", files.file("ssh", script).place("ssh").display());
        let mut import = rig.import("git@git.invalid:lib", &["--lfs"]);
        import.env("GIT_SSH_COMMAND", ssh).env("GIT_SSH_VARIANT", "ssh");
        import.env("HTTPS_PROXY", &rig.web.url).run().json()
    };

    // The first token has expired by the time that it is used.
    rig.web.set(Settings { login: Some("Bearer 2".to_owned()), ..Settings::default() });
    let answer = json!({"href": rig.web.at("lib/lfs"), "header": {"Authorization": "Bearer %s"}});
    let gitolite = format!("echo >> {root}/asked; printf '{answer}' $(wc -l < {root}/asked)");
    assert_eq!(rig.inside(&import(&gitolite), "wc -c < big.bin"), "100000");

    // The proxy gets to see which server was guessed, and lets nobody through.
    let verdict =
        import("echo 'fatal: Gerrit Code Review: git-lfs-authenticate: not found' >&2; exit 1");
    let message = verdict.text("/data/error/message");
    assert!(message.contains("at https://git.invalid/lib.git/info/lfs"), "{message}");
    assert!(rig.web.take_traffic().0.pop().unwrap().starts_with("CONNECT git.invalid:443 "));
}
