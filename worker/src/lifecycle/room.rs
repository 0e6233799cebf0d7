//! Room on the engine's disk. What the pool only keeps for later must never cost a job its own.

use std::path::Path;

use super::{JobError, Lifecycle, Surveyed};
use crate::{cache, overlay::Room};

impl Lifecycle {
    /// Fails if a new copy of the tree cannot fit in this directory of the engine's host.
    pub(super) async fn make_room_for(
        &self,
        each: &Surveyed<'_>,
        directory: &Path,
    ) -> Result<(), JobError> {
        let Some(disk) = self.engine().disk_of(directory) else { return Ok(()) };
        let (wanted, room) = (each.tally.disk_bytes(), || cache::room_at(disk).unwrap_or(u64::MAX));
        if room() < wanted {
            self.overlays.make_room(Room::For(wanted)).await?;
            self.free_cache(disk, wanted).await;
        }
        match room() {
            room if room < wanted => {
                Err(JobError::NoRoom { label: each.opened.tree.label().to_owned(), wanted, room })
            }
            _ => Ok(()),
        }
    }

    /// For a job of this size that has found a disk full. Says whether anything was freed.
    pub(super) async fn make_room_after_failure(&self, bytes: u64) -> bool {
        self.overlays.make_room(Room::AfterFailure(bytes)).await.unwrap_or(false)
    }

    async fn free_cache(&self, _disk: &Path, _wanted: u64) {}
}
