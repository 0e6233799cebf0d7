//! Calls on a live sandbox, and questions to its pool.
//!
//! A call and its answer are each one line of JSON, and after the line feed any raw bytes.
//! Every call is safe to repeat, and any of the pool's workers can answer it.

use std::{collections::BTreeMap, fmt};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{InvalidJob, Timestamp, UploadStep, job::is_default, text, validate};

/// A message for [`Pool::calls_queue`](crate::Pool::calls_queue). It needs a `reply_to`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Call {
    /// What is asked.
    pub call: CallKind,
    /// A job of the sandbox. With `status`, the one job to show.
    #[serde(default, skip_serializing_if = "is_default")]
    pub job_id: Option<String>,
    /// The sandbox's container by its name, in place of `job_id`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub container: Option<String>,
    /// `uid`, `uid:gid`, `name` or `name:group`. By default the container's user.
    #[serde(default, skip_serializing_if = "is_default")]
    pub user: Option<String>,
    /// That user's guest, from the answer to `hello`. No other guest takes the call.
    #[serde(default, skip_serializing_if = "is_default")]
    pub guest: Option<String>,
    /// The caller makes this up, anew for each command.
    #[serde(default, skip_serializing_if = "is_default")]
    pub command_id: Option<String>,
    /// Starts the command, unless the guest has heard of its id before.
    #[serde(default, skip_serializing_if = "is_default")]
    pub start: Option<Start>,
    /// Says that the raw bytes are input.
    #[serde(default, skip_serializing_if = "is_default")]
    pub input: Option<CommandInput>,
    /// Asks for the output from this offset on, which counts both streams. All before it has arrived.
    #[serde(default, skip_serializing_if = "is_default")]
    pub output_offset: Option<u64>,
    /// The most output in the answer, from 128 KiB to 2 MiB. A busy worker may give less.
    #[serde(default, skip_serializing_if = "is_default")]
    pub output_bytes: usize,
    /// Sends the signal with this number to the command, and to all that it has started.
    #[serde(default, skip_serializing_if = "is_default")]
    pub signal: Option<u8>,
    /// Gives the command's terminal a new size.
    #[serde(default, skip_serializing_if = "is_default")]
    pub resize: Option<TerminalSize>,
    /// How long the answer may wait for output, or for room for the input. The most is 10,000.
    #[serde(default, skip_serializing_if = "is_default")]
    pub wait_ms: u64,
    /// The ids of commands that the guest need no longer keep.
    #[serde(default, skip_serializing_if = "is_default")]
    pub forget: Vec<String>,
    /// With `sandboxes`: only those whose containers have all these labels.
    #[serde(default, skip_serializing_if = "is_default")]
    pub labels: BTreeMap<String, String>,
    /// With `jobs`: only those that have failed, or with `false` only the others.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failed: Option<bool>,
    /// With `jobs`: only those that have ended since then.
    #[serde(default, skip_serializing_if = "is_default")]
    pub since: Option<Timestamp>,
    /// With `remove_snapshot`: its id.
    #[serde(default, skip_serializing_if = "is_default")]
    pub snapshot: Option<String>,
    /// With `upload`: the step.
    #[serde(default, skip_serializing_if = "is_default")]
    pub upload: Option<UploadStep>,
    /// Says that an upload's raw bytes, or the output in the answer, are one zstd frame.
    #[serde(default, skip_serializing_if = "is_default")]
    pub zstd: bool,
    /// The raw bytes.
    #[serde(skip)]
    pub data: Vec<u8>,
}

/// What a call asks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CallKind {
    /// Which guest serves a user of a sandbox. That starts one if there is none.
    #[default]
    Hello,
    /// To start a command, give it input, get its output, signal it or resize its terminal.
    Command,
    /// The end of what the container's own command has printed, as raw bytes.
    Logs,
    /// What the pool holds.
    Sandboxes,
    /// The pool's snapshots.
    Snapshots,
    /// To end a snapshot's lease now. It goes with the last sandbox that uses it.
    RemoveSnapshot,
    /// The latest verdicts, as raw bytes: one event on each line, newest first.
    Jobs,
    /// What `longshore status` shows, as raw bytes in a form of its own.
    Status,
    /// To send a part of a job's source. It belongs in [`Pool::uploads_queue`](crate::Pool::uploads_queue).
    Upload,
}

/// How a command begins.
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Start {
    /// What it does.
    pub program: Program,
    /// Where it runs. By default, and for a relative path, the container's working directory counts.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cwd: Option<String>,
    /// Variables on top of the container's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub env: BTreeMap<String, String>,
    /// After this long it is killed, with all that it has started.
    #[serde(default, skip_serializing_if = "is_default")]
    pub timeout_ms: Option<u64>,
    /// Gives it a terminal. All its output then counts as `stdout`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub terminal: Option<TerminalSize>,
    /// Makes its `stderr` the same stream as its `stdout`, so that their order is kept.
    #[serde(default, skip_serializing_if = "is_default")]
    pub merge_streams: bool,
}

/// What a command does. The exit code of `read` and `write` is 0, or Linux's number for the error.
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Program {
    /// A program and its arguments, up to 1 MiB. No shell reads them.
    Argv(Vec<String>),
    /// Prints a file.
    Read {
        /// Symlinks are followed.
        path: String,
        /// A larger file gives the exit code 27.
        max_bytes: u64,
    },
    /// Prints a directory or a file, as the records that docs/calls.md describes.
    Download {
        /// It is followed if it is a symlink. Those below it are not.
        path: String,
        /// Patterns in gitignore syntax. Some of what they match may come all the same.
        #[serde(default, skip_serializing_if = "is_default")]
        exclude: Vec<String>,
    },
    /// Writes its input to a file, and makes the missing parents.
    Write {
        /// Symlinks are followed.
        path: String,
        /// The permission bits. By default a file that exists keeps its own.
        #[serde(default, skip_serializing_if = "is_default")]
        mode: Option<u32>,
    },
    /// Joins its input and its output to a TCP port of the sandbox's loopback interface.
    Connect {
        /// If nothing listens there, the exit code is 111.
        port: u16,
    },
}

/// Where a call's raw bytes belong in the command's input.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CommandInput {
    /// How many bytes come before them.
    pub offset: u64,
    /// Whether the input ends after them.
    #[serde(default)]
    pub last: bool,
}

/// The size of a terminal, in characters.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TerminalSize {
    /// Its height.
    pub rows: u16,
    /// Its width.
    pub columns: u16,
}

impl Start {
    /// It has the container's working directory and environment, and no time limit.
    pub fn new(program: Program) -> Self {
        Self {
            program,
            cwd: None,
            env: BTreeMap::new(),
            timeout_ms: None,
            terminal: None,
            merge_streams: false,
        }
    }
}

impl CallKind {
    /// The word as it is written in calls.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Hello => "hello",
            Self::Command => "command",
            Self::Logs => "logs",
            Self::Sandboxes => "sandboxes",
            Self::Snapshots => "snapshots",
            Self::RemoveSnapshot => "remove_snapshot",
            Self::Jobs => "jobs",
            Self::Status => "status",
            Self::Upload => "upload",
        }
    }
}

impl Call {
    /// The most input in a call, and by default the most output in an answer.
    pub const MAX_DATA_BYTES: usize = 128 << 10;
    /// The most that `output_bytes` can ask for.
    pub const MAX_OUTPUT_BYTES: usize = 2 << 20;
    /// The largest call. It has room for 1 MiB of arguments, however JSON escapes them.
    pub const MAX_BYTES: usize = 8 << 20;

    /// One with no other field.
    pub fn new(call: CallKind) -> Self {
        Self { call, ..Self::default() }
    }

    /// Reads and validates a message's body.
    pub fn parse(body: &[u8]) -> Result<Self, InvalidJob> {
        if body.len() > Self::MAX_BYTES {
            return Err(InvalidJob::new("", "a call is at most 8 MiB; pass large data as input"));
        }
        let (line, data) = text::split_line(body);
        let json = &mut serde_json::Deserializer::from_slice(line);
        // serde's own words may quote a secret.
        let mut call: Self = serde_path_to_error::deserialize(json).map_err(|error| match error
            .path()
            .to_string()
            .trim_start_matches(['.', '?'])
        {
            "" => InvalidJob::new(
                "",
                "the first line must be one JSON object; see `longshore schema call`",
            ),
            field => InvalidJob::new(field, "unknown, incomplete, or of the wrong type or range"),
        })?;
        call.data = data.to_vec();
        validate::call(&call).map(|()| call)
    }

    /// The message's body.
    pub fn to_bytes(&self) -> Vec<u8> {
        text::join_line(self, &self.data)
    }
}

/// Leaves out the arguments, the environment and the input, which may hold secrets.
impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call")
            .field("call", &self.call)
            .field("job_id", &self.job_id)
            .finish_non_exhaustive()
    }
}
