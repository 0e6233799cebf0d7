//! The container engine. [`Engine`] is all that the control path asks of one. [`Docker`] is the real
//! one, and has more calls for the data path. No other module names bollard.

mod about;
mod capabilities;
mod container;
#[cfg(test)]
mod contract;
mod create;
mod docker;
mod endpoint;
mod error;
mod exec;
#[cfg(test)]
pub mod fake;
mod files;
mod helpers;
mod images;
mod limits;
mod login;
mod monitor;
mod mounts;
mod process;
mod profile;
mod pull;
mod reason;
mod settling;
mod states;
mod usage;
mod volumes;
mod watching;

use std::collections::BTreeMap;

use async_trait::async_trait;
use futures_util::stream::BoxStream;

pub use self::{
    container::{Container, Listed, Privilege, State},
    create::{Bind, ContainerSpec},
    docker::Docker,
    error::EngineError,
    files::{OnConflict, PathStat},
    helpers::HelperSpec,
    images::Image,
    login::LoginError,
    monitor::{Monitor, News},
    mounts::{Mount, MountKind},
    process::{Command, Handle, Input, NOT_FOUND, NOT_RUNNABLE, Output, Process},
    profile::{InvalidProfile, Profile},
    reason::{Reason, is_about_unknown_user},
    settling::is_in_hosts_pid_namespace,
    volumes::{
        GUEST_DIRECTORY, GUEST_PATH, GUEST_VOLUME_PREFIX, Labels, UNSEEN, Volume, VolumeMount,
    },
};

/// `contract.rs` holds every implementation to what is said here.
#[async_trait]
pub trait Engine: Send + Sync {
    async fn ping(&self) -> Result<(), EngineError>;

    /// What befalls containers from now on. It ends when the engine goes away.
    async fn changes(&self) -> BoxStream<'static, Change>;

    /// Every container, by its id. Unlike an inspection, this does not wait for an upload.
    async fn list(&self) -> Result<BTreeMap<String, Listed>, EngineError>;

    /// The container with exactly this name, or whose id begins with these 12 or more digits.
    async fn inspect(&self, name_or_id: &str) -> Result<Option<Container>, EngineError>;

    /// Gives the new container's id. A missing image is [`Reason::NotFound`], and a name that is
    /// taken [`Reason::Conflict`].
    async fn create(&self, spec: &ContainerSpec) -> Result<String, EngineError>;

    /// Gives the container once it has either settled or stopped again. Starting a running one is no error.
    async fn start(&self, id: &str) -> Result<Option<Container>, EngineError>;

    /// Runs a command in a running container. If that has stopped, the error is [`Reason::Conflict`].
    async fn spawn(&self, id: &str, command: Command) -> Result<Process, EngineError>;

    /// The end of what the container's own command has printed, and whether there was more. Some log
    /// drivers keep nothing.
    async fn log_tail(&self, id: &str, most: Tail) -> Result<(Vec<u8>, bool), EngineError>;

    /// Ends every process in a running container. Its files stay.
    #[cfg(test)]
    async fn kill(&self, id: &str) -> Result<(), EngineError>;

    /// The one function that removes containers. Says whether there was one to remove.
    async fn remove(&self, id: &str) -> Result<bool, EngineError>;
}

#[derive(Clone, Copy)]
pub struct Tail {
    pub lines: usize,
    pub bytes: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub id: String,
    pub name: String,
    pub labels: Labels,
    pub kind: ChangeKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ChangeKind {
    Created,
    Started,
    Stopped,
    Removed,
}
