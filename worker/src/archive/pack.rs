//! Turns the steps of a walk into tar entries, placed and owned as the container needs them.

use std::{io, path::Path, time::SystemTime};

use longshore_messages::{ErrorCode, Owner, Warning, WarningCode};
use tar::EntryType;

use super::{
    stream::ChunkWriter,
    writer::{Entry, TarWriter},
};
use crate::{
    failure::Failure,
    printable,
    progress::Progress,
    source::{self, Content, Flow, Stat, Step, Tally, Walk},
    spill_map::SpillMap,
};

/// The names in the archive, relative to the directory where it is unpacked.
#[derive(Clone, Debug)]
pub struct Layout {
    /// The missing directories above `dest`, from the top down.
    pub parents: Vec<String>,
    /// `dest` itself; `.` or `/` if it is the directory where the archive is unpacked.
    pub dest: String,
    /// The mode that an existing `dest` keeps.
    pub dest_mode: Option<u32>,
}

/// What the unpacker needs help with. The engine's own needs none.
#[derive(Clone, Copy, Debug, Default)]
pub struct Unpacker {
    /// It may not change a directory that belongs to another user.
    pub is_unprivileged: bool,
    /// It sets a directory's mode and mtime at once, rather than after filling it.
    pub is_hasty: bool,
}

/// What is already at a path below `dest`.
#[derive(Clone, Copy, PartialEq)]
pub enum Occupant {
    OwnDirectory,
    ForeignDirectory,
    Other,
}

/// What `dest` holds, for an unpacker that would replace it without a word.
#[derive(Default)]
pub struct Occupants(SpillMap);

impl Occupants {
    const KINDS: [Occupant; 3] =
        [Occupant::OwnDirectory, Occupant::ForeignDirectory, Occupant::Other];

    pub fn insert(&mut self, path: &[u8], occupant: Occupant) -> Result<(), Failure> {
        self.0.insert(path, &[occupant as u8])
    }

    fn get(&self, path: &[u8]) -> Result<Option<Occupant>, Failure> {
        let stored = self.0.get(path)?.unwrap_or_default();
        Ok(Self::KINDS.into_iter().find(|&kind| stored == [kind as u8]))
    }
}

/// One archive to be made.
#[derive(Clone)]
pub struct Packing {
    pub owner: Owner,
    pub layout: Layout,
    /// Stop after `dest` and its parents, leaving `dest` open for the owner to fill.
    pub directories_only: bool,
    pub unpacker: Unpacker,
    /// Mount points below `dest` that the tree did not reach when the copy was planned.
    pub off_limits: Vec<String>,
}

#[derive(Default)]
pub struct Packed {
    pub tally: Tally,
    pub warnings: Vec<Warning>,
    pub entries: u64,
    /// The bytes of the stream that hold entries.
    pub length: u64,
}

impl Packing {
    /// Blocks until the stream has taken the whole archive. If its reader hangs up first, the
    /// failure is an `engine_error`, and the reader knows the better reason.
    pub fn write(
        self,
        walk: &Walk<'_>,
        occupants: Occupants,
        out: ChunkWriter,
        progress: &Progress,
    ) -> Result<Packed, Failure> {
        let mut packer = Packer {
            tar: TarWriter::new(out, self.owner),
            packing: self,
            occupants,
            dest: walk.tree.source().dest.as_ref(),
            first_names: SpillMap::default(),
            name: Vec::new(),
            warnings: Vec::new(),
            progress,
        };
        packer.parents()?;
        let tally = walk.run(|path, step| packer.step(path, step))?;
        let (entries, length) = packer.tar.finish().map_err(hung_up)?;
        Ok(Packed { tally, warnings: packer.warnings, entries, length })
    }
}

struct Packer<'a> {
    packing: Packing,
    occupants: Occupants,
    dest: &'a Path,
    tar: TarWriter,
    /// For each file with several names, the name under which its content was sent.
    first_names: SpillMap,
    /// The present entry's name in the archive.
    name: Vec<u8>,
    warnings: Vec<Warning>,
    progress: &'a Progress,
}

impl Packer<'_> {
    fn parents(&mut self) -> Result<(), Failure> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().cast_signed();
        for parent in std::mem::take(&mut self.packing.layout.parents) {
            self.name = parent.into_bytes();
            self.header(EntryType::Directory, 0o755, now, 0, b"")?;
        }
        Ok(())
    }

    fn step(&mut self, path: &[u8], step: Step<'_>) -> Result<Flow, Failure> {
        self.progress.beat();
        self.set_name(path);
        match step {
            Step::Enter(stat) => self.directory(path, stat)?,
            _ if self.packing.directories_only => {}
            // Named a second time, the directory gets back the mtime that its content changed.
            Step::Leave(stat) if self.packing.unpacker.is_hasty => self.directory(path, stat)?,
            Step::File(stat, content) => {
                self.occupant(path, false)?;
                self.file(stat, content)?;
            }
            Step::Symlink(stat, target) => {
                self.occupant(path, false)?;
                self.header(EntryType::Symlink, 0o777, stat.mtime, 0, target)?;
            }
            Step::Leave(_) | Step::LeftOut(_) => {}
        }
        Ok(if self.packing.directories_only { Flow::Prune } else { Flow::Continue })
    }

    fn set_name(&mut self, path: &[u8]) {
        let dest = self.packing.layout.dest.as_bytes();
        self.name.clear();
        if path.is_empty() {
            self.name.extend_from_slice(dest);
        } else if !matches!(dest, b"." | b"/") {
            self.name.extend_from_slice(dest);
            self.name.push(b'/');
        }
        self.name.extend_from_slice(path);
    }

    fn directory(&mut self, path: &[u8], stat: Stat) -> Result<(), Failure> {
        let Packing { unpacker, directories_only, .. } = self.packing;
        if self.occupant(path, true)? == Some(Occupant::ForeignDirectory)
            && unpacker.is_unprivileged
        {
            let message = "this directory was there already, and the container's user may not take it over; its content has the right owner";
            self.warn(WarningCode::OwnerNotSet, message, path);
            return Ok(());
        }
        let kept = self.packing.layout.dest_mode.filter(|_| path.is_empty());
        let mut mode = kept.unwrap_or(stat.mode);
        if kept.is_none() && directories_only {
            mode |= 0o700;
        } else if kept.is_none()
            && unpacker.is_unprivileged
            && unpacker.is_hasty
            && mode & 0o2700 != 0o700
        {
            mode |= 0o700;
            let message = "without privileges busybox tar can neither fill a read-only directory nor set set-gid on one; use `archive` or GNU tar to keep such modes";
            self.warn(WarningCode::ModeNotKept, message, path);
        }
        self.header(EntryType::Directory, mode, stat.mtime, 0, b"")
    }

    fn file(&mut self, stat: Stat, content: Option<Content<'_>>) -> Result<(), Failure> {
        let mode = stat.mode & !0o6000;
        if stat.has_other_names {
            let identity = stat.version.to_bytes();
            if let Some(first_name) = self.first_names.get(&identity)? {
                self.progress.sent(1, stat.size);
                return self.header(EntryType::Link, mode, stat.mtime, 0, &first_name);
            }
            self.first_names.insert(&identity, &self.name)?;
        }
        let mut content = content.ok_or_else(|| {
            Failure::new(ErrorCode::SourceUnreadable, "packing needs a walk that opens files")
        })?;
        self.header(EntryType::Regular, mode, stat.mtime, stat.size, b"")?;
        while content.remaining() > 0 {
            let out = self.tar.out();
            let read = content.read(out.room().map_err(hung_up)?)?;
            out.advance(read);
            self.progress.sent(0, read as u64);
        }
        self.progress.sent(1, 0);
        self.tar.pad(stat.size).map_err(hung_up)
    }

    /// What is at `path` already, provided that the new entry may go there.
    fn occupant(&self, path: &[u8], is_directory: bool) -> Result<Option<Occupant>, Failure> {
        let refuse = |code, rest| Err(Failure::at(code, source::join(self.dest, path), rest));
        if self.packing.off_limits.iter().any(|mount_point| mount_point.as_bytes() == path) {
            return refuse(
                ErrorCode::SourceChanged,
                "is a mount point, and appeared in the source during the copy; exclude it",
            );
        }
        match self.occupants.get(path)? {
            Some(occupant) if (occupant == Occupant::Other) == is_directory => refuse(
                ErrorCode::DestConflict,
                "is a directory in only one of the source and the container; exclude it, or choose another dest",
            ),
            occupant => Ok(occupant),
        }
    }

    fn header(
        &mut self,
        kind: EntryType,
        mode: u32,
        mtime: i64,
        size: u64,
        link_target: &[u8],
    ) -> Result<(), Failure> {
        self.tar
            .begin(&Entry { name: &self.name, kind, mode, mtime, size, link_target })
            .map_err(hung_up)
    }

    /// Once for each code, at the first path that earns it.
    fn warn(&mut self, code: WarningCode, message: &str, path: &[u8]) {
        if self.warnings.iter().all(|warning| warning.code != code) {
            self.warnings.push(Warning::new(
                code,
                message,
                printable::path(source::join(self.dest, path)),
            ));
        }
    }
}

fn hung_up(_: io::Error) -> Failure {
    Failure::new(
        ErrorCode::EngineError,
        "the upload ended before the archive did; check the engine's log",
    )
}
