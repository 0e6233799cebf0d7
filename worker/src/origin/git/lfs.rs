//! Files in Git LFS: finds their pointers in a checkout, and puts their content in their place.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    sync::atomic::AtomicU64,
    time::{Duration, SystemTime},
};

use gix_index::{
    entry::{Stage, Stat},
    hash::Kind,
};
use tokio_util::sync::CancellationToken;

use super::{
    Fault, Fetch, Location, Pin, Store, checkout::check_own, lfs_server, local::LocalRepository,
    program::Program,
};
use crate::{
    blocking,
    origin::{path, spool::Spool},
    printable,
    tree::{self, Roots},
};

const MAX_POINTER_BYTES: u64 = 1024;

/// A small file that stands for a large one.
pub(super) struct Pointer {
    pub path: Vec<u8>,
    pub sha256: String,
    pub size: u64,
}

impl Pointer {
    /// `None` if something else is at `path`.
    fn read(work_tree: &Path, path: Vec<u8>) -> Result<Option<Self>, Fault> {
        let (file, mut start) = (tree::join(work_tree, &path), Vec::new());
        if !file.symlink_metadata()?.is_file() {
            return Ok(None);
        }
        check_own(&file)?;
        File::open(file)?.take(MAX_POINTER_BYTES).read_to_end(&mut start)?;
        Ok(Self::parse(path, &String::from_utf8_lossy(&start)))
    }

    fn parse(path: Vec<u8>, text: &str) -> Option<Self> {
        let field = |name| text.lines().find_map(|line| line.strip_prefix(name));
        let is_digest = |digits: &&str| digits.len() == 64 && hex::decode(digits).is_ok();
        let sha256 = field("oid sha256:").filter(is_digest)?.to_ascii_lowercase();
        let size = field("size ")?.parse().ok()?;
        text.starts_with("version https://").then_some(Self { path, sha256, size })
    }

    pub fn link(&self) -> String {
        format!("has the LFS file {}", printable::text(&self.path))
    }
}

pub(super) async fn pointers(work_tree: &Path) -> Result<Vec<Pointer>, Fault> {
    let (mut paths, work_tree) = (Vec::new(), work_tree.to_owned());
    let git = Program::git(&work_tree.join(".git")).work_tree(&work_tree);
    let note = |path: &[u8]| {
        paths.push(path.to_vec());
        Ok(())
    };
    git.args(["ls-files", "-z", "--", ":(attr:filter=lfs)"])
        .records(0, &AtomicU64::default(), note)
        .await?;
    let read = move |path| Pointer::read(&work_tree, path).transpose();
    blocking::run(move |_| paths.into_iter().filter_map(read).collect()).await
}

/// Replaces the pointers with their content. Says whether any had to be transferred.
pub(super) async fn fill(
    fetch: &Fetch<'_>,
    store: &Store,
    location: &Location,
    pin: &Pin,
    work_tree: &Path,
    pointers: Vec<Pointer>,
) -> Result<bool, Fault> {
    let missing = pointers.iter().filter(|pointer| !store.lfs_object(&pointer.sha256).exists());
    let missing: BTreeMap<_, _> = missing.map(|pointer| (&pointer.sha256, pointer)).collect();
    let missing: Vec<_> = missing.into_values().collect();
    let has_transferred = !missing.is_empty();
    let local = match location {
        Location::Local(path) => Some((fetch.origins.grants.roots.clone(), path.clone())),
        Location::Remote(_) if missing.is_empty() => None,
        Location::Remote(url) => {
            let downloaded =
                lfs_server::download(fetch, url, &work_tree.join(".git"), pin, store, &missing)
                    .await;
            store.remeasure().await?;
            downloaded.map(|()| None)?
        }
    };

    let stored: Vec<_> = pointers.iter().map(|pointer| store.lfs_object(&pointer.sha256)).collect();
    let (work_tree, is_sha256) = (work_tree.to_owned(), pin.commit.len() > 40);
    blocking::run(move |stop| {
        for (pointer, stored) in pointers.iter().zip(stored) {
            let placed = match &local {
                Some((roots, path)) => open_local(roots, path, pointer)
                    .and_then(|content| place(content, &work_tree, pointer, stop)),
                // An object that has gone bad in the store is fetched again by the next attempt.
                None => place(File::open(&stored)?, &work_tree, pointer, stop).map_err(|fault| {
                    match fault {
                        Fault::ChecksumMismatch { .. } if fs::remove_file(&stored).is_ok() => {
                            Fault::unavailable("its copy in the cache was damaged")
                        }
                        other => other,
                    }
                }),
            };
            placed.map_err(|fault| fault.behind(pointer.link()))?;
        }
        refresh_index(&work_tree, is_sha256, &pointers).map_err(Fault::from)
    })
    .await?;
    Ok(has_transferred)
}

fn open_local(roots: &Roots, repository: &Path, pointer: &Pointer) -> Result<File, Fault> {
    let (objects, id) = (LocalRepository::find(roots, repository)?.common_dir, &pointer.sha256);
    let object: PathBuf = ["lfs/objects", &id[..2], &id[2..4], id].iter().collect();
    let absent =
        || Fault::NotFound("the repository lacks its content (run `git lfs fetch`)".into());
    let real_path = path::resolve(roots, &objects.join(object))
        .map_err(|fault| if matches!(fault, Fault::NoSuchPath) { absent() } else { fault })?;
    Ok(tree::open_file(&real_path)?.ok_or_else(absent)?.0)
}

fn place(
    content: File,
    work_tree: &Path,
    pointer: &Pointer,
    stop: &CancellationToken,
) -> Result<(), Fault> {
    let file = File::create(tree::join(work_tree, &pointer.path))?;
    let spool = Spool::new(Some(file.try_clone()?), u64::MAX);
    let found = spool.drain(content.take(pointer.size), stop)?;
    crate::origin::spool::check_sha256(Some(&pointer.sha256), &found)?;
    // Git compares the content of a file that is as new as the index, and would find no pointer.
    Ok(file.set_modified(SystemTime::now() - Duration::from_secs(2))?)
}

/// Notes the files' new sizes and times in the index, as git-lfs does. Git then takes them for
/// unchanged, also in a sandbox that has no git-lfs.
fn refresh_index(work_tree: &Path, is_sha256: bool, pointers: &[Pointer]) -> io::Result<()> {
    let failed = |error: &dyn std::fmt::Display| io::Error::other(error.to_string());
    let (path, hash) =
        (work_tree.join(".git/index"), if is_sha256 { Kind::Sha256 } else { Kind::Sha1 });
    let mut index =
        gix_index::File::at(&path, hash, false, Default::default()).map_err(|e| failed(&e))?;
    for pointer in pointers {
        let metadata =
            gix_index::fs::Metadata::from_path_no_follow(&tree::join(work_tree, &pointer.path))?;
        if let Some(entry) =
            index.entry_mut_by_path_and_stage(pointer.path[..].into(), Stage::Unconflicted)
        {
            entry.stat = Stat::from_fs(&metadata).map_err(|error| failed(&error))?;
        }
    }
    let mut bytes = Vec::new();
    index.write_to(&mut bytes, Default::default()).map_err(|error| failed(&error))?;
    fs::write(path, bytes)
}
