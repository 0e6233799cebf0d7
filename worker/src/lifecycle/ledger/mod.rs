//! What survives a crash: each job's record, in SQLite, shared by the workers of a host.
//!
//! Every call here blocks. A worker makes them on the ledger's own thread, through a `Store`.

mod census;
mod holdings;
mod leases;
mod locks;
mod parked;
mod places;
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
use rusqlite::{Connection, ErrorCode, Params, Row, Transaction, TransactionBehavior};

pub use self::{
    census::Sandbox,
    holdings::{Backlog, WAIT_REFRESH},
    leases::{Lease, Terms},
    parked::Parked,
};
use crate::{printable, source::cache::BOOT_ID};

const FILE_NAME: &str = "ledger.db";
const LISTS: &str = "written";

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
        let mut builder = fs::DirBuilder::new();
        for part in [Path::new(locks::DIRECTORY), &Path::new(LISTS).join(pool.to_string())] {
            let made = builder.recursive(true).mode(0o750).create(directory.join(part));
            made.map_err(|error| LedgerError::from_io(directory, &error))?;
        }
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
        connection.set_prepared_statement_cache_capacity(64);
        Self { directory: directory.to_owned(), pool: pool.to_string(), connection }
    }

    /// Where the pool's unfinished jobs keep the lists of what they have written.
    pub fn lists_directory(&self) -> PathBuf {
        self.directory.join(LISTS).join(&self.pool)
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

    /// Gives the number of rows that changed.
    fn execute(&self, statement: &str, values: impl Params) -> Result<usize, LedgerError> {
        self.query(|db| db.prepare_cached(statement)?.execute(values))
    }

    fn exists(&self, statement: &str, values: impl Params) -> Result<bool, LedgerError> {
        self.query(|db| db.prepare_cached(statement)?.exists(values))
    }

    /// Runs `write` as one transaction. One that a removal or an event follows is binding, and is
    /// flushed to the disk, since those cannot be taken back. The others survive the death of a
    /// process, and are repeated after a power cut.
    fn transact<T>(
        &self,
        is_binding: bool,
        write: impl FnOnce() -> Result<T, LedgerError>,
    ) -> Result<T, LedgerError> {
        let transaction = self.query(|db| {
            db.pragma_update(None, "synchronous", if is_binding { "FULL" } else { "NORMAL" })?;
            Transaction::new_unchecked(&self.connection, TransactionBehavior::Immediate)
        })?;
        let written = write()?;
        self.query(|_| transaction.commit()).map(|()| written)
    }

    /// A text that is equal for the workers that share this directory, and only for those. A copy
    /// of the directory has another inode, and a clone of the machine has another boot id.
    pub fn identity(&self) -> Result<String, LedgerError> {
        let id: String =
            self.query(|db| db.query_row("SELECT id FROM identity", [], |row| row.get(0)))?;
        let file = fs::metadata(self.directory.join(FILE_NAME));
        let inode = file.map_err(|error| LedgerError::from_io(&self.directory, &error))?.ino();
        Ok(format!("{id}.{inode}.{}", BOOT_ID.trim()))
    }

    /// The job need not have been seen yet.
    pub fn cancel(&self, job_id: &str) -> Result<(), LedgerError> {
        self.note_cancel(job_id, false)
    }

    fn note_cancel(&self, job_id: &str, is_release: bool) -> Result<(), LedgerError> {
        let upsert = "
            INSERT INTO cancels (pool, id, updated_at, is_release) VALUES (?1, ?2, ?3, ?4)
            ON CONFLICT DO UPDATE SET updated_at = ?3, is_release = max(is_release, ?4)";
        self.execute(upsert, (&self.pool, job_id, now(), is_release)).map(drop)
    }

    pub fn is_cancelled(&self, job_id: &str) -> Result<bool, LedgerError> {
        self.exists("SELECT 1 FROM cancels WHERE pool = ? AND id = ?", (&self.pool, job_id))
    }

    pub fn is_released(&self, job_id: &str) -> Result<bool, LedgerError> {
        let select = "SELECT 1 FROM cancels WHERE pool = ? AND id = ? AND is_release";
        self.exists(select, (&self.pool, job_id))
    }

    /// Forgets the cancels, and the renewals and sandboxes that have ended, once they are this old.
    pub fn forget_old_requests(&self, age: Duration) -> Result<(), LedgerError> {
        let values = (&self.pool, before(age));
        // A job deletes its own lists, unless its message is lost.
        for list in fs::read_dir(self.lists_directory()).into_iter().flatten().flatten() {
            let changed_at = list.metadata().and_then(|found| found.modified());
            if changed_at.is_ok_and(|time| milliseconds(time) < values.1) {
                let _ = fs::remove_file(list.path());
            }
        }
        self.execute("DELETE FROM cancels WHERE pool = ? AND updated_at < ?", values)?;
        self.execute("DELETE FROM renewals WHERE pool = ? AND expires_at < ?", values)?;
        self.execute("DELETE FROM sandboxes WHERE pool = ? AND ended_at < ?", values).map(drop)
    }
}

/// The ledger stores times as milliseconds since 1970.
fn milliseconds(time: SystemTime) -> i64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as i64
}

fn time(milliseconds: i64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(milliseconds.unsigned_abs())
}

fn time_until(milliseconds: i64) -> Duration {
    Duration::from_millis(milliseconds.saturating_sub(now()).max(0).unsigned_abs())
}

fn now() -> i64 {
    milliseconds(SystemTime::now())
}

fn before(age: Duration) -> i64 {
    now() - age.as_millis() as i64
}
