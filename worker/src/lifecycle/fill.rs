//! One attempt at filling a job's container: get the trees, get the container, copy each source.

use std::sync::Arc;

use longshore_messages::{
    ContainerRef, Create, Job, Method, Route, SourceReport, Warning, WarningCode,
};

use super::{JobError, Lifecycle, Record, Surveyed, copy::Copying, holding::Resource, job::Run};
use crate::{
    engine::State, plan, progress::Progress, sandbox::SandboxError, telemetry::Phase, tree::Tally,
};

#[derive(Default)]
pub(super) struct Filled {
    pub sources: Vec<SourceReport>,
    pub warnings: Vec<Warning>,
    pub needs_start: bool,
}

impl Run<'_> {
    /// Dropping the future closes every connection to the container.
    pub async fn fill(&mut self, progress: &Arc<Progress>) -> Result<Filled, JobError> {
        let (lifecycle, job, timings) = (self.lifecycle, self.job, self.timings);
        let sandboxes = &lifecycle.sandboxes;
        if let (Some(_), Some(earlier)) = (&job.create, self.record.container()) {
            timings.time(Phase::Compensate, sandboxes.remove(earlier)).await?;
            self.container_lock = None;
            self.apply(Record::discard).await;
        }
        sandboxes.check_grants(job)?;
        let sources = self.open_sources(progress).await?;
        let total = |count: fn(&Tally) -> u64| {
            sources.iter().map(|each| count(&each.tally)).fold(0, u64::saturating_add)
        };
        progress.counted(total(|tally| tally.files), total(|tally| tally.bytes));

        let reference = match (&job.create, self.record.container()) {
            (Some(create), _) => timings.time(Phase::Create, self.create(create, &sources)).await?,
            (None, Some(container)) => container.clone(),
            (None, None) => return Err(SandboxError::NotFound(job.container.clone()).into()),
        };
        let container = sandboxes.inspect(&reference).await?;
        let user = job.owner.as_deref().unwrap_or(&container.user);
        let owner = sandboxes.look_up(&container, user, job.create.is_some());
        let owner = timings.time(Phase::Owner, owner).await?;
        progress.owned_by(owner);
        progress.begin_copying();

        let has_exited = self.record.saw_running && container.state == State::Stopped;
        let mut copying = Copying::new(self, container, owner, progress);
        let copied = copy_all(&mut copying, &sources).await;
        // A container that went away or restarted spoils a success, and explains most failures.
        let mut filled = match (copied, sandboxes.check_unchanged(&copying.container).await) {
            (Err(error), Err(SandboxError::Engine(_))) => return Err(error),
            (copied, unchanged) => unchanged.map(|()| copied)??,
        };
        if has_exited {
            let message = "the container stopped during an earlier attempt of this job; check its log and its memory limit";
            filled.warnings.push(Warning::new(WarningCode::ContainerExited, message, "/"));
        }
        filled.needs_start = job.starts() && copying.container.state == State::Stopped;
        Ok(filled)
    }

    async fn create(
        &mut self,
        create: &Create,
        sources: &[Surveyed<'_>],
    ) -> Result<ContainerRef, JobError> {
        let (sandboxes, job) = (&self.lifecycle.sandboxes, self.job);
        let mounts = sources.iter().filter(|each| each.source.method == Method::Mount);
        let spec = sandboxes
            .spec(job, create, mounts.map(|each| (each.source, &*each.opened.tree)).collect())
            .await?;

        let is_only_request =
            self.record.duty_for(&Resource::Creation(job.container.clone())).is_none();
        self.apply(|record| record.request_creation(&job.container)).await;
        self.is_creation_in_flight = true;
        let created = sandboxes.create(&job.id, &spec).await;
        self.is_creation_in_flight = false;
        let container = created?;
        self.apply(|record| record.created(container.clone(), is_only_request)).await;
        // The pool's jobs wait for the reserved name, so only one of another pool can hold the lock.
        while !self.lock_container().await {
            tokio::time::sleep(super::compensation::LOCK_POLL).await;
        }
        Ok(container)
    }
}

async fn copy_all(
    copying: &mut Copying<'_, '_>,
    sources: &[Surveyed<'_>],
) -> Result<Filled, JobError> {
    let (mut filled, timings) = (Filled::default(), copying.run.timings);
    for each in sources {
        let Surveyed { source, opened, .. } = each;
        if source.method == Method::Mount {
            filled.sources.push(each.tally.report(&opened.tree, &source.dest, Route::Mount));
            continue;
        }
        let (report, warnings) = timings.time(Phase::Copy, Box::pin(copying.copy(each))).await?;
        filled.sources.push(opened.complete(report));
        filled.warnings.extend(opened.warnings.iter().cloned().chain(warnings));
    }
    Ok(filled)
}

impl Lifecycle {
    /// The plan for each source that is copied into an existing container, as things are now.
    pub async fn preview(
        &self,
        job: &Job,
        sources: &[Surveyed<'_>],
    ) -> Result<Vec<(String, plan::Plan)>, JobError> {
        let Some(container) = self.sandboxes.identify(job).await? else { return Ok(Vec::new()) };
        let container = self.sandboxes.inspect(&container).await?;
        let user = job.owner.as_deref().unwrap_or(&container.user);
        let owner = self.sandboxes.look_up(&container, user, false).await?;
        let mut plans = Vec::new();
        for each in sources.iter().filter(|each| each.source.method == Method::Copy) {
            let (_, plan) = self.probe(&container, each, owner, job.transport).plan().await?;
            plans.push((each.source.dest.clone(), plan));
        }
        Ok(plans)
    }
}
