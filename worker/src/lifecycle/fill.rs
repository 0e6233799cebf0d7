//! One attempt at filling a job's container: get the trees, get the container, copy each source,
//! and run the set-up commands.

use std::{collections::BTreeMap, sync::Arc};

use longshore_messages::{Activity, Job, Method, Route, SourceReport, Warning, WarningCode};

use super::{
    JobError, Lifecycle, Surveyed,
    copy::{Copying, Target},
    create::Created,
    inputs,
    job::Run,
};
use crate::{
    engine::{Container, State},
    fill::{overlay::Unavailable, plan},
    printable,
    progress::Progress,
    sandbox::{Passwd, SandboxError},
    source::tree::Tally,
    telemetry::{Phase, metrics},
};

pub(super) struct Filled {
    pub sources: Vec<SourceReport>,
    pub warnings: Vec<Warning>,
    /// The container as the attempt left it.
    pub container: Container,
    pub needs_start: bool,
}

impl Run<'_> {
    /// Dropping the future closes every connection to the container.
    pub async fn fill(&mut self, progress: &Arc<Progress>) -> Result<Filled, JobError> {
        let (lifecycle, job, timings) = (self.lifecycle, self.job, self.timings);
        let sandboxes = &lifecycle.sandboxes;
        self.discard_container().await?;
        sandboxes.check_grants(job)?;
        let sources = self.open_sources(progress).await?;
        let total = |count: fn(&Tally) -> u64| {
            sources.iter().map(|each| count(&each.tally)).fold(0, u64::saturating_add)
        };
        progress.counted(total(|tally| tally.files), total(|tally| tally.bytes));

        let Created { mut container, owner, overlays, mount_points } =
            match (&job.create, self.record.container()) {
                (Some(create), _) => self.create(create, &sources, progress).await?,
                (None, Some(container)) => sandboxes.inspect(container).await?.into(),
                (None, None) => return Err(SandboxError::NotFound(job.container.clone()).into()),
            };
        let user = job.owner.as_deref().unwrap_or(&container.user);
        let mut access = sandboxes.access(&container, job.transport).await?;
        let passwd = if job.create.is_some() { Passwd::OfNewContainer } else { (&access).into() };
        let owner = match owner {
            Some(owner) => owner,
            None => timings.time(Phase::Owner, sandboxes.look_up(&container, user, passwd)).await?,
        };
        progress.owned_by(owner);
        Box::pin(self.give_parents_to_owner(mount_points, &container, &sources, owner)).await?;
        let has_exited = self.record.saw_running && container.state == State::Stopped;
        if job.start_first {
            container =
                timings.time(Phase::Start, sandboxes.start(job, &container.reference())).await?;
            access = sandboxes.access(&container, job.transport).await?;
        }
        progress.begin(Activity::Copying);
        let target = Target { container, access, owner, inputs: inputs::of(&sources).await };
        let mut copying = Copying::new(self, target, progress);
        let copied = copy_all(&mut copying, &sources, overlays).await;
        // A container that went away or restarted spoils a success, and explains most failures.
        let (mut container, (reports, mut warnings)) =
            match (copied, sandboxes.check_unchanged(job, &copying.target.container).await) {
                (Err(error), Err(SandboxError::Engine(_))) => return Err(error),
                (copied, unchanged) => (unchanged?, copied?),
            };
        if has_exited {
            let message = "the container stopped during an earlier attempt of this job; check its log and its memory limit";
            warnings.push(Warning::new(WarningCode::ContainerExited, message, "/"));
        }
        let is_started =
            container.state != State::Stopped || job.start_first || !job.setup.is_empty();
        // The cache may evict the trees now, however long the commands take.
        drop(sources);
        // Set-up is part of the attempt, so that one that breaks off begins again in a new container.
        if !job.setup.is_empty() && container.state == State::Stopped {
            let reference = container.reference();
            container = timings.time(Phase::Start, sandboxes.start(job, &reference)).await?;
        }
        progress.begin(Activity::Preparing);
        sandboxes.refresh_indexes(job, &container, &reports, owner).await;
        if !job.setup.is_empty() {
            progress.begin(Activity::SettingUp);
            container = self.set_up(container).await?;
        }
        Ok(Filled {
            sources: reports,
            warnings,
            container,
            needs_start: job.starts() && !is_started,
        })
    }
}

async fn copy_all(
    copying: &mut Copying<'_, '_>,
    sources: &[Surveyed<'_>],
    overlays: Result<Vec<bool>, Unavailable>,
) -> Result<(Vec<SourceReport>, Vec<Warning>), JobError> {
    let (mut reports, timings) = (BTreeMap::new(), copying.run.timings);
    let mut were_cached = overlays.iter().flatten().copied();
    // Overlays are there before any copy, so those that have to be copied go first.
    let mut in_order: Vec<_> = sources.iter().collect();
    in_order.sort_by_key(|each| !each.is_overlay());
    let mut copied = in_order.clone();
    copied.retain(|each| {
        each.source.method == Method::Copy || (each.is_overlay() && overlays.is_err())
    });
    let mut warnings = Box::pin(copying.prepare(&copied)).await?;
    for each in in_order {
        let &Surveyed { index, source, ref dest, ref opened, ref tally } = each;
        if source.method == Method::Mount {
            reports.insert(index, tally.report(&opened.tree, dest, Route::Mount));
            continue;
        }
        warnings.extend(opened.warnings.iter().cloned());
        if each.is_overlay() {
            let cached = were_cached.next();
            metrics::looked_for_snapshot(cached);
            let Err(why) = &overlays else {
                let mut report = opened.complete(tally.report(&opened.tree, dest, Route::Overlay));
                report.cached = cached;
                reports.insert(index, report);
                warnings.extend(tally.warnings(&opened.tree));
                continue;
            };
            let message = printable::text(format!("the tree was copied, because {why}"));
            let dest = printable::path(dest);
            warnings.push(Warning::new(WarningCode::OverlayUnavailable, message, dest));
        }
        let (report, more) = timings.time(Phase::Copy, Box::pin(copying.copy(each))).await?;
        reports.insert(index, opened.complete(report));
        warnings.extend(more);
    }
    Ok((reports.into_values().collect(), warnings))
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
        let access = self.sandboxes.access(&container, job.transport).await?;
        let owner = self.sandboxes.look_up(&container, user, (&access).into()).await?;
        let target = Target { container, access, owner, inputs: inputs::of(sources).await };
        let mut plans = Vec::new();
        for each in sources.iter().filter(|each| each.source.method == Method::Copy) {
            let (_, plan) = self.probe(&target, each, job.transport).plan().await?;
            plans.push((each.dest.clone(), plan));
        }
        Ok(plans)
    }
}
