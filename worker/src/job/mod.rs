//! One job, from its first sight to its verdict. It knows neither the broker nor Docker.
//!
//! **Start with `stages.rs`.**

mod entry;
mod error;
mod identity;
mod policy;
mod producer;
mod record;
mod report;
mod snapshots;
mod stages;
mod turn;
mod verdict;
mod wait;
mod watchdog;

use std::{sync::Arc, time::Duration};

use longshore_messages::Job;
use tokio_util::sync::CancellationToken;

pub use self::{
    error::JobError,
    record::{Record, Stage},
    stages::run,
    turn::{claim_place, reserve_name},
    verdict::conclude_parked,
    wait::{Wait, WaitReason},
    watchdog::until_unwanted,
};
use crate::{
    call::Guests,
    engine::Monitor,
    fill::Filler,
    ledger::Ledger,
    outlet::{Novelty, Reporter, Sender},
    sandbox::{Containers, Reconciler},
    settings::Rules,
    snapshot::Snapshots,
};

/// What the jobs of one process share.
pub struct Context {
    pub rules: Rules,
    pub ledger: Arc<Ledger>,
    pub containers: Containers,
    pub guests: Arc<Guests>,
    pub monitor: Arc<Monitor>,
    pub reconciler: Arc<Reconciler>,
    pub snapshots: Arc<Snapshots>,
    pub filler: Arc<dyn Filler>,
    pub reporter: Reporter,
    /// This sends the running jobs back to the queue.
    pub abort: CancellationToken,
}

/// A job, as one message has brought it.
pub struct Request<'a> {
    pub job: &'a Job,
    /// The SHA-256 of the message, in hex.
    pub digest: String,
    pub sender: Sender,
    /// How long ago it was published, if it says.
    pub age: Option<Duration>,
}

/// Whether a job has its process to itself.
#[derive(Clone, Copy, PartialEq)]
pub enum Company {
    Alone,
    WithOthers,
}

/// How one run of a job ended.
#[derive(Debug)]
pub enum Outcome {
    /// The bytes of its event.
    Verdict(Vec<u8>, Novelty),
    /// A different job has used this id.
    IdConflict,
    /// Run the job again when this is over. No attempt was spent.
    Waiting(Wait),
    /// Run the job again after a pause. It has used this many attempts.
    Retry { attempts: u32 },
    /// A shutdown stopped the job. No attempt was spent.
    Aborted,
}

impl Context {
    fn time_limit(&self, job: &Job) -> Duration {
        job.timeout_secs.map_or(self.rules.job_timeout, Duration::from_secs)
    }

    /// A removal gets the job's time limit, within bounds, so that a hung engine frees the slot.
    fn removal_time(&self, job: &Job) -> Duration {
        self.time_limit(job).clamp(Duration::from_secs(10), Duration::from_secs(60))
    }
}
