//! Finds a piece of an upload by its name alone.
//!
//! A piece is a file in the entry of the upload that brought it, and a symlink in `pieces` names that
//! entry. So each is stored and counted once, and an entry stays for as long as any tree uses it.

use std::{
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use super::{Cache, ENTRIES, Entry, Key, Kind, Manifest, PIECES, Space, entry::CONTENT};

/// Stands for an entry's key. A symlink this short takes no block of the disk.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Tag(String);

impl Tag {
    pub fn of(parts: &[&dyn std::fmt::Display]) -> Self {
        Self(format!("{:.40}", Key::of(parts).0))
    }

    pub fn key(&self) -> Key {
        Key::of(&[&self.0])
    }
}

impl Cache {
    /// The entry that had this piece, and the piece's path. Both may be gone.
    pub fn find_piece(&self, name: &Key) -> Option<(Tag, PathBuf)> {
        let tag = Tag(self.path(PIECES, name).read_link().ok()?.to_str()?.to_owned());
        let path = self.path(ENTRIES, &tag.key()).join(CONTENT).join(&name.0);
        Some((tag, path))
    }

    /// Call this before pieces are added, since the entry must not pass for flushed then.
    pub fn grow(&self, entry: &Entry, space: Space) -> io::Result<Space> {
        let manifest = Manifest::read(entry.in_use.path())?.unwrap_or(entry.manifest.clone());
        let total = manifest.space() + space;
        manifest.write_unflushed(total, entry.in_use.path())?;
        self.note_growth();
        Ok(total)
    }

    /// For a piece that the cache lacks. The caller has locked the entry.
    pub fn add_piece(
        &self,
        (tag, entry): (&Tag, &Entry),
        name: &Key,
        bytes: &[u8],
    ) -> io::Result<()> {
        let (partial, link) = (entry.in_use.path().join("partial"), self.path(PIECES, name));
        fs::write(&partial, bytes)?;
        fs::rename(partial, entry.in_use.content().join(&name.0))?;
        match symlink(&tag.0, &link) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                // A job may hold the entry that another upload has just linked.
                if self.has_piece(name, bytes.len()) {
                    return Ok(());
                }
                let replacement = entry.in_use.path().join("link");
                let _ = fs::remove_file(&replacement);
                symlink(&tag.0, &replacement).and_then(|()| fs::rename(replacement, link))
            }
            linked => linked,
        }
    }

    fn has_piece(&self, name: &Key, size: usize) -> bool {
        let found = self.find_piece(name).and_then(|(_, path)| path.metadata().ok());
        found.is_some_and(|found| found.len() == size as u64)
    }

    /// Deletes the links to the pieces of the entry at `evicted`, which is about to be deleted.
    pub(super) fn forget_pieces(&self, evicted: &Path) {
        if Manifest::read(evicted)
            .is_ok_and(|found| found.is_some_and(|it| it.kind != Kind::Upload))
        {
            return;
        }
        for piece in fs::read_dir(evicted.join(CONTENT)).into_iter().flatten().flatten() {
            let name = Key(piece.file_name().to_string_lossy().into_owned());
            // A later upload may have brought the piece again, and then the link is its own.
            let is_stale = |(_, path): (Tag, PathBuf)| path.starts_with(evicted) || !path.exists();
            if self.find_piece(&name).is_some_and(is_stale) {
                let _ = fs::remove_file(self.path(PIECES, &name));
            }
        }
    }
}
