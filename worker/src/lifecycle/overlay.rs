//! Creates a container whose sources are overlays: finds or makes each snapshot, mounts the views,
//! and proves that they show it.

use std::{path::Path, sync::Arc};

use longshore_messages::{Activity, Method, Owner, Source, Transport};

use super::{
    JobError, Surveyed, compensation::LOCK_POLL, copy::Target, create::Created, job::Run,
    mount_points::MountPoints,
};
use crate::{
    engine::{Container, ContainerSpec, EngineError, Image, Profile, Reason},
    fill::{
        overlay::{Helper, Layers, OverlayError, Snapshot, Unavailable},
        plan::{Locator, PlanError, Probe, Sight, Wanted},
        rootfs::NoAccess,
        transport::{Transfer, Written},
    },
    progress::Progress,
    sandbox::{Passwd, SandboxError},
    source::{
        cache::Key,
        origin,
        tree::{TreeError, TreeErrorKind},
    },
    telemetry::Phase,
};

/// How often an attempt begins again because a snapshot or a helper was removed under it.
const MAX_TRIES: u32 = 3;

/// The overlays of one attempt.
struct Overlaying<'r, 'a> {
    run: &'r mut Run<'a>,
    sources: Vec<&'r Surveyed<'a>>,
    mount_points: &'r mut MountPoints,
    progress: &'r Arc<Progress>,
    image: Image,
    may_write_directly: bool,
    /// They keep the volumes until the sandbox has them.
    helpers: Vec<Helper>,
}

impl<'a> Run<'a> {
    /// Fails with [`OverlayError::Unavailable`] if the trees have to be copied instead. The job may
    /// then have a container already, which is of no use. The overlays' `mount_points`
    /// get their real paths.
    pub async fn create_with_overlays(
        &mut self,
        spec: &ContainerSpec,
        sources: &[Surveyed<'a>],
        mount_points: &mut MountPoints,
        progress: &Arc<Progress>,
    ) -> Result<Created, JobError> {
        let sources: Vec<_> = sources.iter().filter(|each| each.is_overlay()).collect();
        if spec.profile.limits_storage() {
            return Err(Unavailable::StorageLimit.into());
        } else if spec.profile.chooses_user_namespace() {
            return Err(Unavailable::UserNamespace.into());
        } else if self.lifecycle.engine().is_rootless().await? {
            return Err(Unavailable::Rootless.into());
        }
        let lifecycle = self.lifecycle;
        let mut overlaying = Overlaying {
            image: self.obtain_image(&spec.create.image, progress).await?,
            may_write_directly: lifecycle.sandboxes.check_direct(self.job.transport).is_ok(),
            run: self,
            sources,
            mount_points,
            progress,
            helpers: Vec::new(),
        };
        let created = overlaying.keep_creating(spec).await;
        lifecycle.overlays.remove_helpers(overlaying.helpers).await;
        created
    }

    /// Whether another job is making a snapshot that this one is likely to need.
    pub fn is_being_snapshotted(&self) -> bool {
        let mut overlays =
            self.job.sources.iter().filter(|source| source.method == Method::Overlay);
        overlays.any(|source| self.lifecycle.settings.cache.is_locked(&self.snapshot_lock(source)))
    }

    /// Unlike a snapshot's key, this is known before the tree is fetched and the owner looked up.
    fn snapshot_lock(&self, source: &Source) -> Key {
        let index = self.job.sources.iter().position(|each| each == source);
        let pinned = index.and_then(|index| self.record.pins.get(&index)).map(|pin| &pin.commit);
        let reference = source.git.as_ref().and_then(|git| git.reference.as_ref());
        let archive =
            source.archive.iter().flat_map(|each| [&each.sha256, &each.url, &each.base64]);
        let content = archive.flatten().next();
        let version = pinned.or(reference).or(content).map_or("", String::as_str);
        Key::of(&[
            &"snapshot",
            &self.lifecycle.settings.pool,
            &origin::selection_of(source, &version),
        ])
    }
}

impl Overlaying<'_, '_> {
    /// The helpers stay from one try to the next, so what this job has made is not removed twice.
    async fn keep_creating(&mut self, spec: &ContainerSpec) -> Result<Created, JobError> {
        for _ in 0..MAX_TRIES {
            let first_helper = self.helpers.len();
            match self.create(spec.clone()).await {
                Ok(created) => return Ok(created),
                Err(JobError::Overlay(OverlayError::Removed)) => {}
                Err(JobError::Sandbox(SandboxError::Engine(EngineError::Refused(refusal))))
                    if refusal.reason == Reason::Forbidden =>
                {
                    return Err(Unavailable::Forbidden(refusal.message).into());
                }
                // A helper that has been pruned can cause any error.
                Err(_) if self.has_lost_a_helper(first_helper).await => {}
                Err(error) => return Err(error),
            }
            // Its stand-in for a marker would keep every job from publishing that snapshot.
            self.run.discard_container().await?;
            self.progress.rewind((0, 0));
        }
        Err(OverlayError::Removed.into())
    }

    async fn has_lost_a_helper(&self, first: usize) -> bool {
        for helper in self.helpers.iter().skip(first) {
            if let Ok(None) = self.run.lifecycle.engine().inspect(&helper.id).await {
                return true;
            }
        }
        false
    }

    async fn create(&mut self, mut spec: ContainerSpec) -> Result<Created, JobError> {
        let (lifecycle, job, timings) = (self.run.lifecycle, self.run.job, self.run.timings);
        let (overlays, sandboxes) = (&lifecycle.overlays, &lifecycle.sandboxes);
        let helper =
            timings.time(Phase::Create, overlays.begin_layers(&job.id, &self.image)).await?;
        let helper = lifecycle.engine().inspect(&self.helpers.push_mut(helper).id).await?;
        let helper = helper.ok_or(OverlayError::Removed)?;
        self.resolve_mount_points(&helper, &spec.profile).await?;
        if helper.is_podmans() {
            return Err(Unavailable::Podman.into());
        }
        if helper.mounts.iter().any(|mount| mount.local_volume.is_some()) {
            return Err(Unavailable::ImageVolume.into());
        }
        let layers = Layers::of(&helper).ok_or(OverlayError::Removed)?;
        // A snapshot's files have their owner, so that has to be known before the sandbox exists.
        let user = job.owner.as_deref().or(spec.user()).unwrap_or(&helper.user).to_owned();
        let owner = sandboxes.look_up(&helper, &user, Passwd::OfNewContainer);
        let owner = timings.time(Phase::Owner, owner).await?;
        self.progress.owned_by(owner);

        let (mut snapshots, mut were_cached, mut tops) = (Vec::new(), Vec::new(), Vec::new());
        for (index, each) in self.sources.clone().into_iter().enumerate() {
            let (snapshot, was_cached) =
                timings.time(Phase::Snapshot, self.obtain(each, owner)).await?;
            let shown = (&snapshot, each.tally.has_hard_links);
            overlays.add_view(
                &mut spec,
                (&layers, index),
                shown,
                &self.mount_points.overlays[index],
            )?;
            snapshots.push(snapshot);
            were_cached.push(was_cached);
            tops.push(each.opened.tree.top()?);
        }
        let making = overlays.make_directories(&layers, &tops, owner, self.may_write_directly);
        timings.time(Phase::Create, making).await?;

        let container = self.run.create_container(&spec, self.progress).await?;
        for snapshot in &snapshots {
            if !overlays.is_intact(snapshot).await? {
                return Err(OverlayError::Removed.into());
            }
        }
        self.check_views(&container).await?;
        let may_differ =
            container.mounts.len() > self.sources.len() || container.image_id != helper.image_id;
        if may_differ
            && sandboxes.look_up(&container, &user, Passwd::OfNewContainer).await? != owner
        {
            return Err(Unavailable::OtherOwner.into());
        }
        Ok(Created { owner: Some(owner), overlays: Ok(were_cached), ..container.into() })
    }

    /// Gives the source's snapshot, and whether it was there already.
    async fn obtain(
        &mut self,
        each: &Surveyed<'_>,
        owner: Owner,
    ) -> Result<(Snapshot, bool), JobError> {
        let (lifecycle, Surveyed { source, opened, tally, .. }) = (self.run.lifecycle, each);
        let overlays = &lifecycle.overlays;
        let marker = match opened.selection(source) {
            Some(selection) => overlays.marker_name(&selection, owner),
            None => overlays.marker_name(&tally.fingerprint, owner),
        };
        let (mut found, mut lock) = (overlays.find(&marker).await?, None);
        while found.is_none() && lock.is_none() {
            let taken = lifecycle.settings.cache.try_lock(&self.run.snapshot_lock(source));
            lock = taken.map_err(OverlayError::Lock)?;
            match lock {
                None if lifecycle.store.is_durable() => return Err(OverlayError::Busy.into()),
                // `import` has no slot to free, and could not read its standard input again.
                None => tokio::time::sleep(10 * LOCK_POLL).await,
                Some(_) => {}
            }
            // Another job may have finished since the last look.
            found = overlays.find(&marker).await?;
        }
        if let Some(snapshot) = found {
            self.progress.sent(tally.files, tally.bytes);
            return Ok((snapshot, true));
        }
        let mut snapshot = self.fill_snapshot(each, owner).await?;
        overlays.publish(&mut snapshot, &marker, opened.tree.label(), tally.disk_bytes()).await?;
        drop(lock);
        Ok((snapshot, false))
    }

    async fn fill_snapshot(
        &mut self,
        each: &Surveyed<'_>,
        owner: Owner,
    ) -> Result<Snapshot, JobError> {
        let (lifecycle, tree) = (self.run.lifecycle, &each.opened.tree);
        let helper = lifecycle.overlays.begin_snapshot(&self.run.job.id, &self.image).await?;
        let target =
            lifecycle.overlays.target_of(self.helpers.push_mut(helper), self.may_write_directly);
        let (snapshot, target) = target.await?.ok_or(OverlayError::Removed)?;
        let directory = std::path::PathBuf::from(snapshot.directory());
        lifecycle.make_room_for(each, directory.parent().unwrap_or(&directory)).await?;
        let requested =
            if target.rootfs.is_some() { Transport::Direct } else { Transport::Archive };
        // A helper never runs, so without its volume's root there is no way in from the host.
        let access = target.rootfs.clone().ok_or(NoAccess::Stopped);
        let helper =
            Target { container: target.container.clone(), access, owner, inputs: Arc::default() };
        let wanted = Wanted { dest: &target.dest, into_directory: false, replace: false };
        let (facts, plan) =
            Probe { wanted, ..lifecycle.probe(&helper, each, requested) }.plan().await?;
        tracing::info!(source = crate::printable::path(tree.label()), by = %plan.route, "making a snapshot");

        tokio::time::sleep(each.tally.fingerprint.time_to_settle()).await;
        self.progress.begin(Activity::Copying);
        let transfer = Transfer {
            engine: lifecycle.engine(),
            container_id: &target.container.id,
            container_lock: Default::default(),
            rootfs: target.rootfs.as_ref(),
            tree,
            facts: &facts,
            limits: lifecycle.settings.limits,
            progress: self.progress,
            spare_streams: &lifecycle.spare_streams,
            written: Written::default(),
        };
        let arrived = transfer.execute(&plan.layout, self.run).await;
        self.progress.begin(Activity::Preparing);
        if lifecycle.engine().inspect(&target.container.id).await?.is_none() {
            return Err(OverlayError::Removed.into());
        }
        // The snapshot is to be known by what the survey saw, so it must hold just that.
        if arrived?.tally.fingerprint != each.tally.fingerprint {
            return Err(TreeError::new(tree.label(), TreeErrorKind::Changed).into());
        }
        Ok(snapshot)
    }

    /// The engine mounts a container's volumes to look at its files, so this tries each overlay.
    async fn check_views(&self, container: &Container) -> Result<(), JobError> {
        let (engine, MountPoints { overlays, binds, .. }) =
            (self.run.lifecycle.engine(), &*self.mount_points);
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
    ) -> Result<(), JobError> {
        let locator =
            Locator::new(self.run.lifecycle.engine(), helper, Sight::Engine, false).await?;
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
