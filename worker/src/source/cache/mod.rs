//! Fetched trees on disk, shared by the workers of a host.
//!
//! An entry is built in `scratch` and then renamed into `entries`, so a kill leaves no half entry.
//! Whoever uses a directory holds a shared lock on it, and only one that nobody holds is deleted.
//!
//! ```text
//! v1/entries/KEY/{manifest.json, content}
//! v1/scratch/RANDOM/    being built, or waiting to be deleted
//! v1/locks/KEY          held while one job fetches that thing
//! v1/latest/KEY         what a URL without a checksum last served
//! v1/pieces/KEY         which entry has a piece of an upload
//! ```

mod disk;
mod entry;
mod latest;
mod no_room;
mod pieces;
mod room;
mod shares;
mod space;
#[cfg(test)]
mod tests;
mod upkeep;

use std::{
    collections::HashMap,
    fmt, fs, io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use sha2::{Digest, Sha256};
use tokio::sync::Notify;

pub use self::{
    disk::{disk_usage, read_json, remove_tree, write_json},
    entry::{BOOT_ID, Entry, Findings, InUse, Kind, Manifest, Skipped},
    latest::{Etag, Latest},
    no_room::NoRoom,
    pieces::Tag,
    room::Meter,
    space::{Space, room_at},
    upkeep::Listed,
};
use crate::file_lock::{self, Lock};

/// The version of the layout. A later one takes another directory, and starts empty.
const VERSION: &str = "v1";
const ENTRIES: &str = "entries";
const SCRATCH: &str = "scratch";
const LOCKS: &str = "locks";
const LATEST: &str = "latest";
const PIECES: &str = "pieces";

/// The name of an entry: a hash of all that decides its content.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Key(String);

impl Key {
    pub fn of(parts: &[&dyn fmt::Display]) -> Self {
        let parts: Vec<_> = parts.iter().map(ToString::to_string).collect();
        Self(hex::encode(Sha256::digest(serde_json::Value::from(parts).to_string())))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Clones share one cache.
#[derive(Clone)]
pub struct Cache {
    root: PathBuf,
    max_bytes: u64,
    chores: Arc<Chores>,
    /// In one job's handle, the directories that it has taken, and what earlier jobs had put there.
    taken: Option<Arc<Mutex<HashMap<Key, Space>>>>,
}

/// What the upkeep has to do.
#[derive(Default)]
struct Chores {
    /// Whether the entries may take more than the cache's size.
    may_be_too_large: AtomicBool,
    /// This is notified when a directory is let go.
    wake: Notify,
}

impl Cache {
    /// Nothing is made on disk until it is needed.
    pub fn new(directory: &Path, max_bytes: u64) -> Self {
        // Git runs in other working directories, and gets these paths.
        let root = std::path::absolute(directory).unwrap_or(directory.to_owned()).join(VERSION);
        Self { root, max_bytes, chores: Arc::default(), taken: None }
    }

    pub fn directory(&self) -> &Path {
        self.root.parent().unwrap_or(&self.root)
    }

    pub fn max_bytes(&self) -> u64 {
        self.max_bytes
    }

    /// Makes the directories that are missing. They are private, since fetched trees may be.
    pub fn prepare(&self) -> io::Result<()> {
        let mut builder = fs::DirBuilder::new();
        builder.recursive(true).mode(0o700);
        let mut parts = [ENTRIES, SCRATCH, LOCKS, LATEST, PIECES].into_iter();
        parts.try_for_each(|part| builder.create(self.root.join(part)))
    }

    /// Takes an entry into use, if it is there.
    pub fn get(&self, key: &Key) -> io::Result<Option<Entry>> {
        let Some(in_use) = InUse::take(self.path(ENTRIES, key), self)? else {
            return Ok(None);
        };
        let entry = Entry::open(in_use)?;
        match &entry {
            Some(entry) => self.note_taken(&entry.in_use, entry.manifest.space()),
            None => _ = self.evict(key),
        }
        Ok(entry)
    }

    /// Whether an entry is there, without taking it into use.
    pub fn has(&self, key: &Key) -> bool {
        self.path(ENTRIES, key).exists()
    }

    /// The same for one file in an entry's content.
    pub fn has_file(&self, key: &Key, file: &Path) -> bool {
        self.path(ENTRIES, key).join(entry::CONTENT).join(file).exists()
    }

    /// The right to fetch one thing. `None` while another job has it.
    pub fn try_lock(&self, key: &Key) -> io::Result<Option<Lock>> {
        self.prepare()?;
        Lock::try_take(self.path(LOCKS, key))
    }

    pub fn is_locked(&self, key: &Key) -> bool {
        file_lock::is_locked(&self.path(LOCKS, key))
    }

    /// A new, empty directory. Unless it is inserted, it is deleted once it is let go.
    pub fn scratch(&self) -> io::Result<InUse> {
        self.prepare()?;
        loop {
            let path = self.new_scratch_path();
            fs::DirBuilder::new().mode(0o700).create(&path)?;
            // Until it is held, another worker's upkeep may take it for a leftover.
            if let Some(in_use) = InUse::take(path, self)? {
                self.note_taken(&in_use, Space::default());
                return Ok(in_use);
            }
        }
    }

    /// Makes an entry of what was built at [`InUse::content`]. This walks it to measure it.
    pub fn insert(&self, key: &Key, mut built: InUse, manifest: Manifest) -> io::Result<Entry> {
        let manifest = manifest.measure_and_write(built.path())?;
        // If an entry of this name is in the way, this one serves its job and is then deleted.
        built.move_unless_taken(self.path(ENTRIES, key))?;
        self.note_taken(&built, Space::default());
        self.note_growth();
        Ok(Entry { in_use: built, manifest })
    }

    /// Measures an entry anew, after something was added to it.
    pub fn remeasure(&self, entry: &Entry) -> io::Result<()> {
        entry.manifest.clone().measure_and_write(entry.in_use.path())?;
        self.note_growth();
        Ok(())
    }

    fn note_growth(&self) {
        self.chores.may_be_too_large.store(true, Relaxed);
        self.chores.wake.notify_one();
    }

    fn path(&self, part: &str, key: &Key) -> PathBuf {
        self.root.join(part).join(&key.0)
    }

    fn new_scratch_path(&self) -> PathBuf {
        self.path(SCRATCH, &Key::of(&[&uuid::Uuid::new_v4()]))
    }

    /// The names in one part of the cache. Files that we did not make are passed over.
    fn keys(&self, part: &str) -> io::Result<Vec<Key>> {
        let listing = match fs::read_dir(self.root.join(part)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            listing => listing?,
        };
        let names = listing.flatten().filter_map(|found| found.file_name().into_string().ok());
        Ok(names.filter(|name| name.len() == 64 && hex::decode(name).is_ok()).map(Key).collect())
    }
}
