//! The commands that ask a pool through the broker.

use longshore_tests::*;

use super::worker;

#[test]
fn a_host_with_only_the_broker_finds_reads_renews_and_releases_sandboxes() {
    let (pool, nowhere, sandboxes) =
        (Pool::declared(), Tree::empty(), [(); 2].map(|()| Sandbox::reserve()));
    let remote = |arguments: &[&str]| {
        pool.command(arguments)
            .env("LONGSHORE_STATE_DIR", nowhere.path())
            .env("DOCKER_HOST", "unix:///nowhere")
            .run()
    };
    remote(&["logs", "a"]).assert_exit(3, "no worker");
    let worker = worker(&pool, &[]);
    let [a, b] = sandboxes.each_ref().map(|sandbox| sandbox.name.as_str());
    let printing = "printf 'up \\033[2J\\n'; exec sleep 900";
    remote(&[
        "submit",
        a,
        "--id=a",
        "--image",
        BUSYBOX,
        "--label=team=a",
        "--",
        "sh",
        "-c",
        printing,
    ])
    .ok();
    remote(&["submit", b, "--id=b", "--image", BUSYBOX, "--label=team=b", "--idle"]).ok();

    wait_until("the log", || remote(&["logs", "a"]).ok().starts_with("up "));
    assert!(!remote(&["logs", "--container", a]).ok().contains('\x1b'));
    assert_eq!(
        remote(&["exec", "--container", b, "-e", "A=s3cret", "--", "sh", "-c", "echo $A"]).ok(),
        "s3cret"
    );
    remote(&["exec", "b", "missing", "-u"]).assert_exit(127, "missing");
    remote(&["exec", "b", "-u", "nobody", "--", "true"]).assert_exit(126, "no such user");
    remote(&["exec", "c", "--", "true"]).assert_exit(125, "has no sandbox");
    remote(&["submit", &format!("{b}-c"), "--id=c", "--image", BUSYBOX, "--", "missing"])
        .assert_exit(1, "start_failed");
    remote(&["logs", "c"]).assert_exit(3, "its job has failed");
    assert_eq!(worker.metric(r#"longshore_commands_total{end="exited"}"#), 2.);
    assert!(!worker.process.stderr().contains("s3cret"));

    assert_eq!(remote(&["sandboxes", "--json"]).json()[1]["labels"]["team"], "b");
    assert_eq!(remote(&["status", "a", "--json"]).json()["state"], "succeeded");
    remote(&["status"]).assert_exit(0, "succeeded");
    remote(&["renew", "--container", a, "1h"]).assert_exit(0, "a renewed");
    remote(&["release", "--label", "team=b"]).assert_exit(0, "b released");
    assert_eq!(sandboxes.each_ref().map(Sandbox::exists), [true, false]);
    remote(&["exec", "b", "--", "true"]).assert_exit(125, "gone");
    remote(&["release", "--container", a]).assert_exit(0, "a released");
    wait_until("the guest's volume to go", || Engine::default().volumes_of(&pool.name).is_empty());
}
