//! Turns the steps of a walk into tar entries, placed and owned as the container needs them.

use std::{io, time::SystemTime};

use longshore_messages::{Owner, Warning, WarningCode};
use tar::EntryType;

use super::{
    Existing, ExistingEntry,
    stream::ChunkWriter,
    writer::{Entry, TarWriter},
};
use crate::{
    fill::transport::{Destination, Facts, Reach, SYSTEM_DIRECTORY_KEPT, TransportError, Written},
    printable,
    progress::Progress,
    source::tree::{self, Content, Flow, Stat, Step, Tally, Walk},
    spill_map::SpillMap,
};

/// The bits that let a directory's owner list, enter and fill it.
const OWNER_ACCESS: u32 = 0o700;

/// Where an archive is unpacked, and the names that lead from there to `dest`.
///
/// Every name begins with `.` or `/`. Engines guess at compression from a stream's first bytes, so
/// those must never be a user's to choose.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    pub directory: String,
    /// The missing directories above `dest`, from the top down.
    pub parents: Vec<String>,
    /// `dest` itself. It is `.` or `/` if the archive is unpacked there.
    pub dest: String,
}

/// What the unpacker needs help with. The engine's own needs none.
#[derive(Clone, Copy, Debug, Default)]
pub struct Unpacker {
    /// It cannot change another user's directory, or write to a read-only one.
    pub is_unprivileged: bool,
    /// It sets a directory's mode and mtime at once, rather than after filling it.
    pub sets_directories_early: bool,
}

/// One archive to be made.
#[derive(Clone)]
pub struct Packing {
    pub owner: Owner,
    pub dest: Destination,
    pub placement: Placement,
    /// The mode that `dest` keeps, in place of the one that the tree's top has.
    pub kept_mode: Option<u32>,
    /// Stop after `dest` and its parents, leaving `dest` open for the owner to fill.
    pub directories_only: bool,
    pub unpacker: Unpacker,
}

#[derive(Default)]
pub struct Packed {
    pub tally: Tally,
    pub warnings: Vec<Warning>,
    /// The bytes of the stream before its end-of-archive blocks.
    pub length: u64,
    pub entries: u64,
    /// The bytes in all the entries' names.
    pub name_bytes: u64,
    pub has_newline_in_name: bool,
}

impl Packing {
    pub fn new(facts: &Facts, placement: &Placement) -> Self {
        Self {
            owner: facts.owner,
            dest: facts.dest.clone(),
            placement: placement.clone(),
            // Where the engine cannot reach, the image's tar may be unable to change the mode.
            kept_mode: facts
                .dest
                .existing_mode
                .filter(|_| !facts.replaces || facts.is_dest_hidden()),
            directories_only: false,
            unpacker: Unpacker::default(),
        }
    }

    /// Blocks until the stream has taken the whole archive.
    pub(super) fn write(
        self,
        walk: &Walk<'_>,
        existing: Existing,
        out: ChunkWriter,
        progress: &Progress,
        written: &Written,
    ) -> Result<Packed, TransportError> {
        let mut packer = Packer {
            tar: TarWriter::new(out),
            packing: self,
            existing,
            first_names: SpillMap::default(),
            name: Vec::new(),
            packed: Packed::default(),
            progress,
        };
        packer.parents()?;
        let tally = walk.run(|path, step| {
            written.note(path, &step)?;
            packer.step(path, step)
        })?;
        let length = packer.tar.finish().map_err(hung_up)?;
        Ok(Packed { tally, length, ..packer.packed })
    }
}

struct Packer<'a> {
    packing: Packing,
    existing: Existing,
    tar: TarWriter,
    /// For each file with several names, the name under which its content was sent.
    first_names: SpillMap,
    /// The present entry's name in the archive.
    name: Vec<u8>,
    packed: Packed,
    progress: &'a Progress,
}

impl Packer<'_> {
    fn parents(&mut self) -> Result<(), TransportError> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().cast_signed();
        for parent in std::mem::take(&mut self.packing.placement.parents) {
            self.name = parent.into_bytes();
            self.header(EntryType::Directory, 0o755, now, 0, b"")?;
        }
        Ok(())
    }

    fn step(&mut self, path: &[u8], step: Step<'_>) -> Result<Flow, TransportError> {
        self.progress.beat();
        self.set_name(path);
        match step {
            Step::Enter(stat) => self.directory(path, stat, false)?,
            _ if self.packing.directories_only => {}
            Step::Leave(stat) => self.directory(path, stat, true)?,
            Step::File(stat, content) => {
                self.check_existing(path, false)?;
                self.file(stat, content)?;
            }
            Step::Symlink(stat, target) => {
                self.check_existing(path, false)?;
                self.header(EntryType::Symlink, 0o777, stat.kept_mtime(), 0, target)?;
            }
            Step::LeftOut(_) => {}
        }
        Ok(if self.packing.directories_only { Flow::Prune } else { Flow::Continue })
    }

    fn set_name(&mut self, path: &[u8]) {
        let dest = self.packing.placement.dest.as_bytes();
        self.name.clear();
        self.name.extend_from_slice(if dest == b"/" && !path.is_empty() { b"." } else { dest });
        if !path.is_empty() {
            self.name.push(b'/');
            self.name.extend_from_slice(path);
        }
    }

    /// Writes a directory's entries, before its content and again after it.
    fn directory(
        &mut self,
        path: &[u8],
        stat: Stat,
        is_leaving: bool,
    ) -> Result<(), TransportError> {
        let Packing { unpacker, directories_only, owner, .. } = self.packing;
        let existing = self.check_existing(path, true)?;
        let exists_for_system = self.packing.dest.has_system_directory(path);
        if owner.uid != 0 && (exists_for_system || self.owner_of(EntryType::Directory) != owner) {
            self.warn(WarningCode::OwnerNotSet, SYSTEM_DIRECTORY_KEPT, path);
        }
        if exists_for_system {
            return Ok(());
        }
        if existing == Some(ExistingEntry::ForeignDirectory) && unpacker.is_unprivileged {
            let message = "this directory was there already, and the container's user may not take it over; its content has the right owner";
            self.warn(WarningCode::OwnerNotSet, message, path);
            return Ok(());
        }

        let kept = self.packing.kept_mode.filter(|_| path.is_empty());
        let mode = kept.unwrap_or(stat.mode);
        let open = mode | OWNER_ACCESS;
        let is_read_only_now = existing == Some(ExistingEntry::ReadOnlyDirectory);
        let modes: &[u32] = if directories_only {
            &[kept.filter(|_| !unpacker.is_unprivileged).unwrap_or(open)]
        } else if unpacker.sets_directories_early {
            // Named a second time, the directory gets back the mtime that its content changed.
            if kept.is_none() && unpacker.is_unprivileged && mode & 0o2700 != OWNER_ACCESS {
                let message = "without privileges busybox tar can neither fill a read-only directory nor set set-gid on one; use `archive` or GNU tar to keep such modes";
                self.warn(WarningCode::ModeNotKept, message, path);
                &[open]
            } else {
                &[mode]
            }
        } else if unpacker.is_unprivileged && (mode != open || is_read_only_now) {
            // Keep it writable until it is filled. GNU tar changes an existing directory's mode
            // only when it moves on to an entry that is not inside it, so name it twice.
            if is_leaving { &[mode] } else { &[open, open] }
        } else if is_leaving {
            &[]
        } else {
            &[mode]
        };
        modes.iter().try_for_each(|&mode| {
            self.header(EntryType::Directory, mode, stat.kept_mtime(), 0, b"")
        })
    }

    /// `content` is always there, since packing uses a walk that opens files.
    fn file(&mut self, stat: Stat, content: Option<Content<'_>>) -> Result<(), TransportError> {
        let mode = stat.kept_file_mode();
        if stat.has_other_names {
            let identity = stat.version.to_bytes();
            if let Some(first_name) = self.first_names.get(&identity)? {
                self.progress.sent(1, stat.size);
                return self.header(EntryType::Link, mode, stat.kept_mtime(), 0, &first_name);
            }
            self.first_names.insert(&identity, &self.name)?;
        }
        let mut content = content.ok_or(TransportError::Incomplete)?;
        self.header(EntryType::Regular, mode, stat.kept_mtime(), stat.size, b"")?;
        while content.remaining() > 0 {
            let out = self.tar.out();
            let read = content.read(out.room().map_err(hung_up)?)?;
            out.advance(read);
            self.progress.sent(0, read as u64);
        }
        self.progress.sent(1, 0);
        self.tar.pad(stat.size).map_err(hung_up)
    }

    /// Gives what is at `path` already, or fails if the new entry may not go there.
    fn check_existing(
        &self,
        path: &[u8],
        is_directory: bool,
    ) -> Result<Option<ExistingEntry>, TransportError> {
        let dest = &self.packing.dest;
        // The plan checked only the mounts that the tree reached then.
        let mut unchecked = dest.mounts_below.iter().filter(|below| below.reach == Reach::Nothing);
        if unchecked.any(|below| below.mount.path.as_bytes() == path) {
            return Err(TransportError::ReachedMount(tree::join(&dest.path, path)));
        }
        match self.existing.get(path)? {
            Some(entry) if (entry == ExistingEntry::Other) == is_directory => {
                Err(TransportError::Conflict(tree::join(&dest.path, path)))
            }
            entry => Ok(entry),
        }
    }

    fn header(
        &mut self,
        kind: EntryType,
        mode: u32,
        mtime: i64,
        size: u64,
        link_target: &[u8],
    ) -> Result<(), TransportError> {
        self.packed.entries += 1;
        self.packed.name_bytes += self.name.len() as u64;
        self.packed.has_newline_in_name |= self.name.contains(&b'\n');
        let owner = self.owner_of(kind);
        let entry = Entry { name: &self.name, kind, mode, mtime, size, link_target, owner };
        self.tar.begin(&entry).map_err(hung_up)
    }

    /// The owner of the present entry.
    fn owner_of(&self, kind: EntryType) -> Owner {
        let Packing { owner, dest, placement, unpacker, .. } = &self.packing;
        let is_roots = kind == EntryType::Directory
            && !unpacker.is_unprivileged
            && dest.is_made_for_root(&tree::join(placement.directory.as_ref(), &self.name));
        if is_roots { Owner { uid: 0, gid: 0 } } else { *owner }
    }

    /// Warns once for each code, at the first path that earns it.
    fn warn(&mut self, code: WarningCode, message: &str, path: &[u8]) {
        if self.packed.warnings.iter().all(|warning| warning.code != code) {
            let path = printable::path(tree::join(&self.packing.dest.path, path));
            self.packed.warnings.push(Warning::new(code, message, path));
        }
    }
}

fn hung_up(_: io::Error) -> TransportError {
    TransportError::HungUp
}
