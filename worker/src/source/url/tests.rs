use std::process::Command;

use super::*;

#[test]
fn only_plain_urls_are_taken() {
    for url in [
        "file:///a",
        "ext::sh",
        "ssh://-oX/a",
        "ssh://%2doX@h/a",
        "ssh://a$(x)@h/a",
        "ssh://h/a@[other]:22/b",
        "ssh://h/a%40%5bother]:b",
        "git@h:a@[other]:b",
        "h:./:sh",
        "h:-a",
        "a b@h:c",
        "./a:b",
        "[u@[::1]:22]:a",
        "https:/h/a?signature",
    ] {
        assert_eq!(RemoteUrl::parse(url), None, "{url}");
    }
}

#[test]
fn secrets_are_not_shown_and_stay_on_their_server() {
    let url = RemoteUrl::parse("https://u:p%40@a.example/x/y?token=1").unwrap();
    assert_eq!(url.to_string(), "https://a.example/x/y");
    assert_eq!(url.without_login(), "https://a.example/x/y?token=1");
    let login_after = |link| url.follow(link).unwrap().login();
    assert_eq!(login_after("https://a.example/z"), Some(("u".into(), "p@".into())));
    assert_eq!([login_after("//b.example/z"), login_after("http://a.example")], [None, None]);
}

#[test]
fn a_relative_submodule_keeps_the_form_of_its_parent() {
    let below = |url| RemoteUrl::parse(url).unwrap().below("../lib.git").unwrap();
    assert_eq!(below("git@host:acme/app.git").without_login(), "git@host:acme/lib.git");
    let literal = RemoteUrl::parse("host:/a%20b/app").unwrap().below("../c%20d").unwrap();
    assert_eq!(literal.remote_path(), "/a%20b/c%20d");
    assert_eq!(below("https://host/acme/app/").without_login(), "https://host/acme/lib.git");
}

#[test]
fn a_login_that_breaks_its_url_is_not_shown() {
    for (url, shown) in [
        ("https://bot:/s3cret@host/x", "https://***@host/x"),
        ("https://first.last:/s3cret/@host/x", "https://***@host/x"),
        ("https://abc/s3cret@host/x?s3cret", "https://***@host/x"),
        ("https://bot:x@s3cret/s3cret@host/x", "https://***@host/x"),
        ("https://s3cret#x@host/x", "https://***@host/x"),
        ("https://s3cret?x@host/x", "https://***"),
        ("bot:s3cret@host:x", "ssh://***@host:x"),
        ("https:/bot:s3cret@host/x", "ssh://***@host/x"),
        ("https://u:p@h.example/@scope/a@1.2.3?to=a@b.example", "https://h.example/@scope/a@1.2.3"),
    ] {
        assert_eq!(RemoteUrl::parse(url).unwrap().without_query().to_string(), shown);
    }
}

/// The arguments with which git would run ssh for this address.
fn ssh_arguments(address: &str) -> String {
    let mut git = Command::new("git");
    git.args(["-c", "protocol.version=0", "ls-remote", "--", address]).envs([
        ("GIT_SSH_COMMAND", "echo >&2"),
        ("GIT_SSH_VARIANT", "ssh"),
        ("GIT_ALLOW_PROTOCOL", "ssh"),
        ("GIT_CONFIG_GLOBAL", "/dev/null"),
    ]);
    let said = git.output().unwrap().stderr;
    String::from_utf8(said).unwrap().lines().next().unwrap().to_owned()
}

#[test]
fn an_ssh_address_is_read_as_git_reads_it() {
    for text in [
        "git@host:v3/org/My%20Project/repo",
        "git@host:/v3/My%20Project/a b",
        "git@host:a%2F..%40%5b/é[1]",
        "host:path",
        "host:22:~me/a@b",
        "[user@host:2222]:path",
        "user@[host:2222]:/path",
        "[host]:path",
        "git@[::1]:path",
        "me@corp.example@host:path",
        "ssh://me@corp.example@host:29418/path",
        "ssh://me+ci%40corp@[::1]:2222/a%20b",
    ] {
        let url = RemoteUrl::parse(text).expect(text);
        let port = url.port().map(|port| format!("-p {port} ")).unwrap_or_default();
        let login = format!("{}@{}", url.user(), url.host().trim_matches(['[', ']']));
        let (login, path) = (login.trim_start_matches('@'), url.remote_path());
        let ours = format!("{port}{login} git-upload-pack '{path}'");
        assert_eq!([ssh_arguments(text), ssh_arguments(&url.without_login())], [&*ours; 2]);
    }
}
