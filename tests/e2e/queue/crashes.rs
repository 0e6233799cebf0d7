//! The real process is killed on both sides of every write to the ledger, and another takes over.
//!
//! The product has no switch for this. The test fences the worker in instead: a trigger in the
//! ledger refuses its next write, and relays hold back what it sends to the engine and the broker.
//! Nothing that it does after that can be seen, so killing it then is a crash at that very moment.

use std::sync::{Arc, Mutex};

use lapin::{BasicProperties, types::FieldTable};
use longshore_tests::*;

use super::Rig;

/// A job, and what befalls it before the crash.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Scene {
    /// It fills a running container through `exec`.
    Plain,
    /// Its source is missing.
    Failing,
    /// It creates, fills and starts a container.
    Creating,
    /// The same, with set-up commands.
    SettingUp,
    /// It creates a container, but the engine refuses its uploads.
    Refused,
    /// It asks for a container, never hears back, and times out.
    Unanswered,
    /// It loads a branch, which moves on after the crash.
    Cloning,
    /// Its container is not there yet.
    Early,
    /// The engine goes down in mid-upload.
    Outage,
    /// Its tar fails, and it keeps its container.
    Kept,
}

impl Scene {
    /// How many of its first writes another scene has too, and what the ledger shows after the last
    /// one that matters.
    fn span(self) -> (u32, &'static str) {
        match self {
            Self::Plain | Self::Creating => (0, "stage = 3"),
            Self::Failing => (2, "stage = 3"),
            Self::Kept => (3, "stage = 3"),
            Self::Unanswered => (5, "stage = 3"),
            Self::SettingUp => (6, "stage = 3"),
            Self::Refused => {
                (6, "EXISTS (SELECT 1 FROM sandboxes WHERE job_id = jobs.id AND state = 'gone')")
            }
            Self::Cloning => (2, "record -> '$.pins' != '{}'"),
            Self::Early => (0, "waiting_for = 'container_missing'"),
            Self::Outage => (3, "waiting_for = 'engine'"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Moment {
    /// All that leads up to the write with this number is done, but the write is not.
    Before(u32),
    /// The write is done, and nothing that follows it.
    After(u32),
    /// The broker has what replaces the message, but not the acknowledgement.
    BeforeAck,
}

/// What the ledger held after a crash.
struct Recorded {
    stage: u8,
    has_reached_end: bool,
}

const CREATING: [&str; 2] = ["--allow-image", GNU];
/// A frame's length, and the class and method of `basic.ack`.
const ACK: [u8; 8] = [0, 0, 0, 13, 0, 60, 0, 80];

fn crash_everywhere_in(scene: Scene) {
    let pool = Pool::declared();
    for write in scene.span().0 + 1.. {
        crash_and_resume(&pool, scene, Moment::Before(write));
        if crash_and_resume(&pool, scene, Moment::After(write)).has_reached_end {
            return;
        }
    }
}

fn crash_and_resume(pool: &Pool, scene: Scene, moment: Moment) -> Recorded {
    println!("{scene:?}: crash {moment:?}");
    let (tree, sandbox) = (Tree::small(), Sandbox::reserve());
    let (job, expected) = (stage(scene, &tree, &sandbox), tree.expected(0, 0));
    let recorded = run_until(pool, scene, moment, &job);

    // Once the container is filled or the verdict fixed, a change to the source must not matter.
    let first_id = sandbox.exists().then(|| sandbox.inspect("{{.Id}}"));
    match scene {
        Scene::Early => sandbox.make(&["run", "-d"], GNU, &[]),
        Scene::Cloning => drop(tree.sh("echo later > README.md; git commit -qam later")),
        Scene::Failing if recorded.stage > 0 => drop(tree.directory("missing")),
        _ if recorded.stage > 0 => std::fs::remove_dir_all(tree.path()).unwrap(),
        _ => {}
    }
    let verdict = resume(pool, &job);
    match scene {
        Scene::Failing => verdict.assert_failed("source_not_found", "removed"),
        Scene::Unanswered => verdict.assert_failed("timeout", "removed"),
        Scene::Cloning => {
            let name = if recorded.has_reached_end { "HEAD~" } else { "HEAD" };
            assert_eq!(
                verdict.assert_succeeded()["commit"],
                tree.sh(&format!("git rev-parse {name}"))
            );
        }
        Scene::Kept => verdict.assert_failed("dest_not_writable", "kept"),
        _ => {
            verdict.assert_succeeded();
            sandbox.listing("/app").assert_is(&expected);
            if job["create"].is_object() {
                // A container that is not known to be filled is replaced.
                let is_the_first = first_id.as_deref() == Some(verdict.text("/data/container/id"));
                assert_eq!(is_the_first, recorded.stage > 0);
            }
        }
    }
    assert_eq!(sandbox.exists(), !matches!(scene, Scene::Failing | Scene::Unanswered));
    if scene == Scene::SettingUp {
        assert_eq!(sandbox.sh("cat /ran"), "first\nsecond");
        assert!(
            verdict["data"]["setup"][1]["exit_code"] == 0
                && verdict["data"]["expires_at"].is_string()
        );
    }
    if scene == Scene::Outage && recorded.has_reached_end {
        assert_eq!(verdict["data"]["attempt"], 1);
    }
    recorded
}

/// Makes the scene's container, and gives its job.
fn stage(scene: Scene, tree: &Tree, sandbox: &Sandbox) -> Value {
    let job = job(&sandbox.name, tree, "/app");
    let creating = job.clone().with("create", json!({"image": GNU}));
    match scene {
        Scene::Creating | Scene::Refused => creating,
        Scene::SettingUp => creating
            .with("ttl_secs", 3600)
            .with("setup", json!([shell("echo first >> /ran"), shell("echo second >> /ran")])),
        Scene::Unanswered => creating.with("timeout_secs", 3),
        Scene::Early => job,
        Scene::Cloning => {
            sandbox.make(&["create"], BARE, &[]);
            tree.sh("git init -q; git add .; git commit -qm first");
            job_from(&sandbox.name, "git", json!({"url": tree.path()}), "/app")
        }
        Scene::Failing => {
            sandbox.make(&["create"], BARE, &[]);
            job.with_source("path", json!(tree.place("missing")))
        }
        Scene::Plain | Scene::Outage => {
            sandbox.make(&["run", "-d"], GNU, &[]);
            job.with("transport", "exec")
        }
        Scene::Kept => {
            sandbox.make(&["run", "-d"], GNU, &["--user", "agent", "--tmpfs", "/app:mode=755"]);
            job.with("on_failure", "keep")
        }
    }
}

/// Kills a worker at this moment of the job.
fn run_until(pool: &Pool, scene: Scene, moment: Moment, job: &Value) -> Recorded {
    let (engine, broker) = (Proxy::to_engine(&Engine::default()), Proxy::to_broker(&pool.url));
    let mut command = pool.worker_command(&CREATING);
    let doomed = Worker::ready(
        command.args(["--amqp-url", &broker.address]).env("DOCKER_HOST", &engine.address),
    );
    let (id, ledger) = (job.text("/id").to_owned(), pool.ledger());
    let allowed = match moment {
        Moment::Before(write) => write - 1,
        Moment::After(write) => write,
        Moment::BeforeAck => u32::MAX,
    };
    let count = "SELECT RAISE(ABORT, 'fenced in') FROM fence WHERE writes_left = 0;
                 UPDATE fence SET writes_left = writes_left - 1";
    // The second trigger counts what the reconciler writes. A job writes its sandbox with its record.
    let fence = format!(
        "CREATE TABLE fence AS SELECT {allowed} AS writes_left;
         CREATE TRIGGER job_fence BEFORE INSERT ON jobs WHEN new.id = '{id}' BEGIN {count}; END;
         CREATE TRIGGER sandbox_fence BEFORE UPDATE ON sandboxes
         WHEN old.job_id = '{id}' AND old.state = 'ending' BEGIN {count}; END"
    );
    ledger.execute_batch(&fence).unwrap();
    let reader = Mutex::new(pool.ledger());
    let has_come = Arc::new(move || {
        let is_used_up = || {
            reader
                .lock()
                .unwrap()
                .query_row("SELECT writes_left = 0 FROM fence", [], |row| row.get(0))
        };
        matches!(moment, Moment::After(_)) && is_used_up().unwrap_or(true)
    });
    let (for_engine, for_broker) = (Arc::clone(&has_come), Arc::clone(&has_come));
    engine.gate(move |_| for_engine());
    broker.gate(move |bytes| {
        for_broker() || (moment == Moment::BeforeAck && bytes.windows(8).any(|frame| frame == ACK))
    });

    match scene {
        Scene::Refused => engine.inject(UPLOAD, Fault::Refuse),
        Scene::Unanswered => engine.inject("/containers/create", Fault::LoseAnswer),
        Scene::Outage => engine.inject(UPLOAD, Fault::HoldAfter(0)),
        _ => {}
    }
    pool.publish(job);
    if scene == Scene::Outage {
        engine.wait_until_holding(1);
        engine.go_down();
    }
    wait_until("the moment of the crash", || match moment {
        Moment::Before(_) => doomed.process.stderr().contains("fenced in"),
        Moment::After(_) => has_come(),
        Moment::BeforeAck => broker.held() > 0,
    });
    drop((doomed, engine, broker));
    pool.wait_until_nobody_consumes();
    ledger
        .execute_batch("DROP TRIGGER job_fence; DROP TRIGGER sandbox_fence; DROP TABLE fence")
        .unwrap();
    let select = format!(
        "SELECT coalesce(max(stage), 0), max({}) IS 1 FROM jobs WHERE id = ?",
        scene.span().1
    );
    let (stage, has_reached_end) = ledger.query_row(&select, [&id], |row| row.try_into()).unwrap();
    Recorded { stage, has_reached_end }
}

/// Gives the verdict, after checking that it is the only one and that nothing is left to do.
fn resume(pool: &Pool, job: &Value) -> Value {
    let worker = pool.worker(&[&CREATING[..], &["--concurrency", "1"]].concat());
    let verdict = pool.next_result_bytes();
    wait_until("the delay queues to empty", || {
        pool.delay_queues().iter().all(|queue| pool.amqp.depth(queue).unwrap().0 == 0)
    });
    // One slot takes messages in order, so the reply to this one comes after all others.
    let inbox = pool.amqp.private_queue(None, FieldTable::default());
    pool.publish_raw(
        job.to_string().as_bytes(),
        BasicProperties::default().with_reply_to(inbox.as_str().into()),
    );
    let repeated = pool.next_event(&inbox);
    wait_until("the removals", || {
        !pool.has_row("sandboxes WHERE state NOT IN ('live', 'awaited', 'gone')")
    });
    pool.assert_drained(worker);
    while let Some(again) = pool.amqp.take(&pool.queue("results")) {
        assert_eq!(again.data, verdict);
    }
    assert_eq!(repeated, serde_json::from_slice::<Value>(&verdict).unwrap());
    repeated
}

#[test]
fn a_good_job_succeeds_and_once_filled_is_left_alone() {
    [Scene::Plain, Scene::Cloning].into_iter().for_each(crash_everywhere_in);
}

#[test]
fn a_failing_job_fails_and_loses_its_container_or_keeps_it() {
    [Scene::Failing, Scene::Kept].into_iter().for_each(crash_everywhere_in);
}

#[test]
fn a_creating_job_ends_with_one_running_container() {
    crash_everywhere_in(Scene::Creating);
}

#[test]
fn a_creating_job_that_is_retried_ends_with_one_running_container() {
    crash_everywhere_in(Scene::Refused);
}

#[test]
fn a_container_that_the_engine_never_told_of_is_removed() {
    crash_everywhere_in(Scene::Unanswered);
}

#[test]
fn in_the_container_that_succeeds_each_set_up_command_has_run_once() {
    crash_everywhere_in(Scene::SettingUp);
}

#[test]
fn a_job_that_waits_is_seen_through() {
    [Scene::Early, Scene::Outage].into_iter().for_each(crash_everywhere_in);
}

#[test]
fn a_crash_before_the_acknowledgement_only_repeats_the_verdict() {
    for scene in [Scene::Plain, Scene::Failing, Scene::Refused] {
        crash_and_resume(&Pool::declared(), scene, Moment::BeforeAck);
    }
}

#[test]
fn a_job_that_kills_every_worker_is_lost_alone() {
    let (rig, bystander) = (Rig::new(), Sandbox::run(BUSYBOX, &[]));
    let (poison, innocent) = (rig.job(), job(&bystander.name, &rig.tree, "/app"));
    let poisons_upload = format!("{}/archive?path=%2F&", rig.sandbox.inspect("{{.Id}}"));
    rig.pool.publish(&poison);
    rig.pool.publish(&innocent);
    // The first two deaths hit both jobs. After that each runs alone, so only the poison is hit.
    for (request, uploads) in [(UPLOAD, 2); 2].into_iter().chain([(poisons_upload.as_str(), 1); 3])
    {
        rig.proxy.inject(request, Fault::HoldAfter(0));
        let doomed = Worker::start(&mut rig.worker_command(&[]));
        rig.proxy.wait_until_holding(uploads);
        drop(doomed);
        rig.proxy.cut_all();
        rig.proxy.wait_until_holding(0);
    }

    rig.proxy.mend();
    let _survivor = rig.worker(&[]);
    let verdict_of = |job| {
        wait_for("a verdict", || {
            rig.pool.status(job).map(|mut status| status["event"].take()).filter(Value::is_object)
        })
    };
    verdict_of(&poison).assert_failed("worker_lost", "removed");
    let spared = verdict_of(&innocent);
    assert_eq!((spared.kind(), &spared["data"]["attempt"]), ("succeeded", &json!(3)));
    assert!(!rig.sandbox.exists());
}
