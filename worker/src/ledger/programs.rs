//! The programs that share the pool of `longshore local`. Each has its own jobs, places and leases.

use super::{Result, Tables};

impl Tables<'_> {
    /// Those that have a job or a sandbox.
    pub fn programs(&self) -> Result<Vec<String>> {
        let select = "
            SELECT program FROM (
                SELECT record ->> '$.program' AS program FROM jobs WHERE pool = ?1
                UNION SELECT sandbox ->> '$.program' FROM sandboxes WHERE pool = ?1 AND state != 'gone'
            ) WHERE program IS NOT NULL";
        self.rows(select, [self.pool], |row| row.get(0))
    }

    pub fn unfinished_jobs_of(&self, program: &str) -> Result<Vec<String>> {
        let select =
            "SELECT id FROM jobs WHERE pool = ? AND stage < 3 AND record ->> '$.program' = ?";
        self.rows(select, (self.pool, program), |row| row.get(0))
    }

    /// Frees the ids of its jobs, but for those whose container the pool still has.
    pub fn forget_program(&self, program: &str) -> Result<()> {
        let over = "
            SELECT id FROM jobs WHERE pool = ?1 AND record ->> '$.program' = ?2 AND NOT EXISTS (
                SELECT 1 FROM sandboxes WHERE pool = ?1 AND job_id = jobs.id AND state != 'gone')";
        for (table, column) in
            [("cancels", "id"), ("renewals", "job_id"), ("listeners", "job_id"), ("jobs", "id")]
        {
            self.execute(
                &format!("DELETE FROM {table} WHERE pool = ?1 AND {column} IN ({over})"),
                (self.pool, program),
            )?;
        }
        self.execute("DELETE FROM parked WHERE pool = ? AND program = ?", (self.pool, program))
            .map(drop)
    }
}
