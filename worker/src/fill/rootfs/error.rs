//! Why a container's files cannot be reached from the host, and how a write there fails.

use rustix::io::Errno;

use crate::retry::{self, Retry, Retryable};

/// Each text completes the sentence "`direct` cannot be used, because".
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum NoAccess {
    #[error("the worker lacks the grant; ask its operator for --allow-direct")]
    NotGranted,
    #[error("the job asks for another transport")]
    NotAsked,
    #[error("the container is stopped; have it running, or set `start_first`")]
    Stopped,
    #[error("the container runs on a kernel of its own")]
    OwnKernel,
    #[error("it needs Linux 5.8, and a seccomp profile that allows `openat2` and `statx`")]
    Kernel,
    #[error("this process lacks {0}; run it as root, or give it those capabilities")]
    Capabilities(String),
    #[error(
        "the container's process cannot be seen from here; run on the engine's host, in its PID namespace"
    )]
    NotVisible,
    #[error("the container's process has just ended")]
    Ended,
    #[error(
        "the container's process has changed its root or its user namespace, or is no process of the container's"
    )]
    OtherRoot,
    #[error("the mount that would be written cannot be told from one of the host's")]
    UnprovenMount,
    #[error("it has just failed here")]
    HasFailed,
    #[error("the container's process cannot be looked at: {0}")]
    Failed(Errno),
}

impl Retryable for NoAccess {
    fn retry(&self) -> Retry {
        match self {
            Self::Ended => Retry::Transient,
            Self::Failed(errno) if retry::is_shortage(&(*errno).into()) => Retry::Shortage,
            _ => Retry::Permanent,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WriteError {
    /// A directory and something else have one name.
    Conflict,
    /// It is a mounted file, or lies on a mount that the job may not write.
    Mount,
    /// Something in the container has removed it, or keeps putting other things in its place.
    Disturbed,
    System(Errno),
}

impl WriteError {
    /// For a path that was a directory a moment ago, a conflict means that it has been swapped.
    pub fn of_known_directory(self) -> Self {
        if self == Self::Conflict { Self::Disturbed } else { self }
    }
}

impl From<Errno> for WriteError {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::ISDIR | Errno::NOTDIR | Errno::LOOP => Self::Conflict,
            Errno::NOENT | Errno::STALE => Self::Disturbed,
            _ => Self::System(errno),
        }
    }
}
