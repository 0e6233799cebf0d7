//! Does for one sandbox what `life.rs` says, until there is nothing more to do. Nothing else removes one.

use std::{sync::Arc, time::Duration};

use longshore_messages::{Compensation, EventKind};
use tokio::{
    sync::{Notify, Semaphore, watch},
    time::{Instant, sleep, timeout},
};

use super::{
    Containers, Sandbox, State, leases,
    life::{Action, Seen, Shown},
};
use crate::{
    clock::Time,
    engine::EngineError,
    file_lock::Guard,
    ledger::{Durability, Key, Ledger, Use},
    outlet::Reporter,
    telemetry::metrics,
};

/// One removal that hangs must not hold up the others.
const CALLS_AT_ONCE: usize = 16;
const LOCK_POLL: Duration = Duration::from_millis(10);

/// How far this process knows the control messages to have been read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hearing {
    /// All that were sent before this time are in the ledger.
    Until(Time),
    /// Another worker reads them, and so ends the leases.
    Elsewhere,
    /// Producers have had no way to reach the pool since then.
    AwaySince(Time),
}

/// Why the reconciler has stopped short.
#[derive(Debug, PartialEq)]
pub enum Halt {
    AtRest,
    /// Someone else is reconciling the same.
    Rival,
    Job,
    Renewals,
}

pub struct Reconciler {
    pub(super) ledger: Arc<Ledger>,
    pub(super) containers: Containers,
    reporter: Reporter,
    /// How long a lease outlasts its end while the intake is away.
    grace: Duration,
    hearing: watch::Sender<Hearing>,
    wants_hearing: Notify,
    has_freed_place: Notify,
    engine_calls: Semaphore,
}

impl Reconciler {
    pub fn new(
        ledger: Arc<Ledger>,
        containers: Containers,
        reporter: Reporter,
        grace: Duration,
    ) -> Self {
        Self {
            hearing: watch::Sender::new(Hearing::AwaySince(ledger.now())),
            wants_hearing: Notify::new(),
            has_freed_place: Notify::new(),
            engine_calls: Semaphore::new(CALLS_AT_ONCE),
            ledger,
            containers,
            reporter,
            grace,
        }
    }

    /// An absence counts from its beginning, however often it is reported.
    pub fn hear(&self, news: Hearing) {
        self.hearing.send_if_modified(|known| {
            let is_still_away =
                matches!((*known, news), (Hearing::AwaySince(_), Hearing::AwaySince(_)));
            !is_still_away && std::mem::replace(known, news) != news
        });
    }

    /// Returns when a lease is due, and waits for [`Hearing::Until`].
    pub async fn wants_hearing(&self) {
        self.wants_hearing.notified().await;
    }

    pub async fn has_freed_place(&self) {
        self.has_freed_place.notified().await;
    }

    /// Sees to a sandbox now, rather than in the next round. It gives a job that has it in hand `patience`.
    pub async fn settle(&self, row: i64, patience: Duration) -> Result<(), EngineError> {
        let give_up_at = Instant::now() + patience;
        loop {
            match self.reconcile(row, Shown::NoNews).await? {
                Halt::Rival => {}
                Halt::Job if Instant::now() < give_up_at => {}
                _ => return Ok(()),
            }
            sleep(LOCK_POLL).await;
        }
    }

    /// Brings a sandbox up to date with what the engine shows.
    pub async fn look_at(&self, row: i64) -> Result<(), EngineError> {
        while self.reconcile(row, Shown::Changed).await? == Halt::Rival {
            sleep(LOCK_POLL).await;
        }
        Ok(())
    }

    pub(super) async fn await_hearing(&self, longest: Duration) {
        let mut hearing = self.hearing.subscribe();
        self.wants_hearing.notify_one();
        let _ = timeout(longest, hearing.changed()).await;
    }

    pub(super) async fn reconcile(&self, row: i64, mut shown: Shown) -> Result<Halt, EngineError> {
        let (rival, _turn) = self.ledger.lock_unless_frozen(Key::Sandbox(row)).await;
        if rival == Use::Working {
            return Ok(Halt::Rival);
        }
        let mut container_lock = None;
        while let Some(sandbox) = self.ledger.read(|tables| tables.sandbox(row)).await {
            let now = self.ledger.now();
            let user = self.user_of(&sandbox, &mut container_lock).await;
            let is_parked = self.ledger.read(|tables| tables.is_parked(sandbox.job_id())).await;
            let seen = Seen {
                shown: shown.clone(),
                user,
                is_parked,
                heard_until: self.heard_until(now),
                now,
            };
            match sandbox.next(&seen) {
                Action::Rest => break,
                Action::AwaitJob => return Ok(Halt::Job),
                Action::AwaitRenewals => return Ok(Halt::Renewals),
                Action::Look => shown = self.look(&sandbox).await?,
                Action::Remove(id) => {
                    let _call = self.engine_calls.acquire().await;
                    let was_there = self.containers.engine().remove(&id).await?;
                    shown = if was_there { Shown::Removed } else { Shown::Missing };
                }
                Action::Become(next) => self.change(&sandbox, &next).await,
            }
        }
        Ok(Halt::AtRest)
    }

    /// The container's lock is taken if the sandbox may end now, so that no job begins on it meanwhile.
    async fn user_of(&self, sandbox: &Sandbox, container_lock: &mut Option<Guard>) -> Use {
        let now = self.ledger.now();
        if sandbox.is_unfinished() {
            return self.ledger.locks().use_of(Key::Job(sandbox.job_id()), now);
        }
        let is_due = sandbox.due_at().is_some_and(|time| time <= now);
        let Some(container) = sandbox.container().filter(|_| container_lock.is_none()) else {
            return Use::Free;
        };
        if !is_due {
            // Should it fall due in this moment, it is looked at again.
            return Use::Working;
        }
        let (user, lock) = self.ledger.lock_unless_frozen(Key::Container(&container.id)).await;
        *container_lock = lock;
        user
    }

    fn heard_until(&self, now: Time) -> Time {
        match *self.hearing.borrow() {
            Hearing::Until(time) => time,
            Hearing::AwaySince(time) if now.since(time) >= self.grace => now - self.grace,
            _ => Time::default(),
        }
    }

    async fn look(&self, sandbox: &Sandbox) -> Result<Shown, EngineError> {
        let known = sandbox.container();
        let _call = self.engine_calls.acquire().await;
        let looking =
            self.containers.engine().inspect(known.as_ref().map_or(sandbox.name(), |it| &it.id));
        let Some(found) = looking.await? else { return Ok(Shown::Missing) };
        // A later attempt of the same job asks for the same name and labels.
        let is_anothers = |other: &Sandbox| {
            let is_requested =
                other.state() == State::Requested && other.job_id() == sandbox.job_id();
            is_requested || other.container().is_some_and(|its| its.id == found.id)
        };
        let namesakes = self.ledger.read(|tables| tables.sandboxes_named(sandbox.name())).await;
        let is_meant =
            known.is_some() || (found.name == sandbox.name() && !namesakes.iter().any(is_anothers));
        let is_ours = is_meant && self.containers.was_created_by(&found, sandbox.job_id());
        Ok(Shown::Present { id: found.id, exit_code: found.exit_code, is_ours })
    }

    /// Nothing changes if a renewal or a job has changed the row since it was read.
    async fn change(&self, was: &Sandbox, next: &Sandbox) {
        let is_ending = next.state() == State::Ending;
        let durability = if is_ending { Durability::Flushed } else { Durability::Cached };
        let saving = self.ledger.write(durability, |tables| {
            let is_unchanged = tables.sandbox(was.row())?.as_ref() == Some(was);
            is_unchanged.then(|| tables.save_sandbox(next)).transpose()
        });
        if saving.await.is_none() {
            return;
        }
        if was.has_place() && !next.has_place() {
            self.has_freed_place.notify_one();
        }
        match next.state() {
            State::Gone if next.container().is_some() => self.report_end(next).await,
            State::Live if next.exit_code().is_some() && was.exit_code() != next.exit_code() => {
                let (job_id, container) = (next.job_id(), next.name());
                tracing::warn!(
                    job_id,
                    container,
                    exit_code = next.exit_code(),
                    "the container has stopped"
                );
                self.tell_audience(next, &EventKind::Stopped).await;
            }
            _ => {}
        }
    }

    async fn report_end(&self, sandbox: &Sandbox) {
        let (job_id, container) = (sandbox.job_id(), sandbox.name());
        let ender = sandbox.ended_by().unwrap_or(job_id);
        let record = self.ledger.read(|tables| tables.job(ender)).await;
        let said = record.and_then(|record| record.verdict()?.data.compensation);
        if said == Some(Compensation::Pending) {
            metrics::compensated(&Compensation::Removed);
            tracing::info!(job_id = ender, container, "removed a failed job's container");
        }
        if sandbox.cause() == Some(super::Cause::Abandoned) {
            tracing::warn!(job_id, container, "removed the container of a job that is not at work");
        }
        if let Some(reason) = sandbox.release_reason() {
            metrics::released(&reason);
            tracing::info!(job_id, container, %reason, "released");
            self.tell_audience(sandbox, &EventKind::Released).await;
        }
    }

    async fn tell_audience(&self, sandbox: &Sandbox, kind: &EventKind) {
        for job_id in sandbox.audience() {
            let record = self.ledger.read(|tables| tables.job(job_id)).await;
            let data = leases::describe(&self.reporter, job_id, record.as_ref(), Some(sandbox));
            self.reporter.announce(&self.reporter.event(kind, data)).await;
        }
    }
}
