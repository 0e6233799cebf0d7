//! The volume that takes what one sandbox writes, and the views that lay it over stacks.
//!
//! An overlay's options must name their directories before its container is created. So a helper
//! has this volume first, and the sandbox takes it over. The sandbox must never be able to write it
//! directly: a symlink in place of an upper directory would be followed on the host at the next start.

use std::{ffi::OsStr, path::Path};

use futures_util::stream;

use super::{
    Helper, KIND_LABEL, Overlays, Unavailable, VIEW, random_name, stacks::lower_directories,
};
use crate::{
    blocking,
    engine::{
        Container, ContainerSpec, EngineError, Image, Mount, OnConflict, UNSEEN, VolumeMount,
    },
    fill::{
        rootfs::{Attributes, WriteError},
        transport::{self, TransportError},
    },
    snapshot::{Stack, Top},
};

/// A view's label with the name of its layers.
pub(super) const LAYERS_LABEL: &str = "longshore.layers";

pub struct Layers {
    helper_id: String,
    volume: Mount,
}

impl Layers {
    /// `None` unless the container is a helper from [`Overlays::begin_layers`].
    pub fn of(helper: &Container) -> Option<Self> {
        let volume = helper.unseen_mounts.iter().find(|mount| mount.local_volume.is_some())?;
        Some(Self { helper_id: helper.id.clone(), volume: volume.clone() })
    }
}

impl Overlays {
    /// The engine fills the volume with what the image has at its path. That is nothing, unless the
    /// image is that of the snapshot with this id.
    pub async fn begin_layers(
        &self,
        job_id: &str,
        image: &Image,
        snapshot_id: Option<&str>,
    ) -> Result<Helper, EngineError> {
        let path = format!("{UNSEEN}/{}", snapshot_id.map_or_else(random_name, str::to_owned));
        self.create_helper(job_id, image, Some(path), None).await
    }

    /// Makes the directories for these views.
    pub async fn make_directories(
        &self,
        layers: &Layers,
        views: &[(usize, Stack)],
        may_write_directly: bool,
    ) -> Result<(), TransportError> {
        let directories =
            Vec::from_iter(views.iter().flat_map(|(index, stack)| directories_of(*index, stack)));
        let path = &layers.volume.path;
        if may_write_directly && let Some(rootfs) = self.reach_from_host(&layers.volume).await {
            let made = blocking::run(move |_| {
                let writable = rootfs.root_mount();
                directories.into_iter().try_for_each(|(name, Top { owner, mode, mtime })| {
                    let owner = rootfs.ids_on_host(owner).ok_or(WriteError::Disturbed)?;
                    let volume = rootfs.directory(Path::new("/"), &writable, owner)?;
                    let (directory, _) = volume.enter(OsStr::new(&name), mode)?;
                    directory.set_attributes(Attributes { owner, mode })?;
                    directory.set_mtime(mtime)
                })
            });
            return made.await.map_err(|error| TransportError::of_write(path, error));
        }
        let archive = stream::iter([Ok(transport::tar_of_directories(&directories))]);
        Ok(self.engine.upload(&layers.helper_id, path, OnConflict::Refuse, archive).await?)
    }

    /// Gives a new container these views. Each has a number, and shows a stack.
    pub fn add_views(
        &self,
        spec: &mut ContainerSpec,
        layers: &Layers,
        views: &[(usize, Stack)],
    ) -> Result<(), Unavailable> {
        let stacks = || views.iter().map(|(_, stack)| stack);
        let volume = &layers.volume;
        let own = volume.host_path.as_deref().and_then(Path::to_str).unwrap_or_default();
        let lower = stacks().flat_map(|stack| &stack.layers).map(|layer| &*layer.directory);
        if lower.chain([own]).any(|path| !path.starts_with('/') || path.contains([',', ':', '\\']))
        {
            return Err(Unavailable::VolumePath);
        }
        let name = volume.local_volume.as_deref().unwrap_or_default();
        for (index, stack) in views {
            // With the index, hard links stay joined when one is written. But a restart then fails
            // while anything still holds the old mount, so a tree without them goes without.
            let keeps_links = if stack.has_hard_links { "on" } else { "off" };
            // Without `redirect_dir`, renaming one of the stack's directories would fail.
            let options = format!(
                "lowerdir={},upperdir={own}/upper-{index},workdir={own}/work-{index},redirect_dir=on,index={keeps_links}",
                lower_directories(&stack.layers)
            );
            spec.volumes.push(VolumeMount {
                name: None,
                dest: stack.dest.clone(),
                labels: self.labels(&[(KIND_LABEL, VIEW), (LAYERS_LABEL, name)]),
                overlay: Some(options),
            });
        }
        spec.volumes.extend(self.holds(stacks().flat_map(Stack::volume_names)));
        spec.inherits = Some((layers.helper_id.clone(), volume.path.clone()));
        Ok(())
    }
}

/// What a snapshot's image holds, so that its children need no upload for their views' directories.
pub fn directories_in_image(snapshot_id: &str, stacks: &[Stack]) -> Vec<(String, Top)> {
    let path = format!(".{UNSEEN}/{snapshot_id}");
    let directories =
        stacks.iter().enumerate().flat_map(|(index, stack)| directories_of(index, stack));
    directories.map(|(name, top)| (format!("{path}/{name}"), top)).collect()
}

/// A view's top is its upper directory, so that gets the attributes of the stack's top.
fn directories_of(index: usize, stack: &Stack) -> [(String, Top); 2] {
    [
        (format!("upper-{index}"), stack.top),
        (format!("work-{index}"), Top { mode: 0o700, ..stack.top }),
    ]
}
