//! Splits a tree among several walks that run side by side.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use tokio::sync::{Semaphore, SemaphorePermit};

/// Every job gets one thread or stream. Extra ones come from this budget, which all jobs share.
pub struct SpareStreams(Semaphore);

impl SpareStreams {
    /// `streams` is the most that one tree may have, counting its first.
    pub fn new(streams: usize) -> Self {
        Self(Semaphore::new(streams.saturating_sub(1)))
    }

    /// Takes those that are free now, up to `most`. Dropping them gives them back.
    pub fn take(&self, most: usize) -> Vec<SemaphorePermit<'_>> {
        std::iter::from_fn(|| self.0.try_acquire().ok()).take(most).collect()
    }
}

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
