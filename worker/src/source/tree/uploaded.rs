//! The walk over a tree that lies in the pieces of an upload. It shows and counts what the walk over
//! the producer's own directory would.
//!
//! The listing is checked on the way. Its names must ascend, so none can come twice and lead a write
//! through a symlink.

use std::io::{self, Cursor, Read};

use longshore_messages::{ListedEntry, SkipReason, Symlinks, UploadedTree};
use percent_encoding::percent_decode_str;
use rustix::fs::FileType;

use super::{
    Content, Flow, MAX_PATH_BYTES, Omission, Stat, Step, Tally, TreeError, TreeErrorKind, Walk,
    content::EntryPath, git, is_name, share,
};
use crate::source::upload::{Pieces, Stream};

pub(super) struct Uploaded {
    pub pieces: Pieces,
    pub listed: UploadedTree,
}

impl Uploaded {
    pub fn top(&self) -> io::Result<Stat> {
        let first = self.pieces.lines(&self.listed.listing).next().transpose()?;
        first
            .and_then(|entry| stat_of(&entry))
            .filter(|stat| !stat.kind.is_symlink())
            .ok_or_else(malformed)
    }
}

struct Walker<'a, V> {
    walk: &'a Walk<'a>,
    visit: V,
    entries: Box<dyn Iterator<Item = io::Result<ListedEntry>>>,
    content: Stream,
    path: Vec<u8>,
    tally: Tally,
}

/// How much a walk has to do with an entry.
#[derive(Clone, Copy, PartialEq)]
enum Concern {
    Own,
    /// It is in another walk's share, but a directory may lead to this one's.
    Others,
    None,
}

pub(super) fn pass<E: From<TreeError>>(
    walk: &Walk<'_>,
    Uploaded { pieces, listed }: &Uploaded,
    visit: impl FnMut(&[u8], Step<'_>) -> Result<Flow, E>,
) -> Result<Tally, E> {
    let mut walker = Walker {
        walk,
        visit,
        entries: Box::new(pieces.lines(&listed.listing)),
        content: pieces.content(listed),
        path: Vec::new(),
        tally: Tally::default(),
    };
    if walk.share.has_directory(b"") {
        walker.tally.excluded = listed.excluded.min(u32::MAX.into());
    }
    if walk.tree.is_git_directory() {
        walker.tally.note_git_directory(b"");
    }
    let top = walker.next()?;
    walker.take(top, Concern::Own, 0)?;
    match walker.content.is_at_end() {
        Ok(true) if walker.entries.next().is_none() => Ok(walker.tally),
        ended => Err(walker.error(ended.err().unwrap_or_else(malformed)).into()),
    }
}

impl<E: From<TreeError>, V: FnMut(&[u8], Step<'_>) -> Result<Flow, E>> Walker<'_, V> {
    fn error(&self, error: io::Error) -> TreeError {
        TreeError::of_upload(self.walk.tree.shown_path(&self.path), error)
    }

    fn next(&mut self) -> Result<ListedEntry, TreeError> {
        if self.walk.stop.is_cancelled() {
            return Err(EntryPath(self.walk.tree, &self.path).error(TreeErrorKind::Stopped));
        }
        self.entries.next().unwrap_or_else(|| Err(malformed())).map_err(|error| self.error(error))
    }

    fn show(&mut self, step: Step<'_>) -> Result<Flow, E> {
        self.tally.check(self.walk.limits, self.walk.tree)?;
        (self.visit)(&self.path, step)
    }

    fn directory(&mut self, stat: Stat, concern: Concern, depth: usize) -> Result<(), E> {
        let is_entered =
            concern != Concern::None && self.show(Step::Enter(stat))? == Flow::Continue;
        let (own_len, own_hash) = (self.path.len(), share::hash(&self.path));
        let concern = match is_entered {
            true if self.walk.share.has_content_of(own_hash) => Concern::Own,
            true => Concern::Others,
            false => Concern::None,
        };
        if is_entered {
            self.tally.note_directory(own_hash, stat);
        }
        let mut last_name = Vec::new();
        loop {
            let entry = self.next()?;
            let Some(name) = name_of(&entry) else { break };
            if !is_name(&name) || name <= last_name {
                return Err(self.error(malformed()).into());
            }
            if own_len > 0 {
                self.path.push(b'/');
            }
            self.path.extend_from_slice(&name);
            self.select(entry, concern, depth + 1)?;
            self.path.truncate(own_len);
            last_name = name;
        }
        if is_entered { self.show(Step::Leave(stat)).map(drop) } else { Ok(()) }
    }

    /// A producer need not know the syntax of `exclude`, so that is applied here too.
    fn select(&mut self, entry: ListedEntry, mut concern: Concern, depth: usize) -> Result<(), E> {
        let is_directory = matches!(entry, ListedEntry::Enter { .. });
        if concern != Concern::None
            && self.walk.tree.rules.excludes.matches(&self.path, is_directory)
        {
            if concern == Concern::Own {
                self.tally.excluded += 1;
                self.show(Step::LeftOut(Omission::Excluded))?;
            }
            concern = Concern::None;
        }
        EntryPath(self.walk.tree, &self.path).check_length(depth)?;
        if concern == Concern::Own && is_directory {
            self.tally.directories += 1;
            if git::is_dot_git(&self.path) {
                self.tally.note_git_directory(&self.path);
            }
        }
        self.take(entry, concern, depth)
    }

    fn take(&mut self, entry: ListedEntry, concern: Concern, depth: usize) -> Result<(), E> {
        match (stat_of(&entry), entry) {
            (Some(stat), ListedEntry::Enter { .. }) => self.directory(stat, concern, depth),
            (Some(stat), ListedEntry::File { .. }) => {
                let end = self.content.position.saturating_add(stat.size);
                if concern == Concern::Own {
                    self.file(stat)?;
                }
                self.content.position = end;
                Ok(())
            }
            _ if concern != Concern::Own => Ok(()),
            (_, ListedEntry::Symlink { .. }) if self.walk.tree.rules.symlinks == Symlinks::Skip => {
                self.skip(SkipReason::Symlink)
            }
            (Some(stat), ListedEntry::Symlink { target, .. }) if depth > 0 => {
                let target = Vec::from_iter(percent_decode_str(&target));
                if !(1..=MAX_PATH_BYTES).contains(&target.len()) || target.contains(&0) {
                    return Err(self.error(malformed()).into());
                }
                if git::is_dot_git(&self.path) && git::leaves_tree(depth - 1, &target) {
                    self.tally.note_outside_repository(&self.walk.tree.shown_path(&self.path));
                }
                self.tally.note_symlink(depth - 1, &target);
                self.show(Step::Symlink(stat, &target)).map(drop)
            }
            (_, ListedEntry::Skipped { reason, .. }) if SkipReason::KNOWN.contains(&reason) => {
                self.skip(reason)
            }
            _ => Err(self.error(malformed()).into()),
        }
    }

    fn file(&mut self, stat: Stat) -> Result<(), E> {
        self.tally.note_file(stat);
        self.tally.check(self.walk.limits, self.walk.tree)?;
        let mut pointer = None;
        if let Some(dot_git) =
            git::dot_git_of_pointer(&self.path).filter(|_| stat.size <= git::MAX_POINTER_BYTES)
        {
            let mut text = vec![0; stat.size as usize];
            self.content.read_exact(&mut text).map_err(|error| self.error(error))?;
            if git::points_outside(&self.path, &text) {
                self.tally.note_outside_repository(&self.walk.tree.shown_path(dot_git));
            }
            pointer = Some(Cursor::new(text));
        }
        let bytes: &mut dyn Read = match &mut pointer {
            Some(text) => text,
            None => &mut self.content,
        };
        let content = Content::uploaded(bytes, stat, EntryPath(self.walk.tree, &self.path));
        (self.visit)(&self.path, Step::File(stat, self.walk.opens_files.then_some(content)))
            .map(drop)
    }

    fn skip(&mut self, reason: SkipReason) -> Result<(), E> {
        self.tally.skip(&self.walk.tree.shown_path(&self.path), reason.clone());
        self.show(Step::LeftOut(Omission::Skipped(reason))).map(drop)
    }
}

fn malformed() -> io::Error {
    io::ErrorKind::InvalidData.into()
}

/// `None` for the end of a directory.
fn name_of(entry: &ListedEntry) -> Option<Vec<u8>> {
    use ListedEntry::*;
    match entry {
        Enter { name, .. } | File { name, .. } | Symlink { name, .. } | Skipped { name, .. } => {
            Some(percent_decode_str(name).collect())
        }
        Leave => None,
    }
}

fn stat_of(entry: &ListedEntry) -> Option<Stat> {
    match *entry {
        ListedEntry::Enter { mode, mtime, .. } => {
            Some(Stat::listed(FileType::Directory, (mode, mtime), 0, None))
        }
        ListedEntry::File { mode, mtime, size, link, .. } => {
            Some(Stat::listed(FileType::RegularFile, (mode, mtime), size, link))
        }
        ListedEntry::Symlink { mtime, .. } => {
            Some(Stat::listed(FileType::Symlink, (0o777, mtime), 0, None))
        }
        ListedEntry::Leave | ListedEntry::Skipped { .. } => None,
    }
}
