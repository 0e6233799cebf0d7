//! Where a login goes, and where it is never shown.

use longshore_tests::*;

use super::Rig;

fn asks_for(login: &str) -> Settings {
    Settings { login: Some(login.to_owned()), ..Settings::default() }
}

#[test]
fn the_commands_take_no_login_through_a_redirect_to_another_server() {
    let (rig, other, files) = (Rig::new(), WebServer::start(), Tree::empty());
    other.root.sh(&format!("cp -r {} .", rig.web.root.place("app").display()));
    rig.web.inject("/away", usize::MAX, Answer::Redirect(other.url.clone()));
    let (url, config) = (rig.web.at("away/app"), files.place("config"));
    files.file("config", format!("[http \"{}\"]\nfollowRedirects = true\n", rig.web.url));
    let with_logins = |logins: Value| {
        let logins = files.file("logins", logins.to_string()).place("logins");
        rig.import(&url, &["--credentials", logins.to_str().unwrap()])
    };
    let with_password = url.replace("://", "://bot:s3cret@");
    for mut command in [
        rig.import(&with_password, &[]),
        rig.import(&url.replace("://", "://s3cret@"), &[]),
        with_logins(json!({&rig.web.url: {"bearer": "s3cret"}})),
        rig.pool.command(&["submit", "--dry-run", &with_password, "box:/app"]),
    ] {
        command.env("GIT_CONFIG_GLOBAL", &config).run().ok();
        assert!(rig.web.take_traffic().0.iter().all(|head| head.contains("Authorization")));
        let heads = other.take_traffic().0.concat().to_lowercase();
        assert!(heads.contains("git-upload-pack") && !heads.contains("authorization"), "{heads}");
    }

    other.set(asks_for("Bearer its-own"));
    with_logins(json!({&other.url: {"bearer": "its-own"}})).run().ok();
}

#[test]
fn a_redirect_is_followed_with_the_callers_own_git_settings() {
    let (rig, files) = (Rig::new(), Tree::empty());
    rig.web.set(asks_for(&format!("Basic {}", base64("me@corp.example:word"))));
    rig.web.inject("/old/", usize::MAX, Answer::Redirect("/".to_owned()));
    files.file("config", format!("[http]\nproxy = {}\n", rig.web.url));
    let without_files = WebServer::start();
    let url = without_files.at("old/app").replace("://", "://me@corp.example:word@");
    let mut import = rig.import(&url, &[]);
    import.env("GIT_CONFIG_GLOBAL", files.place("config")).run().ok();
}

#[test]
fn a_grant_and_a_login_cover_a_repository_with_and_without_its_ending() {
    let (rig, files) = (Rig::new(), Tree::empty());
    rig.web.root.sh("cp -r app long.git");
    rig.web.set(asks_for("Bearer token"));
    rig.web.inject("/long/", usize::MAX, Answer::Redirect("/long.git/".to_owned()));
    rig.web.inject("/app.git/", usize::MAX, Answer::Redirect("/app/".to_owned()));
    let urls = [rig.web.at("long"), rig.web.at("app.git")];
    let logins = json!({&urls[0]: {"bearer": "token"}, &urls[1]: {"bearer": "token"}});
    let logins = files.file("logins", logins.to_string()).place("logins");
    let flags = ["--credentials", logins.to_str().unwrap(), "--allow-url", &urls.join(",")];
    let _worker = rig.worker(&flags);
    for url in &urls {
        rig.run("git", json!({"url": url})).assert_succeeded();
        rig.import(url, &flags[..2]).run().ok();
    }
    let neighbour = json!({"url": rig.web.at("app/other")});
    rig.run("git", neighbour).assert_failed("source_not_allowed", "kept");
}

#[test]
fn a_login_that_breaks_its_url_is_shown_nowhere() {
    let rig = Rig::new();
    let events = rig.pool.subscribe("*");
    let mut worker = rig.worker(&["--log-level", "debug"]);
    let mut shown = String::new();
    for url in [
        "http://bot:/s3cret@host.invalid/x",
        "http://abc/s3cret@host.invalid/x",
        "http://abc/s3cret@host.invalid",
        "http://bot:12/s3cret/@host.invalid/x",
        "http://s3cret#s3cret@host.invalid/x",
        &rig.web.at("s3cret@host.invalid/x"),
    ] {
        for (origin, flags) in [("git", &[][..]), ("file", &["--as-file"])] {
            assert_ne!(rig.run(origin, json!({"url": url})).kind(), "succeeded");
            // Whatever is taken for the host, the request ends at the test's own server.
            let ran = rig.import(url, flags).env("http_proxy", &rig.web.url).run();
            assert_ne!(ran.code, Some(0));
            shown += &format!("{}{}", ran.stdout, ran.stderr);
        }
    }
    for command in [["dead", "list"], ["status", "--json"]] {
        shown += rig.pool.command(&command).run().ok();
    }
    worker.stop();
    shown += &worker.process.stderr();
    let events = std::iter::from_fn(|| rig.pool.amqp.take(&events));
    shown.extend(events.map(|event| String::from_utf8(event.data).unwrap() + "\n"));
    shown += &rig.pool.state.sh("grep -rl s3cret . | sed 's/^/s3cret in /'");
    assert_eq!(shown.lines().find(|line| line.contains("s3cret")), None);
}

#[test]
fn a_file_whose_name_has_an_at_sign_keeps_it() {
    let rig = Rig::new();
    for name in ["logo@2x.png", "tool@latest"] {
        rig.web.root.file(name, name);
        let target = format!("{}:/tmp", rig.sandbox.name);
        longshore(&["import", "--as-file", &rig.web.at(name), &target]).run().ok();
        assert_eq!(rig.sandbox.sh(&format!("cat /tmp/{name}")), name);
    }
}
