//! The set of paths that a repository tracks, read from its index.

use std::{
    hash::{BuildHasher, RandomState},
    path::Path,
    sync::Mutex,
};

use filetime::FileTime;
use gix_index::{State, decode, entry::Flags, hash::Kind};

use super::{Roots, TreeError, TreeErrorKind};

/// An index of this size lists about 2.5 million files.
const MAX_INDEX_BYTES: u64 = 256 << 20;

/// A decoded index takes over twice its file's size, so the process holds one at a time.
static DECODING: Mutex<()> = Mutex::new(());

/// Keyed 64-bit hashes of the tracked paths and of their directories: 8 bytes a path.
#[derive(Default)]
pub(super) struct Tracked {
    hasher: RandomState,
    ignores_case: bool,
    sorted_hashes: Vec<u64>,
    /// Whether some entry is marked as not checked out.
    pub is_sparse: bool,
}

impl Tracked {
    /// The set is empty if the repository has no index.
    pub fn read(git_dir: &Path, roots: &Roots, ignores_case: bool) -> Result<Self, TreeError> {
        let _alone = DECODING.lock();
        let mut tracked = Self { ignores_case, ..Self::default() };
        let Some(index) = decode(&git_dir.join("index"), roots)? else { return Ok(tracked) };
        tracked.add(&index, &[]);
        // A split index holds only the changes to a shared one.
        if let Some(link) = index.link() {
            let shared = git_dir.join(format!("sharedindex.{}", link.shared_index_checksum));
            if let Some(shared) = decode(&shared, roots)? {
                let mut deleted = Vec::new();
                if let Some(bitmaps) = &link.bitmaps {
                    let count = shared.entries().len();
                    bitmaps.delete.for_each_set_bit(|at| (at < count).then(|| deleted.push(at)));
                }
                tracked.add(&shared, &deleted);
            }
        }
        tracked.sorted_hashes.sort_unstable();
        Ok(tracked)
    }

    /// Whether `path` is tracked, or is a directory that holds something tracked.
    pub fn contains(&self, path: &[u8]) -> bool {
        !path.is_empty() && self.sorted_hashes.binary_search(&self.hash(path)).is_ok()
    }

    fn hash(&self, path: &[u8]) -> u64 {
        if self.ignores_case {
            self.hasher.hash_one(path.to_ascii_lowercase())
        } else {
            self.hasher.hash_one(path)
        }
    }

    fn add(&mut self, index: &State, deleted: &[usize]) {
        let mut previous: &[u8] = &[];
        for (position, entry) in index.entries().iter().enumerate() {
            if deleted.binary_search(&position).is_ok() {
                continue;
            }
            self.is_sparse |= entry.flags.contains(Flags::SKIP_WORKTREE);
            let path: &[u8] = entry.path(index);
            // The index is sorted, so the directories shared with the last entry are in already.
            let shared = path.iter().zip(previous).take_while(|(a, b)| a == b).count();
            let slashes = path.iter().enumerate().skip(shared).filter(|(_, byte)| **byte == b'/');
            for end in slashes.map(|(at, _)| at).chain([path.len()]) {
                self.sorted_hashes.push(self.hash(&path[..end]));
            }
            previous = path;
        }
    }
}

fn decode(path: &Path, roots: &Roots) -> Result<Option<State>, TreeError> {
    let Some(bytes) = roots.read_rules(path, MAX_INDEX_BYTES)? else { return Ok(None) };
    let options = decode::Options {
        thread_limit: Some(1),
        alloc_limit_bytes: Some(MAX_INDEX_BYTES as usize),
        ..decode::Options::default()
    };
    // The file does not say which hash its repository uses; with the wrong one it does not decode.
    let decode_as = |hash| State::from_bytes(&bytes, FileTime::zero(), hash, options);
    match decode_as(Kind::Sha1).or_else(|first| decode_as(Kind::Sha256).map_err(|_| first)) {
        Ok((index, _)) => Ok(Some(index)),
        Err(error) => Err(TreeError::new(path, TreeErrorKind::DamagedIndex(error.to_string()))),
    }
}
