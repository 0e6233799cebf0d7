//! Opens the ledger's file: refuses one that is damaged or newer, and migrates an older one.

use std::{fs::File, path::Path, time::Duration};

use rusqlite::{Connection, OpenFlags, backup::Backup};

use super::{FILE_NAME, LedgerError};

/// A ledger's version is the number of these that it has had. Append; never edit one.
const MIGRATIONS: &[&str] = &[
    include_str!("migrations/1.sql"),
    include_str!("migrations/2.sql"),
    include_str!("migrations/3.sql"),
    include_str!("migrations/4.sql"),
    include_str!("migrations/5.sql"),
];
/// "LONG", which marks the file as ours.
const APPLICATION_ID: u32 = 0x4c4f_4e47;
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

/// `None` if there is no ledger yet. An older one is read through a migrated temporary copy, since
/// workers of its own version may still be using it.
pub(super) fn open_for_reading(
    directory: &Path,
    thorough: bool,
) -> Result<Option<Connection>, LedgerError> {
    let current = |(db, version): (Connection, u32)| {
        if version as usize == MIGRATIONS.len() {
            return Ok(db);
        }
        let mut copy = Connection::open("")?;
        Backup::new(&db, &mut copy)?.step(-1)?;
        migrate(&mut copy).map(|()| copy)
    };
    let opened = check(directory, thorough)?.map(current).transpose();
    opened.map_err(|error| LedgerError::from_sqlite(directory, &error))
}

/// Opens the file read-only, and gives its version too.
fn check(directory: &Path, thorough: bool) -> Result<Option<(Connection, u32)>, LedgerError> {
    let file = directory.join(FILE_NAME);
    if !file.try_exists().map_err(|error| LedgerError::from_io(directory, &error))? {
        return Ok(None);
    }
    let inspect = || {
        let db = Connection::open_with_flags(&file, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        db.busy_timeout(BUSY_TIMEOUT)?;
        let select = "SELECT *, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id, pragma_user_version";
        let marks: (u32, u32, u32) = db.query_row(select, [], |row| row.try_into())?;
        let check = if thorough { "PRAGMA quick_check(1)" } else { "SELECT 'ok'" };
        let health: String = db.query_row(check, [], |row| row.get(0))?;
        Ok((db, marks, health))
    };
    let (db, (application, version, tables), health) =
        inspect().map_err(|error| LedgerError::from_sqlite(directory, &error))?;
    if version as usize > MIGRATIONS.len() {
        Err(LedgerError::Newer { file, found: version, known: MIGRATIONS.len() })
    } else if health != "ok" {
        Err(LedgerError::Damaged { file, cause: health.replace('\n', " ") })
    } else if tables == 0 {
        Ok(None)
    } else if application != APPLICATION_ID || version == 0 {
        Err(LedgerError::Damaged { file, cause: "it is some other database".to_owned() })
    } else {
        Ok(Some((db, version)))
    }
}

pub(super) fn open_for_writing(directory: &Path) -> Result<Connection, LedgerError> {
    // Workers that start together take turns: SQLite does not wait when it changes to WAL.
    let turn = File::open(directory).and_then(|handle| handle.lock().map(|()| handle));
    let _turn = turn.map_err(|error| LedgerError::from_io(directory, &error))?;
    check(directory, true)?;
    let open = || {
        let mut db = Connection::open(directory.join(FILE_NAME))?;
        db.busy_timeout(BUSY_TIMEOUT)?;
        db.pragma_update(None, "journal_mode", "WAL")?;
        migrate(&mut db).map(|()| db)
    };
    open().map_err(|error| LedgerError::from_sqlite(directory, &error))
}

fn migrate(db: &mut Connection) -> rusqlite::Result<()> {
    // This writes even when nothing is due, so that a ledger that cannot be written shows now.
    let transaction = db.transaction_with_behavior(rusqlite::TransactionBehavior::Immediate)?;
    let version: u32 = transaction.pragma_query_value(None, "user_version", |row| row.get(0))?;
    for migration in MIGRATIONS.iter().skip(version as usize) {
        transaction.execute_batch(migration)?;
    }
    transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
    transaction.pragma_update(None, "user_version", MIGRATIONS.len() as u32)?;
    transaction.commit()
}
