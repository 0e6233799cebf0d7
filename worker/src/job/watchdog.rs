//! Ends a step that is aborted, cancelled, past its deadline, out of time, or stalled.

use std::time::Duration;

use longshore_messages::Job;
use tokio::time::{Instant, sleep};

use super::{Context, JobError, Record};
use crate::{clock::Time, ledger::Ledger, progress::Progress};

const TICK: Duration = Duration::from_millis(100);
/// A step that takes longer than this may be waiting for a frozen engine.
const DOUBT_AFTER: Duration = Duration::from_secs(1);
/// How long a job that is already cancelled or expired may take to find the container to remove.
const IDENTIFY_GRACE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub(super) struct Watchdog<'a> {
    context: &'a Context,
    job: &'a Job,
    began: Instant,
    /// What the job's wait for the work of others has left of its time limit.
    time_left: Duration,
    earlier_outages: u64,
}

impl<'a> Watchdog<'a> {
    pub fn start(context: &'a Context, job: &'a Job, record: &Record) -> Self {
        let waited = record.time_spent_on_others(context.ledger.now());
        let time_left = context.time_limit(job).saturating_sub(waited);
        let earlier_outages = context.monitor.health().outages;
        Self { context, job, began: Instant::now(), time_left, earlier_outages }
    }

    pub fn elapsed_ms(self) -> u64 {
        self.began.elapsed().as_millis() as u64
    }

    /// Fails if the job is no longer wanted.
    pub async fn check(self) -> Result<(), JobError> {
        let deadline = self.job.deadline.map(Into::into);
        why_unwanted(&self.context.ledger, &self.job.id, deadline).await.map_or(Ok(()), Err)
    }

    /// Runs `work` until the time limit, or until the process is told to stop.
    pub async fn limit<T>(
        self,
        work: impl Future<Output = Result<T, JobError>>,
    ) -> Result<T, JobError> {
        tokio::select! {
            biased;
            () = self.context.abort.cancelled() => Err(JobError::Aborted),
            result = work => result,
            () = sleep(self.time_left.saturating_sub(self.began.elapsed())) => {
                Err(JobError::TimedOut(self.context.time_limit(self.job)))
            }
        }
    }

    /// Like [`Self::limit`], with the whole limit, and after a short grace it also obeys a cancel and the deadline.
    pub async fn guard_turn<T>(
        self,
        work: impl Future<Output = Result<T, JobError>>,
    ) -> Result<T, JobError> {
        let unwanted = async {
            sleep(IDENTIFY_GRACE).await;
            self.watch(&Progress::default()).await
        };
        let whole = Self { time_left: self.context.time_limit(self.job), ..self };
        tokio::select! {
            biased;
            result = whole.limit(work) => result,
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
            biased;
            result = self.limit(work) => result,
            error = self.watch(progress) => Err(error),
        }
    }

    /// Never returns while all is well.
    async fn watch(self, progress: &Progress) -> JobError {
        let stall_timeout = self.context.rules.stall_timeout;
        let (mut heartbeat, mut moved) = (None, Instant::now());
        loop {
            sleep(TICK).await;
            if let Err(error) = self.check().await {
                return error;
            }
            if self.began.elapsed() > DOUBT_AFTER && progress.has_sources() {
                self.context.monitor.doubt();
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
        let (monitor, matters) = (&self.context.monitor, self.context.rules.max_attempts > 1);
        matters
            && !matches!(
                error,
                JobError::Aborted | JobError::Cancelled | JobError::WaitedTooLong(..)
            )
            && (monitor.health().outages != self.earlier_outages || monitor.is_down().await)
    }
}

/// The error for a job that was cancelled, or is past its deadline.
pub(super) async fn why_unwanted(
    ledger: &Ledger,
    job_id: &str,
    deadline: Option<Time>,
) -> Option<JobError> {
    if ledger.read(|tables| tables.is_cancelled(job_id)).await {
        return Some(JobError::Cancelled);
    }
    deadline
        .filter(|deadline| *deadline <= ledger.now())
        .map(|deadline| JobError::Expired(deadline.into()))
}

/// Returns once the job is cancelled, or past its deadline.
pub async fn until_unwanted(context: &Context, job: &Job) {
    while why_unwanted(&context.ledger, &job.id, job.deadline.map(Into::into)).await.is_none() {
        sleep(TICK).await;
    }
}
