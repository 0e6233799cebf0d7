//! The commands that prepare a sandbox, and what came of each.

use std::{collections::BTreeMap, fmt, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    job::{is_default, whole_seconds},
    lenient::{or_true, whole_number, without_nulls},
};

/// A command that runs in the container once that is filled and started.
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = r#"an object such as {"command": ["make", "test"]}"#)]
#[non_exhaustive]
pub struct SetupCommand {
    /// The program and its arguments. No shell reads them.
    #[schemars(length(min = 1))]
    pub command: Vec<String>,
    /// The working directory. By default the container's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workdir: Option<String>,
    /// Environment variables, on top of the container's. Their values are never logged or shown.
    #[serde(default, deserialize_with = "without_nulls", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<BTreeMap<String, Option<String>>>")]
    pub env: BTreeMap<String, String>,
    /// The user to run as. By default the container's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// The limit for this command, in seconds. The job's own limit applies as well.
    #[serde(default, deserialize_with = "whole_number", skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub timeout_secs: Option<u64>,
    /// Whether an exit code other than 0 fails the job. By default it does.
    #[serde(default = "yes", deserialize_with = "or_true", skip_serializing_if = "is_true")]
    #[schemars(with = "Option<bool>")]
    pub check: bool,
}

/// What came of one set-up command.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct SetupReport {
    /// It is `null` if the command was cut off, as by a time limit or a cancel.
    pub exit_code: Option<i64>,
    /// How long the command ran.
    pub duration_ms: u64,
    /// The end of its standard output. Bytes that are not UTF-8 become U+FFFD.
    pub stdout: String,
    /// The end of its standard error, likewise.
    pub stderr: String,
    /// Whether the beginning of `stdout` or of `stderr` is missing.
    pub truncated: bool,
    /// Whether the kernel killed it, or a process of its, for want of memory.
    #[serde(default, skip_serializing_if = "is_default")]
    pub out_of_memory: bool,
}

fn yes() -> bool {
    true
}

fn is_true(value: &bool) -> bool {
    *value
}

impl SetupCommand {
    /// Runs this program with these arguments, and fails the job if it fails.
    pub fn new(words: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            command: words.into_iter().map(Into::into).collect(),
            workdir: None,
            env: BTreeMap::new(),
            user: None,
            timeout_secs: None,
            check: true,
        }
    }

    /// Sets the working directory.
    #[must_use]
    pub fn workdir(mut self, directory: impl Into<String>) -> Self {
        self.workdir = Some(directory.into());
        self
    }

    /// Adds an environment variable.
    #[must_use]
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Sets the user to run as.
    #[must_use]
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.user = Some(user.into());
        self
    }

    /// Limits the command, rounding up to whole seconds.
    #[must_use]
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.timeout_secs = Some(whole_seconds(limit));
        self
    }

    /// Lets the job go on whatever the exit code is, which suits a test suite.
    #[must_use]
    pub fn unchecked(mut self) -> Self {
        self.check = false;
        self
    }
}

/// Leaves out the arguments and the values of `env`, which often hold secrets.
impl fmt::Debug for SetupCommand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SetupCommand")
            .field("program", &self.command.first())
            .field("env", &self.env.keys())
            .finish_non_exhaustive()
    }
}

impl SetupReport {
    /// Cuts each stream down to its last `bytes`.
    pub(crate) fn keep_last(&mut self, bytes: usize) {
        for stream in [&mut self.stdout, &mut self.stderr] {
            let start = stream.len().saturating_sub(bytes);
            let start = (start..stream.len()).find(|at| stream.is_char_boundary(*at));
            self.truncated |= stream.drain(..start.unwrap_or(stream.len())).next().is_some();
        }
    }
}
