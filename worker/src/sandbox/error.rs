//! How finding, creating or starting a container fails.

use std::{
    io,
    path::{Path, PathBuf},
};

use super::{ProfileError, Stop};
use crate::{
    engine::{EngineError, LoginError},
    fill::rootfs::NoAccess,
    grants::RequiredLabel,
    printable,
    retry::{self, Retry, Retryable},
};

#[derive(Debug, thiserror::Error)]
pub enum SandboxError {
    #[error(transparent)]
    Engine(#[from] EngineError),
    #[error("there is no container `{0}`; give its exact name, or at least 12 digits of its id")]
    NotFound(String),
    #[error("container `{name}` is being removed, because job `{job_id}` failed; use a new one")]
    BeingRemoved { name: String, job_id: String },
    #[error(
        "container `{0}` is being removed, because it was released or its lease has ended; use a new one"
    )]
    Ended(String),
    #[error("container `{name}` has not opted in; {}", opt_in_advice(.label.as_ref()))]
    NotManaged { name: String, label: Option<RequiredLabel> },
    #[error("container `{name}` is a sandbox of the pool `{pool}`; send the job there")]
    OfOtherPool { name: String, pool: String },
    #[error(
        "a container named `{0}` exists already; choose another name, or drop `create` to fill that one"
    )]
    NameTaken(String),
    #[error(
        "container `{0}` was stopped, started or restarted during the import, which can lose files; check its log and its memory limit"
    )]
    Restarted(String),
    #[error(
        "the pool gave up container `{0}`, because its job had stood still for too long; check the worker's log and its host"
    )]
    Abandoned(String),

    #[error("this pool may not create containers of `{0}`; ask its operator for an --allow-image")]
    ImageNotAllowed(String),
    #[error(
        "`create.{field}` may be at most {most} with this profile; ask for less, or for another profile"
    )]
    LimitNotAllowed { field: &'static str, most: f64 },
    #[error("`direct` cannot be used, because {0} (`transport: auto` would try the others)")]
    DirectNotAllowed(NoAccess),
    #[error("{} may not be mounted writable; mount it read-only, or ask the operator for --allow-host-writes", printable::path(.0))]
    WritableMountNotAllowed(PathBuf),
    #[error("{} leads to a path that is not UTF-8, which the engine cannot mount; copy it instead", printable::path(.0))]
    MountNotUtf8(PathBuf),
    #[error("{} has another file system mounted below it, which this engine cannot make read-only; copy it instead, or use Docker 25 or later", printable::path(.0))]
    MountNotReadOnly(PathBuf),
    #[error("{} holds a comma, a quote or a line break, which this engine misreads in a mount; copy the source, or use another path", printable::path(.0))]
    MountMisread(PathBuf),
    #[error(transparent)]
    Profile(#[from] ProfileError),
    #[error("the container was not created: {0}; check `create` and the profile")]
    CreateRefused(String),
    #[error("the container was not created: {0}; check `create` and the profile")]
    ImageMissing(String),
    /// This never becomes a verdict: the job waits.
    #[error("another job is pulling the image")]
    BeingPulled,
    #[error("the image could not be pulled: {answer}; check its name, and {}", login_advice(*.had_login))]
    PullRefused { answer: String, had_login: bool },
    #[error("the image could not be pulled without a login ({answer}), and {cause}")]
    NoLogin { answer: String, cause: LoginError },
    #[error("the image could not be pulled: {0}; check the registry, and the way to it")]
    RegistryFailed(String),
    #[error("the container did not start: {0}; check its command, user and profile")]
    StartRefused(String),
    #[error("the container stopped{} right after its start; {}", .0.how(), .0)]
    Exited(Stop),
    #[error("the container stopped{} while it was being filled, and with `start_first` it must keep running without the files; {}", .0.how(), .0)]
    ExitedBeforeFilled(Stop),

    #[error(
        "the container has no {kind} `{name}` in {file}; name one that it has, or give `uid:gid` as numbers"
    )]
    NoSuchAccount { kind: &'static str, name: String, file: &'static str },
    #[error("{0} in the container is larger than 1 MiB; give the owner as `uid:gid` in numbers")]
    AccountFileTooLarge(&'static str),
    #[error("{0} in the container changed or broke off while it was read; try again")]
    AccountFileChanged(&'static str),
    #[error("{0} in the container cannot be read: {1}; give the owner as `uid:gid` in numbers")]
    AccountFileUnreadable(&'static str, io::Error),
}

fn opt_in_advice(label: Option<&RequiredLabel>) -> String {
    match label {
        Some(label) => format!("create it with the label {label}"),
        None => "this pool may use no existing container".to_owned(),
    }
}

fn login_advice(had_login: bool) -> &'static str {
    match had_login {
        true => "that the worker's login for its registry is valid and may read it",
        false => "if it is private, run `docker login` as the worker's user",
    }
}

impl SandboxError {
    /// The exit code of a container that has stopped.
    pub fn exit_code(&self) -> Option<i64> {
        match self {
            Self::Exited(stop) | Self::ExitedBeforeFilled(stop) => stop.exit_code,
            _ => None,
        }
    }

    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::WritableMountNotAllowed(path)
            | Self::MountNotUtf8(path)
            | Self::MountMisread(path)
            | Self::MountNotReadOnly(path) => Some(path),
            Self::AccountFileTooLarge(file)
            | Self::AccountFileChanged(file)
            | Self::AccountFileUnreadable(file, _) => Some(file.as_ref()),
            _ => None,
        }
    }
}

impl Retryable for SandboxError {
    fn retry(&self) -> Retry {
        match self {
            Self::Engine(error) => error.retry(),
            Self::Profile(error) => error.retry(),
            Self::DirectNotAllowed(why) => why.retry(),
            Self::AccountFileUnreadable(_, error) if retry::is_shortage(error) => Retry::Shortage,
            Self::Restarted(_)
            | Self::Abandoned(_)
            | Self::AccountFileUnreadable(..)
            | Self::RegistryFailed(_)
            | Self::NoLogin { .. }
            | Self::AccountFileChanged(_) => Retry::Transient,
            _ => Retry::Permanent,
        }
    }
}
