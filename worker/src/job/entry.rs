//! A job's entry in the ledger, while this process holds its lock: its record and its sandbox.
//!
//! Each change is stored before anything depends on it.

use std::{collections::BTreeMap, time::Duration};

use async_trait::async_trait;
use longshore_messages::{ContainerRef, Job};
use serde_json::Value;
use tokio::time::sleep;

use super::{
    Context, Outcome, Record, Request, WaitReason,
    identity::{self, Detail},
    snapshots,
};
use crate::{
    clock::Time,
    engine::{Container, ContainerSpec, EngineError},
    file_lock::Guard,
    fill::{FillError, Journal, Note},
    ledger::{Durability, Key, Result, Tables, Use},
    sandbox::{Identified, Sandbox, SandboxError, State},
    snapshot::{self, Content, Snapshot, SnapshotError},
    source::origin::Pin,
};

const LOCK_POLL: Duration = Duration::from_millis(10);
/// How long a removal waits for another job to let go of the container. Most jobs are small.
pub(super) const REMOVAL_PATIENCE: Duration = Duration::from_millis(500);

/// Where a job stands among those that want a place.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rank {
    First,
    BehindTheParked,
}

pub(super) struct Entry<'a> {
    pub(super) context: &'a Context,
    pub(super) job: &'a Job,
    record: Record,
    _job_lock: Guard,
    container_lock: Option<Guard>,
}

impl<'a> Entry<'a> {
    pub async fn open(context: &'a Context, request: &Request<'a>) -> Result<Self, Outcome> {
        let (ledger, job) = (&context.ledger, request.job);
        let lock = ledger.lock(Key::Job(&job.id)).await;
        let _job_lock = lock.ok_or_else(|| Outcome::Waiting(WaitReason::Duplicate.on(&job.id)))?;
        let record = match ledger.read(|tables| tables.job(&job.id)).await {
            Some(record) if !identity::matches(job, &record.fingerprint) => {
                return Err(Outcome::IdConflict);
            }
            Some(record) => record,
            None => {
                let mut new = Record::new(
                    &job.id,
                    identity::fingerprint(job, Detail::Usual),
                    &request.digest,
                );
                new.program = ledger.program().map(str::to_owned);
                new
            }
        };
        Ok(Self { context, job, record, _job_lock, container_lock: None })
    }

    pub fn record(&self) -> &Record {
        &self.record
    }

    /// The sandbox of a `create` job, in whatever state.
    pub async fn own_sandbox(&self) -> Option<Sandbox> {
        self.job.create.as_ref()?;
        self.context.ledger.read(|tables| tables.sandbox_of(&self.record)).await
    }

    /// Whether a `create` job's sandbox has been ended under it.
    pub async fn has_lost_sandbox(&self) -> bool {
        self.own_sandbox().await.is_some_and(|sandbox| sandbox.cause().is_some())
    }

    pub async fn update(&mut self, change: impl Fn(&mut Record, Time)) {
        let changing = |record: &mut Record, tables: &Tables<'_>| {
            change(record, tables.now);
            Ok(())
        };
        self.transact(Durability::Cached, changing).await;
    }

    /// If a cancel cuts this write short, the verdict's write stores the container, and so can remove it.
    pub async fn note_container(&mut self, found: Identified) {
        (self.record.container, self.record.is_strangers) =
            (Some(found.container), !found.has_opted_in);
        self.update(|_, _| {}).await;
    }

    /// Changes the record and anything else in one transaction, which also shows that the job is alive.
    pub async fn transact<T>(
        &mut self,
        durability: Durability,
        change: impl Fn(&mut Record, &Tables<'_>) -> Result<T>,
    ) -> T {
        let writing = self.context.ledger.write(durability, |tables| {
            let mut record = self.record.clone();
            let result = change(&mut record, tables)?;
            if self.job.create.is_some() {
                change_sandbox(tables, &record, |sandbox| {
                    sandbox.hold(self.give_up_at(tables.now), tables.now)
                })?;
            }
            tables.save_job(&mut record).map(|()| (record, result))
        });
        let result;
        (self.record, result) = writing.await;
        result
    }

    /// An unfinished job keeps its container for no longer than a finished one would, or than it may work.
    fn give_up_at(&self, now: Time) -> Time {
        let ttl = self.context.rules.terms.ttl_for(self.job).unwrap_or(Duration::MAX);
        let end = now + ttl.min(self.context.time_limit(self.job));
        self.job.deadline.map_or(end, |deadline| end.min(deadline.into()))
    }

    /// Says whether the job has a place now.
    pub async fn take_place(&mut self, rank: Rank) -> bool {
        if self.own_sandbox().await.is_none_or(|sandbox| sandbox.state() != State::Reserved) {
            return true;
        }
        let (limit, job) = (self.context.rules.max_sandboxes, self.job);
        let has_room = |tables: &Tables<'_>| {
            let Some(limit) = limit else { return Ok(true) };
            let is_behind = rank == Rank::BehindTheParked && tables.is_other_parked(&job.id)?;
            Ok(!is_behind && tables.places_taken()? < limit)
        };
        let taking = |record: &mut Record, tables: &Tables<'_>| {
            Ok(has_room(tables)?
                && change_sandbox(tables, record, Sandbox::take_place).map(|_| true)?)
        };
        // A look first, so that a full pool is not locked for writing in vain.
        self.context.ledger.read(has_room).await && self.transact(Durability::Cached, taking).await
    }

    /// Jobs on one container run one at a time. Says whether this job may go on.
    pub async fn lock_container(&mut self) -> bool {
        let Some(container) = &self.record.container else { return true };
        if self.container_lock.is_none() {
            self.container_lock = self.context.ledger.lock(Key::Container(&container.id)).await;
        }
        self.container_lock.is_some()
    }

    pub fn unlock_container(&mut self) {
        self.container_lock = None;
    }

    /// The container with this name, or whose id begins so, if a job has it locked right now.
    pub async fn busy_container(&self) -> Option<ContainerRef> {
        let ledger = &self.context.ledger;
        let known =
            ledger.read(|tables| tables.containers_of_unfinished_jobs(&self.job.container)).await;
        known
            .into_iter()
            .find(|it| ledger.locks().use_of(Key::Container(&it.id), ledger.now()) != Use::Free)
    }
}

/// Changes the job's sandbox, if it has one that is unfinished.
pub(super) fn change_sandbox<T>(
    tables: &Tables<'_>,
    record: &Record,
    change: impl FnOnce(&mut Sandbox) -> T,
) -> Result<Option<T>> {
    let Some(mut sandbox) = tables.sandbox_of(record)?.filter(Sandbox::is_unfinished) else {
        return Ok(None);
    };
    let result = change(&mut sandbox);
    tables.save_sandbox(&sandbox).map(|_| Some(result))
}

#[async_trait]
impl Journal for Entry<'_> {
    fn pins(&self) -> &BTreeMap<usize, Pin> {
        &self.record.pins
    }

    fn has_made(&self, directory: &str) -> Option<bool> {
        self.record.written.get(directory).copied()
    }

    fn container_lock(&self) -> Guard {
        self.container_lock.clone().unwrap_or_default()
    }

    async fn note(&mut self, note: Note) {
        let job = self.job;
        self.transact(Durability::Cached, |record, tables| {
            match note.clone() {
                Note::Resolved { source_index, pin } => drop(record.pins.insert(source_index, pin)),
                Note::NamedFile => record.fingerprint = identity::fingerprint(job, Detail::Slashes),
                Note::Writing { directory, is_running, unkept_mount } => {
                    record.written.extend(directory);
                    record.saw_running |= is_running;
                    if let Some(path) = unkept_mount
                        && let Some(mut sandbox) = tables.sandbox_of(record)?
                    {
                        sandbox.note_copy_into(&path);
                        tables.save_sandbox(&sandbox)?;
                    }
                }
                Note::Resumed => snapshots::change(tables, record, Snapshot::note_resumed)?,
                Note::Made(content) => {
                    snapshots::change(tables, record, |it| it.note_content(*content))?;
                }
            }
            Ok(())
        })
        .await;
    }

    async fn find_or_claim(&mut self, inputs: Value) -> Result<bool, FillError> {
        snapshots::find_or_claim(self, inputs).await
    }

    async fn admit(&mut self, content: &Content) -> Result<(), SnapshotError> {
        let limit = self.context.rules.snapshot_bytes;
        let admitting = self.transact(Durability::Flushed, |record, tables| {
            let id = record.snapshot.as_deref().unwrap_or_default();
            snapshot::leases::admit(tables, id, content, limit)
        });
        admitting.await
    }

    async fn create(&mut self, spec: &ContainerSpec) -> Result<Container, SandboxError> {
        let (containers, abandoned) =
            (&self.context.containers, || SandboxError::Abandoned(spec.name.clone()));
        // After a power cut, only this write would tell of the container.
        let requesting = self.transact(Durability::Flushed, |record, tables| {
            change_sandbox(tables, record, |sandbox| {
                sandbox.request(&spec.create).then_some(sandbox.row())
            })
        });
        let row = requesting.await.flatten().ok_or_else(abandoned)?;
        let container = match containers.create(&self.job.id, spec).await {
            Err(refusal @ (SandboxError::ImageMissing(_) | SandboxError::NameTaken(_))) => {
                self.transact(Durability::Cached, |record, tables| {
                    change_sandbox(tables, record, Sandbox::note_refused)
                })
                .await;
                return Err(refusal);
            }
            created => created?,
        };
        let noting = self.transact(Durability::Cached, |record, tables| {
            let Some(mut sandbox) = tables.sandbox(row)? else { return Ok(false) };
            sandbox.note_created(&container.id, tables.now);
            record.container = Some(container.clone());
            tables.save_sandbox(&sandbox).map(|_| sandbox.is_unfinished())
        });
        if !noting.await {
            return Err(abandoned());
        }
        // The pool's jobs wait for the reserved name, so only one of another pool can hold the lock.
        while !self.lock_container().await {
            sleep(LOCK_POLL).await;
        }
        containers.inspect(&container).await
    }

    async fn discard(&mut self) -> Result<(), SandboxError> {
        let Some(sandbox) = self.own_sandbox().await else { return Ok(()) };
        if matches!(sandbox.state(), State::Requested | State::Preparing) {
            self.unlock_container();
            self.transact(Durability::Flushed, |record, tables| {
                if let Some(successor) = change_sandbox(tables, record, Sandbox::replace)? {
                    record.forget_container();
                    tables.save_sandbox(&successor)?;
                }
                Ok(())
            })
            .await;
        }
        for earlier in self.ending_sandboxes().await {
            self.context.reconciler.settle(earlier.row(), REMOVAL_PATIENCE).await?;
        }
        match self.ending_sandboxes().await.is_empty() {
            true => Ok(()),
            false => Err(EngineError::Broken(
                "the container of an earlier attempt is still in use".into(),
            )
            .into()),
        }
    }
}

impl Entry<'_> {
    /// The job's sandboxes that are still to be removed.
    pub async fn ending_sandboxes(&self) -> Vec<Sandbox> {
        self.context.ledger.read(|tables| ending_sandboxes(tables, &self.record)).await
    }
}

pub(super) fn ending_sandboxes(tables: &Tables<'_>, record: &Record) -> Result<Vec<Sandbox>> {
    let mut sandboxes = tables.sandboxes_made_by(&record.job_id)?;
    sandboxes.extend(tables.sandbox_of(record)?.filter(|its| !sandboxes.contains(its)));
    sandboxes.retain(|sandbox| sandbox.state() == State::Ending);
    Ok(sandboxes)
}
