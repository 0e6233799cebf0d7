//! The engine and the data path as a worker has them: slow, and now and then without an answer.

use std::{collections::BTreeMap, io, sync::Arc};

use async_trait::async_trait;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use longshore_messages::{Answer, Call, CallError, ContainerRef, EventData, Job};

use super::{
    checker::Violation,
    guest,
    tasks::OUTSIDE,
    uploads,
    world::{POOL, Sabotage, World},
};
use crate::{
    engine::{
        Change, Command, Container, ContainerSpec, Engine, EngineError, Listed, Process, State,
        Tail, VolumeMount,
    },
    fill::{FillError, Filled, Filler, Journal, Note, Order, Parent},
    grants::Grants,
    job::{Wait, WaitReason},
    ledger::Ledger,
    sandbox::{Containers, Profiles, Specs, Upkeep},
    snapshot::Snapshot,
    source::{origin::Pin, tree::TreeError},
};

/// A copy of this path fails halfway.
pub const UNREADABLE: &str = "/unreadable";

#[derive(Clone)]
pub struct Host(pub Arc<World>);

impl Host {
    pub async fn call<T>(
        &self,
        request: impl Future<Output = Result<T, EngineError>>,
    ) -> Result<T, EngineError> {
        let world = &self.0;
        world.pause(20).await;
        if world.facts().is_engine_down {
            return Err(EngineError::Unreachable { address: "fake".into(), cause: "down".into() });
        }
        let answer = request.await;
        world.pause(20).await;
        if world.is_lost() { Err(EngineError::Broken("the answer is lost".into())) } else { answer }
    }

    async fn create_now(&self, spec: &ContainerSpec) -> Result<String, EngineError> {
        let created = self.0.engine.create(spec).await;
        self.0.note(format_args!(
            "create {}: {:?}",
            spec.name,
            created.as_ref().map(|id| &id[..12]).ok()
        ));
        created
    }
}

#[async_trait]
impl Engine for Host {
    async fn ping(&self) -> Result<(), EngineError> {
        self.call(self.0.engine.ping()).await
    }

    async fn changes(&self) -> BoxStream<'static, Change> {
        let is_down = self.0.facts().is_engine_down;
        if is_down { stream::empty().boxed() } else { self.0.engine.changes().await }
    }

    async fn list(&self) -> Result<BTreeMap<String, Listed>, EngineError> {
        self.call(self.0.engine.list()).await
    }

    async fn inspect(&self, name_or_id: &str) -> Result<Option<Container>, EngineError> {
        self.call(self.0.engine.inspect(name_or_id)).await
    }

    async fn create(&self, spec: &ContainerSpec) -> Result<String, EngineError> {
        if !self.0.is_lost() {
            return self.call(self.create_now(spec)).await;
        }
        let (host, spec) = (self.clone(), spec.clone());
        self.0.tasks.spawn(OUTSIDE, async move {
            host.0.pause(3000).await;
            let _ = host.create_now(&spec).await;
        });
        Err(EngineError::Broken("the request is late".into()))
    }

    async fn start(&self, id: &str) -> Result<Option<Container>, EngineError> {
        self.call(self.0.engine.start(id)).await
    }

    async fn spawn(&self, id: &str, _: Command) -> Result<Process, EngineError> {
        let words = ["sh", "-c", "echo is running; exit 0"].map(str::to_owned).into();
        let checking = self.0.engine.spawn(id, Command { words, ..Command::default() });
        self.call(async { checking.await.map(|_| guest::relay(&self.0, id)) }).await
    }

    async fn log_tail(&self, id: &str, most: Tail) -> Result<(Vec<u8>, bool), EngineError> {
        self.call(self.0.engine.log_tail(id, most)).await
    }

    async fn kill(&self, id: &str) -> Result<(), EngineError> {
        self.call(self.0.engine.kill(id)).await
    }

    async fn remove(&self, id: &str) -> Result<bool, EngineError> {
        let world = &self.0;
        self.call(async {
            world.note(format_args!("remove {}", &id[..12]));
            world.kill_guest(id);
            world.history(id, |it| _ = it.removed_at.get_or_insert(world.now()));
            if world.sabotage == Some(Sabotage::PretendToRemove) {
                Ok(true)
            } else {
                world.engine.remove(id).await
            }
        })
        .await
    }
}

/// Counts a job among those that write to a container, until it is dropped.
struct Writer<'a>(&'a World, &'a str);

impl Drop for Writer<'_> {
    fn drop(&mut self) {
        self.0.history(self.1, |it| it.writers -= 1);
    }
}

#[async_trait]
impl Filler for Host {
    fn check(&self, _: &Job) -> Result<(), FillError> {
        Ok(())
    }

    fn work_under_way(&self, job: &Job, _: &BTreeMap<usize, Pin>) -> Option<Wait> {
        self.0.facts().stored.awaits(job, self.0.now()).then(|| WaitReason::Upload.on(&job.id))
    }

    async fn receive(&self, call: Call) -> Result<Answer, CallError> {
        self.0.pause(20).await;
        Ok(self.0.facts().stored.receive(call.upload.unwrap(), self.0.now()))
    }

    async fn is_being_written(&self, _: &ContainerRef) -> Result<bool, EngineError> {
        self.call(async { Ok(false) }).await
    }

    async fn fill(
        &self,
        order: &Order<'_>,
        journal: &mut dyn Journal,
    ) -> Result<Option<Filled>, FillError> {
        let (world, job, grants) = (&*self.0, order.job, Grants::unrestricted());
        let containers = Containers::new(Arc::new(self.clone()), POOL, grants.containers.clone());
        if job.sources.is_empty() {
            let container = containers.inspect(order.container.as_ref().unwrap()).await?;
            return Ok(Some(Filled {
                sources: Vec::new(),
                warnings: Vec::new(),
                container,
                was_stopped: false,
            }));
        } else if job.prepares() && journal.find_or_claim("the same inputs".into()).await? {
            return Ok(None);
        }
        let is_whole = uploads::open(world, job).await? == uploads::pieces_of(job)
            || job.sources[0].upload.is_none();
        let container = match &job.create {
            Some(create) => {
                let mut spec = Specs::new(POOL, grants, Profiles(None)).of(job, create)?;
                spec.volumes
                    .push(VolumeMount { name: Some("guest".into()), ..VolumeMount::default() });
                let container = journal.create(&spec).await?;
                create.snapshot.iter().try_for_each(|id| self.note_child(&container.id, id))?;
                container
            }
            None => containers.inspect(order.container.as_ref().unwrap()).await?,
        };
        let was_stopped = container.state == State::Stopped;
        journal
            .note(Note::Writing { directory: None, is_running: !was_stopped, unkept_mount: None })
            .await;
        let (writer, has_verdict) =
            (Writer(world, &container.id), world.facts().verdicts.contains_key(&job.id));
        let has_company = world.history(&container.id, |it| {
            it.copies.insert(job.id.clone(), false);
            it.writers += 1;
            it.writers > 1
        });
        let broken =
            [(has_verdict, Violation::WrittenAfterVerdict), (has_company, Violation::TwoWriters)];
        world
            .facts()
            .violations
            .extend(broken.into_iter().filter(|it| it.0).map(|it| (it.1, job.id.clone())));
        world.pause(300).await;
        if job.sources[0].origin.path() == Some(UNREADABLE) {
            return Err(TreeError::unreadable(
                UNREADABLE,
                io::Error::from(rustix::io::Errno::ACCESS),
            )
            .into());
        }
        world.history(&container.id, |it| it.copies.insert(job.id.clone(), is_whole));
        drop(writer);
        let container = containers.check_unchanged(job, &container).await?;
        Ok(Some(Filled { sources: Vec::new(), warnings: Vec::new(), container, was_stopped }))
    }

    async fn take_snapshot(
        &self,
        snapshot: &Snapshot,
        parent: Parent,
        journal: &mut dyn Journal,
    ) -> Result<(), FillError> {
        self.take(snapshot, parent, journal).await
    }

    async fn lacks_room(&self, _: u64) -> bool {
        false
    }

    async fn finish(&self, _: &Job, _: &Container, _: &EventData) {}

    async fn make_room(&self, _: u64) -> bool {
        false
    }

    fn forget(&self, _: &Job) {}
}

#[async_trait]
impl Upkeep for Host {
    async fn tidy(&self, _: &Ledger) -> Result<(), EngineError> {
        Ok(())
    }
}
