//! A job's verdict, and what it does to the job's sandbox. The two are one transaction, so that no
//! crash can part them.

use longshore_messages::{Compensation, EventData, EventKind, Job, OnFailure};

use super::{
    Context, JobError, Record, Stage, WaitReason, entry::ending_sandboxes, report, watchdog,
};
use crate::{
    ledger::{Durability, Key, Parked, Result, Tables},
    outlet::Novelty,
    sandbox::{Cause, SandboxError, State, leases},
    snapshot,
    telemetry::Timings,
};

pub(super) fn turn_to_failure(data: &mut EventData, error: &JobError, compensation: Compensation) {
    (data.sources, data.endpoints) = (None, None);
    (data.error, data.compensation) = (Some(error.to_wire()), Some(compensation));
}

/// What the verdict says if the job turns out to have nothing to remove.
pub(super) fn without_removal(job: &Job, record: &Record, error: &JobError) -> Compensation {
    use SandboxError::{BeingRemoved, Ended, NameTaken, NotFound};
    match error.about_sandbox() {
        Some(NotFound(_) | BeingRemoved { .. } | Ended(_)) => Compensation::Absent,
        Some(NameTaken(_)) => Compensation::Kept,
        _ if job.create.is_some() && record.container.is_none() => Compensation::Absent,
        _ => Compensation::Kept,
    }
}

/// Seals the verdict at once, unless a container has to be removed first.
pub(super) fn decide(
    context: &Context,
    job: &Job,
    record: &mut Record,
    tables: &Tables<'_>,
    mut data: EventData,
) -> Result<()> {
    record.end_attempt();
    let is_released = tables.is_released(&job.id)?;
    if is_released {
        let compensation = data.compensation.clone().unwrap_or(Compensation::Kept);
        turn_to_failure(&mut data, &JobError::Released, compensation);
    }
    if let Some(id) = record.snapshot.as_deref().filter(|_| data.error.is_none())
        && !snapshot::leases::grant(tables, (job, id), context.rules.terms, &mut data)?
    {
        // The snapshot has gone meanwhile, so the job begins again.
        return Ok(());
    }
    // The jobs that wait for this one must find its verdict as soon as they stop waiting.
    snapshot::leases::abandon(tables, &job.id)?;
    let cause = match &data.error {
        None if job.prepares() => Cause::Prepared,
        Some(_) if is_released => Cause::Requested,
        Some(_) if removes_on_failure(job, record, tables)? => Cause::Failed,
        _ => return seal(context, job, record, tables, data),
    };
    let ended = leases::end(tables, record, cause)?;
    let must_wait = !ending_sandboxes(tables, record)?.is_empty();
    if must_wait || ended.is_some_and(|sandbox| sandbox.container().is_some()) {
        data.compensation = Some(Compensation::Pending);
    }
    if must_wait {
        record.stage = Stage::Decided(data);
        return Ok(());
    }
    seal(context, job, record, tables, data)
}

fn removes_on_failure(job: &Job, record: &Record, tables: &Tables<'_>) -> Result<bool> {
    let sandbox = tables.sandbox_of(record)?;
    Ok(match (job.on_failure, &job.create) {
        // A container that the job never heard of, or has lost, is of no use to anyone.
        (_, Some(_)) if sandbox.as_ref().is_none_or(|it| it.state() != State::Preparing) => true,
        (Some(on_failure), _) => on_failure == OnFailure::Remove,
        (None, Some(_)) => true,
        // A snapshot only reads its sandbox.
        (None, None) if job.sources.is_empty() => false,
        // A slip in a job must not cost a person a container that has nothing to do with us.
        (None, None) if record.is_strangers => false,
        // A container with a running lease cannot leak.
        (None, None) => {
            sandbox.is_none_or(|it| it.state() != State::Live || it.lease_end().is_none())
        }
    })
}

/// Fixes the event. A success whose sandbox has gone meanwhile begins again instead.
pub(super) fn seal(
    context: &Context,
    job: &Job,
    record: &mut Record,
    tables: &Tables<'_>,
    mut data: EventData,
) -> Result<()> {
    let sandbox = tables.sandbox_of(record)?;
    let is_lost = sandbox.as_ref().is_some_and(|sandbox| {
        sandbox.cause().is_some() && (job.create.is_some() || sandbox.state() == State::Gone)
    });
    match data.compensation {
        None if is_lost && data.snapshot_info.is_none() => {
            record.stage = Stage::Attempting;
            return Ok(());
        }
        None | Some(Compensation::Kept) if !is_lost => {
            if let Some(lease) = leases::grant(tables, job, record, context.rules.terms)? {
                lease.add_to(&mut data);
            }
        }
        Some(Compensation::Pending) => {
            let left = ending_sandboxes(tables, record)?.pop();
            let container = record
                .container
                .clone()
                .or(left.as_ref().or(sandbox.as_ref()).and_then(|it| it.container()));
            data.compensation = Some(match (left, &container) {
                (Some(_), _) => Compensation::Pending,
                (None, Some(_)) => Compensation::Removed,
                (None, None) => Compensation::Absent,
            });
            data.container = container;
        }
        _ => {}
    }
    data.compensation.take_if(|_| data.error.is_none());
    let kind = if data.error.is_some() { EventKind::Failed } else { EventKind::Succeeded };
    record.stage = Stage::Sealed(context.reporter.event(&kind, data).to_json());
    Ok(())
}

/// The verdict for a parked message, which is not in hand. It is reached now for a job that is no
/// longer wanted, and has touched nothing. `None` if there is none yet.
pub async fn conclude_parked(context: &Context, parked: &Parked) -> Option<(Vec<u8>, Novelty)> {
    let Context { ledger, reporter, .. } = context;
    let job_lock = ledger.lock(Key::Job(&parked.job_id)).await;
    let record = ledger.read(|tables| tables.job(&parked.job_id)).await?;
    if let Stage::Sealed(event) = record.stage {
        return Some((event, Novelty::Repeated));
    }
    let _job_lock = job_lock.filter(|_| record.waiting_for() == Some(WaitReason::Capacity))?;
    let error = match watchdog::why_unwanted(ledger, &parked.job_id, parked.deadline).await? {
        JobError::Expired(deadline) => JobError::ExpiredWithoutPlace(deadline),
        error => error,
    };
    let sealing = ledger.write(Durability::Flushed, |tables| {
        let mut record = record.clone();
        record.begin_attempt(tables.now);
        record.end_attempt();
        let mut data = reporter.about(&parked.job_id, parked.metadata.as_ref(), record.attempts());
        (data.duration_ms, data.warnings) = (Some(0), Some(Vec::new()));
        let error = if tables.is_released(&parked.job_id)? { &JobError::Released } else { &error };
        turn_to_failure(&mut data, error, Compensation::Absent);
        leases::end(tables, &record, Cause::Failed)?;
        let event = reporter.event(&EventKind::Failed, data).to_json();
        record.stage = Stage::Sealed(event.clone());
        tables.save_job(&mut record).map(|()| (record, event))
    });
    let (record, event) = sealing.await;
    report::verdict(&record, None, &Timings::default());
    Some((event, Novelty::New))
}
