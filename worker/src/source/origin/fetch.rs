//! One attempt's fetching: its limits, and how long it bears with a server.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{Fault, Origins};
use crate::{
    backoff::Backoff,
    progress::Progress,
    retry::{Retry, Retryable},
    source::tree::Limits,
    telemetry::metrics,
};

/// An attempt tries a server this often. After that the job goes back to the queue, and frees its slot.
const MAX_TRIES: u32 = 5;
const MAX_STALLS: u32 = 2;
/// However short the time limit is, a server gets this long to answer.
const SHORTEST_STALL: Duration = Duration::from_secs(5);
/// A try that begins later than this before the time limit is not worth making.
const LAST_CHANCE: Duration = Duration::from_secs(1);
/// The longest that a server can make a job wait at once.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
pub struct Fetch<'a> {
    pub origins: &'a Origins,
    /// What the job's earlier sources have left of its limits.
    pub limits: Limits,
    pub progress: &'a Arc<Progress>,
    pub patience: Patience,
    /// When the job first wanted its sources. A download that ended after that is new enough.
    pub wanted_since: SystemTime,
    /// Whether every `path` gets a fingerprint, and not only that of an overlay.
    pub takes_fingerprints: bool,
}

#[derive(Clone, Copy)]
pub struct Patience {
    /// How long a server may be silent.
    pub(super) stall: Duration,
    time_limit: Duration,
    /// The time limit bounds the tries of all attempts together, so it counts from the first.
    first_attempt_at: SystemTime,
}

impl Patience {
    pub fn new(
        stall_timeout: Duration,
        time_limit: Duration,
        first_attempt_at: SystemTime,
    ) -> Self {
        // One stall must leave time for another try.
        let stall = stall_timeout.min((time_limit / 3).max(SHORTEST_STALL));
        Self { stall, time_limit, first_attempt_at }
    }

    fn has_time_after(self, pause: Duration) -> bool {
        let spent = self.first_attempt_at.elapsed().unwrap_or_default();
        spent.saturating_add(pause).saturating_add(LAST_CHANCE) < self.time_limit
    }
}

impl Fetch<'_> {
    pub(super) fn tries(&self) -> Tries {
        Tries { patience: self.patience, backoff: Backoff::new(), tries: 0, stalls: 0 }
    }

    /// Makes a request until it works, or until its fault is not worth another try.
    pub(super) async fn retry<T, F>(&self, request: impl Fn() -> F) -> Result<T, Fault>
    where
        F: Future<Output = Result<T, Fault>>,
    {
        let mut tries = self.tries();
        loop {
            match request().await {
                Err(fault) => tries.pause_after(fault).await?,
                answer => return answer,
            }
        }
    }

    /// Waits for the next thing that a server sends.
    pub(super) async fn unless_stalled<T>(
        &self,
        next: impl Future<Output = T>,
    ) -> Result<T, Fault> {
        let stall = self.patience.stall;
        tokio::time::timeout(stall, next).await.map_err(|_| Fault::Stalled(stall))
    }

    pub(super) fn note_download(&self, bytes: u64) {
        self.progress.fetched(bytes);
        metrics::fetched(bytes);
    }
}

/// The tries of one request.
pub(super) struct Tries {
    patience: Patience,
    backoff: Backoff,
    tries: u32,
    stalls: u32,
}

impl Tries {
    /// Returns when the next try is due, or with the fault if there is to be none.
    pub async fn pause_after(&mut self, fault: Fault) -> Result<(), Fault> {
        let asked = match fault.cause() {
            Fault::Unavailable { retry_after, .. } => retry_after.unwrap_or_default(),
            Fault::Stalled(_) => Duration::ZERO,
            Fault::Git(error) if error.is_about_the_server() => Duration::ZERO,
            _ => return Err(fault),
        };
        let pause = self.backoff.next_pause().max(asked.min(LONGEST_RETRY_AFTER));
        if fault.retry() != Retry::Transient {
            return Err(fault);
        } else if !self.patience.has_time_after(pause) {
            return Err(Fault::OutOfTime(Box::new(fault)));
        }
        self.tries += 1;
        self.stalls += u32::from(matches!(fault.cause(), Fault::Stalled(_)));
        if self.tries >= MAX_TRIES || self.stalls >= MAX_STALLS {
            // The next attempt must not come sooner than the server has asked.
            tokio::time::sleep(asked.min(pause)).await;
            return Err(fault);
        }
        tracing::info!(
            reason = crate::printable::text(fault.to_string()),
            ?pause,
            "fetching again"
        );
        tokio::time::sleep(pause).await;
        Ok(())
    }
}
