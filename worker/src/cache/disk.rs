//! File operations on the cache's own directories.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
};

use serde::{Serialize, de::DeserializeOwned};

/// The bytes of disk that a tree takes. What vanishes meanwhile counts as nothing.
pub fn disk_usage(path: &Path) -> u64 {
    let mut bytes = 0;
    visit(path, &mut |_, metadata| bytes += metadata.blocks() * 512 / links_of(metadata));
    bytes
}

/// The names of one file share its space.
fn links_of(metadata: &fs::Metadata) -> u64 {
    if metadata.is_dir() { 1 } else { metadata.nlink().max(1) }
}

/// Also deletes directories that their owner may not write, which archives can hold.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    fs::remove_dir_all(path).or_else(|_| {
        visit(path, &mut |directory, metadata| {
            if metadata.is_dir() {
                let _ = fs::set_permissions(directory, Permissions::from_mode(0o700));
            }
        });
        fs::remove_dir_all(path)
    })
}

/// Shows every entry, a directory before its content, and follows no symlink.
fn visit(top: &Path, show: &mut dyn FnMut(&Path, &fs::Metadata)) {
    let Ok(metadata) = top.symlink_metadata() else { return };
    show(top, &metadata);
    let mut open: Vec<_> = fs::read_dir(top).into_iter().collect();
    while let Some(listing) = open.last_mut() {
        let Some(Ok(entry)) = listing.next() else {
            open.pop();
            continue;
        };
        let Ok(metadata) = entry.metadata() else { continue };
        show(&entry.path(), &metadata);
        if metadata.is_dir() {
            open.extend(fs::read_dir(entry.path()));
        }
    }
}

/// `None` if the file is missing or damaged.
pub(super) fn read_json<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => Ok(serde_json::from_slice(&read?).ok()),
    }
}

/// Replaces the file in one step, so that a reader never sees half of it.
pub(super) fn write_json(path: &Path, value: &impl Serialize) -> io::Result<()> {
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
