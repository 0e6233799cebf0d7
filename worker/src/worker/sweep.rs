//! The ledger's upkeep: removals that are still owed, and rows that are no longer needed.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use longshore_messages::Compensation;

use super::Worker;
use crate::{
    engine::EngineError,
    ledger::{LedgerError, Stage},
    telemetry::metrics,
};

const SWEEP_INTERVAL: Duration = Duration::from_secs(3);
const PRUNE_INTERVAL: Duration = Duration::from_secs(3600);
const RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Debug, thiserror::Error)]
enum SweepError {
    #[error(transparent)]
    Ledger(#[from] LedgerError),
    #[error(transparent)]
    Engine(#[from] EngineError),
}

pub(super) async fn keep_sweeping(worker: Arc<Worker>) {
    let mut last_pruned = None;
    let mut engine_up = worker.health.engine_up.subscribe();
    let _ = engine_up.wait_for(Option::is_some).await;
    loop {
        if let Err(error) = sweep(&worker, &mut last_pruned).await {
            tracing::warn!(%error, "the sweep did not finish");
        }
        if let Ok(owed) = worker.ledger.owed_removals() {
            metrics::pending_removals(owed.len());
        }
        tokio::time::sleep(SWEEP_INTERVAL).await;
    }
}

async fn sweep(worker: &Worker, last_pruned: &mut Option<Instant>) -> Result<(), SweepError> {
    if !worker.health.is_engine_up() {
        return Ok(());
    }
    for row in worker.ledger.owed_removals()? {
        remove_owed(worker, &row.job_id).await?;
    }
    if worker.ledger.awaits_late_containers()? {
        for job_id in worker.importer.jobs_with_containers().await? {
            adopt_late(worker, &job_id).await?;
        }
    }
    if last_pruned.is_none_or(|last| last.elapsed() >= PRUNE_INTERVAL) {
        prune(worker).await?;
        *last_pruned = Some(Instant::now());
    }
    Ok(())
}

/// Leaves it for the next sweep if the job or its container is in someone's hands.
async fn remove_owed(worker: &Worker, job_id: &str) -> Result<(), SweepError> {
    let ledger = &worker.ledger;
    if let Some(_job_lock) = ledger.lock_job(job_id)?
        && let Some(mut row) = ledger.row(job_id)?.filter(|row| row.owes_removal)
        && let Some(container) = row.container.clone()
        && let Some(_container_lock) = ledger.lock_container(&container.id)?
        && worker.importer.remove(&container).await == Compensation::Removed
    {
        row.owes_removal = false;
        ledger.save(&row)?;
        // Until it is sealed, the job itself counts the removal.
        if matches!(row.stage, Stage::Sealed(_)) {
            metrics::compensated(&Compensation::Removed);
        }
        tracing::info!(job_id, container = container.name, "removed a failed job's container");
    }
    Ok(())
}

/// Finds a container that the engine created after its job had given up on it.
async fn adopt_late(worker: &Worker, job_id: &str) -> Result<(), SweepError> {
    let ledger = &worker.ledger;
    // Only a failed job keeps its requested name past the seal.
    let awaiting = || -> Result<_, LedgerError> {
        let row = ledger
            .row(job_id)?
            .filter(|row| matches!(row.stage, Stage::Sealed(_)) && !row.owes_removal);
        Ok(row.and_then(|row| Some((row.requested_name.clone()?, row))))
    };
    // Looked at before it is locked, because the id comes from a label and may be anything.
    if awaiting()?.is_some()
        && let Some(job_lock) = ledger.lock_job(job_id)?
        && let Some((name, mut row)) = awaiting()?
        && let Some(container) = worker.importer.find_created(&name, job_id).await?
    {
        (row.container, row.owes_removal) = (Some(container), true);
        ledger.save(&row)?;
        drop(job_lock);
        remove_owed(worker, job_id).await?;
    }
    Ok(())
}

/// While its container exists, a row is all that stops a stray duplicate from rewriting it.
async fn prune(worker: &Worker) -> Result<(), SweepError> {
    let mut after_id = String::new();
    loop {
        let rows = worker.ledger.older_than(RETENTION, &after_id)?;
        let Some(last) = rows.last() else { return Ok(worker.ledger.forget_cancels(RETENTION)?) };
        after_id.clone_from(&last.job_id);
        for row in rows {
            let is_needed = match &row.container {
                Some(container) => worker.importer.engine().inspect(&container.id).await?.is_some(),
                None => false,
            };
            if !is_needed {
                worker.ledger.forget(&row.job_id, RETENTION)?;
            }
        }
    }
}
