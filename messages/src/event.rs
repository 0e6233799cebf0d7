//! Events: CloudEvents 1.0 in structured JSON.

use std::collections::{BTreeMap, HashMap};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Activity, Compensation, ErrorCode, EventKind, Metadata, ReleaseReason, Route, SetupReport,
    SkipReason, SnapshotInfo, Timestamp, WarningCode, text,
};

const TYPE_PREFIX: &str = "longshore.import.";
/// The most that the reports of all set-up commands take in an event, as JSON.
const SETUP_BYTES: usize = 128 << 10;

/// What a worker reports about a job. Readers must expect new fields and codes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Event {
    /// The version of CloudEvents: `1.0`.
    pub specversion: String,
    /// Unique to this event. A repeated verdict has the same id.
    pub id: String,
    /// `/longshore/POOL`.
    pub source: String,
    /// `longshore.import.KIND`.
    #[serde(rename = "type")]
    pub event_type: String,
    /// The job's id, or `_` for a message without a usable one.
    pub subject: String,
    /// When the event was made.
    pub time: Timestamp,
    /// `application/json`.
    pub datacontenttype: String,
    /// The report itself.
    pub data: EventData,
}

/// The body of an event. Which fields are present depends on its kind.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct EventData {
    /// The job's id, or `_` for a message without a usable one.
    pub job_id: String,
    /// The pool that handled the job.
    pub pool: String,
    /// The worker that made this event.
    pub worker: String,
    /// Counts from 1; 0 in a rejection, and for a job that has not begun.
    pub attempt: u32,
    /// The job's metadata.
    pub metadata: Option<Metadata>,
    /// The container, once it is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<ContainerRef>,
    /// Who owns the files, once that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<Owner>,
    /// In `succeeded`: what arrived from each source.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sources: Option<Vec<SourceReport>>,
    /// In `progress`: what the job is doing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub activity: Option<Activity>,
    /// In `progress`: the files sent so far.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub files: Option<u64>,
    /// In `progress`: the bytes of content sent so far.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes: Option<u64>,
    /// In `progress`: the bytes of sources and of the image that have been downloaded so far, if any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fetched_bytes: Option<u64>,
    /// In `progress`: the bytes that the producer has sent so far, if any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uploaded_bytes: Option<u64>,
    /// In `progress`: the files to send, once they are counted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_files: Option<u64>,
    /// In `progress`: the bytes to send, once they are counted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_bytes: Option<u64>,
    /// In a verdict: how long the last attempt took.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_ms: Option<u64>,
    /// In a verdict and in `renewed`: what the producer may not expect.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warnings: Option<Vec<Warning>>,
    /// In `failed`, `rejected` and `retrying`: what went wrong.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<ErrorInfo>,
    /// In `failed` and `released`: what became of the container.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compensation: Option<Compensation>,
    /// In the verdict of a job with `setup`: a report for each command that ran.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub setup: Option<Vec<SetupReport>>,
    /// In `succeeded`: the snapshot that the job asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot_info: Option<SnapshotInfo>,
    /// In a verdict and in `renewed`: when the container's lease ends, if it has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Timestamp>,
    /// In `succeeded`: where the container can be reached.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoints: Option<Endpoints>,
    /// In `released`: why.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<ReleaseReason>,
}

/// Where a container can be reached. One that is not running has no endpoints.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Endpoints {
    /// Its IP address in each network, by the network's name.
    pub addresses: BTreeMap<String, String>,
    /// Where the host publishes its ports, by port and protocol, such as `8080/tcp`.
    pub ports: BTreeMap<String, Vec<PublishedPort>>,
}

/// An address of the engine's host that leads to a port of a container.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct PublishedPort {
    /// The host's IP address. `0.0.0.0` and `::` stand for all of them.
    pub host_ip: String,
    /// The host's port.
    pub host_port: u16,
}

/// A container.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ContainerRef {
    /// Its full id.
    pub id: String,
    /// Its name.
    pub name: String,
}

/// A user and a group, as the container numbers them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Owner {
    /// The user's id.
    pub uid: u32,
    /// The group's id.
    pub gid: u32,
}

/// What arrived from one source, and what was left out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct SourceReport {
    /// The source's path; its URL without user, password or query; or `inline`.
    pub path: String,
    /// The source's dest.
    pub dest: String,
    /// How it got in.
    pub transport: Route,
    /// Regular files. Each name of a hard link counts.
    pub files: u64,
    /// Directories below `dest`.
    pub directories: u64,
    /// Symbolic links.
    pub symlinks: u64,
    /// The sizes of the files, added up.
    pub bytes: u64,
    /// Entries left out by `exclude` or `gitignore`. A directory counts once.
    pub excluded: u64,
    /// Entries left out for any other reason.
    pub skipped: u64,
    /// A sample of the skipped entries.
    pub skipped_paths: Vec<SkippedPath>,
    /// For `git`: the commit that was loaded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
    /// For `archive` and `file`: the SHA-256 of what was read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
    /// For `git`, `archive` and `file`: whether the cache served it, without a transfer. For an
    /// overlay of any origin: whether its base was there already.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cached: Option<bool>,
    /// For an upload: the bytes that its producer had to send, before compression.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uploaded_bytes: Option<u64>,
}

/// An entry that was left out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct SkippedPath {
    /// The source's `path`, followed by the entry's own.
    pub path: String,
    /// Why.
    pub reason: SkipReason,
}

/// Something about a verdict that the producer may not expect.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Warning {
    /// For programs.
    pub code: WarningCode,
    /// For people.
    pub message: String,
    /// The path that it is about.
    pub path: String,
    /// For `container_exited`: the container's exit code, if it is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i64>,
}

/// What went wrong.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[error("{code}: {message}")]
#[non_exhaustive]
pub struct ErrorInfo {
    /// For programs.
    pub code: ErrorCode,
    /// For people: the cause, and what to do.
    pub message: String,
    /// The path to blame, if there is one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// If the container has stopped: its exit code.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i64>,
}

/// The bytes are not an event.
#[derive(Debug, thiserror::Error)]
#[error("not a Longshore event: {0}")]
pub struct InvalidEvent(serde_json::Error);

impl Event {
    /// The AMQP content type of an event.
    pub const CONTENT_TYPE: &str = "application/cloudevents+json";
    /// Every event is smaller than this.
    pub const MAX_BYTES: usize = 256 << 10;

    /// A new event, made now.
    pub fn new(kind: &EventKind, data: EventData) -> Self {
        Self {
            specversion: "1.0".to_owned(),
            id: uuid::Uuid::new_v4().to_string(),
            source: format!("/longshore/{}", data.pool),
            event_type: format!("{TYPE_PREFIX}{kind}"),
            subject: data.job_id.clone(),
            time: Timestamp::now(),
            datacontenttype: "application/json".to_owned(),
            data,
        }
    }

    /// Reads a message's body.
    pub fn parse(body: &[u8]) -> Result<Self, InvalidEvent> {
        serde_json::from_slice(body).map_err(InvalidEvent)
    }

    /// What this event reports.
    pub fn kind(&self) -> EventKind {
        self.event_type.strip_prefix(TYPE_PREFIX).unwrap_or(&self.event_type).to_owned().into()
    }

    /// Its routing key on [`EVENTS_EXCHANGE`](crate::EVENTS_EXCHANGE).
    pub fn routing_key(&self) -> String {
        format!("{}.{}.{}", self.data.pool, self.kind(), self.data.job_id)
    }

    /// The message's body. To stay under [`Event::MAX_BYTES`], the output of set-up commands,
    /// samples, repeated warnings, paths and published ports are cut short; counts never are.
    pub fn to_json(&self) -> Vec<u8> {
        let event = self.clone().with_setup_within(SETUP_BYTES);
        let mut body = text::to_json(&event);
        let steps = [
            (20, 1000, SETUP_BYTES),
            (3, 200, SETUP_BYTES),
            (1, 30, SETUP_BYTES),
            (1, 30, 16 << 10),
        ];
        for (samples, characters, setup_bytes) in steps {
            if body.len() >= Self::MAX_BYTES {
                body = text::to_json(
                    &event.abridged(samples, characters).with_setup_within(setup_bytes),
                );
            }
        }
        body
    }

    /// Cuts the longest outputs first, so that a short one stays whole.
    fn with_setup_within(mut self, bytes: usize) -> Self {
        let longest = |report: &SetupReport| report.stdout.len().max(report.stderr.len());
        let mut each = self.data.setup.iter().flatten().map(longest).max().unwrap_or(0);
        while each > 0 && text::to_json(&self.data.setup).len() > bytes {
            each = each * 3 / 4;
            self.data.setup.iter_mut().flatten().for_each(|report| report.keep_last(each));
        }
        self
    }

    fn abridged(&self, samples: usize, characters: usize) -> Self {
        let shorten = |long: &mut String| *long = text::excerpt(long, characters);
        let mut event = self.clone();
        for (index, source) in event.data.sources.iter_mut().flatten().enumerate() {
            source.skipped_paths.truncate(if index < samples { samples } else { 0 });
            source.skipped_paths.iter_mut().for_each(|skipped| shorten(&mut skipped.path));
            shorten(&mut source.path);
            shorten(&mut source.dest);
        }
        if let Some(Endpoints { ports, .. }) = &mut event.data.endpoints {
            *ports = std::mem::take(ports).into_iter().take(50 * samples).collect();
        }
        let mut seen = HashMap::new();
        if let Some(warnings) = &mut event.data.warnings {
            warnings.retain_mut(|warning| {
                shorten(&mut warning.path);
                *seen.entry(warning.code.clone()).and_modify(|count| *count += 1).or_insert(1)
                    <= samples
            });
        }
        event
    }
}

impl ContainerRef {
    /// The container with this full id and this name.
    pub fn new(id: impl Into<String>, name: impl Into<String>) -> Self {
        Self { id: id.into(), name: name.into() }
    }
}

impl PublishedPort {
    /// This port at this address of the host.
    pub fn new(host_ip: impl Into<String>, host_port: u16) -> Self {
        Self { host_ip: host_ip.into(), host_port }
    }
}

impl SourceReport {
    /// A report with every count at zero.
    pub fn new(path: impl Into<String>, dest: impl Into<String>, transport: Route) -> Self {
        Self {
            path: path.into(),
            dest: dest.into(),
            transport,
            files: 0,
            directories: 0,
            symlinks: 0,
            bytes: 0,
            excluded: 0,
            skipped: 0,
            skipped_paths: Vec::new(),
            commit: None,
            sha256: None,
            cached: None,
            uploaded_bytes: None,
        }
    }
}

impl SkippedPath {
    /// The entry at `path`, left out for `reason`.
    pub fn new(path: impl Into<String>, reason: SkipReason) -> Self {
        Self { path: path.into(), reason }
    }
}

impl Warning {
    /// A warning about `path`.
    pub fn new(code: WarningCode, message: impl Into<String>, path: impl Into<String>) -> Self {
        Self { code, message: message.into(), path: path.into(), exit_code: None }
    }
}

impl ErrorInfo {
    /// An error that blames no path.
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), path: None, exit_code: None }
    }
}
