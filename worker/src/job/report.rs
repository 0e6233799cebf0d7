//! What a job tells others: its progress, its lines in the log, and its metrics.

use std::time::Duration;

use longshore_messages::{EventData, EventKind, SourceReport};
use tokio_util::sync::CancellationToken;

use super::{JobError, Record, WaitReason};
use crate::{
    outlet::Reporter,
    progress::Progress,
    sandbox::without_log,
    telemetry::{Timings, metrics},
};

/// Runs `work`, and beside it sends `started` and then `progress` at the outlet's pace.
pub(super) async fn with_progress<T>(
    reporter: &Reporter,
    data: EventData,
    progress: &Progress,
    work: impl Future<Output = T>,
) -> T {
    let (done, interval) = (CancellationToken::new(), reporter.outlet.progress_interval());
    let notifying = async {
        reporter.announce(&reporter.event(&EventKind::Started, data.clone())).await;
        while done.run_until_cancelled(tokio::time::sleep(interval)).await.is_some() {
            reporter
                .announce(&reporter.event(&EventKind::Progress, progress.describe(data.clone())))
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

pub(super) fn refund(reason: WaitReason, error: &JobError) {
    let (waiting_for, message) = (reason.as_str(), error.to_wire().message);
    tracing::warn!(
        waiting_for,
        reason = without_log(&message),
        "waiting; the attempt does not count"
    );
}

pub(super) fn retry(data: &EventData) {
    metrics::retried();
    if let Some(error) = &data.error {
        tracing::warn!(attempt = data.attempt, code = %error.code, reason = without_log(&error.message), "will try again");
    }
}

/// Logs one line that is enough to explain a slow job. `age` is the time from publishing to this run.
pub(super) fn verdict(record: &Record, age: Option<Duration>, timings: &Timings) {
    let Some(event) = record.verdict() else { return };
    let data = &event.data;
    metrics::concluded(&event.kind(), data);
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
    let snapshot = data.snapshot_info.as_ref().map(|snapshot| &snapshot.id);
    tracing::info!(
        files,
        bytes,
        transport,
        snapshot,
        attempt,
        duration_ms,
        wait_ms,
        stages,
        "succeeded"
    );
}
