//! When the reconciler runs: on the engine's news, at deadlines, and in a slow listing as the backstop.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use async_trait::async_trait;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::{POOL_LABEL, Reconciler, State, life::Shown, reconciler::Halt};
use crate::{
    engine::{Change, ChangeKind, EngineError, Listed, Monitor, News},
    ledger::{Durability, Ledger},
    snapshot::{KEEPER_PREFIX, Snapshot, Snapshots},
    supervisor::Supervisor,
};

/// Another worker may have set a deadline, and cannot wake this one.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
const BACKSTOP: Duration = Duration::from_secs(60);
/// The pauses before a task is taken up again.
const AFTER_HALT: Duration = Duration::from_millis(250);
const AFTER_ERROR: Duration = Duration::from_secs(3);
const AFTER_CHORE: Duration = Duration::from_secs(1);
/// How long the pool remembers a job.
const RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);
const PRUNING_INTERVAL: Duration = Duration::from_secs(3600);

/// Removes what sandboxes and jobs have left in the engine, apart from their containers.
#[async_trait]
pub trait Upkeep: Send + Sync {
    async fn tidy(&self, ledger: &Ledger) -> Result<(), EngineError>;
}

/// At most one of each runs at a time.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Task {
    Sandbox(i64),
    Snapshot(String),
    List,
    Prune,
    Tidy,
}

#[derive(Default)]
struct Agenda {
    news: Vec<Change>,
    /// For a sandbox or a snapshot, this means that something has befallen its container.
    wanted: BTreeSet<Task>,
    running: BTreeSet<Task>,
}

pub struct Rounds {
    reconciler: Arc<Reconciler>,
    snapshots: Arc<Snapshots>,
    monitor: Arc<Monitor>,
    upkeep: Arc<dyn Upkeep>,
    agenda: Mutex<Agenda>,
    wake: Notify,
}

impl Rounds {
    pub fn new(
        reconciler: Arc<Reconciler>,
        snapshots: Arc<Snapshots>,
        monitor: Arc<Monitor>,
        upkeep: Arc<dyn Upkeep>,
    ) -> Self {
        Self {
            reconciler,
            snapshots,
            monitor,
            upkeep,
            agenda: Mutex::default(),
            wake: Notify::new(),
        }
    }

    pub fn tell(&self, news: News) {
        match news {
            News::Of(change) => self.agenda().news.push(change),
            News::Gap => self.agenda().wanted.extend([Task::List, Task::Tidy]),
        }
        self.wake.notify_one();
    }

    /// A job may have left something for the upkeep.
    pub fn tidy_soon(&self) {
        self.agenda().wanted.insert(Task::Tidy);
        self.wake.notify_one();
    }

    pub async fn run(self: Arc<Self>, supervisor: Supervisor) -> Infallible {
        let (ledger, mut health) = (&self.reconciler.ledger, self.monitor.watch());
        let (mut list_at, mut prune_at) = (Instant::now() + BACKSTOP, Instant::now());
        loop {
            let _ = health.wait_for(|health| health.is_up).await;
            if Instant::now() >= list_at {
                list_at = Instant::now() + BACKSTOP;
                self.tell(News::Gap);
            }
            if Instant::now() >= prune_at {
                prune_at = Instant::now() + PRUNING_INTERVAL;
                self.agenda().wanted.insert(Task::Prune);
            }
            let news = std::mem::take(&mut self.agenda().news);
            for change in news {
                self.note(&change).await;
            }
            let reading = ledger.read(|tables| {
                let sandboxes = tables.due_sandboxes()?.into_iter().map(Task::Sandbox);
                let snapshots = tables.due_snapshots()?.into_iter().map(Task::Snapshot);
                Ok((sandboxes.chain(snapshots).collect(), tables.next_due_time()?))
            });
            let (due, next) = reading.await;
            for (task, shown) in self.begin(due) {
                supervisor.spawn("reconciler", Arc::clone(&self).carry_out(task, shown));
            }
            let pause =
                next.map_or(LONGEST_SLEEP, |time| time.since(ledger.now()).min(LONGEST_SLEEP));
            let _ = timeout(pause, self.wake.notified()).await;
        }
    }

    /// Gives the tasks that are wanted or due, and not running yet.
    fn begin(&self, due: Vec<Task>) -> Vec<(Task, Shown)> {
        let mut agenda = self.agenda();
        let mut tasks: Vec<_> = agenda.wanted.iter().cloned().chain(due).collect();
        tasks.retain(|task| agenda.running.insert(task.clone()));
        let shown = |is_wanted| if is_wanted { Shown::Changed } else { Shown::NoNews };
        tasks.into_iter().map(|task| (task.clone(), shown(agenda.wanted.remove(&task)))).collect()
    }

    async fn carry_out(self: Arc<Self>, task: Task, shown: Shown) {
        let done = match &task {
            Task::Sandbox(row) => self.reconciler.reconcile(*row, shown.clone()).await,
            Task::Snapshot(id) => self.snapshots.reconcile(id, shown == Shown::Changed).await,
            Task::List => self.list().await.map(|()| Halt::AtRest),
            Task::Prune => self.prune().await.map(|()| Halt::AtRest),
            Task::Tidy => self.upkeep.tidy(&self.reconciler.ledger).await.map(|()| Halt::AtRest),
        };
        match &done {
            Ok(Halt::AtRest) if matches!(task, Task::Sandbox(_)) => {}
            Ok(Halt::AtRest) => sleep(AFTER_CHORE).await,
            Ok(Halt::Renewals) => self.reconciler.await_hearing(LONGEST_SLEEP).await,
            Ok(Halt::Job | Halt::Rival) => sleep(AFTER_HALT).await,
            Err(error) => {
                tracing::warn!(%error, "cannot clean up yet");
                self.monitor.doubt();
                sleep(AFTER_ERROR).await;
            }
        }
        let is_done = matches!(done, Ok(Halt::AtRest));
        let mut agenda = self.agenda();
        agenda.running.remove(&task);
        if shown == Shown::Changed && !is_done && !matches!(done, Ok(Halt::Renewals)) {
            agenda.wanted.insert(task.clone());
        }
        if !is_done || agenda.wanted.contains(&task) {
            self.wake.notify_one();
        }
    }

    async fn note(&self, change: &Change) {
        let Reconciler { ledger, containers, .. } = &*self.reconciler;
        let is_ours = change.labels.get(POOL_LABEL).is_some_and(|pool| pool == containers.pool());
        let reading = ledger.read(|tables| match change.kind {
            ChangeKind::Created if is_ours => tables.sandboxes_named(&change.name),
            ChangeKind::Created => Ok(Vec::new()),
            _ => Ok(Vec::from_iter(tables.sandbox_with(&change.id)?)),
        });
        let mut concerned = reading.await;
        concerned.retain(|sandbox| match (change.kind, sandbox.state()) {
            (ChangeKind::Created, state) => matches!(state, State::Ending | State::Awaited),
            (ChangeKind::Started, _) => sandbox.exit_code().is_some(),
            (_, state) => matches!(state, State::Preparing | State::Live),
        });
        let wanted = &mut self.agenda().wanted;
        wanted.extend(concerned.iter().map(|sandbox| Task::Sandbox(sandbox.row())));
        if is_ours && change.kind == ChangeKind::Removed {
            let kept = change.name.strip_prefix(KEEPER_PREFIX);
            wanted.extend(
                kept.map(|id| Task::Snapshot(id.to_owned())).into_iter().chain([Task::Tidy]),
            );
        }
    }

    /// Finds the changes that no event has told of.
    async fn list(&self) -> Result<(), EngineError> {
        let Reconciler { ledger, containers, .. } = &*self.reconciler;
        let mut sandboxes = ledger.read(|tables| tables.present_sandboxes()).await;
        sandboxes.retain(|sandbox| matches!(sandbox.state(), State::Live | State::Awaited));
        let mut snapshots = ledger.read(|tables| tables.snapshots()).await;
        snapshots.retain(Snapshot::is_ready);
        if sandboxes.is_empty() && snapshots.is_empty() {
            return Ok(());
        }
        let listed: BTreeMap<String, Listed> = containers.engine().list().await?;
        sandboxes.retain(|sandbox| match sandbox.container() {
            Some(container) => listed
                .get(&container.id)
                .is_none_or(|found| found.has_exited() != sandbox.exit_code().is_some()),
            None => listed.values().any(|found| found.name == sandbox.name()),
        });
        let names = BTreeSet::from_iter(listed.values().map(|found| &found.name));
        snapshots.retain(|snapshot| !names.contains(&snapshot.keeper_name()));
        let wanted = &mut self.agenda().wanted;
        wanted.extend(sandboxes.iter().map(|sandbox| Task::Sandbox(sandbox.row())));
        wanted.extend(snapshots.iter().map(|snapshot| Task::Snapshot(snapshot.id().to_owned())));
        self.wake.notify_one();
        Ok(())
    }

    /// Forgets old jobs, a few at a time so that no other write waits long.
    async fn prune(&self) -> Result<(), EngineError> {
        let Reconciler { ledger, containers, .. } = &*self.reconciler;
        let before = ledger.now() - RETENTION;
        if ledger.read(|tables| tables.has_jobs_before(before)).await {
            let listed = containers.engine().list().await?;
            let existing = Vec::from_iter(listed.keys());
            while ledger
                .write(Durability::Cached, |tables| tables.forget_some_jobs(before, &existing))
                .await
            {}
        }
        ledger.write(Durability::Cached, |tables| tables.forget_requests_before(before)).await;
        Ok(())
    }

    fn agenda(&self) -> MutexGuard<'_, Agenda> {
        self.agenda.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
