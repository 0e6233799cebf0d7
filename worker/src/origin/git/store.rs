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
    sync::atomic::AtomicU64,
};

use super::{
    Fault, Fetch, GitCause, Location, Pin, Remote, diagnostics,
    layout::{self, Config},
    program::Program,
};
use crate::{
    blocking,
    cache::{Cache, Entry, Key, Kind, Manifest},
};

/// A fetch tells the server of this many recent commits, which it then need not send again.
const KNOWN_COMMITS: usize = 32;
/// Each fetch adds a pack, and git slows down with their number. Past this a store starts afresh.
const MAX_RECORDS: usize = 256;
/// This is git's own number for all history.
const UNLIMITED_DEPTH: u32 = i32::MAX as u32;
const FETCH: [&str; 5] =
    ["fetch", "--progress", "--no-tags", "--no-recurse-submodules", "--no-write-fetch-head"];

/// A store that has a certain commit.
pub(super) struct Store {
    cache: Cache,
    key: Key,
    entry: Entry,
    /// The commits at which that commit's history is cut off.
    pub boundary: Vec<String>,
    pub was_fetched: bool,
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
        let record_name = format!("{}.{depth}", pin.commit);
        let open = || Ok::<_, Fault>(cache.get(&key)?.map(|entry| Self::new(cache, &key, entry)));
        let lock = cache.try_lock(&key)?;
        if let Some(store) = open()? {
            if let Ok(boundary) = read_commits(&store.records().join(&record_name)) {
                return Ok(Self { boundary, ..store });
            } else if lock.is_some() && store.recent_records()?.len() >= MAX_RECORDS {
                store.discard();
            }
        }
        let _lock = lock.ok_or(Fault::Busy)?;
        let store = match open()? {
            Some(store) => store,
            None => Self::create(cache, &key, location)?,
        };
        match store.fetch(fetch, location, pin, depth, &record_name).await {
            Ok(boundary) => Ok(Self { boundary, was_fetched: true, ..store }),
            Err(fault) => {
                if diagnostics::is(&fault, GitCause::Corrupt) || store.recent_records()?.is_empty()
                {
                    store.discard();
                }
                Err(fault)
            }
        }
    }

    fn new(cache: &Cache, key: &Key, entry: Entry) -> Self {
        let (cache, key) = (cache.clone(), key.clone());
        Self { cache, key, entry, boundary: Vec::new(), was_fetched: false }
    }

    fn create(cache: &Cache, key: &Key, location: &Location) -> io::Result<Self> {
        let empty = cache.scratch()?;
        for name in ["objects/pack", "records", "lfs"] {
            fs::create_dir_all(empty.content().join(name))?;
        }
        let manifest = Manifest::new(Kind::Repository, &location.to_string(), None, Vec::new());
        Ok(Self::new(cache, key, cache.insert(key, empty, manifest)?))
    }

    pub fn objects(&self) -> PathBuf {
        self.entry.lease.content().join("objects")
    }

    /// Where the content of a file in LFS is kept.
    pub fn lfs_object(&self, sha256: &str) -> PathBuf {
        self.entry.lease.content().join("lfs").join(sha256)
    }

    fn records(&self) -> PathBuf {
        self.entry.lease.content().join("records")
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

    /// Gives the commit's boundary.
    async fn fetch(
        &self,
        fetch: &Fetch<'_>,
        location: &Location,
        pin: &Pin,
        depth: u32,
        record_name: &str,
    ) -> Result<Vec<String>, Fault> {
        let mut remote = Remote::open(fetch, location).await?;
        let scratch = self.cache.scratch()?;
        let git_dir = scratch.content();
        self.lend_to(&git_dir, pin)?;
        receive(&mut remote, &git_dir, pin, depth).await?;
        let boundary = boundary_of(&git_dir, pin).await?;

        move_objects(&git_dir.join("objects"), &self.objects())?;
        let record = scratch.path().join(record_name);
        fs::write(&record, boundary.join("\n"))?;
        fs::rename(record, self.records().join(record_name))?;
        self.remeasure().await?;
        Ok(boundary)
    }

    /// Makes a repository that has the store's recent commits.
    fn lend_to(&self, git_dir: &Path, pin: &Pin) -> io::Result<()> {
        let config = Config::for_commit(&pin.commit).section("core", None, &[("bare", "true")]);
        layout::init(git_dir, &config, Some(&self.objects()))?;
        let mut shallow = BTreeSet::new();
        for record in self.recent_records()?.into_iter().take(KNOWN_COMMITS) {
            let commit = record.file_stem().unwrap_or_default().to_string_lossy();
            if commit.len() == pin.commit.len() {
                fs::write(git_dir.join(format!("refs/heads/had-{commit}")), format!("{commit}\n"))?;
                shallow.extend(read_commits(&record)?);
            }
        }
        layout::write_shallow(git_dir, &Vec::from_iter(shallow))
    }
}

/// Fetches the commit into `git_dir`, in the cheapest way that the server allows.
async fn receive(
    remote: &mut Remote<'_>,
    git_dir: &Path,
    pin: &Pin,
    depth: u32,
) -> Result<(), Fault> {
    let is_refused = |result: &Result<(), Fault>, cause| {
        result.as_ref().is_err_and(|fault| diagnostics::is(fault, cause))
    };
    let by_id = fetch_refs(remote, git_dir, depth, vec![pin.commit.clone()]).await;
    let is_old_server = is_refused(&by_id, GitCause::OldServer);
    if !is_old_server && !is_refused(&by_id, GitCause::UnknownRef) {
        return by_id;
    }
    let missing = || Fault::NoSuchRef(pin.commit.clone());
    if let Some(name) = &pin.name {
        let by_name =
            fetch_refs(remote, git_dir, depth, vec![format!("+{name}:refs/wanted")]).await;
        match by_name {
            Ok(()) if commit_at(git_dir, "refs/wanted").await == Some(pin.commit.clone()) => {
                return Ok(());
            }
            _ if is_refused(&by_name, GitCause::UnknownRef) => return Err(missing()),
            _ if is_refused(&by_name, GitCause::OldServer) => {}
            other => other?,
        }
    } else if !is_old_server {
        return Err(missing());
    }
    // The commit is the tip of no ref, so only the whole history can bring it. That is then cut here.
    let everything = ["+refs/heads/*:refs/all/heads/*", "+refs/tags/*:refs/all/tags/*"];
    let mut refspecs: Vec<_> = everything.map(str::to_owned).into();
    refspecs.extend(pin.name.iter().map(|name| format!("+{name}:refs/wanted")));
    fetch_refs(remote, git_dir, 0, refspecs).await?;
    commit_at(git_dir, &pin.commit).await.ok_or_else(missing)?;
    if depth > 0 {
        let git = Program::git(git_dir).env("GIT_ALLOW_PROTOCOL", "file").args(FETCH);
        git.args([format!("--depth={depth}")]).args([git_dir]).args([&pin.commit]).run().await?;
    }
    Ok(())
}

async fn fetch_refs(
    remote: &mut Remote<'_>,
    git_dir: &Path,
    depth: u32,
    refspecs: Vec<String>,
) -> Result<(), Fault> {
    let extent = match depth {
        0 if git_dir.join("shallow").exists() => format!("--depth={UNLIMITED_DEPTH}"),
        // The server's own history may be cut off.
        0 => "--update-shallow".to_owned(),
        _ => format!("--depth={depth}"),
    };
    remote.run(Some(git_dir), &[&FETCH[..], &[&extent]].concat(), &refspecs, |_| Ok(())).await
}

/// The commit that a name or an id leads to, if the repository has it.
async fn commit_at(git_dir: &Path, name: &str) -> Option<String> {
    let git = Program::git(git_dir).args(["rev-parse", "--verify", &format!("{name}^{{commit}}")]);
    git.text().await.ok()
}

/// Of all the commits at which the repository's history is cut off, those that `pin` reaches.
async fn boundary_of(git_dir: &Path, pin: &Pin) -> Result<Vec<String>, Fault> {
    if commit_at(git_dir, &pin.commit).await.as_ref() != Some(&pin.commit) {
        return Err(Fault::NoSuchRef(pin.commit.clone()));
    }
    let shallow: BTreeSet<_> = match read_commits(&git_dir.join("shallow")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        commits => commits?.into_iter().collect(),
    };
    let mut boundary = Vec::new();
    let roots = Program::git(git_dir).args(["rev-list", "--max-parents=0", &pin.commit, "--"]);
    let note = |line: &[u8]| {
        boundary.extend(shallow.get(&*String::from_utf8_lossy(line)).cloned());
        Ok(())
    };
    roots.records(b'\n', &AtomicU64::default(), note).await.map_err(diagnostics::blame_store)?;
    Ok(boundary)
}

fn read_commits(file: &Path) -> io::Result<Vec<String>> {
    Ok(fs::read_to_string(file)?.lines().map(str::to_owned).collect())
}

/// Git finds a pack by its index, so the index goes last.
fn move_objects(from: &Path, to: &Path) -> io::Result<()> {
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
            fs::rename(from.join(&name).join(&file), to.join(&name).join(file))?;
        }
    }
    Ok(())
}
