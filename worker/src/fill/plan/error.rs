//! Why a copy has no plan.

use std::path::{Path, PathBuf};

use longshore_messages::Route;

use crate::{
    engine::EngineError,
    fill::transport::{Obstacle, TransportError},
    printable,
    retry::{Retry, Retryable},
    sandbox::SandboxError,
    source::tree::TreeError,
};

#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Engine(#[from] EngineError),
    #[error(transparent)]
    Tree(#[from] TreeError),
    #[error(transparent)]
    Sandbox(#[from] SandboxError),
    /// Looking at the container failed, through the image's tar or from the host.
    #[error(transparent)]
    Transport(#[from] TransportError),
}

/// The facts are known, and they rule the copy out.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{} {cause}", printable::path(.path))]
pub struct Refusal {
    /// The path in the container that is to blame.
    pub path: PathBuf,
    pub cause: Cause,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Cause {
    #[error("leads to `/`; name a directory below it")]
    Root,
    #[error("leads into a loop of symlinks in the container; choose another dest")]
    SymlinkLoop,
    #[error(
        "is a directory in the container, but the source is a file; end dest with the file's own name"
    )]
    IsDirectory,
    #[error("is not a directory in the container; choose another dest")]
    NotDirectory,
    #[error(
        "is in a bind mount, so the copy would write to the host; copy elsewhere, or ask the operator for --allow-host-writes"
    )]
    BindMount,
    #[error(
        "is provided by the engine, which would hide the copy; exclude it, or choose another dest"
    )]
    Provided,
    #[error("is on a read-only file system in the container; choose a dest on a volume or a tmpfs")]
    ReadOnly,
    #[error("is a mounted file, which cannot be replaced; exclude it, or choose another dest")]
    MountedFile,
    #[error(
        "is a system directory, which `replace` never empties; choose a directory of the application's, or leave out `replace`"
    )]
    SystemDirectory,
    #[error(
        "is mounted from the same place on the host as {}, so the job would overwrite or delete what it reads; choose another dest",
        printable::path(.0)
    )]
    OverlapsSource(String),
    #[error(
        "is a mount, holds one or lies in one, so only a command in the container can empty it for `replace`, but {0}"
    )]
    CannotEmpty(Obstacle),
    /// This lists each transport that the job allows, and what stands in its way.
    #[error("cannot be written {}", describe(.0))]
    NoTransport(Vec<(Route, Obstacle)>),
}

fn describe(obstacles: &[(Route, Obstacle)]) -> String {
    let each = |(route, obstacle): &(Route, Obstacle)| format!("by `{route}`, because {obstacle}");
    let text = obstacles.iter().map(each).collect::<Vec<_>>().join(", nor ");
    if obstacles.len() == 1 { text + " (`transport: auto` would try the others)" } else { text }
}

impl Refusal {
    pub(super) fn new(path: impl AsRef<Path>, cause: Cause) -> Self {
        Self { path: path.as_ref().to_owned(), cause }
    }

    /// Whether this obstacle is what stops some transport, or the emptying.
    pub fn involves(&self, obstacle: &Obstacle) -> bool {
        self.obstacles().any(|each| each == obstacle)
    }

    fn obstacles(&self) -> impl Iterator<Item = &Obstacle> {
        let (of_transports, of_emptying) = match &self.cause {
            Cause::NoTransport(all) => (all.as_slice(), None),
            Cause::CannotEmpty(only) => (&[][..], Some(only)),
            _ => (&[][..], None),
        };
        of_transports.iter().map(|(_, each)| each).chain(of_emptying)
    }
}

impl Retryable for Refusal {
    fn retry(&self) -> Retry {
        let retry_of = |obstacle: &Obstacle| match obstacle {
            Obstacle::Paused => Retry::Transient,
            Obstacle::NoAccess(why) => why.retry(),
            _ => Retry::Permanent,
        };
        self.obstacles()
            .map(retry_of)
            .find(|retry| *retry != Retry::Permanent)
            .unwrap_or(Retry::Permanent)
    }
}
