//! The table `snapshots`. A row holds a [`Snapshot`] as JSON.

use rusqlite::Params;

use super::{Result, Tables, json};
use crate::snapshot::{Snapshot, State};

impl Tables<'_> {
    pub fn snapshot(&self, id: &str) -> Result<Option<Snapshot>> {
        Ok(self.snapshots_where("pool = ? AND id = ?", (self.pool, id))?.pop())
    }

    /// Oldest first.
    pub fn snapshots(&self) -> Result<Vec<Snapshot>> {
        self.snapshots_where("pool = ? ORDER BY rowid", [self.pool])
    }

    pub fn snapshots_made_by(&self, job_id: &str) -> Result<Vec<Snapshot>> {
        self.snapshots_where("pool = ? AND job_id = ? ORDER BY rowid", (self.pool, job_id))
    }

    /// The one with this key that is ready, or is being made.
    pub fn prepared_snapshot(&self, key: &str) -> Result<Option<Snapshot>> {
        let condition = "pool = ? AND key = ? AND state IN ('making', 'ready')";
        Ok(self.snapshots_where(condition, (self.pool, key))?.pop())
    }

    fn snapshots_where(&self, condition: &str, values: impl Params) -> Result<Vec<Snapshot>> {
        let select = format!("SELECT snapshot FROM snapshots WHERE {condition}");
        let rows: Vec<String> = self.rows(&select, values, |row| row.get(0))?;
        // A row that cannot be read must not stop the others.
        Ok(rows.iter().filter_map(|json| serde_json::from_str(json).ok()).collect())
    }

    pub fn save_snapshot(&self, snapshot: &Snapshot) -> Result<()> {
        if snapshot.state() == State::Gone {
            return self.execute("DELETE FROM snapshots WHERE id = ?", [snapshot.id()]).map(drop);
        }
        let upsert = "
            INSERT INTO snapshots VALUES (?1, ?2, ?3, ?4)
            ON CONFLICT DO UPDATE SET due_at = ?3, snapshot = ?4";
        self.execute(upsert, (snapshot.id(), self.pool, snapshot.due_at().0, json(snapshot)?))
            .map(drop)
    }

    /// The sandboxes that use a snapshot, or are about to.
    pub fn count_children(&self, id: &str) -> Result<u32> {
        let select = "
            SELECT count(*) FROM sandboxes
            WHERE sandbox ->> '$.snapshot' = ? AND state != 'gone' AND state != 'awaited' AND +pool = ?";
        Ok(self.value(select, (id, self.pool))?.unwrap_or(0))
    }

    pub fn is_paused_for_snapshot(&self, container_id: &str) -> Result<bool> {
        self.exists("SELECT 1 FROM snapshots WHERE paused = ?", [container_id])
    }

    /// The ids of those that are due now, but for those that only wait for their children to go.
    pub fn due_snapshots(&self) -> Result<Vec<String>> {
        let select = "
            SELECT id FROM snapshots WHERE pool = ?1 AND due_at <= ?2 AND (
                snapshot ->> '$.boot' IS NOT NULL OR NOT EXISTS (
                    SELECT 1 FROM sandboxes
                    WHERE sandbox ->> '$.snapshot' = +snapshots.id
                      AND state != 'gone' AND state != 'awaited' AND +pool = ?1))";
        self.rows(select, (self.pool, self.now.0), |row| row.get(0))
    }

    pub fn secret(&self) -> Result<Vec<u8>> {
        self.db.query_row("SELECT key FROM secret", [], |row| row.get(0))
    }
}
