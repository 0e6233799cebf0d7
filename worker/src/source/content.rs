//! Reading an entry, and what to say when that fails.

use std::os::fd::BorrowedFd;

use longshore_messages::ErrorCode;
use rustix::io::Errno;

use super::{Stat, Tree};
use crate::failure::Failure;

/// An open file, which yields exactly the bytes that its [`Stat`] announced, or fails.
pub struct Content<'a> {
    file: BorrowedFd<'a>,
    opened_as: Stat,
    position: u64,
    place: Place<'a>,
}

impl<'a> Content<'a> {
    pub(super) fn new(file: BorrowedFd<'a>, opened_as: Stat, place: Place<'a>) -> Self {
        Self { file, opened_as, position: 0, place }
    }

    pub fn remaining(&self) -> u64 {
        self.opened_as.size - self.position
    }

    /// Reads at least one byte into a `buffer` that is not empty, while some remain.
    pub fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Failure> {
        let wanted = buffer.len().min(usize::try_from(self.remaining()).unwrap_or(usize::MAX));
        let read = rustix::io::retry_on_intr(|| {
            rustix::io::pread(self.file, &mut buffer[..wanted], self.position)
        })
        .map_err(|error| self.place.failure(error))?;
        self.position += read as u64;
        let is_torn = read == 0 || (self.remaining() == 0 && self.has_changed()?);
        if is_torn { Err(self.place.changed()) } else { Ok(read) }
    }

    fn has_changed(&self) -> Result<bool, Failure> {
        let now = rustix::fs::fstat(self.file).map_err(|error| self.place.failure(error))?;
        Ok(Stat::from(now).version != self.opened_as.version)
    }
}

/// An entry, for the sake of its errors.
#[derive(Clone, Copy)]
pub(super) struct Place<'a>(pub &'a Tree, pub &'a [u8]);

impl Place<'_> {
    pub fn blame(self, code: ErrorCode, rest: impl AsRef<str>) -> Failure {
        Failure::at(code, self.0.host_path(self.1), rest)
    }

    pub fn changed(self) -> Failure {
        let rest =
            "changed while it was read; stop what writes to it, exclude it, or import a snapshot";
        self.blame(ErrorCode::SourceChanged, rest)
    }

    pub fn failure(self, error: Errno) -> Failure {
        let advice = match error {
            // What the listing showed is gone, or is now of another kind.
            Errno::NOENT
            | Errno::LOOP
            | Errno::NOTDIR
            | Errno::INVAL
            | Errno::NXIO
            | Errno::STALE => {
                return self.changed();
            }
            Errno::ACCESS | Errno::PERM => {
                "grant access, exclude it, or set `unreadable` to `skip`"
            }
            _ => "check the file system and the worker's limits",
        };
        self.blame(ErrorCode::SourceUnreadable, format!("cannot be read: {error}; {advice}"))
    }
}
