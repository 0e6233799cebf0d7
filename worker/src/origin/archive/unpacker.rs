//! Writes the entries of an archive below one directory. Each is reached from its parent's
//! descriptor and no symlink is followed, so no entry can lead outside.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write},
    os::{fd::OwnedFd, unix::fs::FileExt},
    path::Path,
};

use longshore_messages::{Warning, WarningCode};
use rustix::{
    fs::{self as unix, AtFlags, Mode, OFlags, Timespec, Timestamps},
    io::Errno,
};
use tokio_util::sync::CancellationToken;

use super::{
    ArchiveError, BUFFER_BYTES, Fault,
    error::{EntryProblem, damaged, unreadable},
    sparse::Layout,
};
use crate::{
    printable,
    tree::{self, Limit, Limits, MAX_DEPTH, MAX_PATH_BYTES, TreeErrorKind},
};

const MAX_NAME_BYTES: usize = 255;
const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
const NEW_FILE: OFlags =
    OFlags::WRONLY.union(OFlags::CREATE).union(OFlags::EXCL).union(OFlags::CLOEXEC);

/// An entry of an archive, in any format.
pub(super) struct Member {
    pub name: Vec<u8>,
    pub kind: MemberKind,
    pub mode: u32,
    pub mtime: i64,
}

pub(super) enum MemberKind {
    Directory,
    File(Layout),
    Symlink(Vec<u8>),
    HardLink(Vec<u8>),
    /// A FIFO or a device.
    Special,
}

pub(super) struct Unpacker<'a> {
    top: OwnedFd,
    /// The directory that was opened last, with its path. Most entries follow their siblings.
    current: (Vec<u8>, OwnedFd),
    strip_components: usize,
    /// What is left of the limits.
    left: Limits,
    directories_left: u64,
    /// The directories' modes and times, which are set last. They wait on disk, since they are many.
    pending: BufWriter<File>,
    may_read_anything: bool,
    /// The first entry that had to be made readable.
    widened: Option<Vec<u8>>,
    buffer: Vec<u8>,
    stop: &'a CancellationToken,
}

impl<'a> Unpacker<'a> {
    pub fn new(
        top: &Path,
        strip_components: u32,
        limits: Limits,
        stop: &'a CancellationToken,
    ) -> io::Result<Self> {
        let pending = BufWriter::new(tempfile::tempfile_in(top.parent().unwrap_or(top))?);
        unix::mkdir(top, Mode::empty())?;
        let may_read_anything = fs::read_dir(top).is_ok();
        unix::chmod(top, permissions(0o755))?;
        let top = unix::open(top, DIRECTORY, Mode::empty())?;
        Ok(Self {
            current: (Vec::new(), top.try_clone()?),
            top,
            strip_components: strip_components as usize,
            left: limits,
            // The top is not one of the directories that the limit counts.
            directories_left: limits.files.saturating_add(1 + u64::from(strip_components)),
            pending,
            may_read_anything,
            widened: None,
            buffer: vec![0; BUFFER_BYTES],
            stop,
        })
    }

    /// Writes one entry, and reads `content` to its end.
    pub fn add(&mut self, member: Member, content: &mut impl Read) -> Result<(), Fault> {
        let Member { name, kind, mode, mtime } = member;
        let is_directory = matches!(kind, MemberKind::Directory);
        let left = if is_directory { &mut self.directories_left } else { &mut self.left.files };
        *left = left.checked_sub(1).ok_or(Limit::Files)?;
        let Some(path) = self.path_of(&name).map_err(|problem| problem.of(&name))? else {
            return self.discard(content);
        };
        if path.len() > MAX_PATH_BYTES {
            return Err(Limit::PathLength(MAX_PATH_BYTES).into());
        } else if path.split(|&byte| byte == b'/').count() > MAX_DEPTH {
            return Err(Limit::Depth(MAX_DEPTH).into());
        }
        match self.write(&path, kind, (mode, mtime), content) {
            Err(Failure::Entry(problem)) => Err(problem.of(&name)),
            Err(Failure::Other(fault)) => Err(fault),
            Ok(()) if is_directory => self.discard(content),
            Ok(()) if self.read(content, 1)? == 0 => Ok(()),
            Ok(()) => Err(damaged("an entry is longer than its header says")),
        }
    }

    /// Counts bytes against the limit, and notices if the import was stopped.
    pub fn count_bytes(&mut self, bytes: u64) -> Result<(), Fault> {
        self.left.bytes = self.left.bytes.checked_sub(bytes).ok_or(Limit::Bytes)?;
        if self.stop.is_cancelled() { Err(TreeErrorKind::Stopped.into()) } else { Ok(()) }
    }

    /// Gives the directories their modes and times.
    pub fn finish(mut self, label: &str) -> Result<Vec<Warning>, Fault> {
        self.pending.rewind()?;
        let mut pending = BufReader::new(self.pending.get_ref().try_clone()?);
        let (mut path, mut mode, mut mtime) = (Vec::new(), [0; 4], [0; 8]);
        while pending.read_until(0, &mut path)? > 0 {
            path.pop();
            pending.read_exact(&mut mode).and_then(|()| pending.read_exact(&mut mtime))?;
            self.count_bytes(0)?;
            self.enter(&path, false).map_err(|failure| match failure {
                Failure::Entry(problem) => problem.of(&path),
                Failure::Other(fault) => fault,
            })?;
            stamp(&self.current.1, u32::from_ne_bytes(mode), i64::from_ne_bytes(mtime))?;
            path.clear();
        }
        let message = "the archive closes this entry to its own owner, which only a privileged worker can keep; the owner may now read it";
        let shown = self.widened.map(|path| printable::path(tree::join(label.as_ref(), &path)));
        Ok(Vec::from_iter(shown.map(|path| Warning::new(WarningCode::ModeNotKept, message, path))))
    }

    /// The path below the top. `None` if `strip_components` leaves nothing of it.
    fn path_of(&self, name: &[u8]) -> Result<Option<Vec<u8>>, EntryProblem> {
        let names: Vec<_> =
            name.split(|&byte| byte == b'/').filter(|name| !name.is_empty()).collect();
        if name.starts_with(b"/") || names.contains(&&b".."[..]) {
            return Err(EntryProblem::LeavesTree);
        } else if name.contains(&0) || names.iter().any(|name| name.len() > MAX_NAME_BYTES) {
            return Err(EntryProblem::ImpossibleName);
        } else if self.strip_components > 0 && names.len() <= self.strip_components {
            return Ok(None);
        }
        // As in GNU tar, a leading `.` counts among the components that are stripped.
        let kept = names.into_iter().skip(self.strip_components).filter(|name| *name != b".");
        Ok(Some(kept.collect::<Vec<_>>().join(&b'/')))
    }

    fn write(
        &mut self,
        path: &[u8],
        kind: MemberKind,
        (mode, mtime): (u32, i64),
        content: &mut impl Read,
    ) -> Result<(), Failure> {
        match kind {
            MemberKind::Directory => {
                if !path.is_empty() {
                    self.make(path, |parent, name| {
                        match unix::mkdirat(parent, name, Mode::RWXU) {
                            Err(Errno::EXIST)
                                if unix::openat(parent, name, DIRECTORY, Mode::empty()).is_ok() =>
                            {
                                Ok(())
                            }
                            made => made,
                        }
                    })?;
                }
                let mode = self.readable(path, mode & 0o7777, 0o500);
                let record = [path, &[0], &mode.to_ne_bytes(), &mtime.to_ne_bytes()].concat();
                Ok(self.pending.write_all(&record)?)
            }
            MemberKind::File(layout) => {
                self.count_bytes(layout.size)?;
                let file = self
                    .make(path, |parent, name| unix::openat(parent, name, NEW_FILE, Mode::RUSR))?;
                let file = File::from(file);
                self.fill(&file, &layout, content)?;
                // Set-uid and set-gid never travel, and must not lie on this host either.
                Ok(stamp(&file, self.readable(path, mode & 0o1777, 0o400), mtime)?)
            }
            MemberKind::Symlink(target) => {
                if target.is_empty() || target.len() > MAX_PATH_BYTES || target.contains(&0) {
                    return Err(EntryProblem::ImpossibleName.into());
                }
                self.make(path, |parent, name| {
                    unix::symlinkat(&target, parent, name)?;
                    unix::utimensat(parent, name, &times(mtime), AtFlags::SYMLINK_NOFOLLOW)
                })
            }
            MemberKind::HardLink(target) => self.link(path, &target),
            // A FIFO stands for a device too. The walk then skips and counts it, as in any tree.
            MemberKind::Special => self.make(path, make_fifo),
        }
    }

    fn link(&mut self, path: &[u8], target: &[u8]) -> Result<(), Failure> {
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
    fn make<T>(
        &mut self,
        path: &[u8],
        create: impl Fn(&OwnedFd, &[u8]) -> Result<T, Errno>,
    ) -> Result<T, Failure> {
        let (directory, name) = split(path);
        self.enter(directory, true)?;
        let parent = &self.current.1;
        match create(parent, name) {
            _ if name.is_empty() => Err(EntryProblem::ReplacesDirectory.into()),
            Err(Errno::EXIST) => match unix::unlinkat(parent, name, AtFlags::empty()) {
                Err(Errno::ISDIR | Errno::PERM) => Err(EntryProblem::ReplacesDirectory.into()),
                removed => Ok(removed.and_then(|()| create(parent, name))?),
            },
            created => Ok(created?),
        }
    }

    /// Makes this directory the current one. No directory is ever removed, so it stays valid.
    fn enter(&mut self, path: &[u8], makes_missing: bool) -> Result<(), Failure> {
        if self.current.0 == path {
            return Ok(());
        }
        let mut directory = self.top.try_clone()?;
        for name in path.split(|&byte| byte == b'/').filter(|name| !name.is_empty()) {
            directory = match unix::openat(&directory, name, DIRECTORY, Mode::empty()) {
                Err(Errno::NOENT) if makes_missing => {
                    let left = self.directories_left.checked_sub(1);
                    self.directories_left = left.ok_or(Fault::from(Limit::Files))?;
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

    fn fill(&mut self, file: &File, layout: &Layout, content: &mut impl Read) -> Result<(), Fault> {
        let mut position = 0;
        for &(offset, length) in layout.extents.iter().filter(|(_, length)| *length > 0) {
            position = offset;
            while position < offset + length {
                match self.read(content, offset + length - position)? {
                    0 => return Err(ArchiveError::Cut.into()),
                    read => {
                        file.write_all_at(&self.buffer[..read], position)?;
                        position += read as u64;
                    }
                }
            }
        }
        Ok(if position < layout.size { file.set_len(layout.size) } else { Ok(()) }?)
    }

    fn discard(&mut self, content: &mut impl Read) -> Result<(), Fault> {
        while let read @ 1.. = self.read(content, u64::MAX)? {
            self.count_bytes(read as u64)?;
        }
        Ok(())
    }

    fn read(&mut self, content: &mut impl Read, at_most: u64) -> Result<usize, Fault> {
        self.count_bytes(0)?;
        let wanted = at_most.min(BUFFER_BYTES as u64) as usize;
        content.read(&mut self.buffer[..wanted]).map_err(unreadable)
    }

    /// The mode, with the bits that this process needs in order to read the entry again.
    fn readable(&mut self, path: &[u8], mode: u32, needed: u32) -> u32 {
        if self.may_read_anything || mode & needed == needed {
            return mode;
        }
        self.widened.get_or_insert_with(|| path.to_vec());
        mode | needed
    }
}

/// Why an entry was not written. A problem with the entry itself still lacks the entry's name.
enum Failure {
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

/// A path's directory, and its last name.
fn split(path: &[u8]) -> (&[u8], &[u8]) {
    let slash = path.iter().rposition(|&byte| byte == b'/');
    slash.map_or((&[], path), |at| (&path[..at], &path[at + 1..]))
}

fn permissions(mode: u32) -> Mode {
    Mode::from_raw_mode(mode as _)
}

fn times(mtime: i64) -> Timestamps {
    let time = Timespec { tv_sec: mtime.max(0), tv_nsec: 0 };
    Timestamps { last_access: time, last_modification: time }
}

fn stamp(entry: &impl std::os::fd::AsFd, mode: u32, mtime: i64) -> io::Result<()> {
    unix::futimens(entry, &times(mtime))?;
    Ok(unix::fchmod(entry, permissions(mode))?)
}

#[cfg(target_os = "linux")]
fn make_fifo(parent: &OwnedFd, name: &[u8]) -> Result<(), Errno> {
    unix::mknodat(parent, name, unix::FileType::Fifo, Mode::empty(), 0)
}

#[cfg(not(target_os = "linux"))]
fn make_fifo(_: &OwnedFd, _: &[u8]) -> Result<(), Errno> {
    Err(Errno::NOTSUP)
}
