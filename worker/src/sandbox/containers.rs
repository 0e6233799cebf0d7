//! A job's dealings with its container, and what the engine's answers mean for that job.

use std::sync::Arc;

use longshore_messages::{ContainerRef, Job};

use super::{MANAGED_LABEL, POOL_LABEL, SandboxError, Stop, spec::JOB_LABEL};
use crate::{
    engine::{Container, ContainerSpec, Engine, EngineError, Reason, State, Tail},
    grants,
    settings::IMPORT_POOL,
    snapshot::KEEPER_PREFIX,
};

const SHOWN_LOG: Tail = Tail { lines: 20, bytes: 2 << 10 };

/// The containers of one pool.
#[derive(Clone)]
pub struct Containers {
    engine: Arc<dyn Engine>,
    pool: String,
    allowed: grants::Containers,
}

pub struct Identified {
    pub container: ContainerRef,
    /// Whether it is known to have a label by which it lets Longshore remove it.
    pub has_opted_in: bool,
}

impl Containers {
    pub fn new(engine: Arc<dyn Engine>, pool: &str, allowed: grants::Containers) -> Self {
        Self { engine, pool: pool.to_owned(), allowed }
    }

    pub fn engine(&self) -> &dyn Engine {
        &*self.engine
    }

    pub fn pool(&self) -> &str {
        &self.pool
    }

    /// The container that a job without `create` may write to and remove.
    pub async fn identify(&self, name_or_id: &str) -> Result<Identified, SandboxError> {
        // A snapshot's keeper may have the label that opts in from its image.
        let found =
            self.engine.inspect(name_or_id).await?.filter(|it| !it.name.starts_with(KEEPER_PREFIX));
        let container = found.ok_or_else(|| SandboxError::NotFound(name_or_id.to_owned()))?;
        // Unlike a label, this mount is not passed on by an image that was committed from a sandbox.
        let creator = container.guest_volume.as_ref().and_then(|name| name.split('.').nth(1));
        if let Some(pool) = creator
            .filter(|pool| ![&self.pool, IMPORT_POOL].contains(pool) && self.pool != IMPORT_POOL)
        {
            return Err(SandboxError::OfOtherPool { pool: pool.to_owned(), name: container.name });
        }
        let label = match &self.allowed {
            grants::Containers::Labelled(label) if !label.accepts(container.label(&label.key)) => {
                Some(label.clone())
            }
            grants::Containers::None => None,
            _ => {
                let mut found = self.taken_on_trust(container.reference());
                found.has_opted_in |= container.label(MANAGED_LABEL) == Some("true");
                return Ok(found);
            }
        };
        Err(SandboxError::NotManaged { name: container.name, label })
    }

    /// For a container that another job has identified.
    pub fn taken_on_trust(&self, container: ContainerRef) -> Identified {
        Identified { container, has_opted_in: !matches!(self.allowed, grants::Containers::Any) }
    }

    pub async fn check_name_is_free(&self, name: &str) -> Result<(), SandboxError> {
        match self.engine.inspect(name).await? {
            Some(holder) if holder.name == name => Err(SandboxError::NameTaken(holder.name)),
            _ => Ok(()),
        }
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
        } else if now.exit_code.is_some() && job.starts_first() && job.create.is_some() {
            // Another attempt would start the same command too early again.
            Err(SandboxError::ExitedBeforeFilled(self.stop_of(job, &now).await))
        } else {
            Err(SandboxError::Restarted(earlier.name.clone()))
        }
    }

    /// Fails with [`SandboxError::ImageMissing`] if the image has to be pulled first.
    pub async fn create(
        &self,
        job_id: &str,
        spec: &ContainerSpec,
    ) -> Result<ContainerRef, SandboxError> {
        match self.engine.create(spec).await {
            Ok(id) => Ok(ContainerRef::new(id, &spec.name)),
            Err(EngineError::Refused(refusal)) if refusal.reason == Reason::NotFound => {
                Err(SandboxError::ImageMissing(refusal.message))
            }
            Err(error) if error.reason() == Some(&Reason::Conflict) => {
                match self.engine.inspect(&spec.name).await {
                    Ok(Some(holder)) if !self.was_created_by(&holder, job_id) => {
                        Err(SandboxError::NameTaken(spec.name.clone()))
                    }
                    // An earlier attempt's request has only now landed. The next attempt finds it.
                    _ => Err(error.into()),
                }
            }
            Err(error) if error.is_out_of_space() => Err(error.into()),
            Err(EngineError::Refused(refusal)) => Err(SandboxError::CreateRefused(refusal.message)),
            Err(error) => Err(error.into()),
        }
    }

    /// An image that was committed from a sandbox passes these labels on, so they prove nothing alone.
    pub(super) fn was_created_by(&self, container: &Container, job_id: &str) -> bool {
        container.label(POOL_LABEL) == Some(&self.pool)
            && container.label(JOB_LABEL) == Some(job_id)
    }

    /// Gives the container as it is then. This is safe to repeat: a container that the job created
    /// is started once only.
    pub async fn start(
        &self,
        job: &Job,
        container: &ContainerRef,
    ) -> Result<Container, SandboxError> {
        let now = self.inspect(container).await?;
        if now.state != State::Stopped || (job.create.is_some() && !now.was_never_started) {
            return Ok(now);
        }
        match self.engine.start(&now.id).await {
            Ok(started) => started.ok_or(SandboxError::NotFound(now.name)),
            Err(error) if error.is_out_of_space() => Err(error.into()),
            Err(EngineError::Refused(refusal)) => Err(SandboxError::StartRefused(refusal.message)),
            Err(error) => Err(error.into()),
        }
    }

    /// Fails if a container that the job has started is of no use any more. A job may give a
    /// command that is meant to end.
    pub async fn check_running(
        &self,
        job: &Job,
        container: &Container,
    ) -> Result<(), SandboxError> {
        let create = job.create.as_ref();
        let is_own_command = create.is_some_and(|create| {
            create.command.is_some() || create.entrypoint.iter().any(|words| !words.is_empty())
        });
        match container.exit_code {
            None => Ok(()),
            Some(0) if is_own_command => Ok(()),
            Some(_) => Err(SandboxError::Exited(self.stop_of(job, container).await)),
        }
    }

    pub async fn stop_of(&self, job: &Job, container: &Container) -> Stop {
        Stop::of(
            job,
            container,
            self.engine.log_tail(&container.id, SHOWN_LOG).await.unwrap_or_default().0,
        )
    }
}
