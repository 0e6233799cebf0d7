//! Whether a destination is empty already, so that `replace` has nothing to delete.

use std::path::PathBuf;

use crate::{
    engine::{Docker, EngineError},
    fill::transport::Destination,
};

/// The engine can list a directory only by sending all of it, so we give up after this much.
const MAX_BYTES: usize = 64 << 10;
const END_OF_ARCHIVE: [u8; 1024] = [0; 1024];

/// Mounts below it, and the directories that lead to them, do not count.
pub(super) async fn is_known_empty(
    engine: &Docker,
    container_id: &str,
    dest: &Destination,
) -> Result<bool, EngineError> {
    let archive = engine.download(container_id, &dest.path.to_string_lossy(), MAX_BYTES).await?;
    if archive.len() >= MAX_BYTES || !archive.ends_with(&END_OF_ARCHIVE) {
        return Ok(false);
    }
    let stays = |entry: tar::Entry<'_, &[u8]>| {
        // Every name begins with that of `dest` itself.
        let path: PathBuf = entry.path().ok()?.components().skip(1).collect();
        Some(dest.is_spared(&path))
    };
    let mut archive = tar::Archive::new(archive.as_slice());
    let entries = archive.entries();
    Ok(entries
        .is_ok_and(|mut entries| entries.all(|entry| entry.ok().and_then(stays) == Some(true))))
}
