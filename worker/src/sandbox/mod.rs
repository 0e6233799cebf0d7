//! A job's container: finding, creating, starting, setting up and removing it, and looking up its
//! users.

mod access;
mod accounts;
mod checkout;
mod create;
mod error;
mod profiles;
mod setup;
mod start;

use std::time::Duration;

use longshore_messages::{ContainerRef, Job};

use self::accounts::Accounts;
pub use self::{
    access::{Access, reach},
    accounts::Passwd,
    create::{MANAGED_LABEL, POOL_LABEL},
    error::SandboxError,
    profiles::{ProfileError, Profiles},
    setup::Transcript,
    start::{Stop, without_log},
};
use crate::{
    engine::{Container, Engine, EngineError, Reason},
    grants::{Containers, Grants},
};

/// How often, and how far apart, to ask again while someone else's removal is under way.
const REMOVAL_TRIES: u32 = 10;
const REMOVAL_PAUSE: Duration = Duration::from_millis(200);

/// The containers of one pool.
pub struct Sandboxes {
    pub engine: Engine,
    pool: String,
    grants: Grants,
    profiles: Profiles,
    accounts: Accounts,
}

impl Sandboxes {
    pub fn new(engine: Engine, pool: String, grants: Grants, profiles: Profiles) -> Self {
        Self { engine, pool, grants, profiles, accounts: Accounts::default() }
    }

    /// The container that the job may write to and remove. With `create`, that is one left by an
    /// earlier attempt, or else none.
    pub async fn identify(&self, job: &Job) -> Result<Option<ContainerRef>, SandboxError> {
        let found = self.engine.inspect(&job.container).await?;
        if job.create.is_none() {
            let container = found.ok_or_else(|| SandboxError::NotFound(job.container.clone()))?;
            self.check_opt_in(&container)?;
            return Ok(Some(container.reference()));
        }
        match found.filter(|found| found.name == job.container) {
            Some(holder) if !self.was_created_by(&holder, &job.id) => {
                Err(SandboxError::NameTaken(job.container.clone()))
            }
            holder => Ok(holder.as_ref().map(Container::reference)),
        }
    }

    fn check_opt_in(&self, container: &Container) -> Result<(), SandboxError> {
        let label = match &self.grants.containers {
            Containers::Any => return Ok(()),
            Containers::Labelled(label) if label.accepts(container.label(&label.key)) => {
                return Ok(());
            }
            Containers::Labelled(label) => Some(label.clone()),
            Containers::None => None,
        };
        Err(SandboxError::NotManaged { name: container.name.clone(), label })
    }

    /// The container as it is now.
    pub async fn inspect(&self, container: &ContainerRef) -> Result<Container, SandboxError> {
        let found = self.engine.inspect(&container.id).await?;
        found.ok_or_else(|| SandboxError::NotFound(container.name.clone()))
    }

    /// The container as it is now. Fails if it has gone or been restarted, since what was written
    /// may then be lost.
    pub async fn check_unchanged(
        &self,
        job: &Job,
        earlier: &Container,
    ) -> Result<Container, SandboxError> {
        let now = self.inspect(&earlier.reference()).await?;
        if !now.has_changed_since(earlier) {
            Ok(now)
        } else if now.exit_code.is_some() && job.start_first && job.create.is_some() {
            // Another attempt would start the same command too early again.
            Err(SandboxError::ExitedBeforeFilled(self.stop_of(job, &now).await))
        } else {
            Err(SandboxError::Restarted(earlier.name.clone()))
        }
    }

    /// Says whether the container was still there.
    pub async fn remove(&self, container: &ContainerRef) -> Result<bool, EngineError> {
        for _ in 0..REMOVAL_TRIES {
            match self.engine.remove(&container.id).await {
                Err(error) if error.reason() == Some(&Reason::Conflict) => {}
                result => return result,
            }
            tokio::time::sleep(REMOVAL_PAUSE).await;
        }
        self.engine.remove(&container.id).await
    }
}
