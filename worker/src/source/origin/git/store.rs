//! The objects that have been fetched from one repository, so that a later fetch brings only what
//! is new.
//!
//! A store is not a repository. It has only packs, and one record for each commit that is whole in
//! them. Git fetches into a repository of its own, which borrows the packs, and what arrived is
//! moved over afterwards. So a fetch that is killed leaves the store as it was.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
};

use super::{
    Fault, Fetch, GitCause, Location, Pin, Remote, diagnostics,
    layout::{self, Config},
    receive::{boundary_of, has_fewer_commits, receive},
};
use crate::{
    blocking,
    source::cache::{Cache, Entry, Key, Kind, Manifest},
};

/// A fetch tells the server of this many recent commits, which it then need not send again.
const KNOWN_COMMITS: usize = 32;
/// Each fetch adds a pack, and git slows down with their number. Past this a store starts afresh.
const MAX_RECORDS: usize = 256;
const RECORDS: &str = "records";
const TAGS: &str = "tags";

/// A store that has a certain commit.
pub(super) struct Store {
    cache: Cache,
    key: Key,
    entry: Entry,
    /// The commits at which that commit's history is cut off.
    pub boundary: Vec<String>,
    /// Whether this job has had anything transferred.
    pub was_fetched: bool,
    /// The bytes that it has fetched, until they are counted against its limits.
    pub fetched_bytes: u64,
    /// Whether the repository itself had less history than was wanted. It may have more next time.
    pub lacks_history: bool,
}

impl Store {
    /// Fetches the commit unless the store has it. Fails as busy while another job fetches into it.
    pub async fn with_commit(
        fetch: &Fetch<'_>,
        location: &Location,
        pin: &Pin,
        depth: u32,
    ) -> Result<Self, Fault> {
        let (cache, key) = (&fetch.origins.cache, location.key(fetch.origins));
        let open = || Ok::<_, Fault>(cache.get(&key)?.map(|entry| Self::new(cache, &key, entry)));
        let lock = cache.try_lock(&key)?;
        if let Some(store) = open()? {
            if let Ok(boundary) = read_commits(&store.records().join(record_name(pin, depth))) {
                return Ok(Self { boundary, ..store });
            } else if lock.is_some() && store.recent_records()?.len() >= MAX_RECORDS {
                store.discard();
            }
        }
        let _lock = lock.ok_or(Fault::Busy)?;
        let mut store = match open()? {
            Some(store) => store,
            None => Self::create(cache, &key, location)?,
        };
        match store.fetch(fetch, location, pin, depth).await {
            Ok(()) => Ok(store),
            Err(fault) => {
                if diagnostics::is(&fault, GitCause::Corrupt) || store.recent_records()?.is_empty()
                {
                    store.discard();
                }
                Err(fault)
            }
        }
    }

    /// Whether a job for this commit would have to wait for another's fetch.
    pub fn is_busy(cache: &Cache, key: &Key, pin: &Pin, depth: u32) -> bool {
        cache.is_locked(key)
            && !cache.has_file(key, &Path::new(RECORDS).join(record_name(pin, depth)))
    }

    fn new(cache: &Cache, key: &Key, entry: Entry) -> Self {
        let (cache, key) = (cache.clone(), key.clone());
        Self {
            cache,
            key,
            entry,
            boundary: Vec::new(),
            was_fetched: false,
            fetched_bytes: 0,
            lacks_history: false,
        }
    }

    fn create(cache: &Cache, key: &Key, location: &Location) -> io::Result<Self> {
        let empty = cache.scratch()?;
        for name in ["objects/pack", RECORDS, "lfs"] {
            fs::create_dir_all(empty.content().join(name))?;
        }
        let manifest = Manifest::new(Kind::Repository, &location.to_string(), None, Vec::new());
        Ok(Self::new(cache, key, cache.insert(key, empty, manifest)?))
    }

    pub fn objects(&self) -> PathBuf {
        self.entry.in_use.content().join("objects")
    }

    /// Where the content of a file in LFS is kept.
    pub fn lfs_object(&self, sha256: &str) -> PathBuf {
        self.entry.in_use.content().join("lfs").join(sha256)
    }

    fn records(&self) -> PathBuf {
        self.entry.in_use.content().join(RECORDS)
    }

    /// Where the tags that a commit's history reached are kept, as the server last listed them.
    pub fn tags_record(&self, pin: &Pin, depth: u32) -> io::Result<PathBuf> {
        let directory = self.entry.in_use.content().join(TAGS);
        fs::create_dir_all(&directory)?;
        Ok(directory.join(record_name(pin, depth)))
    }

    /// Moves over what was fetched into a repository that borrows from the store.
    pub async fn take_objects_of(&mut self, git_dir: &Path) -> io::Result<()> {
        let bytes = move_objects(&git_dir.join("objects"), &self.objects())?;
        self.fetched_bytes += bytes;
        self.was_fetched |= bytes > 0;
        if bytes > 0 { self.remeasure().await } else { Ok(()) }
    }

    pub async fn remeasure(&self) -> io::Result<()> {
        let (cache, key) = (self.cache.clone(), self.key.clone());
        blocking::run(move |_| cache.get(&key)?.map_or(Ok(()), |entry| cache.remeasure(&entry)))
            .await
    }

    /// Removes the store from the cache, unless another job is using it.
    pub fn discard(self) {
        drop(self.entry);
        self.cache.evict(&self.key);
    }

    /// The newest come first.
    fn recent_records(&self) -> io::Result<Vec<PathBuf>> {
        let mut records = Vec::new();
        for file in fs::read_dir(self.records())? {
            let file = file?;
            records.push((file.metadata()?.modified()?, file.path()));
        }
        records.sort();
        Ok(records.into_iter().rev().map(|(_, path)| path).collect())
    }

    async fn fetch(
        &mut self,
        fetch: &Fetch<'_>,
        location: &Location,
        pin: &Pin,
        depth: u32,
    ) -> Result<(), Fault> {
        let mut remote = Remote::open(fetch, location).await?;
        let scratch = self.cache.scratch()?;
        let git_dir = scratch.content();
        self.lend_to(&git_dir, pin)?;
        receive(&mut remote, &git_dir, pin, depth).await?;
        (self.boundary, self.was_fetched) = (boundary_of(&git_dir, pin).await?, true);
        self.lacks_history =
            !self.boundary.is_empty() && has_fewer_commits(&git_dir, pin, depth).await?;

        self.take_objects_of(&git_dir).await?;
        // No job looks for a record of the first name, but the next fetch builds on it.
        let name = if self.lacks_history {
            format!("{}.short", pin.commit)
        } else {
            record_name(pin, depth)
        };
        fs::write(scratch.path().join(&name), self.boundary.join("\n"))?;
        Ok(fs::rename(scratch.path().join(&name), self.records().join(name))?)
    }

    /// Makes a repository that has the store's recent commits.
    fn lend_to(&self, git_dir: &Path, pin: &Pin) -> io::Result<()> {
        self.lend_objects_to(git_dir, pin)?;
        let mut shallow = BTreeSet::new();
        for record in self.recent_records()?.into_iter().take(KNOWN_COMMITS) {
            let commit = record.file_stem().unwrap_or_default().to_string_lossy();
            if commit.len() == pin.commit.len() {
                write_had(git_dir, &commit)?;
                shallow.extend(read_commits(&record)?);
            }
        }
        layout::write_shallow(git_dir, &Vec::from_iter(shallow))
    }

    /// Makes a repository that has this one commit, with just the history that was wanted.
    pub fn lend_history_to(&self, git_dir: &Path, pin: &Pin) -> io::Result<()> {
        self.lend_objects_to(git_dir, pin)?;
        write_had(git_dir, &pin.commit)?;
        layout::write_shallow(git_dir, &self.boundary)
    }

    fn lend_objects_to(&self, git_dir: &Path, pin: &Pin) -> io::Result<()> {
        let config = Config::for_commit(&pin.commit).section("core", None, &[("bare", "true")]);
        layout::init(git_dir, &config, Some(&self.objects()))
    }
}

/// A fetch tells the server only of the commits that a ref names.
fn write_had(git_dir: &Path, commit: &str) -> io::Result<()> {
    fs::write(git_dir.join(format!("refs/heads/had-{commit}")), format!("{commit}\n"))
}

fn record_name(pin: &Pin, depth: u32) -> String {
    format!("{}.{depth}", pin.commit)
}

pub(super) fn read_commits(file: &Path) -> io::Result<Vec<String>> {
    Ok(fs::read_to_string(file)?.lines().map(str::to_owned).collect())
}

/// Gives their size. Git finds a pack by its index, so the index goes last.
fn move_objects(from: &Path, to: &Path) -> io::Result<u64> {
    let mut bytes = 0;
    for directory in fs::read_dir(from)? {
        let name = directory?.file_name();
        if name == "info" {
            continue;
        }
        fs::create_dir_all(to.join(&name))?;
        let files = fs::read_dir(from.join(&name))?.map(|file| Ok(file?.file_name()));
        let mut files = files.collect::<io::Result<Vec<_>>>()?;
        files.sort_by_key(|file| file.as_encoded_bytes().ends_with(b".idx"));
        for file in files {
            let fetched = from.join(&name).join(&file);
            bytes += fetched.metadata()?.len();
            fs::rename(fetched, to.join(&name).join(file))?;
        }
    }
    Ok(bytes)
}
