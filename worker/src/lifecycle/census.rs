//! Compares the ledger's sandboxes with the engine's containers, to notice those that others have
//! removed. While the pool has none, it asks the engine nothing.

use std::time::{Duration, Instant};

use super::{Ledger, Lifecycle, Observer};
use crate::engine::EngineError;

/// The pause while jobs wait for a place, and otherwise.
const URGENT_PAUSE: Duration = Duration::from_millis(500);
const PAUSE: Duration = Duration::from_secs(3);
/// On a host with many containers a list is slow, and the pause is this many times as long as one.
const PAUSES_PER_LIST: (u32, u32) = (5, 50);

impl Lifecycle {
    pub async fn keep_counting(&self, observer: &impl Observer) {
        let mut health = self.engine().watch_health();
        while health.wait_for(|health| health.is_up).await.is_ok() {
            let listing_time = self.take_census(observer).await.unwrap_or_else(|error| {
                tracing::warn!(%error, "cannot list the pool's containers");
                PAUSE / PAUSES_PER_LIST.0
            });
            let ended = Instant::now();
            let shortest = URGENT_PAUSE.max(listing_time * PAUSES_PER_LIST.0);
            let longest = PAUSE.max(listing_time * PAUSES_PER_LIST.1);
            tokio::time::sleep(shortest).await;
            while ended.elapsed() < longest && !self.store.call(Ledger::is_any_parked).await {
                tokio::time::sleep(URGENT_PAUSE).await;
            }
        }
    }

    /// Gives the time that the engine took for its list.
    async fn take_census(&self, observer: &impl Observer) -> Result<Duration, EngineError> {
        // The ledger is read first, so that each of these is older than the list.
        let sandboxes = self.store.call(Ledger::sandboxes).await;
        if sandboxes.is_empty() {
            return Ok(Duration::ZERO);
        }
        let began = Instant::now();
        let listed = self.engine().list().await?;
        let listing_time = began.elapsed();
        if sandboxes.iter().any(|sandbox| sandbox.is_own.is_none()) {
            let labelled: Vec<_> = listed
                .iter()
                .filter_map(|(id, each)| {
                    Some((id.clone(), self.sandboxes.claimed_creator(each)?.clone()))
                })
                .collect();
            self.store.call(move |ledger| ledger.sort_out(&labelled)).await;
            return Ok(listing_time);
        }
        for id in sandboxes.iter().map(|sandbox| &sandbox.container.id) {
            if !listed.contains_key(id) && self.engine().inspect(id).await?.is_none() {
                self.note_missing(id, None, observer).await;
            }
        }
        Ok(listing_time)
    }
}
