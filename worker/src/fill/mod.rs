//! From a job's sources into its container. **Start with `attempt.rs`.**

mod access;
mod accounts;
mod attempt;
mod checkout;
mod copy;
mod create;
mod error;
mod inputs;
mod loader;
mod mount_points;
pub mod overlay;
mod overlaying;
pub mod plan;
pub mod rootfs;
mod snapshot;
mod sources;
pub mod transport;
mod written;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use longshore_messages::{
    Answer, Call, CallError, ContainerRef, Create, EventData, Job, SourceReport, Warning,
};
use serde_json::Value;

pub use self::{access::reach, error::FillError, loader::Loader, sources::Surveyed};
use crate::{
    engine::{Container, ContainerSpec, EngineError},
    file_lock::Guard,
    job::Wait,
    progress::Progress,
    sandbox::{SandboxError, Upkeep},
    snapshot::{Content, Snapshot, SnapshotError, Store},
    source::origin::Pin,
    telemetry::Timings,
};

/// All that the control path asks of the data path. [`Loader`] is the real one.
#[async_trait]
pub trait Filler: Upkeep + Store {
    /// Refuses a job that asks for what the operator has not allowed.
    fn check(&self, job: &Job) -> Result<(), FillError>;

    /// The upload that this job needs, or the fetch, pull or base that another has begun. It asks no server.
    fn work_under_way(&self, job: &Job, pins: &BTreeMap<usize, Pin>) -> Option<Wait>;

    /// Takes a step of an upload.
    async fn receive(&self, call: Call) -> Result<Answer, CallError>;

    /// Whether a tar of an earlier attempt or job still runs in the container.
    async fn is_being_written(&self, container: &ContainerRef) -> Result<bool, EngineError>;

    /// Gets the sources, creates the container if the job says so, and copies. Dropping the future
    /// closes every connection to the container. `None` if the job's snapshot is prepared already.
    async fn fill(
        &self,
        order: &Order<'_>,
        journal: &mut dyn Journal,
    ) -> Result<Option<Filled>, FillError>;

    /// Makes a snapshot's parts. Dropping the future may leave its sandbox paused.
    async fn take_snapshot(
        &self,
        snapshot: &Snapshot,
        parent: Parent,
        journal: &mut dyn Journal,
    ) -> Result<(), FillError>;

    /// Does what needs the filled container to be running. No failure here matters.
    async fn finish(&self, job: &Job, container: &Container, data: &EventData);

    /// For a job of this size that has found a disk full. Says whether anything was freed.
    async fn make_room(&self, bytes: u64) -> bool;

    /// Whether the engine's disk is seen to have no room for this much.
    async fn lacks_room(&self, bytes: u64) -> bool;

    /// Drops what was kept for the job's next attempt.
    fn forget(&self, job: &Job);
}

/// One attempt's work.
pub struct Order<'a> {
    pub job: &'a Job,
    /// The container of a job without `create`.
    pub container: Option<ContainerRef>,
    /// The snapshot that the job starts from.
    pub snapshot: Option<&'a Content>,
    pub progress: &'a Arc<Progress>,
    pub timings: &'a Timings,
    pub time_limit: Duration,
    pub first_attempt_at: SystemTime,
    /// When the job first wanted its sources. A download that ended after that is new enough.
    pub wanted_since: SystemTime,
}

pub struct Filled {
    pub sources: Vec<SourceReport>,
    pub warnings: Vec<Warning>,
    /// The container as the attempt left it.
    pub container: Container,
    /// Whether the attempt found it stopped.
    pub was_stopped: bool,
}

/// The sandbox that a snapshot is taken of.
pub struct Parent {
    pub container: Container,
    /// What its children inherit.
    pub create: Create,
    /// The snapshot that it has started from itself.
    pub began_with: Option<Content>,
}

/// The job's entry in the ledger, as an attempt reads and writes it.
#[async_trait]
pub trait Journal: Send + Sync {
    fn pins(&self) -> &BTreeMap<usize, Pin>;

    /// `None` unless an attempt has begun to write this directory. Otherwise whether it made it.
    fn has_made(&self, directory: &str) -> Option<bool>;

    /// A thread that writes to the container holds this, since it may outlive its job.
    fn container_lock(&self) -> Guard;

    async fn note(&mut self, note: Note);

    /// Says whether the pool has the job's snapshot for these inputs. If not, this job is to make it.
    async fn find_or_claim(&mut self, inputs: Value) -> Result<bool, FillError>;

    /// Comes while the sandbox is paused, and before any part of its snapshot is made.
    async fn admit(&mut self, content: &Content) -> Result<(), SnapshotError>;

    /// Fails with [`SandboxError::ImageMissing`] if the image has to be pulled first.
    async fn create(&mut self, spec: &ContainerSpec) -> Result<Container, SandboxError>;

    /// Removes the container that a `create` job has made so far, if there is one.
    async fn discard(&mut self) -> Result<(), SandboxError>;
}

/// What a later attempt has to know.
#[derive(Clone)]
pub enum Note {
    /// A source's ref names this commit.
    Resolved { source_index: usize, pin: Pin },
    /// A `path` has turned out to be a file.
    NamedFile,
    /// A copy begins. `directory` is given if what it writes can outlast the attempt, and
    /// `unkept_mount` if no snapshot would have all of it.
    Writing { directory: Option<(String, bool)>, is_running: bool, unkept_mount: Option<String> },
    /// The sandbox that was paused for the job's snapshot runs again.
    Resumed,
    /// All parts of the job's snapshot are made.
    Made(Box<Content>),
}
