//! How a transfer fails.

use std::path::{Path, PathBuf};

use longshore_messages::Owner;
use rustix::io::Errno;

use crate::{
    engine::EngineError,
    fill::rootfs::WriteError,
    printable,
    retry::{self, Retry, Retryable},
    source::tree::{MAX_DEPTH, TreeError},
    spill_map::SpillError,
    write_fault::WriteFault,
};

#[derive(Debug, thiserror::Error)]
pub enum TransportError {
    #[error(transparent)]
    Engine(#[from] EngineError),
    #[error(transparent)]
    Tree(#[from] TreeError),
    #[error(transparent)]
    Spill(#[from] SpillError),
    #[error(
        "cannot keep a list of the entries that are written: {0}; give --state-dir and TMPDIR free space"
    )]
    List(std::io::Error),
    #[error("{} is outdated, and could not be deleted: {}; give the image an `rm` and its user the right to delete there, or choose another dest", printable::path(.0), .1)]
    NotDeleted(PathBuf, String),
    #[error("{unpacker} could not write {}: {said}; {}", printable::path(.path), .fault.advice())]
    Write { unpacker: &'static str, path: PathBuf, fault: WriteFault, said: String },
    #[error("{} is a directory in only one of the source and the container; exclude it, or choose another dest", printable::path(.0))]
    Conflict(PathBuf),
    #[error("{by} could not empty {}: {said}; give the image a `find` and its user the right to delete there, or choose another dest", printable::path(.path))]
    NotEmptied { by: &'static str, path: PathBuf, said: String },
    #[error("{} is a mount point, and appeared in the source during the copy; exclude it", printable::path(.0))]
    ReachedMount(PathBuf),
    #[error("{} already holds more than --max-files or --max-bytes, too much to check for conflicts; choose a new dest", printable::path(.0))]
    DestTooFull(PathBuf),
    #[error("{} could not be given to {}:{}; {}", printable::path(.0), .1.uid, .1.gid, WriteFault::UnmappedOwner.advice())]
    OwnerNotSet(PathBuf, Owner),
    #[error("could not write {}: {errno}; {}", printable::path(.path), WriteFault::of(*.errno).map_or("check the container's storage, and the worker's limits", WriteFault::advice))]
    System { path: PathBuf, errno: Errno },
    #[error("{} is a mounted file, or lies on a mount that the job may not write; exclude it, or choose another dest", printable::path(.0))]
    ForbiddenMount(PathBuf),
    #[error("something in the container changed {} while it was written; stop that, or choose another dest", printable::path(.0))]
    Disturbed(PathBuf),
    #[error("{} holds more than {MAX_DEPTH} levels, too many to empty from the host; set `transport` to `archive`, or choose another dest", printable::path(.0))]
    TooDeepToEmpty(PathBuf),
    #[error("the container stopped while it was written; check its log and its memory limit")]
    ProcessEnded,
    /// The unpacker stopped reading. It usually gives a better reason itself.
    #[error("the upload ended before the archive did; check the engine's log")]
    HungUp,
    #[error(
        "the unpacker reported success without having read the whole archive; check the connection to the engine, and the image's tar"
    )]
    Incomplete,
    #[error(
        "the container's tar {how}, saying: {said}; check the container, or set `transport` to `archive`"
    )]
    TarFailed { how: String, said: String },
    #[error("the container's tar printed more than 64 KiB, beginning: {0}; check the image's tar")]
    TarTooVerbose(String),
}

impl TransportError {
    /// For a call on this path in the container, made from the host.
    pub fn of_write(path: impl AsRef<Path>, error: WriteError) -> Self {
        let path = path.as_ref().to_owned();
        match error {
            WriteError::Conflict => Self::Conflict(path),
            WriteError::Mount => Self::ForbiddenMount(path),
            WriteError::Disturbed => Self::Disturbed(path),
            WriteError::System(errno) => Self::System { path, errno },
        }
    }

    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::Tree(error) => Some(&error.path),
            Self::Write { path, .. }
            | Self::NotEmptied { path, .. }
            | Self::System { path, .. }
            | Self::NotDeleted(path, _)
            | Self::ForbiddenMount(path)
            | Self::Disturbed(path)
            | Self::TooDeepToEmpty(path)
            | Self::Conflict(path)
            | Self::ReachedMount(path)
            | Self::DestTooFull(path)
            | Self::OwnerNotSet(path, _) => Some(path),
            _ => None,
        }
    }

    /// Whether the fault lies with the source or the worker, so that no other transport would do
    /// better.
    pub fn is_on_our_side(&self) -> bool {
        matches!(self, Self::Tree(_) | Self::Spill(_) | Self::List(_) | Self::ReachedMount(_))
    }

    /// Whether the engine or the image's tar might do what has failed from the host. A security
    /// module, for one, may refuse this process what it allows them.
    pub fn rules_out_direct(&self) -> bool {
        match self {
            Self::System { errno, .. } => {
                WriteFault::of(*errno) == Some(WriteFault::NotWritable) && *errno != Errno::ROFS
            }
            _ => matches!(self, Self::TooDeepToEmpty(_) | Self::OwnerNotSet(..)),
        }
    }
}

impl Retryable for TransportError {
    fn retry(&self) -> Retry {
        match self {
            Self::Engine(error) => error.retry(),
            Self::Tree(error) => error.retry(),
            Self::Spill(_) | Self::List(_) => Retry::Shortage,
            Self::System { errno, .. } if retry::is_shortage(&(*errno).into()) => Retry::Shortage,
            Self::System { errno, .. } if WriteFault::of(*errno).is_none() => Retry::Transient,
            Self::ReachedMount(_)
            | Self::Disturbed(_)
            | Self::ProcessEnded
            | Self::HungUp
            | Self::Incomplete
            | Self::TarFailed { .. } => Retry::Transient,
            Self::Write { .. }
            | Self::System { .. }
            | Self::ForbiddenMount(_)
            | Self::TooDeepToEmpty(_)
            | Self::NotEmptied { .. }
            | Self::NotDeleted(..)
            | Self::Conflict(_)
            | Self::DestTooFull(_)
            | Self::OwnerNotSet(..)
            | Self::TarTooVerbose(_) => Retry::Permanent,
        }
    }
}
