//! How making a local tree of a source fails.

use std::{io, time::Duration};

use humantime::format_duration;

use super::{CredentialsError, archive::ArchiveError, git::GitError};
use crate::{
    printable,
    retry::{self, Retry, Retryable},
    source::{
        cache::NoRoom,
        tree::{Limit, TreeError, TreeErrorKind},
    },
};

#[derive(Debug, thiserror::Error)]
#[error("{} {fault}", printable::path(.label))]
pub struct OriginError {
    /// The source, as events call it.
    pub label: String,
    pub fault: Fault,
}

/// Each message continues a sentence that begins with the source's name.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("does not exist on the host that runs the import; check the path")]
    NoSuchPath,
    #[error(
        "is outside the worker's source roots; move it, or have the operator add a --source-root"
    )]
    OutsideRoots,
    #[error(
        "is not among the URLs that the worker may fetch; have the operator add an --allow-url"
    )]
    UrlNotAllowed,
    #[error("is not an https, http or ssh URL with a plain host and user, so it is never fetched")]
    UnusableUrl,
    #[error("was not found: {0}; check the URL, and that the login may see it")]
    NotFound(String),
    #[error("is not a git repository; name the top of one")]
    NotRepository,
    #[error(
        "has no commit at `HEAD`, so it is empty or is a web page; check the URL, or give a `ref`"
    )]
    NoCommits,
    #[error(
        "has no branch, tag or commit `{0}`; check `ref`, give a commit by its full id, and any other ref by its full name"
    )]
    NoSuchRef(String),
    #[error(transparent)]
    LoginRefused(#[from] super::http::Refusal),
    #[error("could not be fetched: {reason}; check the server and the way to it")]
    Unavailable { reason: String, retry_after: Option<Duration> },
    #[error("could not be fetched: nothing arrived for {}; check the server and the way to it", format_duration(*.0))]
    Stalled(Duration),
    /// Another try would fail in the same way.
    #[error("could not be fetched: {0}")]
    Failed(String),
    #[error("{0} (the job's time limit leaves no room for another try)")]
    OutOfTime(Box<Fault>),
    #[error(
        "takes the job past {0}, where even what `exclude` leaves out counts; load less, or raise that limit"
    )]
    TooLarge(&'static str),
    #[error(transparent)]
    NoRoom(#[from] NoRoom),
    #[error("has the SHA-256 {found}, and not {expected}; check the source and the checksum")]
    ChecksumMismatch { expected: String, found: String },
    #[error(transparent)]
    Archive(#[from] ArchiveError),
    #[error(transparent)]
    Git(#[from] GitError),
    #[error(transparent)]
    Tree(#[from] TreeErrorKind),
    #[error("could not be fetched: {0}")]
    Credentials(#[from] CredentialsError),
    #[error("could not be stored: {0}; give --cache-dir, or for `import` TMPDIR, a writable disk")]
    Storage(#[from] io::Error),
    /// The fault lies with a redirect, a submodule or a file in LFS.
    #[error("{link}, which {fault}")]
    Behind { link: String, fault: Box<Fault> },
    /// This never becomes a verdict: the job waits.
    #[error("is being fetched by another job")]
    Busy,
}

impl Fault {
    pub(super) fn about(self, label: String) -> OriginError {
        OriginError { label, fault: self }
    }

    /// `link` says how the source leads to what failed, such as `redirects to URL`.
    pub(super) fn behind(self, link: String) -> Self {
        Self::Behind { link, fault: Box::new(self) }
    }

    pub(super) fn unavailable(reason: impl Into<String>) -> Self {
        Self::Unavailable { reason: reason.into(), retry_after: None }
    }

    pub(super) fn is_full_disk(&self) -> bool {
        let kinds = [io::ErrorKind::StorageFull, io::ErrorKind::QuotaExceeded];
        matches!(self.cause(), Self::Storage(error) if kinds.contains(&error.kind()))
    }

    /// The fault itself, without what was said around it.
    pub fn cause(&self) -> &Self {
        match self {
            Self::Behind { fault, .. } | Self::OutOfTime(fault) => fault.cause(),
            cause => cause,
        }
    }
}

impl From<Limit> for Fault {
    fn from(limit: Limit) -> Self {
        match limit {
            Limit::Files => Self::TooLarge("--max-files"),
            Limit::Bytes => Self::TooLarge("--max-bytes"),
            other => Self::Tree(other.into()),
        }
    }
}

impl From<TreeError> for Fault {
    fn from(error: TreeError) -> Self {
        Self::Tree(error.kind)
    }
}

impl Retryable for Fault {
    fn retry(&self) -> Retry {
        match self {
            Self::Behind { fault, .. } => fault.retry(),
            Self::Git(error) => error.retry(),
            Self::Tree(error) => error.retry(),
            Self::NoRoom(error) => error.retry(),
            Self::Storage(error) if retry::is_shortage(error) => Retry::Shortage,
            // The operator may be mending the disk, or be halfway through writing the file.
            Self::Storage(_) | Self::Credentials(_) => Retry::Transient,
            Self::Unavailable { .. } | Self::Stalled(_) | Self::Busy => Retry::Transient,
            _ => Retry::Permanent,
        }
    }
}

impl Retryable for OriginError {
    fn retry(&self) -> Retry {
        self.fault.retry()
    }
}
