//! What becomes of a failed job's container. Whatever cannot be done now stays owed to the sweep.

use std::time::{Duration, Instant};

use longshore_messages::{Compensation, OnFailure};
use tokio::time::{sleep, timeout};

use super::{
    JobError, Ledger, Record,
    holding::{Duty, Resource},
    job::Run,
    watchdog::Watchdog,
};
use crate::{sandbox::SandboxError, telemetry::Phase};

pub(super) const LOCK_POLL: Duration = Duration::from_millis(10);
/// How long to wait for another job to let go of the container. Most jobs are small.
const LOCK_WAIT: Duration = Duration::from_millis(500);
/// A removal gets the job's time limit, within these bounds, so that a hung engine frees the slot.
const REMOVAL_TIME: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(60));
/// How long to look for a container whose creation was abandoned, where no sweep comes after us.
const LATE_CREATION: Duration = Duration::from_secs(5);

impl Run<'_> {
    /// A container with a running lease cannot leak, so it goes only if the job says so.
    pub async fn removes_on_failure(&self) -> bool {
        match (self.job.on_failure, self.record.container()) {
            (Some(on_failure), _) => on_failure == OnFailure::Remove,
            (None, Some(container)) if self.job.create.is_none() => {
                let sandbox = self.lifecycle.store.call_on(&container.id, Ledger::sandbox).await;
                sandbox.is_none_or(|sandbox| sandbox.expires_at.is_none())
            }
            (None, _) => true,
        }
    }

    /// What the verdict says if the job turns out to have nothing to remove.
    pub fn compensation_without_removal(&self, error: &JobError) -> Compensation {
        use SandboxError::{BeingRemoved, Ended, Engine, NameTaken, NotFound};
        match error {
            JobError::Sandbox(NotFound(_) | BeingRemoved { .. } | Ended(_)) => Compensation::Absent,
            // After an engine error we cannot know that there is none.
            JobError::Sandbox(NameTaken(_) | Engine(_)) => Compensation::Kept,
            _ if self.job.create.is_some() && self.record.container().is_none() => {
                Compensation::Absent
            }
            _ => Compensation::Kept,
        }
    }

    /// Removes the container if that is owed. `None` if there was nothing to remove.
    pub async fn compensate(&mut self) -> Option<Compensation> {
        let limit = Watchdog::start(self.lifecycle, self.job).time_limit();
        let limit = limit.clamp(REMOVAL_TIME.0, REMOVAL_TIME.1);
        if !self.record.has_given_up_container() {
            if timeout(limit, self.end_setup()).await.is_err() {
                tracing::warn!("cannot end the set-up command: the engine does not answer");
            }
            return None;
        }
        timeout(limit, self.remove()).await.unwrap_or(Some(Compensation::Pending))
    }

    async fn remove(&mut self) -> Option<Compensation> {
        let creation = Resource::Creation(self.job.container.clone());
        if self.record.duty_for(&creation) == Some(Duty::Owed) && !self.adopt().await {
            return Some(Compensation::Pending);
        }
        let container = self.record.container()?.clone();
        // After a crash, the sweep may have removed it already.
        if self.record.owes_removal() {
            let began = Instant::now();
            while !self.lock_container().await {
                if began.elapsed() > LOCK_WAIT {
                    return Some(Compensation::Pending);
                }
                sleep(LOCK_POLL).await;
            }
            let removing = self.lifecycle.sandboxes.remove(&container);
            if let Err(error) = self.timings.time(Phase::Compensate, removing).await {
                tracing::warn!(container = container.name, %error, "cannot remove the container yet");
                return Some(Compensation::Pending);
            }
            self.apply(Record::removed).await;
        }
        Some(Compensation::Removed)
    }

    /// Looks for the container that the job asked for. Says whether the engine answered.
    async fn adopt(&mut self) -> bool {
        let (lifecycle, job, began) = (self.lifecycle, self.job, Instant::now());
        let keeps_looking = self.is_creation_in_flight && !lifecycle.store.is_durable();
        loop {
            match lifecycle.sandboxes.find_created(&job.container, &job.id).await {
                Ok(Some(container)) => {
                    self.apply(|record| record.adopt(container)).await;
                    return true;
                }
                Ok(None) if keeps_looking && began.elapsed() < LATE_CREATION => {
                    sleep(10 * LOCK_POLL).await;
                }
                answer => return answer.is_ok(),
            }
        }
    }
}
