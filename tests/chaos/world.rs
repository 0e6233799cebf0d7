//! The workers and services of a chaos run, and the blows that they take.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

use fastrand::Rng;
use longshore_tests::*;
use rustix::process::Signal;

use crate::{
    clients::{self, Clients},
    jobs::{self, BATCH, Life, MARKER, Planned, SHORT_TTL},
};

/// How long the pool may be silent before its missing verdicts count as lost.
const SILENCE: Duration = Duration::from_secs(120);
/// This holds only some of the trees, so bases are evicted all the while.
const SNAPSHOT_SIZE: &str = "2MiB";
/// This many workers take the stream of jobs, and two more serve the clients.
const WORKERS: usize = 3;
/// An unpause that takes longer than this has deadlocked.
const DEADLOCK: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Blow {
    KillWorker,
    TerminateWorker,
    /// One of each pool, for longer than the clients' leases.
    FreezeWorkers,
    KillClient,
    CutClientConnections,
    CutBrokerConnections,
    CutEngineConnections,
    PauseContainers,
    RestartContainers,
    /// The cache is emptied, and the web server then fails some requests.
    SpoilFetches,
    KillBroker,
    StopBroker,
    KillEngine,
    StopEngine,
}

// Fields are dropped in this order, and the services must go last.
pub struct World {
    workers: Vec<Worker>,
    pub clients: Clients,
    pool: Pool,
    broker_link: Proxy,
    pub engine_link: Proxy,
    web: WebServer,
    rng: Rng,
    deck: Vec<Blow>,
    blows: BTreeMap<Blow, usize>,
    duplicates: usize,
    pub trees: Vec<Tree>,
    pub jobs: Vec<Planned>,
    /// Every terminal event, by job id, as its bytes.
    pub verdicts: HashMap<String, Vec<Vec<u8>>>,
    /// When each job's release or renewal was first sent.
    pub requested_at: HashMap<String, SystemTime>,
    /// When a worker first asked the engine to remove each container, by its id.
    pub removed_at: Arc<Mutex<HashMap<String, SystemTime>>>,
    pub private: PrivateEngine,
    broker: PrivateBroker,
}

impl World {
    pub fn new(mut rng: Rng) -> Self {
        let (broker, private) = (PrivateBroker::start(&[]), PrivateEngine::start(&[]));
        let mut world = Self {
            workers: Vec::new(),
            clients: Clients::new(&broker.url),
            pool: Pool::on(&broker.url),
            broker_link: Proxy::to_broker(&broker.url),
            engine_link: Proxy::to_engine(&private.engine),
            web: WebServer::start(),
            trees: jobs::trees(&mut rng),
            rng,
            deck: Vec::new(),
            blows: BTreeMap::new(),
            duplicates: 0,
            jobs: Vec::new(),
            verdicts: HashMap::new(),
            requested_at: HashMap::new(),
            removed_at: Arc::default(),
            private,
            broker,
        };
        let removed_at = Arc::clone(&world.removed_at);
        world.engine_link.gate(move |request| {
            let line =
                String::from_utf8_lossy(request.split(|byte| *byte == b'\n').next().unwrap());
            if line.starts_with("DELETE ") && line.contains("/containers/") {
                let id = line.split("/containers/").nth(1).unwrap().split('?').next().unwrap();
                removed_at.lock().unwrap().entry(id.to_owned()).or_insert_with(SystemTime::now);
            }
            false
        });
        jobs::publish(&world.trees, &world.web);
        world.workers =
            (0..WORKERS + 2).map(|index| world.worker(index, snapshot_size(index))).collect();
        world.workers.iter().for_each(Worker::wait_until_ready);
        world
    }

    /// The first worker lacks the grant for `direct`, so that one job's attempts take different ways.
    fn worker(&self, index: usize, snapshot_size: &str) -> Worker {
        let flags = [
            "--snapshot-size",
            snapshot_size,
            "--concurrency",
            "2",
            "--shutdown-grace",
            "100ms",
            "--allow-image",
            GNU,
            "--allow-url",
            &self.web.url,
            // This holds only some of the trees, so entries are evicted all the while.
            "--cache-size",
            "12MiB",
            "--amqp-url",
            &self.broker_link.address,
        ];
        let pool = if index < WORKERS { &self.pool } else { &self.clients.pool };
        let mut command = pool.worker_command(&flags);
        command.args((index >= WORKERS).then(|| format!("--max-sandboxes={}", clients::PLACES)));
        command.args((index > 0).then_some("--allow-direct"));
        Worker::start(command.env("DOCKER_HOST", &self.engine_link.address))
    }

    /// New jobs, and duplicates of both new and old ones.
    pub fn publish_batch(&mut self) {
        let first = self.jobs.len();
        self.jobs.extend(jobs::batch(
            first,
            &mut self.rng,
            &self.trees,
            &self.web,
            &self.private.engine,
        ));
        let again = [self.rng.usize(first..self.jobs.len()), self.rng.usize(..self.jobs.len())];
        self.duplicates += again.len();
        (first..self.jobs.len())
            .chain(again)
            .for_each(|index| self.pool.publish(&self.jobs[index].job));
        if self.jobs[first].life == Life::ReleasedEarly {
            self.request_end(first);
        }
    }

    /// Sends the job's release or renewal, if it is to have one.
    fn request_end(&mut self, index: usize) {
        let id = self.jobs[index].job.text("/id").to_owned();
        let message = match self.jobs[index].life {
            Life::Lasting | Life::Leased => return,
            Life::Renewed => json!({"renew": id, "ttl_secs": SHORT_TTL}),
            Life::Released | Life::ReleasedEarly => json!({"release": id}),
        };
        self.requested_at.entry(id).or_insert_with(SystemTime::now);
        self.pool.send_control(&message);
    }

    /// Deals from a shuffled deck, so that even a short run sees every kind of blow.
    pub fn strike(&mut self) {
        use Blow::*;
        if self.deck.is_empty() {
            self.deck = [StopBroker, KillEngine, StopEngine, FreezeWorkers].into();
            let light = [
                KillWorker,
                PauseContainers,
                RestartContainers,
                CutClientConnections,
                TerminateWorker,
                CutBrokerConnections,
                CutEngineConnections,
                SpoilFetches,
                KillClient,
                KillWorker,
            ];
            self.deck.extend(light.repeat(if self.blows.is_empty() { 1 } else { 4 }));
            self.rng.shuffle(&mut self.deck);
            // The broker's crash never comes first: RabbitMQ 3.10 does not recover a queue that
            // was declared a moment before.
            self.deck.insert(self.rng.usize(..self.deck.len() / 2), KillBroker);
        }
        let (blow, victim) = (self.deck.pop().unwrap(), self.rng.usize(..self.workers.len()));
        *self.blows.entry(blow).or_default() += 1;
        // Not a wait for anything: it varies the moment of the blow.
        std::thread::sleep(Duration::from_millis(self.rng.u64(..400)));
        match blow {
            KillWorker | TerminateWorker => {
                self.workers[victim].process.signal(if blow == KillWorker {
                    Signal::KILL
                } else {
                    Signal::TERM
                });
                self.workers[victim].process.finish();
                self.workers[victim] = self.worker(victim, snapshot_size(victim));
            }
            FreezeWorkers => {
                let victims = [victim % WORKERS, WORKERS + victim % 2]
                    .map(|index| &self.workers[index].process);
                victims.iter().for_each(|victim| victim.signal(Signal::STOP));
                // This is the blow's length, and not a wait for anything.
                std::thread::sleep(Duration::from_secs(10));
                victims.iter().for_each(|victim| victim.signal(Signal::CONT));
            }
            KillClient => {
                self.clients.kill_one();
                self.clients.add_one();
            }
            CutClientConnections => self.clients.link.cut_all(),
            CutBrokerConnections => self.broker_link.cut_all(),
            CutEngineConnections => self.engine_link.cut_all(),
            SpoilFetches => {
                self.pool.command(&["cache", "prune"]).run().ok();
                for answer in [Answer::Cut, Answer::Status(503, ""), Answer::Status(429, "")] {
                    self.web.inject("", self.rng.usize(1..4), answer);
                }
            }
            PauseContainers => {
                let running = self.running_containers_in_use();
                self.docker_on(&["pause"], &running);
                // This is the blow's length, and not a wait for anything.
                std::thread::sleep(Duration::from_millis(self.rng.u64(..1500)));
                self.unpause(&running);
            }
            RestartContainers => {
                self.docker_on(&["restart", "-t", "0"], &self.running_containers_in_use())
            }
            KillBroker | StopBroker => {
                self.broker.act(if blow == KillBroker { "kill" } else { "stop" });
                self.broker.act("start");
                self.pool.reconnect();
            }
            KillEngine | StopEngine => {
                self.private.act(if blow == KillEngine { "kill" } else { "stop" });
                self.private.act("start");
            }
        }
    }

    fn running_containers_in_use(&self) -> Vec<String> {
        let running = self.private.engine.docker(&["ps", "--format", "{{.Names}}"]).stdout;
        let is_in_use = |name: &&str| {
            let mut jobs = self.jobs.iter().filter(|planned| planned.job["container"] == *name);
            jobs.any(|planned| !self.verdicts.contains_key(planned.job.text("/id")))
        };
        running.lines().filter(is_in_use).map(str::to_owned).collect()
    }

    /// It may fail, since a worker can remove a container at any moment.
    fn docker_on(&self, verb: &[&str], containers: &[String]) {
        self.private.engine.command(verb).args(containers).run();
    }

    /// Docker deadlocks if a pause freezes an exec that is just starting: its unpause waits for
    /// that exec. Only the kernel's freezer can then let the exec go on.
    fn unpause(&self, containers: &[String]) {
        let engine = &self.private.engine;
        let ids = |status: &str| {
            let listed = engine.docker(&["ps", "-q", "--no-trunc", "--filter", status]).stdout;
            listed.lines().map(str::to_owned).collect::<Vec<_>>()
        };
        let (mut unpausing, began) =
            (engine.command(&["unpause"]).args(containers).start(), Instant::now());
        wait_until("the unpause", || unpausing.has_ended() || began.elapsed() > DEADLOCK);
        if unpausing.has_ended() {
            return;
        }
        ids("status=paused").iter().for_each(|id| set_frozen(id, false));
        unpausing.finish();
        // The engine refuses to unpause a container that the kernel says is running.
        wait_until("the engine to take the containers for running", || {
            let paused = ids("status=paused");
            paused.iter().for_each(|id| set_frozen(id, true));
            self.docker_on(&["unpause"], &paused);
            paused.is_empty()
        });
    }

    /// Lets the pool get within a batch or two of the producer.
    pub fn catch_up(&mut self) {
        self.collect_until(|world| world.verdicts.len() + 2 * BATCH >= world.jobs.len());
    }

    /// Waits until nothing is queued, running or owed.
    pub fn settle(&mut self, can_remove: bool) {
        self.collect_until(|world| world.verdicts.len() == world.jobs.len());
        self.clients.stop();
        // A renewal that was delivered twice may not shorten a lease, so a producer asks again.
        for index in 0..self.jobs.len() {
            if self.jobs[index].life == Life::Renewed {
                self.request_end(index);
            }
        }
        self.collect_until(|world| {
            let listed = world.pool.command(&["sandboxes", "--json"]).run().json();
            let mut ending = world.jobs.iter().filter(|planned| planned.life != Life::Lasting);
            let rows = listed.as_array().unwrap();
            !ending.any(|planned| rows.iter().any(|row| row["job_id"] == planned.job["id"]))
        });
        self.collect_until(|world| {
            let status = world.pool.command(&["status", "--json"]).run().json();
            let queues_are_empty = status["queues"]
                .as_object()
                .is_some_and(|queues| queues.values().all(|queue| queue["messages"] == 0));
            queues_are_empty
                && ["running", "waiting", "owed_removals"]
                    .iter()
                    .all(|group| status[group] == json!([]))
        });
        self.collect_until(|world| {
            let label = format!("label=longshore.pool={}", world.clients.pool.name);
            let status = world.clients.pool.command(&["status", "--json"]).run().json();
            let is_idle = ["running", "waiting"].iter().all(|group| status[group] == json!([]));
            is_idle
                && world.private.engine.docker(&["ps", "-aq", "--filter", &label]).ok().is_empty()
                && world.snapshot_images().is_empty()
        });
        wait_until("the cache's leftovers to go", || {
            self.pool.state.sh("ls cache/v1/scratch").is_empty()
        });
        self.collect_until(|world| {
            let helpers = ["ps", "-aq", "--filter", "label=longshore.helps"];
            !can_remove || world.private.engine.docker(&helpers).ok().is_empty()
        });
        self.workers.iter_mut().for_each(Worker::stop);
        self.collect();
    }

    pub fn snapshot_images(&self) -> String {
        self.private.engine.docker(&["images", "-q", "longshore-snapshot"]).ok().to_owned()
    }

    /// Removes every container but not its volumes, and gives those that a worker then leaves.
    pub fn volumes_left_in_the_end(&mut self) -> Vec<String> {
        let list = |world: &Self, words: &[&str]| {
            world.private.engine.docker(words).ok().lines().map(str::to_owned).collect::<Vec<_>>()
        };
        let _workers = [0, WORKERS].map(|index| self.worker(index, "0"));
        self.docker_on(&["rm", "-f"], &list(self, &["ps", "-aq"]));
        self.collect_until(|world| list(world, &["volume", "ls", "-q"]).is_empty());
        list(self, &["volume", "ls", "--format", "{{.Name}} {{.Labels}}"])
    }

    /// Whether some job has succeeded through this transport.
    pub fn has_used(&self, transport: &str) -> bool {
        self.verdicts.values().any(|verdicts| {
            let event: Value = serde_json::from_slice(&verdicts[0]).unwrap();
            event["data"]["sources"][0]["transport"] == transport
        })
    }

    fn collect_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        let mut last_heard = Instant::now();
        loop {
            if self.collect() {
                last_heard = Instant::now();
            }
            if is_done(self) || last_heard.elapsed() > SILENCE {
                return;
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// Whether there was any event.
    fn collect(&mut self) -> bool {
        let queue = self.pool.queue("results");
        let messages: Vec<_> = std::iter::from_fn(|| self.pool.amqp.take(&queue)).collect();
        for message in &messages {
            let event: Value = serde_json::from_slice(&message.data).unwrap();
            let seen = self.verdicts.entry(event.text("/subject").to_owned()).or_default();
            seen.push(message.data.clone());
            let is_first = seen.len() == 1;
            if is_first {
                let index = self.jobs.iter().position(|it| it.job["id"] == event["subject"]);
                self.request_end(index.unwrap());
            }
            if is_first && event.kind() == "succeeded" {
                // As the sandbox's user would, we begin to work in it. A failure shows in the check.
                let used = Tree::empty();
                let source = used.file(MARKER, "in use").place(MARKER);
                self.private.engine.docker(&[
                    "cp",
                    source.to_str().unwrap(),
                    &format!(
                        "{}:{}/",
                        event.text("/data/container/id"),
                        event.text("/data/sources/0/dest")
                    ),
                ]);
            }
        }
        !messages.is_empty()
    }

    pub fn summary(&self) -> String {
        let mut outcomes = BTreeMap::<String, usize>::new();
        for verdicts in self.verdicts.values() {
            let event: Value = serde_json::from_slice(&verdicts[0]).unwrap();
            let route = || {
                let source = &event["data"]["sources"][0];
                let origin =
                    ["commit", "sha256"].into_iter().find(|field| source[field].is_string());
                format!("{} by {}", origin.unwrap_or("path"), source.text("/transport"))
            };
            let outcome = event["data"]["error"]["code"].as_str().map_or_else(route, str::to_owned);
            *outcomes.entry(outcome).or_default() += 1;
        }
        let events: usize = self.verdicts.values().map(Vec::len).sum();
        let mut lives = BTreeMap::<Life, usize>::new();
        self.jobs.iter().for_each(|planned| *lives.entry(planned.life).or_default() += 1);
        let set_up = self.jobs.iter().filter(|planned| planned.job["setup"].is_array()).count();
        format!(
            "{} jobs, {set_up} with set-up, {} duplicates, {events} terminal events, {} clients' sandboxes, {} commands, {} round trips of a tree, {} children of snapshots\nblows: {:?}\nlives: {lives:?}\noutcomes: {outcomes:?}",
            self.jobs.len(),
            self.duplicates,
            self.clients.uses().len(),
            self.clients.commands(),
            self.clients.round_trips(),
            self.clients.children(),
            self.blows
        )
    }
}

fn snapshot_size(worker: usize) -> &'static str {
    if worker < WORKERS { SNAPSHOT_SIZE } else { clients::SNAPSHOT_SIZE }
}

/// Sets a container's freezer, in whichever layout of cgroups this host has.
fn set_frozen(id: &str, is_frozen: bool) {
    let (word, digit) = if is_frozen { ("FROZEN", "1") } else { ("THAWED", "0") };
    let files = [
        (format!("freezer/docker/{id}/freezer.state"), word),
        (format!("docker/{id}/cgroup.freeze"), digit),
        (format!("system.slice/docker-{id}.scope/cgroup.freeze"), digit),
    ];
    for (file, value) in files {
        let _ = std::fs::write(format!("/sys/fs/cgroup/{file}"), value);
    }
}
