//! What a destination holds already, for an unpacker that would replace it without a word.

use crate::spill_map::{SpillError, SpillMap};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ExistingEntry {
    /// A directory of the owner's.
    OwnDirectory,
    /// A directory that the owner has to make writable before filling it.
    ReadOnlyDirectory,
    /// A directory of another user's.
    ForeignDirectory,
    /// Anything that is not a directory.
    Other,
}

/// The entries by their paths below the destination.
#[derive(Default)]
pub struct Existing(SpillMap);

impl Existing {
    pub fn insert(&mut self, path: &[u8], entry: ExistingEntry) -> Result<(), SpillError> {
        self.0.insert(path, &[entry as u8])
    }

    pub fn get(&self, path: &[u8]) -> Result<Option<ExistingEntry>, SpillError> {
        use ExistingEntry::{ForeignDirectory, Other, OwnDirectory, ReadOnlyDirectory};
        let stored = self.0.get(path)?.unwrap_or_default();
        let mut kinds = [OwnDirectory, ReadOnlyDirectory, ForeignDirectory, Other].into_iter();
        Ok(kinds.find(|&kind| stored == [kind as u8]))
    }
}
