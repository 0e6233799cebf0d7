//! One attempt at filling a job's container: get the trees, get the container, and copy each source.

use std::collections::BTreeMap;

use longshore_messages::{Activity, Method, Route, SourceReport, Warning, WarningCode};

use super::{
    FillError, Filled, Filler, Journal, Loader, Order, Surveyed,
    accounts::Passwd,
    copy::{Copying, Target},
    create::{self, Created},
    inputs,
    overlay::Unavailable,
    snapshot, sources,
};
use crate::{
    engine::State,
    printable,
    sandbox::SandboxError,
    source::tree::Tally,
    telemetry::{Phase, Timings, metrics},
};

pub(super) struct Attempt<'a> {
    pub loader: &'a Loader,
    pub order: &'a Order<'a>,
    pub journal: &'a mut dyn Journal,
}

pub(super) async fn run(mut attempt: Attempt<'_>) -> Result<Option<Filled>, FillError> {
    let Attempt { loader, order, .. } = attempt;
    let (Order { job, progress, timings, .. }, containers) = (order, &loader.containers);
    loader.check(job)?;
    let sources = sources::open(&mut attempt).await?;
    let total = |count: fn(&Tally) -> u64| {
        sources.iter().map(|each| count(&each.tally)).fold(0, u64::saturating_add)
    };
    progress.counted(total(|tally| tally.files), total(|tally| tally.bytes));

    let created = match (&job.create, &order.container) {
        (Some(create), _) => create::sandbox(&mut attempt, create, &sources).await?,
        (None, Some(container)) => Some(containers.inspect(container).await?.into()),
        (None, None) => return Err(SandboxError::NotFound(job.container.clone()).into()),
    };
    let Some(Created { mut container, owner, overlays, mount_points }) = created else {
        return Ok(None);
    };
    let was_stopped = container.state == State::Stopped;
    if job.snapshot.is_some() {
        snapshot::check(&loader.engine, &container).await?;
    }
    // An owner would cost a look into the container, and a child's user is known to be there.
    if sources.is_empty() && (job.create.is_none() || order.snapshot.is_some()) {
        if job.starts_first() {
            container =
                timings.time(Phase::Start, containers.start(job, &container.reference())).await?;
        }
        return Ok(Some(Filled {
            sources: Vec::new(),
            warnings: Vec::new(),
            container,
            was_stopped,
        }));
    }
    let user = job.owner.as_deref().unwrap_or(&container.user);
    let mut access = loader.access(&container, job.transport).await?;
    let passwd = if job.create.is_some() { Passwd::OfNewContainer } else { (&access).into() };
    let owner = match owner {
        Some(owner) => owner,
        None => {
            timings.time(Phase::Owner, loader.accounts.look_up(&container, user, passwd)).await?
        }
    };
    progress.owned_by(owner);
    Box::pin(mount_points.give_parents_to(owner, &attempt, &container, &sources)).await?;
    if job.starts_first() {
        container =
            timings.time(Phase::Start, containers.start(job, &container.reference())).await?;
        access = loader.access(&container, job.transport).await?;
    }

    progress.begin(Activity::Copying);
    let target = Target { container, access, owner, inputs: inputs::of(&sources).await };
    let mut copying = Copying::new(&mut attempt, target);
    let copied = copy_all(&mut copying, &sources, overlays, timings).await;
    // A container that went away or restarted spoils a success, and explains most failures.
    let (container, (sources, warnings)) =
        match (copied, containers.check_unchanged(job, copying.container()).await) {
            (Err(error), Err(SandboxError::Engine(_))) => return Err(error),
            (copied, unchanged) => (unchanged?, copied?),
        };
    progress.begin(Activity::Preparing);
    Ok(Some(Filled { sources, warnings, container, was_stopped }))
}

async fn copy_all(
    copying: &mut Copying<'_, '_>,
    sources: &[Surveyed<'_>],
    overlays: Result<Vec<bool>, Unavailable>,
    timings: &Timings,
) -> Result<(Vec<SourceReport>, Vec<Warning>), FillError> {
    let mut reports = BTreeMap::new();
    let mut were_cached = overlays.iter().flatten().copied();
    // Overlays are there before any copy, so those that have to be copied go first.
    let mut in_order: Vec<_> = sources.iter().collect();
    in_order.sort_by_key(|each| !each.is_overlay());
    let mut copied = in_order.clone();
    copied.retain(|each| {
        each.source.method == Method::Copy || (each.is_overlay() && overlays.is_err())
    });
    Box::pin(copying.prepare(&copied)).await?;
    let mut warnings = Vec::new();
    for each in in_order {
        let &Surveyed { index, source, ref dest, ref opened, ref tally } = each;
        if source.method == Method::Mount {
            reports.insert(index, Tally::default().report(&opened.tree, dest, Route::Mount));
            continue;
        }
        warnings.extend(opened.warnings.iter().cloned());
        if each.is_overlay() {
            let cached = were_cached.next();
            metrics::looked_for_base(cached);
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
