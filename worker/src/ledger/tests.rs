use std::{fs, time::Duration};

use rusqlite::Connection;

use super::{FILE_NAME, Key, Ledger, Use, schema};
use crate::clock;

fn of_version(db: &Connection, version: usize) {
    schema::MIGRATIONS[..version].iter().for_each(|step| db.execute_batch(step).unwrap());
    db.execute_batch(&format!(
        "PRAGMA application_id = 0x4c4f4e47; PRAGMA user_version = {version}"
    ))
    .unwrap();
}

/// Every column, index and trigger.
fn layout(db: &Connection) -> Vec<String> {
    let select = "
        SELECT concat_ws(' ', s.name, cid, c.name, c.type, \"notnull\", dflt_value, pk, hidden)
        FROM sqlite_schema AS s, pragma_table_xinfo(s.name) AS c
        UNION SELECT sql FROM sqlite_schema WHERE type != 'table' AND sql IS NOT NULL ORDER BY 1";
    db.prepare(select)
        .unwrap()
        .query_map([], |row| row.get(0))
        .unwrap()
        .map(Result::unwrap)
        .collect()
}

#[test]
fn the_migrations_end_in_the_schema_that_a_new_ledger_has() {
    for version in 1..schema::MIGRATIONS.len() {
        let mut db = Connection::open_in_memory().unwrap();
        of_version(&db, version);
        schema::migrate(&mut db).unwrap();
        assert_eq!(
            layout(&db),
            layout(&schema::open_in_memory().unwrap()),
            "from version {version}"
        );
    }
}

#[test]
fn reading_an_older_ledger_leaves_it_to_the_workers_of_its_version() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join(FILE_NAME);
    of_version(&Connection::open(&file).unwrap(), 4);
    let before = fs::read(&file).unwrap();
    let ledger = Ledger::open_read_only(directory.path(), "pool").unwrap();
    assert_eq!(ledger.try_read(|tables| tables.places_taken()).unwrap(), 0);
    assert!(fs::read(&file).unwrap() == before);
}

#[test]
fn locks_in_files_and_in_memory_have_one_holder_who_may_be_frozen() {
    let directory = tempfile::tempdir().unwrap();
    let on_disk = ["host-1", "host-2"]
        .map(|name| Ledger::open(directory.path(), "pool", name, clock::system()).unwrap());
    let temporary = Ledger::temporary("pool", "", clock::system()).unwrap();
    for [first, second] in [on_disk, ["host-1", "host-2"].map(|name| temporary.for_process(name))] {
        let (now, key, first, second) =
            (first.now(), Key::Job("job"), first.locks(), second.locks());
        let (_alive, later) = (first.register("", now).unwrap(), now + Duration::from_secs(60));
        let held = first.try_take(key).unwrap().unwrap();
        assert!(second.try_take(key).unwrap().is_none());
        assert_eq!([now, later].map(|time| second.use_of(key, time)), [Use::Working, Use::Frozen]);
        let frozen = second.frozen_workers(later).pop().unwrap();
        assert_eq!((&*frozen.process, frozen.locks), ("host-1", vec!["job.pool.job".to_owned()]));

        first.show_life(later);
        assert_eq!(second.use_of(key, later), Use::Working);
        drop(held);
        assert_eq!(second.use_of(key, later), Use::Free);
    }
}
