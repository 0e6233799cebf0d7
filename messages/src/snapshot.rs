//! Snapshots: the files of a sandbox, from which others start.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Timestamp, job::is_default, lenient::whole_number};

/// Has a job end with a snapshot of its sandbox.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "an object, which may be empty")]
#[non_exhaustive]
pub struct SnapshotRequest {
    /// The snapshot stays this long after each use. By default the `ttl_secs` of a job with
    /// `create`, or else a day.
    #[serde(default, deserialize_with = "whole_number", skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 315_360_000))]
    pub ttl_secs: Option<u64>,
}

/// A snapshot that a pool has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct SnapshotInfo {
    /// What `create.snapshot` takes. It ends in a dot and the pool's name.
    pub id: String,
    /// The job that made it.
    pub job_id: String,
    /// The image that its first ancestor was created from.
    pub image: String,
    /// Whether a job with `create` made it. Only such a one can be evicted.
    pub prepared: bool,
    /// In a verdict: whether an earlier job had prepared it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cached: bool,
    /// About how much disk space it takes, with what it shares with others, and without its image.
    pub bytes: u64,
    /// When it was made.
    pub made_at: Timestamp,
    /// When its lease ends, unless it is used again.
    pub expires_at: Timestamp,
    /// How many sandboxes use it. It stays for as long as any does.
    pub sandboxes: u32,
    /// `ready`, or `removing` once no new sandbox can use it.
    pub state: String,
    /// What its sandbox had and a child lacks: `processes`, and mounts that may have been written to.
    pub left_out: Vec<String>,
}

impl SnapshotInfo {
    /// One that is ready, and has nothing else to show.
    pub fn new(id: impl Into<String>, made_at: Timestamp, expires_at: Timestamp) -> Self {
        Self {
            id: id.into(),
            job_id: String::new(),
            image: String::new(),
            prepared: false,
            cached: false,
            bytes: 0,
            made_at,
            expires_at,
            sandboxes: 0,
            state: "ready".to_owned(),
            left_out: Vec::new(),
        }
    }
}
