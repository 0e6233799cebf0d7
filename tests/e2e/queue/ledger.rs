//! The ledger's file: what is refused, what is pruned, and what an earlier version left.

use std::fs;

use longshore_tests::*;

use super::Rig;

fn sql(pool: &Pool, statements: &str) {
    pool.ledger().execute_batch(statements).unwrap();
}

#[test]
fn a_newer_or_damaged_ledger_is_refused_and_not_touched() {
    type Harm = fn(&Pool);
    let harms: [(Harm, &str); 4] = [
        (|pool| sql(pool, "PRAGMA user_version = 99"), "newer Longshore"),
        (|pool| sql(pool, "PRAGMA application_id = 0"), "not a ledger"),
        (
            |pool| {
                fs::write(pool.ledger_file(), "not a database, but long enough to be read").unwrap()
            },
            "damaged",
        ),
        (
            |pool| {
                let mut bytes = fs::read(pool.ledger_file()).unwrap();
                bytes[4096..].fill(0xAB);
                fs::write(pool.ledger_file(), bytes).unwrap();
            },
            "damaged",
        ),
    ];
    for (harm, saying) in harms {
        let pool = Pool::declared();
        pool.worker(&[]).stop();
        sql(&pool, "PRAGMA wal_checkpoint(TRUNCATE)");
        harm(&pool);
        let before = fs::read(pool.ledger_file()).unwrap();
        pool.worker_command(&[]).run().assert_exit(3, saying);
        pool.command(&["doctor"]).run().assert_exit(1, saying);
        assert!(fs::read(pool.ledger_file()).unwrap() == before, "{saying}");
    }
}

#[test]
fn an_old_row_is_pruned_unless_its_container_exists() {
    let (rig, short_lived) = (Rig::new(), Sandbox::create(BARE, &[]));
    let mut worker = rig.worker(&[]);
    let in_use = rig.job().with("id", "a-in-use");
    let [recent, done_with] = ["b-recent", "c-done-with"]
        .map(|id| job(&short_lived.name, rig.tree.place("src"), "/app").with("id", id));
    for job in [&in_use, &recent, &done_with] {
        rig.pool.run(job).assert_succeeded();
    }
    worker.stop();
    drop(short_lived);
    sql(
        &rig.pool,
        "UPDATE jobs SET updated_at = updated_at - 86400000 * iif(id = 'b-recent', 6, 8)",
    );

    let _worker = rig.worker(&[]);
    wait_until("the pruning", || rig.pool.status(&done_with).is_none());
    assert!(rig.pool.status(&in_use).is_some() && rig.pool.status(&recent).is_some());
}

#[test]
fn an_owed_removal_does_not_wait_for_the_pruning() {
    let (rig, gone) = (Rig::new(), Sandbox::create(BARE, &[]));
    let mut worker = rig.worker(&[]);
    rig.pool.run(&job(&gone.name, &rig.tree, "/app").with("id", "old")).assert_succeeded();
    worker.stop();
    let id = gone.inspect("{{.Id}}");
    drop(gone);
    sql(&rig.pool, "UPDATE jobs SET updated_at = 0");

    // The pruning hangs on its first job, as it would take long over very many.
    rig.proxy.gate(move |request| String::from_utf8_lossy(request).contains(&id));
    let worker = rig.worker(&[]);
    rig.proxy.wait_until_holding(1);
    rig.proxy.inject("DELETE ", Fault::Refuse);
    rig.pool.run(&rig.job().with("owner", "nobody")).assert_failed("owner_not_found", "pending");
    assert_eq!(worker.metric("longshore_pending_removals"), 1.);
    rig.proxy.mend();
    wait_until("the removal", || !rig.sandbox.exists());
}

/// Never edit the samples of a released version: add those of the next beside them.
#[test]
fn the_ledger_of_version_1_opens_whole() {
    let (pool, samples) = (Pool::declared(), repository().join("tests/samples/ledger-v1"));
    sql(&pool, &fs::read_to_string(samples.join("ledger.sql")).unwrap());
    sql(
        &pool,
        &format!(
            "UPDATE jobs SET pool = '{0}', updated_at = unixepoch() * 1000; UPDATE cancels SET pool = '{0}', updated_at = unixepoch() * 1000",
            pool.name
        ),
    );
    // The commands read it as it is, before any worker has migrated it.
    assert_eq!(pool.status(&json!({"id": "scan-48"})).unwrap()["owes_removal"], true);
    let _worker = pool.worker(&["--allow-image", GNU]);
    let cases = fs::read_to_string(samples.join("jobs.jsonl")).unwrap();
    for case in cases.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        pool.publish(&case["job"]);
        let body = String::from_utf8(pool.next_result_bytes()).unwrap();
        let event: Value = serde_json::from_str(&body).unwrap();
        let outcome = event["data"]["error"]["code"].as_str().unwrap_or(event.kind());
        assert_eq!(
            (outcome, &event["data"]["attempt"]),
            (case.text("/outcome"), &case["attempt"]),
            "{event}"
        );
        assert!(case["event"].as_str().is_none_or(|sealed| sealed == body), "{event}");
    }
    assert_eq!(cases.lines().count(), 6);
}
