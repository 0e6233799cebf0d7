//! The cache of a command that has none of its own.

use std::path::{Path, PathBuf};

use crate::source::cache::remove_tree;

/// A name in `TMPDIR`. The cache makes the directory if it needs it, and this deletes it.
pub(super) struct TemporaryCache(PathBuf);

impl TemporaryCache {
    pub fn new() -> Self {
        Self(std::env::temp_dir().join(format!("longshore-{}", uuid::Uuid::new_v4())))
    }

    pub fn directory(&self) -> &Path {
        &self.0
    }
}

impl Drop for TemporaryCache {
    fn drop(&mut self) {
        // After an interruption, a thread or git may go on writing there for a moment.
        for _ in 0..20 {
            if remove_tree(&self.0).is_ok() || !self.0.exists() {
                return;
            }
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
    }
}
