//! Room on the engine's disk. What the pool only keeps for later must never cost a job its own.

use std::path::Path;

use super::{JobError, Lifecycle, Surveyed};
use crate::{blocking, fill::overlay::Room, source::cache};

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
            let (cache, disk) = (self.settings.cache.clone(), disk.to_owned());
            let _ = blocking::run(move |_| cache.free_at(&disk, wanted)).await;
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
}
