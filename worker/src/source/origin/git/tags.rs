//! The tags that point into a commit's history, as far as that was fetched.
//!
//! The server's list decides which they are, and never what the store happens to hold. There may
//! be any number of them, so they stay on the disk, in the form of git's `packed-refs`.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, BufWriter, Write},
    path::{Path, PathBuf},
    sync::atomic::AtomicU64,
};

use super::{
    Fault, Fetch, GitCause, Location, Pin, Remote, Store, diagnostics,
    listing::{self, Ref, TAGS},
    program::Program,
    receive::FETCH,
};
use crate::{
    blocking,
    source::{cache::InUse, origin::spool::Spool},
    spill_map::SpillMap,
};

/// The ids of this many tags fit on any command line.
const TAGS_PER_FETCH: usize = 1500;

pub(super) struct Tags {
    scratch: InUse,
    /// A hash of all the repository's tags, if the server was asked.
    pub listed: Option<String>,
}

impl Tags {
    /// The objects of the annotated tags are in the store afterwards.
    pub async fn reached_by(
        fetch: &Fetch<'_>,
        store: &mut Store,
        location: &Location,
        pin: &Pin,
        depth: u32,
    ) -> Result<Self, Fault> {
        let mut tags = Self { scratch: fetch.origins.cache.scratch()?, listed: None };
        let record = store.tags_record(pin, depth)?;
        // A commit that was given by its id, and is in the store, costs no request.
        let is_known = pin.tags.is_none() && !store.was_fetched && record.exists();
        if is_known && matches!(location, Location::Remote(_)) {
            fs::copy(record, tags.file())?;
            return Ok(tags);
        }

        let mut remote = Remote::open(fetch, location).await?;
        let (git_dir, all) = (tags.scratch.path().join("git"), tags.scratch.path().join("all"));
        store.lend_history_to(&git_dir, pin)?;
        let mut targets = Targets::default();
        tags.listed = Some(list(&mut remote, &all, &mut targets).await?);
        targets.mark_history(&git_dir, pin).await?;
        receive(&mut remote, &git_dir, &all, targets, &tags.file()).await?;
        store.take_objects_of(&git_dir).await?;
        fs::copy(tags.file(), &all)?;
        fs::rename(all, record)?;
        Ok(tags)
    }

    pub fn file(&self) -> PathBuf {
        self.scratch.content()
    }

    /// A hash of these tags.
    pub async fn sha256(&self) -> Result<String, Fault> {
        let file = File::open(self.file())?;
        blocking::run(move |stop| Spool::new(None, u64::MAX).drain(file, stop)).await
    }
}

/// What the tags point to, and which of those objects are commits of the history.
#[derive(Default)]
struct Targets {
    marks: SpillMap,
    count: u64,
}

impl Targets {
    const REACHED: &[u8] = b"reached";

    fn add(&mut self, id: &[u8]) -> io::Result<()> {
        self.count += 1;
        self.marks.insert(id, b"").map_err(io::Error::other)
    }

    async fn mark_history(&mut self, git_dir: &Path, pin: &Pin) -> Result<(), Fault> {
        if self.count == 0 {
            return Ok(());
        }
        let marks = &mut self.marks;
        let mark = |commit: &[u8]| {
            if marks.get(commit).map_err(io::Error::other)?.is_some() {
                marks.insert(commit, Self::REACHED).map_err(io::Error::other)?;
            }
            Ok(())
        };
        let history = Program::git(git_dir).args(["rev-list", &pin.commit, "--"]);
        history.records(b'\n', &AtomicU64::default(), mark).await.map_err(diagnostics::blame_store)
    }

    fn is_reached(&self, id: &[u8]) -> io::Result<bool> {
        Ok(self.marks.get(id).map_err(io::Error::other)?.is_some_and(|mark| mark == Self::REACHED))
    }
}

/// Writes a line of `TARGET ID NAME` for every tag into the file `all`, and gives their hash.
async fn list(remote: &mut Remote<'_>, all: &Path, targets: &mut Targets) -> Result<String, Fault> {
    let mut lines = BufWriter::new(File::create(all)?);
    let note = |listed: &Ref| {
        if listed.is_tag() {
            targets.add(listed.peeled.as_bytes())?;
            write!(lines, "{} {} ", listed.peeled, listed.id)?;
            lines.write_all(&[&listed.name[..], b"\n"].concat())?;
        }
        Ok(())
    };
    let listing = listing::list(remote, &[TAGS], note).await?;
    lines.flush()?;
    Ok(listing.tags)
}

/// Writes the tags that are reached to `packed_refs`, and fetches the annotated ones into `git_dir`.
async fn receive(
    remote: &mut Remote<'_>,
    git_dir: &Path,
    all: &Path,
    targets: Targets,
    packed_refs: &Path,
) -> Result<(), Fault> {
    let (mut reached, mut annotated) = (BufWriter::new(File::create(packed_refs)?), Vec::new());
    for line in BufReader::new(File::open(all)?).split(b'\n') {
        let line = line?;
        let words: Vec<_> = line.split(|&byte| byte == b' ').collect();
        let [target, id, name] = words[..] else { continue };
        if !targets.is_reached(target)? {
            continue;
        }
        reached.write_all(&[id, b" ", name, b"\n"].concat())?;
        annotated.extend((id != target).then(|| String::from_utf8_lossy(id).into_owned()));
        if annotated.len() == TAGS_PER_FETCH {
            fetch_objects(remote, git_dir, &std::mem::take(&mut annotated)).await?;
        }
    }
    if !annotated.is_empty() {
        fetch_objects(remote, git_dir, &annotated).await?;
    }
    Ok(reached.flush()?)
}

async fn fetch_objects(
    remote: &mut Remote<'_>,
    git_dir: &Path,
    ids: &[String],
) -> Result<(), Fault> {
    remote.run(Some(git_dir), &FETCH, ids, |_| Ok(())).await.map_err(|fault| {
        let causes = [GitCause::UnknownRef, GitCause::OldServer];
        match causes.into_iter().any(|cause| diagnostics::is(&fault, cause)) {
            true => Fault::unavailable("one of its tags was moved or deleted during the fetch"),
            false => fault,
        }
    })
}
