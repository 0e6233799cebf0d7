//! The real [`Filler`]: what the attempts of one process share.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use async_trait::async_trait;
use longshore_messages::{
    Answer, Call, CallError, ContainerRef, EventData, Job, Method, Transport,
};

use super::{
    FillError, Filled, Filler, Journal, Order, Parent, Surveyed,
    access::{self, Access},
    accounts::Accounts,
    attempt::{self, Attempt},
    checkout,
    copy::Target,
    create, inputs,
    overlay::{Overlays, Room},
    overlaying,
    plan::Plan,
    snapshot,
    sources::Memo,
    transport::is_writing_command,
    written::Lists,
};
use crate::{
    blocking,
    call::Guests,
    engine::{Container, Docker, EngineError},
    job::{Wait, WaitReason},
    ledger::Ledger,
    sandbox::{Containers, SandboxError, Specs, Upkeep},
    settings::Settings,
    snapshot::Snapshot,
    source::{
        cache,
        origin::{self, Origins, Pin},
        tree::SpareStreams,
        upload::Uploads,
    },
    supervisor::Supervisor,
};

pub struct Loader {
    pub(super) settings: Settings,
    pub(super) engine: Docker,
    pub(super) containers: Containers,
    pub(super) guests: Arc<Guests>,
    pub(super) specs: Specs,
    pub(super) origins: Origins,
    pub(super) uploads: Uploads,
    pub(super) overlays: Overlays,
    pub(super) accounts: Accounts,
    pub(super) memo: Memo,
    pub(super) lists: Lists,
    /// They are bounded, since busy cores gain nothing from more, and each holds its buffers.
    pub(super) spare_streams: SpareStreams,
    /// A command that has made no helper and no volume leaves those of others alone.
    has_upkeep: AtomicBool,
}

impl Loader {
    pub fn new(engine: Docker, settings: Settings, supervisor: Supervisor) -> Self {
        let Settings { pool, grants, cache, .. } = &settings;
        Self {
            containers: Containers::new(Arc::new(engine.clone()), pool, grants.containers.clone()),
            guests: Arc::new(Guests::new(Arc::new(engine.clone()), supervisor)),
            specs: Specs::new(pool, grants.clone(), settings.profiles.clone()),
            origins: settings.origins(),
            uploads: Uploads::new(cache.clone(), pool, grants.roots.clone(), settings.limits),
            overlays: Overlays::new(
                engine.clone(),
                pool,
                cache.directory(),
                settings.rules.snapshot_bytes,
            ),
            accounts: Accounts::new(engine.clone()),
            memo: Memo::default(),
            lists: Lists(settings.lists.clone()),
            spare_streams: SpareStreams::new(settings.streams),
            has_upkeep: AtomicBool::new(settings.takes_calls),
            settings,
            engine,
        }
    }

    pub fn guests(&self) -> Arc<Guests> {
        Arc::clone(&self.guests)
    }

    /// Removes what would otherwise outlast the process for no reason.
    pub async fn close(&self) {
        self.overlays.remove_guest_volume().await;
    }

    /// The plan for each source that is copied into an existing container, as things are now.
    pub async fn preview(
        &self,
        job: &Job,
        sources: &[Surveyed<'_>],
    ) -> Result<Vec<(String, Plan)>, FillError> {
        let container = self
            .containers
            .inspect(&self.containers.identify(&job.container).await?.container)
            .await?;
        let user = job.owner.as_deref().unwrap_or(&container.user);
        let access = self.access(&container, job.transport).await?;
        let owner = self.accounts.look_up(&container, user, (&access).into()).await?;
        let target = Target { container, access, owner, inputs: inputs::of(sources).await };
        let mut plans = Vec::new();
        for each in sources.iter().filter(|each| each.source.method == Method::Copy) {
            let (_, plan) = target.probe(self, each, job.transport).plan().await?;
            plans.push((each.dest.clone(), plan));
        }
        Ok(plans)
    }

    pub(super) async fn access(
        &self,
        container: &Container,
        requested: Transport,
    ) -> Result<Access, EngineError> {
        match access::check(&self.settings.grants, requested) {
            Ok(()) => access::reach(&self.engine, container).await,
            Err(why) => Ok(Err(why)),
        }
    }

    /// Fails if so many bytes cannot fit in this directory of the engine's host. What the
    /// pool only keeps for later must never cost a job its room.
    pub(super) async fn make_room_for(
        &self,
        label: &str,
        wanted: u64,
        directory: &Path,
    ) -> Result<(), FillError> {
        let Some(disk) = self.engine.disk_of(directory) else { return Ok(()) };
        let room = || cache::room_at(disk).unwrap_or(u64::MAX);
        if room() < wanted {
            self.overlays.make_room(Room::For(wanted)).await?;
            let (cache, disk) = (self.settings.cache.clone(), disk.to_owned());
            let _ = blocking::run(move |_| cache.free_at(&disk, wanted)).await;
        }
        match room() {
            room if room < wanted => {
                Err(FillError::NoRoom { label: label.to_owned(), wanted, room })
            }
            _ => Ok(()),
        }
    }
}

#[async_trait]
impl Filler for Loader {
    fn check(&self, job: &Job) -> Result<(), FillError> {
        job.create.iter().try_for_each(|create| self.specs.check(create))?;
        let grants = &self.settings.grants;
        if job.transport == Transport::Direct {
            access::check(grants, job.transport).map_err(SandboxError::DirectNotAllowed)?;
        }
        if let Some(source) =
            job.sources.iter().find(|source| source.writable && !grants.host_writes)
        {
            return Err(SandboxError::WritableMountNotAllowed(origin::label(source).into()).into());
        }
        Ok(job.sources.iter().try_for_each(|source| self.origins.check_url(source))?)
    }

    fn work_under_way(&self, job: &Job, pins: &BTreeMap<usize, Pin>) -> Option<Wait> {
        let (cache, mut sources) = (&self.settings.cache, job.sources.iter().enumerate());
        if job.sources.iter().any(|source| self.uploads.awaits(&job.id, source)) {
            return Some(WaitReason::Upload.on(&job.id));
        }
        if let Some((_, source)) =
            sources.clone().find(|(at, it)| self.origins.is_being_fetched(it, pins.get(at)))
        {
            return Some(WaitReason::Fetch.on(&origin::label(source)));
        }
        let create = job.create.as_ref()?;
        let image = create.image.as_ref().filter(|_| create.snapshot.is_none());
        if let Some(image) = image.filter(|image| cache.is_locked(&create::pull_lock(image))) {
            return Some(WaitReason::Pull.on(image));
        }
        let (_, source) = sources.find(|(at, it)| {
            it.method == Method::Overlay
                && cache.is_locked(&overlaying::base_lock(self, it, pins.get(at)))
        })?;
        Some(WaitReason::Base.on(&origin::label(source)))
    }

    async fn receive(&self, call: Call) -> Result<Answer, CallError> {
        let uploads = self.uploads.clone();
        blocking::run(move |_| uploads.receive(&call)).await
    }

    async fn is_being_written(&self, container: &ContainerRef) -> Result<bool, EngineError> {
        self.engine.runs_command(&container.id, is_writing_command).await
    }

    async fn fill(
        &self,
        order: &Order<'_>,
        journal: &mut dyn Journal,
    ) -> Result<Option<Filled>, FillError> {
        self.has_upkeep.fetch_or(
            order.job.sources.iter().any(|source| source.method != Method::Copy),
            Relaxed,
        );
        attempt::run(Attempt { loader: self, order, journal }).await
    }

    async fn take_snapshot(
        &self,
        snapshot: &Snapshot,
        parent: Parent,
        journal: &mut dyn Journal,
    ) -> Result<(), FillError> {
        snapshot::take(self, snapshot, parent, journal).await
    }

    async fn finish(&self, job: &Job, container: &Container, data: &EventData) {
        checkout::refresh_indexes(&self.guests, job, container, data).await;
    }

    async fn make_room(&self, bytes: u64) -> bool {
        self.overlays.make_room(Room::AfterFailure(bytes)).await.unwrap_or(false)
    }

    async fn lacks_room(&self, bytes: u64) -> bool {
        let directory = self.engine.data_directory().await.ok().flatten();
        let disk = directory.as_deref().and_then(|directory| self.engine.disk_of(directory));
        disk.is_some_and(|disk| cache::room_at(disk).is_ok_and(|room| room <= bytes))
    }

    fn forget(&self, job: &Job) {
        self.lists.forget(job);
        self.memo.forget_stdin();
        job.sources.iter().for_each(|source| self.uploads.forget(&job.id, source));
    }
}

#[async_trait]
impl Upkeep for Loader {
    async fn tidy(&self, ledger: &Ledger) -> Result<(), EngineError> {
        self.lists.tidy(ledger).await;
        if self.has_upkeep.load(Relaxed) { self.overlays.tidy(ledger).await } else { Ok(()) }
    }
}
