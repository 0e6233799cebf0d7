//! Does for one snapshot what `life.rs` says, until there is nothing more to do. Nothing else removes one.

use std::{sync::Arc, time::Duration};

use super::{
    Snapshot, State, Store,
    life::{Action, Seen, Shown},
};
use crate::{
    engine::EngineError,
    ledger::{Durability, Key, Ledger, Tables, Use},
    sandbox::Halt,
    telemetry::metrics,
};

const LOCK_POLL: Duration = Duration::from_millis(10);

pub struct Snapshots {
    ledger: Arc<Ledger>,
    store: Arc<dyn Store>,
}

impl Snapshots {
    pub fn new(ledger: Arc<Ledger>, store: Arc<dyn Store>) -> Self {
        Self { ledger, store }
    }

    /// Sees to a snapshot now, rather than in the next round.
    pub async fn settle(&self, id: &str) -> Result<(), EngineError> {
        while self.reconcile(id, false).await? == Halt::Rival {
            tokio::time::sleep(LOCK_POLL).await;
        }
        Ok(())
    }

    /// `is_suspect` says that something may have befallen its parts.
    pub async fn reconcile(&self, id: &str, is_suspect: bool) -> Result<Halt, EngineError> {
        let ledger = &self.ledger;
        let (rival, _turn) = ledger.lock_unless_frozen(Key::Snapshot(id)).await;
        if rival == Use::Working {
            return Ok(Halt::Rival);
        }
        let mut shown = if is_suspect { Shown::Changed } else { Shown::NoNews };
        while let (Some(snapshot), is_used) = ledger.read(|tables| look_up(tables, id)).await {
            let now = ledger.now();
            let job = ledger.locks().use_of(Key::Job(snapshot.job_id()), now);
            shown = match snapshot.next(&Seen { shown, job, is_used, now }) {
                Action::Rest => break,
                Action::AwaitJob => return Ok(Halt::Job),
                Action::Look if self.store.is_whole(&snapshot).await? => Shown::Whole,
                Action::Look => Shown::Broken,
                Action::Resume(container_id) => {
                    self.store.resume(&snapshot, &container_id).await?;
                    Shown::Resumed
                }
                Action::Remove if self.store.discard(&snapshot).await? => Shown::Removed,
                Action::Remove => Shown::StillThere,
                Action::Become(next) => {
                    self.change((&snapshot, is_used), &next).await;
                    shown
                }
            };
        }
        Ok(Halt::AtRest)
    }

    /// Nothing changes if a job has changed the row, or taken it into use, since it was read.
    async fn change(&self, (was, was_used): (&Snapshot, bool), next: &Snapshot) {
        // After a power cut, a row that is `Ready` again would stand for parts that have gone.
        let is_ending = next.state() == State::Ending;
        let durability = if is_ending { Durability::Flushed } else { Durability::Cached };
        let saving = self.ledger.write(durability, |tables| {
            let (now, is_used) = look_up(tables, was.id())?;
            let is_unchanged = now.as_ref() == Some(was) && is_used == was_used;
            is_unchanged.then(|| tables.save_snapshot(next)).transpose()
        });
        let is_removal = was.state() == State::Ending && !is_ending;
        if let (Some(()), Some(cause)) = (saving.await, next.cause().filter(|_| is_removal)) {
            let reason: &str = cause.into();
            metrics::snapshot_ended(reason);
            tracing::info!(snapshot = next.id(), job_id = next.job_id(), reason, "removed");
        }
    }
}

/// Also says whether any sandbox uses it.
fn look_up(tables: &Tables<'_>, id: &str) -> crate::ledger::Result<(Option<Snapshot>, bool)> {
    Ok((tables.snapshot(id)?, tables.count_children(id)? > 0))
}
