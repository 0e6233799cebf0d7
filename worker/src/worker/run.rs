//! Takes a job's row from where it stands to its verdict:
//! `Attempting -> Filled -> Decided -> Sealed`.
//!
//! Each step is recorded before anything depends on it, and is safe to repeat after a crash.

use std::time::{Duration, Instant};

use longshore_messages::{Compensation, ErrorCode, Event, EventData, EventKind, Job, OnFailure};

use super::{Worker, faults, notices};
use crate::{
    broker::Delay,
    failure::Failure,
    import::report,
    ledger::{Ledger, LedgerError, Lock, Row, Stage},
    telemetry::metrics,
};

pub(super) const MAX_ATTEMPTS: u32 = 5;
/// Most jobs are small, and waiting for one is much quicker than a trip through the delay queue.
pub(super) const LOCK_PATIENCE: Duration = Duration::from_millis(500);
const LOCK_POLL: Duration = Duration::from_millis(5);

/// What becomes of a delivery.
pub(super) enum Ending {
    /// The event to publish.
    Verdict(Vec<u8>),
    IdConflict,
    Later(Delay),
    /// By a shutdown.
    Interrupted,
}

/// `Ok` if the row has moved to its next stage.
pub(super) type Step = Result<(), Ending>;

/// A job whose lock this worker holds.
pub(super) struct Run<'a> {
    pub worker: &'a Worker,
    pub job: &'a Job,
    pub row: Row,
    pub container_lock: Option<Lock>,
    /// The age of the message when it was taken up.
    pub queued_for: Option<Duration>,
}

pub(super) async fn resume(
    worker: &Worker,
    job: &Job,
    fingerprint: Vec<u8>,
    queued_for: Option<Duration>,
) -> Ending {
    let Some(_job_lock) = lock(worker, |ledger| ledger.lock_job(&job.id)).await else {
        return Ending::Later(Delay::Short);
    };
    faults::crash_at("locked", &job.id);
    let row = match worker.patiently(|ledger| ledger.row(&job.id)).await {
        Some(row) if row.fingerprint != fingerprint => return Ending::IdConflict,
        Some(row) => row,
        None => Row::new(&job.id, fingerprint),
    };
    let mut run = Run { worker, job, row, container_lock: None, queued_for };
    loop {
        let step = match run.row.stage.clone() {
            Stage::Attempting => run.attempt().await,
            Stage::Filled(data) => run.start(data).await,
            Stage::Decided(data) => run.seal(data).await,
            Stage::Sealed(event) => Err(Ending::Verdict(event)),
        };
        if let Err(ending) = step {
            return ending;
        }
    }
}

async fn lock(
    worker: &Worker,
    try_lock: impl Fn(&Ledger) -> Result<Option<Lock>, LedgerError>,
) -> Option<Lock> {
    let began = Instant::now();
    loop {
        let lock = worker.patiently(&try_lock).await;
        if lock.is_some() || began.elapsed() > LOCK_PATIENCE {
            return lock;
        }
        tokio::time::sleep(LOCK_POLL).await;
    }
}

impl Run<'_> {
    /// Saves the row. `step` names this moment for the tests that crash here.
    pub async fn record(&self, step: &str) {
        self.worker.patiently(|ledger| ledger.save(&self.row)).await;
        faults::crash_at(step, &self.job.id);
    }

    /// The fields that every event has, as they stand.
    pub fn describe(&self) -> EventData {
        let mut data =
            self.worker.author.about(&self.job.id, self.job.metadata.as_ref(), self.row.attempts);
        data.container.clone_from(&self.row.container);
        data
    }

    /// Jobs on one container run one at a time.
    pub async fn hold_container(&mut self) -> Step {
        if let (Some(container), None) = (&self.row.container, &self.container_lock) {
            let held = lock(self.worker, |ledger| ledger.lock_container(&container.id)).await;
            self.container_lock = Some(held.ok_or(Ending::Later(Delay::Short))?);
        }
        Ok(())
    }

    async fn start(&mut self, mut data: EventData) -> Step {
        self.hold_container().await?;
        let began = Instant::now();
        let started = match &self.row.container {
            Some(container) => self.worker.importer.start(self.job, container).await,
            None => Ok(()),
        };
        faults::crash_at("started", &self.job.id);
        data.duration_ms =
            data.duration_ms.map(|so_far| so_far + began.elapsed().as_millis() as u64);
        if let Err(failure) = started {
            self.retry_if_passing(&failure).await?;
            (data.sources, data.error) = (None, Some(failure.into()));
        }
        self.decide(data).await
    }

    /// Ends the delivery if the fault may pass and an attempt is left.
    pub async fn retry_if_passing(&mut self, failure: &Failure) -> Step {
        let is_filled = matches!(self.row.stage, Stage::Filled(_));
        if failure.code == ErrorCode::EngineError && !self.worker.engine_answers().await {
            // Not this job's fault, so the attempt does not count.
            self.row.attempts -= u32::from(!is_filled);
            self.record("refunded").await;
            return Err(Ending::Later(Delay::Short));
        }
        if !failure.is_passing() || self.row.attempts >= MAX_ATTEMPTS {
            return Ok(());
        }
        tracing::warn!(attempt = self.row.attempts, code = %failure.code, reason = failure.message, "will try again");
        let delay = if self.row.attempts == 1 { Delay::Short } else { Delay::Long };
        let mut data = self.describe();
        data.error = Some(failure.clone().into());
        // A start is counted only when it fails: a crash must not cost a filled container.
        self.row.attempts += u32::from(is_filled);
        self.record("retrying").await;
        metrics::retried();
        notices::send(self.worker, &Event::new(&EventKind::Retrying, data)).await;
        Err(Ending::Later(delay))
    }

    /// Fixes the verdict, and with it the duty to remove the container.
    pub async fn decide(&mut self, data: EventData) -> Step {
        if data.error.is_some() && self.removes_on_failure() {
            self.row.owes_removal = self.row.container.is_some();
        } else {
            self.row.requested_name = None;
        }
        self.row.stage = Stage::Decided(data);
        self.record("decided").await;
        Ok(())
    }

    fn removes_on_failure(&self) -> bool {
        self.job.on_failure == OnFailure::Remove
    }

    async fn seal(&mut self, mut data: EventData) -> Step {
        if data.error.is_some() {
            data.compensation = Some(self.compensate(&mut data).await?);
        }
        let event = report::verdict_event(data);
        self.row.stage = Stage::Sealed(event.to_json());
        self.record("sealed").await;
        let (data, kind) = (&event.data, event.kind());
        metrics::concluded(&kind, data);
        match (&data.error, &data.compensation) {
            (Some(error), Some(compensation)) => {
                tracing::warn!(code = %error.code, reason = error.message, %compensation, "failed");
            }
            _ => tracing::info!(duration_ms = data.duration_ms, "succeeded"),
        }
        Ok(())
    }

    async fn compensate(&mut self, data: &mut EventData) -> Result<Compensation, Ending> {
        let importer = &self.worker.importer;
        if let (None, Some(name)) = (&self.row.container, &self.row.requested_name) {
            // The request was cut short. Should it land later still, the sweep finds it.
            match importer.find_created(name, &self.job.id).await {
                Ok(None) => return Ok(Compensation::Absent),
                Ok(found) => (self.row.container, self.row.owes_removal) = (found, true),
                Err(_) => return Ok(Compensation::Pending),
            }
            self.record("adopted").await;
        }
        data.container.clone_from(&self.row.container);
        let Some(container) = self.row.container.clone().filter(|_| self.removes_on_failure())
        else {
            return Ok(report::without_removal(data));
        };
        // Otherwise the sweep has been here first.
        if self.row.owes_removal && !faults::is_set("forget-removals") {
            self.hold_container().await?;
            let compensation = importer.remove(&container).await;
            faults::crash_at("removed", &self.job.id);
            if compensation == Compensation::Pending {
                return Ok(compensation);
            }
        }
        self.row.owes_removal = false;
        Ok(Compensation::Removed)
    }
}
