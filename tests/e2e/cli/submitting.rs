//! `longshore submit` and `longshore events`.

use longshore_tests::*;
use rustix::process::Signal;

use crate::queue::Rig;

#[test]
fn submit_follows_a_job_to_its_verdict() {
    let rig = Rig::new();
    let (_worker, target) = (rig.worker(&[]), format!("{}:/app", rig.sandbox.name));
    let url_with_slash = rig.pool.url.replace("/%2f", "/");
    let submit = |flags: &[&str]| {
        rig.pool
            .command(&["submit", ".", &target, "--amqp-url", &url_with_slash])
            .args(flags)
            .current_dir(rig.tree.path())
            .run()
    };
    let ran = submit(&["--json", "--id", "once"]);
    ran.ok();
    ran.json().assert_succeeded();
    rig.assert_filled();
    assert!(!ran.stderr.contains("repeated"), "{ran:?}");
    submit(&["--id", "once"]).assert_exit(0, "was repeated");
    submit(&["--owner", "nobody"]).assert_exit(1, "was kept");
    submit(&["--id", "once", "--owner", "agent"]).assert_exit(2, "id_conflict");
}

#[test]
fn a_batch_is_checked_whole_and_then_gets_a_line_for_each_job() {
    let rig = Rig::new();
    let _worker = rig.worker(&[]);
    let batch = format!(
        "{}\r\n\r\n{}\r\n",
        rig.job(),
        rig.job().with("container", "longshore-test-nobody")
    );
    let submit =
        |lines: &str| rig.pool.command(&["submit", "--json", "--job", "-"]).run_with(lines);
    submit(&format!("{batch}{{\"idd\": 1}}")).assert_exit(2, "line 4");
    assert_eq!(rig.pool.waiting("results"), 0);

    let ran = submit(&batch);
    let mut kinds: Vec<_> = ran
        .stdout
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap().kind().to_owned())
        .collect();
    kinds.sort_unstable();
    assert_eq!((ran.code, kinds), (Some(1), vec!["failed".to_owned(), "succeeded".to_owned()]));
}

#[test]
fn a_missing_pool_or_worker_is_said_at_once() {
    let pool = Pool::declared();
    let submit = |flags: &[&str]| {
        let mut command = pool.command(&["submit", "/tmp", "box:/app"]);
        command.args(flags);
        command
    };
    submit(&["--pool", "no-such-pool"]).run().assert_exit(3, "does not exist");
    submit(&["--no-wait"]).run().assert_exit(0, "has no worker");
    submit(&["--wait-timeout", "1"]).run().assert_exit(3, "--wait-timeout");

    let mut waiting = submit(&["--id", "patient"]).start();
    wait_until("the third job", || pool.waiting("jobs") == 3);
    waiting.signal(Signal::INT);
    waiting.finish().assert_exit(3, &format!("longshore cancel patient --pool {}", pool.name));
}

#[test]
fn events_follows_the_stream_with_filters() {
    let pool = Pool::declared();
    let _worker = pool.worker(&[]);
    let mut events =
        pool.command(&["events", "--json", "--kind", "failed", "--job", "a.b"]).start();
    events.wait_until_it_says("following");
    let [_, wanted] = ["a.b.c", "a.b"]
        .map(|id| pool.run(&job("longshore-test-nobody", "/tmp", "/app").with("id", id)));
    wait_until("the event", || events.stdout().ends_with('\n'));
    events.signal(Signal::INT);
    let ran = events.finish();
    assert_eq!((ran.code, ran.json()), (Some(0), wanted));
}
