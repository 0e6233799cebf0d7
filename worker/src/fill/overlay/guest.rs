//! The volume from which a pool's sandboxes run the guest.
//!
//! A volume works on a read-only root, cannot be changed from inside, and costs a sandbox no upload.
//! The engine makes it with the first container that names it, and a helper then fills it.

use std::{sync::LazyLock, time::Duration};

use bytes::Bytes;
use futures_util::stream;
use sha2::{Digest, Sha256};
use tar::{EntryType, Header};

use super::{KIND_LABEL, Overlays, random_name};
use crate::engine::{
    Container, EngineError, GUEST_DIRECTORY, GUEST_PATH, GUEST_VOLUME_PREFIX, Image, OnConflict,
    Volume, VolumeMount,
};

const PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest"));
static VERSION: LazyLock<String> = LazyLock::new(|| hex::encode(&Sha256::digest(PROGRAM)[..6]));
pub(super) const GUEST: &str = "guest";
/// This tells the volume from an earlier one with its name.
const SERIAL_LABEL: &str = "longshore.serial";
/// An unused volume stays this long, since the next sandbox often follows at once.
const LINGERING: Duration = Duration::from_secs(3);

impl Overlays {
    fn guest_volume_name(&self) -> String {
        format!("{GUEST_VOLUME_PREFIX}{}.{}", self.pool, *VERSION)
    }

    pub fn guest_volume(&self) -> VolumeMount {
        VolumeMount {
            name: Some(self.guest_volume_name()),
            dest: GUEST_DIRECTORY.to_owned(),
            labels: self.labels(&[(KIND_LABEL, GUEST), (SERIAL_LABEL, &random_name())]),
            overlay: None,
        }
    }

    /// Fills the volume of a new container, unless that has been done.
    pub async fn install_guest(
        &self,
        job_id: &str,
        container: &Container,
    ) -> Result<(), EngineError> {
        let volume = self.engine.volume(&self.guest_volume_name()).await.ok().flatten();
        let serial = volume.and_then(|mut volume| volume.labels.remove(SERIAL_LABEL));
        let mut known = self.filled_guest_volume.lock().await;
        if (serial.is_none() || *known != serial) && !self.has_guest(container).await? {
            let gone = || EngineError::Broken("the container's image has gone".into());
            let image = self.engine.image(&container.image_id).await?.ok_or_else(gone)?;
            let uploaded = self.upload_guest(job_id, &image).await;
            // Another process may have been at it too.
            if uploaded.is_err() && !self.has_guest(container).await? {
                return uploaded;
            }
        }
        *known = serial;
        Ok(())
    }

    async fn has_guest(&self, container: &Container) -> Result<bool, EngineError> {
        let link = self.engine.stat(&container.id, GUEST_PATH).await?;
        let Some(target) = link.and_then(|link| link.link_target) else { return Ok(false) };
        let path = std::path::Path::new(GUEST_DIRECTORY).join(target);
        let program = self.engine.stat(&container.id, &path.to_string_lossy()).await?;
        Ok(program.is_some_and(|program| program.size == PROGRAM.len() as u64))
    }

    async fn upload_guest(&self, job_id: &str, image: &Image) -> Result<(), EngineError> {
        let dest = format!("/{:.8}", random_name());
        let writable = VolumeMount { dest: dest.clone(), ..self.guest_volume() };
        let helper = self.create_helper(job_id, image, None, Some(writable)).await?;
        let uploaded = self
            .engine
            .upload(&helper.id, &dest, OnConflict::Refuse, stream::iter([archive()]))
            .await;
        self.remove_helpers(vec![helper]).await;
        uploaded
    }

    /// The engine refuses if a container has it by then.
    pub(super) fn remove_guest_volume_soon(&self, unused: &Volume) {
        let (engine, name) = (self.engine.clone(), unused.name.clone());
        let Ok(only_one) = self.guest_removal.clone().try_lock_owned() else { return };
        tokio::spawn(async move {
            tokio::time::sleep(LINGERING).await;
            let _ = engine.remove_volume(&name).await;
            drop(only_one);
        });
    }

    /// For a process that ends, and has used the volume.
    pub async fn remove_guest_volume(&self) {
        if self.filled_guest_volume.try_lock().is_ok_and(|known| known.is_some()) {
            let _ = tokio::time::timeout(
                LINGERING,
                self.engine.remove_volume(&self.guest_volume_name()),
            )
            .await;
        }
    }
}

/// The program under a name of its own, and then a link to it. So no sandbox ever runs half a file.
fn archive() -> std::io::Result<Bytes> {
    let header = |kind, size| {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        header
    };
    let (mut builder, name) =
        (tar::Builder::new(Vec::new()), format!("guest-{:.8}", random_name()));
    builder.append_data(&mut header(EntryType::Regular, PROGRAM.len() as u64), &name, PROGRAM)?;
    builder.append_link(&mut header(EntryType::Symlink, 0), "guest", &name)?;
    builder.into_inner().map(Bytes::from)
}
