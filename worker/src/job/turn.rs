//! Whether a job may use its container and its sources now. If it may not, its run ends, so that
//! a job that waits holds no slot.

use std::time::Duration;

use longshore_messages::{ContainerRef, Job};
use tokio::time::sleep;

use super::{
    Company, Context, JobError, Record, Request, Wait, WaitReason,
    entry::{Entry, Rank},
    snapshots,
    watchdog::{self, Watchdog},
};
use crate::{
    ledger::{Durability, Tables},
    sandbox::{Cause, Sandbox, SandboxError, State},
    snapshot,
};

const BUSY_POLL: Duration = Duration::from_millis(15);
/// After this many deaths a job runs alone, so that its neighbours stop sharing the blame.
const DEATHS_BEFORE_ISOLATION: u32 = 2;

struct Turn<'t, 'a> {
    context: &'a Context,
    job: &'a Job,
    entry: &'t mut Entry<'a>,
}

/// Gives what the job has to wait for. If that is nothing, it has its place, or has locked its container.
pub(super) async fn take<'a>(
    context: &'a Context,
    job: &'a Job,
    entry: &mut Entry<'a>,
    watchdog: Watchdog<'_>,
    company: Company,
) -> Result<Option<Wait>, JobError> {
    let mut turn = Turn { context, job, entry };
    turn.reserve().await;
    if let Some(error) = turn.why_give_up().await {
        // The container is identified all the same, so that every failure can remove it.
        return Err(watchdog.guard_turn(turn.identify_for_failure()).await.err().unwrap_or(error));
    }
    // This comes first, so that a job which waits for a fetch asks the engine nothing.
    if let Some(wait) = context.filler.work_under_way(job, &turn.entry.record().pins) {
        return Ok(Some(wait));
    }
    if let Some(wait) = snapshots::await_preparer(context, turn.entry.record()).await? {
        return Ok(Some(wait));
    }
    let wait = match &job.create {
        Some(_) => watchdog.guard_turn(turn.claim_name_and_place()).await?,
        None => watchdog.guard_turn(turn.claim_container()).await?,
    };
    let record = turn.entry.record();
    let is_suspect = record.deaths() >= DEATHS_BEFORE_ISOLATION
        && record.attempts() < context.rules.max_attempts;
    let isolation =
        (is_suspect && company == Company::WithOthers).then(|| WaitReason::Isolation.on(&job.id));
    Ok(wait.or(isolation))
}

/// Makes other jobs wait for a `create` job that has to wait for a slot.
pub async fn reserve_name(context: &Context, request: &Request<'_>) {
    if let Ok(mut entry) = Entry::open(context, request).await
        && entry.record().attempts() == 0
    {
        Turn { context, job: request.job, entry: &mut entry }.reserve().await;
    }
}

/// Gives the first of the parked jobs a place. Says whether it may run now, with or without one.
pub async fn claim_place(context: &Context, request: &Request<'_>) -> bool {
    let job = request.job;
    let mut entry = match Entry::open(context, request).await {
        Ok(entry) if entry.record().waiting_for() == Some(WaitReason::Capacity) => entry,
        _ => return true,
    };
    let mut turn = Turn { context, job, entry: &mut entry };
    turn.reserve().await;
    turn.why_give_up().await.is_some() || turn.entry.take_place(Rank::First).await
}

impl Turn<'_, '_> {
    async fn reserve(&mut self) {
        let job = self.job;
        if job.create.is_none()
            || self.entry.own_sandbox().await.is_some_and(|it| it.is_unfinished())
        {
            return;
        }
        let reserving = |record: &mut Record, tables: &Tables<'_>| {
            // A job that is released has to say what has become of its container.
            if !tables.is_released(&job.id)? {
                record.forget_container();
                let id = job.create.as_ref().and_then(|create| create.snapshot.clone());
                id.as_ref().map(|id| snapshot::leases::take_into_use(tables, id)).transpose()?;
                tables.save_sandbox(
                    &Sandbox::reserve(&job.id, &job.container, tables.now).child_of(id),
                )?;
            }
            Ok(())
        };
        self.entry.transact(Durability::Cached, reserving).await;
    }

    async fn why_give_up(&self) -> Option<JobError> {
        let (record, limit) = (self.entry.record(), self.context.time_limit(self.job));
        if record.is_unreadable {
            return Some(JobError::Unreadable);
        }
        let deadline = self.job.deadline.map(Into::into);
        let unwanted = watchdog::why_unwanted(&self.context.ledger, &self.job.id, deadline).await;
        let unwanted = unwanted.or(snapshots::why_missing(self.context, self.job).await);
        let now = self.context.ledger.now();
        // Other jobs have time limits of their own, but a stray tar has none.
        unwanted.or(match record.waiting_for() {
            Some(WaitReason::Upload) if record.silence >= self.context.rules.stall_timeout => {
                Some(JobError::NotUploaded(
                    (record.silence != Duration::MAX).then_some(self.context.rules.stall_timeout),
                ))
            }
            Some(tar @ WaitReason::EarlierTransfer)
                if record.time_waiting_for(tar, now) >= limit =>
            {
                Some(JobError::StillBeingWritten(limit))
            }
            Some(reason)
                if reason.is_for_shared_work() && record.time_spent_on_others(now) >= limit =>
            {
                Some(JobError::WaitedTooLong(reason, limit))
            }
            _ => None,
        })
    }

    async fn claim_name_and_place(&mut self) -> Result<Option<Wait>, JobError> {
        let (context, job, record) = (self.context, self.job, self.entry.record());
        if self.is_being_created(&job.container).await {
            return Ok(Some(WaitReason::ContainerBeingCreated.on(&job.container)));
        }
        // Later on, the name may be taken by the job's own container.
        if record.attempts() == 0
            && record.outages() == 0
            && record.waiting_for() != Some(WaitReason::Capacity)
        {
            let made = context.ledger.read(|tables| tables.sandboxes_made_by(&job.id)).await;
            if matches!(&made[..], [only] if matches!(only.state(), State::Reserved | State::Placed))
            {
                context.containers.check_name_is_free(&job.container).await?;
            }
        }
        // A job that the pool will refuse need not wait for that, nor one that may find its snapshot.
        let needs_place = context.filler.check(job).is_ok() && !job.prepares();
        if !needs_place || self.entry.take_place(Rank::BehindTheParked).await {
            return Ok(None);
        }
        Ok(Some(WaitReason::Capacity.on(&job.id)))
    }

    async fn claim_container(&mut self) -> Result<Option<Wait>, JobError> {
        let container = match self.identify().await? {
            Ok(container) => container,
            Err(reason) => return Ok(Some(reason.on(&self.job.container))),
        };
        let ledger = &self.context.ledger;
        let is_locked = self.entry.lock_container().await;
        let reading = ledger.read(|tables| {
            Ok(tables.ending_sandbox_with(&container.id)?.or(tables.sandbox_with(&container.id)?))
        });
        let sandbox = reading.await;
        if let Some(ended) = sandbox.as_ref().filter(|sandbox| sandbox.state() == State::Ending) {
            let name = container.name;
            return Err(match (ended.cause(), ended.ended_by()) {
                (Some(Cause::Failed | Cause::LaterJobFailed), Some(job_id)) => {
                    SandboxError::BeingRemoved { name, job_id: job_id.to_owned() }.into()
                }
                _ => SandboxError::Ended(name).into(),
            });
        }
        // Otherwise one job after another could keep a container past its lease.
        let live = sandbox.filter(|sandbox| sandbox.state() == State::Live);
        let is_overdue =
            live.and_then(|live| live.lease_end()).is_some_and(|end| end <= ledger.now());
        let reason = if is_locked && !is_overdue {
            self.context
                .filler
                .is_being_written(&container)
                .await?
                .then_some(WaitReason::EarlierTransfer)
        } else if self.entry.record().waiting_for() == Some(WaitReason::EarlierTransfer) {
            // Jobs that wait for one tar take the lock in turns to look, which must not restart their clocks.
            Some(WaitReason::EarlierTransfer)
        } else {
            Some(WaitReason::ContainerBusy)
        };
        Ok(reason.map(|reason| reason.on(&self.job.container)))
    }

    /// The name is resolved once. From then on the job knows only the id, so a container that
    /// takes over the name is safe from it.
    async fn identify(&mut self) -> Result<Result<ContainerRef, WaitReason>, SandboxError> {
        if let Some(container) = &self.entry.record().container {
            return Ok(Ok(container.clone()));
        }
        // A retry of the job that creates it would delete our files.
        if self.is_being_created(&self.job.container).await {
            return Ok(Err(WaitReason::ContainerBeingCreated));
        }
        // The engine answers nothing about a container while it takes an upload for it.
        let busy_container = async {
            loop {
                sleep(BUSY_POLL).await;
                if let Some(container) = self.entry.busy_container().await {
                    return container;
                }
            }
        };
        let found = tokio::select! {
            biased;
            found = self.context.containers.identify(&self.job.container) => found,
            container = busy_container => Ok(self.context.containers.taken_on_trust(container)),
        };
        let waited = self
            .entry
            .record()
            .time_waiting_for(WaitReason::ContainerMissing, self.context.ledger.now());
        let found = match found {
            Err(SandboxError::NotFound(_)) if waited < self.context.rules.creator_grace => {
                return Ok(Err(WaitReason::ContainerMissing));
            }
            found => found?,
        };
        let container = found.container.clone();
        if self.is_being_created(&container.name).await {
            return Ok(Err(WaitReason::ContainerBeingCreated));
        }
        self.entry.note_container(found).await;
        Ok(Ok(container))
    }

    /// Its error is a better reason for the failure than the job has so far.
    async fn identify_for_failure(&mut self) -> Result<(), JobError> {
        if self.job.create.is_none() && self.identify().await? == Err(WaitReason::ContainerMissing)
        {
            return Err(SandboxError::NotFound(self.job.container.clone()).into());
        }
        Ok(())
    }

    /// Whether another job has the first claim to this name, and no verdict yet.
    async fn is_being_created(&self, name: &str) -> bool {
        let namesakes = self.context.ledger.read(|tables| tables.sandboxes_named(name)).await;
        namesakes
            .iter()
            .find(|it| it.is_unfinished())
            .is_some_and(|first| first.job_id() != self.job.id)
    }
}
