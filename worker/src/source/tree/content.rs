//! Reading an entry, and what to say when that fails.

use std::os::fd::BorrowedFd;

use rustix::io::Errno;

use super::{Stat, Tree, TreeError, TreeErrorKind};

/// An open file, which yields exactly the bytes that its [`Stat`] announced, or fails.
pub struct Content<'a> {
    file: BorrowedFd<'a>,
    opened_as: Stat,
    position: u64,
    pub(super) path: EntryPath<'a>,
}

impl<'a> Content<'a> {
    pub(super) fn new(file: BorrowedFd<'a>, opened_as: Stat, path: EntryPath<'a>) -> Self {
        Self { file, opened_as, position: 0, path }
    }

    pub fn remaining(&self) -> u64 {
        self.opened_as.size - self.position
    }

    /// Reads at least one byte into a `buffer` that is not empty, while some remain.
    pub fn read(&mut self, buffer: &mut [u8]) -> Result<usize, TreeError> {
        let wanted = buffer.len().min(usize::try_from(self.remaining()).unwrap_or(usize::MAX));
        let read = rustix::io::retry_on_intr(|| {
            rustix::io::pread(self.file, &mut buffer[..wanted], self.position)
        })
        .map_err(|error| self.path.io_error(error))?;
        self.position += read as u64;
        let is_torn = read == 0 || (self.remaining() == 0 && self.has_changed()?);
        if is_torn { Err(self.path.changed()) } else { Ok(read) }
    }

    fn has_changed(&self) -> Result<bool, TreeError> {
        let now = rustix::fs::fstat(self.file).map_err(|error| self.path.io_error(error))?;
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
