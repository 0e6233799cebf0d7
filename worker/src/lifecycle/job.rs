//! The life of a job. Its record moves through four stages, and never back:
//!
//! ```text
//! Attempting -> Filled -> Decided -> Sealed
//! ```
//!
//! Each transition is recorded before anything depends on it, and each step is safe to repeat. So
//! a run may begin at any stage, wherever a crash left the job.

use std::{
    ops::ControlFlow::{self, Break, Continue},
    sync::Arc,
    time::Duration,
};

use longshore_messages::{
    ErrorCode, Event, EventData, EventKind, Job, Method, Warning, WarningCode,
};

use super::{
    JobError, Lifecycle, Observer, Outcome, Record, Stage, Wait,
    holding::Duty,
    identity::{self, Detail},
    policy::{self, Circumstances, MAX_ATTEMPTS, Next},
    report,
    turn::Turn,
    watchdog::Watchdog,
};
use crate::{
    engine::Container,
    file_lock::Guard,
    progress::Progress,
    sandbox::Transcript,
    telemetry::{Phase, Timings, metrics},
};

/// A step either moves the record to a later stage, or ends the run.
type Step = ControlFlow<Outcome>;

/// A job whose lock this process holds.
pub(super) struct Run<'a> {
    pub lifecycle: &'a Lifecycle,
    pub job: &'a Job,
    pub record: Record,
    pub timings: &'a Timings,
    pub job_lock: Guard,
    pub container_lock: Option<Guard>,
    /// Whether this run has sent a create request and not had its answer.
    pub is_creation_in_flight: bool,
    /// One for each set-up command that this run has begun.
    pub transcripts: Vec<Transcript>,
    /// How long ago the job was published, if its message says.
    age: Option<Duration>,
}

impl Lifecycle {
    /// Takes the job as far as it can go now.
    pub async fn run(&self, job: &Job, age: Option<Duration>, observer: &impl Observer) -> Outcome {
        let Some(job_lock) = self.store.lock_job(&job.id).await else {
            return Outcome::Waiting(Wait::Duplicate);
        };
        let record = match self.store.load(&job.id).await {
            Some(record) if !identity::matches(job, &record.fingerprint) => {
                return Outcome::IdConflict;
            }
            Some(record) => record,
            None => Record::new(&job.id, identity::fingerprint(job, Detail::Usual)),
        };
        let is_repeated = matches!(record.stage, Stage::Sealed(_));
        let mut run = Run {
            lifecycle: self,
            job,
            record,
            timings: &Timings::default(),
            job_lock,
            container_lock: None,
            is_creation_in_flight: false,
            transcripts: Vec::new(),
            age,
        };
        let outcome = loop {
            let step = match run.record.stage.clone() {
                Stage::Attempting => run.attempt(observer).await,
                Stage::Filled(data) => run.start(data, observer).await,
                Stage::Decided(data) => run.seal(data).await,
                Stage::Sealed(event) => Break(Outcome::Verdict { event, is_repeated }),
            };
            if let Break(outcome) = step {
                break outcome;
            }
        };
        let has_leftovers = run.record.holdings.iter().any(|holding| holding.duty != Duty::Held);
        // The sweep and the tidying need the job's lock.
        drop(run);
        if has_leftovers {
            self.leftovers.notify_one();
        }
        if job.sources.iter().any(|source| source.method != Method::Copy) {
            self.overlays.wake_upkeep.notify_one();
        }
        outcome
    }
}

impl Run<'_> {
    /// Waits for the job's turn, and then tries once to fill the container.
    async fn attempt(&mut self, observer: &impl Observer) -> Step {
        let mut watchdog = Watchdog::start(self.lifecycle, self.job);
        // The container is identified before any other check, so that every failure can remove it.
        let admission = match self.take_turn(&mut watchdog).await {
            Ok(Turn::Wait(wait)) => return self.wait(wait).await,
            Ok(Turn::Now(admission)) => Ok(admission),
            Err(JobError::Shutdown) => return Break(Outcome::Stopped),
            Err(error) => Err(error),
        };
        if self.record.attempts >= MAX_ATTEMPTS {
            let lost =
                JobError::WorkerLost { deaths: self.record.open_attempts, attempts: MAX_ATTEMPTS };
            return self.decide(self.describe(), Some(lost), watchdog).await;
        }

        if let (0, Some(age)) = (self.record.attempts, self.age) {
            metrics::waited_in_queue(age);
        }
        self.apply(Record::begin_attempt).await;
        tracing::info!(attempt = self.record.attempts, container = self.job.container, "started");
        let progress = Arc::new(Progress::default());
        let filled = report::with_progress(observer, self.describe(), &progress, async {
            // An error in taking the turn is this attempt's, so that its retries are counted too.
            let _admission = admission?;
            // The future is large, and each wrapper around it would copy it on the stack.
            watchdog.guard(&progress, Box::pin(self.fill(&progress))).await
        })
        .await;

        let mut data = self.describe();
        data.owner = progress.owner();
        let filled = match filled {
            Ok(filled) => filled,
            Err(error) if self.has_made_room_after(&error, &progress).await => {
                self.apply(|record| record.refund(Some(Wait::Resources))).await;
                return Break(Outcome::Waiting(Wait::Resources));
            }
            Err(error) => {
                return self.fail(data, self.blame_setup(error), watchdog, observer).await;
            }
        };
        (data.sources, data.warnings) = (Some(filled.sources), Some(filled.warnings));
        if !filled.needs_start {
            let error = self.note_readiness(&mut data, filled.container).await.err();
            return self.decide(data, error, watchdog).await;
        }
        data.duration_ms = Some(watchdog.elapsed_ms());
        self.apply(|record| record.filled(data)).await;
        Continue(())
    }

    /// Says whether the job should try again, because unused snapshots have gone.
    async fn has_made_room_after(&self, error: &JobError, progress: &Progress) -> bool {
        error.to_wire().code == ErrorCode::NoSpace
            && self.lifecycle.make_room_after_failure(progress.total_bytes()).await
            && self.lifecycle.store.is_durable()
    }

    /// Starts the filled container. It is too late to cancel the job now.
    async fn start(&mut self, mut data: EventData, observer: &impl Observer) -> Step {
        if !self.lock_container().await {
            return self.wait(Wait::ContainerBusy).await;
        }
        let watchdog = Watchdog::start(self.lifecycle, self.job);
        if let Some(container) = self.record.container() {
            let starting = async {
                let started = self.lifecycle.sandboxes.start(self.job, container).await?;
                if let (Some(reports), Some(owner)) = (&data.sources, data.owner) {
                    self.lifecycle
                        .sandboxes
                        .refresh_indexes(self.job, &started, reports, owner)
                        .await;
                }
                self.note_readiness(&mut data, started).await
            };
            if let Err(error) = self.timings.time(Phase::Start, watchdog.limit(starting)).await {
                return self.fail(data, error, watchdog, observer).await;
            }
        }
        self.decide(data, None, watchdog).await
    }

    /// Says where the container can be reached, or that the job's own command has ended.
    async fn note_readiness(
        &self,
        data: &mut EventData,
        container: Container,
    ) -> Result<(), JobError> {
        if let Some(code) = container.exit_code.filter(|_| self.job.starts()) {
            self.lifecycle.sandboxes.check_running(self.job, &container).await?;
            let message =
                "the job's command has ended with exit code 0, so the container is not running";
            let mut warning = Warning::new(WarningCode::ContainerExited, message, "/");
            warning.exit_code = Some(code);
            data.warnings.get_or_insert_default().push(warning);
        }
        data.endpoints = Some(container.endpoints);
        Ok(())
    }

    /// Ends the run if the job is to be tried again. Otherwise the error becomes its verdict.
    async fn fail(
        &mut self,
        data: EventData,
        error: JobError,
        watchdog: Watchdog<'_>,
        observer: &impl Observer,
    ) -> Step {
        if let Some(wait) = error.other_jobs_work() {
            tracing::info!(waiting_for = wait.as_str(), container = self.job.container, "waiting");
            self.apply(|record| record.refund(Some(wait))).await;
            return Break(Outcome::Waiting(wait));
        }
        // Without a ledger nothing would remember the attempts, so there is only one.
        let next = if self.lifecycle.store.is_durable() {
            let engine_was_down = watchdog.engine_was_down(&error).await;
            let circumstances =
                Circumstances { engine_was_down, time_limit: watchdog.time_limit() };
            policy::after(&error, &self.record, &circumstances)
        } else {
            Next::Fail
        };
        match next {
            Next::Fail => self.decide(data, Some(error), watchdog).await,
            Next::Requeue => {
                self.apply(|record| record.refund(None)).await;
                Break(Outcome::Stopped)
            }
            Next::Wait(wait) => {
                self.apply(|record| record.refund(Some(wait))).await;
                let reason = error.to_wire().message;
                tracing::warn!(
                    waiting_for = wait.as_str(),
                    reason,
                    "waiting; the attempt does not count"
                );
                Break(Outcome::Waiting(wait))
            }
            Next::Retry => {
                let (mut data, error) = (self.describe(), error.to_wire());
                tracing::warn!(attempt = data.attempt, code = %error.code, reason = error.message, "will try again");
                self.apply(Record::retry).await;
                metrics::retried();
                data.error = Some(error);
                let attempts = data.attempt;
                observer.notify(&Event::new(&EventKind::Retrying, data)).await;
                Break(Outcome::Retry { attempts })
            }
        }
    }

    /// Fixes the verdict, which is a failure if there is an `error`.
    async fn decide(
        &mut self,
        mut data: EventData,
        error: Option<JobError>,
        watchdog: Watchdog<'_>,
    ) -> Step {
        data.duration_ms = Some(data.duration_ms.unwrap_or(0) + watchdog.elapsed_ms());
        data.warnings.get_or_insert_default();
        data.setup = self.setup_reports();
        let is_released = self.lifecycle.store.is_released(&self.job.id).await;
        if let Some(error) = error.or(is_released.then_some(JobError::Released)) {
            data.compensation = Some(self.compensation_without_removal(&error));
            let error = if is_released { JobError::Released } else { error };
            (data.sources, data.endpoints, data.error) = (None, None, Some(error.to_wire()));
        }
        let removes_on_failure =
            is_released || (data.error.is_some() && self.removes_on_failure().await);
        self.apply(|record| record.decide(data, removes_on_failure)).await;
        Continue(())
    }

    /// Removes a failed job's container or lets it live on, and fixes the event that says so.
    async fn seal(&mut self, mut data: EventData) -> Step {
        let kind = if data.error.is_some() { EventKind::Failed } else { EventKind::Succeeded };
        if kind == EventKind::Failed {
            data.compensation = self.compensate().await.or(data.compensation);
            data.container = self.record.container().cloned();
        }
        self.grant_lease(&mut data).await;
        let list = |index| self.lifecycle.store.list_of_written(&self.job.id, index);
        (0..self.job.sources.len())
            .filter_map(list)
            .for_each(|path| _ = std::fs::remove_file(path));
        let event = Event::new(&kind, data);
        self.apply(|record| record.seal(&event)).await;
        metrics::concluded(&kind, &event.data);
        report::log_verdict(&event.data, self.age, self.timings);
        Continue(())
    }

    /// Ends the run without spending an attempt.
    async fn wait(&mut self, wait: Wait) -> Step {
        let is_news = self.record.waiting_for() != Some(wait);
        if is_news {
            tracing::info!(waiting_for = wait.as_str(), container = self.job.container, "waiting");
        }
        if is_news
            || self.record.updated_at.elapsed().is_ok_and(|age| age > super::ledger::WAIT_REFRESH)
        {
            self.apply(|record| record.wait(wait)).await;
        }
        Break(Outcome::Waiting(wait))
    }

    /// Makes a transition, and returns once it is recorded.
    pub async fn apply(&mut self, transition: impl FnOnce(&mut Record)) {
        transition(&mut self.record);
        self.lifecycle.store.save(&self.record, &self.job_lock).await;
    }

    /// The fields that every event has, as they stand.
    fn describe(&self) -> EventData {
        let (job, record) = (self.job, &self.record);
        let mut data = self.lifecycle.author.about(&job.id, job.metadata.as_ref(), record.attempts);
        data.container = record.container().cloned();
        data
    }
}
