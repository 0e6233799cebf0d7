//! What goes into the broker and what comes out.

use lapin::{
    BasicProperties,
    types::{AMQPValue, FieldTable},
};
use longshore_tests::*;

use super::Rig;

#[test]
fn a_job_becomes_a_tree_and_a_cloud_event() {
    let (pool, tree, sandbox) =
        (Pool::declared(), Tree::small(), Sandbox::run(BUSYBOX, &["--user", "agent"]));
    let (worker, events) = (pool.worker(&[]), pool.subscribe("*"));
    let metadata = json!({"trace": [1, {"deep": null}], "ratio": 0.1});
    let job = job(&sandbox.name, &tree, "/workspace/app")
        .with("id", "scan.42:a")
        .with("metadata", metadata.clone());
    let event = pool.run(&job);

    sandbox.listing("/workspace/app").assert_is(&tree.expected(1000, 1000));
    let report = json!({
        "path": tree.path(), "dest": "/workspace/app", "transport": "archive", "files": 3, "directories": 1,
        "symlinks": 0, "bytes": 23, "excluded": 0, "skipped": 0, "skipped_paths": [],
    });
    assert_eq!(event.assert_succeeded(), &report);
    assert_eq!(
        (event.text("/specversion"), event.text("/source")),
        ("1.0", &*format!("/longshore/{}", pool.name))
    );
    let data = &event["data"];
    assert_eq!(
        (&data["job_id"], &data["attempt"], &data["metadata"]),
        (&job["id"], &json!(1), &metadata)
    );
    assert_eq!(data["container"], json!({"id": sandbox.inspect("{{.Id}}"), "name": sandbox.name}));

    assert_eq!(pool.next_event(&events).kind(), "started");
    let last = wait_for("the verdict", || {
        pool.amqp
            .take(&events)
            .filter(|message| !message.routing_key.as_str().contains(".progress."))
    });
    assert_eq!(last.routing_key.as_str(), format!("{}.succeeded.scan.42:a", pool.name));
    assert_eq!(
        last.properties.content_type().as_ref().unwrap().as_str(),
        "application/cloudevents+json"
    );
    assert_eq!(serde_json::from_slice::<Value>(&last.data).unwrap(), event);

    let logs: Vec<Value> =
        worker.process.stderr().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        logs.iter().any(|log| log["message"] == "succeeded" && log["span"]["job_id"] == job["id"]),
        "{logs:?}"
    );
    assert_eq!(worker.metric(r#"longshore_jobs_total{outcome="succeeded""#), 1.);
    assert_eq!(
        (
            worker.metric("longshore_imported_files_total"),
            worker.metric("longshore_imported_bytes_total")
        ),
        (3., 23.)
    );
    assert_eq!(worker.get("/healthz").0, 200);
    pool.assert_drained(worker);
}

#[test]
fn the_log_line_of_a_success_can_explain_a_slow_job() {
    let rig = Rig::new();
    let worker = rig.worker(&[]);
    rig.pool.command(&["submit", "--job", "-"]).run_with(rig.job().to_string()).ok();
    let line = &worker.logged("succeeded")[0];
    assert_eq!((&line["files"], &line["bytes"]), (&json!(4), &json!((32 << 20) + 23)));
    assert!(line["transport"] == "archive" && line["wait_ms"].is_u64(), "{line}");
    assert!(
        ["survey=", "copy="].iter().all(|stage| line.text("/stages").contains(stage)),
        "{line}"
    );
}

#[test]
fn a_timestamp_counts_in_milliseconds_too_and_zero_does_not() {
    let pool = Pool::declared();
    let worker = pool.worker(&[]);
    let an_hour_ago = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() - 3600;
    for timestamp in [0, an_hour_ago, an_hour_ago * 1000] {
        let job = job("longshore-test-nobody", "/tmp", "/app");
        pool.publish_raw(
            job.to_string().as_bytes(),
            BasicProperties::default().with_timestamp(timestamp),
        );
        pool.result_of(&job);
    }
    assert_eq!(worker.metric("longshore_queue_wait_seconds_count"), 2.);
    assert_eq!((worker.metric("longshore_queue_wait_seconds_sum") / 3600.).round(), 2.);
}

#[test]
fn an_empty_list_is_taken_for_an_empty_map() {
    let (pool, tree, sandbox) = (Pool::declared(), Tree::small(), Sandbox::reserve());
    let _worker = pool.worker(&["--allow-image", GNU]);
    let create = json!({"image": GNU, "env": [], "labels": []});
    let event = pool
        .run(&job(&sandbox.name, &tree, "/app").with("create", create).with("metadata", json!([])));
    assert_eq!((event.kind(), &event["data"]["metadata"]), ("succeeded", &json!({})));
}

#[test]
fn a_job_with_too_many_patterns_is_rejected() {
    let rig = Rig::new();
    let _worker = rig.worker(&[]);
    rig.pool.run(&rig.job().with_source("exclude", vec!["x"; 10_000])).assert_succeeded();
    let event = rig.pool.run(&rig.job().with_source("exclude", vec!["x"; 260_000]));
    assert!(
        event.kind() == "rejected" && event.text("/data/error/message").contains("10,000"),
        "{event}"
    );
}

#[test]
fn an_invalid_message_is_rejected_and_dead_lettered_and_touches_nothing() {
    let rig = Rig::new();
    let worker = rig.worker(&[]);
    let misspelt =
        rig.job().with("id", "typo").with("on_falure", "keep").with("metadata", json!({"mine": 1}));
    let invalid = [
        (misspelt.to_string().into_bytes(), "typo", "did you mean `on_failure`"),
        (
            rig.job().with("id", "escape").with("container", "x/../y").to_string().into_bytes(),
            "escape",
            "container:",
        ),
        (rig.job().with("id", "i".repeat(300)).to_string().into_bytes(), "_", "id:"),
        (b"\xff\x00not json".to_vec(), "_", "UTF-8"),
        (vec![b' '; 3 << 20], "_", "1 MiB"),
    ];
    for (body, subject, saying) in invalid {
        rig.pool.publish_raw(
            &body,
            BasicProperties::default()
                .with_user_id("guest".into())
                .with_expiration("600000".into()),
        );
        let event = rig.pool.next_result();
        assert_eq!(
            (event.kind(), event.text("/subject"), event.text("/data/error/code")),
            ("rejected", subject, "invalid_job")
        );
        assert!(event.text("/data/error/message").contains(saying), "{event}");
        assert_eq!(event["data"]["metadata"].is_object(), subject == "typo");

        let letter = rig.pool.amqp.take(&rig.pool.queue("dead")).unwrap();
        assert!(letter.data == body && letter.properties.expiration().is_none());
        assert!(format!("{:?}", letter.properties.headers()).contains("x-longshore-reason"));
    }
    assert!(rig.sandbox.exists());
    rig.pool.assert_drained(worker);
}

#[test]
fn no_message_stops_the_worker() {
    let (pool, mut rng) = (Pool::declared(), fastrand::Rng::with_seed(7));
    let worker = pool.worker(&[]);
    let odd = [
        json!(null),
        json!(u64::MAX),
        json!(-1),
        json!(1e308),
        json!(""),
        json!("\0\u{1b}"),
        json!("/"),
        json!("é".repeat(200)),
        json!([[]]),
        json!({"a": {}}),
        json!(true),
        json!("9999-12-31T23:59:60-23:59"),
    ];
    let fields = [
        "container",
        "owner",
        "on_failure",
        "timeout_secs",
        "deadline",
        "create",
        "start",
        "metadata",
        "version",
        "path",
        "dest",
        "exclude",
        "method",
    ];
    for _ in 0..150 {
        let (field, value) = (rng.choice(fields).unwrap(), rng.choice(&odd).unwrap().clone());
        let job = job("longshore-test-nobody", "/no/such/tree", "/app");
        let job = if fields[9..].contains(&field) {
            job.with_source(field, value)
        } else {
            job.with(field, value)
        };
        let mut body = job.to_string().into_bytes();
        if rng.bool() {
            let position = rng.usize(..body.len());
            body[position] = rng.u8(..);
        }
        pool.publish_raw(&body, BasicProperties::default());
    }
    (0..150).for_each(|_| assert_ne!(pool.next_result().kind(), "succeeded"));
    assert!(!worker.process.stderr().contains("panicked"));
    pool.assert_drained(worker);
}

#[test]
fn the_verdict_also_goes_to_reply_to_but_never_to_a_pools_queue() {
    let rig = Rig::new();
    let (worker, inbox) =
        (rig.worker(&[]), rig.pool.amqp.private_queue(None, FieldTable::default()));
    for reply_to in
        [&rig.pool.queue("dead"), "no-such-queue", "amq.rabbitmq.reply-to.nonsense", &inbox]
    {
        let properties = BasicProperties::default()
            .with_reply_to(reply_to.into())
            .with_correlation_id("mine".into());
        rig.pool.publish_raw(
            rig.job().with_source("exclude", json!(["bulk"])).to_string().as_bytes(),
            properties,
        );
        let verdict = rig.pool.next_result_bytes();
        if reply_to == inbox {
            let reply = wait_for("the reply", || rig.pool.amqp.take(&inbox));
            assert_eq!(
                (reply.data, reply.properties.correlation_id().as_ref().unwrap().as_str()),
                (verdict, "mine")
            );
        }
    }
    rig.pool.assert_drained(worker);
    assert_eq!(rig.pool.waiting("dead"), 0);
}

#[test]
fn a_subscribers_full_queue_does_not_stall_the_pool() {
    let pool = Pool::declared();
    let mut full = FieldTable::default();
    full.insert("x-max-length".into(), AMQPValue::LongInt(0));
    full.insert("x-overflow".into(), AMQPValue::LongString("reject-publish".into()));
    pool.amqp.private_queue(Some(&format!("{}.#", pool.name)), full);
    let worker = pool.worker(&["--concurrency", "1"]);
    for _ in 0..3 {
        pool.run(&job("longshore-test-nobody", "/tmp", "/app"))
            .assert_failed("container_not_found", "absent");
    }
    pool.assert_drained(worker);
}

#[test]
fn a_verdict_can_be_asked_for_and_need_not_go_to_the_results_queue() {
    let rig = super::Rig::new();
    let (pool, _worker) = (&rig.pool, rig.worker(&["--concurrency", "1"]));
    let job = rig.job().with("results_queue", false);
    let message = Tree::empty();
    let digest = message.file("job", job.to_string()).sha256("job");
    rig.stall(&job);
    let of_another_job =
        pool.send_control(&json!({"verdict": job["id"], "sha256": "0".repeat(64)}));
    let early = pool.send_control(&json!({"verdict": job["id"], "sha256": digest}));
    wait_until("both to be noted", || pool.has_row("listeners LIMIT 1 OFFSET 1"));
    rig.proxy.mend();
    let verdict = pool.next_event(&early);
    verdict.assert_succeeded();

    // The worker's one slot is taken, so the job itself would get no answer.
    rig.stall(&rig.job());
    assert_eq!(pool.next_event(&pool.send_control(&json!({"verdict": job["id"]}))), verdict);
    assert!(pool.amqp.take(&of_another_job).is_none() && pool.waiting("results") == 0);
}
