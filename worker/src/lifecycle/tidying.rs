//! When the volumes and helpers of overlays are tidied. While the pool has none, and no sandbox goes,
//! this asks the engine nothing.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::{Ledger, Lifecycle};
use crate::{
    engine::{EngineError, Reason},
    fill::overlay::{Helper, HelperOwner},
};

/// The shortest and the longest pause while the pool has volumes.
const PAUSE: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(15));
/// Without a ledger nothing tells whether a job on another host still runs, but none takes this long.
const LONGEST_IMPORT: Duration = Duration::from_secs(24 * 3600);

impl Lifecycle {
    pub async fn keep_tidying(&self) {
        let mut health = self.engine().watch_health();
        while health.wait_for(|health| health.is_up).await.is_ok() {
            let has_any = self.tidy().await.unwrap_or_else(|error| {
                tracing::warn!(%error, "cannot tidy the pool's volumes yet");
                true
            });
            sleep(PAUSE.0).await;
            let longest = if has_any { PAUSE.1 } else { Duration::MAX };
            let _ = timeout(longest, self.overlays.wake_upkeep.notified()).await;
        }
    }

    /// Says whether the pool had any helper or volume. Without a ledger, call it only between jobs.
    pub async fn tidy(&self) -> Result<bool, EngineError> {
        let helpers = self.overlays.helpers().await?;
        for (id, owner) in &helpers {
            if self.is_abandoned(owner).await {
                self.overlays.remove_helpers(vec![Helper { id: id.clone() }]).await;
            }
        }
        let has_volumes = match self.overlays.tidy_volumes().await {
            // Behind such a proxy the pool can have none.
            Err(error) if error.reason() == Some(&Reason::Forbidden) => false,
            tidied => tidied?,
        };
        Ok(has_volumes || !helpers.is_empty())
    }

    async fn is_abandoned(&self, owner: &HelperOwner) -> bool {
        if !self.store.is_durable() {
            return owner.worker == self.author.worker
                || self.author.has_outlived(&owner.worker)
                || owner.made_at.elapsed().is_ok_and(|age| age > LONGEST_IMPORT);
        }
        !self.store.call_on(&owner.job_id, |ledger: &Ledger, id| Ok(ledger.is_running(id))).await
    }
}
