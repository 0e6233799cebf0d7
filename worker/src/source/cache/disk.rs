//! File operations on the cache's own directories.

use std::{
    ffi::{CStr, CString},
    fs::{self, File},
    io,
    os::fd::BorrowedFd,
    path::Path,
};

use rustix::fs::{self as unix, AtFlags, CWD, Dir, FileType, Mode, OFlags, Stat};
use serde::{Serialize, de::DeserializeOwned};

use super::Space;

/// The bytes of disk that a tree takes. What vanishes meanwhile counts as nothing.
pub fn disk_usage(path: &Path) -> u64 {
    measure(path).bytes
}

pub(super) fn measure(path: &Path) -> Space {
    let mut taken = Space::default();
    visit(path, &mut |_, _, stat| {
        // The names of one file share its space.
        let names: u64 = if is_directory(stat) { 1 } else { stat.st_nlink.max(1) as _ };
        taken = taken + Space { bytes: stat.st_blocks as u64 * 512 / names, inodes: 1 };
    });
    taken
}

/// Also deletes directories that their owner may not write, which archives can hold.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    fs::remove_dir_all(path).or_else(|_| {
        visit(path, &mut |parent, name, stat| {
            if is_directory(stat) {
                let _ = unix::chmodat(parent, name, Mode::RWXU, AtFlags::empty());
            }
        });
        fs::remove_dir_all(path)
    })
}

fn is_directory(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode).is_dir()
}

/// Shows every entry with its parent, a directory before its content, and follows no symlink.
/// Each is reached from its parent, since its whole path may be longer than the system takes.
fn visit(top: &Path, show: &mut dyn FnMut(BorrowedFd<'_>, &CStr, &Stat)) {
    let mut enter = |parent: BorrowedFd<'_>, name: &CStr| {
        let stat = unix::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW).ok()?;
        show(parent, name, &stat);
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let opened = is_directory(&stat).then(|| unix::openat(parent, name, flags, Mode::empty()));
        opened?.and_then(Dir::new).ok()
    };
    let Ok(top) = CString::new(top.as_os_str().as_encoded_bytes()) else { return };
    let mut open = Vec::from_iter(enter(CWD, &top));
    while let Some(listing) = open.last_mut() {
        let (Some(Ok(entry)), Ok(parent)) = (listing.next(), listing.fd()) else {
            open.pop();
            continue;
        };
        if ![c".", c".."].contains(&entry.file_name()) {
            let inner = enter(parent, entry.file_name());
            open.extend(inner);
        }
    }
}

/// `None` if the file is missing or damaged.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => Ok(serde_json::from_slice(&read?).ok()),
    }
}

/// Replaces the file in one step, so that a reader never sees half of it.
pub fn write_json(path: &Path, value: &impl Serialize) -> io::Result<()> {
    let file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    fs::write(file.path(), serde_json::to_vec(value)?)?;
    file.persist(path).map(drop).map_err(|error| error.error)
}

/// Writes out all that is pending on the file system of `path`.
pub(super) fn flush_file_system(path: &Path) -> io::Result<()> {
    let _directory = File::open(path)?;
    #[cfg(target_os = "linux")]
    rustix::fs::syncfs(_directory)?;
    #[cfg(not(target_os = "linux"))]
    rustix::fs::sync();
    Ok(())
}
