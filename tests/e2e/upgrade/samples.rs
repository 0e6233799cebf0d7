//! The ledgers that releases wrote, with new containers in place of those that they knew.

use std::fs;

use longshore_tests::*;

use super::Scene;

/// The labels that every release has given the containers that it created.
fn make_stand_in(sandbox: &Sandbox, pool: &Pool, job_id: &str) -> String {
    let labels = [format!("longshore.pool={}", pool.name), format!("longshore.job={job_id}")];
    sandbox.make(&["run", "-d"], BUSYBOX, &["--label", &labels[0], "--label", &labels[1]]);
    sandbox.inspect("{{.Id}}")
}

#[test]
fn the_ledger_of_version_1_opens_whole() {
    let (pool, samples) = (Pool::declared(), repository().join("tests/samples/ledger-v1"));
    let (ledger, sandbox) = (pool.ledger(), Sandbox::reserve());
    ledger.execute_batch(&fs::read_to_string(samples.join("ledger.sql")).unwrap()).unwrap();
    for table in ["jobs", "cancels"] {
        ledger
            .execute(
                &format!("UPDATE {table} SET pool = ?, updated_at = unixepoch() * 1000"),
                [&pool.name],
            )
            .unwrap();
    }
    let id = make_stand_in(&sandbox, &pool, "scan-42");
    ledger.execute("UPDATE jobs SET container_id = ? WHERE id = 'scan-42'", [id]).unwrap();
    // The commands read it as it is, before any worker has migrated it.
    assert_eq!(pool.status(&json!({"id": "scan-48"})).unwrap()["owes_removal"], true);
    let worker = pool.worker(&["--allow-image", GNU]);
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
    // That version did not record who had created a container, so its labels tell.
    worker.wait_for_metric("longshore_sandboxes ", 1.);
    pool.release(&json!({"id": "scan-42"})).assert_released("requested", "removed");
}

#[test]
fn the_ledger_of_version_4_opens_whole() {
    let (pool, samples) = (Pool::declared(), repository().join("tests/samples/ledger-v4"));
    fs::write(pool.ledger_file(), fs::read(samples.join("ledger.db")).unwrap()).unwrap();
    let (ledger, scene) = (pool.ledger(), Scene::new());
    let since = "unixepoch() * 1000 - (SELECT max(since) FROM parked)";
    ledger
        .execute(
            &format!(
                "UPDATE sandboxes SET expires_at = expires_at + {since}, due_at = due_at + {since}"
            ),
            [],
        )
        .unwrap();
    ledger.execute_batch("UPDATE jobs SET updated_at = unixepoch() * 1000; UPDATE cancels SET updated_at = unixepoch() * 1000").unwrap();
    for table in ["jobs", "holdings", "sandboxes", "cancels", "parked"] {
        ledger.execute(&format!("UPDATE {table} SET pool = ?"), [&pool.name]).unwrap();
    }
    for job in [
        &scene.lasting,
        &scene.overlaid,
        &scene.expiring,
        &scene.owing,
        &scene.filling,
        &scene.creating,
    ] {
        let values =
            [&make_stand_in(scene.container(job), &pool, job.text("/id")), job.text("/id")];
        ledger
            .execute("UPDATE holdings SET key = ? WHERE job_id = ? AND kind = 'container'", values)
            .unwrap();
        ledger.execute("UPDATE sandboxes SET container_id = ? WHERE job_id = ?", values).unwrap();
    }
    [&scene.filling, &scene.creating].into_iter().for_each(|job| pool.publish(job));
    for job in &scene.parked {
        assert!(pool.amqp.publish(
            &pool.parking_queue(),
            job.to_string().as_bytes(),
            Default::default()
        ));
    }
    let verdicts = fs::read_to_string(samples.join("verdicts.jsonl")).unwrap();
    scene.carry_on(&pool, &Vec::from_iter(verdicts.lines().map(str::to_owned)), |_| {});
}
