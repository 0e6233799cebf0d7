//! Reaches an entry's place from the top, one directory at a time, and creates it there.

use std::{io, os::fd::OwnedFd};

use rustix::{
    fs::{self as unix, AtFlags, Mode, Timespec, Timestamps},
    io::Errno,
};

use super::{DIRECTORY, ENTRY, EntryProblem, Fault, Limit, Unpacker};

impl Unpacker<'_> {
    pub(super) fn link(&mut self, path: &[u8], target: &[u8]) -> Result<(), Failure> {
        let target = self.path_of(target)?.ok_or(EntryProblem::DanglingHardLink)?;
        let (target_directory, target_name) = split(&target);
        self.enter(target_directory, false)?;
        let directory = self.current.1.try_clone()?;
        match unix::statat(&directory, target_name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(found) if !unix::FileType::from_raw_mode(found.st_mode).is_dir() => {}
            _ => return Err(EntryProblem::DanglingHardLink.into()),
        }
        // GNU tar writes a file that was named twice as a link to itself.
        if target == path {
            return Ok(());
        }
        self.make(path, |parent, name| {
            unix::linkat(&directory, target_name, parent, name, AtFlags::empty())
        })
    }

    /// Runs `create` in the entry's parent. A later entry replaces an earlier one, as in tar.
    pub(super) fn make<T>(
        &mut self,
        path: &[u8],
        create: impl Fn(&OwnedFd, &[u8]) -> Result<T, Errno>,
    ) -> Result<T, Failure> {
        let (directory, name) = split(path);
        self.enter(directory, true)?;
        let parent = &self.current.1;
        match create(parent, name) {
            _ if name.is_empty() => Err(EntryProblem::ReplacesDirectory.into()),
            Err(Errno::EXIST) => match remove(parent, name) {
                Err(Errno::NOTEMPTY | Errno::EXIST) => Err(EntryProblem::ReplacesDirectory.into()),
                removed => Ok(removed.and_then(|()| create(parent, name))?),
            },
            created => Ok(created?),
        }
    }

    /// Makes this directory the current one. Only what lies in it is ever removed, so it stays valid.
    pub(super) fn enter(&mut self, path: &[u8], makes_missing: bool) -> Result<(), Failure> {
        if self.current.0 == path {
            return Ok(());
        }
        let mut directory = self.top.try_clone()?;
        for name in path.split(|&byte| byte == b'/').filter(|name| !name.is_empty()) {
            directory = match unix::openat(&directory, name, DIRECTORY, Mode::empty()) {
                Err(Errno::NOENT) if makes_missing => {
                    let left = self.directories_left.checked_sub(1);
                    self.directories_left = left.ok_or(Fault::from(Limit::Files))?;
                    self.meter.take(ENTRY).map_err(Fault::from)?;
                    unix::mkdirat(&directory, name, Mode::RWXU)?;
                    let made = unix::openat(&directory, name, DIRECTORY, Mode::empty())?;
                    unix::fchmod(&made, permissions(0o755)).map(|()| made)?
                }
                Err(Errno::NOENT) => return Err(EntryProblem::DanglingHardLink.into()),
                Err(Errno::LOOP | Errno::NOTDIR) => return Err(EntryProblem::BehindLink.into()),
                opened => opened?,
            };
        }
        self.current = (path.to_vec(), directory);
        Ok(())
    }
}

/// Why an entry was not written. A problem with the entry itself still lacks the entry's name.
pub(super) enum Failure {
    Entry(EntryProblem),
    Other(Fault),
}

impl From<EntryProblem> for Failure {
    fn from(problem: EntryProblem) -> Self {
        Self::Entry(problem)
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Other(fault)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Other(error.into())
    }
}

impl From<Errno> for Failure {
    fn from(error: Errno) -> Self {
        io::Error::from(error).into()
    }
}

/// Removes anything but a directory that has content.
fn remove(parent: &OwnedFd, name: &[u8]) -> Result<(), Errno> {
    match unix::unlinkat(parent, name, AtFlags::empty()) {
        Err(Errno::ISDIR | Errno::PERM) => unix::unlinkat(parent, name, AtFlags::REMOVEDIR),
        removed => removed,
    }
}

/// A path's directory, and its last name.
fn split(path: &[u8]) -> (&[u8], &[u8]) {
    let slash = path.iter().rposition(|&byte| byte == b'/');
    slash.map_or((&[], path), |at| (&path[..at], &path[at + 1..]))
}

pub(super) fn permissions(mode: u32) -> Mode {
    Mode::from_raw_mode(mode as _)
}

pub(super) fn times(mtime: i64) -> Timestamps {
    let time = Timespec { tv_sec: mtime.max(0), tv_nsec: 0 };
    Timestamps { last_access: time, last_modification: time }
}

pub(super) fn stamp(entry: &impl std::os::fd::AsFd, mode: u32, mtime: i64) -> io::Result<()> {
    unix::futimens(entry, &times(mtime))?;
    Ok(unix::fchmod(entry, permissions(mode))?)
}

#[cfg(target_os = "linux")]
pub(super) fn make_fifo(parent: &OwnedFd, name: &[u8]) -> Result<(), Errno> {
    unix::mknodat(parent, name, unix::FileType::Fifo, Mode::empty(), 0)
}

#[cfg(not(target_os = "linux"))]
pub(super) fn make_fifo(_: &OwnedFd, _: &[u8]) -> Result<(), Errno> {
    Err(Errno::NOTSUP)
}
