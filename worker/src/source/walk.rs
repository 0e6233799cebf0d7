//! The walk. Every entry is reached from its parent's descriptor and no symlink is followed, so
//! nothing that happens to the tree meanwhile can lead it outside.

use std::{
    ffi::CStr,
    os::fd::{AsFd, BorrowedFd},
};

use longshore_messages::{ErrorCode, SkipReason, Symlinks, Unreadable};
use rustix::{
    fs::{AtFlags, FileType, OFlags},
    io::Errno,
};
use tokio_util::sync::CancellationToken;

use super::{
    Limits, Stat, Tally, Tree, git,
    listing::{Listing, ListingError},
    roots::open_in,
    select::{Selection, Standing},
};
use crate::failure::Failure;

/// Each level holds descriptors, a batch of names and some stack.
const MAX_DEPTH: usize = 256;
/// No unpacker can name a longer path.
const MAX_PATH_BYTES: usize = 4095;

/// One pass over a tree.
pub struct Walk<'a> {
    pub tree: &'a Tree,
    pub limits: Limits,
    /// Whether files are opened. A pass that only counts is much quicker without.
    pub opens_files: bool,
    pub stop: &'a CancellationToken,
}

/// What a visitor is shown, with the entry's path from the top. The top's own path is empty.
pub enum Step<'a> {
    Enter(Stat),
    Leave(Stat),
    File(Stat, Option<Content<'a>>),
    Symlink(Stat, &'a [u8]),
    LeftOut(Omission),
}

pub enum Omission {
    /// By the job's `exclude`.
    Excluded,
    /// By git's rules.
    Ignored,
    Skipped(SkipReason),
}

#[derive(PartialEq)]
pub enum Flow {
    Continue,
    /// As the answer to [`Step::Enter`]: do not go in.
    Prune,
}

/// An open file, which yields exactly the bytes that its [`Stat`] announced, or fails.
pub struct Content<'a> {
    file: BorrowedFd<'a>,
    opened_as: Stat,
    position: u64,
    place: Place<'a>,
}

impl Content<'_> {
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
struct Place<'a>(&'a Tree, &'a [u8]);

impl Place<'_> {
    fn blame(self, code: ErrorCode, rest: impl AsRef<str>) -> Failure {
        Failure::at(code, self.0.host_path(self.1), rest)
    }

    fn changed(self) -> Failure {
        let rest =
            "changed while it was read; stop what writes to it, exclude it, or import a snapshot";
        self.blame(ErrorCode::SourceChanged, rest)
    }

    fn failure(self, error: Errno) -> Failure {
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

impl Walk<'_> {
    /// Shows `visit` every entry, a directory before its content, in no set order.
    pub fn run(
        &self,
        visit: impl FnMut(&[u8], Step<'_>) -> Result<Flow, Failure>,
    ) -> Result<Tally, Failure> {
        let selection = Selection::new(self.tree);
        let mut walker =
            Walker { walk: self, visit, selection, path: Vec::new(), tally: Tally::default() };
        let top = self.tree.top.as_fd();
        if self.tree.is_directory {
            let listing = Listing::open(&top).map_err(|error| walker.place().failure(error))?;
            walker.directory(top, listing, Standing::Ordinary, 0)?;
        } else {
            walker.open_file(top)?;
        }
        Ok(walker.tally)
    }

    /// Whether the tree selects an entry at `wanted`.
    pub fn reaches(&self, wanted: &[u8]) -> Result<bool, Failure> {
        let mut reached = false;
        self.run(|path, step| {
            reached |= path == wanted && !matches!(step, Step::LeftOut(_));
            let leads_there = path.is_empty()
                || wanted.strip_prefix(path).is_some_and(|rest| rest.starts_with(b"/"));
            Ok(if leads_there { Flow::Continue } else { Flow::Prune })
        })?;
        Ok(reached)
    }
}

struct Walker<'a, V> {
    walk: &'a Walk<'a>,
    visit: V,
    selection: Selection<'a>,
    path: Vec<u8>,
    tally: Tally,
}

impl<V: FnMut(&[u8], Step<'_>) -> Result<Flow, Failure>> Walker<'_, V> {
    fn place(&self) -> Place<'_> {
        Place(self.walk.tree, &self.path)
    }

    fn show(&mut self, step: Step<'_>) -> Result<Flow, Failure> {
        self.tally.check(self.walk.limits, &self.walk.tree.source)?;
        (self.visit)(&self.path, step)
    }

    fn directory(
        &mut self,
        directory: BorrowedFd<'_>,
        mut listing: Listing<'_>,
        standing: Standing,
        depth: usize,
    ) -> Result<(), Failure> {
        // Before the visitor, who may keep us waiting.
        listing.read_batch().map_err(|error| self.listing_failure(error))?;
        if self.show(Step::Enter(listing.stat()))? == Flow::Prune {
            return Ok(());
        }
        self.selection.enter(&self.path, directory, standing)?;
        let own_len = self.path.len();
        while let Some((name, kind)) =
            listing.next().map_err(|error| self.listing_failure(error))?
        {
            if self.walk.stop.is_cancelled() {
                return Err(Failure::new(ErrorCode::Cancelled, "the import was stopped"));
            }
            if own_len > 0 {
                self.path.push(b'/');
            }
            self.path.extend_from_slice(name.to_bytes());
            self.entry(directory, &name, kind, depth + 1)?;
            self.path.truncate(own_len);
        }
        self.selection.leave();
        self.show(Step::Leave(listing.stat())).map(drop)
    }

    fn entry(
        &mut self,
        parent: BorrowedFd<'_>,
        name: &CStr,
        kind: FileType,
        depth: usize,
    ) -> Result<(), Failure> {
        let lstat = || rustix::fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW).map(Stat::from);
        let kind = match kind {
            FileType::Unknown => lstat().map_err(|error| self.place().failure(error))?.kind,
            known => known,
        };
        if self.selection.excludes(&self.path, kind.is_dir()) {
            return self.leave_out(Omission::Excluded);
        }
        let Some(standing) = self.selection.standing(&self.path, kind.is_dir())? else {
            return self.leave_out(Omission::Ignored);
        };
        self.check_length(depth)?;
        let tree = self.walk.tree;
        if name == c".git" && git::depends_on_outside(tree, &self.path) {
            self.tally.note_outside_repository(&tree.host_path(&self.path));
        }
        let done = match kind {
            FileType::Directory => open_in(parent, name, OFlags::DIRECTORY).and_then(|directory| {
                let listing = Listing::open(&directory)?;
                self.tally.directories += 1;
                Ok(self.directory(directory.as_fd(), listing, standing, depth))
            }),
            FileType::RegularFile if self.walk.opens_files => {
                open_in(parent, name, OFlags::empty()).map(|file| self.open_file(file.as_fd()))
            }
            FileType::RegularFile => lstat().map(|stat| self.file(stat, None)),
            FileType::Symlink if tree.source.symlinks == Symlinks::Skip => {
                Ok(self.skip(SkipReason::Symlink))
            }
            FileType::Symlink => lstat().and_then(|stat| {
                let target = rustix::fs::readlinkat(parent, name, Vec::new())?;
                self.tally.symlinks += 1;
                Ok(self.show(Step::Symlink(stat, target.to_bytes())).map(drop))
            }),
            _ => Ok(self.skip(SkipReason::SpecialFile)),
        };
        // The outer error is about getting at this entry, the only kind that may be skipped.
        done.unwrap_or_else(|error| match error {
            Errno::ACCESS | Errno::PERM if tree.source.unreadable == Unreadable::Skip => {
                self.skip(SkipReason::Unreadable)
            }
            _ => Err(self.place().failure(error)),
        })
    }

    fn open_file(&mut self, file: BorrowedFd<'_>) -> Result<(), Failure> {
        let stat = rustix::fs::fstat(file).map_err(|error| self.place().failure(error))?;
        self.file(stat.into(), Some(file))
    }

    fn file(&mut self, stat: Stat, file: Option<BorrowedFd<'_>>) -> Result<(), Failure> {
        if !stat.kind.is_file() {
            return Err(self.place().changed());
        }
        self.tally.files += 1;
        self.tally.bytes = self.tally.bytes.saturating_add(stat.size);
        self.tally.check(self.walk.limits, &self.walk.tree.source)?;
        let place = Place(self.walk.tree, &self.path);
        let content = file.map(|file| Content { file, opened_as: stat, position: 0, place });
        (self.visit)(&self.path, Step::File(stat, content)).map(drop)
    }

    fn skip(&mut self, reason: SkipReason) -> Result<(), Failure> {
        self.leave_out(Omission::Skipped(reason))
    }

    fn leave_out(&mut self, why: Omission) -> Result<(), Failure> {
        match &why {
            Omission::Excluded | Omission::Ignored => self.tally.excluded += 1,
            Omission::Skipped(reason) => {
                self.tally.skip(&self.walk.tree.host_path(&self.path), reason.clone())
            }
        }
        self.show(Step::LeftOut(why)).map(drop)
    }

    fn check_length(&self, depth: usize) -> Result<(), Failure> {
        let rest = if depth > MAX_DEPTH {
            format!(
                "lies more than {MAX_DEPTH} levels deep; exclude it, or import it as a source of its own"
            )
        } else if self.walk.tree.source.dest.len() + 1 + self.path.len() > MAX_PATH_BYTES {
            format!(
                "would have a path of more than {MAX_PATH_BYTES} bytes in the container; exclude it"
            )
        } else {
            return Ok(());
        };
        Err(self.place().blame(ErrorCode::LimitExceeded, rest))
    }

    fn listing_failure(&self, error: ListingError) -> Failure {
        match error {
            ListingError::Changed => self.place().changed(),
            ListingError::Io(error) => self.place().failure(error),
        }
    }
}
