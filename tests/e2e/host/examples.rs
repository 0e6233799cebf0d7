//! The example producers, and the schemas that other languages rely on.

use std::process::Command;

use longshore_tests::*;

fn python() -> Command {
    Command::new("python3")
}

fn producers() -> [Command; 2] {
    let mut python = python();
    python.arg(repository().join("messages/examples/submit.py"));
    [python, Command::new(binary().with_file_name("examples").join("submit"))]
}

#[test]
fn the_example_producers_get_their_verdicts() {
    let (pool, tree) = (Pool::declared(), Tree::small());
    let _worker = pool.worker(&[]);
    for index in 0..2 {
        let sandbox = Sandbox::run(BUSYBOX, &[]);
        let run = |source: &str, pool_name: &str| {
            let producer = &mut producers()[index];
            producer
                .args([source, &sandbox.name, "/app"])
                .env("LONGSHORE_AMQP_URL", &pool.url)
                .env("LONGSHORE_POOL", pool_name)
                .run()
        };
        run(tree.path().to_str().unwrap(), &pool.name).assert_exit(0, "succeeded");
        sandbox.listing("/app").assert_is(&tree.expected(0, 0));
        run("/tmp", "no-such-pool").assert_exit(1, "no-such-pool");
        run("/etc", &pool.name).assert_exit(1, "source_not_allowed");
    }
}

#[test]
fn the_samples_fit_the_schemas_by_another_implementations_reading() {
    python().arg(repository().join("tests/check_schemas.py")).run().assert_exit(0, "fit");
}

/// Through pika, since lapin cannot even express these.
#[test]
fn properties_that_are_not_text_do_not_jam_the_pool() {
    let pool = Pool::declared();
    let (worker, inbox) = (pool.worker(&[]), pool.amqp.private_queue(None, Default::default()));
    let script = r#"
import pika, sys
url, queue, inbox = sys.argv[1:]
channel = pika.BlockingConnection(pika.URLParameters(url)).channel()
channel.confirm_delivery()
for odd in [{"correlation_id": b"\xff\xfe"}, {"correlation_id": "a\0b"}, {"headers": {b"\xff": 1}, "message_id": b"\xe4"}]:
    channel.basic_publish("", queue, b"junk", pika.BasicProperties(reply_to=inbox, **odd))
"#;
    python().args(["-c", script, &pool.url, &pool.queue("jobs"), &inbox]).run().ok();
    for _ in 0..3 {
        assert_eq!(pool.next_event(&inbox).kind(), "rejected");
    }
    pool.assert_drained(worker);
}
