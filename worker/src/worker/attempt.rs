//! One attempt at filling a job's container.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use longshore_messages::{Compensation, ContainerRef, ErrorCode};

use super::{
    Worker, faults, notices,
    run::{Ending, LOCK_PATIENCE, MAX_ATTEMPTS, Run, Step},
};
use crate::{
    broker::Delay,
    failure::Failure,
    import::{Filled, Journal, report},
    ledger::Stage,
    progress::Progress,
    telemetry::metrics,
};

const CANCEL_POLL: Duration = Duration::from_millis(200);
/// After this many deaths a job runs alone, so that its neighbours stop sharing the blame.
const DEATHS_BEFORE_ISOLATION: u32 = 2;

impl Run<'_> {
    pub async fn attempt(&mut self) -> Step {
        let began = Instant::now();
        // Before every other check, so that whatever fails next is compensated.
        let identified = self.identify().await?;
        self.hold_container().await?;
        if self.row.attempts >= MAX_ATTEMPTS {
            let message = format!(
                "{} of the job's {MAX_ATTEMPTS} attempts ended with the death of their worker; check the workers' logs and memory limits",
                self.row.open_attempts
            );
            let lost = Failure::new(ErrorCode::WorkerLost, message);
            return self.decide(report::verdict(self.describe(), Err(lost), began.elapsed())).await;
        }

        let progress = Arc::new(Progress::default());
        let outcome = self.counted_fill(identified, &progress).await?;
        faults::crash_at("copied", &self.job.id);
        if let Err(failure) = &outcome {
            self.retry_if_passing(failure).await?;
        }
        let needs_start = outcome.as_ref().is_ok_and(|filled| filled.needs_start);
        let mut data = report::verdict(self.describe(), outcome, began.elapsed());
        data.owner = progress.owner();
        if needs_start {
            self.row.stage = Stage::Filled(data);
            self.record("filled").await;
            return Ok(());
        }
        self.decide(data).await
    }

    /// The name is resolved once. From then on the job knows only the id, so a container that
    /// takes over the name is safe from it.
    async fn identify(&mut self) -> Result<Result<(), Failure>, Ending> {
        let (worker, job) = (self.worker, self.job);
        if self.row.container.is_some() {
            return Ok(Ok(()));
        }
        let found = tokio::select! {
            found = worker.importer.identify(job) => found,
            () = held_up_by_another_job(worker, &job.container) => return Err(Ending::Later(Delay::Short)),
        };
        // Its creator's next attempt would replace it, and our files with it; or is just doing so.
        let name = match &found {
            Ok(Some(container)) => &container.name,
            _ => &job.container,
        };
        if worker.patiently(|ledger| ledger.is_being_created(name, &job.id)).await {
            return Err(Ending::Later(Delay::Short));
        }
        let identified = found.map(|found| self.row.container = found);
        self.record("identified").await;
        Ok(identified)
    }

    /// Counts the attempt before it begins, so that one whose worker dies counts too.
    async fn counted_fill(
        &mut self,
        identified: Result<(), Failure>,
        progress: &Arc<Progress>,
    ) -> Result<Result<Filled, Failure>, Ending> {
        let (worker, job) = (self.worker, self.job);
        let abort = &worker.shutdown.abort;
        let is_suspect = self.row.open_attempts >= DEATHS_BEFORE_ISOLATION;
        let admission = async {
            if is_suspect {
                (Some(worker.company.write().await), None)
            } else {
                (None, Some(worker.company.read().await))
            }
        };
        let _company = abort.run_until_cancelled(admission).await.ok_or(Ending::Interrupted)?;

        if let (0, Some(waited)) = (self.row.attempts, self.queued_for) {
            metrics::waited_in_queue(waited);
        }
        self.row.attempts += 1;
        self.row.open_attempts += 1;
        self.record("attempting").await;
        tracing::info!(attempt = self.row.attempts, container = job.container, "started");

        let outcome = notices::during(worker, self.describe(), progress, async {
            if let Err(failure) = identified {
                return Some(Err(failure));
            }
            tokio::select! {
                biased;
                () = abort.cancelled() => None,
                cancelled = cancellation(worker, &job.id) => Some(Err(cancelled)),
                filled = self.fill(progress) => Some(filled),
            }
        })
        .await;
        self.row.open_attempts -= 1;
        if outcome.is_none() {
            self.row.attempts -= 1;
            self.record("refunded").await;
        }
        outcome.ok_or(Ending::Interrupted)
    }

    async fn fill(&mut self, progress: &Arc<Progress>) -> Result<Filled, Failure> {
        let worker = self.worker;
        if let Some(container) = self.row.container.clone() {
            if let Some(other) =
                worker.patiently(|ledger| ledger.who_owes_removal(&container.id)).await
            {
                let message = format!(
                    "container `{}` is being removed, because job `{other}` failed; use a new one",
                    container.name
                );
                return Err(Failure::new(ErrorCode::ContainerNotFound, message));
            }
            if self.job.create.is_some() {
                self.discard(&container).await?;
            } else {
                for exec_id in
                    worker.patiently(|ledger| ledger.unfinished_execs(&container.id)).await
                {
                    worker.importer.engine().exit_code(&exec_id).await?;
                }
            }
        }
        worker.importer.fill(self.job, self.row.container.clone(), progress, self).await
    }

    /// Makes way for a fresh container.
    async fn discard(&mut self, container: &ContainerRef) -> Result<(), Failure> {
        if self.worker.importer.remove(container).await == Compensation::Pending {
            let message =
                "the container of an earlier attempt cannot be removed; check the engine's log";
            return Err(Failure::new(ErrorCode::EngineError, message));
        }
        (self.row.container, self.container_lock) = (None, None);
        self.record("discarded").await;
        Ok(())
    }
}

impl Journal for Run<'_> {
    async fn will_create(&mut self) {
        self.row.requested_name = Some(self.job.container.clone());
        self.record("creating").await;
    }

    async fn created(&mut self, container: ContainerRef) {
        faults::crash_at("created", &self.job.id);
        self.row.container = Some(container);
        self.record("recorded").await;
        // Another job can have found the new name already. It finishes, whatever we do.
        while self.hold_container().await.is_err() {}
    }

    async fn will_exec(&mut self, exec_ids: &[String]) {
        self.row.exec_ids = exec_ids.to_vec();
        self.record("executing").await;
    }
}

/// The engine answers nothing about a container while it takes an upload for it.
async fn held_up_by_another_job(worker: &Worker, container: &str) {
    loop {
        tokio::time::sleep(LOCK_PATIENCE).await;
        if worker.patiently(|ledger| ledger.is_being_filled(container)).await {
            return;
        }
    }
}

/// Returns once the job is cancelled.
async fn cancellation(worker: &Worker, job_id: &str) -> Failure {
    while !worker.patiently(|ledger| ledger.is_cancelled(job_id)).await {
        tokio::time::sleep(CANCEL_POLL).await;
    }
    Failure::new(
        ErrorCode::Cancelled,
        "the job was cancelled; to run it after all, send it with a new id",
    )
}
