//! The ledger on a real file, with no engine.

use longshore_messages::{Compensation, ErrorCode, ErrorInfo, EventData};
use tempfile::TempDir;

use super::*;
use crate::lifecycle::{Record, Stage, Wait, holding::Duty};

fn open(directory: &TempDir) -> Ledger {
    Ledger::open(directory.path(), &Pool::default()).unwrap()
}

fn saved(ledger: &Ledger, job_id: &str, change: impl FnOnce(&mut Record)) -> Record {
    let mut record = ledger.record(job_id).unwrap().unwrap_or_else(|| Record::new(job_id, vec![1]));
    change(&mut record);
    ledger.save(&record).unwrap();
    record
}

fn failure() -> EventData {
    let mut data = EventData::default();
    data.error = Some(ErrorInfo::new(ErrorCode::Timeout, "slow"));
    data
}

#[test]
fn of_two_jobs_that_reserve_one_name_only_the_later_waits() {
    let directory = TempDir::new().unwrap();
    let ledger = open(&directory);
    for job_id in ["z-first", "a-second"] {
        saved(&ledger, job_id, |record| record.reserve("box"));
    }
    saved(&ledger, "z-first", Record::begin_attempt);
    let waits = |job_id| ledger.is_reserved("box", job_id).unwrap();
    assert_eq!(["z-first", "a-second", "no-creator"].map(waits), [false, true, true]);
    saved(&ledger, "z-first", |record| record.decide(failure(), true));
    assert_eq!(["a-second", "no-creator"].map(waits), [false, true]);
}

#[test]
fn the_search_for_a_late_container_backs_off() {
    let directory = TempDir::new().unwrap();
    let ledger = open(&directory);
    assert_eq!(ledger.time_until_due().unwrap(), None);
    saved(&ledger, "job", |record| {
        record.request_creation("box");
        record.decide(failure(), true);
    });
    assert_eq!(ledger.backlog().unwrap().pending_removals, 1);
    saved(&ledger, "job", |record| record.lower_duty(&record.holdings[0].resource.clone()));
    assert_eq!(ledger.backlog().unwrap().pending_removals, 0);

    ledger.connection.execute("UPDATE holdings SET since = since - 300000", []).unwrap();
    assert_eq!(ledger.take_due().unwrap(), ["job"]);
    assert!(ledger.take_due().unwrap().is_empty());
    assert!(ledger.time_until_due().unwrap().unwrap() > Duration::from_secs(200));
}

#[test]
fn a_wait_is_stored_and_counted_until_the_attempt_begins() {
    let directory = TempDir::new().unwrap();
    let ledger = open(&directory);
    saved(&ledger, "job", |record| record.wait(Wait::ContainerBusy));
    assert_eq!(ledger.record("job").unwrap().unwrap().waiting_for(), Some(Wait::ContainerBusy));
    assert_eq!(ledger.backlog().unwrap().waiting, [(Wait::ContainerBusy, 1)]);
    saved(&ledger, "job", Record::begin_attempt);
    assert_eq!(ledger.backlog().unwrap().waiting, []);
}

#[test]
fn a_lock_excludes_others_until_it_is_dropped() {
    let directory = TempDir::new().unwrap();
    let (first, second) = (open(&directory), open(&directory));
    let lock = first.lock_job("job").unwrap();
    assert!(
        lock.is_some() && second.is_running("job") && second.lock_job("job").unwrap().is_none()
    );
    drop(lock);
    assert!(second.lock_job("job").unwrap().is_some());
}

#[test]
fn version_1_keeps_every_duty_and_reading_it_changes_nothing() {
    let directory = TempDir::new().unwrap();
    let (file, failed) =
        (directory.path().join(FILE_NAME), serde_json::to_string(&failure()).unwrap());
    let old = Connection::open(&file).unwrap();
    old.execute_batch(include_str!("migrations/1.sql")).unwrap();
    old.execute_batch(&format!(
        r#"PRAGMA application_id = 1280265799; PRAGMA user_version = 1;
        INSERT INTO jobs VALUES
        ('default', 'copying', x'01', 0, 1, 1, 'c1', 'one', 'one', 'e1 e2', 0, 1, x''),
        ('default', 'owing', x'01', 2, 1, 0, 'c2', 'two', NULL, 'e3', 1, 1, CAST('{failed}' AS BLOB)),
        ('default', 'unanswered', x'01', 3, 1, 0, NULL, NULL, 'three', '', 0, 1,
            CAST('{{"compensation":"pending"}}' AS BLOB)),
        ('default', 'done', x'01', 3, 1, 0, 'c4', 'four', NULL, 'e4', 0, 1, CAST('{{}}' AS BLOB));"#
    ))
    .unwrap();
    drop(old);

    let before = fs::read(&file).unwrap();
    let reader = Ledger::open_read_only(directory.path(), &Pool::default(), true).unwrap();
    assert!(fs::read(&file).unwrap() == before);
    for ledger in [reader, open(&directory)] {
        let duties = |job_id| {
            let record = ledger.record(job_id).unwrap().unwrap();
            let each = record.holdings.iter().map(|held| (held.resource.to_columns(), held.duty));
            each.map(|((kind, key, _), duty): (_, Duty)| format!("{kind} {key} {duty:?}"))
                .collect::<Vec<_>>()
        };
        let copying = [
            "container c1 Held",
            "creation one Held",
            "directory  Held",
            "exec e1 Held",
            "exec e2 Held",
            "name one Held",
        ];
        assert_eq!(duties("copying"), copying);
        assert_eq!(duties("owing"), ["container c2 Owed", "exec e3 Watched"]);
        assert_eq!(duties("unanswered"), ["creation three Owed"]);
        assert_eq!(duties("done"), ["container c4 Held"]);
        let stage = ledger.record("owing").unwrap().unwrap().stage.clone();
        assert!(
            matches!(stage, Stage::Decided(data) if data.compensation == Some(Compensation::Kept))
        );
    }
}
