//! Creates a job's container. If its image is missing, one job of the pool pulls it, and the others
//! wait without a slot.

use std::sync::Arc;

use longshore_messages::{ContainerRef, Create, Method, Owner};

use super::{
    JobError, Ledger, Record, Surveyed, compensation::LOCK_POLL, holding::Resource, job::Run,
    mount_points::MountPoints,
};
use crate::{
    engine::{Container, ContainerSpec, Image},
    fill::overlay::{OverlayError, Unavailable},
    progress::Progress,
    sandbox::SandboxError,
    telemetry::Phase,
};

/// A container that is ready for the job's copies.
pub(super) struct Created {
    pub container: Container,
    /// It is there if it had to be looked up beforehand.
    pub owner: Option<Owner>,
    /// For each overlay, whether its snapshot was there already. Or else why they are to be copied.
    pub overlays: Result<Vec<bool>, Unavailable>,
    pub mount_points: MountPoints,
}

impl From<Container> for Created {
    fn from(container: Container) -> Self {
        Self {
            container,
            owner: None,
            overlays: Ok(Vec::new()),
            mount_points: MountPoints::default(),
        }
    }
}

impl<'a> Run<'a> {
    pub async fn create(
        &mut self,
        create: &Create,
        sources: &[Surveyed<'a>],
        progress: &Arc<Progress>,
    ) -> Result<Created, JobError> {
        let (lifecycle, job) = (self.lifecycle, self.job);
        let mounts = sources.iter().filter(|each| each.source.method == Method::Mount);
        let mounts = mounts.map(|each| (each.source, each.dest.as_str(), &*each.opened.tree));
        let mut spec = lifecycle.sandboxes.spec(job, create, mounts.collect()).await?;
        let mut mount_points = MountPoints::of(sources);
        if mount_points.overlays.is_empty() {
            return Ok(Created {
                mount_points,
                ..self.create_container(&spec, progress).await?.into()
            });
        }

        let overlaying = self.create_with_overlays(&spec, sources, &mut mount_points, progress);
        let why = match Box::pin(overlaying).await {
            Err(JobError::Overlay(OverlayError::Unavailable(why))) => why,
            created => return Ok(Created { mount_points, ..created? }),
        };
        self.discard_container().await?;
        progress.rewind((0, 0));
        mount_points
            .overlays
            .retain(|point| !spec.profile.has_mount_at(point) && !spec.profile.limits_storage());
        let volumes =
            mount_points.overlays.iter().map(|point| lifecycle.overlays.plain_volume(point));
        spec.volumes.extend(volumes);
        let container = self.create_container(&spec, progress).await?;
        Ok(Created { overlays: Err(why), mount_points, ..container.into() })
    }

    /// Removes the container that a `create` job has made so far, if there is one.
    pub async fn discard_container(&mut self) -> Result<(), JobError> {
        if let (Some(_), Some(earlier)) = (&self.job.create, self.record.container()) {
            self.timings.time(Phase::Compensate, self.lifecycle.sandboxes.remove(earlier)).await?;
            self.container_lock = None;
            self.apply(Record::discard).await;
        }
        Ok(())
    }

    pub async fn create_container(
        &mut self,
        spec: &ContainerSpec,
        progress: &Progress,
    ) -> Result<Container, SandboxError> {
        let name = &self.job.container;
        let is_only_request = self.record.duty_for(&Resource::Creation(name.clone())).is_none();
        self.apply(|record| record.request_creation(name)).await;
        let container = match self.request(spec).await {
            Err(SandboxError::ImageMissing(_)) => {
                self.pull(&spec.create.image, progress).await?;
                self.request(spec).await
            }
            created => created,
        }?;
        self.apply(|record| record.created(container.clone(), is_only_request)).await;
        // The pool's jobs wait for the reserved name, so only one of another pool can hold the lock.
        while !self.lock_container().await {
            tokio::time::sleep(LOCK_POLL).await;
        }
        self.lifecycle.sandboxes.inspect(&container).await
    }

    /// Pulls the image if it is missing.
    pub async fn obtain_image(
        &self,
        name: &str,
        progress: &Progress,
    ) -> Result<Image, SandboxError> {
        let engine = self.lifecycle.engine();
        if let Some(image) = engine.image(name).await? {
            return Ok(image);
        }
        self.pull(name, progress).await?;
        let gone =
            || SandboxError::CreateRefused("its image was removed just after the pull".into());
        engine.image(name).await?.ok_or_else(gone)
    }

    async fn pull(&self, image: &str, progress: &Progress) -> Result<(), SandboxError> {
        let lifecycle = self.lifecycle;
        let _lock = lifecycle.store.lock_pull(image).await.ok_or(SandboxError::BeingPulled)?;
        // Another job's pull may have ended just before we took the lock.
        if let Ok(Some(_)) = lifecycle.engine().image(image).await {
            return Ok(());
        }
        self.timings.time(Phase::Pull, lifecycle.sandboxes.pull(image, progress)).await
    }

    async fn request(&mut self, spec: &ContainerSpec) -> Result<ContainerRef, SandboxError> {
        self.is_creation_in_flight = true;
        let creating = self.lifecycle.sandboxes.create(&self.job.id, spec);
        let created = self.timings.time(Phase::Create, creating).await;
        self.is_creation_in_flight = false;
        created
    }

    /// Whether another job is pulling this job's image.
    pub async fn is_being_pulled(&self) -> bool {
        match &self.job.create {
            Some(create) => {
                self.lifecycle.store.call_on(&create.image, Ledger::is_being_pulled).await
            }
            None => false,
        }
    }
}
