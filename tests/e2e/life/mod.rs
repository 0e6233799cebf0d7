mod absences;
mod calls;
mod capacity;
mod commands;
mod leases;
mod setup;
mod snapshots;
mod unread_renewals;

use longshore_tests::*;

const CREATING: [&str; 2] = ["--allow-image", BUSYBOX];

fn worker(pool: &Pool, flags: &[&str]) -> Worker {
    pool.worker(&[&CREATING[..], flags].concat())
}

/// Publishes the job, and returns once its last set-up command has made the file `/running`.
fn run_until_set_up(pool: &Pool, job: &Value) {
    pool.publish(job);
    let probe = ["exec", job.text("/container"), "test", "-e", "/running"];
    wait_until("the set-up command", || Engine::default().docker(&probe).code == Some(0));
}

/// A set-up command for [`run_until_set_up`], which ends once there is a file `/go`.
fn held_up() -> Value {
    shell("echo begun; touch /running; until [ -e /go ]; do sleep 0.05; done")
}
