//! Removes what nobody needs any more: abandoned helpers, the volumes of removed sandboxes, half-made
//! snapshots, and the least recently used whole ones.

use std::{cmp::Reverse, collections::HashSet, time::SystemTime};

use super::{
    KIND_LABEL, Overlays, VIEW, helper,
    layers::LAYERS_LABEL,
    snapshot::{self, Description, STAND_IN},
};
use crate::{
    engine::{EngineError, Volume},
    sandbox::POOL_LABEL,
    source::cache,
    telemetry::metrics,
};

/// How much of the engine's disk is wanted.
#[derive(Clone, Copy)]
pub enum Room {
    /// The part that is always kept free.
    Floor,
    /// These bytes more.
    For(u64),
    /// The same, for a job that has found a disk full. If it cannot be seen, every snapshot goes.
    AfterFailure(u64),
}

/// Who made a helper, and when.
pub struct HelperOwner {
    pub job_id: String,
    /// The name of its process, as in events.
    pub worker: String,
    pub made_at: SystemTime,
}

impl Overlays {
    /// Each helper's id, and its owner.
    pub async fn helpers(&self) -> Result<Vec<(String, HelperOwner)>, EngineError> {
        let listed =
            self.engine.list_labelled(&[self.pool_label(), helper::JOB_LABEL.into()]).await?;
        // Labels alone would not do, since an image passes its own on.
        let helpers =
            listed.into_iter().filter(|(_, each)| each.name.starts_with(helper::NAME_PREFIX));
        let with_owner = helpers.map(|(id, mut each)| {
            let owner = HelperOwner {
                job_id: each.labels.remove(helper::JOB_LABEL).unwrap_or_default(),
                worker: each.labels.remove(helper::WORKER_LABEL).unwrap_or_default(),
                made_at: each.created_at,
            };
            (id, owner)
        });
        Ok(with_owner.collect())
    }

    /// Says whether the pool had any volume.
    pub async fn tidy_volumes(&self) -> Result<bool, EngineError> {
        let (label, listed_at) = (self.pool_label(), SystemTime::now());
        let unused = self.engine.volumes(&label, false).await?;
        let in_use = self.engine.volumes(&label, true).await?;
        // A tree gets its marker before its helper goes, so an unused one without is half made.
        let all = || in_use.iter().chain(&unused);
        let whole: HashSet<_> = all().filter_map(Description::of).map(|each| each.tree).collect();
        self.last_use.keep_only(|name| all().any(|volume| volume.name == name), listed_at);

        for volume in &unused {
            match volume.label(KIND_LABEL) {
                Some(VIEW) => self.remove_view(volume).await,
                Some(STAND_IN) => _ = self.remove(&volume.name).await,
                _ if snapshot::is_tree(volume) && !whole.contains(&volume.name) => {
                    self.remove(&volume.name).await;
                }
                _ => {}
            }
        }
        let kept = self.evict(&unused, Room::Floor).await;
        let used: Vec<_> =
            in_use.iter().filter_map(Description::of).map(|each| each.bytes).collect();
        metrics::snapshots(&used, &kept, self.max_unused_bytes);
        Ok(!unused.is_empty() || !in_use.is_empty())
    }

    /// The view goes last, since only its label tells of the layers.
    async fn remove_view(&self, view: &Volume) {
        for name in view.label(LAYERS_LABEL).into_iter().chain([view.name.as_str()]) {
            if !self.remove(name).await {
                return;
            }
        }
    }

    /// Says whether it is gone. One that cannot be removed must not keep the others from going.
    async fn remove(&self, volume: &str) -> bool {
        let removed = self.engine.remove_volume(volume).await;
        removed
            .inspect_err(|error| tracing::warn!(volume, %error, "cannot remove a volume yet"))
            .unwrap_or(false)
    }

    /// Evicts unused snapshots until their disk has that room. Says whether any went.
    pub async fn make_room(&self, room: Room) -> Result<bool, EngineError> {
        let unused = self.engine.volumes(&self.pool_label(), false).await?;
        let kept = self.evict(&unused, room).await;
        Ok(kept.len() < unused.iter().filter_map(Description::of).count())
    }

    /// The least recently used go first. Gives the sizes of the snapshots that stay.
    async fn evict(&self, unused: &[Volume], room: Room) -> Vec<u64> {
        let described = unused.iter().filter_map(|each| Some((each, Description::of(each)?)));
        let mut snapshots: Vec<_> = described.collect();
        snapshots.sort_by_cached_key(|(marker, description)| {
            Reverse(self.last_use.of(&marker.name).unwrap_or(description.made_at))
        });
        let (mut within_limit, mut left) = (Vec::new(), self.max_unused_bytes);
        for (marker, description) in snapshots {
            match left.checked_sub(description.bytes) {
                Some(rest) => {
                    left = rest;
                    within_limit.push((marker, description));
                }
                None => _ = self.evict_one(marker, &description).await,
            }
        }
        let mut kept = Vec::new();
        for (marker, description) in within_limit.iter().rev() {
            if !(self.lacks(room, marker) && self.evict_one(marker, description).await) {
                kept.push(description.bytes);
            }
        }
        kept
    }

    fn lacks(&self, room: Room, beside: &Volume) -> bool {
        let disk = self.engine.disk_of(beside.directory.as_ref());
        match (disk.and_then(|disk| cache::room_at(disk).ok()), room) {
            (Some(free), Room::Floor) => free == 0,
            (Some(free), Room::For(bytes) | Room::AfterFailure(bytes)) => free <= bytes,
            (None, room) => matches!(room, Room::AfterFailure(_)),
        }
    }

    async fn evict_one(&self, marker: &Volume, description: &Description) -> bool {
        let is_gone = self.remove(&description.tree).await;
        if is_gone {
            self.remove(&marker.name).await;
            tracing::info!(snapshot = marker.name, bytes = description.bytes, "evicted");
        }
        is_gone
    }

    fn pool_label(&self) -> String {
        format!("{POOL_LABEL}={}", self.pool)
    }
}
