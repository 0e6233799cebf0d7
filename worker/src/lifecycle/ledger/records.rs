//! Reading and writing a job's record: a row in `jobs`, and its rows in `holdings`.

use std::{str::FromStr, time::Duration};

use rusqlite::{Connection, Params, Row, named_params, types::Type};

use super::{Ledger, LedgerError, before, milliseconds, now, time};
use crate::lifecycle::{
    Record, Stage,
    holding::{Duty, Holding, Resource},
    record::State,
    transition::Transition,
};

impl Ledger {
    pub fn record(&self, job_id: &str) -> Result<Option<Record>, LedgerError> {
        Ok(self.records("pool = ? AND id = ?", (&self.pool, job_id))?.pop())
    }

    /// Those that wait for a place come last, since there may be thousands.
    pub fn unfinished(&self, limit: u32) -> Result<Vec<Record>, LedgerError> {
        let condition = "pool = ? AND stage < 3
            ORDER BY transition IS 'waiting' AND waiting_for IS 'capacity', updated_at LIMIT ?";
        self.records(condition, (&self.pool, limit))
    }

    pub fn recently_finished(&self, limit: u32) -> Result<Vec<Record>, LedgerError> {
        self.records("pool = ? AND stage = 3 ORDER BY updated_at DESC LIMIT ?", (&self.pool, limit))
    }

    pub fn owed_removals(&self) -> Result<Vec<Record>, LedgerError> {
        let condition = "pool = ?1 AND id IN
            (SELECT job_id FROM holdings INDEXED BY holdings_owed WHERE duty = 'owed' AND pool = ?1)";
        self.records(condition, [&self.pool])
    }

    pub(super) fn records(
        &self,
        condition: &str,
        values: impl Params,
    ) -> Result<Vec<Record>, LedgerError> {
        self.query(|db| {
            // The open statement holds one snapshot, so a job and its holdings fit together.
            let mut select = db.prepare_cached(&format!("SELECT * FROM jobs WHERE {condition}"))?;
            select.query_map(values, |row| read(db, row))?.collect()
        })
    }

    pub(in crate::lifecycle) fn save(&self, record: &Record) -> Result<(), LedgerError> {
        let is_binding = record.owes_removal() || record.transition == Some(Transition::Sealed);
        self.transact(is_binding, || self.write(record))
    }

    pub(super) fn write(&self, record: &Record) -> Result<(), LedgerError> {
        self.query(|db| {
            write_job(db, &self.pool, record)?;
            write_holdings(db, &self.pool, record)
        })
    }

    /// The next hundred jobs after `after_id` that have not changed for `age` and leave the sweep
    /// nothing to do. Each comes with the id of its container.
    pub(in crate::lifecycle) fn older_than(
        &self,
        age: Duration,
        after_id: &str,
    ) -> Result<Vec<(String, Option<String>)>, LedgerError> {
        let select = "
            SELECT id, (SELECT key FROM holdings WHERE pool = ?1 AND job_id = id AND kind = 'container')
            FROM jobs WHERE pool = ?1 AND id > ?2 AND updated_at < ?3
              AND NOT EXISTS (SELECT 1 FROM holdings WHERE pool = ?1 AND job_id = id AND duty != 'held')
              AND NOT EXISTS (SELECT 1 FROM parked WHERE pool = ?1 AND job_id = id)
            ORDER BY id LIMIT 100";
        self.rows(select, (&self.pool, after_id, before(age)), |row| row.try_into())
    }

    /// Deletes these jobs, except any that has changed within `age`.
    pub(in crate::lifecycle) fn forget(
        &self,
        job_ids: &[String],
        age: Duration,
    ) -> Result<(), LedgerError> {
        let delete = "DELETE FROM jobs
            WHERE pool = ? AND id IN (SELECT value FROM json_each(?)) AND +updated_at < ?";
        let job_ids = serde_json::Value::from(job_ids).to_string();
        self.execute(delete, (&self.pool, job_ids, before(age))).map(drop)
    }
}

pub(super) fn damaged(
    what: impl Into<Box<dyn std::error::Error + Send + Sync>>,
) -> rusqlite::Error {
    rusqlite::Error::FromSqlConversionFailure(0, Type::Text, what.into())
}

pub(super) fn parse<T: FromStr>(word: &str) -> rusqlite::Result<T> {
    word.parse().map_err(|_| damaged("it holds a word that this version does not know"))
}

fn read(db: &Connection, row: &Row<'_>) -> rusqlite::Result<Record> {
    let report: Vec<u8> = row.get("report")?;
    let data = || serde_json::from_slice(&report).map_err(damaged);
    let stage = match row.get("stage")? {
        0 => Stage::Attempting,
        1 => Stage::Filled(data()?),
        2 => Stage::Decided(data()?),
        3 => Stage::Sealed(report),
        other => return Err(rusqlite::Error::IntegralValueOutOfRange(0, other)),
    };
    let (pool, job_id): (String, String) = (row.get("pool")?, row.get("id")?);
    let word = |column| row.get::<_, Option<String>>(column);
    let wait = word("waiting_for")?.as_deref().map(parse).transpose()?;
    Ok(Record::from(State {
        fingerprint: row.get("fingerprint")?,
        stage,
        transition: word("transition")?.as_deref().map(parse).transpose()?,
        attempts: row.get("attempts")?,
        open_attempts: row.get("open_attempts")?,
        outages: row.get("outages")?,
        saw_running: row.get("saw_running")?,
        last_wait: wait.zip(row.get::<_, Option<i64>>("waiting_since")?.map(time)),
        first_attempt_at: row.get::<_, Option<i64>>("first_attempt_at")?.map(time),
        pins: serde_json::from_str(&row.get::<_, String>("pins")?).map_err(damaged)?,
        holdings: read_holdings(db, &pool, &job_id)?,
        updated_at: time(row.get("updated_at")?),
        job_id,
    }))
}

fn read_holdings(db: &Connection, pool: &str, job_id: &str) -> rusqlite::Result<Vec<Holding>> {
    let mut select = db.prepare_cached(
        "SELECT kind, key, detail, duty FROM holdings WHERE pool = ? AND job_id = ?",
    )?;
    let holdings = select.query_map((pool, job_id), |row| {
        let (kind, key, detail, duty): (String, String, String, String) = row.try_into()?;
        let resource = Resource::from_columns(&kind, key, detail);
        Ok(Holding {
            resource: resource.ok_or_else(|| damaged("unknown holding"))?,
            duty: parse(&duty)?,
        })
    });
    holdings?.collect()
}

pub(super) fn json(value: &impl serde::Serialize) -> rusqlite::Result<String> {
    serde_json::to_string(value)
        .map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))
}

fn write_job(db: &Connection, pool: &str, record: &Record) -> rusqlite::Result<()> {
    let (stage, report) = match &record.stage {
        Stage::Attempting => (0, Vec::new()),
        Stage::Filled(data) => (1, json(data)?.into_bytes()),
        Stage::Decided(data) => (2, json(data)?.into_bytes()),
        Stage::Sealed(event) => (3, event.clone()),
    };
    let mut upsert = db.prepare_cached(
        "INSERT INTO jobs (pool, id, fingerprint, stage, report, transition, attempts, open_attempts,
                           outages, saw_running, waiting_for, waiting_since, first_attempt_at, pins,
                           updated_at)
         VALUES (:pool, :id, :fingerprint, :stage, :report, :transition, :attempts, :open_attempts,
                 :outages, :saw_running, :waiting_for, :waiting_since, :first_attempt_at, :pins,
                 :updated_at)
         ON CONFLICT DO UPDATE SET
            fingerprint = :fingerprint, stage = :stage, report = :report, transition = :transition,
            attempts = :attempts, open_attempts = :open_attempts, outages = :outages,
            saw_running = :saw_running,
            waiting_for = :waiting_for, waiting_since = :waiting_since,
            first_attempt_at = :first_attempt_at, pins = :pins, updated_at = :updated_at",
    )?;
    let written = upsert.execute(named_params! {
        ":pool": pool,
        ":id": record.job_id,
        ":fingerprint": record.fingerprint,
        ":stage": stage,
        ":report": report,
        ":transition": record.transition.map(<&str>::from),
        ":attempts": record.attempts,
        ":open_attempts": record.open_attempts,
        ":outages": record.outages,
        ":saw_running": record.saw_running,
        ":waiting_for": record.last_wait.map(|(wait, _)| wait.as_str()),
        ":waiting_since": record.last_wait.map(|(_, since)| milliseconds(since)),
        ":first_attempt_at": record.first_attempt_at.map(milliseconds),
        ":pins": json(&record.pins)?,
        ":updated_at": milliseconds(record.updated_at),
    });
    written.map(drop)
}

/// Holdings that have not changed keep their rows, and with them their age and their order.
fn write_holdings(db: &Connection, pool: &str, record: &Record) -> rusqlite::Result<()> {
    let stored = read_holdings(db, pool, &record.job_id)?;
    for gone in stored.iter().filter(|holding| !record.holdings.contains(holding)) {
        let (kind, key, _) = gone.resource.to_columns();
        db.prepare_cached(
            "DELETE FROM holdings WHERE pool = ? AND job_id = ? AND kind = ? AND key = ?",
        )?
        .execute((pool, &record.job_id, kind, key))?;
    }
    for new in record.holdings.iter().filter(|holding| !stored.contains(holding)) {
        let ((kind, key, detail), now) = (new.resource.to_columns(), now());
        let (duty, due_at) = (<&str>::from(new.duty), (new.duty != Duty::Held).then_some(now));
        db.prepare_cached("INSERT INTO holdings VALUES (?, ?, ?, ?, ?, ?, ?, ?)")?.execute((
            pool,
            &record.job_id,
            kind,
            key,
            detail,
            duty,
            now,
            due_at,
        ))?;
    }
    Ok(())
}
