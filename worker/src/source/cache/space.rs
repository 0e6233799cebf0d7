//! How much of a disk is free, and the floor that is kept for the ledger and the engine.

use std::{io, ops::Add, os::unix::fs::MetadataExt, path::Path};

/// The floor is one part in this many of a disk, up to [`HIGHEST_FLOOR`].
const FLOOR_SHARE: u64 = 16;
const HIGHEST_FLOOR: Space = Space { bytes: 512 << 20, inodes: 16 << 10 };

/// An amount of a disk. Either part can run out first.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Space {
    pub bytes: u64,
    pub inodes: u64,
}

impl Space {
    pub fn of_bytes(bytes: u64) -> Self {
        Self { bytes, inodes: 0 }
    }

    /// The larger of each part.
    pub fn max(self, other: Self) -> Self {
        Self { bytes: self.bytes.max(other.bytes), inodes: self.inodes.max(other.inodes) }
    }

    pub fn holds(self, other: Self) -> bool {
        self.bytes >= other.bytes && self.inodes >= other.inodes
    }

    /// What is left without `other`, or nothing.
    pub fn less(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_sub(other.bytes),
            inodes: self.inodes.saturating_sub(other.inodes),
        }
    }
}

impl Add for Space {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_add(other.bytes),
            inodes: self.inodes.saturating_add(other.inodes),
        }
    }
}

/// A file system at one moment.
#[derive(Clone, Copy)]
pub(super) struct Disk {
    pub free: Space,
    pub floor: Space,
    pub device: u64,
}

impl Disk {
    pub const UNLIMITED: Self = Self {
        free: Space { bytes: u64::MAX, inodes: u64::MAX },
        floor: Space { bytes: 0, inodes: 0 },
        device: 0,
    };

    /// The file system that has `path`, or that would have it once it is made.
    pub fn at(path: &Path) -> io::Result<Self> {
        let found = match (rustix::fs::statvfs(path), path.parent()) {
            (Err(rustix::io::Errno::NOENT), Some(parent)) => return Self::at(parent),
            (found, _) => found?,
        };
        // A file system that sets no limit gives a total of zero, as btrfs does for inodes.
        let free_of = |total: u64, free: u64| if total == 0 { u64::MAX } else { free };
        let total_bytes = found.f_blocks.saturating_mul(found.f_frsize);
        Ok(Self {
            free: Space {
                bytes: free_of(total_bytes, found.f_bavail.saturating_mul(found.f_frsize)),
                inodes: free_of(found.f_files, found.f_favail),
            },
            floor: Space {
                bytes: HIGHEST_FLOOR.bytes.min(total_bytes / FLOOR_SHARE),
                inodes: HIGHEST_FLOOR.inodes.min(found.f_files / FLOOR_SHARE),
            },
            device: path.metadata()?.dev(),
        })
    }

    /// An overlay or a subvolume has a device number of its own, but the figures of its disk.
    pub fn is(self, other: Self) -> bool {
        self.device == other.device || (self.free, self.floor) == (other.free, other.floor)
    }

    /// What is free above the floor.
    pub fn room(self) -> Space {
        self.free.less(self.floor)
    }

    /// Whether the floor is still free after `wanted` is written.
    pub fn fits(self, wanted: Space) -> bool {
        self.free.holds(self.floor + wanted)
    }

    pub fn has_half_of_floor(self) -> bool {
        (self.free + self.free).holds(self.floor)
    }
}

/// The bytes that may still be written on the disk of `path` before its floor is reached.
pub fn room_at(path: &Path) -> io::Result<u64> {
    let room = Disk::at(path)?.room();
    Ok(if room.inodes == 0 { 0 } else { room.bytes })
}
