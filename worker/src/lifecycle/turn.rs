//! Whether a job may use its container and its sources now. If it may not, its run ends, so that
//! a job that waits holds no slot.

use std::time::Duration;

use longshore_messages::{ContainerRef, Job};
use tokio::sync::{RwLockReadGuard, RwLockWriteGuard};

use super::{
    JobError, Ledger, Lifecycle, Record, Wait,
    holding::Resource,
    identity::{self, Detail},
    job::Run,
    policy::MAX_ATTEMPTS,
    watchdog::Watchdog,
};
use crate::{fill::transport, sandbox::SandboxError, telemetry::Phase};

/// How long a job gives a `create` job for its container to show up. Two jobs that are published
/// together may reach different workers, in either order.
const CREATOR_GRACE: Duration = Duration::from_secs(1);
const BUSY_POLL: Duration = Duration::from_millis(15);

/// After this many deaths a job runs alone, so that its neighbours stop sharing the blame.
const DEATHS_BEFORE_ISOLATION: u32 = 2;

pub(super) enum Turn<'a> {
    Now(Admission<'a>),
    Wait(Wait),
}

/// An attempt holds this while it runs.
pub(super) enum Admission<'a> {
    Shared { _guard: RwLockReadGuard<'a, ()> },
    Alone { _guard: RwLockWriteGuard<'a, ()> },
}

impl Lifecycle {
    /// Makes other jobs wait for a new `create` job that has to wait for a slot. A job that runs
    /// does this as its first step.
    pub async fn reserve_name(&self, job: &Job) {
        if job.create.is_some()
            && let Some(job_lock) = self.store.lock_job(&job.id).await
            && self.store.load(&job.id).await.is_none()
        {
            let mut record = Record::new(&job.id, identity::fingerprint(job, Detail::Usual));
            record.reserve(&job.container);
            self.store.save(&record, &job_lock).await;
        }
    }
}

impl<'a> Run<'a> {
    /// Identifies and locks the container, or says what the job has to wait for.
    pub async fn take_turn(&mut self, watchdog: &mut Watchdog<'_>) -> Result<Turn<'a>, JobError> {
        let (timings, limit) = (self.timings, watchdog.time_limit());
        let looking = watchdog.guard_turn(Box::pin(self.obstacle()));
        let wait = match timings.time(Phase::Identify, looking).await? {
            Some(wait) => wait,
            None => match self.admit(watchdog).await? {
                Some(admission) => return Ok(Turn::Now(admission)),
                None => Wait::Isolation,
            },
        };
        if let Err(error) = watchdog.check().await {
            return Err(self.give_up_waiting(wait, error).await);
        }
        Ok(Turn::Wait(match wait {
            // Other jobs have time limits of their own, but a stray tar has none.
            Wait::EarlierTransfer if self.record.time_waiting_for(wait) >= limit => {
                return Err(JobError::StillBeingWritten(limit));
            }
            // Jobs that wait for one tar take the lock in turns to look. That must not restart
            // each other's clocks.
            Wait::ContainerBusy if self.record.waiting_for() == Some(Wait::EarlierTransfer) => {
                Wait::EarlierTransfer
            }
            wait => wait,
        }))
    }

    /// `None` while a suspect job has the worker to itself, or is waiting to.
    async fn admit(
        &mut self,
        watchdog: &mut Watchdog<'_>,
    ) -> Result<Option<Admission<'a>>, JobError> {
        let (isolation, record) = (&self.lifecycle.isolation, &self.record);
        if record.open_attempts < DEATHS_BEFORE_ISOLATION || record.attempts >= MAX_ATTEMPTS {
            return Ok(isolation.try_read().ok().map(|_guard| Admission::Shared { _guard }));
        }
        // A suspect waits here, in its slot, or new jobs would keep it out for ever.
        self.apply(|record| record.wait(Wait::Isolation)).await;
        Ok(Some(Admission::Alone { _guard: watchdog.pause_for(isolation.write()).await? }))
    }

    /// The error of a job that was cancelled, or has expired, while it waits.
    async fn give_up_waiting(&mut self, wait: Wait, error: JobError) -> JobError {
        let job = self.job;
        // The engine may not answer about a busy container, but the ledger knows which it is.
        if wait == Wait::ContainerBusy
            && job.create.is_none()
            && self.record.container().is_none()
            && let Some(container) = self.lifecycle.store.busy_container(&job.container).await
        {
            self.apply(|record| record.identify(container)).await;
        }
        match wait {
            Wait::ContainerMissing => SandboxError::NotFound(job.container.clone()).into(),
            _ => error,
        }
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
        if !self.take_place().await {
            return Ok(Some(Wait::Capacity));
        }
        if self.is_being_fetched() {
            return Ok(Some(Wait::Fetch));
        }
        if self.is_being_pulled().await {
            return Ok(Some(Wait::Pull));
        }
        if self.is_being_snapshotted() {
            return Ok(Some(Wait::Snapshot));
        }
        let is_locked = self.lock_container().await;
        let Some(container) = self.record.container() else { return Ok(None) };
        if let Some(job_id) = self.lifecycle.store.who_owes_removal(&container.id).await {
            return Err(SandboxError::BeingRemoved { name: container.name.clone(), job_id }.into());
        }
        if !is_locked {
            return Ok(Some(Wait::ContainerBusy));
        }
        // Otherwise one job after another could keep a container past its lease.
        if self.lifecycle.store.call_on(&container.id, Ledger::has_ended).await {
            return Err(SandboxError::Ended(container.name.clone()).into());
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
    /// pool's jobs. `longshore import` records nothing, so its commands are known by their words.
    async fn is_being_written(&self, container: &ContainerRef) -> Result<bool, JobError> {
        let recorded = self.lifecycle.store.execs_in(&container.id).await;
        let found = self.lifecycle.engine().inspect(&container.id).await?;
        let listed = found.map(|container| container.exec_ids).unwrap_or_default();
        for id in recorded.iter().chain(listed.iter().filter(|id| !recorded.contains(id))) {
            if let Some(words) = self.lifecycle.engine().running_command(id).await?
                && (recorded.contains(id) || transport::is_writing_command(&words))
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
