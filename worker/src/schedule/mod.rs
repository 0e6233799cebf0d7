//! The core: it takes messages from an intake, sees each job through to its one verdict, and gives
//! the events to an outlet. RabbitMQ is one such pair, and `import` another.

mod calls;
mod capacity;
mod control;
mod dispatch;
mod intake;
mod slots;
mod wait_list;

use std::{convert::Infallible, sync::Arc, time::Duration};

use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub use self::intake::{Delay, Delivery, Demand, Intake, Parking, Settlement};
use self::{slots::Slots, wait_list::WaitList};
use crate::{
    call::Guests,
    clock::Time,
    engine::{Engine, Monitor},
    fill::Filler,
    grants,
    job::Context,
    ledger::Ledger,
    outlet::Reporter,
    sandbox::{Containers, Hearing, Reconciler, Rounds},
    settings::Rules,
    snapshot::Snapshots,
    supervisor::Supervisor,
};

/// The time that aborted jobs get to note that their attempt does not count, and to requeue.
const WIND_DOWN: Duration = Duration::from_secs(3);
const SIGN_OF_LIFE: Duration = Duration::from_secs(1);

/// All that the core depends on.
pub struct Parts {
    pub pool: String,
    pub rules: Rules,
    pub allowed: grants::Containers,
    pub ledger: Arc<Ledger>,
    pub engine: Arc<dyn Engine>,
    pub guests: Arc<Guests>,
    pub filler: Arc<dyn Filler>,
    pub reporter: Reporter,
    pub supervisor: Supervisor,
    pub shutdown: Shutdown,
}

/// The two steps of a shutdown, which the caller sets off.
#[derive(Clone, Default)]
pub struct Shutdown {
    /// Take no more jobs, and let the running ones finish for the grace period.
    pub drain: CancellationToken,
    /// Stop the running ones and requeue them.
    pub abort: CancellationToken,
}

pub struct Core {
    context: Context,
    rounds: Arc<Rounds>,
    slots: Slots,
    wait_list: WaitList,
    call_room: calls::Room,
    /// This is notified when a parked job may be able to move.
    capacity_news: Notify,
    supervisor: Supervisor,
    /// It counts the messages that are in hand.
    in_hand: TaskTracker,
    drain: CancellationToken,
}

impl Core {
    pub fn new(parts: Parts) -> Arc<Self> {
        let Parts {
            pool,
            rules,
            allowed,
            ledger,
            engine,
            guests,
            filler,
            reporter,
            supervisor,
            shutdown,
        } = parts;
        let monitor = Arc::new(Monitor::new(Arc::clone(&engine)));
        let containers = Containers::new(engine, &pool, allowed);
        let reconciler = Reconciler::new(
            Arc::clone(&ledger),
            containers.clone(),
            reporter.clone(),
            rules.lease_grace,
        );
        let reconciler = Arc::new(reconciler);
        let snapshots = Arc::new(Snapshots::new(Arc::clone(&ledger), filler.clone()));
        let rounds = Rounds::new(
            Arc::clone(&reconciler),
            Arc::clone(&snapshots),
            Arc::clone(&monitor),
            filler.clone(),
        );
        let abort = shutdown.abort;
        Arc::new(Self {
            context: Context {
                rules,
                ledger,
                containers,
                guests,
                monitor,
                reconciler,
                snapshots,
                filler,
                reporter,
                abort,
            },
            rounds: Arc::new(rounds),
            slots: Slots::new(rules.slots),
            wait_list: WaitList::default(),
            call_room: calls::Room::default(),
            capacity_news: Notify::new(),
            supervisor,
            in_hand: TaskTracker::new(),
            drain: shutdown.drain,
        })
    }

    /// Returns after a shutdown, or with the reason why the intake cannot serve.
    pub async fn serve(self: &Arc<Self>, intake: Arc<dyn Intake>) -> Result<(), String> {
        let (supervisor, core) = (&self.supervisor, Arc::clone(self));
        supervisor.keep_running("monitor", async move {
            core.context.monitor.run(|news| core.rounds.tell(news)).await
        });
        supervisor.keep_running("reconciler", Arc::clone(&self.rounds).run(supervisor.clone()));
        supervisor.keep_running("capacity", capacity::run(Arc::clone(self), Arc::clone(&intake)));
        supervisor.keep_running("sign of life", Arc::clone(self).keep_showing_life());

        let is_done = CancellationToken::new();
        let draining = async {
            self.drain().await;
            is_done.cancel();
            Ok(())
        };
        tokio::try_join!(intake.feed(self, &is_done), draining).map(drop)
    }

    /// The intake calls this with each job.
    pub fn take_job(self: &Arc<Self>, delivery: Box<dyn Delivery>) {
        dispatch::spawn(self, delivery, None);
    }

    /// The intake calls this with each control message. It returns once that is in the ledger, so
    /// that messages take effect in their order.
    pub async fn take_control(self: &Arc<Self>, delivery: Box<dyn Delivery>) {
        control::take(self, delivery).await;
    }

    /// The intake calls this with each call.
    pub async fn take_call(self: &Arc<Self>, delivery: Box<dyn Delivery>) {
        calls::take(self, delivery).await;
    }

    /// The intake says how far the control messages have been read. No lease ends beyond that.
    pub fn hear(&self, news: Hearing) {
        self.context.reconciler.hear(news);
    }

    /// Returns when a lease waits for the next [`Self::hear`].
    pub async fn wants_hearing(&self) {
        self.context.reconciler.wants_hearing().await;
    }

    pub fn demand(&self) -> Demand {
        match self.context.monitor.health().is_up && !self.drain.is_cancelled() {
            false => Demand::None,
            true if self.slots.is_starved() => Demand::More,
            true => Demand::Usual,
        }
    }

    /// Returns once the demand is no longer `known`.
    pub async fn demand_other_than(&self, known: Demand) {
        let (mut health, mut load) = (self.context.monitor.watch(), self.slots.watch());
        while self.demand() == known {
            tokio::select! {
                biased;
                () = self.drain.cancelled(), if known != Demand::None => {}
                _ = health.changed() => {}
                _ = load.changed() => {}
            }
        }
    }

    pub fn now(&self) -> Time {
        self.context.ledger.now()
    }

    pub fn context(&self) -> &Context {
        &self.context
    }

    pub fn jobs_in_flight(&self) -> usize {
        self.slots.taken()
    }

    pub fn is_draining(&self) -> bool {
        self.drain.is_cancelled()
    }

    /// Runs `work`, which has a message in hand.
    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.supervisor.spawn("delivery", self.in_hand.track_future(work));
    }

    async fn keep_showing_life(self: Arc<Self>) -> Infallible {
        let ledger = &self.context.ledger;
        loop {
            ledger.locks().show_life(ledger.now());
            sleep(SIGN_OF_LIFE).await;
        }
    }

    async fn drain(&self) {
        let (abort, grace) = (&self.context.abort, self.context.rules.shutdown_grace);
        self.drain.cancelled().await;
        tracing::info!(
            running = self.jobs_in_flight(),
            ?grace,
            "shutting down; signal again to abort at once"
        );
        self.in_hand.close();
        abort.run_until_cancelled(timeout(grace, self.in_hand.wait())).await;
        abort.cancel();
        let _ = timeout(WIND_DOWN, self.in_hand.wait()).await;
    }
}
