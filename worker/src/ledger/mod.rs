//! What survives a crash: the jobs, sandboxes and snapshots, in SQLite, and the locks on them. The
//! workers of a host share one ledger. No other module holds SQL.

mod error;
mod jobs;
mod locks;
mod parked;
mod programs;
mod requests;
mod sandboxes;
mod schema;
mod snapshots;
#[cfg(test)]
mod tests;
mod writer;

use std::{
    fs,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use rusqlite::{Connection, Params, Row, Transaction, TransactionBehavior};
use tokio::time::Instant;

pub use self::{
    error::LedgerError,
    locks::{Holder, Key, Locks, Use},
    parked::Parked,
    requests::Listener,
};
use crate::{
    backoff::Backoff,
    clock::{Clock, Time},
    file_lock::Guard,
    source::cache::BOOT_ID,
};

const FILE_NAME: &str = "ledger.db";
/// Another worker's write is over long before this, so only a longer wait is a fault.
const USUAL_WAIT: Duration = Duration::from_secs(2);

pub type Result<T, E = rusqlite::Error> = std::result::Result<T, E>;

/// One pool's part of the ledger, as one process has it.
pub struct Ledger {
    pool: String,
    /// For `longshore local`: the program that this process serves.
    program: Option<String>,
    clock: Clock,
    /// `None` for a ledger in memory.
    directory: Option<PathBuf>,
    /// Reads have a connection of their own, so that they never wait for a write.
    reader: Arc<Mutex<Connection>>,
    writer: Arc<Mutex<Connection>>,
    /// Writes queue here, and not in a thread each.
    write_queue: tokio::sync::Mutex<()>,
    locks: Locks,
    /// Each clone is a call that has failed, and is being repeated.
    failing_calls: Arc<()>,
}

/// The tables, for one read or one transaction.
pub struct Tables<'a> {
    db: &'a Connection,
    pool: &'a str,
    program: Option<&'a str>,
    pub now: Time,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Durability {
    /// The write survives the death of a process. After a power cut, its work is done again.
    Cached,
    /// The write is on the disk, because something follows that cannot be taken back.
    Flushed,
}

impl Ledger {
    /// Creates or migrates the ledger as needed. `process` is the name that its locks bear.
    pub fn open(
        directory: &Path,
        pool: &str,
        process: &str,
        clock: Clock,
    ) -> Result<Self, LedgerError> {
        let made = fs::DirBuilder::new()
            .recursive(true)
            .mode(0o750)
            .create(directory.join(locks::DIRECTORY));
        made.map_err(|error| LedgerError::from_io(directory, &error))?;
        let [writer, reader] = schema::open_for_writing(directory)?.map(shared);
        let locks = Locks::in_directory(directory, pool, process);
        Ok(Self::new(pool, clock, Some(directory), (reader, writer), locks))
    }

    /// Changes nothing, and does not look for damage.
    pub fn open_read_only(directory: &Path, pool: &str) -> Result<Self, LedgerError> {
        let db = shared(schema::open_for_reading(directory)?);
        let locks = Locks::in_directory(directory, pool, "");
        Ok(Self::new(pool, crate::clock::system(), Some(directory), (Arc::clone(&db), db), locks))
    }

    /// One that ends with this process.
    pub fn temporary(pool: &str, process: &str, clock: Clock) -> Result<Self, LedgerError> {
        let db = schema::open_in_memory();
        let db = shared(db.map_err(|error| LedgerError::from_sqlite(Path::new(""), &error))?);
        Ok(Self::new(pool, clock, None, (Arc::clone(&db), db), Locks::in_memory(pool, process)))
    }

    fn new(
        pool: &str,
        clock: Clock,
        directory: Option<&Path>,
        (reader, writer): (Arc<Mutex<Connection>>, Arc<Mutex<Connection>>),
        locks: Locks,
    ) -> Self {
        Self {
            pool: pool.to_owned(),
            program: None,
            clock,
            directory: directory.map(Path::to_owned),
            reader,
            writer,
            write_queue: tokio::sync::Mutex::default(),
            locks,
            failing_calls: Arc::default(),
        }
    }

    pub fn for_program(self, program: &str) -> Self {
        Self { program: Some(program.to_owned()), ..self }
    }

    pub fn program(&self) -> Option<&str> {
        self.program.as_deref()
    }

    pub fn now(&self) -> Time {
        (self.clock)()
    }

    pub fn locks(&self) -> &Locks {
        &self.locks
    }

    /// Whether something is waiting for the ledger to work again.
    pub fn is_failing(&self) -> bool {
        Arc::strong_count(&self.failing_calls) > 1
    }

    pub fn try_read<T>(
        &self,
        read: impl FnOnce(&Tables<'_>) -> Result<T>,
    ) -> Result<T, LedgerError> {
        let db = self.reader.lock().unwrap_or_else(PoisonError::into_inner);
        read(&self.tables(&db)).map_err(|error| self.explain(&error))
    }

    pub async fn read<T>(&self, read: impl Fn(&Tables<'_>) -> Result<T>) -> T {
        self.insist(|| std::future::ready(self.try_read(&read))).await
    }

    /// Runs `write` as one transaction, which either happens or not if the future is dropped.
    pub async fn write<T>(
        &self,
        durability: Durability,
        write: impl Fn(&Tables<'_>) -> Result<T>,
    ) -> T {
        let transact = || {
            let db = self.writer.lock().unwrap_or_else(PoisonError::into_inner);
            let mode = if durability == Durability::Flushed { "FULL" } else { "NORMAL" };
            db.pragma_update(None, "synchronous", mode)?;
            let transaction = Transaction::new_unchecked(&db, TransactionBehavior::Immediate)?;
            let written = write(&self.tables(&db))?;
            transaction.commit().map(|()| written)
        };
        self.insist(|| async {
            let _first = self.write_queue.lock().await;
            let written = match self.directory {
                Some(_) => tokio::task::block_in_place(transact),
                None => transact(),
            };
            written.map_err(|error| self.explain(&error))
        })
        .await
    }

    /// `None` if someone else holds it.
    pub async fn lock(&self, key: Key<'_>) -> Option<Guard> {
        let explain = |error| LedgerError::from_io(self.directory(), &error);
        self.insist(|| std::future::ready(self.locks.try_take(key).map_err(explain))).await
    }

    /// Says who has it, if it is not to be had. A caller may go on without one whose holder is frozen.
    pub async fn lock_unless_frozen(&self, key: Key<'_>) -> (Use, Option<Guard>) {
        match self.lock(key).await {
            Some(lock) => (Use::Free, Some(lock)),
            None if self.locks.use_of(key, self.now()) == Use::Frozen => (Use::Frozen, None),
            None => (Use::Working, None),
        }
    }

    /// Repeats a call until it works. While the disk is full a job waits here, unacknowledged, and
    /// loses nothing.
    async fn insist<T, F>(&self, call: impl Fn() -> F) -> T
    where
        F: Future<Output = Result<T, LedgerError>>,
    {
        let (began, mut backoff, mut failing) = (Instant::now(), Backoff::new(), None);
        loop {
            match call().await {
                Ok(answer) => return answer,
                Err(LedgerError::Locked(_)) if began.elapsed() < USUAL_WAIT => continue,
                Err(error) => tracing::error!(%error, "waiting for the ledger"),
            }
            failing.get_or_insert_with(|| Arc::clone(&self.failing_calls));
            backoff.pause().await;
        }
    }

    /// The processes that keep others waiting: frozen workers, and whoever has had the ledger locked for a while.
    pub async fn stuck_processes(&self) -> Vec<Holder> {
        let mut stuck = self.locks.frozen_workers(self.now());
        let writer = || self.directory.as_deref().and_then(writer::of);
        let Some(first) = writer() else { return stuck };
        // A busy worker lets go of the lock many times in this span.
        for _ in 0..50 {
            tokio::time::sleep(Duration::from_millis(10)).await;
            if writer().is_none_or(|now| now.process != first.process) {
                return stuck;
            }
        }
        let index = stuck.iter().position(|known| known.process == first.process);
        let mut holder = index.map_or(first, |index| stuck.remove(index));
        holder.locks.insert(0, "the ledger".to_owned());
        stuck.push(holder);
        stuck
    }

    /// Reads the whole file to find damage.
    pub fn check(&self) -> Result<(), LedgerError> {
        schema::check_pages(
            &self.reader.lock().unwrap_or_else(PoisonError::into_inner),
            self.directory(),
        )
    }

    /// A text that is equal for the workers that share this directory, and only for those. A copy
    /// of the directory has another inode, and a clone of the machine has another boot id.
    pub fn identity(&self) -> Result<String, LedgerError> {
        let id: String = self.try_read(|tables| {
            tables.db.query_row("SELECT id FROM identity", [], |row| row.get(0))
        })?;
        let file = fs::metadata(self.directory().join(FILE_NAME));
        let inode = file.map_err(|error| LedgerError::from_io(self.directory(), &error))?.ino();
        Ok(format!("{id}.{inode}.{}", BOOT_ID.trim()))
    }

    fn tables<'a>(&'a self, db: &'a Connection) -> Tables<'a> {
        Tables { db, pool: &self.pool, program: self.program(), now: self.now() }
    }

    fn directory(&self) -> &Path {
        self.directory.as_deref().unwrap_or(Path::new(""))
    }

    fn explain(&self, error: &rusqlite::Error) -> LedgerError {
        LedgerError::from_sqlite(self.directory(), error)
    }
}

#[cfg(test)]
impl Ledger {
    /// The same temporary ledger, as another process would have it.
    pub fn for_process(&self, process: &str) -> Self {
        let connections = (Arc::clone(&self.reader), Arc::clone(&self.writer));
        Self::new(
            &self.pool,
            Arc::clone(&self.clock),
            None,
            connections,
            self.locks.for_process(process),
        )
    }

    /// Makes every write fail, as on a full disk, or work again.
    pub fn set_full(&self, is_full: bool) {
        self.writer.lock().unwrap().pragma_update(None, "query_only", is_full).unwrap();
    }
}

fn shared(db: Connection) -> Arc<Mutex<Connection>> {
    db.set_prepared_statement_cache_capacity(64);
    Arc::new(Mutex::new(db))
}

impl Tables<'_> {
    fn rows<T>(
        &self,
        statement: &str,
        values: impl Params,
        read: impl FnMut(&Row<'_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.db.prepare_cached(statement)?.query_map(values, read)?.collect()
    }

    /// The first column of the first row.
    fn value<T: rusqlite::types::FromSql>(
        &self,
        statement: &str,
        values: impl Params,
    ) -> Result<Option<T>> {
        let mut statement = self.db.prepare_cached(statement)?;
        statement.query(values)?.next()?.map_or(Ok(None), |row| row.get(0))
    }

    fn exists(&self, statement: &str, values: impl Params) -> Result<bool> {
        self.db.prepare_cached(statement)?.exists(values)
    }

    /// Gives the number of rows that changed.
    fn execute(&self, statement: &str, values: impl Params) -> Result<usize> {
        self.db.prepare_cached(statement)?.execute(values)
    }
}

fn json(value: &impl serde::Serialize) -> Result<String> {
    serde_json::to_string(value)
        .map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))
}
