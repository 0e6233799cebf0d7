//! What survives a crash: a row for each job, in SQLite, shared by the workers of a host.

mod locks;
mod row;
mod schema;

use std::{
    fs, io,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
    time::{Duration, SystemTime},
};

use longshore_messages::Pool;
use rusqlite::{Connection, ErrorCode, OptionalExtension, Params, params};

pub use self::{
    locks::Lock,
    row::{Row, Stage, fingerprint},
};
use crate::printable;

const FILE_NAME: &str = "ledger.db";

#[derive(Debug, thiserror::Error)]
pub enum LedgerError {
    #[error("cannot use the state directory {}: {cause}; give --state-dir a writable directory with free space, on a local disk", printable::path(.directory))]
    Unusable { directory: PathBuf, cause: String },
    #[error("there is no ledger in {}; give the --state-dir of the pool's workers", printable::path(.0))]
    Missing(PathBuf),
    #[error("the ledger {} is damaged or is not a ledger ({cause}), and was left as it is; restore it from a backup, or move it away to start without the memory of past jobs", printable::path(.file))]
    Damaged { file: PathBuf, cause: String },
    #[error("the ledger {} has version {found}, from a newer Longshore (this one knows version {known}), and was left as it is; upgrade Longshore", printable::path(.file))]
    Newer { file: PathBuf, found: u32, known: usize },
}

impl LedgerError {
    fn from_io(directory: &Path, error: &io::Error) -> Self {
        Self::Unusable { directory: directory.to_owned(), cause: error.to_string() }
    }

    fn from_sqlite(directory: &Path, error: &rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            // Without a code, a stored value was not what it should be.
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) | None => {
                Self::Damaged { file: directory.join(FILE_NAME), cause: error.to_string() }
            }
            Some(_) => Self::Unusable { directory: directory.to_owned(), cause: error.to_string() },
        }
    }
}

/// One pool's part of the ledger. Change a row only while holding its job's lock.
pub struct Ledger {
    directory: PathBuf,
    pool: String,
    connection: Mutex<Connection>,
}

impl Ledger {
    /// Creates or migrates the ledger as needed.
    pub fn open(directory: &Path, pool: &Pool) -> Result<Self, LedgerError> {
        let made = fs::DirBuilder::new()
            .recursive(true)
            .mode(0o750)
            .create(directory.join(locks::DIRECTORY));
        made.map_err(|error| LedgerError::from_io(directory, &error))?;
        Ok(Self::with(schema::open_for_writing(directory)?, directory, pool))
    }

    /// Changes nothing. With `thorough`, reads the whole file to find damage.
    pub fn open_read_only(
        directory: &Path,
        pool: &Pool,
        thorough: bool,
    ) -> Result<Self, LedgerError> {
        let connection = schema::open_for_reading(directory, thorough)?;
        Ok(Self::with(
            connection.ok_or_else(|| LedgerError::Missing(directory.to_owned()))?,
            directory,
            pool,
        ))
    }

    fn with(connection: Connection, directory: &Path, pool: &Pool) -> Self {
        Self {
            directory: directory.to_owned(),
            pool: pool.to_string(),
            connection: Mutex::new(connection),
        }
    }

    fn query<T>(
        &self,
        run: impl FnOnce(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T, LedgerError> {
        // In place rather than on another task, so that no write can outlive its job's lock.
        tokio::task::block_in_place(|| {
            run(&self.connection.lock().unwrap_or_else(PoisonError::into_inner))
        })
        .map_err(|error| LedgerError::from_sqlite(&self.directory, &error))
    }

    fn rows(&self, condition: &str, values: impl Params) -> Result<Vec<Row>, LedgerError> {
        let select = format!("SELECT * FROM jobs WHERE {condition}");
        self.query(|db| db.prepare_cached(&select)?.query_map(values, Row::read)?.collect())
    }

    /// Equal for the workers that share this directory, and only for those: a copy of it has
    /// another inode, and a clone of the machine another boot.
    pub fn identity(&self) -> Result<String, LedgerError> {
        let id: String =
            self.query(|db| db.query_row("SELECT id FROM identity", [], |row| row.get(0)))?;
        let file = fs::metadata(self.directory.join(FILE_NAME));
        let inode = file.map_err(|error| LedgerError::from_io(&self.directory, &error))?.ino();
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        Ok(format!("{id}.{inode}.{}", boot.trim()))
    }

    pub fn row(&self, job_id: &str) -> Result<Option<Row>, LedgerError> {
        Ok(self.rows("pool = ? AND id = ?", (&self.pool, job_id))?.pop())
    }

    /// Verdicts are flushed to the disk, since a removal or an event follows that cannot be taken
    /// back. The other steps survive the death of a process, and are repeated after a power cut.
    pub fn save(&self, row: &Row) -> Result<(), LedgerError> {
        let is_binding = row.owes_removal || matches!(row.stage, Stage::Sealed(_));
        self.query(|db| {
            db.pragma_update(None, "synchronous", if is_binding { "FULL" } else { "NORMAL" })?;
            row.write(db, &self.pool, now())
        })
    }

    /// Also for a job that has not been seen yet.
    pub fn cancel(&self, job_id: &str) -> Result<(), LedgerError> {
        let insert = "INSERT OR REPLACE INTO cancels (pool, id, updated_at) VALUES (?, ?, ?)";
        self.query(|db| db.execute(insert, params![self.pool, job_id, now()]).map(drop))
    }

    pub fn is_cancelled(&self, job_id: &str) -> Result<bool, LedgerError> {
        let select = "SELECT 1 FROM cancels WHERE pool = ? AND id = ?";
        self.query(|db| db.prepare_cached(select)?.exists((&self.pool, job_id)))
    }

    /// The job, of any pool, that owes this container's removal.
    pub fn who_owes_removal(&self, container_id: &str) -> Result<Option<String>, LedgerError> {
        let select = "SELECT id FROM jobs WHERE container_id = ? AND owes_removal";
        self.query(|db| {
            db.prepare_cached(select)?.query_row([container_id], |row| row.get(0)).optional()
        })
    }

    /// The execs that unfinished jobs may have left running in this container.
    pub fn unfinished_execs(&self, container_id: &str) -> Result<Vec<String>, LedgerError> {
        let rows = self.rows("container_id = ? AND stage = 0", [container_id])?;
        Ok(rows.into_iter().flat_map(|row| row.exec_ids).collect())
    }

    /// Whether another job has asked for a container of this name, and may still replace it. One
    /// that has been silent for an hour must have lost its message.
    pub fn is_being_created(&self, name: &str, by_other_than: &str) -> Result<bool, LedgerError> {
        let condition =
            "pool = ? AND stage = 0 AND requested_name = ? AND id != ? AND updated_at > ?";
        Ok(!self
            .rows(condition, (&self.pool, name, by_other_than, before(Duration::from_secs(3600))))?
            .is_empty())
    }

    /// Whether a job is running on the container with this name, or whose id begins so.
    pub fn is_being_filled(&self, container: &str) -> Result<bool, LedgerError> {
        let condition =
            "pool = ?1 AND stage = 0 AND (container_name = ?2 OR instr(container_id, ?2) = 1)";
        Ok(self
            .rows(condition, (&self.pool, container))?
            .iter()
            .any(|row| self.is_running(&row.job_id)))
    }

    pub fn owed_removals(&self) -> Result<Vec<Row>, LedgerError> {
        self.rows("pool = ? AND owes_removal", [&self.pool])
    }

    /// Whether any failed job has asked for a container that it would have to remove.
    pub fn awaits_late_containers(&self) -> Result<bool, LedgerError> {
        let select =
            "SELECT 1 FROM jobs WHERE pool = ? AND requested_name IS NOT NULL AND stage >= 2";
        self.query(|db| db.prepare_cached(select)?.exists([&self.pool]))
    }

    pub fn unfinished(&self, limit: u32) -> Result<Vec<Row>, LedgerError> {
        self.rows("pool = ? AND stage < 3 ORDER BY updated_at LIMIT ?", (&self.pool, limit))
    }

    pub fn recently_finished(&self, limit: u32) -> Result<Vec<Row>, LedgerError> {
        self.rows("pool = ? AND stage = 3 ORDER BY updated_at DESC LIMIT ?", (&self.pool, limit))
    }

    /// The next hundred rows after `after_id` that have not changed for `age`.
    pub fn older_than(&self, age: Duration, after_id: &str) -> Result<Vec<Row>, LedgerError> {
        let condition =
            "pool = ? AND id > ? AND updated_at < ? AND NOT owes_removal ORDER BY id LIMIT 100";
        self.rows(condition, (&self.pool, after_id, before(age)))
    }

    /// Deletes the row, unless it has changed within `age`.
    pub fn forget(&self, job_id: &str, age: Duration) -> Result<(), LedgerError> {
        let delete = "DELETE FROM jobs WHERE pool = ? AND id = ? AND updated_at < ?";
        self.query(|db| db.execute(delete, (&self.pool, job_id, before(age))).map(drop))
    }

    pub fn forget_cancels(&self, age: Duration) -> Result<(), LedgerError> {
        let delete = "DELETE FROM cancels WHERE pool = ? AND updated_at < ?";
        self.query(|db| db.execute(delete, (&self.pool, before(age))).map(drop))
    }
}

/// Times are milliseconds since 1970.
fn now() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64
}

fn before(age: Duration) -> i64 {
    now() - age.as_millis() as i64
}
