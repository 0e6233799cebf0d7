//! A lock that processes share by its path. The kernel frees it when its holder dies.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

/// Dropping it deletes the file.
pub struct Lock {
    path: PathBuf,
    file: File,
}

/// A lock that is freed when its last clone is dropped. The default holds none.
#[derive(Clone, Default)]
pub struct Guard {
    _lock: Option<Arc<dyn Send + Sync>>,
}

impl Guard {
    pub fn of(lock: impl Send + Sync + 'static) -> Self {
        Self { _lock: Some(Arc::new(lock)) }
    }
}

impl Lock {
    /// `None` if someone else holds it.
    pub fn try_take(path: PathBuf) -> io::Result<Option<Self>> {
        let file = File::options().append(true).create(true).open(&path)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            locked => locked?,
        }
        // The last holder deletes the file as it lets go, and a lock on a deleted file excludes nobody.
        Ok(is_still_at(&file, &path)?.then(|| Self { path, file }))
    }

    /// Leaves a note that others can read from the lock's file.
    pub fn write(&mut self, note: &str) -> io::Result<()> {
        // A holder that was killed has left its own.
        self.file.set_len(0)?;
        self.file.write_all(note.as_bytes())
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

pub fn is_locked(path: &Path) -> bool {
    File::open(path)
        .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// Whether `path` still names this open file.
pub fn is_still_at(file: &File, path: &Path) -> io::Result<bool> {
    let inode = file.metadata()?.ino();
    Ok(fs::metadata(path).is_ok_and(|current| current.ino() == inode))
}
