//! The volumes under a view: how a container holds them, and how they are found again from that.
//!
//! If a container asks for a volume that has just been removed, the engine makes an empty one of
//! that name. Such a stand-in lacks the labels that only the maker of a layer gives.

use std::{collections::BTreeSet, path::Path};

use futures_util::future::try_join_all;

use super::{FROZEN, KIND_LABEL, Overlays, VIEW, base::Description, random_name};
use crate::{
    engine::{Container, EngineError, UNSEEN, Volume, VolumeMount},
    snapshot::{Layer, Stack},
};

pub(super) const STAND_IN: &str = "stand-in";
/// A frozen volume's label with its size.
const BYTES_LABEL: &str = "longshore.bytes";

impl Overlays {
    /// The mounts by which a container keeps these volumes from being removed.
    pub fn holds<'a>(&self, names: impl IntoIterator<Item = &'a String>) -> Vec<VolumeMount> {
        let hold = |name: &String| self.hold(name, format!("{UNSEEN}/{}", random_name()));
        BTreeSet::from_iter(names).into_iter().map(hold).collect()
    }

    fn hold(&self, name: &str, dest: String) -> VolumeMount {
        let labels = self.labels(&[(KIND_LABEL, STAND_IN)]);
        VolumeMount { name: Some(name.to_owned()), dest, labels, overlay: None }
    }

    /// Whether a container that was just created has got these stacks themselves, and no stand-in.
    pub async fn are_intact(&self, stacks: &[Stack]) -> Result<bool, EngineError> {
        let names = BTreeSet::from_iter(stacks.iter().flat_map(Stack::volume_names));
        let volumes = try_join_all(names.into_iter().map(|name| self.engine.volume(name))).await?;
        let is_genuine =
            |volume: &Volume| volume.label(KIND_LABEL).is_some_and(|kind| kind != STAND_IN);
        Ok(volumes.iter().all(|volume| volume.as_ref().is_some_and(is_genuine)))
    }

    /// A new volume for the layers of one snapshot. It is removed once no container has it.
    pub fn frozen_volume(&self, name: &str, dest: &str, bytes: u64) -> VolumeMount {
        let labels = self.labels(&[(KIND_LABEL, FROZEN), (BYTES_LABEL, &bytes.to_string())]);
        VolumeMount { name: Some(name.to_owned()), dest: dest.to_owned(), labels, overlay: None }
    }

    /// A read-only mount of some layers, and the path at which it shows them.
    pub fn read_only_view(&self, layers: &[Layer]) -> (VolumeMount, String) {
        let dest = format!("{UNSEEN}/{}", random_name());
        // The kernel makes no overlay of a single directory.
        if let [only] = layers {
            let name = only.directory.rsplit('/').next().unwrap_or_default();
            return (self.hold(&only.volume, dest.clone()), format!("{dest}/{name}"));
        }
        let overlay = Some(format!("lowerdir={}", lower_directories(layers)));
        let labels = self.labels(&[(KIND_LABEL, VIEW)]);
        (VolumeMount { name: None, dest: dest.clone(), labels, overlay }, dest)
    }

    /// The volumes that a sandbox holds.
    pub async fn held_by(&self, container: &Container) -> Result<Held, EngineError> {
        let names = container.unseen_mounts.iter().filter_map(|mount| mount.local_volume.as_ref());
        let volumes = try_join_all(names.map(|name| self.engine.volume(name))).await?;
        Ok(Held(volumes.into_iter().flatten().collect()))
    }
}

pub struct Held(Vec<Volume>);

impl Held {
    /// The layers of a view, and whether it keeps hard links joined. `None` for any other volume.
    pub fn under(&self, view: &Volume) -> Option<(Vec<Layer>, bool)> {
        let options = Vec::from_iter(view.overlay()?.split(','));
        let directories = options.iter().find_map(|option| option.strip_prefix("lowerdir="))?;
        let layers = directories.split(':').map(|directory| self.layer_at(directory));
        Some((layers.collect::<Option<_>>()?, options.contains(&"index=on")))
    }

    fn layer_at(&self, directory: &str) -> Option<Layer> {
        let volume = self.0.iter().find(|it| Path::new(directory).starts_with(&it.directory))?;
        let mut markers = self.0.iter().filter_map(|it| Some((it, Description::of(it)?)));
        let marker = markers.find(|(_, description)| description.tree == volume.name);
        let own_bytes = volume.label(BYTES_LABEL).and_then(|bytes| bytes.parse().ok());
        Some(Layer {
            directory: directory.to_owned(),
            volume: volume.name.clone(),
            bytes: own_bytes.or(marker.as_ref().map(|(_, it)| it.bytes)).unwrap_or(0),
            marker: marker.map(|(marker, _)| marker.name.clone()),
        })
    }
}

pub(super) fn lower_directories(layers: &[Layer]) -> String {
    Vec::from_iter(layers.iter().map(|layer| layer.directory.as_str())).join(":")
}
