//! How one upload stands. That is a file in its entry of the cache.

use std::{
    fs::{self, File},
    io,
    path::PathBuf,
    time::SystemTime,
};

use longshore_messages::{ErrorInfo, UploadedTree};
use serde::{Deserialize, Serialize};

use super::SILENCE;
use crate::{
    printable,
    source::cache::{Cache, Entry, Kind, Manifest, Tag, read_json, write_json},
};

const FILE: &str = "upload.json";

#[derive(Serialize, Deserialize)]
pub(super) struct State {
    /// Those of the pieces that have arrived.
    pub bytes: u64,
    pub heard_at: SystemTime,
    pub end: Option<Result<UploadedTree, ErrorInfo>>,
}

impl Default for State {
    fn default() -> Self {
        Self { bytes: 0, heard_at: SystemTime::UNIX_EPOCH, end: None }
    }
}

impl State {
    pub fn peek(cache: &Cache, tag: &Tag) -> Option<Self> {
        Record::find(cache, tag.clone()).ok()??.state().ok()
    }

    pub fn is_awaited(&self) -> bool {
        let silence = self.heard_at.elapsed().unwrap_or_else(|ahead| ahead.duration());
        self.end.is_none() && silence > SILENCE
    }
}

/// An upload's entry, which is not evicted while this is held.
pub(super) struct Record {
    pub tag: Tag,
    pub entry: Entry,
}

impl Record {
    pub fn find(cache: &Cache, tag: Tag) -> io::Result<Option<Self>> {
        Ok(cache.get(&tag.key())?.map(|entry| Self { tag, entry }))
    }

    pub fn find_or_begin(cache: &Cache, tag: Tag, path: &str) -> io::Result<Self> {
        if let Some(found) = Self::find(cache, tag.clone())? {
            return Ok(found);
        }
        let scratch = cache.scratch()?;
        fs::create_dir(scratch.content())?;
        let manifest = Manifest::new(Kind::Upload, &printable::path(path), None, Vec::new());
        // Another step may have been first, and then this one's directory is not the entry.
        let _held = cache.insert(&tag.key(), scratch, manifest)?;
        Self::find(cache, tag)?.ok_or(io::ErrorKind::NotFound.into())
    }

    pub fn directory(&self) -> PathBuf {
        self.entry.in_use.content()
    }

    pub fn state(&self) -> io::Result<State> {
        Ok(read_json(&self.entry.in_use.path().join(FILE))?.unwrap_or_default())
    }

    /// No other worker changes the entry meanwhile.
    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> io::Result<T> {
        let lock = File::open(self.directory())?;
        lock.lock()?;
        let mut state = self.state()?;
        let result = change(&mut state);
        write_json(&self.entry.in_use.path().join(FILE), &state).map(|()| result)
    }
}
