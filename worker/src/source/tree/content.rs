//! Reading an entry, and what to say when that fails.

use std::{io::Read, os::fd::BorrowedFd};

use rustix::io::Errno;

use super::{Limit, MAX_DEPTH, MAX_PATH_BYTES, Stat, Tree, TreeError, TreeErrorKind};

/// An open file, which yields exactly the bytes that its [`Stat`] announced, or fails.
pub struct Content<'a> {
    bytes: Bytes<'a>,
    opened_as: Stat,
    position: u64,
    pub(super) path: EntryPath<'a>,
}

enum Bytes<'a> {
    File(BorrowedFd<'a>),
    Uploaded(&'a mut (dyn Read + 'static)),
}

impl<'a> Content<'a> {
    pub(super) fn new(file: BorrowedFd<'a>, opened_as: Stat, path: EntryPath<'a>) -> Self {
        Self { bytes: Bytes::File(file), opened_as, position: 0, path }
    }

    pub(super) fn uploaded(
        stream: &'a mut (dyn Read + 'static),
        listed_as: Stat,
        path: EntryPath<'a>,
    ) -> Self {
        Self { bytes: Bytes::Uploaded(stream), opened_as: listed_as, position: 0, path }
    }

    pub fn remaining(&self) -> u64 {
        self.opened_as.size - self.position
    }

    /// Reads at least one byte into a `buffer` that is not empty, while some remain.
    pub fn read(&mut self, buffer: &mut [u8]) -> Result<usize, TreeError> {
        let wanted = buffer.len().min(usize::try_from(self.remaining()).unwrap_or(usize::MAX));
        let read = match &mut self.bytes {
            Bytes::File(file) => rustix::io::retry_on_intr(|| {
                rustix::io::pread(*file, &mut buffer[..wanted], self.position)
            })
            .map_err(|error| self.path.io_error(error))?,
            Bytes::Uploaded(stream) => {
                stream.read_exact(&mut buffer[..wanted]).map(|()| wanted).map_err(|error| {
                    TreeError::of_upload(self.path.0.shown_path(self.path.1), error)
                })?
            }
        };
        self.position += read as u64;
        let is_torn = read == 0 || (self.remaining() == 0 && self.has_changed()?);
        if is_torn { Err(self.path.changed()) } else { Ok(read) }
    }

    fn has_changed(&self) -> Result<bool, TreeError> {
        let Bytes::File(file) = self.bytes else { return Ok(false) };
        let now = rustix::fs::fstat(file).map_err(|error| self.path.io_error(error))?;
        Ok(Stat::from(now).version != self.opened_as.version)
    }
}

/// Names an entry in errors.
#[derive(Clone, Copy)]
pub(super) struct EntryPath<'a>(pub &'a Tree, pub &'a [u8]);

impl EntryPath<'_> {
    pub fn error(self, kind: impl Into<TreeErrorKind>) -> TreeError {
        TreeError::new(self.0.shown_path(self.1), kind)
    }

    pub fn changed(self) -> TreeError {
        self.error(TreeErrorKind::Changed)
    }

    pub fn check_length(self, depth: usize) -> Result<(), TreeError> {
        if depth > MAX_DEPTH {
            Err(self.error(Limit::Depth(MAX_DEPTH)))
        } else if self.0.rules.dest_bytes + 1 + self.1.len() > MAX_PATH_BYTES {
            Err(self.error(Limit::PathLength(MAX_PATH_BYTES)))
        } else {
            Ok(())
        }
    }

    pub fn io_error(self, error: Errno) -> TreeError {
        match error {
            // What the listing showed is gone, or is now of another kind.
            Errno::NOENT
            | Errno::LOOP
            | Errno::NOTDIR
            | Errno::INVAL
            | Errno::NXIO
            | Errno::STALE => self.changed(),
            Errno::ACCESS | Errno::PERM => self.error(TreeErrorKind::EntryForbidden(error.into())),
            _ => self.error(TreeErrorKind::Io(error.into())),
        }
    }
}
