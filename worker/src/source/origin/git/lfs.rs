//! Files in Git LFS: puts their content in the place of their pointers.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use tokio_util::sync::CancellationToken;

use super::{
    Fault, Fetch, Location, Pin, Store,
    layout::{self, Config},
    lfs_server,
    local::LocalRepository,
    program::Program,
};
use crate::{
    blocking, printable,
    source::{
        origin::{path, spool::Spool},
        tree::{self, Limit, Roots},
    },
};

const FILTER: &str = include_str!("scripts/lfs-filter.sh");

/// A small file that stands for a large one.
#[derive(Clone)]
pub(super) struct Pointer {
    pub path: Vec<u8>,
    pub sha256: String,
    pub size: u64,
}

impl Pointer {
    pub fn link(&self) -> String {
        format!("has the LFS file {}", printable::text(&self.path))
    }

    /// Where git-lfs keeps the content, below a `.git`.
    fn object_path(&self) -> PathBuf {
        let id = &self.sha256;
        ["lfs", "objects", &id[..2], &id[2..4], id].iter().collect()
    }
}

/// Replaces the pointers with their content. What it transfers is noted in the store.
pub(super) async fn fill(
    fetch: &Fetch<'_>,
    store: &mut Store,
    location: &Location,
    pin: &Pin,
    work_tree: &Path,
    pointers: Vec<Pointer>,
) -> Result<(), Fault> {
    let missing = pointers.iter().filter(|pointer| !store.lfs_object(&pointer.sha256).exists());
    let missing: BTreeMap<_, _> = missing.map(|pointer| (&pointer.sha256, pointer)).collect();
    let missing: Vec<_> = missing.into_values().collect();
    store.was_fetched |= !missing.is_empty();
    let local = match location {
        Location::Local(path) => Some((fetch.origins.grants.roots.clone(), path.clone())),
        Location::Remote(_) if missing.is_empty() => None,
        Location::Remote(url) => {
            let bytes = missing.iter().map(|pointer| pointer.size).fold(0, u64::saturating_add);
            if bytes > fetch.limits.bytes {
                return Err(Limit::Bytes.into());
            }
            lfs_server::download(fetch, url, &work_tree.join(".git"), pin, store, &missing).await?;
            store.fetched_bytes += bytes;
            None
        }
    };

    let stored: Vec<_> = pointers.iter().map(|pointer| store.lfs_object(&pointer.sha256)).collect();
    let work_tree = work_tree.to_owned();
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
        Ok(())
    })
    .await
}

fn open_local(roots: &Roots, repository: &Path, pointer: &Pointer) -> Result<File, Fault> {
    let object = LocalRepository::find(roots, repository)?.common_dir.join(pointer.object_path());
    let absent =
        || Fault::NotFound("the repository lacks its content (run `git lfs fetch`)".into());
    let real_path = path::resolve(roots, &object)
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
    let found = Spool::new(Some(file), u64::MAX).drain(content.take(pointer.size), stop)?;
    crate::source::origin::spool::check_sha256(Some(&pointer.sha256), &found)
}

/// Copies the files that were filled into `.git/lfs`, where a clone has them too. Without that,
/// `git reset --hard` would put the pointers back. Gives the bytes that this took.
pub(super) async fn keep_objects(work_tree: &Path, pointers: Vec<Pointer>) -> io::Result<u64> {
    let work_tree = work_tree.to_owned();
    blocking::run(move |stop| {
        let mut bytes = 0;
        for pointer in pointers.iter().take_while(|_| !stop.is_cancelled()) {
            let object = work_tree.join(".git").join(pointer.object_path());
            let absent: Vec<_> = object.ancestors().take_while(|path| !path.exists()).collect();
            if let [_, directories @ ..] = &absent[..] {
                directories.iter().rev().try_for_each(|path| layout::make_directory(path))?;
                bytes += layout::copy(&tree::join(&work_tree, &pointer.path), &object)?;
            }
        }
        Ok(bytes)
    })
    .await
}

/// Lets git take the filled files for unchanged, also in a sandbox that has no git-lfs.
pub(super) async fn set_up_filter(
    git_dir: &Path,
    pin: &Pin,
    config: Config,
) -> Result<Config, Fault> {
    // Git would take a file for changed if the index had its pointer's size. A new one has no sizes.
    Program::git(git_dir).args(["read-tree", &pin.commit]).run().await?;
    layout::write(&git_dir.join("lfs/filter"), FILTER)?;
    // git-lfs sets `process`, which wins over these. Through `sh`, they work on a `noexec` mount.
    let filter = r#"sh "$(git rev-parse --git-common-dir)/lfs/filter""#;
    let (clean, smudge) = (format!("{filter} clean"), format!("{filter} smudge"));
    Ok(config.section("filter", Some("lfs"), &[("clean", &clean), ("smudge", &smudge)]))
}
