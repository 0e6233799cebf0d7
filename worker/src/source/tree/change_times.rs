//! Whether a file's ctime proves that its content is the same.
//!
//! That holds where this kernel stamps every change. An image has whatever times its maker chose,
//! and the next image may get the same device and inode numbers. A server or a FUSE program reports
//! what it likes, and late.

use std::{collections::HashMap, os::fd::BorrowedFd};

use super::Stat;

/// For each device that a walk has met, whether this kernel stamps its files.
#[derive(Default)]
pub(super) struct ChangeTimes(HashMap<u64, bool>);

impl ChangeTimes {
    /// This is false for a device that has not been [learnt](Self::learn).
    pub fn vouch_for(&self, stat: Stat) -> bool {
        // `mkfs` writes whole seconds when it fills a new file system from a directory.
        stat.version.ctime().subsec_nanos() != 0
            && self.0.get(&stat.version.device()) == Some(&true)
    }

    pub fn learn(&mut self, file: BorrowedFd<'_>, stat: Stat) {
        self.0.entry(stat.version.device()).or_insert_with(|| is_stamped_by_kernel(file));
    }
}

/// overlayfs is not among these, since it shows the times of the images beneath it.
#[cfg(target_os = "linux")]
fn is_stamped_by_kernel(file: BorrowedFd<'_>) -> bool {
    const EXT: u32 = 0xef53;
    const XFS: u32 = 0x5846_5342;
    const BTRFS: u32 = 0x9123_683e;
    const TMPFS: u32 = 0x0102_1994;
    const ZFS: u32 = 0x2fc1_2fc1;
    const F2FS: u32 = 0xf2f5_2010;
    const BCACHEFS: u32 = 0xca45_1a4e;
    rustix::fs::fstatfs(file).is_ok_and(|found| {
        matches!(found.f_type as u32, EXT | XFS | BTRFS | TMPFS | ZFS | F2FS | BCACHEFS)
    })
}

#[cfg(not(target_os = "linux"))]
fn is_stamped_by_kernel(_: BorrowedFd<'_>) -> bool {
    false
}
