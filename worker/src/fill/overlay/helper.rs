//! Helpers: containers through which the engine's API reaches a volume.

use std::sync::Arc;

use super::{Overlays, random_name};
use crate::{
    blocking,
    engine::{Engine, EngineError, HelperSpec, Image, Mount, VolumeMount},
    fill::rootfs::Rootfs,
    process_name,
    sandbox::MANAGED_LABEL,
};

pub const NAME_PREFIX: &str = "longshore-helper-";
/// These name the job and the process that made a helper.
pub(super) const JOB_LABEL: &str = "longshore.helps";
pub(super) const WORKER_LABEL: &str = "longshore.worker";

/// Pass it to [`Overlays::remove_helpers`] once the sandbox has its volume. The upkeep removes one
/// that a dying or cancelled job has left.
pub struct Helper {
    pub id: String,
}

impl Overlays {
    pub(super) async fn create_helper(
        &self,
        job_id: &str,
        image: &Image,
        anonymous_volume: Option<String>,
        volume: Option<VolumeMount>,
    ) -> Result<Helper, EngineError> {
        let volumes = Vec::from_iter(volume);
        let spec = HelperSpec { anonymous_volume, volumes, ..self.helper_spec(job_id, image) };
        Ok(Helper { id: self.engine.create_helper(&spec).await? })
    }

    /// One with no volumes, which never runs.
    pub fn helper_spec<'a>(&self, job_id: &str, image: &'a Image) -> HelperSpec<'a> {
        // An image that was committed from a sandbox would pass on the label that opts in.
        let worker = process_name::own();
        let labels = [(JOB_LABEL, job_id), (WORKER_LABEL, &worker), (MANAGED_LABEL, "false")];
        let (name, labels) = (format!("{NAME_PREFIX}{}", random_name()), self.labels(&labels));
        HelperSpec { name, labels, image, anonymous_volume: None, volumes: Vec::new(), reads: None }
    }

    /// One that shows the image as it is.
    pub async fn create_bare_helper(
        &self,
        job_id: &str,
        image: &Image,
    ) -> Result<Helper, EngineError> {
        self.create_helper(job_id, image, None, None).await
    }

    pub async fn remove_helpers(&self, helpers: Vec<Helper>) {
        for helper in helpers {
            if let Err(error) = self.engine.remove(&helper.id).await {
                tracing::warn!(%error, "cannot remove a helper container yet");
            }
        }
    }

    /// A helper's new volume as a root of its own, if this process can reach it.
    pub(super) async fn reach_from_host(&self, volume: &Mount) -> Option<Arc<Rootfs>> {
        let (pid, directory) = (self.engine.listener_pid().await?, volume.host_path.clone()?);
        blocking::run(move |_| Rootfs::of_new_volume(pid, &directory).map(Arc::new)).await
    }
}
