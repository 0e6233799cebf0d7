//! Creates a container that has overlays, of its sources or from its snapshot: finds or makes each
//! base, mounts the views, and proves that they show it.
//!
//! Where there can be no overlay, the tree is copied, and sources that lie inside each other are merged:
//!
//! | Case | The copy goes into |
//! |---|---|
//! | The engine is Podman, is rootless, fails to mount it, or forbids calls about volumes | An empty volume |
//! | The image has a `VOLUME` with a relative path | The same |
//! | The profile sets `UsernsMode`, or mounts an `/etc/passwd` that gives the owner other ids | The same |
//! | There is a mount where the tree has a directory | The same, and that directory into the mount |
//! | The profile mounts something at `dest` | That mount |
//! | The profile has `StorageOpt`, whose limit does not cover volumes | The container's root, over what the image has there |

use std::{path::Path, sync::Arc};

use longshore_messages::{Activity, Origin, Owner, Source, Transport};

use super::{
    FillError, Loader, Order, Surveyed, access,
    accounts::Passwd,
    attempt::Attempt,
    copy::Target,
    create::{self, Created},
    mount_points::MountPoints,
    overlay::{Base, Helper, Layers, OverlayError, Unavailable},
    plan::{Locator, PlanError, Probe, Sight, Wanted},
    rootfs::NoAccess,
    transport::{Transfer, Written},
};
use crate::{
    engine::{Container, ContainerSpec, Engine, EngineError, Image, Profile, Reason},
    sandbox::SandboxError,
    snapshot::{Stack, Top},
    source::{
        cache::Key,
        origin::{self, Pin},
    },
    telemetry::Phase,
};

/// How often an attempt begins again because a base or a helper was removed under it.
const MAX_TRIES: u32 = 3;

/// The overlays of one attempt.
struct Overlaying<'r, 'a> {
    attempt: &'r mut Attempt<'a>,
    sources: Vec<&'r Surveyed<'r>>,
    /// Those of the snapshot that it starts from.
    inherited: &'r [Stack],
    mount_points: &'r mut MountPoints,
    image: Image,
    may_write_directly: bool,
    /// They keep the volumes until the sandbox has them.
    helpers: Vec<Helper>,
}

/// The overlays of a job's own sources.
struct Own {
    stacks: Vec<Stack>,
    were_cached: Vec<bool>,
    /// The owner, as it was named and as it was found.
    user: String,
    owner: Owner,
}

/// Fails with [`OverlayError::Unavailable`] if the trees have to be copied instead. The job may then
/// have a container already, which is of no use. The overlays' `mount_points` get their real paths.
pub(super) async fn create(
    attempt: &mut Attempt<'_>,
    spec: &ContainerSpec,
    (sources, inherited): (&[Surveyed<'_>], &[Stack]),
    mount_points: &mut MountPoints,
) -> Result<Created, FillError> {
    let Attempt { loader, order, .. } = *attempt;
    if spec.profile.limits_storage() {
        return Err(Unavailable::StorageLimit.into());
    } else if spec.profile.chooses_user_namespace() {
        return Err(Unavailable::UserNamespace.into());
    } else if loader.engine.is_rootless().await? {
        return Err(Unavailable::Rootless.into());
    }
    let mut overlaying = Overlaying {
        image: create::image(attempt, &spec.image).await?,
        inherited,
        may_write_directly: access::check(&loader.settings.grants, order.job.transport).is_ok(),
        attempt,
        sources: sources.iter().filter(|each| each.is_overlay()).collect(),
        mount_points,
        helpers: Vec::new(),
    };
    let created = overlaying.keep_creating(spec).await;
    loader.overlays.remove_helpers(overlaying.helpers).await;
    created
}

/// Unlike a base's key, this is known before the tree is fetched and the owner looked up.
pub(super) fn base_lock(loader: &Loader, source: &Source, pin: Option<&Pin>) -> Key {
    let version = match &source.origin {
        Origin::Git(git) => pin.map(|pin| &pin.commit).or(git.reference.as_ref()),
        Origin::Archive(archive) => {
            [&archive.sha256, &archive.url, &archive.base64].into_iter().flatten().next()
        }
        _ => None,
    };
    let selection = origin::selection_of(source, &version.map_or("", String::as_str));
    Key::of(&[&"snapshot", &loader.settings.pool, &selection])
}

impl Overlaying<'_, '_> {
    /// The helpers stay from one try to the next, so what this job has made is not removed twice.
    async fn keep_creating(&mut self, spec: &ContainerSpec) -> Result<Created, FillError> {
        for _ in 0..MAX_TRIES {
            let first_helper = self.helpers.len();
            match self.create(spec.clone()).await {
                Ok(created) => return Ok(created),
                Err(FillError::Overlay(OverlayError::Removed)) => {}
                Err(FillError::Sandbox(SandboxError::Engine(EngineError::Refused(refusal))))
                    if refusal.reason == Reason::Forbidden =>
                {
                    return Err(Unavailable::Forbidden(refusal.message).into());
                }
                // A helper that has been pruned can cause any error.
                Err(_) if self.has_lost_a_helper(first_helper).await => {}
                Err(error) => return Err(error),
            }
            // Its stand-in for a marker would keep every job from publishing that base.
            self.attempt.journal.discard().await?;
            self.attempt.order.progress.rewind((0, 0));
        }
        Err(OverlayError::Removed.into())
    }

    async fn has_lost_a_helper(&self, first: usize) -> bool {
        for helper in self.helpers.iter().skip(first) {
            if let Ok(None) = self.attempt.loader.engine.inspect(&helper.id).await {
                return true;
            }
        }
        false
    }

    async fn create(&mut self, mut spec: ContainerSpec) -> Result<Created, FillError> {
        let (loader, Order { job, timings, .. }) = (self.attempt.loader, self.attempt.order);
        let Loader { overlays, accounts, .. } = loader;
        let snapshot_id = spec.create.snapshot.as_deref();
        let helper = timings
            .time(Phase::Create, overlays.begin_layers(&job.id, &self.image, snapshot_id))
            .await?;
        let helper = loader.engine.inspect(&self.helpers.push_mut(helper).id).await?;
        let helper = helper.ok_or(OverlayError::Removed)?;
        if helper.is_podmans() {
            self.resolve_mount_points(&helper, &spec.profile).await?;
            return Err(Unavailable::Podman.into());
        }
        let own = match self.sources.is_empty() {
            true => None,
            false => Some(self.own_stacks(&helper, &spec).await?),
        };
        let mut views = Vec::from_iter(self.inherited.iter().cloned().enumerate());
        views.retain(|(_, stack)| !self.mount_points.cover(&stack.dest));
        if let Some((_, stack)) =
            views.iter().find(|(_, stack)| spec.profile.has_mount_at(&stack.dest))
        {
            return Err(Unavailable::Hidden(stack.dest.clone().into()).into());
        }
        let layers = Layers::of(&helper).ok_or(OverlayError::Removed)?;
        if let Some(own) = &own {
            let new = Vec::from_iter((self.inherited.len()..).zip(own.stacks.clone()));
            let making = overlays.make_directories(&layers, &new, self.may_write_directly);
            timings.time(Phase::Create, making).await?;
            views.extend(new);
        }
        overlays.add_views(&mut spec, &layers, &views)?;

        let container = create::container(self.attempt, &spec).await?;
        let stacks = Vec::from_iter(views.into_iter().map(|(_, stack)| stack));
        if !overlays.are_intact(&stacks).await? {
            // Even a job that keeps its container on failure must not leave one with a wrong tree.
            self.attempt.journal.discard().await?;
            return Err(match overlays.are_intact(self.inherited).await? {
                true => OverlayError::Removed.into(),
                false => create::pruned(job),
            });
        }
        let Some(Own { user, owner, were_cached, .. }) = own else { return Ok(container.into()) };
        self.check_views(&container).await?;
        let may_differ =
            container.mounts.len() > self.sources.len() || container.image_id != helper.image_id;
        if may_differ && accounts.look_up(&container, &user, Passwd::OfNewContainer).await? != owner
        {
            return Err(Unavailable::OtherOwner.into());
        }
        Ok(Created { owner: Some(owner), overlays: Ok(were_cached), ..container.into() })
    }

    /// The `helper` shows the bare image.
    async fn own_stacks(
        &mut self,
        helper: &Container,
        spec: &ContainerSpec,
    ) -> Result<Own, FillError> {
        let (loader, Order { job, timings, progress, .. }) =
            (self.attempt.loader, self.attempt.order);
        self.resolve_mount_points(helper, &spec.profile).await?;
        if helper.mounts.iter().any(|mount| mount.local_volume.is_some()) {
            return Err(Unavailable::ImageVolume.into());
        }
        // A base's files have their owner, so that has to be known before the sandbox exists.
        let user = job.owner.as_deref().or(spec.user()).unwrap_or(&helper.user).to_owned();
        let owner = loader.accounts.look_up(helper, &user, Passwd::OfNewContainer);
        let owner = timings.time(Phase::Owner, owner).await?;
        progress.owned_by(owner);

        let mut own = Own { stacks: Vec::new(), were_cached: Vec::new(), user, owner };
        for (each, dest) in self.sources.clone().into_iter().zip(self.mount_points.overlays.clone())
        {
            let (base, was_cached) = timings.time(Phase::Base, self.obtain(each, owner)).await?;
            let top = each.opened.tree.top()?;
            own.were_cached.push(was_cached);
            own.stacks.push(Stack {
                dest,
                layers: vec![base.into_layer()],
                top: Top { owner, mode: top.mode, mtime: top.kept_mtime() },
                has_hard_links: each.tally.has_hard_links,
            });
        }
        Ok(own)
    }

    /// Gives the source's base, and whether it was there already.
    async fn obtain(
        &mut self,
        each: &Surveyed<'_>,
        owner: Owner,
    ) -> Result<(Base, bool), FillError> {
        let (loader, Surveyed { source, opened, tally, .. }) = (self.attempt.loader, each);
        let overlays = &loader.overlays;
        let marker = overlays.marker_name(&each.version(), owner);
        let (mut found, mut lock) = (overlays.find(&marker).await?, None);
        if found.is_none() {
            let key = base_lock(loader, source, self.attempt.journal.pins().get(&each.index));
            lock = Some(
                loader
                    .settings
                    .cache
                    .try_lock(&key)
                    .map_err(OverlayError::Lock)?
                    .ok_or(OverlayError::Busy)?,
            );
            // Another job may have finished since the last look.
            found = overlays.find(&marker).await?;
        }
        if let Some(base) = found {
            self.attempt.order.progress.sent(tally.files, tally.bytes);
            return Ok((base, true));
        }
        let mut base = self.fill_base(each, owner).await?;
        overlays.publish(&mut base, &marker, opened.tree.label(), tally.disk_bytes()).await?;
        drop(lock);
        Ok((base, false))
    }

    async fn fill_base(&mut self, each: &Surveyed<'_>, owner: Owner) -> Result<Base, FillError> {
        let (loader, tree) = (self.attempt.loader, &each.opened.tree);
        let helper = loader.overlays.begin_base(&self.attempt.order.job.id, &self.image).await?;
        let target =
            loader.overlays.target_of(self.helpers.push_mut(helper), self.may_write_directly);
        let (base, target) = target.await?.ok_or(OverlayError::Removed)?;
        let directory = std::path::PathBuf::from(base.directory());
        loader
            .make_room_for(
                tree.label(),
                each.tally.disk_bytes(),
                directory.parent().unwrap_or(&directory),
            )
            .await?;
        let requested =
            if target.rootfs.is_some() { Transport::Direct } else { Transport::Archive };
        // A helper never runs, so without its volume's root there is no way in from the host.
        let access = target.rootfs.clone().ok_or(NoAccess::Stopped);
        let helper =
            Target { container: target.container.clone(), access, owner, inputs: Arc::default() };
        let wanted = Wanted { dest: &target.dest, into_directory: false, replace: false };
        let (facts, plan) =
            Probe { wanted, ..helper.probe(loader, each, requested) }.plan().await?;
        tracing::info!(source = crate::printable::path(tree.label()), by = %plan.route, "making a base");

        tokio::time::sleep(each.tally.fingerprint.time_to_settle()).await;
        self.attempt.order.progress.begin(Activity::Copying);
        let transfer = Transfer {
            engine: &loader.engine,
            container_id: &target.container.id,
            container_lock: Default::default(),
            rootfs: target.rootfs.as_ref(),
            guest: None,
            tree,
            facts: &facts,
            limits: loader.settings.limits,
            progress: self.attempt.order.progress,
            spare_streams: &loader.spare_streams,
            written: Written::default(),
        };
        let arrived = transfer.execute(&plan.layout).await;
        self.attempt.order.progress.begin(Activity::Preparing);
        if loader.engine.inspect(&target.container.id).await?.is_none() {
            return Err(OverlayError::Removed.into());
        }
        each.check_unchanged(&arrived?.tally)?;
        Ok(base)
    }

    /// The engine mounts a container's volumes to look at its files, so this tries each overlay.
    async fn check_views(&self, container: &Container) -> Result<(), FillError> {
        let (engine, MountPoints { overlays, binds, .. }) =
            (&self.attempt.loader.engine, &*self.mount_points);
        let intended: Vec<_> = binds.iter().chain(overlays).map(Path::new).collect();
        let locator = match Locator::new(engine, container, Sight::Engine, false).await {
            Err(PlanError::Engine(EngineError::Refused(refusal))) => {
                return Err(Unavailable::NotMounted(refusal.message).into());
            }
            locator => locator?,
        };
        for (each, point) in self.sources.iter().zip(overlays) {
            if let Some(mount) =
                locator.mount_over(point.as_ref(), &each.opened.tree, &intended).await?
            {
                return Err(Unavailable::Hidden(mount).into());
            }
        }
        Ok(())
    }

    /// Some engines cannot mount through a symlink, so each `dest` is resolved in the bare image.
    async fn resolve_mount_points(
        &mut self,
        helper: &Container,
        profile: &Profile,
    ) -> Result<(), FillError> {
        let locator =
            Locator::new(&self.attempt.loader.engine, helper, Sight::Engine, false).await?;
        for point in &mut self.mount_points.overlays {
            *point = locator.mount_point(point).await?;
        }
        self.mount_points.look_for_parents(&locator).await?;
        match self.mount_points.overlays.iter().find(|point| profile.has_mount_at(point)) {
            Some(point) => Err(Unavailable::Hidden(point.into()).into()),
            None => Ok(()),
        }
    }
}
