//! The table `sandboxes`. A row holds a [`Sandbox`] as JSON.

use rusqlite::Params;

use super::{Result, Tables, json};
use crate::{clock::Time, job::Record, sandbox::Sandbox};

impl Tables<'_> {
    pub fn sandbox(&self, row: i64) -> Result<Option<Sandbox>> {
        Ok(self.sandboxes_where("id = ?", [row])?.pop())
    }

    pub fn sandbox_with(&self, container_id: &str) -> Result<Option<Sandbox>> {
        let condition = "pool = ? AND container_id = ? ORDER BY id";
        Ok(self.sandboxes_where(condition, (self.pool, container_id))?.pop())
    }

    /// The sandbox of a job's container, or else the one that the job has last reserved.
    pub fn sandbox_of(&self, record: &Record) -> Result<Option<Sandbox>> {
        match &record.container {
            Some(container) => self.sandbox_with(&container.id),
            None => Ok(self.sandboxes_made_by(&record.job_id)?.pop()),
        }
    }

    /// Oldest first. Each attempt that asked for a container has one.
    pub fn sandboxes_made_by(&self, job_id: &str) -> Result<Vec<Sandbox>> {
        self.sandboxes_where("pool = ? AND job_id = ? AND is_own ORDER BY id", (self.pool, job_id))
    }

    /// Those with this name that are not gone, in their order of claim to it.
    pub fn sandboxes_named(&self, name: &str) -> Result<Vec<Sandbox>> {
        let condition = "pool = ? AND name = ? AND state != 'gone' ORDER BY state = 'reserved', id";
        self.sandboxes_where(condition, (self.pool, name))
    }

    /// Those that have a place or may have a container, oldest first.
    pub fn present_sandboxes(&self) -> Result<Vec<Sandbox>> {
        self.sandboxes_where(
            "pool = ? AND state NOT IN ('reserved', 'gone') ORDER BY id",
            [self.pool],
        )
    }

    /// Those of one program that are not gone.
    pub fn sandboxes_of_program(&self, program: &str) -> Result<Vec<Sandbox>> {
        self.sandboxes_where(
            "pool = ? AND state != 'gone' AND sandbox ->> '$.program' = ?",
            (self.pool, program),
        )
    }

    /// Those that are being removed. This looks in every pool, since they share the engine.
    pub fn ending_sandbox_with(&self, container_id: &str) -> Result<Option<Sandbox>> {
        Ok(self.sandboxes_where("container_id = ? AND state = 'ending'", [container_id])?.pop())
    }

    fn sandboxes_where(&self, condition: &str, values: impl Params) -> Result<Vec<Sandbox>> {
        let select = format!("SELECT id, sandbox FROM sandboxes WHERE {condition}");
        let rows: Vec<(i64, String)> = self.rows(&select, values, |row| row.try_into())?;
        // A row that cannot be read must not stop the others.
        let read = |(row, json): (i64, String)| {
            let found = serde_json::from_str::<Sandbox>(&json);
            let found =
                found.inspect_err(|error| tracing::debug!(row, %error, "cannot read a sandbox"));
            Some(found.ok()?.in_row(row))
        };
        Ok(rows.into_iter().filter_map(read).collect())
    }

    /// Gives its row.
    pub fn save_sandbox(&self, sandbox: &Sandbox) -> Result<i64> {
        let upsert = "
            INSERT INTO sandboxes VALUES (nullif(?1, 0), ?2, ?3, ?4, ?5) ON CONFLICT DO UPDATE
            SET due_at = ?3, has_place = ?4, sandbox = ?5 RETURNING id";
        let sandbox = &sandbox.clone().held_by(self.program);
        let due_at = sandbox.due_at().map(|time| time.0);
        let values = (sandbox.row(), self.pool, due_at, sandbox.has_place(), json(sandbox)?);
        Ok(self.rows(upsert, values, |row| row.get(0))?.pop().unwrap_or(0))
    }

    pub fn places_taken(&self) -> Result<u32> {
        let select = "SELECT count(*) FROM sandboxes WHERE pool = ? AND has_place
            AND (?2 IS NULL OR sandbox ->> '$.program' = ?2)";
        Ok(self.value(select, (self.pool, self.program))?.unwrap_or(0))
    }

    /// The rows that are due now.
    pub fn due_sandboxes(&self) -> Result<Vec<i64>> {
        let select = "SELECT id FROM sandboxes WHERE pool = ? AND due_at <= ? ORDER BY due_at";
        self.rows(select, (self.pool, self.now.0), |row| row.get(0))
    }

    /// When the next of the others is due.
    pub fn next_due_time(&self) -> Result<Option<Time>> {
        let select = "SELECT min(due_at) FROM sandboxes WHERE pool = ? AND due_at > ?";
        Ok(self.value(select, (self.pool, self.now.0))?.map(Time))
    }
}
