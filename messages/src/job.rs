//! The job: what to load into which container.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Create, InvalidJob, SetupCommand, SnapshotRequest, Source, Timestamp,
    lenient::{map_or_empty_list, or_default, whole_number},
    parse, text, validate,
};

/// A producer's own data, returned in every event of its job.
pub type Metadata = serde_json::Map<String, serde_json::Value>;

// Workers recognise a job that they have seen by a hash of its JSON. So leave a new field out of
// the JSON while it has its default.

/// Asks a pool to load source trees into a container. `null` counts as absent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a job object")]
#[non_exhaustive]
pub struct Job {
    /// The idempotency key in its pool. Trying a failed job again takes a new one.
    #[schemars(pattern(r"^[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}$"))]
    pub id: String,
    /// The container's exact name, or at least 12 digits of its id. With `create`, its new name.
    #[schemars(pattern(r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,254}$"))]
    pub container: String,
    /// What to load, applied in order. Only a job with `create` or `snapshot` may have none.
    #[serde(default, deserialize_with = "or_default")]
    #[schemars(with = "Option<Vec<Source>>", length(max = 256))]
    pub sources: Vec<Source>,
    /// `uid`, `uid:gid`, `name` or `name:group`. By default the container's user.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<String>,
    /// What becomes of the container if the job fails. By default it is removed, unless it has a
    /// running lease.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub on_failure: Option<OnFailure>,
    /// The limit for the import and its set-up, in seconds. By default the worker's.
    #[serde(default, deserialize_with = "whole_number", skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub timeout_secs: Option<u64>,
    /// Past this time the job fails as `expired`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Timestamp>,
    /// How the files get in.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<Transport>")]
    pub transport: Transport,
    /// Has the worker create the container.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub create: Option<Create>,
    /// Whether to start the container once it is filled. By default, only with `create` or `start_first`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start: Option<bool>,
    /// Start the container before filling it, which lets the fast transports serve a new one.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<bool>")]
    pub start_first: bool,
    /// Commands to run, in order, once the container is filled and started. Needs `create`.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<Vec<SetupCommand>>", length(max = 32))]
    pub setup: Vec<SetupCommand>,
    /// Ends the job with a snapshot of its sandbox. With `create`, the container is then removed, and
    /// the same job gets the same snapshot without running again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<SnapshotRequest>,
    /// The lease: the pool removes the container this many seconds after the verdict.
    #[serde(default, deserialize_with = "whole_number", skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 315_360_000))]
    pub ttl_secs: Option<u64>,
    /// Any object up to 16 KiB, returned in every event.
    #[serde(
        default,
        deserialize_with = "map_or_empty_list",
        skip_serializing_if = "Option::is_none"
    )]
    pub metadata: Option<Metadata>,
    /// `false` keeps the verdict out of the pool's results queue, for a producer that reads its replies.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub results_queue: Option<bool>,
    /// The version of this format: 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 1))]
    pub version: Option<u32>,
}

/// What becomes of the container when its job fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum OnFailure {
    /// Remove it, with its anonymous volumes.
    Remove,
    /// Leave it, with whatever was written.
    Keep,
}

/// How files get into the container.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Transport {
    /// `direct` where it can be used; else `exec` or `guest` where that is needed or faster; else `archive`.
    #[default]
    Auto,
    /// The engine's archive endpoint, which runs nothing in the container.
    Archive,
    /// The image's own tar.
    Exec,
    /// From the host into the running container's file system. A worker needs `--allow-direct`.
    Direct,
    /// Longshore's own program in a running container that a pool has created.
    Guest,
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Rounds up.
pub(crate) fn whole_seconds(time: Duration) -> u64 {
    time.as_secs().saturating_add((time.subsec_nanos() > 0).into())
}

impl Job {
    /// The largest job, in bytes of UTF-8.
    pub const MAX_BYTES: usize = 1 << 20;

    /// A job with no sources yet.
    pub fn new(id: impl Into<String>, container: impl Into<String>) -> Self {
        Self {
            id: id.into(),
            container: container.into(),
            sources: Vec::new(),
            owner: None,
            on_failure: None,
            timeout_secs: None,
            deadline: None,
            transport: Transport::default(),
            create: None,
            start: None,
            start_first: false,
            setup: Vec::new(),
            snapshot: None,
            ttl_secs: None,
            metadata: None,
            results_queue: None,
            version: None,
        }
    }

    /// Adds a source.
    #[must_use]
    pub fn source(mut self, source: Source) -> Self {
        self.sources.push(source);
        self
    }

    /// Sets who owns the files.
    #[must_use]
    pub fn owner(mut self, owner: impl Into<String>) -> Self {
        self.owner = Some(owner.into());
        self
    }

    /// Keeps the container if the job fails, even if it has no lease.
    #[must_use]
    pub fn keep_on_failure(mut self) -> Self {
        self.on_failure = Some(OnFailure::Keep);
        self
    }

    /// Limits the import, rounding up to whole seconds.
    #[must_use]
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.timeout_secs = Some(whole_seconds(limit));
        self
    }

    /// Has the worker create the container.
    #[must_use]
    pub fn create(mut self, create: Create) -> Self {
        self.create = Some(create);
        self
    }

    /// Starts the container before it is filled.
    #[must_use]
    pub fn start_first(mut self) -> Self {
        self.start_first = true;
        self
    }

    /// Adds a command to run once the container is filled and started.
    #[must_use]
    pub fn setup(mut self, command: SetupCommand) -> Self {
        self.setup.push(command);
        self
    }

    /// Has the pool remove the container this long after the verdict, rounding up to whole seconds.
    #[must_use]
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.ttl_secs = Some(whole_seconds(ttl));
        self
    }

    /// Adds an entry to the metadata.
    #[must_use]
    pub fn metadata(mut self, key: impl Into<String>, value: impl Into<serde_json::Value>) -> Self {
        self.metadata.get_or_insert_default().insert(key.into(), value.into());
        self
    }

    /// Ends the job with a snapshot, which stays for `ttl` after each use.
    #[must_use]
    pub fn snapshot(mut self, ttl: Option<Duration>) -> Self {
        self.snapshot = Some(SnapshotRequest { ttl_secs: ttl.map(whole_seconds) });
        self
    }

    /// Whether it creates a container only to take a snapshot of it.
    pub fn prepares(&self) -> bool {
        self.create.is_some() && self.snapshot.is_some()
    }

    /// Whether the job starts its container.
    pub fn starts(&self) -> bool {
        self.start.unwrap_or(self.create.is_some() || self.start_first)
    }

    /// Whether it starts its container before it fills it. In an idle one, nothing can miss the files.
    pub fn starts_first(&self) -> bool {
        let is_idle = self.create.as_ref().is_some_and(Create::is_idle);
        self.start_first || (is_idle && self.starts() && self.transport != Transport::Archive)
    }

    /// Reads and validates one job, in UTF-8 or UTF-16. Paths lose the slashes that mean nothing.
    pub fn parse(body: &[u8]) -> Result<Self, InvalidJob> {
        parse::one(body)
    }

    /// Like [`Job::parse`], for one or more jobs in a row, as in JSON Lines.
    pub fn parse_all(body: &[u8]) -> Result<Vec<Self>, InvalidJob> {
        parse::all(body)
    }

    /// Validates the job and gives the message's body.
    pub fn to_json(&self) -> Result<Vec<u8>, InvalidJob> {
        validate::job(self)?;
        let body = text::to_json(self);
        validate::size(body.len(), Self::MAX_BYTES)?;
        Ok(body)
    }
}
