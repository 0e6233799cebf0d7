//! Creates a job's container. If its image is missing, one job of the pool pulls it, and the others
//! wait without a slot.

use longshore_messages::{Activity, Create, Method, Owner};

use super::{
    FillError, Order, Surveyed,
    attempt::Attempt,
    mount_points::MountPoints,
    overlay::{OverlayError, Unavailable},
    overlaying,
    rootfs::MountTable,
};
use crate::{
    engine::{Bind, Container, ContainerSpec, Docker, EngineError, Image, Reason},
    progress::Progress,
    sandbox::SandboxError,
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

pub(super) async fn sandbox(
    attempt: &mut Attempt<'_>,
    create: &Create,
    sources: &[Surveyed<'_>],
) -> Result<Created, FillError> {
    let Attempt { loader, order, .. } = *attempt;
    let mut spec = loader.specs.of(order.job, create)?;
    // Nobody can call a container that `import` has made.
    if loader.settings.takes_calls || create.idle || !order.job.setup.is_empty() {
        spec.volumes.push(loader.overlays.guest_volume());
    }
    for each in sources.iter().filter(|each| each.source.method == Method::Mount) {
        spec.binds.push(bind(&loader.engine, each).await?);
    }
    let mut mount_points = MountPoints::of(sources);
    if mount_points.overlays.is_empty() {
        return Ok(Created { mount_points, ..container(attempt, &spec).await?.into() });
    }

    let why = match Box::pin(overlaying::create(attempt, &spec, sources, &mut mount_points)).await {
        Err(FillError::Overlay(OverlayError::Unavailable(why))) => why,
        created => return Ok(Created { mount_points, ..created? }),
    };
    attempt.journal.discard().await?;
    order.progress.rewind((0, 0));
    mount_points
        .overlays
        .retain(|point| !spec.profile.has_mount_at(point) && !spec.profile.limits_storage());
    spec.volumes
        .extend(mount_points.overlays.iter().map(|point| loader.overlays.plain_volume(point)));
    Ok(Created { overlays: Err(why), mount_points, ..container(attempt, &spec).await?.into() })
}

pub(super) async fn container(
    attempt: &mut Attempt<'_>,
    spec: &ContainerSpec,
) -> Result<Container, SandboxError> {
    if let Some(path) = attempt.loader.engine.misread_path(spec).await? {
        return Err(SandboxError::MountMisread(path.into()));
    }
    let timings = attempt.order.timings;
    let container = match timings.time(Phase::Create, attempt.journal.create(spec)).await {
        Err(SandboxError::ImageMissing(_)) => {
            image(attempt, &spec.create.image).await?;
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

/// Pulls the image if it is missing.
pub(super) async fn image(attempt: &Attempt<'_>, name: &str) -> Result<Image, SandboxError> {
    let (engine, Order { progress, timings, .. }) = (&attempt.loader.engine, attempt.order);
    if let Some(image) = engine.image(name).await? {
        return Ok(image);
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
    engine.image(name).await?.ok_or_else(gone)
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
