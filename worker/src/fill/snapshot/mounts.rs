//! Which of a sandbox's mounts a snapshot keeps.

use std::path::Path;

use crate::{
    engine::{Container, Docker, EngineError, Mount, MountKind},
    fill::{Loader, transport::Destination},
    printable,
    snapshot::Layer,
};

#[derive(Default)]
pub(super) struct Mounts {
    pub views: Vec<View>,
    /// The other anonymous volumes.
    pub volumes: Vec<String>,
    /// The named volumes and the directories of the host that it may write to.
    pub shared: Vec<String>,
}

pub(super) struct View {
    pub dest: String,
    pub layers: Vec<Layer>,
    pub has_hard_links: bool,
}

impl Mounts {
    pub async fn of(loader: &Loader, container: &Container) -> Result<Self, EngineError> {
        let (mut mounts, held) = (Self::default(), loader.overlays.held_by(container).await?);
        for mount in container.mounts.iter().filter(|mount| mount.is_writable) {
            let dest = mount.path.clone();
            if !is_kept(&loader.engine, mount).await? {
                mounts.shared.extend(mount.may_be_shared().then_some(dest));
                continue;
            }
            let volume = match &mount.local_volume {
                Some(name) => loader.engine.volume(name).await?,
                None => None,
            };
            match volume.and_then(|volume| held.under(&volume)) {
                Some((layers, has_hard_links)) => {
                    mounts.views.push(View { dest, layers, has_hard_links })
                }
                None => mounts.volumes.push(dest),
            }
        }
        Ok(mounts)
    }
}

async fn is_kept(engine: &Docker, mount: &Mount) -> Result<bool, EngineError> {
    Ok(mount.is_anonymous
        && engine.refine_mount(mount.clone(), false).await?.kind == MountKind::Storage)
}

/// A mount that a copy reaches, and that no snapshot keeps.
pub async fn unkept_mount(
    engine: &Docker,
    dest: &Destination,
) -> Result<Option<String>, EngineError> {
    let below =
        dest.reached_mounts().map(|below| (&below.mount, dest.path.join(&below.mount.path)));
    let reached = Vec::from_iter(below.chain([(&dest.mount, dest.mount.path.clone().into())]));
    for (mount, path) in reached {
        if path != Path::new("/") && !is_kept(engine, mount).await? {
            return Ok(Some(printable::path(path)));
        }
    }
    Ok(None)
}
