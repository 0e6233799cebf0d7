//! The one sweep. It finishes what jobs have left in the ledger's holdings, and then forgets old
//! jobs. While nothing is due it sleeps, and asks the engine nothing.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use longshore_messages::Compensation;

use super::{
    Ledger, Lifecycle, Record, Stage,
    holding::{Duty, Holding, Resource},
};
use crate::{engine::EngineError, telemetry::metrics};

/// The longest sleep. A worker that has died cannot wake us for what it left.
const IDLE_CHECK: Duration = Duration::from_secs(5);
/// One removal that hangs must not hold up the others.
const JOBS_AT_ONCE: usize = 8;
/// How long after a job's end a container that it asked for may still appear.
const LATE_CREATION: Duration = Duration::from_secs(3600);
const PRUNE_INTERVAL: Duration = Duration::from_secs(3600);
const RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);

impl Lifecycle {
    pub async fn keep_sweeping(&self) {
        let mut health = self.engine().watch_health();
        // Pruning goes a batch at a time, so that owed removals never wait for it.
        let (mut prune_after_id, mut prune_at) = (String::new(), Instant::now());
        while health.wait_for(|health| health.is_up).await.is_ok() {
            let due = self.store.call(Ledger::take_due).await;
            stream::iter(due)
                .for_each_concurrent(JOBS_AT_ONCE, |job_id| self.sweep_job(job_id))
                .await;
            if Instant::now() >= prune_at {
                match self.prune_batch(&prune_after_id).await {
                    Ok(Some(last_id)) => {
                        prune_after_id = last_id;
                        continue;
                    }
                    Ok(None) => {
                        (prune_after_id, prune_at) =
                            (String::new(), Instant::now() + PRUNE_INTERVAL)
                    }
                    Err(error) => tracing::warn!(%error, "cannot prune the ledger yet"),
                }
            }
            let next = self.store.call(Ledger::time_until_due).await.unwrap_or(IDLE_CHECK);
            let _ = tokio::time::timeout(next.min(IDLE_CHECK), self.leftovers.notified()).await;
        }
    }

    /// Leaves the job for the next sweep if someone has it in hand.
    async fn sweep_job(&self, job_id: String) {
        let Some(job_lock) = self.store.lock_job(&job_id).await else { return };
        let Some(mut record) = self.store.load(&job_id).await else { return };
        // Adopting a container adds a holding, so the list is read anew for each.
        let mut seen = Vec::new();
        let is_due = |holding: &&Holding, seen: &[Holding]| {
            holding.duty != Duty::Held && !seen.contains(holding)
        };
        while let Some(holding) = record.holdings.iter().find(|each| is_due(each, &seen)).cloned() {
            match self.settle(&mut record, &holding).await {
                Ok(true) => self.store.save(&record, &job_lock).await,
                Ok(false) => {}
                Err(error) => tracing::warn!(job_id, %error, "cannot clean up after the job yet"),
            }
            seen.push(holding);
        }
    }

    /// Does what one holding calls for. Says whether the record has changed.
    async fn settle(&self, record: &mut Record, holding: &Holding) -> Result<bool, EngineError> {
        let job_id = record.job_id.clone();
        match &holding.resource {
            Resource::Container(container) => {
                let Some(_lock) = self.store.lock_container(&container.id).await else {
                    return Ok(false);
                };
                self.sandboxes.remove(container).await?;
                record.removed();
                // Until it is sealed, the job itself counts the removal.
                if matches!(record.stage, Stage::Sealed(_)) {
                    metrics::compensated(&Compensation::Removed);
                }
                tracing::info!(
                    job_id,
                    container = container.name,
                    "removed a failed job's container"
                );
            }
            Resource::Creation(name) => match self.sandboxes.find_created(name, &job_id).await? {
                Some(found) if record.container() == Some(&found) => return Ok(false),
                Some(found) => record.adopt(found),
                None if holding.duty == Duty::Owed
                    || record.updated_at.elapsed().is_ok_and(|age| age > LATE_CREATION) =>
                {
                    record.lower_duty(&holding.resource);
                }
                None => return Ok(false),
            },
            Resource::Exec { id, .. } if self.engine().running_command(id).await?.is_some() => {
                return Ok(false);
            }
            Resource::Exec { .. }
            | Resource::Name(_)
            | Resource::Place
            | Resource::Directory { .. } => {
                record.lower_duty(&holding.resource);
            }
        }
        Ok(true)
    }

    /// Forgets the next old jobs after this id, and gives the last id seen. A job is kept while its
    /// container exists, since its record is all that stops a stray duplicate from rewriting that.
    async fn prune_batch(&self, after_id: &str) -> Result<Option<String>, EngineError> {
        let after_id = after_id.to_owned();
        let old = self.store.call(move |ledger| ledger.older_than(RETENTION, &after_id)).await;
        let last_id = old.last().map(|(job_id, _)| job_id.clone());
        let mut unneeded = Vec::new();
        for (job_id, container_id) in old {
            let is_needed = match container_id {
                // A container that is taking an upload does not answer, but it does exist.
                Some(id) => {
                    match tokio::time::timeout(IDLE_CHECK, self.engine().inspect(&id)).await {
                        Ok(found) => found?.is_some(),
                        Err(_) => true,
                    }
                }
                None => false,
            };
            unneeded.extend((!is_needed).then_some(job_id));
        }
        self.store.call(move |ledger| ledger.forget(&unneeded, RETENTION)).await;
        if last_id.is_none() {
            self.store.call(|ledger| ledger.forget_old_requests(RETENTION)).await;
        }
        Ok(last_id)
    }
}
