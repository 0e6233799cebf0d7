//! The walk. Every entry is reached from its parent's descriptor and no symlink is followed, so
//! nothing that happens to the tree meanwhile can lead it outside.

use std::{
    ffi::CStr,
    os::fd::{AsFd, BorrowedFd},
};

use longshore_messages::{SkipReason, Symlinks, Unreadable};
use rustix::{
    fs::{AtFlags, FileType, OFlags},
    io::Errno,
};
use tokio_util::sync::CancellationToken;

use super::{
    Limits, Share, Stat, Tally, Top, Tree, TreeError, TreeErrorKind,
    change_times::ChangeTimes,
    content::{Content, EntryPath},
    fingerprint, git,
    listing::{Listing, ListingError},
    roots::open_in,
    select::{GitStatus, Selection},
    share, uploaded,
};

/// Each level holds descriptors, a batch of names and some stack.
pub const MAX_DEPTH: usize = 256;
/// No unpacker can name a longer path.
pub const MAX_PATH_BYTES: usize = 4095;

/// One pass over a tree.
pub struct Walk<'a> {
    pub tree: &'a Tree,
    pub limits: Limits,
    /// Whether files are opened. A pass that only counts is much quicker without.
    pub opens_files: bool,
    pub share: Share,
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
    /// The job's `exclude` matches it.
    Excluded,
    /// Git ignores it.
    Ignored,
    Skipped(SkipReason),
}

#[derive(PartialEq)]
pub enum Flow {
    Continue,
    /// This answer to [`Step::Enter`] keeps the walk out of the directory.
    Prune,
}

impl<'a> Walk<'a> {
    /// A pass over the whole tree that opens no files.
    pub fn counting(tree: &'a Tree, limits: Limits, stop: &'a CancellationToken) -> Self {
        Self { tree, limits, opens_files: false, share: Share::WHOLE, stop }
    }

    /// Shows `visit` every entry, a directory before its content, in no set order.
    pub fn run<E: From<TreeError>>(
        &self,
        visit: impl FnMut(&[u8], Step<'_>) -> Result<Flow, E>,
    ) -> Result<Tally, E> {
        self.pass(self.opens_files && self.tree.rules.takes_fingerprint, Order::Any, visit)
    }

    /// The same, with each directory's names in the order of their bytes. It holds them all in memory.
    pub fn run_in_order<E: From<TreeError>>(
        &self,
        visit: impl FnMut(&[u8], Step<'_>) -> Result<Flow, E>,
    ) -> Result<Tally, E> {
        self.pass(false, Order::ByName, visit)
    }

    /// The tally alone. It has the fingerprint even if the walk does not open every file.
    pub(super) fn tally(&self) -> Result<Tally, TreeError> {
        self.pass(self.tree.rules.takes_fingerprint, Order::Any, |_, _| Ok(Flow::Continue))
    }

    fn pass<E: From<TreeError>>(
        &self,
        takes_fingerprint: bool,
        order: Order,
        visit: impl FnMut(&[u8], Step<'_>) -> Result<Flow, E>,
    ) -> Result<Tally, E> {
        let top = match &self.tree.top {
            Top::Here(top) => top.as_fd(),
            Top::Uploaded(tree) => return uploaded::pass(self, tree, visit),
        };
        let mut walker = Walker {
            order,
            walk: self,
            visit,
            selection: Selection::new(self.tree),
            path: Vec::new(),
            tally: Tally::default(),
            takes_fingerprint,
            change_times: ChangeTimes::default(),
        };

        if self.tree.is_directory {
            if self.tree.is_git_directory() {
                walker.tally.note_git_directory(b"");
            }
            let listing = Listing::open(&top).map_err(|error| walker.here().io_error(error))?;
            walker.directory(top, listing, GitStatus::Ordinary, 0)?;
        } else {
            walker.open_file(top)?;
        }
        Ok(walker.tally)
    }

    /// The kind of the entry that the tree selects at `wanted`, or of a symlink on the way there.
    pub fn kind_at(&self, wanted: &[u8]) -> Result<Option<FileType>, TreeError> {
        let mut found = None;
        self.run::<TreeError>(|path, step| {
            let leads_there = path.is_empty()
                || wanted.strip_prefix(path).is_some_and(|rest| rest.starts_with(b"/"));
            match step {
                Step::Enter(stat) | Step::File(stat, _) if path == wanted => {
                    found = Some(stat.kind)
                }
                Step::Symlink(stat, _) if path == wanted || leads_there => found = Some(stat.kind),
                _ => {}
            }
            Ok(if leads_there { Flow::Continue } else { Flow::Prune })
        })?;
        Ok(found)
    }
}

#[derive(Clone, Copy)]
enum Order {
    Any,
    ByName,
}

struct Walker<'a, V> {
    walk: &'a Walk<'a>,
    order: Order,
    visit: V,
    selection: Selection<'a>,
    path: Vec<u8>,
    tally: Tally,
    takes_fingerprint: bool,
    change_times: ChangeTimes,
}

impl<E: From<TreeError>, V: FnMut(&[u8], Step<'_>) -> Result<Flow, E>> Walker<'_, V> {
    fn here(&self) -> EntryPath<'_> {
        EntryPath(self.walk.tree, &self.path)
    }

    fn show(&mut self, step: Step<'_>) -> Result<Flow, E> {
        self.tally.check(self.walk.limits, self.walk.tree)?;
        (self.visit)(&self.path, step)
    }

    fn note_state(&mut self, stat: Stat, content: &[u8]) {
        if self.takes_fingerprint {
            self.tally.fingerprint.note(&self.path, stat, content);
        }
    }

    fn needs_digest(&self, stat: Stat) -> bool {
        self.takes_fingerprint && !self.change_times.vouch_for(stat)
    }

    fn directory(
        &mut self,
        directory: BorrowedFd<'_>,
        mut listing: Listing<'_>,
        git_status: GitStatus,
        depth: usize,
    ) -> Result<(), E> {
        // Read the names first: the visitor may block, and a change meanwhile would spoil the listing.
        match self.order {
            Order::Any => listing.read_batch(),
            Order::ByName => listing.read_all_in_order(),
        }
        .map_err(|error| self.listing_error(error))?;
        if self.show(Step::Enter(listing.stat()))? == Flow::Prune {
            return Ok(());
        }
        self.selection.enter(&self.path, directory, git_status)?;
        let (own_len, own_hash) = (self.path.len(), share::hash(&self.path));
        self.tally.note_directory(own_hash, listing.stat());
        let is_mine = self.walk.share.has_content_of(own_hash);
        if is_mine {
            self.note_state(listing.stat(), b"");
        }
        while let Some((name, kind)) = listing.next().map_err(|error| self.listing_error(error))? {
            if self.walk.stop.is_cancelled() {
                return Err(self.here().error(TreeErrorKind::Stopped).into());
            }
            if own_len > 0 {
                self.path.push(b'/');
            }
            self.path.extend_from_slice(name.to_bytes());
            if is_mine {
                self.entry(directory, &name, kind, depth + 1)?;
            } else {
                self.pass_through(directory, &name, kind, depth + 1)?;
            }
            self.path.truncate(own_len);
        }
        self.selection.leave();
        self.show(Step::Leave(listing.stat())).map(drop)
    }

    /// Handles an entry of another walk's share. If it is a directory, it may lead to this share.
    fn pass_through(
        &mut self,
        parent: BorrowedFd<'_>,
        name: &CStr,
        kind: FileType,
        depth: usize,
    ) -> Result<(), E> {
        if self.kind_of(parent, name, kind)?.is_dir()
            && !self.selection.excludes(&self.path, true)
            && let Some(git_status) = self.selection.git_status(&self.path, true)?
            && self.here().check_length(depth).is_ok()
        {
            let entered = open_in(parent, name, OFlags::DIRECTORY).and_then(|directory| {
                Ok(self.directory(directory.as_fd(), Listing::open(&directory)?, git_status, depth))
            });
            return entered.unwrap_or_else(|error| match error {
                // The other walk reports it, or counts it as skipped.
                Errno::ACCESS | Errno::PERM => Ok(()),
                _ => Err(self.here().io_error(error).into()),
            });
        }
        Ok(())
    }

    /// Some file systems leave the kind out of their listings.
    fn kind_of(
        &self,
        parent: BorrowedFd<'_>,
        name: &CStr,
        listed: FileType,
    ) -> Result<FileType, TreeError> {
        match listed {
            FileType::Unknown => lstat(parent, name)
                .map(|stat| stat.kind)
                .map_err(|error| self.here().io_error(error)),
            known => Ok(known),
        }
    }

    fn entry(
        &mut self,
        parent: BorrowedFd<'_>,
        name: &CStr,
        kind: FileType,
        depth: usize,
    ) -> Result<(), E> {
        let kind = self.kind_of(parent, name, kind)?;
        if self.selection.excludes(&self.path, kind.is_dir()) {
            return self.leave_out(Omission::Excluded);
        }
        let Some(git_status) = self.selection.git_status(&self.path, kind.is_dir())? else {
            return self.leave_out(Omission::Ignored);
        };
        self.here().check_length(depth)?;
        let tree = self.walk.tree;
        if name == c".git" && git::depends_on_outside(tree, &self.path) {
            self.tally.note_outside_repository(&tree.shown_path(&self.path));
        }
        if name == c".git" && kind.is_dir() {
            self.tally.note_git_directory(&self.path);
        }
        let done = match kind {
            FileType::Directory => open_in(parent, name, OFlags::DIRECTORY).and_then(|directory| {
                let listing = Listing::open(&directory)?;
                self.tally.directories += 1;
                Ok(self.directory(directory.as_fd(), listing, git_status, depth))
            }),
            FileType::RegularFile if self.walk.opens_files => {
                open_in(parent, name, OFlags::empty()).map(|file| self.open_file(file.as_fd()))
            }
            FileType::RegularFile => lstat(parent, name).and_then(|stat| {
                if stat.kind.is_file() && self.needs_digest(stat) {
                    open_in(parent, name, OFlags::empty()).map(|file| self.open_file(file.as_fd()))
                } else {
                    Ok(self.file(stat, None))
                }
            }),
            FileType::Symlink if tree.rules.symlinks == Symlinks::Skip => {
                Ok(self.skip(SkipReason::Symlink))
            }
            FileType::Symlink => lstat(parent, name).and_then(|stat| {
                let target = rustix::fs::readlinkat(parent, name, Vec::new())?;
                self.note_state(stat, target.to_bytes());
                self.tally.note_symlink(depth - 1, target.to_bytes());
                Ok(self.show(Step::Symlink(stat, target.to_bytes())).map(drop))
            }),
            _ => Ok(self.skip(SkipReason::SpecialFile)),
        };
        // The outer error comes from opening this entry. Only such an error may be skipped.
        done.unwrap_or_else(|error| match error {
            Errno::ACCESS | Errno::PERM if tree.rules.unreadable == Unreadable::Skip => {
                self.skip(SkipReason::Unreadable)
            }
            _ => Err(self.here().io_error(error).into()),
        })
    }

    fn open_file(&mut self, file: BorrowedFd<'_>) -> Result<(), E> {
        let stat = rustix::fs::fstat(file).map_err(|error| self.here().io_error(error))?;
        let stat = Stat::from(stat);
        if self.takes_fingerprint {
            self.change_times.learn(file, stat);
        }
        self.file(Stat { mode: self.walk.tree.mode.unwrap_or(stat.mode), ..stat }, Some(file))
    }

    fn file(&mut self, stat: Stat, file: Option<BorrowedFd<'_>>) -> Result<(), E> {
        if !stat.kind.is_file() {
            return Err(self.here().changed().into());
        }
        self.tally.note_file(stat);
        self.tally.check(self.walk.limits, self.walk.tree)?;
        let path = EntryPath(self.walk.tree, &self.path);
        let content = file.map(|file| Content::new(file, stat, path));
        (self.visit)(&self.path, Step::File(stat, content))?;
        // The digest comes last, so that it shows a change that the visitor may have read.
        match file.filter(|_| self.needs_digest(stat)) {
            Some(file) => {
                let digest = fingerprint::digest(Content::new(file, stat, path), self.walk.stop)?;
                self.note_state(stat, &digest);
            }
            None => self.note_state(stat, b""),
        }
        Ok(())
    }

    fn skip(&mut self, reason: SkipReason) -> Result<(), E> {
        self.leave_out(Omission::Skipped(reason))
    }

    fn leave_out(&mut self, why: Omission) -> Result<(), E> {
        match &why {
            Omission::Excluded | Omission::Ignored => self.tally.excluded += 1,
            Omission::Skipped(reason) => {
                self.tally.skip(&self.walk.tree.shown_path(&self.path), reason.clone())
            }
        }
        self.show(Step::LeftOut(why)).map(drop)
    }

    fn listing_error(&self, error: ListingError) -> TreeError {
        match error {
            ListingError::Changed => self.here().changed(),
            ListingError::Io(error) => self.here().io_error(error),
        }
    }
}

fn lstat(parent: BorrowedFd<'_>, name: &CStr) -> Result<Stat, Errno> {
    rustix::fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW).map(Stat::from)
}
