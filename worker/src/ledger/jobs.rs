//! The table `jobs`. A row holds a [`Record`] as JSON, and beside it the verdict as it was sent.

use std::time::Duration;

use longshore_messages::ContainerRef;
use rusqlite::{Params, Row};

use super::{Result, Tables, json};
use crate::{
    clock::Time,
    job::{Record, Stage, WaitReason},
};

/// A job that has not been heard of for this long must have lost its message, unless that is parked.
const SILENCE: Duration = Duration::from_secs(3600);

impl Tables<'_> {
    pub fn job(&self, job_id: &str) -> Result<Option<Record>> {
        Ok(self.jobs_where("pool = ? AND id = ?", (self.pool, job_id))?.pop())
    }

    /// Those that wait for a place come last, since there may be thousands.
    pub fn unfinished_jobs(&self, limit: u32) -> Result<Vec<Record>> {
        let condition =
            "pool = ? AND stage < 3 ORDER BY waiting_for IS 'capacity', updated_at LIMIT ?";
        self.jobs_where(condition, (self.pool, limit))
    }

    pub fn recent_jobs(&self, limit: u32) -> Result<Vec<Record>> {
        self.jobs_where(
            "pool = ? AND stage = 3 ORDER BY updated_at DESC LIMIT ?",
            (self.pool, limit),
        )
    }

    /// The latest verdicts, one on each line, and whether the most that fit are not all.
    pub fn verdicts(
        &self,
        failed: Option<bool>,
        since: Time,
        (count, bytes): (u32, usize),
    ) -> Result<(Vec<u8>, bool)> {
        let select = "
            SELECT report FROM jobs WHERE pool = ?1 AND stage = 3 AND updated_at >= ?2
              AND (?3 IS NULL OR ?3 = (CAST(report AS TEXT) ->> '$.data.error' IS NOT NULL))
            ORDER BY updated_at DESC";
        let (mut statement, mut lines) = (self.db.prepare_cached(select)?, Vec::new());
        for (index, report) in (0..).zip(
            statement.query_map((self.pool, since.0, failed), |row| row.get::<_, Vec<u8>>(0))?,
        ) {
            if index == count || lines.len() > bytes {
                return Ok((lines, true));
            }
            lines.extend(report?);
            lines.push(b'\n');
        }
        Ok((lines, false))
    }

    fn jobs_where(&self, condition: &str, values: impl Params) -> Result<Vec<Record>> {
        let columns = "id, fingerprint, stage, updated_at, record, report";
        self.rows(&format!("SELECT {columns} FROM jobs WHERE {condition}"), values, read)
    }

    pub fn save_job(&self, record: &mut Record) -> Result<()> {
        record.updated_at = self.now;
        let (stage, report) = match &record.stage {
            Stage::Attempting => (0, Vec::new()),
            Stage::Filled(data) => (1, json(data)?.into_bytes()),
            Stage::Decided(data) => (2, json(data)?.into_bytes()),
            Stage::Sealed(event) => (3, event.clone()),
        };
        let upsert = "
            INSERT INTO jobs VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7) ON CONFLICT DO UPDATE
            SET fingerprint = ?3, stage = ?4, updated_at = ?5, record = ?6, report = ?7";
        let values = (
            self.pool,
            &record.job_id,
            &record.fingerprint,
            stage,
            self.now.0,
            json(record)?,
            report,
        );
        self.execute(upsert, values).map(drop)
    }

    /// The containers of unfinished jobs that have this name, or whose id begins so.
    pub fn containers_of_unfinished_jobs(&self, name_or_id: &str) -> Result<Vec<ContainerRef>> {
        let select = "
            SELECT DISTINCT container_id, container_name FROM jobs INDEXED BY jobs_with_containers
            WHERE pool = ?1 AND stage < 3 AND container_id IS NOT NULL
              AND (container_name = ?2 OR (length(?2) >= 12 AND instr(container_id, ?2) = 1))";
        self.rows(select, (self.pool, name_or_id), |row| {
            Ok(ContainerRef::new(row.get::<_, String>(0)?, row.get::<_, String>(1)?))
        })
    }

    pub fn count_waiting(&self, reason: WaitReason) -> Result<u32> {
        let select = "
            SELECT count(*) FROM jobs INDEXED BY jobs_waiting
            WHERE pool = ? AND waiting_for = ?
              AND (updated_at > ? OR EXISTS (SELECT 1 FROM parked WHERE pool = jobs.pool AND job_id = id))";
        let values = (self.pool, reason.as_str(), (self.now - SILENCE).0);
        Ok(self.value(select, values)?.unwrap_or(0))
    }

    pub fn has_jobs_before(&self, time: Time) -> Result<bool> {
        let select =
            "SELECT 1 FROM jobs WHERE pool = ? AND stage IN (0, 1, 2, 3) AND updated_at < ?";
        self.exists(select, (self.pool, time.0))
    }

    /// Deletes some of the jobs that have not changed since `time`, and says whether there were any.
    /// A job stays while its container exists, since its record is all that stops a stray duplicate
    /// from rewriting that.
    pub fn forget_some_jobs(&self, time: Time, existing_containers: &[&String]) -> Result<bool> {
        let delete = "
            DELETE FROM jobs WHERE rowid IN (
                SELECT rowid FROM jobs WHERE pool = ?1 AND stage IN (0, 1, 2, 3) AND updated_at < ?2
                  AND coalesce(container_id, '') NOT IN (SELECT value FROM json_each(?3))
                  AND NOT EXISTS (SELECT 1 FROM parked WHERE pool = ?1 AND job_id = jobs.id)
                  AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE pool = ?1 AND job_id = jobs.id AND state != 'gone')
                LIMIT 200)";
        Ok(self.execute(delete, (self.pool, time.0, json(&existing_containers)?))? > 0)
    }
}

/// A row that cannot be read must cost only its own job, and never a verdict that was sent.
fn read(row: &Row<'_>) -> Result<Record> {
    let (job_id, fingerprint, stage, updated_at, record, report): (_, _, i64, _, String, Vec<u8>) =
        row.try_into()?;
    let stage = match stage {
        0 => Some(Stage::Attempting),
        1 => serde_json::from_slice(&report).ok().map(Stage::Filled),
        2 => serde_json::from_slice(&report).ok().map(Stage::Decided),
        3 => Some(Stage::Sealed(report)),
        _ => None,
    };
    let mut record = match (serde_json::from_str::<Record>(&record), stage) {
        (Ok(record), Some(stage)) => record.at(stage),
        (_, Some(sealed @ Stage::Sealed(_))) => Record::default().at(sealed),
        _ => Record::unreadable(),
    };
    (record.job_id, record.fingerprint, record.updated_at) =
        (job_id, fingerprint, Time(updated_at));
    Ok(record)
}
