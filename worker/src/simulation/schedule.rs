//! One schedule: its workers, its producers, and the blows that it deals.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::future::{join_all, join3};
use tokio::{sync::watch, time::sleep};
use tokio_util::sync::CancellationToken;

use super::{
    checker::{self, Violation},
    host::Host,
    producer::{Producer, SHARED, STRANGER, make_container},
    snapshots,
    world::{POOL, Sabotage, World},
};
use crate::{
    call::Guests,
    engine::Engine,
    grants::Containers,
    ledger::Ledger,
    outlet::Reporter,
    sandbox::Hearing,
    schedule::{Core, Intake, Parking, Parts, Shutdown},
    serve::memory::Connection,
    settings::Rules,
    supervisor::Supervisor,
};

/// The broker drops the connection of a frozen worker after this long.
const HEARTBEATS: Duration = Duration::from_secs(10);

pub struct Outcome {
    pub violations: Vec<(Violation, String)>,
    pub trace: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Blow {
    Kill,
    Terminate,
    Freeze,
    CutConnection,
    StopEngine,
    FillDisk,
    /// The worker dies at its next write.
    FillDiskAndKill,
    LoseAnswers,
    PurgeJobs,
    EvictPieces,
    KillContainer,
    RemoveContainer,
    KillGuest,
    PruneSnapshots,
}

/// A worker's connection, which is `None` while it is cut.
struct Link(watch::Sender<Option<Connection>>);

impl Link {
    fn set(&self, connection: Option<Connection>) {
        self.0.send_replace(connection).iter().for_each(Connection::close);
    }
}

#[async_trait]
impl Intake for Link {
    async fn feed(&self, core: &Arc<Core>, is_done: &CancellationToken) -> Result<(), String> {
        let mut current = self.0.subscribe();
        loop {
            let connection = current.borrow_and_update().clone();
            let feeding = async {
                if let Some(connection) = &connection {
                    return connection.feed(core, is_done).await;
                }
                core.hear(Hearing::AwaySince(core.now()));
                is_done.cancelled().await;
                Ok(())
            };
            tokio::select! {
                biased;
                _ = current.changed() => {}
                ended = feeding => return ended,
            }
        }
    }

    async fn first_parked(&self) -> Parking {
        let Some(connection) = self.0.borrow().clone() else { return Parking::OutOfReach };
        connection.first_parked().await
    }
}

struct Worker {
    process: u32,
    core: Arc<Core>,
    link: Arc<Link>,
    shutdown: Shutdown,
    supervisor: Supervisor,
    has_ended: CancellationToken,
}

impl Worker {
    fn start(world: &Arc<World>, process: u32, rules: Rules) -> Self {
        let (name, tasks, host) = (
            format!("worker-{process}"),
            Arc::clone(&world.tasks),
            Arc::new(Host(Arc::clone(world))),
        );
        let ledger = match world.sabotage {
            Some(Sabotage::ForgetTheLedger) if process > 2 => {
                Ledger::temporary(POOL, &name, world.clock.clone()).unwrap()
            }
            _ => world.ledger.for_process(&name),
        };
        let registration = ledger.locks().register("", world.now()).unwrap();
        let (supervisor, shutdown) = (
            Supervisor::new(Arc::new(move |task| tasks.spawn(process, task))),
            Shutdown::default(),
        );
        let core = Core::new(Parts {
            pool: POOL.to_owned(),
            rules,
            allowed: Containers::Any,
            ledger: Arc::new(ledger),
            engine: host.clone(),
            guests: Arc::new(Guests::new(host.clone(), supervisor.clone())),
            filler: host,
            reporter: Reporter::new(world.clone(), POOL, &name, world.clock.clone()),
            supervisor: supervisor.clone(),
            shutdown: shutdown.clone(),
        });
        let (link, has_ended) = (
            Arc::new(Link(watch::Sender::new(Some(world.queues.connect())))),
            CancellationToken::new(),
        );
        let (serving, intake, ending) =
            (Arc::clone(&core), Arc::clone(&link), has_ended.clone().drop_guard());
        supervisor.spawn("core", async move {
            serving.serve(intake).await.unwrap();
            drop((registration, ending));
        });
        Self { process, core, link, shutdown, supervisor, has_ended }
    }

    fn kill(&self, world: &World) {
        world.tasks.kill(|process| process == self.process);
        self.link.set(None);
        let death = self.supervisor.dead_task().map(|task| (Violation::TaskDied, task.to_owned()));
        world.facts().violations.extend(death);
    }

    /// Gives the worker that is in its place afterwards.
    async fn suffer(self, blow: Blow, world: &Arc<World>) -> Self {
        let longest_ms = [50, 2000, 8000][world.below(3) as usize];
        match blow {
            Blow::Kill => {}
            Blow::Terminate => {
                self.shutdown.drain.cancel();
                self.has_ended.cancelled().await;
            }
            Blow::Freeze => {
                world.tasks.set_frozen(self.process, true);
                if world.below(3) == 0 {
                    sleep(HEARTBEATS).await;
                    self.link.set(Some(world.queues.connect()));
                }
                world.pause(longest_ms).await;
                world.tasks.set_frozen(self.process, false);
            }
            Blow::CutConnection => {
                self.link.set(None);
                if world.sabotage == Some(Sabotage::EndLeasesUnheard) {
                    world.pause(longest_ms).await;
                    self.core.hear(Hearing::Until(world.now()));
                }
                world.pause(longest_ms).await;
                self.link.set(Some(world.queues.connect()));
            }
            Blow::StopEngine => {
                world.facts().is_engine_down = true;
                world.engine.hang_up();
                world.pause(longest_ms).await;
                world.facts().is_engine_down = false;
            }
            Blow::FillDisk | Blow::FillDiskAndKill => {
                world.ledger.set_full(true);
                world.pause(longest_ms).await;
                world.ledger.set_full(false);
            }
            Blow::LoseAnswers => {
                world.facts().loss = 20;
                world.pause(longest_ms).await;
                world.facts().loss = 0;
            }
            Blow::EvictPieces => world.facts().stored.evict_pieces(),
            Blow::PruneSnapshots => world.facts().parts.made.clear(),
            Blow::PurgeJobs => world.queues.purge_jobs(),
            Blow::KillContainer | Blow::RemoveContainer | Blow::KillGuest => {
                harm_a_container(blow, world).await
            }
        }
        if !matches!(blow, Blow::Kill | Blow::Terminate | Blow::FillDiskAndKill) {
            return self;
        }
        self.kill(world);
        world.pause(longest_ms).await;
        Self::start(world, self.process + 2, self.core.context().rules)
    }

    async fn suffer_all(mut self, blows: &[Blow], world: &Arc<World>) -> Self {
        for blow in blows {
            world.pause(2500).await;
            world.note(format_args!("{blow:?} worker-{}", self.process));
            self = self.suffer(*blow, world).await;
            world.note(format_args!("{blow:?} is over"));
        }
        self
    }
}

async fn harm_a_container(blow: Blow, world: &World) {
    let mut listed = world.engine.list().await.unwrap();
    listed.retain(|_, it| {
        it.name.starts_with("job-") && (it.state == "running" || blow == Blow::RemoveContainer)
    });
    let Some(id) = world.facts().rng.choice(listed.keys()) else { return };
    world.note(format_args!("harm {}", &id[..12]));
    world.kill_guest(id);
    world.history(id, |it| it.is_harmed |= blow != Blow::KillGuest);
    match blow {
        Blow::KillGuest => {}
        Blow::KillContainer => world.engine.kill(id).await.unwrap(),
        _ => drop(world.engine.remove(id).await),
    }
}

async fn play(world: &Arc<World>) {
    use Blow::*;
    const DECK: [Blow; 17] = [
        PruneSnapshots,
        EvictPieces,
        Kill,
        Kill,
        Terminate,
        Freeze,
        Freeze,
        CutConnection,
        CutConnection,
        StopEngine,
        FillDisk,
        FillDiskAndKill,
        LoseAnswers,
        PurgeJobs,
        KillContainer,
        RemoveContainer,
        KillGuest,
    ];
    let rules = Rules {
        slots: 1 + world.below(2) as u16,
        max_attempts: 5,
        job_timeout: Duration::from_secs(20),
        creator_grace: Duration::from_secs(1),
        lease_grace: Duration::from_secs(30),
        max_sandboxes: Some(world.below(3) as u32).filter(|limit| *limit > 0),
        shutdown_grace: Duration::from_millis(100),
        snapshot_bytes: snapshots::MOST_BYTES,
        ..Rules::for_one_job(Duration::from_secs(20))
    };
    world.note(format_args!("{} slots, {:?} places", rules.slots, rules.max_sandboxes));
    make_container(world, SHARED).await;
    make_container(world, STRANGER).await;
    let mut producers = Vec::new();
    let has_snapshots = world.below(4) == 0;
    let stories =
        (0..if has_snapshots { 3 } else { 0 }).map(|number| snapshots::live(world, number));
    for number in 0..if has_snapshots { 1 } else { 2 + world.below(3) } {
        producers.push(Producer::new(world, number).await.live(Arc::clone(world)));
    }
    let hand = || {
        Vec::from_iter((0..world.below(4)).map(|_| DECK[world.below(DECK.len() as u64) as usize]))
    };
    let hands = Vec::from_iter((0..=world.below(2)).map(|_| hand()));
    let workers = (1..)
        .zip(&hands)
        .map(|(process, blows)| Worker::start(world, process, rules).suffer_all(blows, world));
    let (producers, stories, workers) =
        join3(join_all(producers), join_all(stories), join_all(workers)).await;
    checker::check(world, &producers, &hands.concat(), rules).await;
    let violations = snapshots::judge(world, &stories, &hands.concat());
    world.facts().violations.extend(violations);
    workers.iter().for_each(|worker| worker.kill(world));
}

pub fn run(seed: u64, sabotage: Option<Sabotage>) -> Outcome {
    // The pauses between tries draw their jitter from this.
    fastrand::seed(seed);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    runtime.block_on(async {
        let world = World::new(seed, sabotage);
        tokio::select! {
            biased;
            () = play(&world) => {}
            () = world.tasks.run(fastrand::Rng::with_seed(seed)) => {}
        }
        world.tasks.kill(|_| true);
        let facts = &mut *world.facts();
        Outcome {
            violations: std::mem::take(&mut facts.violations),
            trace: std::mem::take(&mut facts.trace),
        }
    })
}
