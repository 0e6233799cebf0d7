//! Whether the worker can do its job right now.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use strum::IntoEnumIterator;

use super::Worker;
use crate::{
    backoff::Backoff,
    lifecycle::Wait,
    telemetry::metrics::{self, Gauges},
};

const PING_INTERVAL: Duration = Duration::from_secs(1);
const BACKLOG_TIMEOUT: Duration = Duration::from_secs(1);

/// The state of the worker's connection to the broker.
#[derive(Default)]
pub(super) struct BrokerHealth {
    pub is_connected: AtomicBool,
    pub is_consuming: AtomicBool,
}

impl Worker {
    /// Why the worker is not ready; `None` if it is.
    pub(super) fn why_not_ready(&self) -> Option<&'static str> {
        let reasons = [
            (self.shutdown.drain.is_cancelled(), "shutting down"),
            (!self.broker_health.is_connected.load(Relaxed), "not connected to the broker"),
            (!self.lifecycle.engine().health().is_up, "the container engine does not answer"),
            (!self.broker_health.is_consuming.load(Relaxed), "not consuming"),
            (
                self.publisher.is_stuck(),
                "the broker does not take events: an alarm, or a full queue",
            ),
            (self.lifecycle.store.is_failing(), "the ledger cannot be written"),
        ];
        reasons.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
    }

    /// Sets the gauges for a scrape. Those from the ledger keep their values if it does not answer.
    pub(super) async fn update_gauges(&self) {
        metrics::set_gauges(&Gauges {
            broker_up: self.broker_health.is_connected.load(Relaxed),
            engine_up: self.lifecycle.engine().health().is_up,
            ready: self.why_not_ready().is_none(),
            jobs_in_flight: self.jobs_in_flight(),
        });
        if let Ok(Ok(backlog)) =
            tokio::time::timeout(BACKLOG_TIMEOUT, self.lifecycle.store.backlog()).await
        {
            metrics::pending_removals(backlog.pending_removals);
            metrics::sandboxes(backlog.sandboxes, backlog.overdue_leases);
            for wait in Wait::iter().filter(|wait| *wait != Wait::Duplicate) {
                let count = backlog.waiting.iter().find(|(each, _)| *each == wait);
                metrics::waiting(wait.as_str(), count.map_or(0, |(_, count)| *count));
            }
        }
    }
}

/// Keeps the engine's health current, and logs each change.
pub(super) async fn watch_engine(worker: Arc<Worker>) {
    let (mut was_up, mut backoff) = (None, Backoff::new());
    loop {
        let answer = worker.lifecycle.engine().ping().await;
        let has_changed = was_up.replace(answer.is_ok()) != Some(answer.is_ok());
        match answer {
            Ok(()) => {
                if has_changed {
                    tracing::info!("the engine answers");
                    backoff = Backoff::new();
                }
                tokio::time::sleep(PING_INTERVAL).await;
            }
            Err(error) => {
                if has_changed {
                    tracing::error!(%error, "jobs wait until the engine answers");
                }
                backoff.pause().await;
            }
        }
    }
}
