//! Finds what tells a tree from the older one that it has grown out of, as entries to lay over that.
//!
//! An entry is unchanged only if it is the very same inode, with the same ctime. So unlike
//! `docker commit` on some storage drivers, this misses no edit that has kept a size and an mtime.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    ffi::OsString,
    fs::{self, Metadata},
    io,
    os::unix::{
        ffi::OsStrExt,
        fs::{FileTypeExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

use crate::{
    changes::Changes,
    pax::{self, Header},
    protocol::CapturedLayer,
    sys,
};

const DISK_BLOCK_BYTES: u64 = 4096;
/// In an image's layer, an entry with such a name deletes another.
const WHITEOUT: &str = ".wh.";
const OPAQUE: &str = ".wh..wh..opq";
/// The engine makes these anew for each container.
const ENGINES_OWN: [&str; 2] = ["/.dockerenv", "/etc/mtab"];

pub enum Failure {
    Refused(String),
    TooLarge,
}

pub type Result<T> = std::result::Result<T, Failure>;

/// What the tar is to become.
#[derive(Clone, Copy, PartialEq)]
pub enum Form<'a> {
    ImageLayer,
    /// A lower directory of an overlay, with this path in the tar.
    LowerDirectory(&'a str),
}

pub struct Layer<'a> {
    changes: Changes,
    form: Form<'a>,
    top: &'a Path,
    /// The walk enters none of these.
    mount_points: &'a HashSet<PathBuf>,
    most_disk_bytes: u64,
    summary: CapturedLayer,
    added_directories: HashSet<PathBuf>,
    /// For each file with several names, the one that has its content in the tar.
    first_names: HashMap<(u64, u64), PathBuf>,
    /// Such names are needed after all if another name of their file is added.
    unchanged_names: Vec<(PathBuf, Metadata)>,
}

/// The older tree at one directory.
#[derive(Clone)]
pub struct Older {
    pub path: PathBuf,
    /// Whether any change shows in the ctimes of all the directories above it.
    pub shows_changes_above: bool,
}

impl<'a> Layer<'a> {
    pub fn new(
        (form, top): (Form<'a>, &'a Path),
        mount_points: &'a HashSet<PathBuf>,
        most_disk_bytes: u64,
    ) -> Self {
        Self {
            changes: Changes::default(),
            form,
            top,
            mount_points,
            most_disk_bytes,
            summary: CapturedLayer::default(),
            added_directories: HashSet::new(),
            first_names: HashMap::new(),
            unchanged_names: Vec::new(),
        }
    }

    /// Adds what is new, changed or deleted below a directory.
    pub fn compare(&mut self, directory: &Path, older: Option<&Older>) -> Result<()> {
        let entries = list(directory)?;
        let mut earlier = older.map(|older| list(&older.path)).transpose()?.unwrap_or_default();
        for (name, found) in entries {
            let (path, was) = (directory.join(&name), earlier.remove(&name));
            let is_same = was.as_ref().is_some_and(|was| version(was) == version(&found));
            if self.is_left_alone(&path) {
                continue;
            } else if !is_same {
                self.add(&path, &found)?;
            } else if !found.is_dir() && found.nlink() > 1 {
                self.unchanged_names.push((path, found));
                continue;
            }
            let older = older.filter(|_| was.is_some_and(|was| was.is_dir()));
            if found.is_dir() && !(is_same && older.is_some_and(|it| it.shows_changes_above)) {
                let older = older.map(|it| Older { path: it.path.join(&name), ..*it });
                self.compare(&path, older.as_ref())?;
            }
        }
        earlier.retain(|name, _| !self.is_left_alone(&directory.join(name)));
        earlier.keys().try_for_each(|name| self.add_deletion(directory, name))
    }

    /// Adds a directory with all that it holds, in place of whatever an image has there.
    pub fn replace(&mut self, directory: &Path) -> Result<()> {
        self.add_directory(directory)?;
        self.add_marker(pax::FILE, &directory.join(OPAQUE));
        self.compare(directory, None)
    }

    pub fn finish(mut self) -> Result<(CapturedLayer, Changes)> {
        for (path, found) in std::mem::take(&mut self.unchanged_names) {
            if self.first_names.contains_key(&(found.dev(), found.ino())) {
                self.add(&path, &found)?;
            }
        }
        let top = self.top.symlink_metadata().map_err(unreadable(self.top))?;
        let (uid, gid, mode) = (top.uid(), top.gid(), top.mode() & 0o7777);
        let (mtime, length) = (top.mtime().max(0) as u64, self.changes.length());
        Ok((CapturedLayer { uid, gid, mode, mtime, length, ..self.summary }, self.changes))
    }

    fn is_left_alone(&self, path: &Path) -> bool {
        self.mount_points.contains(path) || ENGINES_OWN.iter().any(|own| path.as_os_str() == *own)
    }

    /// An engine would make up the attributes of a directory that has no entry before its content.
    fn add_directory(&mut self, path: &Path) -> Result<()> {
        if self.added_directories.contains(path) || path.parent().is_none() {
            return Ok(());
        }
        self.add(path, &path.symlink_metadata().map_err(unreadable(path))?)
    }

    fn add(&mut self, path: &Path, found: &Metadata) -> Result<()> {
        let (parent, name) = (path.parent().unwrap_or(path), path.file_name().unwrap_or_default());
        let is_named_so = name.as_bytes().starts_with(WHITEOUT.as_bytes());
        if (is_named_so && self.form == Form::ImageLayer)
            || (found.file_type().is_char_device() && found.rdev() == 0)
        {
            let advice = "would stand for a deleted file in a snapshot; rename or delete it";
            return Err(Failure::Refused(format!("{} {advice}", path.display())));
        }
        // A socket is part of the process that listens on it.
        let Some(mut kind) = kind_of(found) else {
            return self.add_deletion(parent, &name.into());
        };
        if path != self.top {
            self.add_directory(parent)?;
        }
        let mut link = Vec::new();
        if kind == pax::DIRECTORY {
            self.added_directories.insert(path.to_owned());
        } else if let Some(first) = self.first_names.get(&(found.dev(), found.ino())) {
            (kind, link) = (pax::HARD_LINK, self.name_in_tar(first));
            self.summary.has_hard_links = true;
        } else if found.nlink() > 1 {
            self.first_names.insert((found.dev(), found.ino()), path.to_owned());
        }
        if kind == pax::SYMLINK {
            link = path.read_link().map_err(unreadable(path))?.as_os_str().as_bytes().to_vec();
        }
        let size = if kind == pax::FILE { found.len() } else { 0 };
        self.summary.disk_bytes += size.max(1).next_multiple_of(DISK_BLOCK_BYTES);
        if self.summary.disk_bytes > self.most_disk_bytes {
            return Err(Failure::TooLarge);
        }
        let attributes = sys::attributes(path, is_kept_attribute).map_err(unreadable(path))?;
        let (name, metadata) = (self.name_in_tar(path), Some(found));
        self.changes
            .push(&Header { kind, path: &name, link: &link, size, metadata, attributes }, path);
        Ok(())
    }

    fn add_deletion(&mut self, directory: &Path, name: &OsString) -> Result<()> {
        self.add_directory(directory)?;
        match self.form {
            Form::ImageLayer => {
                let mut whiteout = OsString::from(WHITEOUT);
                whiteout.push(name);
                self.add_marker(pax::FILE, &directory.join(whiteout));
            }
            // The kernel takes the device 0:0 for a deleted entry.
            Form::LowerDirectory(_) => {
                self.add_marker(pax::CHARACTER_DEVICE, &directory.join(name));
            }
        }
        Ok(())
    }

    fn add_marker(&mut self, kind: u8, path: &Path) {
        self.changes
            .push(&Header { kind, path: &self.name_in_tar(path), ..Header::default() }, path);
    }

    fn name_in_tar(&self, path: &Path) -> Vec<u8> {
        let prefix = if let Form::LowerDirectory(prefix) = self.form { prefix } else { "" };
        let name = Path::new(prefix).join(path.strip_prefix(self.top).unwrap_or(path));
        name.as_os_str().as_bytes().to_vec()
    }
}

fn list(directory: &Path) -> Result<BTreeMap<OsString, Metadata>> {
    let described = |entry: io::Result<fs::DirEntry>| {
        let entry = entry.map_err(unreadable(directory))?;
        Ok((entry.file_name(), entry.metadata().map_err(|error| unreadable(&entry.path())(error))?))
    };
    fs::read_dir(directory).map_err(unreadable(directory))?.map(described).collect()
}

fn version(it: &Metadata) -> impl PartialEq + use<> {
    let times = [it.ctime(), it.ctime_nsec(), it.mtime(), it.mtime_nsec()];
    (it.ino(), times, it.len(), it.mode(), it.uid(), it.gid())
}

fn kind_of(found: &Metadata) -> Option<u8> {
    let kind = found.file_type();
    let kinds = [
        (kind.is_file(), pax::FILE),
        (kind.is_dir(), pax::DIRECTORY),
        (kind.is_symlink(), pax::SYMLINK),
        (kind.is_fifo(), pax::FIFO),
        (kind.is_char_device(), pax::CHARACTER_DEVICE),
        (kind.is_block_device(), pax::BLOCK_DEVICE),
    ];
    kinds.into_iter().find_map(|(applies, kind)| applies.then_some(kind))
}

/// With an overlay's own attributes, a sandbox could steer the engine's mounts.
fn is_kept_attribute(name: &[u8]) -> bool {
    let is_for_mounts = ["user.overlay.", "user.fuseoverlayfs.", "user.containers."]
        .iter()
        .any(|prefix| name.starts_with(prefix.as_bytes()));
    let is_users = name.starts_with(b"user.") && !name.contains(&b'=') && !is_for_mounts;
    is_users || name == b"security.capability"
}

pub fn unreadable(path: &Path) -> impl Fn(io::Error) -> Failure {
    move |error| Failure::Refused(format!("{} cannot be read: {error}", path.display()))
}

pub fn unwritable(error: io::Error) -> Failure {
    Failure::Refused(format!("its files could not be passed on: {error}"))
}
