//! Removes the containers whose lease has ended, and those that a release had to leave.

use std::{collections::BTreeSet, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use longshore_messages::{Compensation, ReleaseReason};
use tokio::time::{Instant, sleep_until};

use super::{Ledger, Lifecycle, Observer};
use crate::telemetry::metrics;

/// One removal that hangs must not hold up the others.
pub(super) const REMOVALS_AT_ONCE: usize = 16;
/// The longest sleep. No lease is shorter, so none can begin and end unseen.
const IDLE_CHECK: Duration = Duration::from_secs(1);
const BUSY_CHECK: Duration = Duration::from_millis(20);

impl Lifecycle {
    pub async fn keep_expiring(&self, observer: &impl Observer) {
        let (mut endings, mut look_at) = (FuturesUnordered::new(), Instant::now());
        loop {
            tokio::select! {
                Some(_) = endings.next() => continue,
                () = sleep_until(look_at) => {}
            }
            let room = REMOVALS_AT_ONCE.saturating_sub(endings.len()) as u32;
            let is_ready = room > 0 && self.engine().health().is_up;
            let looking = move |ledger: &Ledger| {
                let due = if is_ready { ledger.take_due_sandboxes(room)? } else { Vec::new() };
                Ok((due, ledger.time_until_sandbox_due()?))
            };
            let (due, next) = self.store.call(looking).await;
            endings.extend(
                due.into_iter().map(|id| async move { self.end(&id, None, observer).await }),
            );
            let soonest = if self.engine().health().is_up { BUSY_CHECK } else { IDLE_CHECK };
            look_at = Instant::now() + next.unwrap_or(IDLE_CHECK).clamp(soonest, IDLE_CHECK);
        }
    }

    /// Removes a container that is released or past its lease, and tells its jobs, except one that
    /// is `answered` anyway. Returns `false` if someone else holds it, such as a job that writes.
    pub(super) async fn end(
        &self,
        id: &str,
        answered: Option<&str>,
        observer: &impl Observer,
    ) -> bool {
        let _turn = self.removals.acquire().await;
        let Some(lock) = self.store.lock_container(id).await else { return false };
        let sandbox = self.store.call_on(id, Ledger::expire).await;
        let Some(sandbox) = sandbox.filter(|row| row.reason.is_some() && row.outcome.is_none())
        else {
            return true;
        };
        match self.sandboxes.remove(&sandbox.container).await {
            Ok(was_there) => {
                let outcome = if was_there { Compensation::Removed } else { Compensation::Absent };
                self.note_gone(id, outcome, answered, observer).await;
            }
            Err(error) => {
                let (job_id, container) = (sandbox.job_id, sandbox.container.name);
                tracing::warn!(job_id, container, %error, "cannot remove the container yet");
            }
        }
        drop(lock);
        true
    }

    /// Records that someone else has removed a container, unless one of the pool's workers has it
    /// in hand and may have done so itself.
    pub(super) async fn note_missing(
        &self,
        id: &str,
        answered: Option<&str>,
        observer: &impl Observer,
    ) {
        if let Some(_lock) = self.store.lock_container(id).await {
            self.note_gone(id, Compensation::Absent, answered, observer).await;
        }
    }

    async fn note_gone(
        &self,
        id: &str,
        outcome: Compensation,
        answered: Option<&str>,
        observer: &impl Observer,
    ) {
        let id = id.to_owned();
        let Some(sandbox) = self.store.call(move |ledger| ledger.note_gone(&id, &outcome)).await
        else {
            return;
        };
        let reason = sandbox.reason.unwrap_or(ReleaseReason::Gone);
        metrics::released(&reason);
        self.overlays.wake_upkeep.notify_one();
        let (job_id, container) = (sandbox.job_id, sandbox.container.name);
        tracing::info!(job_id, container, %reason, "released");
        let job_ids = BTreeSet::from([Some(job_id), sandbox.leased_by, sandbox.released_by]);
        for job_id in job_ids.iter().flatten().filter(|id| Some(id.as_str()) != answered) {
            observer.notify(&self.released(job_id, reason.clone()).await).await;
        }
    }
}
