//! Which process has SQLite's lock for writing.
//!
//! Only the kernel's list can tell. To open and close the locked file would drop this process's own locks on it.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use super::{FILE_NAME, Holder};
use crate::process_name;

/// SQLite locks this byte of its shared memory while it writes.
const WRITE_LOCK_BYTE: u64 = 120;

/// `None` if nobody writes, or one who cannot be seen from here.
pub(super) fn of(directory: &Path) -> Option<Holder> {
    let inode = directory.join(format!("{FILE_NAME}-shm")).metadata().ok()?.ino();
    let locks = fs::read_to_string("/proc/locks").ok()?;
    let pid = locks.lines().find_map(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let [_, "POSIX", _, "WRITE", pid, file, first, last] = fields[..] else { return None };
        let bytes = first.parse().ok()?..=last.parse().ok()?;
        (file.ends_with(&format!(":{inode}")) && bytes.contains(&WRITE_LOCK_BYTE)).then_some(pid)
    })?;
    let process = format!("{}-{pid}", process_name::host());
    Some(Holder { process, locks: Vec::new() })
}
