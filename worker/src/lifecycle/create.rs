//! Creates a job's container. If its image is missing, one job of the pool pulls it, and the others
//! wait without a slot.

use longshore_messages::{ContainerRef, Create, Method};

use super::{JobError, Ledger, Surveyed, compensation::LOCK_POLL, holding::Resource, job::Run};
use crate::{engine::ContainerSpec, progress::Progress, sandbox::SandboxError, telemetry::Phase};

impl Run<'_> {
    pub async fn create(
        &mut self,
        create: &Create,
        sources: &[Surveyed<'_>],
        progress: &Progress,
    ) -> Result<ContainerRef, JobError> {
        let (lifecycle, job) = (self.lifecycle, self.job);
        let mounts = sources.iter().filter(|each| each.source.method == Method::Mount);
        let mounts = mounts.map(|each| (each.source, &*each.opened.tree)).collect();
        let spec = lifecycle.sandboxes.spec(job, create, mounts).await?;

        let is_only_request =
            self.record.duty_for(&Resource::Creation(job.container.clone())).is_none();
        self.apply(|record| record.request_creation(&job.container)).await;
        let container = match self.request(&spec).await {
            Err(SandboxError::ImageMissing(_)) => self.pull_and_request(&spec, progress).await,
            created => created,
        }?;
        self.apply(|record| record.created(container.clone(), is_only_request)).await;
        // The pool's jobs wait for the reserved name, so only one of another pool can hold the lock.
        while !self.lock_container().await {
            tokio::time::sleep(LOCK_POLL).await;
        }
        Ok(container)
    }

    async fn pull_and_request(
        &mut self,
        spec: &ContainerSpec,
        progress: &Progress,
    ) -> Result<ContainerRef, SandboxError> {
        let (lifecycle, image) = (self.lifecycle, &spec.create.image);
        let pull_lock = lifecycle.store.lock_pull(image).await.ok_or(SandboxError::BeingPulled)?;
        // Another job's pull may have ended just before we took the lock.
        match self.request(spec).await {
            Err(SandboxError::ImageMissing(_)) => {}
            created => return created,
        }
        self.timings.time(Phase::Pull, lifecycle.sandboxes.pull(image, progress)).await?;
        drop(pull_lock);
        self.request(spec).await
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
