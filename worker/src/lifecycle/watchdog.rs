//! Ends a step that is stopped, cancelled, past its deadline, out of time, or stalled.

use std::time::{Duration, Instant, SystemTime};

use longshore_messages::Job;
use tokio::time::sleep;

use super::{JobError, Lifecycle};
use crate::{engine::EngineError, progress::Progress};

const TICK: Duration = Duration::from_millis(100);
/// How long a job that is already cancelled or expired may take to find the container to remove.
const IDENTIFY_GRACE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub(super) struct Watchdog<'a> {
    lifecycle: &'a Lifecycle,
    job: &'a Job,
    began: Instant,
    earlier_outages: u64,
}

impl<'a> Watchdog<'a> {
    pub fn start(lifecycle: &'a Lifecycle, job: &'a Job) -> Self {
        let earlier_outages = lifecycle.engine().health().outages;
        Self { lifecycle, job, began: Instant::now(), earlier_outages }
    }

    pub fn time_limit(self) -> Duration {
        self.job.timeout_secs.map_or(self.lifecycle.settings.job_timeout, Duration::from_secs)
    }

    pub fn elapsed_ms(self) -> u64 {
        self.began.elapsed().as_millis() as u64
    }

    /// The error for a job that the process was told to stop.
    fn stopped(self) -> JobError {
        if self.lifecycle.store.is_durable() { JobError::Shutdown } else { JobError::Interrupted }
    }

    /// Fails if the job is no longer wanted.
    pub async fn check(self) -> Result<(), JobError> {
        let deadline = self.job.deadline.map(Into::into);
        self.lifecycle.why_unwanted(&self.job.id, deadline).await.map_or(Ok(()), Err)
    }

    /// Waits for `work` without counting its time, for as long as the job is wanted.
    pub async fn pause_for<T>(&mut self, work: impl Future<Output = T>) -> Result<T, JobError> {
        let (paused, idle) = (Instant::now(), Progress::default());
        let result = tokio::select! {
            result = self.lifecycle.stop.run_until_cancelled(work) => result.ok_or(self.stopped()),
            error = self.watch(&idle) => Err(error),
        };
        self.began += paused.elapsed();
        result
    }

    /// Runs `work` until the time limit, or until the process is told to stop.
    pub async fn limit<T>(
        self,
        work: impl Future<Output = Result<T, JobError>>,
    ) -> Result<T, JobError> {
        let limit = self.time_limit();
        tokio::select! {
            biased;
            () = self.lifecycle.stop.cancelled() => Err(self.stopped()),
            result = work => result,
            () = sleep(limit.saturating_sub(self.began.elapsed())) => Err(JobError::TimedOut(limit)),
        }
    }

    /// Like [`Self::limit`], and after a short grace it also obeys a cancel and the deadline.
    pub async fn guard_turn<T>(
        self,
        work: impl Future<Output = Result<T, JobError>>,
    ) -> Result<T, JobError> {
        let unwanted = async {
            sleep(IDENTIFY_GRACE).await;
            self.watch(&Progress::default()).await
        };
        tokio::select! {
            result = self.limit(work) => result,
            error = unwanted => Err(error),
        }
    }

    /// Like [`Self::limit`], and it also obeys a cancel and the deadline, and notices a stall.
    pub async fn guard<T>(
        self,
        progress: &Progress,
        work: impl Future<Output = Result<T, JobError>>,
    ) -> Result<T, JobError> {
        self.check().await?;
        tokio::select! {
            result = self.limit(work) => result,
            error = self.watch(progress) => Err(error),
        }
    }

    /// Never returns while all is well.
    async fn watch(self, progress: &Progress) -> JobError {
        let stall_timeout = self.lifecycle.settings.stall_timeout;
        let (mut heartbeat, mut moved) = (None, Instant::now());
        loop {
            sleep(TICK).await;
            if let Err(error) = self.check().await {
                return error;
            }
            let now = progress.heartbeat();
            if now.is_none() || now != heartbeat {
                (heartbeat, moved) = (now, Instant::now());
            } else if moved.elapsed() >= stall_timeout {
                return JobError::Stalled(stall_timeout);
            }
        }
    }

    /// Whether the engine has failed to answer since this step began, or fails to now.
    pub async fn engine_was_down(self, error: &JobError) -> bool {
        let engine = self.lifecycle.engine();
        if matches!(error, JobError::Shutdown) {
            return false;
        }
        engine.health().outages != self.earlier_outages
            || engine.ping().await.is_err_and(|error| !matches!(error, EngineError::Shortage(_)))
    }
}

impl Lifecycle {
    /// The error for a job that was cancelled, or is past its deadline.
    pub(super) async fn why_unwanted(
        &self,
        job_id: &str,
        deadline: Option<SystemTime>,
    ) -> Option<JobError> {
        if self.store.is_cancelled(job_id).await {
            return Some(JobError::Cancelled);
        }
        let passed = deadline.filter(|deadline| *deadline <= SystemTime::now());
        passed.map(|deadline| JobError::Expired(deadline.into()))
    }
}
