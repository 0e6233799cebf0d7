//! Writes the files of one commit.

use std::{path::Path, sync::atomic::AtomicU64};

use super::{
    Fault, Fetch, Pin,
    program::Program,
    submodules::{Gitlink, MAX_SUBMODULES},
};
use crate::source::{
    cache::Space,
    tree::{Limit, Limits},
};

/// Linux's `PATH_MAX`. Git cannot check out a longer path.
const MAX_PATH_BYTES: usize = 4096;

/// What a commit has that takes more than a plain checkout.
#[derive(Default)]
pub(super) struct Extras {
    /// Past the limit on submodules, the rest are left off.
    pub gitlinks: Vec<Gitlink>,
    pub has_attributes: bool,
}

/// Takes the files from what is `left` of the limits first, since a tiny pack can hold a vast tree.
pub(super) async fn write(
    fetch: &Fetch<'_>,
    work_tree: &Path,
    pin: &Pin,
    left: &mut Limits,
) -> Result<Extras, Fault> {
    let git = || Program::git(&work_tree.join(".git")).work_tree(work_tree);
    let (before, max_directories) = (*left, fetch.limits.files);
    let (mut extras, mut directories_left) = (Extras::default(), max_directories);
    let count = |record: &[u8]| {
        // A record is `MODE TYPE ID SIZE\tPATH`.
        let mut halves = record.splitn(2, |&byte| byte == b'\t');
        let fields = String::from_utf8_lossy(halves.next().unwrap_or_default());
        let path = halves.next().unwrap_or_default();
        let fields: Vec<_> = fields.split_ascii_whitespace().collect();
        let [_, kind, id, size] = fields[..] else { return Ok(()) };
        let entries = if kind == "tree" { &mut directories_left } else { &mut left.files };
        *entries = entries.checked_sub(1).ok_or(Limit::Files)?;
        left.bytes = left.bytes.checked_sub(size.parse().unwrap_or(0)).ok_or(Limit::Bytes)?;
        extras.has_attributes |= path.ends_with(b".gitattributes");
        if kind == "commit" && path.len() > MAX_PATH_BYTES {
            return Err(Limit::PathLength(MAX_PATH_BYTES).into());
        } else if kind == "commit" && extras.gitlinks.len() <= MAX_SUBMODULES {
            extras
                .gitlinks
                .extend(Pin::of_commit(id).map(|pin| Gitlink { path: path.to_vec(), pin }));
        }
        Ok(())
    };
    let listing = git().args(["ls-tree", "-r", "-t", "-l", "-z", &pin.commit]);
    listing.records(0, &AtomicU64::default(), count).await?;
    let inodes = (before.files - left.files) + (max_directories - directories_left);
    fetch.make_room(Space { bytes: before.bytes - left.bytes, inodes }).await?;
    git().args(["read-tree", "--reset", "-u", &pin.commit]).run().await?;
    Ok(extras)
}

/// A crafted commit can give a symlink and a directory one name, and so lead a write out of the tree.
pub(super) fn check_own(path: &Path) -> Result<(), Fault> {
    match path.canonicalize()? == path {
        true => Ok(()),
        false => Err(Fault::Failed("its commit has two entries with one name".to_owned())),
    }
}
