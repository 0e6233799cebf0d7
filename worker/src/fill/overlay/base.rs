//! Finding a base, and making one known once it is whole.

use std::{fmt::Display, sync::Arc, time::SystemTime};

use longshore_messages::Owner;
use serde::{Deserialize, Serialize};

use super::{Helper, KIND_LABEL, Overlays, random_name};
use crate::{
    engine::{Container, Engine, EngineError, Image, Volume, VolumeMount},
    fill::rootfs::Rootfs,
    snapshot::Layer,
    source::cache::{BOOT_ID, Key},
};

pub(super) const TREE_PREFIX: &str = "longshore-tree-";
pub(super) const MARKER_PREFIX: &str = "longshore-snapshot-";
const TREE: &str = "tree";
const MARKER: &str = "marker";
/// A marker's label with its [`Description`].
const DESCRIPTION_LABEL: &str = "longshore.snapshot";
/// Raise this when a base of the same tree would come out differently.
const FORMAT: u32 = 1;
/// The directory in a tree volume that holds the base.
const TOP: &str = "tree";

pub struct Base {
    tree: Volume,
    /// `None` until it is published, and for good if another one got there first.
    marker: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Description {
    /// The name of the tree volume.
    pub tree: String,
    /// What events call its source.
    source: String,
    pub bytes: u64,
    pub made_at: SystemTime,
}

/// Where a new base is to be written.
pub struct Target {
    pub container: Container,
    pub dest: String,
    /// If this is there, `dest` lies in it, and not in the container.
    pub rootfs: Option<Arc<Rootfs>>,
}

impl Description {
    /// `None` unless the volume is a marker.
    pub(super) fn of(volume: &Volume) -> Option<Self> {
        serde_json::from_str(volume.label(DESCRIPTION_LABEL)?).ok()
    }
}

pub(super) fn is_tree(volume: &Volume) -> bool {
    volume.label(KIND_LABEL) == Some(TREE)
}

impl Base {
    /// Where its top lies on the engine's host.
    pub fn directory(&self) -> String {
        format!("{}/{TOP}", self.tree.directory)
    }

    /// The lowest layer of a stack. Only a snapshot needs its size, and then asks the marker.
    pub fn into_layer(self) -> Layer {
        Layer { directory: self.directory(), volume: self.tree.name, marker: self.marker, bytes: 0 }
    }
}

impl Overlays {
    /// The name of the marker for this content. Nothing flushes a base to the disk, so one from
    /// before the last boot is not trusted, and is never found.
    pub fn marker_name(&self, content: &dyn Display, owner: Owner) -> String {
        let key = Key::of(&[&FORMAT, &self.pool, &*BOOT_ID, content, &owner.uid, &owner.gid]);
        format!("{MARKER_PREFIX}{key:.32}", key = key.to_string())
    }

    pub async fn find(&self, marker: &str) -> Result<Option<Base>, EngineError> {
        let found = self.engine.volume(marker).await?;
        let Some(description) = found.as_ref().and_then(Description::of) else { return Ok(None) };
        let tree = self.engine.volume(&description.tree).await?.filter(is_tree);
        self.last_use.note(marker);
        Ok(tree.map(|tree| Base { tree, marker: Some(marker.to_owned()) }))
    }

    /// Makes an empty tree volume, which only the helper knows.
    pub async fn begin_base(&self, job_id: &str, image: &Image) -> Result<Helper, EngineError> {
        let name = random_name();
        let volume = VolumeMount {
            name: Some(format!("{TREE_PREFIX}{name}")),
            dest: format!("/{name:.8}"),
            labels: self.labels(&[(KIND_LABEL, TREE)]),
            overlay: None,
        };
        self.create_helper(job_id, image, None, Some(volume)).await
    }

    /// Gives a helper's empty base, and how to fill it. `None` if the helper has been removed.
    pub async fn target_of(
        &self,
        helper: &Helper,
        may_write_directly: bool,
    ) -> Result<Option<(Base, Target)>, EngineError> {
        let Some(mut container) = self.engine.inspect(&helper.id).await? else { return Ok(None) };
        let mut volumes =
            container.mounts.iter().filter_map(|mount| Some((mount, mount.local_volume.as_ref()?)));
        let Some((mount, name)) = volumes.next() else { return Ok(None) };
        let Some(tree) = self.engine.volume(name).await? else { return Ok(None) };
        let rootfs = if may_write_directly { self.reach_from_host(mount).await } else { None };
        let mut dest = format!("{}/{TOP}", mount.path);
        if rootfs.is_some() {
            (dest, container.mounts) = (format!("/{TOP}"), Vec::new());
        }
        Ok(Some((Base { tree, marker: None }, Target { container, dest, rootfs })))
    }

    /// Lets other jobs find a base that is whole.
    pub async fn publish(
        &self,
        base: &mut Base,
        marker: &str,
        source: &str,
        bytes: u64,
    ) -> Result<(), EngineError> {
        // The name may be taken by a stand-in, or by a marker whose tree is gone.
        if self.find(marker).await?.is_some() || !self.engine.remove_volume(marker).await? {
            return Ok(());
        }
        let (tree, source) = (base.tree.name.clone(), source.to_owned());
        let description = Description { tree, source, bytes, made_at: SystemTime::now() };
        let description = serde_json::to_string(&description).unwrap_or_default();
        let labels = self.labels(&[(KIND_LABEL, MARKER), (DESCRIPTION_LABEL, &description)]);
        let made = self.engine.create_volume(marker, labels).await?;
        if made.label(DESCRIPTION_LABEL) == Some(&description) {
            self.last_use.note(marker);
            base.marker = Some(made.name);
        }
        Ok(())
    }
}
