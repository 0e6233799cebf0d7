//! The notes on messages that wait in the intake for a place.

use longshore_messages::Metadata;

use super::{Result, Tables, json};
use crate::{clock::Time, outlet::Sender};

/// What it takes to answer a parked message without having it in hand.
pub struct Parked {
    pub job_id: String,
    pub sender: Sender,
    pub metadata: Option<Metadata>,
    pub deadline: Option<Time>,
    /// Whether its verdict goes to the pool's results too.
    pub wants_result: bool,
}

impl Tables<'_> {
    pub fn park(&self, parked: &Parked) -> Result<()> {
        let insert = "
            INSERT OR REPLACE INTO parked (pool, job_id, sender, metadata, deadline, since, wants_result, program, due_at)
            VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8,
                    iif(EXISTS (SELECT 1 FROM cancels WHERE pool = ?1 AND id = ?2)
                        OR EXISTS (SELECT 1 FROM jobs WHERE pool = ?1 AND id = ?2 AND stage = 3), 0, ?5))";
        let Parked { job_id, sender, metadata, deadline, wants_result } = parked;
        let deadline = deadline.map(|time| time.0);
        let values = (
            self.pool,
            job_id,
            json(sender)?,
            json(metadata)?,
            deadline,
            self.now.0,
            wants_result,
            self.program,
        );
        self.execute(insert, values).map(drop)
    }

    /// Forgets the note on a message that is in hand again. Says whether it has had its answer.
    pub fn unpark(&self, job_id: &str, sender: &Sender) -> Result<bool> {
        let delete =
            "DELETE FROM parked WHERE pool = ? AND job_id = ? AND sender = ? RETURNING is_answered";
        Ok(self.rows(delete, (self.pool, job_id, json(sender)?), |row| row.get(0))?.contains(&true))
    }

    pub fn is_parked(&self, job_id: &str) -> Result<bool> {
        self.exists("SELECT 1 FROM parked WHERE pool = ? AND job_id = ?", (self.pool, job_id))
    }

    /// Whether any job but this one waits for a place.
    pub fn is_other_parked(&self, job_id: &str) -> Result<bool> {
        let select = "SELECT 1 FROM parked INDEXED BY parked_unanswered
                      WHERE pool = ? AND NOT is_answered AND job_id != ? AND program IS ?";
        self.exists(select, (self.pool, job_id, self.program))
    }

    /// Some of those that were cancelled, are past their deadline, or whose job has its verdict.
    pub fn due_parked(&self) -> Result<Vec<Parked>> {
        let select = "SELECT job_id, sender, metadata, deadline, wants_result FROM parked
                      WHERE pool = ? AND due_at <= ? AND program IS ? LIMIT 64";
        self.rows(select, (self.pool, self.now.0, self.program), |row| {
            let (job_id, sender, metadata, deadline, wants_result): (
                _,
                String,
                String,
                Option<_>,
                _,
            ) = row.try_into()?;
            let sender = serde_json::from_str(&sender).unwrap_or_default();
            let metadata = serde_json::from_str(&metadata).unwrap_or_default();
            Ok(Parked { job_id, sender, metadata, deadline: deadline.map(Time), wants_result })
        })
    }

    /// Keeps other workers from answering it before `until`. Says whether it was still due.
    pub fn claim_parked(&self, parked: &Parked, until: Time) -> Result<bool> {
        let update = "UPDATE parked SET due_at = ? WHERE pool = ? AND job_id = ? AND sender = ? AND due_at <= ?";
        let values = (until.0, self.pool, &parked.job_id, json(&parked.sender)?, self.now.0);
        Ok(self.execute(update, values)? > 0)
    }

    pub fn note_answered(&self, parked: &Parked) -> Result<()> {
        let update = "UPDATE parked SET is_answered = 1, due_at = NULL
                      WHERE pool = ? AND job_id = ? AND sender = ?";
        self.execute(update, (self.pool, &parked.job_id, json(&parked.sender)?)).map(drop)
    }

    pub fn has_parked_before(&self, time: Time) -> Result<bool> {
        self.exists(
            "SELECT 1 FROM parked WHERE pool = ? AND since < ? AND program IS ?",
            (self.pool, time.0, self.program),
        )
    }

    pub fn forget_parked_before(&self, time: Time) -> Result<()> {
        self.execute(
            "DELETE FROM parked WHERE pool = ? AND since < ? AND program IS ?",
            (self.pool, time.0, self.program),
        )
        .map(drop)
    }
}
