//! The events that are not terminal. They never hold up an import for long.

use std::time::Duration;

use longshore_messages::{Event, EventData, EventKind};
use tokio_util::sync::CancellationToken;

use super::Worker;
use crate::progress::Progress;

const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);
/// How long a job waits for a notice that should not arrive after its next event.
const PATIENCE: Duration = Duration::from_secs(1);

pub(super) async fn send(worker: &Worker, event: &Event) {
    let _ = tokio::time::timeout(PATIENCE, worker.publisher.announce(event)).await;
}

/// Runs `work`, and beside it sends `started` and then `progress` once a second.
pub(super) async fn during<T>(
    worker: &Worker,
    data: EventData,
    progress: &Progress,
    work: impl Future<Output = T>,
) -> T {
    let done = CancellationToken::new();
    let notifying = async {
        send(worker, &Event::new(&EventKind::Started, data.clone())).await;
        while done.run_until_cancelled(tokio::time::sleep(PROGRESS_INTERVAL)).await.is_some() {
            send(worker, &Event::new(&EventKind::Progress, progress.describe(data.clone()))).await;
        }
    };
    let work = async {
        let result = work.await;
        done.cancel();
        result
    };
    tokio::join!(work, notifying).0
}
