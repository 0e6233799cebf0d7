//! Whether the engine answers, and what befalls its containers. An engine that gives no cause for
//! doubt is asked nothing.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures_util::StreamExt;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep},
};

use super::{Change, Engine, EngineError};
use crate::backoff::Backoff;

const PING_PAUSE: Duration = Duration::from_secs(1);
/// Behind a proxy that forbids events, this becomes the pace at which containers are listed.
const LISTENING_PAUSE: Duration = Duration::from_secs(3);

/// What the pings have shown.
#[derive(Clone, Copy, Debug, Default)]
pub struct Health {
    pub is_up: bool,
    /// How often the engine has stopped answering. A job compares this before and after an attempt.
    pub outages: u64,
}

pub enum News {
    Of(Change),
    /// Changes may have been missed.
    Gap,
}

pub struct Monitor {
    engine: Arc<dyn Engine>,
    health: watch::Sender<Health>,
    doubt: Notify,
}

impl Monitor {
    pub fn new(engine: Arc<dyn Engine>) -> Self {
        Self { engine, health: watch::Sender::default(), doubt: Notify::new() }
    }

    pub fn health(&self) -> Health {
        *self.health.borrow()
    }

    pub fn watch(&self) -> watch::Receiver<Health> {
        self.health.subscribe()
    }

    /// Has the engine pinged soon.
    pub fn doubt(&self) {
        self.doubt.notify_one();
    }

    /// Pings now, and says whether the engine is down.
    pub async fn is_down(&self) -> bool {
        let answer = self.engine.ping().await;
        let error = answer.err().filter(EngineError::is_outage);
        let is_up = error.is_none();
        let has_changed = self.health.send_if_modified(|health| {
            let is_news = health.is_up != is_up || (!is_up && health.outages == 0);
            health.outages += u64::from(is_news && !is_up);
            health.is_up = is_up;
            is_news
        });
        match error.filter(|_| has_changed) {
            Some(error) => {
                tracing::error!(%error, "jobs wait until the engine answers");
                self.doubt();
            }
            None if has_changed => tracing::info!("the engine answers"),
            None => {}
        }
        !is_up
    }

    pub async fn run(&self, tell: impl Fn(News)) -> Infallible {
        tokio::join!(self.keep_pinging(), self.keep_listening(tell)).0
    }

    async fn keep_pinging(&self) -> Infallible {
        loop {
            let mut backoff = Backoff::new();
            while self.is_down().await {
                backoff.pause().await;
            }
            sleep(PING_PAUSE).await;
            self.doubt.notified().await;
        }
    }

    async fn keep_listening(&self, tell: impl Fn(News)) -> Infallible {
        let mut health = self.watch();
        loop {
            let _ = health.wait_for(|health| health.is_up).await;
            let (began, changes) = (Instant::now(), self.engine.changes().await);
            tell(News::Gap);
            // A frozen engine keeps its connections open.
            let frozen = async { _ = health.wait_for(|health| !health.is_up).await };
            changes.take_until(frozen).for_each(async |change| tell(News::Of(change))).await;
            if !self.is_down().await {
                sleep(LISTENING_PAUSE.saturating_sub(began.elapsed())).await;
            }
        }
    }
}
