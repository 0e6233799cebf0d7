//! Splits a tree among several walks that run side by side.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

/// One walk's part of a tree. Every walk enters every directory, but the files and links of a
/// directory belong to one walk alone. So the walks need not talk to each other, and their
/// unpackers do not queue for a directory's lock.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    index: u64,
    count: u64,
}

impl Share {
    pub const WHOLE: Self = Self { index: 0, count: 1 };

    pub fn each_of(count: usize) -> impl Iterator<Item = Self> {
        let count = count as u64;
        (0..count).map(move |index| Self { index, count })
    }

    /// Whether the files and links of this directory are in the share.
    pub fn has_directory(self, path: &[u8]) -> bool {
        self.has_content_of(hash(path))
    }

    pub(super) fn has_content_of(self, directory_hash: u64) -> bool {
        directory_hash % self.count == self.index
    }
}

/// A hash that is the same in every walk.
pub(super) fn hash(path: &[u8]) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(path)
}
