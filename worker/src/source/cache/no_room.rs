//! Why a job is refused room on the cache's disk.

use std::fmt;

use indicatif::HumanBytes;

use super::Space;
use crate::retry::{Retry, Retryable};

/// A job needs more of the cache's disk than it can have.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub struct NoRoom {
    pub(super) needed: Space,
    pub(super) available: Space,
    /// It is a shortage if other jobs hold what is missing.
    pub(super) retry: Retry,
}

impl fmt::Display for NoRoom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { needed, available, retry } = self;
        if needed.inodes > available.inodes {
            write!(f, "needs at least {} inodes, and can have {}", needed.inodes, available.inodes)
        } else if needed.bytes > available.bytes {
            let [needed, available] = [needed.bytes, available.bytes].map(HumanBytes);
            write!(f, "needs at least {needed} of disk, and can have {available}")
        } else {
            write!(f, "has filled the disk or its quota")
        }?;
        let others =
            if *retry == Retry::Shortage { " beside what other jobs have fetched" } else { "" };
        write!(f, "{others}; load less, or give --cache-dir, or for `import` TMPDIR, more room")
    }
}

impl Retryable for NoRoom {
    fn retry(&self) -> Retry {
        self.retry
    }
}
