//! Whether the worker can do its job right now.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::sync::watch;

use super::Worker;
use crate::{backoff::Backoff, telemetry::metrics::Gauges};

const PING_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Health {
    /// `None` until the first ping.
    pub engine_up: watch::Sender<Option<bool>>,
    pub broker_up: AtomicBool,
    pub consuming: AtomicBool,
    /// Each clone is a step that waits for the ledger.
    ledger_troubles: Arc<()>,
}

impl Health {
    /// The worker is not ready while this is held.
    pub fn ledger_trouble(&self) -> Arc<()> {
        Arc::clone(&self.ledger_troubles)
    }

    pub fn is_engine_up(&self) -> bool {
        *self.engine_up.borrow() == Some(true)
    }
}

impl Worker {
    /// Why the worker is not ready; `None` if it is.
    pub(super) fn obstacle(&self) -> Option<&'static str> {
        let health = &self.health;
        let obstacles = [
            (self.shutdown.drain.is_cancelled(), "shutting down"),
            (!health.broker_up.load(Relaxed), "not connected to the broker"),
            (!health.is_engine_up(), "the container engine does not answer"),
            (!health.consuming.load(Relaxed), "not consuming"),
            (
                self.publisher.is_held_up(),
                "the broker does not take events: an alarm, or a full queue",
            ),
            (Arc::strong_count(&health.ledger_troubles) > 1, "the ledger cannot be written"),
        ];
        obstacles.into_iter().find_map(|(applies, obstacle)| applies.then_some(obstacle))
    }

    pub(super) fn gauges(&self) -> Gauges {
        Gauges {
            broker_up: self.health.broker_up.load(Relaxed),
            engine_up: self.health.is_engine_up(),
            ready: self.obstacle().is_none(),
            jobs_in_flight: self.jobs_in_flight(),
        }
    }

    /// Asks the engine now, and notes the answer.
    pub(super) async fn engine_answers(&self) -> bool {
        let answer = self.importer.engine().ping().await;
        let is_up = answer.is_ok();
        if self.health.engine_up.send_if_modified(|known| known.replace(is_up) != Some(is_up)) {
            match answer {
                Ok(()) => tracing::info!("the engine answers"),
                Err(error) => tracing::error!(%error, "taking no jobs until the engine answers"),
            }
        }
        is_up
    }
}

pub(super) async fn watch_engine(worker: Arc<Worker>) {
    loop {
        let mut backoff = Backoff::new();
        while !worker.engine_answers().await {
            backoff.pause().await;
        }
        tokio::time::sleep(PING_INTERVAL).await;
    }
}
