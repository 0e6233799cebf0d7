//! Why an archive is refused.

use std::{ffi::OsStr, io, os::unix::ffi::OsStrExt};

use super::Fault;
use crate::{printable, source::tree::TreeErrorKind};

/// Of a longer name, an error shows the start.
const SHOWN_NAME_BYTES: usize = 300;

#[derive(Debug, thiserror::Error)]
pub enum ArchiveError {
    #[error(
        "is {0}, and not an archive; expected a zip, or a tar that is plain or packed with gzip, zstd, xz or bzip2"
    )]
    Unrecognised(&'static str),
    #[error("is not a regular file, so it is no archive; to copy a directory, give it as `path`")]
    NotFile,
    #[error("is compressed, but holds no tar; to load it as it is, use `file`")]
    NoTarInside,
    #[error("ends too early, so it was cut; make or upload the archive again")]
    Cut,
    #[error("is damaged: {0}; make or upload the archive again")]
    Damaged(String),
    #[error("has the entry {name}, which {problem}")]
    Entry { name: String, problem: EntryProblem },
}

#[derive(Debug, thiserror::Error)]
pub enum EntryProblem {
    #[error("would leave the tree; make the archive without `..` and drive letters")]
    LeavesTree,
    #[error("lies behind a symlink or a file, and may leave the tree; make the archive without it")]
    BehindLink,
    #[error("would replace a directory; make the archive with one entry for each name")]
    ReplacesDirectory,
    #[error(
        "is a hard link to something that is not an earlier file of the archive; make it again"
    )]
    DanglingHardLink,
    #[error("has a name or a link target that no file system takes; make the archive without it")]
    ImpossibleName,
    #[error("is encrypted; make the archive without a password")]
    Encrypted,
    #[error("uses {0}; make the archive without that")]
    Unsupported(String),
}

impl ArchiveError {
    pub(super) fn unrecognised(start: &[u8]) -> Self {
        let text = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start).trim_ascii_start();
        Self::Unrecognised(match text.first() {
            None => "empty",
            Some(b'<') => "a web page, perhaps one that asks for a login",
            Some(_) => "in an unknown format",
        })
    }
}

impl EntryProblem {
    pub(super) fn of(self, name: &[u8]) -> Fault {
        let name = printable::path(OsStr::from_bytes(&name[..name.len().min(SHOWN_NAME_BYTES)]));
        ArchiveError::Entry { name, problem: self }.into()
    }
}

pub(super) fn damaged(what: impl Into<String>) -> Fault {
    ArchiveError::Damaged(what.into()).into()
}

/// An error in reading the archive. Only one that has a number comes from the disk.
pub(super) fn unreadable(error: io::Error) -> Fault {
    match error.kind() {
        _ if error.raw_os_error().is_some() => TreeErrorKind::Io(error).into(),
        io::ErrorKind::UnexpectedEof => ArchiveError::Cut.into(),
        _ => damaged(error.to_string()),
    }
}
