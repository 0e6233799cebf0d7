//! The container that a job creates.

use std::{collections::BTreeMap, fmt};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    job::is_default,
    lenient::{byte_size, small_number, without_nulls},
};

/// The container to create. Its isolation comes from the operator's profile.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "an object with `image`")]
#[non_exhaustive]
pub struct Create {
    /// The image, which is pulled if it is missing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// A snapshot's id, in place of `image`. What is left out here is then as its sandbox had it,
    /// apart from `env` and `labels`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<String>,
    /// The name of an operator's profile. By default `default`, if there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub profile: Option<String>,
    /// Replaces the image's entrypoint, and with it the image's command. `[]` clears the entrypoint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub entrypoint: Option<Vec<String>>,
    /// The command and its arguments.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<Vec<String>>,
    /// Environment variables. Their values are never logged or shown.
    #[serde(default, deserialize_with = "without_nulls", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<BTreeMap<String, Option<String>>>")]
    pub env: BTreeMap<String, String>,
    /// The user that the container runs as.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// The working directory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workdir: Option<String>,
    /// Labels; none may begin with `longshore.`.
    #[serde(default, deserialize_with = "without_nulls", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<BTreeMap<String, Option<String>>>")]
    pub labels: BTreeMap<String, String>,
    /// Run neither the image's entrypoint nor its command, and just stay up. That needs nothing of the image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idle: Option<bool>,
    /// The most memory, in bytes or as text such as `2g` or `512MiB`. It can only tighten the profile's limit.
    #[serde(default, deserialize_with = "byte_size", skip_serializing_if = "Option::is_none")]
    #[schemars(extend("type" = ["integer", "string", "null"]))]
    pub memory: Option<u64>,
    /// The most CPUs, such as 0.5. It can only tighten the profile's limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpus: Option<f64>,
    /// The most processes and threads. It can only tighten the profile's limit.
    #[serde(default, deserialize_with = "small_number", skip_serializing_if = "Option::is_none")]
    pub pids: Option<u32>,
    /// `none` takes the network away.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network: Option<Network>,
}

/// What a job may do to its container's network. It can never add one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Network {
    /// Take it away, with the profile's published ports.
    None,
}

impl Create {
    /// A container of this image, with its defaults.
    pub fn new(image: impl Into<String>) -> Self {
        Self { image: Some(image.into()), ..Self::default() }
    }

    /// A container with the files and the settings of this snapshot.
    pub fn from_snapshot(id: impl Into<String>) -> Self {
        Self { snapshot: Some(id.into()), ..Self::default() }
    }

    /// Whether it runs nothing of the image's.
    pub fn is_idle(&self) -> bool {
        self.idle == Some(true)
    }

    /// Runs nothing of the image's, and stays up for calls.
    #[must_use]
    pub fn idle(mut self) -> Self {
        self.idle = Some(true);
        self
    }

    /// Chooses one of the operator's profiles.
    #[must_use]
    pub fn profile(mut self, name: impl Into<String>) -> Self {
        self.profile = Some(name.into());
        self
    }

    /// Replaces the image's entrypoint. No words clear it.
    #[must_use]
    pub fn entrypoint(mut self, words: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.entrypoint = Some(words.into_iter().map(Into::into).collect());
        self
    }

    /// Sets the command and its arguments.
    #[must_use]
    pub fn command(mut self, words: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.command = Some(words.into_iter().map(Into::into).collect());
        self
    }

    /// Adds an environment variable.
    #[must_use]
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }
}

/// Leaves out the values of `env`, which often hold secrets.
impl fmt::Debug for Create {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Create")
            .field("image", &self.image)
            .field("snapshot", &self.snapshot)
            .field("profile", &self.profile)
            .field("env", &self.env.keys())
            .finish_non_exhaustive()
    }
}
