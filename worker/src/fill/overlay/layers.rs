//! The volume that takes what one sandbox writes, and the views that lay it over bases.
//!
//! An overlay's options must name their directories before its container is created. So a helper
//! has this volume first, and the sandbox takes it over. The sandbox must never be able to write it
//! directly: a symlink in place of an upper directory would be followed on the host at the next start.

use std::{ffi::OsStr, path::Path};

use futures_util::stream;
use longshore_messages::Owner;

use super::{Base, Helper, KIND_LABEL, Overlays, Unavailable, VIEW, random_name};
use crate::{
    blocking,
    engine::{
        Container, ContainerSpec, EngineError, Image, Mount, OnConflict, UNSEEN, VolumeMount,
    },
    fill::{
        rootfs::{Attributes, WriteError},
        transport::{self, TransportError},
    },
    source::tree::Stat,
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
    pub async fn begin_layers(&self, job_id: &str, image: &Image) -> Result<Helper, EngineError> {
        // The path is random, since the engine fills such a volume with what the image has there.
        self.create_helper(job_id, image, Some(format!("{UNSEEN}/{}", random_name())), None).await
    }

    /// Makes the directories for one view of each tree. A view's top is its upper directory, so
    /// that gets the attributes of the tree's top.
    pub async fn make_directories(
        &self,
        layers: &Layers,
        tops: &[Stat],
        owner: Owner,
        may_write_directly: bool,
    ) -> Result<(), TransportError> {
        let pair = |(index, top): (usize, &Stat)| {
            [
                (format!("upper-{index}"), top.mode, top.kept_mtime()),
                (format!("work-{index}"), 0o700, 0),
            ]
        };
        let directories: Vec<_> = tops.iter().enumerate().flat_map(pair).collect();
        let path = &layers.volume.path;
        if may_write_directly && let Some(rootfs) = self.reach_from_host(&layers.volume).await {
            let made = blocking::run(move |_| {
                let writable = rootfs.root_mount();
                let owner = rootfs.ids_on_host(owner).ok_or(WriteError::Disturbed)?;
                let volume = rootfs.directory(Path::new("/"), &writable, owner)?;
                directories.iter().try_for_each(|(name, mode, mtime)| {
                    let (directory, _) = volume.enter(OsStr::new(name), *mode)?;
                    directory.set_attributes(Attributes { owner, mode: *mode })?;
                    directory.set_mtime(*mtime)
                })
            });
            return made.await.map_err(|error| TransportError::of_write(path, error));
        }
        let archive = stream::iter([Ok(transport::tar_of_directories(&directories, owner))]);
        Ok(self.engine.upload(&layers.helper_id, path, OnConflict::Refuse, archive).await?)
    }

    /// Gives a new container its view number `index`, of a base at `dest`.
    pub fn add_view(
        &self,
        spec: &mut ContainerSpec,
        (layers, index): (&Layers, usize),
        (base, has_hard_links): (&Base, bool),
        dest: &str,
    ) -> Result<(), Unavailable> {
        let (lower, volume) = (base.directory(), &layers.volume);
        let own = volume.host_path.as_deref().and_then(Path::to_str).unwrap_or_default();
        if [&lower, own]
            .iter()
            .any(|path| !path.starts_with('/') || path.contains([',', ':', '\\']))
        {
            return Err(Unavailable::VolumePath);
        }
        // With the index, hard links stay joined when one is written. But a restart then fails
        // while anything still holds the old mount, so a tree without them goes without.
        let keeps_links = if has_hard_links { "on" } else { "off" };
        // Without `redirect_dir`, renaming one of the base's directories would fail.
        let options = format!(
            "lowerdir={lower},upperdir={own}/upper-{index},workdir={own}/work-{index},redirect_dir=on,index={keeps_links}"
        );
        let name = volume.local_volume.as_deref().unwrap_or_default();
        let labels = self.labels(&[(KIND_LABEL, VIEW), (LAYERS_LABEL, name)]);
        spec.volumes.push(VolumeMount {
            name: None,
            dest: dest.to_owned(),
            labels,
            overlay: Some(options),
        });
        spec.volumes.extend(self.holds(base));
        spec.inherits = Some((layers.helper_id.clone(), volume.path.clone()));
        Ok(())
    }
}
