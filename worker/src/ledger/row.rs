//! A job's row, and how it is stored.

use std::time::{Duration, SystemTime};

use longshore_messages::{ContainerRef, EventData, InvalidJob, Job};
use rusqlite::{Connection, named_params, types::Type};
use sha2::{Digest, Sha256};

#[derive(Clone, Debug)]
pub struct Row {
    pub job_id: String,
    /// Tells this job from another with the same id.
    pub fingerprint: Vec<u8>,
    pub stage: Stage,
    pub attempts: u32,
    /// The attempts that have not ended: one that is running, and those whose worker died.
    pub open_attempts: u32,
    /// The only container that the job ever writes to or removes.
    pub container: Option<ContainerRef>,
    /// The name under which the job asked for a container. Past the verdict it stays set only if
    /// such a container is to be removed.
    pub requested_name: Option<String>,
    /// The tars of its latest transfer.
    pub exec_ids: Vec<String>,
    pub owes_removal: bool,
    pub updated_at: SystemTime,
}

/// Only ever moves forward.
#[derive(Clone, Debug)]
pub enum Stage {
    Attempting,
    /// Every source is in the container, which may still have to be started.
    Filled(EventData),
    /// The verdict is fixed: a failure if it has an `error`.
    Decided(EventData),
    /// The verdict's event, byte for byte.
    Sealed(Vec<u8>),
}

/// Equal for jobs that differ only in their metadata, or in how their JSON is spelt.
pub fn fingerprint(job: &Job) -> Result<Vec<u8>, InvalidJob> {
    let mut bare = job.clone();
    (bare.metadata, bare.version) = (None, None);
    bare.start.take_if(|start| *start == job.create.is_some());
    Ok(Sha256::digest(bare.to_json()?).to_vec())
}

impl Row {
    pub fn new(job_id: &str, fingerprint: Vec<u8>) -> Self {
        Self {
            job_id: job_id.to_owned(),
            fingerprint,
            stage: Stage::Attempting,
            attempts: 0,
            open_attempts: 0,
            container: None,
            requested_name: None,
            exec_ids: Vec::new(),
            owes_removal: false,
            updated_at: SystemTime::now(),
        }
    }

    pub(super) fn read(row: &rusqlite::Row<'_>) -> rusqlite::Result<Self> {
        let report: Vec<u8> = row.get("report")?;
        let data = || {
            serde_json::from_slice(&report).map_err(|error| {
                rusqlite::Error::FromSqlConversionFailure(0, Type::Blob, error.into())
            })
        };
        let stage = match row.get("stage")? {
            0 => Stage::Attempting,
            1 => Stage::Filled(data()?),
            2 => Stage::Decided(data()?),
            3 => Stage::Sealed(report),
            other => return Err(rusqlite::Error::IntegralValueOutOfRange(0, other)),
        };
        let container: (Option<String>, Option<String>) =
            (row.get("container_id")?, row.get("container_name")?);
        let updated_at = Duration::from_millis(row.get::<_, i64>("updated_at")?.unsigned_abs());
        Ok(Self {
            job_id: row.get("id")?,
            fingerprint: row.get("fingerprint")?,
            stage,
            attempts: row.get("attempts")?,
            open_attempts: row.get("open_attempts")?,
            container: container.0.zip(container.1).map(|(id, name)| ContainerRef::new(id, name)),
            requested_name: row.get("requested_name")?,
            exec_ids: row
                .get::<_, String>("exec_ids")?
                .split_whitespace()
                .map(str::to_owned)
                .collect(),
            owes_removal: row.get("owes_removal")?,
            updated_at: SystemTime::UNIX_EPOCH + updated_at,
        })
    }

    pub(super) fn write(&self, db: &Connection, pool: &str, now: i64) -> rusqlite::Result<()> {
        let json = |data| {
            serde_json::to_vec(data)
                .map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))
        };
        let (stage, report) = match &self.stage {
            Stage::Attempting => (0, Vec::new()),
            Stage::Filled(data) => (1, json(data)?),
            Stage::Decided(data) => (2, json(data)?),
            Stage::Sealed(event) => (3, event.clone()),
        };
        let mut upsert = db.prepare_cached(
            "INSERT INTO jobs (pool, id, fingerprint, stage, report, attempts, open_attempts, container_id,
                               container_name, requested_name, exec_ids, owes_removal, updated_at)
             VALUES (:pool, :id, :fingerprint, :stage, :report, :attempts, :open_attempts, :container_id,
                     :container_name, :requested_name, :exec_ids, :owes_removal, :now)
             ON CONFLICT DO UPDATE SET
                stage = :stage, report = :report, attempts = :attempts, open_attempts = :open_attempts,
                container_id = :container_id, container_name = :container_name,
                requested_name = :requested_name, exec_ids = :exec_ids, owes_removal = :owes_removal,
                updated_at = :now",
        )?;
        upsert
            .execute(named_params! {
                ":pool": pool,
                ":id": self.job_id,
                ":fingerprint": self.fingerprint,
                ":stage": stage,
                ":report": report,
                ":attempts": self.attempts,
                ":open_attempts": self.open_attempts,
                ":container_id": self.container.as_ref().map(|container| &container.id),
                ":container_name": self.container.as_ref().map(|container| &container.name),
                ":requested_name": self.requested_name,
                ":exec_ids": self.exec_ids.join(" "),
                ":owes_removal": self.owes_removal,
                ":now": now,
            })
            .map(drop)
    }
}
