//! The parts of snapshots as the engine has them, and the producers who take, prepare and use them.

use std::{collections::BTreeMap, time::Duration};

use async_trait::async_trait;
use longshore_messages::{Create, ErrorCode, Event, Job, SetupCommand, Source};
use serde_json::json;
use tokio::time::sleep;

use super::{
    checker::Violation,
    host::Host,
    producer::{SETUP, TTL},
    schedule::Blow,
    tasks::OUTSIDE,
    world::{Sabotage, World},
};
use crate::{
    clock::Time,
    engine::{EngineError, fake::IMAGE},
    fill::{FillError, Journal, Note, Parent},
    outlet::Sender,
    serve::memory::Queue,
    snapshot::{Content, Snapshot, SnapshotError, Store},
};

const LEASE: Duration = Duration::from_secs(6);
/// Each snapshot takes one byte.
pub const MOST_BYTES: u64 = 2;

#[derive(Default)]
pub struct Parts {
    /// By the snapshot's id: the container that it was taken of, once all of it is there.
    pub made: BTreeMap<String, Option<String>>,
    /// When the pool removed each.
    pub removed_at: BTreeMap<String, Time>,
    /// The snapshot that each container was created from.
    pub children: BTreeMap<String, String>,
    /// The containers that are paused.
    pub paused: Vec<String>,
}

impl Host {
    pub async fn take(
        &self,
        snapshot: &Snapshot,
        parent: Parent,
        journal: &mut dyn Journal,
    ) -> Result<(), FillError> {
        let (world, id, container) = (&self.0, snapshot.id().to_owned(), parent.container.id);
        self.at_engine(|parts| parts.paused.push(container.clone())).await?;
        world.pause(300).await;
        let content = Content {
            create: parent.create,
            image_layers: [(id.clone(), 1)].into(),
            ..Content::default()
        };
        journal.admit(&content).await?;
        if world.is_lost() {
            let late = world.clone();
            world.tasks.spawn(OUTSIDE, async move {
                late.pause(3000).await;
                late.facts().parts.made.insert(id, None);
            });
            return Err(EngineError::Broken("the request is late".into()).into());
        }
        self.at_engine(|parts| parts.made.insert(id.clone(), None)).await?;
        self.resume(snapshot, &container).await?;
        journal.note(Note::Resumed).await;
        world.pause(300).await;
        let finish =
            |parts: &mut Parts| parts.made.get_mut(&id).map(|made| *made = Some(container));
        self.at_engine(finish).await?.ok_or(SnapshotError::Disturbed)?;
        journal.note(Note::Made(content.into())).await;
        Ok(())
    }

    async fn at_engine<T>(&self, request: impl FnOnce(&mut Parts) -> T) -> Result<T, EngineError> {
        self.call(async { Ok(request(&mut self.0.facts().parts)) }).await
    }

    /// For a container that has just been created from a snapshot.
    pub fn note_child(&self, container_id: &str, snapshot_id: &str) -> Result<(), SnapshotError> {
        let facts = &mut *self.0.facts();
        let made = facts
            .parts
            .made
            .get(snapshot_id)
            .ok_or(SnapshotError::Pruned(snapshot_id.to_owned()))?;
        facts
            .violations
            .extend(made.is_none().then(|| (Violation::HalfSnapshotUsed, snapshot_id.to_owned())));
        facts.parts.children.insert(container_id.to_owned(), snapshot_id.to_owned());
        Ok(())
    }
}

#[async_trait]
impl Store for Host {
    async fn is_whole(&self, snapshot: &Snapshot) -> Result<bool, EngineError> {
        self.at_engine(|parts| parts.made.contains_key(snapshot.id())).await
    }

    async fn resume(&self, _: &Snapshot, container_id: &str) -> Result<(), EngineError> {
        self.at_engine(|parts| parts.paused.retain(|id| id != container_id)).await
    }

    async fn discard(&self, snapshot: &Snapshot) -> Result<bool, EngineError> {
        let (world, id) = (&self.0, snapshot.id());
        let removing = async {
            world.note(format_args!("discard {id}"));
            let facts = &mut *world.facts();
            let is_there = |child: &String| {
                facts
                    .containers
                    .get(child)
                    .is_none_or(|it| it.removed_at.is_none() && !it.is_harmed)
            };
            if facts.parts.children.iter().any(|(child, parent)| parent == id && is_there(child)) {
                facts.violations.push((Violation::SnapshotLost, id.to_owned()));
            }
            if world.sabotage != Some(Sabotage::KeepParts) && facts.parts.made.remove(id).is_some()
            {
                facts.parts.removed_at.insert(id.to_owned(), world.now());
            }
            Ok(true)
        };
        self.call(removing).await
    }
}

/// What one producer has heard of its snapshot, and of the child that it has started from that.
pub struct Story {
    made: Event,
    child: Option<Event>,
}

/// It either prepares a snapshot, as others do too, or takes one of a sandbox of its own.
pub async fn live(world: &World, number: u64) -> Story {
    let creating = |role: &str, create| {
        let id = format!("job-{role}-{number}");
        Job::new(&id, &id).create(create).source(Source::copy("/tree", "/app")).ttl(TTL)
    };
    let mut job = creating("maker", Create::new(IMAGE));
    job.setup = SETUP.map(|script| SetupCommand::new([script, "0"])).into();
    world.pause(1500).await;
    if world.below(2) == 0 {
        ask(world, &job).await;
        job = Job::new(format!("job-taker-{number}"), &job.container);
    }
    let made = ask(world, &job.snapshot(Some(LEASE))).await;
    let Some(snapshot) = &made.data.snapshot_info else { return Story { made, child: None } };
    world.pause(8000).await;
    let child = creating("child", Create::from_snapshot(&snapshot.id)).ttl(2 * LEASE);
    Story { child: Some(ask(world, &child).await), made }
}

async fn ask(world: &World, job: &Job) -> Event {
    let sender = Sender { reply_to: Some(job.id.clone()), correlation_id: None };
    for glances in 0.. {
        if let Some(verdict) = world.facts().replies.get(&job.id) {
            return verdict.clone();
        } else if glances % 40 == 0 {
            world.queues.send(Queue::Jobs, &job.to_json().unwrap(), sender.clone());
        } else if glances % 8 == 0 {
            world.queues.send(
                Queue::Control,
                json!({"verdict": job.id}).to_string().as_bytes(),
                sender.clone(),
            );
        }
        assert!(glances < 2000, "{} has no verdict", job.id);
        sleep(Duration::from_millis(250)).await;
    }
    unreachable!()
}

/// What is still to go, or to be resumed.
pub fn leftovers(world: &World) -> Vec<(Violation, String)> {
    let facts = world.facts();
    let is_there = |id: &&String| {
        facts.containers.get(*id).is_none_or(|it| it.removed_at.is_none() && !it.is_harmed)
    };
    let paused =
        facts.parts.paused.iter().filter(is_there).map(|id| (Violation::LeftPaused, id.clone()));
    paused.chain(facts.parts.made.keys().map(|id| (Violation::SnapshotLeft, id.clone()))).collect()
}

pub fn judge(world: &World, stories: &[Story], blows: &[Blow]) -> Vec<(Violation, String)> {
    let (facts, mut found) = (world.facts(), Vec::new());
    let code = |event: &Event| event.data.error.as_ref().map(|error| error.code.clone());
    for Story { made, child } in stories {
        let mut report = |violation, applies: bool| {
            found.extend(applies.then(|| (violation, made.subject.clone())))
        };
        // The parent's lease may end while its job waits, and the pool may have no room.
        let is_fair =
            matches!(code(made), None | Some(ErrorCode::NoSpace | ErrorCode::ContainerNotFound));
        report(Violation::WrongVerdict, !is_fair && blows.is_empty());
        let (Some(snapshot), Some(child)) = (&made.data.snapshot_info, child) else { continue };
        let is_early = |at: &Time| *at < Time::from(snapshot.expires_at);
        let is_lost = facts.parts.removed_at.get(&snapshot.id).is_some_and(is_early)
            || (code(child) == Some(ErrorCode::SnapshotNotFound) && is_early(&child.time.into()));
        report(
            Violation::SnapshotLost,
            is_lost && !snapshot.prepared && !blows.contains(&Blow::PruneSnapshots),
        );
        let is_twin = |other: &Story| {
            other.made.data.snapshot_info.as_ref().is_some_and(|its| {
                let was_there =
                    facts.parts.removed_at.get(&its.id).is_none_or(|at| *at > made.time.into());
                its.prepared
                    && its.id != snapshot.id
                    && its.made_at <= snapshot.made_at
                    && was_there
                    && snapshot.made_at < its.expires_at
            })
        };
        report(
            Violation::PreparedTwice,
            snapshot.prepared && blows.is_empty() && stories.iter().any(is_twin),
        );
    }
    found
}
