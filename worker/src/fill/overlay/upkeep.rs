//! Removes what nobody needs any more: abandoned helpers, the volumes of removed sandboxes and
//! snapshots, half-made bases, and the least recently used whole ones.

use std::{cmp::Reverse, collections::HashSet, time::Duration};

use super::{
    FROZEN, FROZEN_PREFIX, Helper, KIND_LABEL, Overlays, VIEW,
    base::{self, Description},
    guest::GUEST,
    helper,
    layers::LAYERS_LABEL,
    stacks::STAND_IN,
};
use crate::{
    engine::{EngineError, GUEST_VOLUME_PREFIX, Listed, Reason, Volume},
    ledger::{Key, Ledger, Use},
    process_name,
    sandbox::POOL_LABEL,
    snapshot,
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
    /// The same, for a job that has found a disk full. If it cannot be seen, every base goes.
    AfterFailure(u64),
}

/// Nothing tells whether an `import` on another host still runs, but none takes this long.
const LONGEST_IMPORT: Duration = Duration::from_secs(24 * 3600);

async fn is_abandoned(helper: &Listed, ledger: &Ledger) -> bool {
    let label = |name| helper.labels.get(name).map_or("", String::as_str);
    let (job_id, worker) = (label(helper::JOB_LABEL), label(helper::WORKER_LABEL));
    let is_old = helper.created_at.elapsed().is_ok_and(|age| age > LONGEST_IMPORT);
    // Another `import` may have a job with the same id as ours.
    let is_running = process_name::is_running(worker).filter(|_| worker != process_name::own());
    match is_running {
        None if ledger.read(|tables| tables.job(job_id)).await.is_some() => {
            ledger.locks().use_of(Key::Job(job_id), ledger.now()) == Use::Free
        }
        _ => is_running == Some(false) || is_old,
    }
}

impl Overlays {
    pub async fn tidy(&self, ledger: &Ledger) -> Result<(), EngineError> {
        for (id, found) in
            self.engine.list_labelled(&[self.pool_label(), helper::JOB_LABEL.into()]).await?
        {
            // Labels alone would not do, since an image passes its own on.
            if found.name.starts_with(helper::NAME_PREFIX) && is_abandoned(&found, ledger).await {
                self.remove_helpers(vec![Helper { id }]).await;
            }
        }
        let taken = ledger.read(snapshot::leases::bytes_taken).await;
        match self.tidy_volumes(self.max_bytes.saturating_sub(taken)).await {
            // Behind such a proxy the pool can have none.
            Err(error) if error.reason() == Some(&Reason::Forbidden) => Ok(()),
            tidied => tidied,
        }
    }

    async fn tidy_volumes(&self, max_unused_bytes: u64) -> Result<(), EngineError> {
        let label = self.pool_label();
        let unused = self.engine.volumes(&label, false).await?;
        let in_use = self.engine.volumes(&label, true).await?;
        // A tree gets its marker before its helper goes, so an unused one without is half made.
        let all = || in_use.iter().chain(&unused);
        let whole: HashSet<_> = all().filter_map(Description::of).map(|each| each.tree).collect();
        for marker in self.last_use.markers() {
            // One whose last container went between the two listings is in neither.
            let is_listed = all().any(|volume| volume.name == marker);
            if !is_listed && matches!(self.engine.volume(&marker).await, Ok(None)) {
                self.last_use.forget(&marker);
            }
        }

        for volume in &unused {
            match volume.label(KIND_LABEL) {
                Some(VIEW) => self.remove_view(volume).await,
                Some(GUEST) => self.remove_guest_volume_soon(volume),
                Some(STAND_IN | FROZEN) => _ = self.remove(&volume.name).await,
                _ if base::is_tree(volume) && !whole.contains(&volume.name) => {
                    self.remove(&volume.name).await;
                }
                _ => {}
            }
        }
        // An engine that dies while it makes a volume can keep that and lose its labels.
        for volume in self.engine.unlabelled_volumes("longshore-").await? {
            if self.has_our_name(&volume) {
                self.remove(&volume.name).await;
            }
        }
        let kept = self.evict(&unused, max_unused_bytes, Room::Floor).await;
        let used: Vec<_> =
            in_use.iter().filter_map(Description::of).map(|each| each.bytes).collect();
        metrics::bases(&used, &kept, self.max_bytes);
        Ok(())
    }

    /// Only the guest's name tells of a pool, but no pool has a use for the others without labels.
    fn has_our_name(&self, volume: &Volume) -> bool {
        let is_id = |rest: &str| rest.len() == 32 && hex::decode(rest).is_ok();
        let prefixes = [base::TREE_PREFIX, base::MARKER_PREFIX, FROZEN_PREFIX];
        prefixes.iter().any(|prefix| volume.name.strip_prefix(prefix).is_some_and(is_id))
            || volume.name.starts_with(&format!("{GUEST_VOLUME_PREFIX}{}.", self.pool))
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

    /// Evicts unused bases until their disk has that room. Says whether any went.
    pub async fn make_room(&self, room: Room) -> Result<bool, EngineError> {
        let unused = self.engine.volumes(&self.pool_label(), false).await?;
        let kept = self.evict(&unused, self.max_bytes, room).await;
        Ok(kept.len() < unused.iter().filter_map(Description::of).count())
    }

    /// The least recently used go first. Gives the sizes of the bases that stay.
    async fn evict(&self, unused: &[Volume], max_bytes: u64, room: Room) -> Vec<u64> {
        let described = unused.iter().filter_map(|each| Some((each, Description::of(each)?)));
        let mut bases: Vec<_> = described.collect();
        bases.sort_by_cached_key(|(marker, description)| {
            Reverse(self.last_use.of(&marker.name).unwrap_or(description.made_at))
        });
        let (mut within_limit, mut left) = (Vec::new(), max_bytes);
        for (marker, description) in bases {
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
            tracing::info!(base = marker.name, bytes = description.bytes, "evicted");
        }
        is_gone
    }

    fn pool_label(&self) -> String {
        format!("{POOL_LABEL}={}", self.pool)
    }
}
