//! A map of bytes to bytes that may grow with a tree while memory does not.

use rusqlite::{Connection, OptionalExtension};

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot keep a temporary list of paths: {0}; point TMPDIR at a writable directory with free space"
)]
pub struct SpillError(#[from] rusqlite::Error);

/// A nameless SQLite database: it lives in 1 MiB of cache, and past that in a deleted temporary
/// file. It costs nothing until the first insert.
#[derive(Default)]
pub struct SpillMap(Option<Connection>);

impl SpillMap {
    pub fn insert(&mut self, key: &[u8], value: &[u8]) -> Result<(), SpillError> {
        let connection = match &mut self.0 {
            Some(connection) => connection,
            unopened => unopened.insert(open()?),
        };
        connection
            .prepare_cached("INSERT OR REPLACE INTO map VALUES (?, ?)")
            .and_then(|mut insert| insert.execute((key, value)))
            .map(drop)
            .map_err(SpillError)
    }

    pub fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>, SpillError> {
        let Some(connection) = &self.0 else { return Ok(None) };
        connection
            .prepare_cached("SELECT value FROM map WHERE key = ?")
            .and_then(|mut select| select.query_row([key], |row| row.get(0)).optional())
            .map_err(SpillError)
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

#[cfg(test)]
mod tests {
    use super::SpillMap;

    #[test]
    fn it_holds_more_than_its_cache() {
        let mut map = SpillMap::default();
        assert_eq!(map.get(b"missing").unwrap(), None);
        for number in 0..3000_u32 {
            map.insert(&number.to_be_bytes(), &[number as u8; 1000]).unwrap();
        }
        assert_eq!(map.get(&7_u32.to_be_bytes()).unwrap(), Some(vec![7; 1000]));
    }
}
