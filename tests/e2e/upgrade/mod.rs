//! What a release has stored opens whole.
//!
//! `tests/samples` holds the ledgers that releases wrote. Never edit those: add the next beside them.

mod release;
mod samples;

use longshore_tests::*;

const HOUR: u64 = 3600;
/// The scene has one place too few for its last job.
const FLAGS: [&str; 4] = ["--allow-image", BUSYBOX, "--max-sandboxes", "4"];

/// A job in each state in which an upgrade may find one. A sample depends on every word here.
struct Scene {
    containers: Vec<Sandbox>,
    /// These have their verdicts.
    lasting: Value,
    overlaid: Value,
    expiring: Value,
    released: Value,
    /// It has failed, and the engine has refused to remove its container.
    owing: Value,
    /// These are in mid-copy.
    filling: Value,
    creating: Value,
    /// These wait for a place.
    parked: [Value; 2],
}

impl Scene {
    fn new() -> Self {
        let mut containers = Vec::new();
        let mut job = |id: &str| {
            containers.push(Engine::default().named(&format!("longshore-sample-{id}")));
            creating(containers.last().unwrap())
                .with("id", id)
                .with("metadata", json!({"case": id}))
        };
        let mut tree = tar::Builder::new(Vec::new());
        let mut header = tar::Header::new_gnu();
        header.set_size(4);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        tree.append_data(&mut header, "file", &b"tree"[..]).unwrap();
        let overlay = json!({"archive": {"base64": base64(tree.into_inner().unwrap())}, "dest": "/app", "method": "overlay"});
        Self {
            lasting: job("lasting"),
            overlaid: job("overlaid").with("sources", json!([overlay])).with("ttl_secs", HOUR),
            expiring: job("expiring").with("ttl_secs", HOUR),
            released: job("released"),
            owing: job("owing").with("create", Value::Null).with("owner", "nobody"),
            filling: job("filling").with("create", Value::Null),
            creating: job("creating"),
            parked: [job("parked-1"), job("parked-2")],
            containers,
        }
    }

    fn container(&self, job: &Value) -> &Sandbox {
        self.containers.iter().find(|sandbox| job["container"] == sandbox.name).unwrap()
    }

    fn finished(&self) -> [&Value; 5] {
        [&self.lasting, &self.overlaid, &self.expiring, &self.released, &self.owing]
    }

    /// Starts today's worker on what a release has left, and sees every job and container to its end.
    /// `verdicts` are those that the release gave, and `look` examines the live overlay.
    fn carry_on(&self, pool: &Pool, verdicts: &[String], look: impl FnOnce(&Sandbox)) {
        // The commands read the ledger as it is, before any worker has migrated it.
        assert_eq!(pool.status(&self.owing).unwrap()["owes_removal"], true);
        assert_eq!(pool.status(&self.parked[1]).unwrap()["waiting_for"], "capacity");
        let first_container = self.container(&self.creating).inspect("{{.Id}}");
        let (releases, worker) = (
            pool.subscribe("released"),
            pool.worker(&[&FLAGS[..], &["--snapshot-size", "0"]].concat()),
        );

        for verdict in [pool.next_result(), pool.next_result()] {
            verdict.assert_succeeded();
            assert!(
                matches!(verdict.text("/subject"), "filling" | "creating")
                    && verdict["data"]["attempt"] == 2,
                "{verdict}"
            );
        }
        assert_eq!(
            [&self.filling, &self.creating].map(|job| self.container(job).sh("cat /hello")),
            ["hello"; 2]
        );
        assert_ne!(self.container(&self.creating).inspect("{{.Id}}"), first_container);
        wait_until("the removal that was owed", || !self.container(&self.owing).exists());
        for (job, verdict) in self.finished().into_iter().zip(verdicts) {
            pool.publish(job);
            assert_eq!(String::from_utf8(pool.next_result_bytes()).unwrap(), *verdict);
        }
        assert_eq!(worker.metric("longshore_sandboxes "), 4.);
        look(self.container(&self.overlaid));
        pool.command(&["exec", "lasting", "--", "true"])
            .run()
            .assert_exit(125, "make the sandbox anew");

        let leases = pool.command(&["sandboxes", "--json"]).run().json();
        let leased = leases.as_array().unwrap().iter().filter(|row| row["expires_at"].is_string());
        assert_eq!(Vec::from_iter(leased.map(|row| row.text("/job_id"))), ["overlaid", "expiring"]);
        pool.renew(&self.expiring, 1);
        let released = pool.next_event(&releases);
        released.assert_released("ttl", "removed");
        assert_eq!(released["data"]["metadata"], self.expiring["metadata"]);
        assert_eq!(pool.next_result()["subject"], self.parked[0]["id"]);
        pool.release(&self.overlaid).assert_released("requested", "removed");
        assert_eq!(pool.next_result()["subject"], self.parked[1]["id"]);
        pool.renew(&self.released, HOUR).assert_released("gone", "removed");
        assert!(self.container(&self.lasting).exists());
        wait_until("the overlay's volumes to go", || {
            Engine::default()
                .volumes_of(&pool.name)
                .iter()
                .all(|name| name.starts_with("longshore-guest."))
        });
        pool.assert_drained(worker);
    }
}
