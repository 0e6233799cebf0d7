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
    telemetry::metrics,
};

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
        let kept = self.evict(&unused).await;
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

    /// Gives the sizes of the snapshots that stay.
    async fn evict(&self, unused: &[Volume]) -> Vec<u64> {
        let described = unused.iter().filter_map(|each| Some((&each.name, Description::of(each)?)));
        let mut snapshots: Vec<_> = described.collect();
        snapshots.sort_by_cached_key(|(marker, description)| {
            Reverse(self.last_use.of(marker).unwrap_or(description.made_at))
        });
        let (mut kept, mut room) = (Vec::new(), self.max_unused_bytes);
        for (marker, Description { tree, bytes, .. }) in snapshots {
            if bytes <= room {
                room -= bytes;
                kept.push(bytes);
            } else if self.remove(&tree).await {
                self.remove(marker).await;
                tracing::info!(snapshot = marker, bytes, "evicted");
            }
        }
        kept
    }

    fn pool_label(&self) -> String {
        format!("{POOL_LABEL}={}", self.pool)
    }
}
