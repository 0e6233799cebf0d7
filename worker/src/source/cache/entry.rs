//! A directory of the cache that is in use, and what is known about an entry.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
    sync::LazyLock,
    time::{Duration, SystemTime},
};

use longshore_messages::{SkippedPath, Warning};
use serde::{Deserialize, Serialize};

use super::{Cache, Key, Space, disk};
use crate::file_lock;

const MANIFEST: &str = "manifest.json";
pub(super) const CONTENT: &str = "content";

/// What was written in another boot, and never flushed, may have been lost to a power cut.
pub static BOOT_ID: LazyLock<String> =
    LazyLock::new(|| fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default());

/// A directory that is not deleted while this is held.
pub struct InUse {
    path: PathBuf,
    directory: File,
    cache: Cache,
}

impl InUse {
    /// `None` if the directory is missing, or is being deleted.
    pub(super) fn take(path: PathBuf, cache: &Cache) -> io::Result<Option<Self>> {
        let directory = match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        loop {
            let locked = directory.try_lock_shared();
            match locked {
                _ if !file_lock::is_still_at(&directory, &path)? => return Ok(None),
                Ok(()) => return Ok(Some(Self { path, directory, cache: cache.clone() })),
                // Whoever has it now is about to move it away, or to let go.
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(1)),
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    /// The name of its entry, or else a random one.
    pub fn key(&self) -> Key {
        Key(self.path.file_name().unwrap_or_default().to_string_lossy().into_owned())
    }

    /// Where the tree or the file lies, or is to be made.
    pub fn content(&self) -> PathBuf {
        self.path.join(CONTENT)
    }

    pub(super) fn move_unless_taken(&mut self, path: PathBuf) -> io::Result<()> {
        match fs::rename(&self.path, &path) {
            Err(_) if path.exists() => Ok(()),
            moved => moved.map(|()| self.path = path),
        }
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        let _ = self.directory.unlock();
        self.cache.chores.wake.notify_one();
    }
}

/// Takes a directory for deleting. `None` if someone is using it, or it is gone.
pub(super) fn take_if_unused(path: &Path) -> io::Result<Option<File>> {
    let Ok(directory) = File::open(path) else { return Ok(None) };
    match directory.try_lock() {
        Err(TryLockError::WouldBlock) => return Ok(None),
        locked => locked?,
    }
    Ok(file_lock::is_still_at(&directory, path)?.then_some(directory))
}

pub struct Entry {
    pub in_use: InUse,
    pub manifest: Manifest,
}

impl Entry {
    /// `None` if the entry cannot be trusted.
    pub(super) fn open(in_use: InUse) -> io::Result<Option<Self>> {
        let manifest = Manifest::read(&in_use.path)?.filter(Manifest::is_sound);
        // The directory's mtime says when the entry was last used.
        in_use.directory.set_modified(SystemTime::now())?;
        Ok(manifest.filter(|_| in_use.content().exists()).map(|manifest| Self { in_use, manifest }))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    /// The objects that have been fetched from one git repository.
    Repository,
    Checkout,
    Archive,
    File,
    /// The pieces that one upload has brought.
    Upload,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub kind: Kind,
    /// Where it came from, with no secret in it.
    pub source: String,
    /// Its commit or its SHA-256. A repository has neither.
    pub version: Option<String>,
    /// What every job that uses it is to be told.
    pub warnings: Vec<Warning>,
    #[serde(default)]
    pub skipped: Skipped,
    /// The space that it takes on the disk.
    pub(super) bytes: u64,
    #[serde(default)]
    pub(super) inodes: u64,
    /// The boot in which it was written, until it is known to be on the disk.
    pub(super) unflushed_in: Option<String>,
}

/// The files of an origin that its tree lacks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Skipped {
    pub count: u64,
    pub sample: Vec<SkippedPath>,
}

/// What the making of a tree has found, for the verdict of every job that uses it.
#[derive(Default)]
pub struct Findings {
    pub warnings: Vec<Warning>,
    pub skipped: Skipped,
}

impl From<Vec<Warning>> for Findings {
    fn from(warnings: Vec<Warning>) -> Self {
        Self { warnings, ..Self::default() }
    }
}

impl Manifest {
    pub fn new(
        kind: Kind,
        source: &str,
        version: Option<&str>,
        findings: impl Into<Findings>,
    ) -> Self {
        let (source, version) = (source.to_owned(), version.map(str::to_owned));
        let Findings { warnings, skipped } = findings.into();
        Self { kind, source, version, warnings, skipped, bytes: 0, inodes: 0, unflushed_in: None }
    }

    /// What the entry took when it was last measured.
    pub(super) fn space(&self) -> Space {
        Space { bytes: self.bytes, inodes: self.inodes }
    }

    /// After a power cut, files that were never flushed may be empty.
    pub(super) fn is_sound(&self) -> bool {
        self.unflushed_in.as_ref().is_none_or(|boot| *boot == *BOOT_ID)
    }

    /// `None` if it is missing or damaged.
    pub(super) fn read(directory: &Path) -> io::Result<Option<Self>> {
        disk::read_json(&directory.join(MANIFEST))
    }

    /// What is left of the entry is never used again.
    pub(super) fn remove(directory: &Path) -> io::Result<()> {
        fs::remove_file(directory.join(MANIFEST))
    }

    pub(super) fn written_at(directory: &Path) -> Option<SystemTime> {
        directory.join(MANIFEST).metadata().and_then(|file| file.modified()).ok()
    }

    pub(super) fn write(&self, directory: &Path) -> io::Result<()> {
        disk::write_json(&directory.join(MANIFEST), self)
    }

    pub(super) fn measure_and_write(self, directory: &Path) -> io::Result<Self> {
        self.write_unflushed(disk::measure(directory), directory)
    }

    pub(super) fn write_unflushed(
        mut self,
        Space { bytes, inodes }: Space,
        directory: &Path,
    ) -> io::Result<Self> {
        (self.bytes, self.inodes) = (bytes, inodes);
        self.unflushed_in = Some(BOOT_ID.clone());
        self.write(directory).map(|()| self)
    }
}
