//! One import, behind both the worker and the `import` command. It knows nothing of AMQP.
//!
//! The caller takes the steps in order: [`Importer::identify`], [`Importer::fill`],
//! [`Importer::start`], and after a failure [`Importer::remove`].

mod accounts;
mod blocking;
mod complaint;
mod copy;
mod dest;
mod image_tar;
mod policy;
pub mod report;
mod sandbox;
mod survey;
mod transfer;
mod watchdog;

use std::{sync::Arc, time::Duration};

use longshore_messages::{
    Compensation, ContainerRef, ErrorCode, Job, Method, Route, SourceReport, Warning,
};

use tokio::sync::Semaphore;

pub use self::policy::{Policy, Profiles, RequiredLabel};
use self::{accounts::Accounts, copy::Copier, survey::Surveyed};
use crate::{
    engine::{Container, Engine, EngineError},
    failure::Failure,
    progress::Progress,
    telemetry::metrics::{Stage, timed},
};

pub struct Importer {
    engine: Engine,
    policy: Policy,
    accounts: Accounts,
    /// Exec streams beyond each job's first. Shared by all jobs, since busy cores gain nothing
    /// from more, and each holds its buffers.
    spare_streams: Semaphore,
}

/// Told of whatever an import would leave behind if it were cut short now.
pub trait Journal: Send {
    fn will_create(&mut self) -> impl Future<Output = ()> + Send;
    fn created(&mut self, container: ContainerRef) -> impl Future<Output = ()> + Send;
    /// An exec outlives its connection, and may go on writing.
    fn will_exec(&mut self, exec_ids: &[String]) -> impl Future<Output = ()> + Send;
}

#[derive(Default)]
pub struct Filled {
    pub sources: Vec<SourceReport>,
    pub warnings: Vec<Warning>,
    /// Whether [`Importer::start`] is still to be called.
    pub needs_start: bool,
}

impl Importer {
    pub fn new(engine: Engine, policy: Policy) -> Self {
        let spare_streams = Semaphore::new(policy.streams.saturating_sub(1));
        Self { engine, policy, accounts: Accounts::default(), spare_streams }
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// The container that the job may write to and remove. With `create`, that is one left by an
    /// earlier attempt, or else none.
    pub async fn identify(&self, job: &Job) -> Result<Option<ContainerRef>, Failure> {
        let found = timed(Stage::Identify, self.engine.inspect(&job.container)).await?;
        if job.create.is_none() {
            let container = found.ok_or_else(|| not_found(&job.container))?;
            self.policy.check_label(&container)?;
            return Ok(Some(container.reference()));
        }
        match found.filter(|found| found.name == job.container) {
            Some(holder) if !self.was_created_by(&holder, &job.id) => {
                Err(name_taken(&job.container))
            }
            holder => Ok(holder.as_ref().map(Container::reference)),
        }
    }

    /// The container as it is now.
    async fn recall(&self, container: &ContainerRef) -> Result<Container, Failure> {
        self.engine.inspect(&container.id).await?.ok_or_else(|| not_found(&container.name))
    }

    /// Copies every source into `existing`, or into a new container if there is none. Dropping the
    /// future closes the upload.
    pub async fn fill(
        &self,
        job: &Job,
        existing: Option<ContainerRef>,
        progress: &Arc<Progress>,
        journal: &mut impl Journal,
    ) -> Result<Filled, Failure> {
        tokio::select! {
            biased;
            overrun = watchdog::overrun(job, &self.policy, progress) => Err(overrun),
            filled = self.prepare_and_copy(job, existing, progress, journal) => filled,
        }
    }

    async fn prepare_and_copy(
        &self,
        job: &Job,
        existing: Option<ContainerRef>,
        progress: &Arc<Progress>,
        journal: &mut impl Journal,
    ) -> Result<Filled, Failure> {
        self.policy.check_grants(job)?;
        let sources = timed(Stage::Survey, survey::all(job, &self.policy, progress)).await?;
        let container = match existing {
            Some(container) => container,
            None => timed(Stage::Create, self.create(job, &sources, journal)).await?,
        };
        match self.copy_all(job, &container, &sources, progress, journal).await {
            // The engine has many ways to say that the container went away meanwhile.
            Err(_) if matches!(self.engine.inspect(&container.id).await, Ok(None)) => {
                Err(not_found(&container.name))
            }
            result => result,
        }
    }

    async fn copy_all(
        &self,
        job: &Job,
        container: &ContainerRef,
        sources: &[Surveyed],
        progress: &Arc<Progress>,
        journal: &mut impl Journal,
    ) -> Result<Filled, Failure> {
        let container = self.recall(container).await?;
        let user = job.owner.as_deref().unwrap_or(&container.user);
        let owner =
            timed(Stage::Owner, self.accounts.look_up(&self.engine, &container, user)).await?;
        progress.owned_by(owner);
        progress.begin_copying();

        let mut copier = Copier {
            importer: self,
            job,
            container,
            owner,
            progress,
            journal,
            limits: self.policy.limits,
        };
        let mut filled = Filled::default();
        for surveyed in sources {
            let source = surveyed.tree.source();
            if source.method == Method::Mount {
                filled.sources.push(SourceReport::new(&source.path, &source.dest, Route::Mount));
                continue;
            }
            let (route, packed) = timed(Stage::Copy, copier.copy(surveyed)).await?;
            filled.sources.push(packed.tally.report(source, route));
            filled
                .warnings
                .extend(packed.tally.warnings(source).into_iter().chain(packed.warnings));
        }
        filled.needs_start = job.starts() && !copier.container.is_running;
        Ok(filled)
    }

    /// Safe to repeat: a container that the job created is started once only.
    pub async fn start(&self, job: &Job, container: &ContainerRef) -> Result<(), Failure> {
        let now = self.recall(container).await?;
        if now.is_running || (job.create.is_some() && !now.was_never_started) {
            return Ok(());
        }
        timed(Stage::Start, self.engine.start(&now.id)).await.map_err(|error| match error {
            EngineError::Refused { message, .. } => Failure::new(
                ErrorCode::StartFailed,
                format!(
                    "the container did not start: {message}; check its command, user and profile"
                ),
            ),
            other => other.into(),
        })
    }

    /// `Removed`, or `Pending` if the caller has to try again.
    pub async fn remove(&self, container: &ContainerRef) -> Compensation {
        let mut patience = 10;
        loop {
            match timed(Stage::Compensate, self.engine.remove(&container.id)).await {
                Ok(()) => return Compensation::Removed,
                // Someone else's removal is under way.
                Err(EngineError::Refused { status: 409, .. }) if patience > 0 => patience -= 1,
                Err(error) => {
                    tracing::warn!(container = container.name, %error, "cannot remove the container yet");
                    return Compensation::Pending;
                }
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
}

pub fn name_taken(name: &str) -> Failure {
    let message = format!(
        "a container named `{name}` exists already; choose another name, or drop `create` to fill that one"
    );
    Failure::new(ErrorCode::ContainerExists, message)
}

fn not_found(name: &str) -> Failure {
    let message = format!(
        "there is no container `{name}`; give its exact name, or at least 12 digits of its id"
    );
    Failure::new(ErrorCode::ContainerNotFound, message)
}
