//! What a snapshot is in the engine, and how it gets there. **Start with `taking.rs`.**
//!
//! ```text
//! image    has the sandbox's own layers, and one more: the changes to its root, and its plain volumes.
//! volume   has one layer for each of its overlays that has changed. A child's views lie over that.
//! keeper   is a container that never runs. It has those two and the older layers, so the engine keeps them.
//! ```
//!
//! `docker commit` would not do. It leaves out volumes, stores the container's environment and labels
//! in the image, and on some storage drivers misses a file that has kept its size and its mtime.

mod capture;
mod image;
mod mounts;
mod taking;

use async_trait::async_trait;

pub(super) use self::{mounts::unkept_mount, taking::take};
use super::{
    FillError, Loader,
    overlay::{FROZEN_PREFIX, HELPER_PREFIX},
};
use crate::{
    engine::{Container, Docker, Engine, EngineError, Reason},
    snapshot::{Refusal, Snapshot, SnapshotError, Store},
};

const IMAGE_PREFIX: &str = "longshore-snapshot:";

fn image_name(snapshot: &Snapshot) -> String {
    format!("{IMAGE_PREFIX}{}", snapshot.id())
}

/// An overlay's options have room for only so many characters, so this leaves out the pool.
fn volume_name(snapshot: &Snapshot) -> String {
    format!("{FROZEN_PREFIX}{}", snapshot.id().split('.').next().unwrap_or_default())
}

fn helper_name(snapshot: &Snapshot) -> String {
    format!("{HELPER_PREFIX}{}", snapshot.id())
}

/// Refuses a container whose files cannot all be seen from outside, whatever it has done.
pub(super) async fn check(engine: &Docker, container: &Container) -> Result<(), FillError> {
    if engine.gets_own_kernel(container).await? {
        Err(Refusal::OwnKernel.into())
    } else if !container.has_own_pids {
        Err(Refusal::SharedProcesses.into())
    } else {
        Ok(())
    }
}

/// A snapshot's image would open it to other pools, and show only a part of it.
pub(super) async fn refuse_as_image(engine: &Docker, name: &str) -> Result<(), FillError> {
    let image = match engine.image(name).await {
        // The request for the container gives a better reason, if there is one.
        Err(EngineError::Refused(refusal)) if refusal.status < 500 => None,
        found => found?,
    };
    // Podman puts a registry's name in front.
    match image.is_some_and(|image| image.tags.iter().any(|tag| tag.contains(IMAGE_PREFIX))) {
        true => Err(SnapshotError::NamedAsImage(name.to_owned()).into()),
        false => Ok(()),
    }
}

#[async_trait]
impl Store for Loader {
    async fn is_whole(&self, snapshot: &Snapshot) -> Result<bool, EngineError> {
        let keeper = self.engine.inspect(&snapshot.keeper_name()).await?;
        Ok(keeper.is_some() && self.engine.image(&image_name(snapshot)).await?.is_some())
    }

    async fn resume(&self, snapshot: &Snapshot, container_id: &str) -> Result<(), EngineError> {
        // The helper has more rights than the sandbox, and so must not run beside it.
        match self.engine.remove(&helper_name(snapshot)).await {
            Err(error) if error.reason() != Some(&Reason::Conflict) => Err(error),
            _ => self.engine.resume(container_id).await,
        }
    }

    async fn discard(&self, snapshot: &Snapshot) -> Result<bool, EngineError> {
        if snapshot.content().is_none() {
            return Ok(true);
        }
        for name in [helper_name(snapshot), snapshot.keeper_name()] {
            self.engine.remove(&name).await?;
        }
        // If the keepers of later snapshots have it, the upkeep removes it after them.
        self.engine.remove_volume(&volume_name(snapshot)).await?;
        self.engine.remove_image(&image_name(snapshot)).await
    }
}
