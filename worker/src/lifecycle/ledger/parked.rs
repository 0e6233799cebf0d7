//! The notes on messages that wait in the broker for a place.

use std::time::{Duration, SystemTime};

use longshore_messages::Metadata;

use super::{
    Ledger, LedgerError, before, milliseconds, now,
    records::{damaged, json},
    time,
};

/// A message is noted before it is published, so a young note may be ahead of its message.
const ON_ITS_WAY: Duration = Duration::from_secs(60);

/// What it takes to answer a parked message without having it in hand.
#[derive(Clone)]
pub struct Parked {
    pub job_id: String,
    /// Where the verdict is to go, in the worker's words.
    pub sender: String,
    pub metadata: Option<Metadata>,
    pub deadline: Option<SystemTime>,
}

impl Ledger {
    pub fn park(&self, parked: &Parked) -> Result<(), LedgerError> {
        let insert = "
            INSERT OR REPLACE INTO parked (pool, job_id, sender, metadata, deadline, since, due_at)
            VALUES (?1, ?2, ?3, ?4, ?5, ?6,
                    iif(EXISTS (SELECT 1 FROM cancels WHERE pool = ?1 AND id = ?2)
                        OR EXISTS (SELECT 1 FROM jobs WHERE pool = ?1 AND id = ?2 AND stage = 3), 0, ?5))";
        let metadata = self.query(|_| json(&parked.metadata))?;
        let deadline = parked.deadline.map(milliseconds);
        let values = (&self.pool, &parked.job_id, &parked.sender, metadata, deadline, now());
        self.transact(false, || self.execute(insert, values).map(drop))
    }

    /// Forgets the note on a message that is in hand again. Says whether it has had its answer.
    pub fn unpark(&self, job_id: &str, sender: &str) -> Result<bool, LedgerError> {
        let delete =
            "DELETE FROM parked WHERE pool = ? AND job_id = ? AND sender = ? RETURNING is_answered";
        let deleting = || self.rows(delete, (&self.pool, job_id, sender), |row| row.get(0));
        Ok(self.transact(false, deleting)?.pop().unwrap_or(false))
    }

    pub fn is_any_parked(&self) -> Result<bool, LedgerError> {
        self.is_parked_except("")
    }

    pub(super) fn is_parked_except(&self, job_id: &str) -> Result<bool, LedgerError> {
        let select = "SELECT 1 FROM parked INDEXED BY parked_unanswered
                      WHERE pool = ? AND NOT is_answered AND job_id != ?";
        self.exists(select, (&self.pool, job_id))
    }

    /// Those that were cancelled, are past their deadline, or whose job has its verdict. Each is
    /// put off by 10 s, in case its answer comes to nothing.
    pub fn take_due_parked(&self) -> Result<Vec<Parked>, LedgerError> {
        let values = (&self.pool, now());
        if !self.exists("SELECT 1 FROM parked WHERE pool = ? AND due_at <= ?", values)? {
            return Ok(Vec::new());
        }
        let update = "
            UPDATE parked SET due_at = ?2 + 10000
            WHERE rowid IN (SELECT rowid FROM parked WHERE pool = ?1 AND due_at <= ?2 LIMIT 64)
            RETURNING job_id, sender, metadata, deadline";
        self.rows(update, values, |row| {
            let (job_id, sender, metadata, deadline): (_, _, String, Option<i64>) =
                row.try_into()?;
            let metadata = serde_json::from_str(&metadata).map_err(damaged)?;
            Ok(Parked { job_id, sender, metadata, deadline: deadline.map(time) })
        })
    }

    pub fn note_answered(&self, job_id: &str, sender: &str) -> Result<(), LedgerError> {
        let update = "UPDATE parked SET is_answered = 1, due_at = NULL
                      WHERE pool = ? AND job_id = ? AND sender = ?";
        self.execute(update, (&self.pool, job_id, sender)).map(drop)
    }

    /// The broker has no parked message, so any note is of one that was purged or never arrived.
    pub fn forget_parked(&self) -> Result<(), LedgerError> {
        let values = (&self.pool, before(ON_ITS_WAY));
        if self.exists("SELECT 1 FROM parked WHERE pool = ? AND since < ?", values)? {
            self.execute("DELETE FROM parked WHERE pool = ? AND since < ?", values)?;
        }
        Ok(())
    }
}
