//! The names in a directory, a batch at a time, so that no directory is too large.

use std::{
    collections::VecDeque,
    ffi::CString,
    os::fd::{AsFd, BorrowedFd},
};

use rustix::{
    fs::{Dir, FileType},
    io::Errno,
};

use super::Stat;

/// Nearly every directory is read in one batch, before any of its entries is copied. That keeps
/// short the time in which a change to the directory spoils the listing.
const BATCH_BYTES: usize = 64 << 10;

pub(super) struct Listing<'a> {
    directory: BorrowedFd<'a>,
    /// `None` once it is read to its end.
    reader: Option<Dir>,
    opened_as: Stat,
    batch: VecDeque<(CString, FileType)>,
}

pub(super) enum ListingError {
    /// Names came or went meanwhile, so one that was renamed may have been missed.
    Changed,
    Io(Errno),
}

impl From<Errno> for ListingError {
    fn from(error: Errno) -> Self {
        Self::Io(error)
    }
}

impl<'a> Listing<'a> {
    /// Fails unless the directory may be both listed and entered.
    pub fn open(directory: &'a impl AsFd) -> Result<Self, Errno> {
        let reader = Some(Dir::read_from(directory)?);
        let opened_as = rustix::fs::fstat(directory)?.into();
        Ok(Self { directory: directory.as_fd(), reader, opened_as, batch: VecDeque::new() })
    }

    pub fn stat(&self) -> Stat {
        self.opened_as
    }

    pub fn next(&mut self) -> Result<Option<(CString, FileType)>, ListingError> {
        if self.batch.is_empty() {
            self.read_batch()?;
        }
        Ok(self.batch.pop_front())
    }

    pub fn read_all_in_order(&mut self) -> Result<(), ListingError> {
        while self.reader.is_some() {
            self.read_batch()?;
        }
        self.batch.make_contiguous().sort_unstable_by(|one, other| one.0.cmp(&other.0));
        Ok(())
    }

    pub fn read_batch(&mut self) -> Result<(), ListingError> {
        let mut bytes = 0;
        while let Some(reader) = &mut self.reader
            && bytes < BATCH_BYTES
        {
            match reader.read().transpose()? {
                Some(entry) if matches!(entry.file_name().to_bytes(), b"." | b"..") => {}
                Some(entry) => {
                    bytes += entry.file_name().count_bytes() + size_of::<(CString, FileType)>();
                    self.batch.push_back((entry.file_name().to_owned(), entry.file_type()));
                }
                None => {
                    self.reader = None;
                    if Stat::from(rustix::fs::fstat(self.directory)?).version
                        != self.opened_as.version
                    {
                        return Err(ListingError::Changed);
                    }
                }
            }
        }
        Ok(())
    }
}
