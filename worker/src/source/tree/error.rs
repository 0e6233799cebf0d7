//! How reading a tree fails.

use std::{
    io,
    path::{Path, PathBuf},
};

use crate::{
    printable,
    retry::{self, Retry, Retryable},
};

#[derive(Debug, thiserror::Error)]
#[error("{} {kind}", printable::path(.path))]
pub struct TreeError {
    /// The entry to blame, in the job's own spelling of its source.
    pub path: PathBuf,
    pub kind: TreeErrorKind,
}

#[derive(Debug, thiserror::Error)]
pub enum TreeErrorKind {
    #[error("cannot be read: {0}; grant access, exclude it, or set `unreadable` to `skip`")]
    EntryForbidden(io::Error),
    /// This is for the source itself and for git's files, which cannot be skipped.
    #[error("cannot be read: {0}; check its permissions, and those of the directories above it")]
    Forbidden(io::Error),
    #[error("cannot be read: {0}; check the file system and the worker's limits")]
    Io(io::Error),
    #[error("is neither a directory nor a regular file; name one that is")]
    SpecialFile,
    #[error("is not a regular file; give a directory as `path`")]
    NotFile,
    #[error("is a file, but an overlay needs a directory; copy it")]
    NotDirectory,
    #[error("changed while it was read; stop what writes to it, exclude it, or import a copy")]
    Changed,
    #[error("is not a readable git index: {0}; repair it, or import without `gitignore`")]
    DamagedIndex(String),
    #[error("may decide what git ignores, but {0}, or use `exclude` in place of `gitignore`")]
    RulesOutOfReach(&'static str),
    #[error(
        "was uploaded with a listing that describes no tree; check the producer against docs/calls.md"
    )]
    Malformed,
    #[error(transparent)]
    Limit(#[from] Limit),
    /// The caller no longer waits for the walk, so nobody reads this error.
    #[error("was not read, because the import was stopped")]
    Stopped,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Limit {
    #[error("takes the job past the limit on files; exclude some of it, or raise --max-files")]
    Files,
    #[error("takes the job past the limit on bytes; exclude some of it, or raise --max-bytes")]
    Bytes,
    #[error("lies more than {0} levels deep; exclude it, or import it as a source of its own")]
    Depth(usize),
    #[error("would have a path of more than {0} bytes in the container; exclude it")]
    PathLength(usize),
    #[error("is larger than {} KiB; import without `gitignore`", .0 >> 10)]
    GitFile(u64),
    #[error(
        "has more than {0} submodules, or more than {1} levels of them; load those that you need as sources of their own"
    )]
    Submodules(usize, usize),
}

impl TreeError {
    pub fn new(path: impl AsRef<Path>, kind: impl Into<TreeErrorKind>) -> Self {
        Self { path: path.as_ref().to_owned(), kind: kind.into() }
    }

    /// A failure to read the pieces of an upload.
    pub fn of_upload(path: impl AsRef<Path>, error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof => {
                Self::new(path, TreeErrorKind::Malformed)
            }
            _ => Self::unreadable(path, error),
        }
    }

    /// A failure to open or read a file that cannot be skipped.
    pub fn unreadable(path: impl AsRef<Path>, error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::PermissionDenied => Self::new(path, TreeErrorKind::Forbidden(error)),
            io::ErrorKind::NotFound => Self::new(path, TreeErrorKind::Changed),
            _ => Self::new(path, TreeErrorKind::Io(error)),
        }
    }
}

impl Retryable for TreeError {
    fn retry(&self) -> Retry {
        self.kind.retry()
    }
}

impl Retryable for TreeErrorKind {
    fn retry(&self) -> Retry {
        use rustix::io::Errno;
        match self {
            TreeErrorKind::Changed => Retry::Transient,
            TreeErrorKind::Io(error) if retry::is_shortage(error) => Retry::Shortage,
            // A disk or a network file system may recover from these.
            TreeErrorKind::Io(error)
                if matches!(
                    Errno::from_io_error(error),
                    Some(
                        Errno::IO | Errno::TIMEDOUT | Errno::NOTCONN | Errno::STALE | Errno::AGAIN
                    )
                ) =>
            {
                Retry::Transient
            }
            _ => Retry::Permanent,
        }
    }
}
