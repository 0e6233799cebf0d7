//! Where the core's events go, and what every one of them says.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use longshore_messages::{Event, EventData, EventKind, Metadata};
use serde::{Deserialize, Serialize};

use crate::clock::Clock;

/// How long an event may hold up its job, so that it does not arrive after the next one.
const ANNOUNCE_TIMEOUT: Duration = Duration::from_secs(1);

#[async_trait]
pub trait Outlet: Send + Sync {
    /// How often a running job reports its progress.
    fn progress_interval(&self) -> Duration;

    /// Tells every subscriber. It may be lost.
    async fn announce(&self, event: &Event, body: &[u8]);

    /// Tells the sender of one message. It may be lost.
    async fn reply(&self, sender: &Sender, event: &Event, body: &[u8], novelty: Novelty);

    /// Tells the sender of a call. It may be lost, and this does not take long.
    async fn answer(&self, sender: &Sender, body: &[u8]);

    /// Returns once the pool's results hold this verdict or rejection.
    async fn store(&self, event: &Event, body: &[u8]);
}

/// Where the answer to a message is to go. The ledger stores it as JSON.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Sender {
    pub reply_to: Option<String>,
    pub correlation_id: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Novelty {
    New,
    /// The verdict was reached for an earlier message.
    Repeated,
}

/// Makes the events of one process.
#[derive(Clone)]
pub struct Reporter {
    pub outlet: Arc<dyn Outlet>,
    pool: String,
    worker: String,
    clock: Clock,
}

impl Reporter {
    pub fn new(outlet: Arc<dyn Outlet>, pool: &str, worker: &str, clock: Clock) -> Self {
        Self { outlet, pool: pool.to_owned(), worker: worker.to_owned(), clock }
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

    pub fn event(&self, kind: &EventKind, data: EventData) -> Event {
        let mut event = Event::new(kind, data);
        event.time = (self.clock)().into();
        event
    }

    pub async fn announce(&self, event: &Event) {
        let body = event.to_json();
        let _ = tokio::time::timeout(ANNOUNCE_TIMEOUT, self.outlet.announce(event, &body)).await;
    }
}
