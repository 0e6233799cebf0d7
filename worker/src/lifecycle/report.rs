//! What a job tells others: its events, and the log line of its verdict.

use std::time::Duration;

use longshore_messages::{Event, EventData, EventKind, Metadata, SourceReport};
use rustix::{
    io::Errno,
    process::{Pid, test_kill_process},
};
use tokio_util::sync::CancellationToken;

use super::Observer;
use crate::{progress::Progress, sandbox::without_log, telemetry::Timings};

/// The process that makes events.
pub struct Author {
    pool: String,
    pub worker: String,
}

impl Author {
    /// This process, named by its host and its pid.
    pub(super) fn this_process(pool: &str) -> Self {
        let system = rustix::system::uname();
        let worker = format!("{}-{}", system.nodename().to_string_lossy(), std::process::id());
        Self { pool: pool.to_owned(), worker }
    }

    /// Whether another process's name is that of one on this host which has ended.
    pub(super) fn has_outlived(&self, worker: &str) -> bool {
        let (Some((own_host, _)), Some((host, pid))) =
            (self.worker.rsplit_once('-'), worker.rsplit_once('-'))
        else {
            return false;
        };
        let pid = pid.parse().ok().filter(|pid| *pid > 0).and_then(Pid::from_raw);
        host == own_host && pid.is_some_and(|pid| test_kill_process(pid) == Err(Errno::SRCH))
    }

    /// The fields that every event has.
    pub fn about(&self, job_id: &str, metadata: Option<&Metadata>, attempt: u32) -> EventData {
        let mut data = EventData::default();
        data.job_id = job_id.to_owned();
        data.pool.clone_from(&self.pool);
        data.worker.clone_from(&self.worker);
        data.attempt = attempt;
        data.metadata = metadata.cloned();
        data
    }
}

/// Runs `work`, and beside it sends `started` and then `progress` at the observer's pace.
pub(super) async fn with_progress<O: Observer, T>(
    observer: &O,
    data: EventData,
    progress: &Progress,
    work: impl Future<Output = T>,
) -> T {
    let done = CancellationToken::new();
    let notifying = async {
        observer.notify(&Event::new(&EventKind::Started, data.clone())).await;
        while done.run_until_cancelled(tokio::time::sleep(O::PROGRESS_INTERVAL)).await.is_some() {
            observer
                .notify(&Event::new(&EventKind::Progress, progress.describe(data.clone())))
                .await;
        }
    };
    let work = async {
        let result = work.await;
        done.cancel();
        result
    };
    tokio::join!(work, notifying).0
}

/// One line that is enough to explain a slow job. `age` is the time from publishing to this run.
pub(super) fn log_verdict(data: &EventData, age: Option<Duration>, timings: &Timings) {
    let (attempt, duration_ms) = (data.attempt, data.duration_ms);
    let (wait_ms, stages) = (age.map(|age| age.as_millis() as u64), timings.to_string());
    if let Some(error) = &data.error {
        let compensation = data.compensation.as_ref().map(|result| result.as_str());
        tracing::warn!(code = %error.code, reason = without_log(&error.message), compensation, attempt, duration_ms, wait_ms, stages, "failed");
        return;
    }
    let sources = data.sources.as_deref().unwrap_or_default();
    let total = |of: fn(&SourceReport) -> u64| sources.iter().map(of).fold(0, u64::saturating_add);
    let (files, bytes) = (total(|source| source.files), total(|source| source.bytes));
    let mut transports: Vec<_> = sources.iter().map(|source| source.transport.as_str()).collect();
    transports.sort_unstable();
    transports.dedup();
    let transport = transports.join(",");
    tracing::info!(files, bytes, transport, attempt, duration_ms, wait_ms, stages, "succeeded");
}
