//! What producers have asked about jobs, which the pool may not have seen yet: cancels, releases,
//! renewals, and verdicts.

use super::{Result, Tables, json};
use crate::{clock::Time, outlet::Sender};

/// Someone who has asked for a job's verdict.
pub struct Listener {
    pub sender: Sender,
    /// With this, the verdict is wanted only if the job's message had that SHA-256.
    pub digest: Option<String>,
}

impl Listener {
    pub fn wants(&self, digest: Option<&str>) -> bool {
        self.digest.is_none() || self.digest.as_deref() == digest
    }
}

impl Tables<'_> {
    pub fn note_cancel(&self, job_id: &str) -> Result<()> {
        let upsert =
            "INSERT INTO cancels VALUES (?1, ?2, ?3, 0) ON CONFLICT DO UPDATE SET updated_at = ?3";
        self.execute(upsert, (self.pool, job_id, self.now.0)).map(drop)
    }

    /// A release is a cancel that also costs the container.
    pub fn note_release(&self, job_id: &str) -> Result<()> {
        self.note_cancel(job_id)?;
        let update = "UPDATE cancels SET is_release = 1 WHERE pool = ? AND id = ?";
        self.execute(update, (self.pool, job_id)).map(drop)
    }

    pub fn is_cancelled(&self, job_id: &str) -> Result<bool> {
        self.exists("SELECT 1 FROM cancels WHERE pool = ? AND id = ?", (self.pool, job_id))
    }

    pub fn is_released(&self, job_id: &str) -> Result<bool> {
        let select = "SELECT 1 FROM cancels WHERE pool = ? AND id = ? AND is_release";
        self.exists(select, (self.pool, job_id))
    }

    /// The end that renewals have asked for before the job's verdict, and whether the pool has agreed to it.
    pub fn early_renewal(&self, job_id: &str) -> Result<Option<(Time, bool)>> {
        let select = "SELECT expires_at, is_promised FROM renewals WHERE pool = ? AND job_id = ?";
        Ok(self
            .rows(select, (self.pool, job_id), |row| Ok((Time(row.get(0)?), row.get(1)?)))?
            .pop())
    }

    pub fn note_early_renewal(&self, job_id: &str, end: Time, is_promised: bool) -> Result<()> {
        let upsert = "INSERT OR REPLACE INTO renewals VALUES (?, ?, ?, ?)";
        self.execute(upsert, (self.pool, job_id, end.0, is_promised)).map(drop)
    }

    pub fn add_listener(&self, job_id: &str, listener: &Listener) -> Result<()> {
        let values = (self.pool, job_id, json(&listener.sender)?, &listener.digest, self.now.0);
        self.execute("INSERT OR REPLACE INTO listeners VALUES (?, ?, ?, ?, ?)", values).map(drop)
    }

    pub fn listeners(&self, job_id: &str) -> Result<Vec<Listener>> {
        let select = "SELECT sender, digest FROM listeners WHERE pool = ? AND job_id = ?";
        self.rows(select, (self.pool, job_id), |row| {
            let sender = serde_json::from_str(&row.get::<_, String>(0)?).unwrap_or_default();
            Ok(Listener { sender, digest: row.get(1)? })
        })
    }

    pub fn forget_listeners(&self, job_id: &str) -> Result<()> {
        self.execute("DELETE FROM listeners WHERE pool = ? AND job_id = ?", (self.pool, job_id))
            .map(drop)
    }

    pub fn forget_requests_before(&self, time: Time) -> Result<()> {
        let values = (self.pool, time.0);
        self.execute("DELETE FROM cancels WHERE pool = ? AND updated_at < ?", values)?;
        self.execute("DELETE FROM renewals WHERE pool = ? AND expires_at < ?", values)?;
        self.execute("DELETE FROM listeners WHERE pool = ? AND since < ?", values).map(drop)
    }
}
