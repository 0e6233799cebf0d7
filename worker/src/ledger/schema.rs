//! Opens the ledger's file: refuses one that is damaged or newer, and migrates an older one.

use std::{fs::File, path::Path, time::Duration};

use rusqlite::{Connection, OpenFlags, backup::Backup};

use super::{FILE_NAME, LedgerError, Result};

/// A ledger's version is the number of these that it has had. Never edit one that is released.
pub(super) const MIGRATIONS: &[&str] = &[
    include_str!("migrations/1.sql"),
    include_str!("migrations/2.sql"),
    include_str!("migrations/3.sql"),
    include_str!("migrations/4.sql"),
    include_str!("migrations/5.sql"),
    include_str!("migrations/6.sql"),
];
const SCHEMA: &str = include_str!("schema.sql");
/// "LONG", which marks the file as ours.
const APPLICATION_ID: u32 = 0x4c4f_4e47;
const OPENING_TIMEOUT: Duration = Duration::from_secs(10);
/// A write blocks its task for no longer than this at a time.
const WRITE_TIMEOUT: Duration = Duration::from_millis(100);

/// An older ledger is read through a migrated temporary copy, since workers of its own version may
/// still be using it.
pub(super) fn open_for_reading(directory: &Path) -> Result<Connection, LedgerError> {
    let (db, version) =
        examine(directory)?.ok_or_else(|| LedgerError::Missing(directory.to_owned()))?;
    if version == MIGRATIONS.len() {
        return Ok(db);
    }
    let migrated_copy = || {
        let mut copy = Connection::open("")?;
        Backup::new(&db, &mut copy)?.step(-1)?;
        migrate(&mut copy).map(|()| copy)
    };
    migrated_copy().map_err(|error| LedgerError::from_sqlite(directory, &error))
}

/// Gives one connection for writing, and one for reading.
pub(super) fn open_for_writing(directory: &Path) -> Result<[Connection; 2], LedgerError> {
    // Workers that start together take turns: SQLite does not wait when it changes to WAL.
    let turn = File::open(directory).and_then(|handle| handle.lock().map(|()| handle));
    let _turn = turn.map_err(|error| LedgerError::from_io(directory, &error))?;
    if let Some((db, _)) = examine(directory)? {
        check_pages(&db, directory)?;
    }
    let open = || {
        let mut writer = Connection::open(directory.join(FILE_NAME))?;
        writer.busy_timeout(OPENING_TIMEOUT)?;
        writer.pragma_update(None, "journal_mode", "WAL")?;
        migrate(&mut writer)?;
        writer.busy_timeout(WRITE_TIMEOUT)?;
        Ok([writer, Connection::open(directory.join(FILE_NAME))?])
    };
    open().map_err(|error| LedgerError::from_sqlite(directory, &error))
}

pub(super) fn open_in_memory() -> Result<Connection> {
    let mut db = Connection::open_in_memory()?;
    migrate(&mut db).map(|()| db)
}

pub(super) fn check_pages(db: &Connection, directory: &Path) -> Result<(), LedgerError> {
    let health = db.query_row("PRAGMA quick_check(1)", [], |row| row.get::<_, String>(0));
    match health.map_err(|error| LedgerError::from_sqlite(directory, &error))? {
        health if health == "ok" => Ok(()),
        cause => Err(LedgerError::Damaged {
            file: directory.join(FILE_NAME),
            cause: cause.replace('\n', " "),
        }),
    }
}

/// Opens the file read-only, and gives its version too. `None` if there is no ledger yet.
fn examine(directory: &Path) -> Result<Option<(Connection, usize)>, LedgerError> {
    let file = directory.join(FILE_NAME);
    if !file.try_exists().map_err(|error| LedgerError::from_io(directory, &error))? {
        return Ok(None);
    }
    let inspect = || {
        let db = Connection::open_with_flags(&file, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        db.busy_timeout(OPENING_TIMEOUT)?;
        let select = "SELECT *, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id, pragma_user_version";
        let marks: (u32, u32, u32) = db.query_row(select, [], |row| row.try_into())?;
        Ok((db, marks))
    };
    let (db, (application, version, tables)) =
        inspect().map_err(|error| LedgerError::from_sqlite(directory, &error))?;
    if version as usize > MIGRATIONS.len() {
        Err(LedgerError::Newer { file, found: version, known: MIGRATIONS.len() })
    } else if tables == 0 {
        Ok(None)
    } else if application != APPLICATION_ID || version == 0 {
        Err(LedgerError::Damaged { file, cause: "it is some other database".to_owned() })
    } else {
        Ok(Some((db, version as usize)))
    }
}

pub(super) fn migrate(db: &mut Connection) -> Result<()> {
    // This writes even when nothing is due, so that a ledger that cannot be written shows now.
    let transaction = db.transaction_with_behavior(rusqlite::TransactionBehavior::Immediate)?;
    let steps =
        match transaction.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0))? {
            0 => &[SCHEMA],
            version => MIGRATIONS.get(version as usize..).unwrap_or_default(),
        };
    steps.iter().try_for_each(|step| transaction.execute_batch(step))?;
    transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
    transaction.pragma_update(None, "user_version", MIGRATIONS.len() as u32)?;
    transaction.commit()
}
