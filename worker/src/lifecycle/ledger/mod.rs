//! What survives a crash: each job's record, in SQLite, shared by the workers of a host.
//!
//! Every call here blocks. A worker makes them on the ledger's own thread, through a `Store`.

mod holdings;
mod locks;
mod records;
mod schema;
#[cfg(test)]
mod tests;

use std::{
    fs, io,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use longshore_messages::Pool;
use rusqlite::{Connection, ErrorCode, Params, Row, params};

pub use self::holdings::{Backlog, WAIT_REFRESH};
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
    #[error("the ledger's thread has ended; restart the worker, and please report this as a bug")]
    ThreadEnded,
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

/// One pool's part of the ledger. Save a record only while holding its job's lock.
pub struct Ledger {
    directory: PathBuf,
    pool: String,
    connection: Connection,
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
        connection.set_prepared_statement_cache_capacity(32);
        Self { directory: directory.to_owned(), pool: pool.to_string(), connection }
    }

    fn query<T>(
        &self,
        run: impl FnOnce(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T, LedgerError> {
        run(&self.connection).map_err(|error| LedgerError::from_sqlite(&self.directory, &error))
    }

    fn rows<T>(
        &self,
        statement: &str,
        values: impl Params,
        read: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>, LedgerError> {
        self.query(|db| db.prepare_cached(statement)?.query_map(values, read)?.collect())
    }

    /// A text that is equal for the workers that share this directory, and only for those. A copy
    /// of the directory has another inode, and a clone of the machine has another boot id.
    pub fn identity(&self) -> Result<String, LedgerError> {
        let id: String =
            self.query(|db| db.query_row("SELECT id FROM identity", [], |row| row.get(0)))?;
        let file = fs::metadata(self.directory.join(FILE_NAME));
        let inode = file.map_err(|error| LedgerError::from_io(&self.directory, &error))?.ino();
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        Ok(format!("{id}.{inode}.{}", boot.trim()))
    }

    /// The job need not have been seen yet.
    pub fn cancel(&self, job_id: &str) -> Result<(), LedgerError> {
        let insert = "INSERT OR REPLACE INTO cancels (pool, id, updated_at) VALUES (?, ?, ?)";
        self.query(|db| db.execute(insert, params![self.pool, job_id, now()]).map(drop))
    }

    pub fn is_cancelled(&self, job_id: &str) -> Result<bool, LedgerError> {
        let select = "SELECT 1 FROM cancels WHERE pool = ? AND id = ?";
        self.query(|db| db.prepare_cached(select)?.exists((&self.pool, job_id)))
    }

    pub fn forget_cancels(&self, age: Duration) -> Result<(), LedgerError> {
        let delete = "DELETE FROM cancels WHERE pool = ? AND updated_at < ?";
        self.query(|db| db.execute(delete, (&self.pool, before(age))).map(drop))
    }
}

/// The ledger stores times as milliseconds since 1970.
fn milliseconds(time: SystemTime) -> i64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as i64
}

fn now() -> i64 {
    milliseconds(SystemTime::now())
}

fn before(age: Duration) -> i64 {
    now() - age.as_millis() as i64
}
