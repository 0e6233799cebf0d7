//! The real process is killed on both sides of every transition, and another takes over.
//!
//! The product has no switch for this. The test fences the worker in instead: a trigger in the
//! ledger refuses its next write, and relays hold back what it sends to the engine and the broker.
//! Nothing that it does after that can be seen, so killing it then is a crash at that very moment.

#[path = "../../../worker/src/lifecycle/transition.rs"]
mod transition;

use std::sync::{Arc, Mutex};

use lapin::{BasicProperties, types::FieldTable};
use longshore_tests::*;
use strum::IntoEnumIterator;

use self::transition::Transition;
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

/// This match has no wildcard, so a new transition does not compile until it has a scene.
fn scenes_that_reach(transition: Transition) -> (Scene, Option<Scene>) {
    use Scene::*;
    match transition {
        Transition::Reserved
        | Transition::Placed
        | Transition::Creating
        | Transition::Created
        | Transition::Filled => (Creating, None),
        Transition::Identified | Transition::Attempting | Transition::Sealed => {
            (Plain, Some(Failing))
        }
        Transition::Writing => (Plain, None),
        Transition::Executing => (Plain, Some(SettingUp)),
        Transition::Decided => (Plain, Some(Failing)),
        Transition::Resolved => (Cloning, None),
        Transition::Removed => (Failing, None),
        Transition::Retrying | Transition::Discarded => (Refused, None),
        Transition::Adopted => (Unanswered, None),
        Transition::Waiting => (Early, None),
        Transition::Refunded => (Outage, None),
        Transition::Swept => (Kept, None),
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Moment {
    /// All that leads up to the transition is done, but it is not recorded.
    Before(Transition),
    /// The transition is recorded, and nothing that follows it is done.
    After(Transition),
    /// The broker has what replaces the message, but not the acknowledgement.
    BeforeAck,
}

const CREATING: [&str; 2] = ["--allow-image", GNU];
/// A frame's length, and the class and method of `basic.ack`.
const ACK: [u8; 8] = [0, 0, 0, 13, 0, 60, 0, 80];

fn crash_everywhere_in(scenes: &[Scene]) {
    let pool = Pool::declared();
    for transition in Transition::iter() {
        let (first, second) = scenes_that_reach(transition);
        for scene in scenes.iter().filter(|&&scene| scene == first || Some(scene) == second) {
            crash_and_resume(&pool, *scene, Moment::Before(transition));
            crash_and_resume(&pool, *scene, Moment::After(transition));
        }
    }
}

fn crash_and_resume(pool: &Pool, scene: Scene, moment: Moment) {
    println!("{scene:?}: crash {moment:?}");
    let (tree, sandbox) = (Tree::small(), Sandbox::reserve());
    let (job, expected) = (stage(scene, &tree, &sandbox), tree.expected(0, 0));
    let recorded_stage = run_until(pool, scene, moment, &job);

    // Once the container is filled or the verdict fixed, a change to the source must not matter.
    let first_id = sandbox.exists().then(|| sandbox.inspect("{{.Id}}"));
    match scene {
        Scene::Early => sandbox.make(&["run", "-d"], GNU, &[]),
        Scene::Cloning => drop(tree.sh("echo later > README.md; git commit -qam later")),
        Scene::Failing if recorded_stage > 0 => drop(tree.directory("missing")),
        _ if recorded_stage > 0 => std::fs::remove_dir_all(tree.path()).unwrap(),
        _ => {}
    }
    let verdict = resume(pool, &job);
    match scene {
        Scene::Failing => verdict.assert_failed("source_not_found", "removed"),
        Scene::Unanswered => verdict.assert_failed("timeout", "removed"),
        Scene::Cloning => {
            let name = if matches!(moment, Moment::After(_)) { "HEAD~" } else { "HEAD" };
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
                assert_eq!(is_the_first, recorded_stage > 0);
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
    if let (Scene::Outage, Moment::After(_)) = (scene, moment) {
        assert_eq!(verdict["data"]["attempt"], 1);
    }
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

/// Kills a worker at this moment of the job. Gives the stage that the ledger then has for it.
fn run_until(pool: &Pool, scene: Scene, moment: Moment, job: &Value) -> u8 {
    let (engine, broker) = (Proxy::to_engine(&Engine::default()), Proxy::to_broker(&pool.url));
    let mut command = pool.worker_command(&CREATING);
    let doomed = Worker::ready(
        command.args(["--amqp-url", &broker.address]).env("DOCKER_HOST", &engine.address),
    );
    let (id, ledger) = (job.text("/id").to_owned(), pool.ledger());
    let refuse_writes = |condition: String| {
        let trigger = format!(
            "CREATE TRIGGER fence BEFORE INSERT ON jobs WHEN new.id = '{id}' AND {condition}
             BEGIN SELECT RAISE(ABORT, 'fenced in'); END"
        );
        ledger.execute_batch(&trigger).unwrap();
    };
    let has_come: Arc<dyn Fn() -> bool + Send + Sync> = match moment {
        Moment::Before(transition) => {
            refuse_writes(format!("new.transition = '{}'", <&str>::from(transition)));
            Arc::new(|| false)
        }
        Moment::After(transition) => {
            let name = <&str>::from(transition);
            let recorded =
                format!("SELECT 1 FROM jobs WHERE id = '{id}' AND transition = '{name}'");
            refuse_writes(format!("EXISTS ({recorded})"));
            let reader = Mutex::new(pool.ledger());
            Arc::new(move || reader.lock().unwrap().prepare(&recorded).unwrap().exists([]).unwrap())
        }
        Moment::BeforeAck => Arc::new(|| false),
    };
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
    ledger.execute_batch("DROP TRIGGER IF EXISTS fence").unwrap();
    ledger
        .query_row("SELECT coalesce(max(stage), 0) FROM jobs WHERE id = ?", [&id], |row| row.get(0))
        .unwrap()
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
    let unsettled =
        "SELECT 1 FROM holdings WHERE duty = 'owed' OR kind NOT IN ('container', 'creation')";
    wait_until("the sweep", || !pool.ledger().prepare(unsettled).unwrap().exists([]).unwrap());
    pool.assert_drained(worker);
    while let Some(again) = pool.amqp.take(&pool.queue("results")) {
        assert_eq!(again.data, verdict);
    }
    assert_eq!(repeated, serde_json::from_slice::<Value>(&verdict).unwrap());
    repeated
}

#[test]
fn a_good_job_succeeds_and_once_filled_is_left_alone() {
    crash_everywhere_in(&[Scene::Plain, Scene::Cloning]);
}

#[test]
fn a_failing_job_fails_and_loses_its_container() {
    crash_everywhere_in(&[Scene::Failing]);
}

#[test]
fn a_creating_job_ends_with_one_running_container() {
    crash_everywhere_in(&[Scene::Creating, Scene::Refused]);
}

#[test]
fn in_the_container_that_succeeds_each_set_up_command_has_run_once() {
    crash_everywhere_in(&[Scene::SettingUp]);
    let pool = Pool::declared();
    for moment in [Moment::Before(Transition::Decided), Moment::Before(Transition::Sealed)] {
        crash_and_resume(&pool, Scene::SettingUp, moment);
    }
}

#[test]
fn a_job_that_waits_or_leaves_something_behind_is_seen_through() {
    crash_everywhere_in(&[Scene::Unanswered, Scene::Early, Scene::Outage, Scene::Kept]);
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
