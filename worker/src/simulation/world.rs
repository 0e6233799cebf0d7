//! What the processes of one schedule share, and the record of all that has happened in it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use async_trait::async_trait;
use longshore_messages::{Activity, Answer, Call, Event};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep},
};

use super::{checker::Violation, guest::Guest, snapshots::Parts, tasks::Tasks, uploads::Stored};
use crate::{
    call::Line,
    clock::{Clock, Time},
    engine::fake::Fake,
    ledger::Ledger,
    outlet::{Novelty, Outlet, Sender},
    serve::memory::{Queue, Queues},
};

pub const POOL: &str = "default";
const BEGINNING: Time = Time(1_800_000_000_000);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sabotage {
    /// Workers say that they have read the control messages, and have not.
    EndLeasesUnheard,
    PretendToRemove,
    /// A worker that restarts has a new ledger.
    ForgetTheLedger,
    /// A guest runs a command for each copy of its start.
    StartEveryCopy,
    /// The engine says that it has removed a snapshot, and has not.
    KeepParts,
}

pub struct World {
    pub tasks: Arc<Tasks>,
    pub clock: Clock,
    pub ledger: Ledger,
    pub engine: Fake,
    pub queues: Queues,
    pub sabotage: Option<Sabotage>,
    facts: Mutex<Facts>,
}

pub struct Facts {
    pub rng: fastrand::Rng,
    /// Of 100 replies and answers of the engine, this many are lost.
    pub loss: u8,
    pub is_engine_down: bool,
    /// Every copy of each job's verdict.
    pub verdicts: BTreeMap<String, Vec<Vec<u8>>>,
    /// The verdicts that have reached their producers.
    pub replies: BTreeMap<String, Event>,
    /// The jobs whose producers have been asked for their trees.
    pub asked_to_upload: BTreeSet<String>,
    pub stored: Stored,
    pub parts: Parts,
    /// Those who wait for the answer to a call, by its correlation id.
    pub askers: BTreeMap<String, oneshot::Sender<Answer>>,
    /// By their ids. They stay here when they are removed.
    pub containers: BTreeMap<String, History>,
    pub violations: Vec<(Violation, String)>,
    pub trace: Vec<String>,
}

/// What has been done to one container.
#[derive(Default)]
pub struct History {
    /// Whether each job's copy is whole.
    pub copies: BTreeMap<String, bool>,
    pub writers: u32,
    /// The first word of each command that has run.
    pub commands: Vec<String>,
    pub guest: Option<Arc<Guest>>,
    pub removed_at: Option<Time>,
    /// Whether someone other than the pool has killed or removed it.
    pub is_harmed: bool,
}

impl World {
    pub fn new(seed: u64, sabotage: Option<Sabotage>) -> Arc<Self> {
        let began = Instant::now();
        let clock: Clock = Arc::new(move || BEGINNING + began.elapsed());
        let facts = Facts {
            rng: fastrand::Rng::with_seed(seed),
            loss: 0,
            is_engine_down: false,
            verdicts: BTreeMap::new(),
            replies: BTreeMap::new(),
            asked_to_upload: BTreeSet::new(),
            stored: Stored::default(),
            parts: Parts::default(),
            askers: BTreeMap::new(),
            containers: BTreeMap::new(),
            violations: Vec::new(),
            trace: Vec::new(),
        };
        Arc::new(Self {
            tasks: Arc::default(),
            ledger: Ledger::temporary(POOL, "outside", Arc::clone(&clock)).unwrap(),
            clock,
            engine: Fake::default(),
            queues: Queues::default(),
            sabotage,
            facts: Mutex::new(facts),
        })
    }

    pub fn facts(&self) -> MutexGuard<'_, Facts> {
        self.facts.lock().unwrap()
    }

    pub fn now(&self) -> Time {
        (self.clock)()
    }

    pub fn note(&self, what: impl Display) {
        let line = format!("{:7} {what}", self.now().since(BEGINNING).as_millis());
        self.facts().trace.push(line);
    }

    pub fn history<T>(&self, id: &str, change: impl FnOnce(&mut History) -> T) -> T {
        change(self.facts().containers.entry(id.to_owned()).or_default())
    }

    pub fn kill_guest(&self, container_id: &str) {
        self.history(container_id, |it| it.guest.take()).inspect(|guest| guest.kill());
    }

    pub fn below(&self, limit: u64) -> u64 {
        self.facts().rng.u64(..limit)
    }

    pub async fn pause(&self, longest_ms: u64) {
        sleep(Duration::from_millis(self.below(longest_ms))).await;
    }

    pub fn is_lost(&self) -> bool {
        self.below(100) < self.loss()
    }

    fn loss(&self) -> u64 {
        self.facts().loss.into()
    }

    fn witness(&self, event: &Event, body: &[u8]) {
        if event.kind().is_terminal() {
            self.facts().verdicts.entry(event.data.job_id.clone()).or_default().push(body.to_vec());
        }
    }
}

#[async_trait]
impl Outlet for World {
    fn progress_interval(&self) -> Duration {
        Duration::from_secs(60)
    }

    async fn announce(&self, event: &Event, body: &[u8]) {
        self.pause(10).await;
        let data = &event.data;
        let error = data.error.as_ref().map(|error| &error.message);
        self.note(format_args!(
            "{} says {} {} {error:?} {:?}",
            data.worker,
            data.job_id,
            event.kind(),
            data.compensation
        ));
        self.witness(event, body);
    }

    async fn reply(&self, sender: &Sender, event: &Event, body: &[u8], _: Novelty) {
        self.pause(10).await;
        self.witness(event, body);
        if sender.reply_to.is_some() && event.kind().is_terminal() && !self.is_lost() {
            self.facts().replies.insert(event.data.job_id.clone(), event.clone());
        } else if event.data.activity == Some(Activity::Uploading) && !self.is_lost() {
            self.facts().asked_to_upload.insert(event.data.job_id.clone());
        }
    }

    async fn answer(&self, sender: &Sender, body: &[u8]) {
        self.pause(10).await;
        let (answer, id) = (Answer::parse(body).unwrap(), sender.correlation_id.as_ref().unwrap());
        self.note(format_args!("answer to {id}: {:?}", String::from_utf8_lossy(body)));
        if !self.is_lost()
            && let Some(asker) = self.facts().askers.remove(id)
        {
            let _ = asker.send(answer);
        }
    }

    async fn store(&self, event: &Event, body: &[u8]) {
        self.pause(10).await;
        self.witness(event, body);
    }
}

#[async_trait]
impl Line for Arc<World> {
    async fn send(&self, call: &Call) -> Answer {
        let ((asker, answer), id) = (oneshot::channel(), self.below(1 << 40).to_string());
        self.facts().askers.insert(id.clone(), asker);
        self.note(format_args!("call {id}: {:?}", String::from_utf8_lossy(&call.to_bytes())));
        self.queues.send(
            Queue::Calls,
            &call.to_bytes(),
            Sender { reply_to: Some(id.clone()), correlation_id: Some(id) },
        );
        let answer = answer.await.unwrap();
        // Nothing confirms an answer, so one may be lost at any time.
        if self.below(10) == 0 { std::future::pending().await } else { answer }
    }
}
