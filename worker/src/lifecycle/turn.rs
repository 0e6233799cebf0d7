//! Whether a job may use its container now. Nothing here sleeps until it may: the job's run ends
//! instead, so that a job that waits holds no slot.

use std::time::Duration;

use longshore_messages::ContainerRef;

use super::{JobError, Wait, holding::Resource, job::Run, watchdog::Watchdog};
use crate::{sandbox::SandboxError, transport};

/// How long a job gives a `create` job for its container to show up. Two jobs that are published
/// together may reach different workers, in either order.
const CREATOR_GRACE: Duration = Duration::from_secs(1);
const BUSY_POLL: Duration = Duration::from_millis(15);

impl Run<'_> {
    /// Identifies and locks the container. Gives what the job has to wait for, if anything.
    pub async fn take_turn(&mut self, watchdog: Watchdog<'_>) -> Result<Option<Wait>, JobError> {
        let Some(wait) = watchdog.guard_turn(Box::pin(self.obstacle())).await? else {
            return Ok(None);
        };
        if let Err(error) = watchdog.check().await {
            // The engine may not answer about a busy container, but the ledger knows it.
            if let (None, None) = (self.record.container(), &self.job.create)
                && let Some(container) =
                    self.lifecycle.store.busy_container(&self.job.container).await
                && wait == Wait::ContainerBusy
            {
                self.apply(|record| record.identify(container)).await;
            }
            return Err(error);
        }
        // Other jobs have time limits of their own, but a stray tar has none.
        let limit = watchdog.time_limit();
        if wait == Wait::EarlierTransfer && self.record.time_waiting_for(wait) >= limit {
            return Err(JobError::StillBeingWritten(limit));
        }
        Ok(Some(wait))
    }

    async fn obstacle(&mut self) -> Result<Option<Wait>, JobError> {
        let job = self.job;
        if job.create.is_some()
            && self.record.duty_for(&Resource::Name(job.container.clone())).is_none()
        {
            self.apply(|record| record.reserve(&job.container)).await;
        }
        if self.record.container().is_none()
            && let Some(wait) = self.identify().await?
        {
            return Ok(Some(wait));
        }
        let is_locked = self.lock_container().await;
        let Some(container) = self.record.container() else { return Ok(None) };
        if let Some(job_id) = self.lifecycle.store.who_owes_removal(&container.id).await {
            return Err(SandboxError::BeingRemoved { name: container.name.clone(), job_id }.into());
        }
        if !is_locked {
            return Ok(Some(Wait::ContainerBusy));
        }
        // A `create` job is about to replace its container, and with it whatever runs there.
        let is_being_written = job.create.is_none() && self.is_being_written(container).await?;
        Ok(is_being_written.then_some(Wait::EarlierTransfer))
    }

    /// The name is resolved once. From then on the job knows only the id, so a container that
    /// takes over the name is safe from it.
    async fn identify(&mut self) -> Result<Option<Wait>, JobError> {
        let (lifecycle, job) = (self.lifecycle, self.job);
        let store = &lifecycle.store;
        // The engine answers nothing about a container while it takes an upload for it.
        let found_busy = async {
            loop {
                tokio::time::sleep(BUSY_POLL).await;
                if store.busy_container(&job.container).await.is_some() {
                    return;
                }
            }
        };
        let found = tokio::select! {
            found = lifecycle.sandboxes.identify(job) => Some(found),
            () = found_busy => None,
        };
        // Wait while another job is creating this container: a retry of that job would delete our files.
        let name = match &found {
            Some(Ok(Some(container))) => &container.name,
            _ => &job.container,
        };
        if store.is_reserved(name, &job.id).await {
            return Ok(Some(Wait::ContainerBeingCreated));
        }
        match found {
            None => Ok(Some(Wait::ContainerBusy)),
            Some(Err(SandboxError::NotFound(_))) if self.may_yet_be_created() => {
                Ok(Some(Wait::ContainerMissing))
            }
            // Without a ledger, a container that this job made before may well be finished and in use.
            Some(Ok(Some(container))) if job.create.is_some() && !store.is_durable() => {
                Err(SandboxError::NameTaken(container.name).into())
            }
            Some(found) => {
                if let Some(container) = found? {
                    self.apply(|record| record.identify(container)).await;
                }
                Ok(None)
            }
        }
    }

    fn may_yet_be_created(&self) -> bool {
        self.lifecycle.store.is_durable()
            && self.lifecycle.settings.grants.images.iter().any(|pattern| !pattern.is_empty())
            && self.record.time_waiting_for(Wait::ContainerMissing) < CREATOR_GRACE
    }

    /// Jobs on one container run one at a time. Says whether this job may go on.
    pub async fn lock_container(&mut self) -> bool {
        let Some(container) = self.record.container() else { return true };
        if self.container_lock.is_none() {
            self.container_lock = self.lifecycle.store.lock_container(&container.id).await;
        }
        self.container_lock.is_some()
    }

    /// Whether a command that an import started is still running. The ledger knows those of the
    /// pool's jobs. `longshore import` records nothing, so its tars are known by their words.
    async fn is_being_written(&self, container: &ContainerRef) -> Result<bool, JobError> {
        let recorded = self.lifecycle.store.execs_in(&container.id).await;
        let found = self.lifecycle.engine().inspect(&container.id).await?;
        let listed = found.map(|container| container.exec_ids).unwrap_or_default();
        for id in recorded.iter().chain(listed.iter().filter(|id| !recorded.contains(id))) {
            if let Some(words) = self.lifecycle.engine().running_command(id).await?
                && (recorded.contains(id) || transport::is_unpacking_command(&words))
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
