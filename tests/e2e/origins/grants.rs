//! Which URLs a job may fetch, and where its secrets do not go.

use longshore_tests::*;

use super::{AUDIT, Rig};

#[test]
fn only_allowed_urls_are_asked_also_through_a_redirect_and_from_the_cache() {
    let (rig, other) = (Rig::new(), WebServer::start());
    let allowed = rig.web.at("open");
    rig.web.root.sh("mkdir open; cp -r app app.tgz open");
    let pinned = |origin: &str, base: &str| match origin {
        "git" => json!({"url": format!("{base}/app"), "ref": rig.commit("main")}),
        _ => json!({"url": format!("{base}/app.tgz"), "sha256": rig.web.root.sha256("app.tgz")}),
    };
    for (from, to) in [("/open/moved", "/open"), ("/open/out", ""), ("/open/away", &other.url)] {
        rig.web.inject(from, usize::MAX, Answer::Redirect(to.to_owned()));
    }
    let generous = rig.worker(&[]);
    for origin in ["git", "archive"] {
        for base in [rig.web.url.clone(), format!("{allowed}/out")] {
            rig.run(origin, pinned(origin, &base)).assert_succeeded();
        }
    }
    rig.pool.assert_drained(generous);
    rig.web.take_traffic();

    let _strict = rig.worker(&["--allow-url", &allowed]);
    for origin in ["git", "archive"] {
        rig.run(origin, pinned(origin, &format!("{allowed}/moved"))).assert_succeeded();
        for path in ["/..", "-not", "/..%2f", "/out", "/away"] {
            rig.run(origin, pinned(origin, &format!("{allowed}{path}")))
                .assert_failed("source_not_allowed", "kept");
        }
    }
    let (requests, _) = rig.web.take_traffic();
    assert!(
        requests.iter().all(|head| head.contains(" /open/")) && other.take_traffic().0.is_empty()
    );
}

#[test]
fn a_login_goes_only_to_its_server_and_no_secret_shows_anywhere() {
    let (rig, other, files) = (Rig::new(), WebServer::start(), Tree::empty());
    let write_logins = |password: &str| {
        files.file(
            "logins",
            json!({&rig.web.url: {"username": "bot", "password": password}}).to_string(),
        );
    };
    write_logins("old-s3cret");
    let header = format!("Basic {}", base64("bot:s3cret"));
    rig.web.set(Settings { login: Some(header.clone()), ..Settings::default() });
    other.root.sh(&format!("cp -r {0}/app {0}/app.tgz .", rig.web.root.path().display()));
    rig.web.inject("/away", usize::MAX, Answer::Redirect(other.url.clone()));
    let (logins, events) = (files.place("logins"), rig.pool.subscribe("*"));
    let urls = format!("{},{}", rig.web.url, other.url);
    let mut worker = rig.worker(&[
        "--allow-url",
        &urls,
        "--credentials",
        logins.to_str().unwrap(),
        "--log-level",
        "debug",
    ]);

    let own_login = rig.web.url.replace("://", "://bot:s3cret@");
    let sources = [("git", "app"), ("archive", "app.tgz?signature=s3cret")];
    for (origin, name) in sources {
        rig.run(origin, json!({"url": rig.web.at(name)}))
            .assert_failed("source_unreadable", "kept");
        rig.run(origin, json!({"url": format!("{own_login}/no-{name}")}))
            .assert_failed("source_not_found", "kept");
        let verdict = rig.run(origin, json!({"url": format!("{own_login}/{name}")}));
        assert!(origin != "git" || rig.with_git(&verdict, AUDIT) == "1");
        rig.run(origin, json!({"url": format!("{own_login}/away/{name}")})).assert_succeeded();
    }
    write_logins("s3cret");
    for (origin, name) in sources {
        rig.run(origin, json!({"url": rig.web.at(name)})).assert_succeeded();
        rig.run(origin, json!({"url": rig.web.at(&format!("away/{name}"))})).assert_succeeded();
    }
    let heads = other.take_traffic().0.concat().to_lowercase();
    assert!(!heads.contains("authorization") && !heads.contains("referer"), "{heads}");

    let url = format!("{own_login}/x?signature=s3cret");
    for source in [
        json!({"git": url}),
        json!({"path": url}),
        json!({"git": {"url": "bot:s3cret@host/x"}}),
        json!({"git": {"url": "https://bot:s3cret?s3cret x@host/x"}}),
        json!({"fiel": {"text": "s3cret"}}),
        json!({"file": {"txt": "s3cret"}}),
    ] {
        let invalid = rig.job("file", json!({})).with("sources", json!([source]));
        rig.pool.publish_raw(&invalid.to_string().as_bytes()[1..], Default::default());
        assert_eq!(rig.pool.run(&invalid).kind(), "rejected");
    }
    wait_until("the dead letters", || rig.pool.waiting("dead") == 12);
    let mut shown = [["dead", "list"], ["cache", "list"], ["status", "--json"]]
        .map(|command| rig.pool.command(&command).run().ok().to_owned())
        .concat();
    worker.stop();
    shown += &worker.process.stderr();
    shown.extend(
        std::iter::from_fn(|| rig.pool.amqp.take(&events))
            .map(|event| String::from_utf8(event.data).unwrap()),
    );
    shown += &rig.pool.state.sh(&format!("grep -rl -e s3cret -e '{header}' . || true"));
    let leak = shown
        .lines()
        .find(|line| line.contains("s3cret") || line.contains(&header) || line.starts_with("./"));
    assert_eq!(leak, None);
}
