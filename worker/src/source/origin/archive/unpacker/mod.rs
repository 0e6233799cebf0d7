//! Writes the entries of an archive below one directory. Each is reached from its parent's
//! descriptor and no symlink is followed, so no entry can lead outside.

mod place;

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write},
    os::{fd::OwnedFd, unix::fs::FileExt},
};

use longshore_messages::{SkipReason, SkippedPath, Warning, WarningCode};
use rustix::{
    fs::{self as unix, AtFlags, Mode, OFlags},
    io::Errno,
};
use tokio_util::sync::CancellationToken;

use self::place::{Failure, make_fifo, permissions, stamp, times};
use super::{
    ArchiveError, BUFFER_BYTES, Fault,
    error::{EntryProblem, damaged, unreadable},
    sparse::Layout,
};
use crate::{
    printable,
    source::{
        cache::{Findings, InUse, Meter, Skipped, Space},
        origin::SKIPPED_SAMPLE,
        tree::{self, Limit, Limits, MAX_DEPTH, MAX_PATH_BYTES, TreeErrorKind},
    },
};

const MAX_NAME_BYTES: usize = 255;
/// About what an entry takes of the disk, apart from its content.
const ENTRY: Space = Space { bytes: 4096, inodes: 1 };
const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
const NEW_FILE: OFlags =
    OFlags::WRONLY.union(OFlags::CREATE).union(OFlags::EXCL).union(OFlags::CLOEXEC);

/// An entry of an archive, in any format.
pub struct Member {
    pub name: Vec<u8>,
    pub kind: MemberKind,
    pub mode: u32,
    pub mtime: i64,
}

pub enum MemberKind {
    Directory,
    File(Layout),
    Symlink(Vec<u8>),
    HardLink(Vec<u8>),
    /// A FIFO or a device.
    Special,
}

pub(super) struct Unpacker<'a> {
    label: &'a str,
    top: OwnedFd,
    /// The directory that was opened last, with its path. Most entries follow their siblings.
    current: (Vec<u8>, OwnedFd),
    strip_components: usize,
    /// What is left of the limits.
    left: Limits,
    directories_left: u64,
    meter: Meter,
    /// The holes in its files so far. They take no room here, but a copy writes them out.
    hole_bytes: u64,
    stripped: Skipped,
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
        scratch: &InUse,
        label: &'a str,
        strip_components: u32,
        limits: Limits,
        stop: &'a CancellationToken,
    ) -> io::Result<Self> {
        let pending = BufWriter::new(tempfile::tempfile_in(scratch.path())?);
        let top = &scratch.content();
        unix::mkdir(top, Mode::empty())?;
        let may_read_anything = fs::read_dir(top).is_ok();
        unix::chmod(top, permissions(0o755))?;
        let top = unix::open(top, DIRECTORY, Mode::empty())?;
        Ok(Self {
            current: (Vec::new(), top.try_clone()?),
            label,
            top,
            strip_components: strip_components as usize,
            left: limits,
            // The top is not one of the directories that the limit counts.
            directories_left: limits.files.saturating_add(1 + u64::from(strip_components)),
            meter: Meter::new(scratch.cache()),
            hole_bytes: 0,
            stripped: Skipped::default(),
            pending,
            may_read_anything,
            widened: None,
            buffer: vec![0; BUFFER_BYTES],
            stop,
        })
    }

    /// Refuses at once an archive whose index declares more than can be taken.
    pub fn expect(&self, entries: u64, bytes: u64) -> Result<(), Fault> {
        if bytes > self.left.bytes {
            return Err(Limit::Bytes.into());
        } else if entries > self.left.files.saturating_add(self.directories_left) {
            return Err(Limit::Files.into());
        }
        Ok(self.meter.expect(Space { bytes, inodes: entries })?)
    }

    /// Writes one entry, and reads `content` to its end.
    pub fn add(&mut self, member: Member, content: &mut impl Read) -> Result<(), Fault> {
        let Member { name, kind, mode, mtime } = member;
        let is_directory = matches!(kind, MemberKind::Directory);
        let left = if is_directory { &mut self.directories_left } else { &mut self.left.files };
        *left = left.checked_sub(1).ok_or(Limit::Files)?;
        let Some(path) = self.path_of(&name).map_err(|problem| problem.of(&name))? else {
            if !is_directory {
                self.note_stripped(&name);
            }
            return self.discard(content);
        };
        if path.len() > MAX_PATH_BYTES {
            return Err(Limit::PathLength(MAX_PATH_BYTES).into());
        } else if path.split(|&byte| byte == b'/').count() > MAX_DEPTH {
            return Err(Limit::Depth(MAX_DEPTH).into());
        }
        self.meter.take(ENTRY)?;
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
    pub fn finish(mut self) -> Result<Findings, Fault> {
        self.pending.rewind()?;
        let mut pending = BufReader::new(self.pending.get_ref().try_clone()?);
        let (mut path, mut mode, mut mtime) = (Vec::new(), [0; 4], [0; 8]);
        while pending.read_until(0, &mut path)? > 0 {
            path.pop();
            pending.read_exact(&mut mode).and_then(|()| pending.read_exact(&mut mtime))?;
            self.count_bytes(0)?;
            match self.enter(&path, false) {
                Ok(()) => {
                    stamp(&self.current.1, u32::from_ne_bytes(mode), i64::from_ne_bytes(mtime))?
                }
                // A later entry has taken its place.
                Err(Failure::Entry(_)) => {}
                Err(Failure::Other(fault)) => return Err(fault),
            }
            path.clear();
        }
        let message = "the archive closes this entry to its own owner, who may now read it, and enter it if it is a directory; so it is with any others like it";
        let warning = |path| Warning::new(WarningCode::ModeNotKept, message, self.shown(path));
        let warnings = Vec::from_iter(self.widened.as_deref().map(warning));
        Ok(Findings { warnings, skipped: self.stripped })
    }

    fn shown(&self, path: &[u8]) -> String {
        printable::path(tree::join(self.label.as_ref(), path))
    }

    fn note_stripped(&mut self, name: &[u8]) {
        self.stripped.count += 1;
        if self.stripped.sample.len() < SKIPPED_SAMPLE {
            let names =
                name.split(|&byte| byte == b'/').filter(|name| !matches!(name, [] | [b'.']));
            let mut path = names.collect::<Vec<_>>().join(&b'/');
            path.truncate(MAX_PATH_BYTES);
            self.stripped.sample.push(SkippedPath::new(self.shown(&path), SkipReason::Stripped));
        }
    }

    /// The path below the top. `None` if `strip_components` leaves nothing of it. As in every
    /// tar and unzip, an absolute name starts at the top.
    fn path_of(&self, name: &[u8]) -> Result<Option<Vec<u8>>, EntryProblem> {
        let names: Vec<_> =
            name.split(|&byte| byte == b'/').filter(|name| !name.is_empty()).collect();
        if names.contains(&&b".."[..]) {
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
                let mode = self.widen(path, mode & 0o7777, 0o500);
                let record = [path, &[0], &mode.to_ne_bytes(), &mtime.to_ne_bytes()].concat();
                Ok(self.pending.write_all(&record)?)
            }
            MemberKind::File(layout) => {
                self.admit(&layout)?;
                let file = self
                    .make(path, |parent, name| unix::openat(parent, name, NEW_FILE, Mode::RUSR))?;
                let file = File::from(file);
                self.fill(&file, &layout, content)?;
                // This process has to read the file again.
                let needed = if self.may_read_anything { 0 } else { 0o400 };
                // Set-uid and set-gid never travel, and must not lie on this host either.
                Ok(stamp(&file, self.widen(path, mode & 0o1777, needed), mtime)?)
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

    /// Refuses a file by the size that it declares, before any of it is written.
    fn admit(&mut self, layout: &Layout) -> Result<(), Fault> {
        self.count_bytes(layout.size)?;
        self.meter.expect(Space::of_bytes(layout.size.saturating_add(self.hole_bytes)))?;
        self.hole_bytes +=
            layout.size - layout.extents.iter().map(|(_, length)| length).sum::<u64>();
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
                        self.meter.take(Space::of_bytes(read as u64))?;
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

    /// The mode with the `needed` bits.
    fn widen(&mut self, path: &[u8], mode: u32, needed: u32) -> u32 {
        if mode & needed == needed {
            return mode;
        }
        self.widened.get_or_insert_with(|| path.to_vec());
        mode | needed
    }
}
