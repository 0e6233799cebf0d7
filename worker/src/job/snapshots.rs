//! A job's dealings with snapshots in the ledger: the one that it starts from, and the one that it
//! makes, finds or waits for.

use longshore_messages::{ErrorCode, Job};
use ring::hmac;
use serde_json::Value;
use tokio::time::timeout;

use super::{
    Context, JobError, Record, Stage, Wait, WaitReason,
    entry::{Entry, Rank},
    identity,
};
use crate::{
    engine::Container,
    fill::{FillError, Parent},
    ledger::{Durability, Result, Tables},
    snapshot::{Cause, Content, Refusal, Snapshot, SnapshotError, State, leases},
};

/// What the snapshot that a job starts from consists of, if the pool still knows that.
pub(super) async fn content_for(context: &Context, job: &Job) -> Option<Content> {
    let id = job.create.as_ref()?.snapshot.as_ref()?;
    context.ledger.read(|tables| tables.snapshot(id)).await?.content().cloned()
}

/// The error for a job that starts from a snapshot which is not there.
pub(super) async fn why_missing(context: &Context, job: &Job) -> Option<JobError> {
    let id = job.create.as_ref()?.snapshot.as_ref()?;
    let found = context.ledger.read(|tables| tables.snapshot(id)).await;
    let pool = context.containers.pool().to_owned();
    let missing = FillError::from(SnapshotError::NotFound { id: id.clone(), pool });
    found.is_none_or(|snapshot| !snapshot.is_ready()).then(|| missing.into())
}

/// A job that has found another at its work waits for that, and shares the failure of its set-up.
pub(super) async fn await_preparer(
    context: &Context,
    record: &Record,
) -> Result<Option<Wait>, JobError> {
    let Some(job_id) = &record.preparer else { return Ok(None) };
    let reading =
        context.ledger.read(|tables| Ok((tables.snapshots_made_by(job_id)?, tables.job(job_id)?)));
    let (snapshots, preparer) = reading.await;
    if snapshots.iter().any(|snapshot| snapshot.state() == State::Making) {
        return Ok(Some(WaitReason::Preparation.on(job_id)));
    }
    let verdict = preparer.and_then(|preparer| match preparer.stage {
        Stage::Decided(data) => Some(data),
        _ => Some(preparer.verdict()?.data),
    });
    match verdict.and_then(|data| Some((data.error?, data.setup))) {
        Some((error, setup)) if error.code == ErrorCode::SetupFailed => {
            Err(JobError::PreparerFailed { error: Box::new(error), setup })
        }
        _ => Ok(None),
    }
}

/// Evicts prepared snapshots from a disk that has no room for `bytes`. Says whether there were any.
pub(super) async fn evict(context: &Context, bytes: u64) -> bool {
    let evicted =
        context.ledger.write(Durability::Flushed, |tables| leases::evict(tables, bytes)).await;
    for id in &evicted {
        let _ = context.snapshots.settle(id).await;
    }
    !evicted.is_empty()
}

/// Says whether a job that prepares has found its snapshot. If not, it is now the one to make it.
pub(super) async fn find_or_claim(entry: &mut Entry<'_>, inputs: Value) -> Result<bool, FillError> {
    let (context, job) = (entry.context, entry.job);
    let secret =
        hmac::Key::new(hmac::HMAC_SHA256, &context.ledger.read(|tables| tables.secret()).await);
    let key = hex::encode(hmac::sign(&secret, identity::preparation(job, inputs).as_bytes()));
    loop {
        let is_new = context.ledger.read(|tables| tables.prepared_snapshot(&key)).await.is_none();
        if is_new && !entry.take_place(Rank::BehindTheParked).await {
            return Err(SnapshotError::NoPlace.into());
        }
        let claiming = entry.transact(Durability::Cached, |record, tables| {
            match tables.prepared_snapshot(&key)? {
                None if is_new => begin(context, record, tables, Some(key.clone())).map(Some),
                None => Ok(None),
                Some(other) if other.state() == State::Making => {
                    record.preparer = Some(other.job_id().to_owned());
                    Ok(Some(other))
                }
                Some(found) if found.is_ready() => leases::take_into_use(tables, found.id()),
                Some(lost) => leases::end(tables, lost.id(), Cause::Lost).map(|()| None),
            }
        });
        match claiming.await {
            None => {}
            Some(found) if found.is_ready() && context.filler.is_whole(&found).await? => {
                entry.update(|record, _| record.snapshot = Some(found.id().to_owned())).await;
                return Ok(true);
            }
            Some(pruned) if pruned.is_ready() => entry.note_lost(pruned.id()).await,
            Some(own) if own.job_id() == job.id => return Ok(false),
            Some(_) => return Err(SnapshotError::BeingPrepared.into()),
        }
    }
}

/// Changes the snapshot that the job is making, unless that has ended.
pub(super) fn change(
    tables: &Tables<'_>,
    record: &Record,
    change: impl FnOnce(&mut Snapshot),
) -> Result<()> {
    let found = tables.snapshot(record.snapshot.as_deref().unwrap_or_default())?;
    let Some(mut snapshot) = found.filter(|it| it.state() == State::Making) else { return Ok(()) };
    change(&mut snapshot);
    tables.save_snapshot(&snapshot)
}

impl Entry<'_> {
    pub(super) async fn note_lost(&mut self, id: &str) {
        self.transact(Durability::Flushed, |_, tables| leases::end(tables, id, Cause::Lost)).await;
    }

    /// From here on, the reconciler sees to it that the container does not stay paused.
    pub(super) async fn begin_snapshot(
        &mut self,
        container: Container,
    ) -> Result<(Snapshot, Parent), SnapshotError> {
        let context = self.context;
        let beginning = self.transact(Durability::Flushed, |record, tables| {
            let Some(sandbox) = tables.sandbox_of(record)? else {
                return Ok(Err(Refusal::NotOwn.into()));
            };
            let create = match sandbox.heritage() {
                Ok(create) => create.clone(),
                Err(refusal) => return Ok(Err(refusal.into())),
            };
            let snapshot = match &record.snapshot {
                Some(claimed) => tables.snapshot(claimed)?,
                None => Some(begin(context, record, tables, None)?),
            };
            let Some(mut snapshot) = snapshot.filter(|it| it.state() == State::Making) else {
                return Ok(Err(SnapshotError::Disturbed));
            };
            snapshot.note_pausing(&container.id);
            let source = sandbox.snapshot().map(|id| tables.snapshot(id)).transpose()?.flatten();
            let began_with = source.and_then(|source| source.content().cloned());
            let parent = Parent { container: container.clone(), create, began_with };
            tables.save_snapshot(&snapshot).map(|()| Ok((snapshot, parent)))
        });
        beginning.await
    }

    /// Ends the snapshots that the job has left unfinished. If that can be done soon, their parts
    /// go, and their container runs on.
    pub(super) async fn abandon_snapshots(&mut self) {
        let (context, job) = (self.context, self.job);
        let unfinished = |tables: &Tables<'_>| {
            let mut made = tables.snapshots_made_by(&job.id)?;
            made.retain(|it| matches!(it.state(), State::Making | State::Ending));
            Ok(made)
        };
        if job.snapshot.is_none() {
            return;
        }
        let unfinished = context.ledger.read(unfinished).await;
        if !unfinished.is_empty() {
            context
                .ledger
                .write(Durability::Cached, |tables| leases::abandon(tables, &job.id))
                .await;
        }
        for snapshot in unfinished {
            let _ =
                timeout(context.removal_time(job), context.snapshots.settle(snapshot.id())).await;
        }
    }
}

fn begin(
    context: &Context,
    record: &mut Record,
    tables: &Tables<'_>,
    key: Option<String>,
) -> Result<Snapshot> {
    let id = format!("{:032x}.{}", fastrand::u128(..), context.containers.pool());
    let snapshot = Snapshot::begin(id, &record.job_id, key, tables.now);
    record.snapshot = Some(snapshot.id().to_owned());
    tables.save_snapshot(&snapshot).map(|()| snapshot)
}
