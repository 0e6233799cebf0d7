//! Creates a job's container. If its image is missing, one job of the pool pulls it, and the others
//! wait without a slot.

use longshore_messages::{Activity, Create, Job, Method, Owner};
use serde_json::json;

use super::{
    FillError, Order, Surveyed,
    attempt::Attempt,
    mount_points::MountPoints,
    overlay::{OverlayError, Unavailable},
    overlaying,
    rootfs::MountTable,
    snapshot,
};
use crate::{
    engine::{Bind, Container, ContainerSpec, Docker, EngineError, Image, Reason},
    progress::Progress,
    sandbox::SandboxError,
    snapshot::SnapshotError,
    source::cache::Key,
    telemetry::Phase,
};

/// A container that is ready for the job's copies.
pub(super) struct Created {
    pub container: Container,
    /// It is there if it had to be looked up beforehand.
    pub owner: Option<Owner>,
    /// For each overlay, whether its base was there already. Or else why they are to be copied.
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

/// `None` if the job prepares a snapshot that is there already.
pub(super) async fn sandbox(
    attempt: &mut Attempt<'_>,
    create: &Create,
    sources: &[Surveyed<'_>],
) -> Result<Option<Created>, FillError> {
    let Attempt { loader, order, .. } = *attempt;
    let (mut spec, mount_points) = (loader.specs.of(order.job, create)?, MountPoints::of(sources));
    match order.snapshot {
        Some(content) => {
            spec.image.clone_from(&content.image_id);
            // The limit does not cover volumes, and the image has their content anyway.
            let volumes = content.volumes.iter().filter(|_| !spec.profile.limits_storage());
            spec.filled_volumes =
                volumes.filter(|dest| !mount_points.cover(dest)).cloned().collect();
        }
        None => snapshot::refuse_as_image(&loader.engine, &spec.image).await?,
    }
    if order.job.prepares() && is_prepared(attempt, &mut spec, sources).await? {
        return Ok(None);
    }
    // Nobody can call a container that `import` has made.
    if loader.settings.takes_calls || create.is_idle() || !order.job.setup.is_empty() {
        spec.volumes.push(loader.overlays.guest_volume());
    }
    for each in sources.iter().filter(|each| each.source.method == Method::Mount) {
        spec.binds.push(bind(&loader.engine, each).await?);
    }
    with_overlays(attempt, spec, sources, mount_points).await.map(Some)
}

/// From here on, the job has just the image and the sources that its snapshot is known by.
async fn is_prepared(
    attempt: &mut Attempt<'_>,
    spec: &mut ContainerSpec,
    sources: &[Surveyed<'_>],
) -> Result<bool, FillError> {
    spec.image = image(attempt, &spec.image).await?.id;
    let versions =
        Vec::from_iter(sources.iter().map(|each| (each.version(), each.opened.sha256())));
    if attempt.journal.find_or_claim(json!([spec.image, spec.profile, versions])).await? {
        return Ok(true);
    }
    let settling = sources.iter().map(|each| each.tally.fingerprint.time_to_settle());
    tokio::time::sleep(settling.max().unwrap_or_default()).await;
    Ok(false)
}

/// The job's own trees are copied if they cannot be overlays. Those of its snapshot cannot be.
async fn with_overlays(
    attempt: &mut Attempt<'_>,
    mut spec: ContainerSpec,
    sources: &[Surveyed<'_>],
    mut mount_points: MountPoints,
) -> Result<Created, FillError> {
    let Attempt { loader, order, .. } = *attempt;
    let inherited = order.snapshot.map_or(&[][..], |content| &content.overlays);
    let mut overlays = Ok(Vec::new());
    if !mount_points.overlays.is_empty() {
        let creating = overlaying::create(attempt, &spec, (sources, inherited), &mut mount_points);
        overlays = match Box::pin(creating).await {
            Err(FillError::Overlay(OverlayError::Unavailable(why))) => Err(why),
            created => return Ok(Created { mount_points, ..created? }),
        };
        attempt.journal.discard().await?;
        order.progress.rewind((0, 0));
        mount_points
            .overlays
            .retain(|point| !spec.profile.has_mount_at(point) && !spec.profile.limits_storage());
        spec.volumes
            .extend(mount_points.overlays.iter().map(|point| loader.overlays.plain_volume(point)));
    }
    let created = match inherited {
        [] => container(attempt, &spec).await.map(Created::from),
        _ => {
            Box::pin(overlaying::create(attempt, &spec, (&[], inherited), &mut mount_points)).await
        }
    };
    if let (Ok(created), Err(_), false) = (&created, &overlays, order.job.starts_first()) {
        loader.engine.set_up_volumes(&created.container).await?;
    }
    match created {
        Ok(created) => Ok(Created { overlays, mount_points, ..created }),
        Err(FillError::Overlay(OverlayError::Unavailable(why))) => {
            Err(SnapshotError::NoOverlay(why).into())
        }
        Err(error) => Err(error),
    }
}

pub(super) async fn container(
    attempt: &mut Attempt<'_>,
    spec: &ContainerSpec,
) -> Result<Container, FillError> {
    if let Some(path) = attempt.loader.engine.misread_path(spec).await? {
        return Err(SandboxError::MountMisread(path.into()).into());
    }
    let timings = attempt.order.timings;
    let container = match timings.time(Phase::Create, attempt.journal.create(spec)).await {
        Err(SandboxError::ImageMissing(_)) => {
            image(attempt, &spec.image).await?;
            timings.time(Phase::Create, attempt.journal.create(spec)).await
        }
        created => created,
    }?;
    if container.guest_volume.is_some() {
        let installing = attempt.loader.overlays.install_guest(&attempt.order.job.id, &container);
        timings.time(Phase::Create, Box::pin(installing)).await?;
    }
    Ok(container)
}

/// The error for a job whose snapshot lacks a part.
pub(super) fn pruned(job: &Job) -> FillError {
    let id = job.create.as_ref().and_then(|create| create.snapshot.clone());
    SnapshotError::Pruned(id.unwrap_or_default()).into()
}

/// Pulls the image if it is missing.
pub(super) async fn image(attempt: &Attempt<'_>, name: &str) -> Result<Image, FillError> {
    let (engine, Order { job, progress, timings, .. }) = (&attempt.loader.engine, attempt.order);
    if let Some(image) = engine.image(name).await? {
        return Ok(image);
    } else if attempt.order.snapshot.is_some() {
        return Err(pruned(job));
    }
    // The lock only saves work, so a cache that cannot give one stops no pull.
    let _lock = attempt
        .loader
        .settings
        .cache
        .try_lock(&pull_lock(name))
        .transpose()
        .ok_or(SandboxError::BeingPulled)?;
    // Another job's pull may have ended just before we took the lock.
    if engine.image(name).await?.is_none() {
        timings.time(Phase::Pull, pull(engine, name, progress)).await?;
    }
    let gone = || SandboxError::CreateRefused("its image was removed just after the pull".into());
    Ok(engine.image(name).await?.ok_or_else(gone)?)
}

pub(super) fn pull_lock(image: &str) -> Key {
    Key::of(&[&"pull", &image])
}

/// If the login cannot be read, this tries without one, since the image may be public.
async fn pull(engine: &Docker, image: &str, progress: &Progress) -> Result<(), SandboxError> {
    progress.begin(Activity::Pulling);
    let (login, login_error) = match engine.login_for(image).await {
        Ok(login) => (login, None),
        Err(error) => {
            tracing::warn!(%error, "pulling without a login");
            (None, Some(error))
        }
    };
    let had_login = login.is_some();
    tracing::info!(image, had_login, "pulling");
    let pulled = engine.pull(image, login, |bytes| progress.fetched(bytes)).await;
    progress.begin(Activity::Preparing);
    pulled.map_err(|error| match (error, login_error) {
        (error, _) if error.is_out_of_space() => error.into(),
        (EngineError::Refused(refusal), _) if refusal.reason != Reason::ImageUnavailable => {
            SandboxError::RegistryFailed(refusal.message)
        }
        (EngineError::Refused(refusal), None) => {
            SandboxError::PullRefused { answer: refusal.message, had_login }
        }
        (EngineError::Refused(refusal), Some(cause)) => {
            SandboxError::NoLogin { answer: refusal.message, cause }
        }
        (other, _) => other.into(),
    })
}

async fn bind(engine: &Docker, each: &Surveyed<'_>) -> Result<Bind, SandboxError> {
    let (Surveyed { source, dest, .. }, tree) = (each, &each.opened.tree);
    let host_path = tree.real_path().to_str();
    let host_path = host_path.ok_or_else(|| SandboxError::MountNotUtf8(tree.label().into()))?;
    let has_submounts =
        MountTable::of_this_process().points_below(tree.real_path()).next().is_some();
    if has_submounts && !source.writable && !engine.has_recursive_read_only_mounts().await? {
        return Err(SandboxError::MountNotReadOnly(tree.label().into()));
    }
    Ok(Bind {
        host_path: host_path.to_owned(),
        dest: dest.to_owned(),
        is_writable: source.writable,
        is_recursive: source.writable || has_submounts,
    })
}
