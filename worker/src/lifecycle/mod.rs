//! The life cycle that both `worker` and `import` run. It knows nothing of AMQP.
//!
//! Start reading in `job.rs`, which has the life of a job from its first sight to its verdict.

mod capacity;
mod census;
mod compensation;
mod copy;
mod create;
mod error;
mod expiry;
mod fill;
mod holding;
mod identity;
mod inputs;
mod job;
mod lease;
mod ledger;
mod mount_points;
mod overlay;
mod policy;
mod record;
mod report;
mod room;
mod setup;
mod sources;
mod store;
mod sweep;
mod tidying;
mod transition;
mod turn;
mod watchdog;

use std::time::Duration;

use longshore_messages::Event;
use tokio::sync::{Notify, RwLock, Semaphore};
use tokio_util::sync::CancellationToken;

pub use self::{
    error::JobError,
    lease::Renewal,
    ledger::{Ledger, LedgerError, Parked, Terms},
    record::{Record, Stage},
    report::Author,
    sources::Surveyed,
    store::Store,
};
use crate::{
    engine::Engine,
    fill::overlay::Overlays,
    grants::Grants,
    sandbox::{Profiles, Sandboxes},
    source::{
        cache::Cache,
        origin::{Authority, Credentials, Origins},
        tree::{Limits, SpareStreams},
    },
};

pub struct Settings {
    /// The name in events, and in the labels of created containers.
    pub pool: String,
    pub grants: Grants,
    pub authority: Authority,
    pub credentials: Credentials,
    pub cache: Cache,
    /// The most that the snapshots which no container uses may take.
    pub snapshot_bytes: u64,
    pub profiles: Profiles,
    pub limits: Limits,
    /// The most threads or exec streams for one large tree.
    pub streams: usize,
    /// The time limit for a job that names none.
    pub job_timeout: Duration,
    pub stall_timeout: Duration,
    pub terms: Terms,
    /// The most containers of its own that the pool may have.
    pub max_sandboxes: Option<u32>,
}

impl Settings {
    /// The grants and the rules for sandboxes, which all workers of a pool should agree on.
    pub fn as_flags(&self) -> String {
        let seconds = |ttl: Option<Duration>| ttl.map(|ttl| ttl.as_secs());
        let rules = [
            ("default-ttl", seconds(self.terms.default_ttl)),
            ("max-ttl", seconds(self.terms.max_ttl)),
            ("max-sandboxes", self.max_sandboxes.map(u64::from)),
        ];
        let flags =
            rules.iter().filter_map(|(flag, value)| Some(format!(" --{flag} {}", (*value)?)));
        self.grants.to_string() + &flags.collect::<String>()
    }

    pub fn origins(&self) -> Origins {
        Origins::new(
            self.grants.clone(),
            self.authority,
            self.credentials.clone(),
            self.cache.clone(),
        )
    }
}

/// Runs jobs, any number at a time.
pub struct Lifecycle {
    pub author: Author,
    pub store: Store,
    settings: Settings,
    origins: Origins,
    surveys: sources::Surveys,
    sandboxes: Sandboxes,
    overlays: Overlays,
    /// With a ledger this is a shutdown, and running jobs are requeued. Without one, they fail.
    stop: CancellationToken,
    /// They are bounded, since busy cores gain nothing from more, and each holds its buffers.
    spare_streams: SpareStreams,
    /// Running attempts share this. A job that is suspected of killing its workers takes it whole.
    isolation: RwLock<()>,
    /// Wakes the sweep when a job has left it something to do.
    leftovers: Notify,
    /// This bounds the removals of released and expired containers that run at once.
    removals: Semaphore,
}

/// How one run of a job ended.
#[derive(Debug)]
pub enum Outcome {
    /// `event` holds the verdict's bytes. It is repeated if an earlier run reached it.
    Verdict { event: Vec<u8>, is_repeated: bool },
    /// A different job has used this id.
    IdConflict,
    /// Run the job again soon. No attempt was spent.
    Waiting(Wait),
    /// Run the job again after a pause. It has used this many attempts.
    Retry { attempts: u32 },
    /// A shutdown stopped the job. No attempt was spent.
    Stopped,
}

/// What a job can wait for. These names appear in `status`, the log and a metric.
#[derive(
    Clone, Copy, Debug, PartialEq, strum::EnumIter, strum::EnumString, strum::IntoStaticStr,
)]
#[strum(serialize_all = "snake_case")]
pub enum Wait {
    /// Another delivery of the same job is being run. This is never recorded.
    Duplicate,
    /// Another job is using the container.
    ContainerBusy,
    /// Another job is creating the container.
    ContainerBeingCreated,
    /// There is no such container, but a job that creates it may be just behind.
    ContainerMissing,
    /// A tar of an earlier attempt or job is still running in the container.
    EarlierTransfer,
    /// Another job is fetching a source that this one needs too.
    Fetch,
    /// Another job is pulling the image.
    Pull,
    /// Another job is making the snapshot of a source that this one needs too.
    Snapshot,
    /// The pool has as many containers as it may.
    Capacity,
    /// A job that is suspected of killing its workers has this worker to itself, or waits to.
    Isolation,
    /// The engine was down.
    Engine,
    /// The worker lacked descriptors, memory or temporary space.
    Resources,
}

/// Receives the events that are not terminal.
pub trait Observer: Sync {
    const PROGRESS_INTERVAL: Duration;

    fn notify(&self, event: &Event) -> impl Future<Output = ()> + Send;
}

impl Lifecycle {
    pub fn new(engine: Engine, settings: Settings, store: Store, stop: CancellationToken) -> Self {
        let Settings { pool, grants, profiles, streams, cache, snapshot_bytes, .. } = &settings;
        let author = Author::this_process(pool);
        Self {
            overlays: Overlays::new(
                engine.clone(),
                pool,
                &author.worker,
                cache.directory(),
                *snapshot_bytes,
            ),
            author,
            surveys: Default::default(),
            origins: settings.origins(),
            sandboxes: Sandboxes::new(engine, pool.clone(), grants.clone(), profiles.clone()),
            spare_streams: SpareStreams::new(*streams),
            isolation: RwLock::default(),
            leftovers: Notify::new(),
            removals: Semaphore::new(expiry::REMOVALS_AT_ONCE),
            settings,
            store,
            stop,
        }
    }

    pub fn engine(&self) -> &Engine {
        &self.sandboxes.engine
    }
}

impl Wait {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}
