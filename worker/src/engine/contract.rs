//! What the control path counts on in an engine. Each case runs against the fake and against Docker.

use std::{panic::AssertUnwindSafe, time::Duration};

use futures_util::{FutureExt, StreamExt, TryStreamExt};
use longshore_messages::Create;

use super::{
    ChangeKind, Command, ContainerSpec, Docker, Engine, EngineError, Output, Reason, State,
    fake::{Fake, IMAGE},
};

/// Gives `case` the spec of a container whose name is free.
async fn holds_for_both(case: impl AsyncFn(&dyn Engine, &ContainerSpec)) {
    #[allow(deprecated, reason = "ring is the one provider that this workspace builds")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let engines: [(_, Box<dyn Engine>); 2] = [
        ("the fake", Box::new(Fake::default())),
        ("Docker", Box::new(Docker::from_environment().unwrap())),
    ];
    for (which, engine) in engines {
        let mut spec = ContainerSpec::plain(
            &format!("longshore-test-{}", uuid::Uuid::new_v4()),
            &Create::new(IMAGE),
        );
        spec.own_labels.insert("case".into(), "contract".into());
        engine.ping().await.expect("run scripts/test, which provides an engine and its images");
        let running = tokio::time::timeout(Duration::from_secs(90), case(&*engine, &spec));
        let outcome = AssertUnwindSafe(running).catch_unwind().await;
        if let Some(left) = engine.inspect(&spec.name).await.unwrap() {
            engine.remove(&left.id).await.unwrap();
        }
        assert!(matches!(outcome, Ok(Ok(()))), "{which} breaks the contract");
    }
}

fn reason<T>(answer: Result<T, EngineError>) -> Option<Reason> {
    answer.err()?.reason().cloned()
}

fn script(text: &str) -> Command {
    Command { words: ["sh", "-c", text].map(str::to_owned).into(), ..Command::default() }
}

#[tokio::test]
async fn a_container_is_found_by_its_exact_name_or_twelve_digits_of_its_id() {
    holds_for_both(async |engine, spec| {
        let id = engine.create(spec).await.unwrap();
        for (asked, is_found) in [
            (&*spec.name, true),
            (&id, true),
            (&id[..12], true),
            (&id[..11], false),
            (&spec.name[..30], false),
        ] {
            let found = engine.inspect(asked).await.unwrap();
            assert_eq!(found.map(|it| it.id), is_found.then(|| id.clone()), "{asked}");
        }
        let (found, listed) =
            (engine.inspect(&id).await.unwrap().unwrap(), &engine.list().await.unwrap()[&id]);
        assert_eq!(
            (found.state, found.was_never_started, found.exit_code),
            (State::Stopped, true, None)
        );
        assert_eq!((found.label("case"), &*listed.labels["case"]), (Some("contract"), "contract"));
        assert_eq!((&listed.name, listed.has_exited()), (&spec.name, false));
    })
    .await;
}

#[tokio::test]
async fn a_name_has_one_holder_and_its_next_has_another_id() {
    holds_for_both(async |engine, spec| {
        let missing = ContainerSpec::plain(&spec.name, &Create::new("longshore-test/missing"));
        assert_eq!(reason(engine.create(&missing).await), Some(Reason::NotFound));
        let first = engine.create(spec).await.unwrap();
        assert_eq!(reason(engine.create(spec).await), Some(Reason::Conflict));
        assert!(engine.remove(&first).await.unwrap());
        assert_ne!(engine.create(spec).await.unwrap(), first);
        assert!(!engine.remove(&first).await.unwrap());
        assert!(
            engine.inspect(&first).await.unwrap().is_none()
                && !engine.list().await.unwrap().contains_key(&first)
        );
        assert_eq!(reason(engine.start(&first).await), Some(Reason::NotFound));
        assert_eq!(
            reason(engine.spawn(&first, script("echo a; exit 0")).await),
            Some(Reason::NotFound)
        );
    })
    .await;
}

#[tokio::test]
async fn a_command_runs_only_between_a_start_and_a_stop() {
    holds_for_both(async |engine, spec| {
        let id = engine.create(spec).await.unwrap();
        assert_eq!(
            reason(engine.spawn(&id, script("echo a; exit 0")).await),
            Some(Reason::Conflict)
        );
        let started = engine.start(&id).await.unwrap().unwrap();
        assert_eq!((started.state, started.was_never_started), (State::Running, false));
        assert!(!engine.start(&id).await.unwrap().unwrap().has_changed_since(&started));

        let process = engine.spawn(&id, script("echo word; exit 3")).await.unwrap();
        let output: Vec<_> = process.output.try_collect().await.unwrap();
        assert_eq!(
            (output, process.handle.wait().await.unwrap()),
            (vec![Output::Stdout("word\n".into())], Some(3))
        );

        let changes = engine.changes().await;
        engine.kill(&id).await.unwrap();
        changes
            .filter(|it| std::future::ready(it.id == id && it.kind == ChangeKind::Stopped))
            .next()
            .await;
        assert_eq!(engine.inspect(&id).await.unwrap().unwrap().exit_code, Some(137));
        assert!(engine.list().await.unwrap()[&id].has_exited());
        assert_eq!(
            reason(engine.spawn(&id, script("echo a; exit 0")).await),
            Some(Reason::Conflict)
        );
        assert_eq!(reason(engine.kill(&id).await), Some(Reason::Conflict));
        assert!(engine.start(&id).await.unwrap().unwrap().has_changed_since(&started));
    })
    .await;
}

#[tokio::test]
async fn every_change_is_told_in_its_order_with_the_name_and_the_labels() {
    holds_for_both(async |engine, spec| {
        use ChangeKind::*;
        let changes = engine.changes().await;
        let id = engine.create(spec).await.unwrap();
        engine.start(&id).await.unwrap();
        engine.remove(&id).await.unwrap();
        let own: Vec<_> =
            changes.filter(|it| std::future::ready(it.id == id)).take(4).collect().await;
        assert_eq!(
            Vec::from_iter(own.iter().map(|it| it.kind)),
            [Created, Started, Stopped, Removed]
        );
        assert!(own.iter().all(|it| it.name == spec.name && it.labels["case"] == "contract"));
    })
    .await;
}
