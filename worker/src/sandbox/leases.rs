//! What a verdict, a renewal and a release do to a sandbox. Each is a part of one transaction.

use std::time::Duration;

use longshore_messages::{EventData, Job, Warning, WarningCode};

use super::{Cause, Sandbox, State};
use crate::{
    clock::Time,
    job::Record,
    ledger::{Result, Tables},
    outlet::Reporter,
};

/// The operator's rules for the containers that the pool creates.
#[derive(Clone, Copy, Debug, Default)]
pub struct Terms {
    pub default_ttl: Option<Duration>,
    pub max_ttl: Option<Duration>,
}

/// When a container ends.
#[derive(Clone, Copy, Debug)]
pub struct Lease {
    end: Time,
    /// Whether more was asked for than the pool gives.
    is_shortened: bool,
}

/// Whether a renewal may make a lease end sooner.
#[derive(Clone, Copy, PartialEq)]
pub enum Renewal {
    Exact,
    /// It is delivered again, and so may be older than one that has been noted since.
    AtLeast,
}

impl Terms {
    /// The lease that a job asks for, or gets without asking.
    pub fn ttl_for(self, job: &Job) -> Option<Duration> {
        let default = self.default_ttl.or(self.max_ttl).filter(|_| job.create.is_some());
        job.ttl_secs.map(Duration::from_secs).or(default)
    }

    pub fn warning() -> Warning {
        let message =
            "the lease was cut down to the longest that this pool gives; renew it before it ends";
        Warning::new(WarningCode::TtlShortened, message, "/")
    }

    fn lease(self, wanted: Time, is_own: bool, now: Time) -> Lease {
        let latest = self.max_ttl.filter(|_| is_own).map(|ttl| now + ttl);
        let end = latest.map_or(wanted, |latest| latest.min(wanted));
        Lease { end, is_shortened: end < wanted }
    }
}

impl Lease {
    pub fn add_to(self, data: &mut EventData) {
        data.expires_at = Some(self.end.into());
        if self.is_shortened {
            data.warnings.get_or_insert_default().push(Terms::warning());
        }
    }
}

/// Lets the container of a job that has its verdict live on. A verdict never shortens a lease, so
/// that what an earlier one said stays true.
pub fn grant(
    tables: &Tables<'_>,
    job: &Job,
    record: &Record,
    terms: Terms,
) -> Result<Option<Lease>> {
    let Some(container) = &record.container else { return Ok(None) };
    let own_end = terms.ttl_for(job).map(|ttl| tables.now + ttl);
    let early =
        tables.early_renewal(&job.id)?.filter(|(_, is_promised)| *is_promised || own_end.is_some());
    let wanted = own_end.max(early.map(|(end, _)| end));
    let mut sandbox = match tables.sandbox_with(&container.id)? {
        Some(sandbox) if sandbox.state() != State::Gone => sandbox,
        _ if wanted.is_none() && job.create.is_none() => return Ok(None),
        _ => Sandbox::found(&job.id, container, tables.now),
    };
    if job.create.is_some() {
        sandbox.go_live();
    }
    let lease = wanted.map(|wanted| terms.lease(wanted, sandbox.is_own(), tables.now));
    if let Some(lease) = lease.filter(|lease| Some(lease.end) > sandbox.lease_end()) {
        sandbox.set_lease(lease.end, &job.id);
    }
    tables.save_sandbox(&sandbox)?;
    let is_shortened = lease.is_some_and(|lease| lease.is_shortened);
    Ok(sandbox.lease_end().map(|end| Lease { end, is_shortened }))
}

/// `None` if the job is unknown or released, or has no container any more.
pub fn renew(
    tables: &Tables<'_>,
    job_id: &str,
    (ttl, renewal): (Duration, Renewal),
    terms: Terms,
) -> Result<Option<Lease>> {
    if tables.is_released(job_id)? {
        return Ok(None);
    }
    let now = tables.now;
    let outlasting = |end: Time, known: Option<Time>| {
        end.max(known.filter(|_| renewal == Renewal::AtLeast).unwrap_or(end))
    };
    let keep_for_verdict = |end: Time, is_promised: bool| {
        let known = tables.early_renewal(job_id)?.map(|(end, _)| end);
        tables.note_early_renewal(job_id, outlasting(end, known), is_promised)
    };
    // The renewal may have overtaken its job.
    let Some(record) = tables.job(job_id)? else {
        return keep_for_verdict(now + ttl, false).map(|()| None);
    };
    let sandbox = tables.sandbox_of(&record)?;
    let lease = terms.lease(now + ttl, sandbox.as_ref().is_some_and(Sandbox::is_own), now);
    if !record.is_sealed() {
        keep_for_verdict(lease.end, true)?;
        // A lease begins with a verdict. The container may have one from an earlier job's.
        if sandbox.as_ref().is_none_or(|sandbox| sandbox.job_id() == job_id) {
            return Ok(Some(lease));
        }
    }
    let sandbox = sandbox_to_change(tables, &record, sandbox);
    let Some(mut sandbox) = sandbox.filter(|sandbox| sandbox.state() == State::Live) else {
        return Ok(None);
    };
    let end = outlasting(lease.end, sandbox.lease_end());
    if Some(end) != sandbox.lease_end() {
        sandbox.set_lease(end, job_id);
    }
    tables.save_sandbox(&sandbox).map(|_| Some(Lease { end, ..lease }))
}

/// A cancelled job creates nothing more, and its message may never come back to say so.
pub fn cancel(tables: &Tables<'_>, job_id: &str) -> Result<()> {
    tables.note_cancel(job_id)?;
    if let Some(mut placed) =
        tables.sandboxes_made_by(job_id)?.pop().filter(|it| it.state() == State::Placed)
    {
        placed.hold(tables.now, tables.now);
        tables.save_sandbox(&placed)?;
    }
    Ok(())
}

/// Cancels the job, and ends the sandbox that it has now. The job ends a later one itself.
pub fn release(tables: &Tables<'_>, job_id: &str) -> Result<Option<Sandbox>> {
    tables.note_release(job_id)?;
    tables.job(job_id)?.map_or(Ok(None), |record| end(tables, &record, Cause::Requested))
}

/// Cancels a program's jobs, and ends its sandboxes that are unfinished or leased. Gives those.
pub fn end_program(tables: &Tables<'_>, program: &str) -> Result<Vec<Sandbox>> {
    tables.unfinished_jobs_of(program)?.iter().try_for_each(|job_id| tables.note_cancel(job_id))?;
    for mut sandbox in tables.sandboxes_of_program(program)? {
        sandbox.end_with_program();
        tables.save_sandbox(&sandbox)?;
    }
    tables.sandboxes_of_program(program)
}

/// Ends a job's sandbox, if it has one or has found a container.
pub fn end(tables: &Tables<'_>, record: &Record, cause: Cause) -> Result<Option<Sandbox>> {
    let Some(mut sandbox) = sandbox_to_change(tables, record, tables.sandbox_of(record)?) else {
        return Ok(None);
    };
    let was_live = sandbox.state() == State::Live && sandbox.row() != 0;
    let cause = if cause == Cause::Failed && was_live { Cause::LaterJobFailed } else { cause };
    sandbox.end(cause, Some(&record.job_id));
    let row = tables.save_sandbox(&sandbox)?;
    Ok(Some(sandbox.in_row(row)))
}

/// A container that the pool has only written to gets its row now.
fn sandbox_to_change(
    tables: &Tables<'_>,
    record: &Record,
    known: Option<Sandbox>,
) -> Option<Sandbox> {
    let found = || Some(Sandbox::found(&record.job_id, record.container.as_ref()?, tables.now));
    known.filter(|known| known.state() != State::Gone || known.cause().is_some()).or_else(found)
}

/// The data of an event that says how a job's sandbox stands.
pub fn describe(
    reporter: &Reporter,
    job_id: &str,
    record: Option<&Record>,
    sandbox: Option<&Sandbox>,
) -> EventData {
    let metadata = record.and_then(|record| record.verdict()?.data.metadata);
    let mut data = reporter.about(job_id, metadata.as_ref(), record.map_or(0, Record::attempts));
    data.container =
        record.and_then(|record| record.container.clone()).or_else(|| sandbox?.container());
    match sandbox.filter(|sandbox| !sandbox.is_unfinished()) {
        Some(live) if live.state() == State::Live => {
            data.expires_at = live.lease_end().map(Into::into);
            data.warnings = live.exit_code().map(|code| {
                let message = format!("the container has stopped with exit code {code}; its files stay until it is released");
                let mut warning = Warning::new(WarningCode::ContainerExited, message, "/");
                warning.exit_code = Some(code);
                vec![warning]
            });
        }
        Some(ended) => {
            (data.reason, data.compensation) = (ended.release_reason(), Some(ended.compensation()))
        }
        None => {}
    }
    data
}
