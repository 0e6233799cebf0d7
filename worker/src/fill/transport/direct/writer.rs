//! Turns the steps of one walk into entries in the container.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::Path,
    sync::PoisonError,
};

use longshore_messages::{Warning, WarningCode};

use super::Target;
use crate::{
    fill::{
        rootfs::{Attributes, Directory, NewFile, WriteError},
        transport::{Arrived, SYSTEM_DIRECTORY_KEPT, TransportError},
    },
    printable,
    source::tree::{self, Content, Flow, Stat, Step, Walk},
};

const BUFFER_BYTES: usize = 256 << 10;
const PARENT_MODE: u32 = 0o755;
/// A directory has this until the thread whose share it is gives it its own.
const PRIVATE_MODE: u32 = 0o700;

/// Writes the walk's share of the tree.
pub(super) fn write(target: &Target, walk: &Walk<'_>) -> Result<Arrived, TransportError> {
    let dest = &target.dest.path;
    let at_dest = |error| TransportError::of_write(dest, error);
    let top = {
        let _lock = target.keep_lock(walk.stop)?;
        open_top(target, walk.tree.is_directory()).map_err(at_dest)?
    };
    let mut writer = Writer {
        target,
        walk,
        top,
        opened: Vec::new(),
        unopened: Vec::new(),
        buffer: vec![0; BUFFER_BYTES],
        arrived: Arrived::default(),
    };
    writer.arrived.tally =
        walk.run(|path, step| writer.step(path, step).map(|()| Flow::Continue))?;

    // The sandbox may have moved the directory away while we filled it.
    let top_path = if walk.tree.is_directory() { dest } else { dest.parent().unwrap_or(dest) };
    match target.open(top_path).and_then(|now| now.is_same_as(&writer.top)) {
        Ok(true) => Ok(writer.arrived),
        Err(error @ WriteError::System(_)) => Err(at_dest(error)),
        _ => Err(at_dest(WriteError::Disturbed)),
    }
}

/// Opens `dest`, or the parent of a file's `dest`, and makes what is missing on the way.
fn open_top(target: &Target, is_directory: bool) -> Result<Directory<'_>, WriteError> {
    let dest = &target.dest;
    let levels = dest.missing_names.max((!is_directory).into());
    let mut way: Vec<_> = dest.path.ancestors().take(levels + 1).collect();
    let mut directory = target.open(way.pop().unwrap_or(Path::new("/")))?;
    for path in way.into_iter().skip((!is_directory).into()).rev() {
        let is_new;
        let mode = if path == dest.path { PRIVATE_MODE } else { PARENT_MODE };
        (directory, is_new) = directory.enter(path.file_name().unwrap_or_default(), mode)?;
        if is_new && path != dest.path {
            let owner = if dest.is_made_for_root(path) { target.root } else { target.owner };
            directory.set_attributes(Attributes { owner, mode })?;
        }
    }
    Ok(directory)
}

struct Writer<'a> {
    target: &'a Target,
    walk: &'a Walk<'a>,
    top: Directory<'a>,
    /// The directories from the top to where the walk is. Those of other shares are opened only
    /// once one of ours turns out to lie below them.
    opened: Vec<Directory<'a>>,
    unopened: Vec<OsString>,
    buffer: Vec<u8>,
    arrived: Arrived,
}

impl<'a> Writer<'a> {
    fn step(&mut self, path: &[u8], step: Step<'_>) -> Result<(), TransportError> {
        let (target, lock) = (self.target, self.target.keep_lock(self.walk.stop)?);
        let failed = |error| TransportError::of_write(tree::join(&target.dest.path, path), error);
        if !matches!(step, Step::Enter(_)) || self.walk.share.has_directory(path) {
            target.written.note(path, &step)?;
        }
        let name = match path.rsplit(|&byte| byte == b'/').next() {
            Some(name) if !path.is_empty() => OsStr::from_bytes(name),
            _ => target.dest.path.file_name().unwrap_or_default(),
        };
        match step {
            Step::Enter(stat) => self.enter(path, name, stat).map_err(failed),
            Step::Leave(stat) => self.leave(path, stat).map_err(failed),
            Step::Symlink(stat, link) => self
                .here()
                .create_symlink(name, link, target.owner, stat.kept_mtime())
                .map_err(failed),
            Step::File(stat, content) => {
                let created = self.create_file(path, name, stat, failed)?;
                // A source may hang for good, and the file is ours alone by now.
                drop(lock);
                match created.zip(content) {
                    Some((file, content)) => self.fill(file, content, stat, failed)?,
                    None => target.progress.sent(0, stat.size),
                }
                target.progress.sent(1, 0);
                Ok(())
            }
            Step::LeftOut(_) => Ok(()),
        }
    }

    fn here(&self) -> &Directory<'a> {
        self.opened.last().unwrap_or(&self.top)
    }

    fn enter(&mut self, path: &[u8], name: &OsStr, stat: Stat) -> Result<(), WriteError> {
        if !path.is_empty() {
            self.unopened.push(name.to_owned());
        }
        if !self.walk.share.has_directory(path) {
            return Ok(());
        }
        for name in std::mem::take(&mut self.unopened) {
            self.opened.push(self.here().enter(&name, PRIVATE_MODE)?.0);
        }
        let Target { dest, owner, root, kept_mode, .. } = self.target;
        let (exists_for_system, place) =
            (dest.has_system_directory(path), tree::join(&dest.path, path));
        let goes_to_root = dest.is_made_for_root(&place);
        if (exists_for_system || goes_to_root)
            && owner.uid != root.uid
            && self.arrived.warnings.is_empty()
        {
            let place = printable::path(&place);
            self.arrived.warnings.push(Warning::new(
                WarningCode::OwnerNotSet,
                SYSTEM_DIRECTORY_KEPT,
                place,
            ));
        }
        if exists_for_system {
            return Ok(());
        }
        self.here().set_attributes(Attributes {
            owner: if goes_to_root { *root } else { *owner },
            mode: kept_mode.filter(|_| path.is_empty()).unwrap_or(stat.mode),
        })
    }

    /// Each thread sets a directory's mtime after its own writes there, so the last sets it for good.
    fn leave(&mut self, path: &[u8], stat: Stat) -> Result<(), WriteError> {
        if self.unopened.pop().is_some() {
            return Ok(());
        }
        if !self.target.dest.has_system_directory(path) {
            self.here().set_mtime(stat.kept_mtime())?;
        }
        self.opened.pop();
        Ok(())
    }

    /// `None` if it has made a hard link to a file that was written before.
    fn create_file(
        &self,
        path: &[u8],
        name: &OsStr,
        stat: Stat,
        failed: impl Fn(WriteError) -> TransportError,
    ) -> Result<Option<NewFile>, TransportError> {
        let attributes = Attributes { owner: self.target.owner, mode: stat.kept_file_mode() };
        let create = || self.here().create_file(name, attributes).map_err(&failed);
        if !stat.has_other_names {
            return create().map(Some);
        }
        // This is held until the file exists, so that no other thread links to it too early.
        let mut first_names =
            self.target.first_names.lock().unwrap_or_else(PoisonError::into_inner);
        let identity = stat.version.to_bytes();
        if let Some(first) = first_names.get(&identity)?
            && let Some((inode, first_path)) = first.split_first_chunk()
            && self
                .here()
                .create_hard_link(name, (&self.top, first_path, u64::from_be_bytes(*inode)))
                .map_err(&failed)?
        {
            return Ok(None);
        }
        let file = create()?;
        first_names.insert(&identity, &[&file.inode.to_be_bytes(), path].concat())?;
        Ok(Some(file))
    }

    fn fill(
        &mut self,
        mut file: NewFile,
        mut content: Content<'_>,
        stat: Stat,
        failed: impl Fn(WriteError) -> TransportError,
    ) -> Result<(), TransportError> {
        while content.remaining() > 0 {
            let read = content.read(&mut self.buffer)?;
            let _lock = self.target.keep_lock(self.walk.stop)?;
            file.write(&self.buffer[..read]).map_err(&failed)?;
            self.target.progress.sent(0, read as u64);
        }
        file.finish(stat.kept_mtime()).map_err(failed)
    }
}
