//! A map of bytes to bytes that may grow with a tree while memory does not.

use longshore_messages::ErrorCode;
use rusqlite::{Connection, OptionalExtension};

use crate::failure::Failure;

/// A nameless SQLite database: it lives in 1 MiB of cache, and past that in a deleted temporary
/// file. It costs nothing until the first insert.
#[derive(Default)]
pub struct SpillMap(Option<Connection>);

impl SpillMap {
    pub fn insert(&mut self, key: &[u8], value: &[u8]) -> Result<(), Failure> {
        let connection = match &mut self.0 {
            Some(connection) => connection,
            unopened => unopened.insert(open().map_err(failure)?),
        };
        connection
            .prepare_cached("INSERT OR REPLACE INTO map VALUES (?, ?)")
            .and_then(|mut insert| insert.execute((key, value)))
            .map(drop)
            .map_err(failure)
    }

    pub fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>, Failure> {
        let Some(connection) = &self.0 else { return Ok(None) };
        connection
            .prepare_cached("SELECT value FROM map WHERE key = ?")
            .and_then(|mut select| select.query_row([key], |row| row.get(0)).optional())
            .map_err(failure)
    }
}

fn open() -> rusqlite::Result<Connection> {
    let connection = Connection::open("")?;
    connection.execute_batch(
        "PRAGMA journal_mode = OFF;
         PRAGMA cache_size = -1024;
         CREATE TABLE map (key BLOB PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;
         BEGIN;",
    )?;
    Ok(connection)
}

fn failure(error: rusqlite::Error) -> Failure {
    Failure::new(
        ErrorCode::LimitExceeded,
        format!(
            "cannot keep a temporary list of paths: {error}; point TMPDIR at a writable directory with free space"
        ),
    )
}
