//! Volumes of the engine's `local` driver, and the ways in which a new container gets one.

use std::collections::HashMap;

use bollard::{
    models::{
        self, MountType, MountVolumeOptions, MountVolumeOptionsDriverConfig, VolumeCreateRequest,
    },
    query_parameters::{ListVolumesOptions, RemoveVolumeOptions},
};

use super::{Docker, EngineError, Reason, error::unless_missing};

/// Below this directory lie the volumes that a container has only so that the engine keeps them.
/// A tmpfs at the same path makes the engine leave such a volume unmounted.
pub const UNSEEN: &str = "/dev/.longshore";
/// A container has its guest here, in a read-only volume whose name begins with the prefix.
pub const GUEST_DIRECTORY: &str = "/.longshore";
pub const GUEST_PATH: &str = "/.longshore/guest";
pub const GUEST_VOLUME_PREFIX: &str = "longshore-guest.";

pub(super) fn is_unseen(path: &str) -> bool {
    std::path::Path::new(path).starts_with(UNSEEN)
}
const DRIVER: &str = "local";

pub type Labels = HashMap<String, String>;

#[derive(Clone, Debug)]
pub struct Volume {
    pub name: String,
    /// Where its content lies on the engine's host.
    pub directory: String,
    pub labels: Labels,
    /// The driver's options, which say what is mounted.
    pub(super) options: HashMap<String, String>,
}

/// A volume of a new container. The engine makes it if it is missing, and never fills it from the image.
#[derive(Clone, Default)]
pub struct VolumeMount {
    /// An anonymous volume goes with `docker rm -v`.
    pub name: Option<String>,
    pub dest: String,
    /// These apply only if the engine makes the volume.
    pub labels: Labels,
    /// If it is an overlay, the options of that mount.
    pub overlay: Option<String>,
}

impl VolumeMount {
    pub(super) fn request(&self) -> models::Mount {
        let options = self.overlay.as_deref().map(|options| {
            let options = [("type", "overlay"), ("device", "overlay"), ("o", options)];
            options.map(|(key, value)| (key.to_owned(), value.to_owned())).into()
        });
        models::Mount {
            typ: Some(MountType::VOLUME),
            source: self.name.clone(),
            target: Some(self.dest.clone()),
            // The engine refuses this for an anonymous volume.
            read_only: self
                .name
                .as_ref()
                .map(|_| is_unseen(&self.dest) || self.dest == GUEST_DIRECTORY),
            volume_options: Some(MountVolumeOptions {
                no_copy: Some(true),
                labels: Some(self.labels.clone()),
                driver_config: Some(MountVolumeOptionsDriverConfig {
                    name: Some(DRIVER.to_owned()),
                    options,
                }),
                subpath: None,
            }),
            ..Default::default()
        }
    }
}

impl From<models::Volume> for Volume {
    fn from(volume: models::Volume) -> Self {
        let models::Volume { name, mountpoint, labels, options, .. } = volume;
        Self { name, directory: mountpoint, labels, options }
    }
}

impl Volume {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    /// If it is an overlay, the options of that mount.
    pub fn overlay(&self) -> Option<&str> {
        let is_overlay = self.options.get("type").is_some_and(|kind| kind == "overlay");
        self.options.get("o").filter(|_| is_overlay).map(String::as_str)
    }
}

impl Docker {
    pub async fn volume(&self, name: &str) -> Result<Option<Volume>, EngineError> {
        Ok(unless_missing(self.client().await?.inspect_volume(name).await)?.map(Volume::from))
    }

    /// If the name is taken, this gives the volume that has it, with that one's labels.
    pub async fn create_volume(&self, name: &str, labels: Labels) -> Result<Volume, EngineError> {
        let request = VolumeCreateRequest {
            name: Some(name.to_owned()),
            driver: Some(DRIVER.to_owned()),
            labels: Some(labels),
            ..Default::default()
        };
        Ok(self.client().await?.create_volume(request).await?.into())
    }

    /// Those with a label, given as `KEY=VALUE`, that some container has, or that none has.
    pub async fn volumes(&self, label: &str, are_in_use: bool) -> Result<Vec<Volume>, EngineError> {
        self.list_volumes([("label", label), ("dangling", &(!are_in_use).to_string())]).await
    }

    /// Those that have this in their name, no label, and no container.
    pub async fn unlabelled_volumes(&self, part: &str) -> Result<Vec<Volume>, EngineError> {
        let mut unused = self.list_volumes([("name", part), ("dangling", "true")]).await?;
        unused.retain(|volume| volume.labels.is_empty());
        Ok(unused)
    }

    async fn list_volumes(&self, filters: [(&str, &str); 2]) -> Result<Vec<Volume>, EngineError> {
        let filters = Some(filters.map(|(key, value)| (key.into(), vec![value.into()])).into());
        let listed =
            self.client().await?.list_volumes(Some(ListVolumesOptions { filters })).await?;
        Ok(listed.volumes.into_iter().flatten().map(Volume::from).collect())
    }

    /// The one function that removes volumes. Says whether it is gone: the engine refuses to remove
    /// one that a container has.
    pub async fn remove_volume(&self, name: &str) -> Result<bool, EngineError> {
        let client = self.client().await?.with_timeout(super::docker::LONG_CALL_TIMEOUT);
        match unless_missing(client.remove_volume(name, None::<RemoveVolumeOptions>).await) {
            Err(error) if error.reason() == Some(&Reason::Conflict) => Ok(false),
            removed => removed.map(|_| true),
        }
    }
}
