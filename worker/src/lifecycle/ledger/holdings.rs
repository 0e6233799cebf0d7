//! Questions about what other jobs hold, and about what is due for the sweep.

use std::time::Duration;

use longshore_messages::ContainerRef;

use super::{Ledger, LedgerError, before, now, records::parse, time_until};
use crate::lifecycle::Wait;

/// A job that waits records that again at this interval, to show that its message is not lost.
pub const WAIT_REFRESH: Duration = Duration::from_secs(60);
/// A job that has been silent for this long must have lost its message, unless that is parked.
const SILENCE: Duration = Duration::from_secs(3600);

/// What the whole pool has not finished.
#[derive(Default)]
pub struct Backlog {
    pub pending_removals: u32,
    pub waiting: Vec<(Wait, u32)>,
    pub sandboxes: u32,
    pub overdue_leases: u32,
}

impl Ledger {
    /// The job, of any pool, that owes this container's removal.
    pub fn who_owes_removal(&self, container_id: &str) -> Result<Option<String>, LedgerError> {
        let select =
            "SELECT job_id FROM holdings WHERE duty = 'owed' AND key = ? AND +kind = 'container'";
        Ok(self.rows(select, [container_id], |row| row.get(0))?.pop())
    }

    /// The execs that jobs of any pool may have left running in this container.
    pub fn execs_in(&self, container_id: &str) -> Result<Vec<String>, LedgerError> {
        let select = "SELECT key FROM holdings WHERE kind = 'exec' AND detail = ?";
        self.rows(select, [container_id], |row| row.get(0))
    }

    /// Whether another job has reserved this name, and did so before `job_id` if that has too.
    pub fn is_reserved(&self, name: &str, job_id: &str) -> Result<bool, LedgerError> {
        let select = "
            SELECT job_id FROM holdings INDEXED BY holdings_of_names
            CROSS JOIN jobs ON jobs.pool = holdings.pool AND jobs.id = job_id
            WHERE kind = 'name' AND key = ? AND holdings.pool = ?
              AND (updated_at > ? OR EXISTS (SELECT 1 FROM parked WHERE pool = jobs.pool AND job_id = id))
            ORDER BY holdings.rowid LIMIT 1";
        let first: Vec<String> =
            self.rows(select, (name, &self.pool, before(SILENCE)), |row| row.get(0))?;
        Ok(first.first().is_some_and(|first| first != job_id))
    }

    /// The container with this name, or whose id begins so, if a job has it locked right now.
    pub fn busy_container(&self, name_or_id: &str) -> Result<Option<ContainerRef>, LedgerError> {
        let select = "
            SELECT DISTINCT key, detail FROM jobs INDEXED BY jobs_under_way
            CROSS JOIN holdings ON holdings.pool = jobs.pool AND job_id = jobs.id AND kind = 'container'
            WHERE jobs.pool = ?1
              AND stage < 3 AND (transition IS NOT 'waiting' OR waiting_for IS NOT 'capacity')
              AND (detail = ?2 OR (length(?2) >= 12 AND instr(key, ?2) = 1))";
        let known = self.rows(select, (&self.pool, name_or_id), |row| {
            Ok(ContainerRef::new(row.get::<_, String>(0)?, row.get::<_, String>(1)?))
        })?;
        Ok(known.into_iter().find(|container| self.is_container_locked(&container.id)))
    }

    /// The jobs that have holdings due, owed ones first. Each holding is put off, whatever comes of
    /// this sweep: by 3 s if it is owed, and otherwise by its age, between 1 s and 10 minutes.
    pub fn take_due(&self) -> Result<Vec<String>, LedgerError> {
        // A look first, so that an idle worker writes nothing.
        if self.time_until_due()? != Some(Duration::ZERO) {
            return Ok(Vec::new());
        }
        let update = "
            UPDATE holdings SET due_at = ?2 + iif(duty = 'owed', 3000, min(max(?2 - since, 1000), 600000))
            WHERE rowid IN (SELECT rowid FROM holdings WHERE pool = ?1 AND due_at <= ?2
                            ORDER BY duty != 'owed', due_at LIMIT 100)
            RETURNING job_id";
        let mut job_ids: Vec<String> = self.rows(update, (&self.pool, now()), |row| row.get(0))?;
        job_ids.sort_unstable();
        job_ids.dedup();
        Ok(job_ids)
    }

    /// `None` if the sweep has nothing to do.
    pub fn time_until_due(&self) -> Result<Option<Duration>, LedgerError> {
        let select = "SELECT due_at FROM holdings WHERE pool = ? AND due_at IS NOT NULL ORDER BY due_at LIMIT 1";
        let due_at: Option<i64> = self.rows(select, [&self.pool], |row| row.get(0))?.pop();
        Ok(due_at.map(time_until))
    }

    pub fn backlog(&self) -> Result<Backlog, LedgerError> {
        let owed = "SELECT count(DISTINCT job_id) FROM holdings INDEXED BY holdings_owed
                    WHERE duty = 'owed' AND pool = ?";
        let waiting = "
            SELECT waiting_for, count(*) FROM jobs
            WHERE pool = ? AND stage < 2
              AND (updated_at > ? OR EXISTS (SELECT 1 FROM parked WHERE pool = jobs.pool AND job_id = id))
              AND transition IN ('waiting', 'refunded') AND waiting_for IS NOT NULL
            GROUP BY waiting_for";
        Ok(Backlog {
            sandboxes: self.places_taken()?,
            overdue_leases: self.overdue_leases()?,
            pending_removals: self.rows(owed, [&self.pool], |row| row.get(0))?.pop().unwrap_or(0),
            waiting: self.rows(waiting, (&self.pool, before(SILENCE)), |row| {
                Ok((parse(&row.get::<_, String>(0)?)?, row.get(1)?))
            })?,
        })
    }
}
