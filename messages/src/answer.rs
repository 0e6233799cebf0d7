//! What a pool answers to a call.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{CallErrorCode, ContainerRef, SnapshotInfo, Timestamp, job::is_default, text};

/// It goes to the call's `reply_to` alone, with the call's `correlation_id`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Answer {
    /// With this, only `guest` may be there too.
    #[serde(skip_serializing_if = "is_default")]
    pub error: Option<CallError>,
    /// For `hello` and the error `guest_changed`: the guest that serves the user now.
    #[serde(skip_serializing_if = "is_default")]
    pub guest: Option<String>,
    /// How much input the command has taken. What lies beyond must be sent again.
    #[serde(skip_serializing_if = "is_default")]
    pub input_offset: u64,
    /// Whether the command takes no more input.
    #[serde(skip_serializing_if = "is_default")]
    pub input_closed: bool,
    /// The raw bytes are the command's output, in pieces of these streams and lengths.
    #[serde(skip_serializing_if = "is_default")]
    pub output: Vec<(Stream, usize)>,
    /// It is there once the command has ended, and no output follows this answer's.
    #[serde(skip_serializing_if = "is_default")]
    pub end: Option<CommandEnd>,
    /// For `sandboxes`, oldest first.
    #[serde(skip_serializing_if = "is_default")]
    pub sandboxes: Vec<SandboxInfo>,
    /// For `snapshots`, oldest first. For `remove_snapshot`, that one as it was, if the pool had it.
    #[serde(skip_serializing_if = "is_default")]
    pub snapshots: Vec<SnapshotInfo>,
    /// For `logs` and `jobs`: whether older ones are left out.
    #[serde(skip_serializing_if = "is_default")]
    pub truncated: bool,
    /// For `upload`: whether the pool wants more of this source.
    #[serde(skip_serializing_if = "is_default")]
    pub wanted: bool,
    /// For `upload`: the positions in `offer` of the pieces that the pool lacks.
    #[serde(skip_serializing_if = "is_default")]
    pub lacking: Vec<usize>,
    /// The raw bytes.
    #[serde(skip)]
    pub data: Vec<u8>,
}

/// Why a call has no result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[error("{message}")]
pub struct CallError {
    /// What kind of error it is.
    pub code: CallErrorCode,
    /// What happened, and what to do about it.
    pub message: String,
}

/// One of a command's two streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    /// Its standard output.
    Stdout,
    /// Its standard error.
    Stderr,
}

/// How a command has ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct CommandEnd {
    /// A signal gives 128 and its number. A program that is missing gives 127, and one that cannot be run 126.
    pub exit_code: u8,
    /// Whether it was killed at its time limit.
    pub timed_out: bool,
    /// Whether the kernel killed in the container for want of memory while it ran.
    pub out_of_memory: bool,
    /// How long it ran.
    pub duration_ms: u64,
}

/// A container that a pool has created, or given a lease.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct SandboxInfo {
    /// The job that created it, or else the first to lease it.
    pub job_id: String,
    /// A job that holds a place may not have its container yet.
    pub container: Option<ContainerRef>,
    /// Whether the pool has created it. Only such a one takes calls, and counts against `--max-sandboxes`.
    pub is_own: bool,
    /// How long the pool has had it.
    pub age_secs: u64,
    /// When its lease ends.
    pub expires_at: Option<Timestamp>,
    /// `preparing`, `removing`, `gone`, `unknown`, or the engine's word, such as `running`.
    pub state: String,
    /// Its container's labels.
    pub labels: BTreeMap<String, String>,
}

impl CallError {
    /// An error of this kind.
    pub fn new(code: CallErrorCode, message: impl ToString) -> Self {
        Self { code, message: message.to_string() }
    }
}

impl Answer {
    /// Reads a message's body. Unknown fields are ignored.
    pub fn parse(body: &[u8]) -> Result<Self, serde_json::Error> {
        let (line, data) = text::split_line(body);
        Ok(Self { data: data.to_vec(), ..serde_json::from_slice(line)? })
    }

    /// The message's body.
    pub fn to_bytes(&self) -> Vec<u8> {
        text::join_line(self, &self.data)
    }

    /// The pieces of the command's output, in order.
    pub fn pieces(&self) -> impl Iterator<Item = (Stream, &[u8])> {
        let mut rest = self.data.as_slice();
        self.output
            .iter()
            .map_while(move |(stream, length)| Some((*stream, rest.split_off(..*length)?)))
    }
}

impl From<CallError> for Answer {
    fn from(error: CallError) -> Self {
        Self { error: Some(error), ..Self::default() }
    }
}
