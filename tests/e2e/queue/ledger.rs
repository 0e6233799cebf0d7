//! The ledger's file: what is refused, and what is pruned.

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
fn a_row_with_a_word_that_this_version_does_not_know_fails_its_job_alone() {
    let rig = Rig::new();
    let harms = [
        "stage = 7",
        "record = json_set(record, '$.wait', json('{\"reason\": \"tide\", \"since\": 1}'))",
    ];
    for harm in harms {
        let (doomed, job) = (rig.worker(&[]), rig.job().with("on_failure", "keep"));
        rig.stall(&job);
        drop(doomed);
        rig.proxy.cut_all();
        rig.proxy.mend();
        sql(&rig.pool, &format!("UPDATE jobs SET {harm} WHERE id = '{}'", job.text("/id")));

        let _worker = rig.worker(&["--concurrency", "1"]);
        let verdict = rig.pool.result_of(&job);
        assert!(verdict.text("/data/error/message").contains("ledger"), "{verdict}");
        rig.pool.run(&rig.job()).assert_succeeded();
    }
}
