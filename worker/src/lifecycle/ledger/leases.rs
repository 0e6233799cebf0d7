//! A container's lease, from its grant to the container's end. No job's lock is needed here, since
//! each change is one transaction. A row only moves forward:
//!
//! ```text
//! leased, or not yet -> has a reason to end -> has an outcome
//! ```

use std::time::{Duration, SystemTime};

use longshore_messages::{Compensation, ContainerRef, ReleaseReason};

use super::{Ledger, LedgerError, Sandbox, milliseconds, now, time, time_until};
use crate::lifecycle::{Record, Stage};

/// A lease counts as overdue this long after its end.
const OVERDUE_MS: i64 = 2000;

/// The operator's rules for the containers that the pool creates.
#[derive(Clone, Copy, Debug, Default)]
pub struct Terms {
    pub default_ttl: Option<Duration>,
    pub max_ttl: Option<Duration>,
}

/// When a container ends.
#[derive(Clone, Copy, Debug)]
pub struct Lease {
    pub expires_at: SystemTime,
    /// Whether more was asked for than the pool gives.
    pub is_shortened: bool,
}

impl Terms {
    fn lease(self, wanted: SystemTime, is_own: bool) -> Lease {
        let latest = self.max_ttl.filter(|_| is_own).map(from_now);
        let expires_at = latest.map_or(wanted, |latest| latest.min(wanted));
        Lease { expires_at, is_shortened: expires_at < wanted }
    }
}

/// It is exact to the millisecond, as the ledger and events are.
fn from_now(ttl: Duration) -> SystemTime {
    time(now().saturating_add(ttl.as_millis() as i64))
}

impl Ledger {
    /// Lets the container of a job that has its verdict live on, and gives its lease. A verdict
    /// never shortens a lease, so that what an earlier one said stays true.
    pub(in crate::lifecycle) fn grant(
        &self,
        record: &Record,
        ttl: Option<Duration>,
        terms: Terms,
    ) -> Result<Option<Lease>, LedgerError> {
        let Some(container) = record.container() else { return Ok(None) };
        let default = terms.default_ttl.or(terms.max_ttl).filter(|_| record.creates());
        let own_end = ttl.or(default).map(from_now);
        let select =
            "SELECT expires_at FROM renewals WHERE pool = ? AND job_id = ? AND (is_promised OR ?)";
        let values = (&self.pool, &record.job_id, own_end.is_some());
        let wanted = own_end.max(self.rows(select, values, |row| row.get(0))?.pop().map(time));
        let mut is_shortened = false;
        if wanted.is_some() || record.creates() {
            self.transact(false, || {
                let is_own = self.enter(record, container)?;
                let Some(lease) = wanted.map(|wanted| terms.lease(wanted, is_own)) else {
                    return Ok(());
                };
                is_shortened = lease.is_shortened;
                self.set_end(record, container, lease, false)
            })?;
        }
        let expires_at = self.sandbox(&container.id)?.and_then(|sandbox| sandbox.expires_at);
        Ok(expires_at.map(|expires_at| Lease { expires_at, is_shortened }))
    }

    /// `None` if the job is unknown or released, or has no container any more.
    pub(in crate::lifecycle) fn renew(
        &self,
        job_id: &str,
        ttl: Duration,
        may_shorten: bool,
        terms: Terms,
    ) -> Result<Option<Lease>, LedgerError> {
        self.transact(true, || {
            if self.is_released(job_id)? {
                return Ok(None);
            }
            let upsert = "
                INSERT INTO renewals VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE
                SET expires_at = iif(?5, ?3, max(expires_at, ?3)), is_promised = ?4";
            let keep_for_verdict = |end: SystemTime, is_promised: bool| {
                self.execute(
                    upsert,
                    (&self.pool, job_id, milliseconds(end), is_promised, may_shorten),
                )
            };
            // The renewal may have overtaken its job.
            let Some(record) = self.record(job_id)? else {
                return keep_for_verdict(from_now(ttl), false).map(|_| None);
            };
            if matches!(record.stage, Stage::Attempting | Stage::Filled(_)) {
                let lease = terms.lease(from_now(ttl), record.creates());
                keep_for_verdict(lease.expires_at, true)?;
                // A lease begins with a verdict. The container may have one from an earlier job's.
                if self.sandbox_of(&record)?.is_none() {
                    return Ok(Some(lease));
                }
            }
            let Some(container) = record.container().filter(|_| !record.has_given_up_container())
            else {
                return Ok(None);
            };
            let lease = terms.lease(from_now(ttl), self.enter(&record, container)?);
            self.set_end(&record, container, lease, may_shorten)?;
            let alive = self.sandbox(&container.id)?.filter(|sandbox| sandbox.reason.is_none());
            let expires_at = alive.and_then(|sandbox| sandbox.expires_at);
            Ok(expires_at.map(|expires_at| Lease { expires_at, ..lease }))
        })
    }

    /// Cancels the job, and condemns the container that it has now. It removes a later one itself.
    pub(in crate::lifecycle) fn release(&self, job_id: &str) -> Result<(), LedgerError> {
        self.transact(true, || {
            self.note_cancel(job_id, true)?;
            let Some(record) = self.record(job_id)? else { return Ok(()) };
            let is_removed = record.has_given_up_container() && !record.owes_removal();
            let Some(container) = record.container().filter(|_| !is_removed) else { return Ok(()) };
            self.enter(&record, container)?;
            // Whoever took the request removes it. The delay leaves them the time to.
            let update = "UPDATE sandboxes SET reason = coalesce(reason, 'requested'), released_by = ?3, due_at = ?4 + 1000
                          WHERE pool = ?1 AND container_id = ?2 AND outcome IS NULL";
            self.execute(update, (&self.pool, &container.id, job_id, now())).map(drop)
        })
    }

    /// Makes sure that the container has a row. Says whether the pool created it.
    fn enter(&self, record: &Record, container: &ContainerRef) -> Result<bool, LedgerError> {
        let upsert = "
            INSERT INTO sandboxes (pool, container_id, name, job_id, is_own, since)
            VALUES (?1, ?2, ?3, ?4, ?5, coalesce((SELECT since FROM holdings
                WHERE pool = ?1 AND job_id = ?4 AND kind = 'container' AND key = ?2), ?6))
            ON CONFLICT DO UPDATE SET is_own = iif(?5, 1, is_own), job_id = iif(?5, ?4, job_id)
            RETURNING is_own IS 1";
        let values =
            (&self.pool, &container.id, &container.name, &record.job_id, record.creates(), now());
        Ok(self.rows(upsert, values, |row| row.get(0))?.pop().unwrap_or(false))
    }

    fn set_end(
        &self,
        record: &Record,
        container: &ContainerRef,
        lease: Lease,
        may_shorten: bool,
    ) -> Result<(), LedgerError> {
        let update = "
            UPDATE sandboxes SET expires_at = ?3, due_at = ?3, leased_by = ?4
            WHERE pool = ?1 AND container_id = ?2 AND reason IS NULL
              AND (?5 OR expires_at IS NULL OR expires_at < ?3)";
        let end = milliseconds(lease.expires_at);
        self.execute(update, (&self.pool, &container.id, end, &record.job_id, may_shorten))
            .map(drop)
    }

    /// The ids of up to `limit` containers that are due for removal. Each is put off by a second,
    /// in case a job is writing to it.
    pub(in crate::lifecycle) fn take_due_sandboxes(
        &self,
        limit: u32,
    ) -> Result<Vec<String>, LedgerError> {
        if self.time_until_sandbox_due()? != Some(Duration::ZERO) {
            return Ok(Vec::new());
        }
        let update = "
            UPDATE sandboxes SET due_at = ?2 + 1000
            WHERE rowid IN (SELECT rowid FROM sandboxes WHERE pool = ?1 AND due_at <= ?2
                            ORDER BY due_at LIMIT ?3)
            RETURNING container_id";
        self.transact(false, || self.rows(update, (&self.pool, now(), limit), |row| row.get(0)))
    }

    pub(in crate::lifecycle) fn time_until_sandbox_due(
        &self,
    ) -> Result<Option<Duration>, LedgerError> {
        let select = "SELECT due_at FROM sandboxes WHERE pool = ? AND due_at IS NOT NULL ORDER BY due_at LIMIT 1";
        Ok(self.rows(select, [&self.pool], |row| row.get(0))?.pop().map(time_until))
    }

    /// Condemns the container if its lease has ended, and gives its row. Hold its lock, so that no
    /// job's verdict extends the lease meanwhile. A job that died before its verdict was sealed will
    /// grant its lease anew.
    pub(in crate::lifecycle) fn expire(&self, id: &str) -> Result<Option<Sandbox>, LedgerError> {
        let update = "
            UPDATE sandboxes SET reason = 'ttl'
            WHERE pool = ?1 AND container_id = ?2 AND reason IS NULL AND expires_at <= ?3
              AND NOT EXISTS (SELECT 1 FROM jobs WHERE pool = ?1 AND id = leased_by AND stage = 2)";
        self.transact(true, || self.execute(update, (&self.pool, id, now())))?;
        self.sandbox(id)
    }

    /// Whether the container is past saving, or soon will be.
    pub(in crate::lifecycle) fn has_ended(&self, id: &str) -> Result<bool, LedgerError> {
        let select = "SELECT 1 FROM sandboxes WHERE pool = ? AND container_id = ?
                      AND (reason IS NOT NULL OR expires_at <= ?)";
        self.exists(select, (&self.pool, id, now()))
    }

    /// Records that the container is gone. Gives its row, unless someone else has recorded that.
    pub(in crate::lifecycle) fn note_gone(
        &self,
        id: &str,
        outcome: &Compensation,
    ) -> Result<Option<Sandbox>, LedgerError> {
        let update = "
            UPDATE sandboxes SET reason = coalesce(reason, ?3), outcome = ?4, ended_at = ?5, due_at = NULL
            WHERE pool = ?1 AND container_id = ?2 AND outcome IS NULL";
        let values = (&self.pool, id, ReleaseReason::Gone.as_str(), outcome.as_str(), now());
        match self.transact(false, || self.execute(update, values))? {
            0 => Ok(None),
            _ => self.sandbox(id),
        }
    }

    pub(super) fn overdue_leases(&self) -> Result<u32, LedgerError> {
        let select = "SELECT count(*) FROM sandboxes WHERE pool = ? AND due_at IS NOT NULL
                      AND (reason IS NOT NULL OR expires_at < ?)";
        let values = (&self.pool, now() - OVERDUE_MS);
        Ok(self.rows(select, values, |row| row.get(0))?.pop().unwrap_or(0))
    }
}
