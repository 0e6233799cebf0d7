//! Which sandboxes a pool has.

use std::time::SystemTime;

use longshore_messages::{Compensation, ContainerRef, ReleaseReason};
use rusqlite::Params;

use super::{Ledger, LedgerError, time};
use crate::lifecycle::Record;

/// A container that the pool has created, or has given a lease.
#[derive(Clone, Debug)]
pub struct Sandbox {
    pub container: ContainerRef,
    /// The job that created it, or else the first to give it a lease.
    pub job_id: String,
    /// The job that last set its end.
    pub leased_by: Option<String>,
    pub released_by: Option<String>,
    /// Whether the pool created it. An upgraded ledger has to learn that from the engine.
    pub is_own: Option<bool>,
    pub since: SystemTime,
    pub expires_at: Option<SystemTime>,
    /// Why it is to go, once nothing can save it.
    pub reason: Option<ReleaseReason>,
    /// What its removal found, once it is gone.
    pub outcome: Option<Compensation>,
}

impl Ledger {
    /// Those that are not known to be gone, oldest first.
    pub fn sandboxes(&self) -> Result<Vec<Sandbox>, LedgerError> {
        self.sandboxes_where("pool = ? AND outcome IS NULL ORDER BY since", [&self.pool])
    }

    pub fn sandbox(&self, container_id: &str) -> Result<Option<Sandbox>, LedgerError> {
        Ok(self.sandboxes_where("pool = ? AND container_id = ?", (&self.pool, container_id))?.pop())
    }

    /// `None` if the job has no container, or the pool has not entered it as a sandbox.
    pub fn sandbox_of(&self, record: &Record) -> Result<Option<Sandbox>, LedgerError> {
        record.container().map_or(Ok(None), |container| self.sandbox(&container.id))
    }

    fn sandboxes_where(
        &self,
        condition: &str,
        values: impl Params,
    ) -> Result<Vec<Sandbox>, LedgerError> {
        self.rows(&format!("SELECT * FROM sandboxes WHERE {condition}"), values, |row| {
            let word = |column| row.get::<_, Option<String>>(column);
            let (id, name): (String, String) = (row.get("container_id")?, row.get("name")?);
            Ok(Sandbox {
                container: ContainerRef::new(id, name),
                job_id: row.get("job_id")?,
                leased_by: word("leased_by")?,
                released_by: word("released_by")?,
                is_own: row.get("is_own")?,
                since: time(row.get("since")?),
                expires_at: row.get::<_, Option<i64>>("expires_at")?.map(time),
                reason: word("reason")?.map(Into::into),
                outcome: word("outcome")?.map(Into::into),
            })
        })
    }

    /// Settles which containers from before an upgrade are the pool's own. `labelled` has the ids of
    /// those whose labels say so, each with the job that they name. That job must have recorded the
    /// id, because an image committed from a sandbox passes its labels on.
    pub(in crate::lifecycle) fn sort_out(
        &self,
        labelled: &[(String, String)],
    ) -> Result<(), LedgerError> {
        let claim = "
            UPDATE sandboxes SET is_own = 1, job_id = ?3
            WHERE pool = ?1 AND container_id = ?2 AND is_own IS NULL AND EXISTS (SELECT 1 FROM holdings
                WHERE pool = ?1 AND job_id = ?3 AND kind = 'container' AND key = ?2)";
        let forget = "DELETE FROM sandboxes
                      WHERE pool = ? AND is_own IS NULL AND expires_at IS NULL AND reason IS NULL";
        let disown = "UPDATE sandboxes SET is_own = 0 WHERE pool = ? AND is_own IS NULL";
        self.transact(false, || {
            for (container_id, job_id) in labelled {
                self.execute(claim, (&self.pool, container_id, job_id))?;
            }
            self.execute(forget, [&self.pool])?;
            self.execute(disown, [&self.pool]).map(drop)
        })
    }
}
