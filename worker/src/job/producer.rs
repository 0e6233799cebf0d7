//! Asks a job's producer for the trees that it has to upload.

use std::time::Duration;

use futures_util::future::join_all;
use longshore_messages::{Activity, EventData, EventKind};
use tokio::time::timeout;

use super::{Context, WaitReason, entry::Entry};
use crate::outlet::{Novelty, Sender};

/// A request may be lost, so it is repeated.
const INTERVAL: Duration = Duration::from_secs(1);
/// A longer gap between two requests is the pool's own doing, such as a backlog or an outage.
const LONGEST_GAP: Duration = Duration::from_secs(5);

/// Call this for a job that is about to wait for an upload. `data` describes it.
pub(super) async fn ask(
    context: &Context,
    entry: &mut Entry<'_>,
    sender: &Sender,
    mut data: EventData,
) {
    let (Context { ledger, reporter, .. }, record) = (context, entry.record());
    let is_first = record.waiting_for() != Some(WaitReason::Upload);
    let gap = if is_first { Duration::ZERO } else { ledger.now().since(record.updated_at) };
    if !is_first && gap < INTERVAL {
        return;
    }
    // A producer that has lost its connection has asked for the verdict from its new one.
    let listeners = ledger.read(|tables| tables.listeners(&record.job_id)).await;
    let listeners = listeners.iter().filter(|it| it.wants(record.digest.as_deref()));
    let mut senders = Vec::from_iter(listeners.map(|it| &it.sender).chain([sender]));
    senders.retain(|sender| sender.reply_to.is_some());

    let silence = if senders.is_empty() { Duration::MAX } else { gap.min(LONGEST_GAP) };
    entry.update(|record, _| record.silence = record.silence.saturating_add(silence)).await;

    (data.activity, data.files, data.bytes) = (Some(Activity::Uploading), Some(0), Some(0));
    let event = reporter.event(&EventKind::Progress, data);
    let body = event.to_json();
    let asking =
        senders.iter().map(|sender| reporter.outlet.reply(sender, &event, &body, Novelty::New));
    let _ = timeout(INTERVAL, join_all(asking)).await;
}
