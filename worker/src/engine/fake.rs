//! An engine in memory. It knows one image, and one command: `sh -c 'echo WORD; exit CODE'`.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard},
    time::SystemTime,
};

use async_trait::async_trait;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::sync::mpsc;

use super::{
    Change, ChangeKind, Command, Container, ContainerSpec, Engine, EngineError, Listed, Output,
    Process, Reason, State, Tail, error::Refusal,
};

pub const IMAGE: &str = "longshore-test/busybox";

#[derive(Default)]
pub struct Fake(Mutex<Host>);

#[derive(Default)]
struct Host {
    containers: BTreeMap<String, Container>,
    listeners: Vec<mpsc::UnboundedSender<Change>>,
    /// It makes each id, and each time of a start, a new one.
    counter: u64,
}

impl Host {
    fn tell(&mut self, container: &Container, kind: ChangeKind) {
        let Container { id, name, labels, .. } = container.clone();
        let change = Change { id, name, labels, kind };
        self.listeners.retain(|listener| listener.send(change.clone()).is_ok());
    }

    fn save(&mut self, container: Container, kind: ChangeKind) {
        self.tell(&container, kind);
        self.containers.insert(container.id.clone(), container);
    }

    fn get(&self, id: &str) -> Result<Container, EngineError> {
        self.containers.get(id).cloned().ok_or_else(|| refusal(404, Reason::NotFound))
    }

    fn running(&self, id: &str) -> Result<Container, EngineError> {
        Some(self.get(id)?)
            .filter(|it| it.state == State::Running)
            .ok_or_else(|| refusal(409, Reason::Conflict))
    }
}

fn refusal(status: u16, reason: Reason) -> EngineError {
    EngineError::Refused(Refusal::new(status, "the fake says no", reason))
}

impl Fake {
    /// Ends every stream of changes, as a restart of the engine does.
    pub fn hang_up(&self) {
        self.host().listeners.clear();
    }

    fn host(&self) -> MutexGuard<'_, Host> {
        self.0.lock().unwrap()
    }
}

#[async_trait]
impl Engine for Fake {
    async fn ping(&self) -> Result<(), EngineError> {
        Ok(())
    }

    async fn changes(&self) -> BoxStream<'static, Change> {
        let (listener, mut changes) = mpsc::unbounded_channel();
        self.host().listeners.push(listener);
        stream::poll_fn(move |context| changes.poll_recv(context)).boxed()
    }

    async fn list(&self) -> Result<BTreeMap<String, Listed>, EngineError> {
        let listed = |container: &Container| {
            let Container { id, name, labels, state, was_never_started, .. } = container.clone();
            let state = match (state, was_never_started) {
                (State::Stopped, true) => "created",
                (State::Stopped, false) => "exited",
                _ => "running",
            };
            (
                id,
                Listed {
                    name,
                    created_at: SystemTime::UNIX_EPOCH,
                    labels,
                    state: state.to_owned(),
                },
            )
        };
        Ok(self.host().containers.values().map(listed).collect())
    }

    async fn inspect(&self, name_or_id: &str) -> Result<Option<Container>, EngineError> {
        Ok(self.host().containers.values().find(|it| it.answers_to(name_or_id)).cloned())
    }

    async fn create(&self, spec: &ContainerSpec) -> Result<String, EngineError> {
        let mut host = self.host();
        if spec.image != IMAGE {
            return Err(refusal(404, Reason::NotFound));
        } else if host.containers.values().any(|it| it.name == spec.name) {
            return Err(refusal(409, Reason::Conflict));
        }
        host.counter += 1;
        let mut container = Container::default();
        (container.id, container.name) =
            (format!("{:012x}{:052}", host.counter, 0), spec.name.clone());
        container.labels =
            spec.create.labels.clone().into_iter().chain(spec.own_labels.clone()).collect();
        container.was_never_started = true;
        container.guest_volume = spec.volumes.iter().find_map(|volume| volume.name.clone());
        host.save(container.clone(), ChangeKind::Created);
        Ok(container.id)
    }

    async fn start(&self, id: &str) -> Result<Option<Container>, EngineError> {
        let mut host = self.host();
        let mut container = host.get(id)?;
        if container.state == State::Stopped {
            host.counter += 1;
            (container.state, container.started_at) = (State::Running, host.counter.to_string());
            (container.was_never_started, container.exit_code) = (false, None);
            host.save(container.clone(), ChangeKind::Started);
        }
        Ok(Some(container))
    }

    async fn spawn(&self, id: &str, command: Command) -> Result<Process, EngineError> {
        self.host().running(id)?;
        let (word, code) =
            command.words[2].strip_prefix("echo ").unwrap().split_once("; exit ").unwrap();
        Ok(Process::ended(Output::Stdout(format!("{word}\n").into()), code.parse().unwrap()))
    }

    async fn log_tail(&self, id: &str, _: Tail) -> Result<(Vec<u8>, bool), EngineError> {
        self.host().get(id).map(|_| (Vec::new(), false))
    }

    async fn kill(&self, id: &str) -> Result<(), EngineError> {
        let mut host = self.host();
        let mut container = host.running(id)?;
        (container.state, container.exit_code) = (State::Stopped, Some(137));
        host.save(container, ChangeKind::Stopped);
        Ok(())
    }

    async fn remove(&self, id: &str) -> Result<bool, EngineError> {
        let _ = self.kill(id).await;
        let mut host = self.host();
        Ok(host
            .containers
            .remove(id)
            .map(|container| host.tell(&container, ChangeKind::Removed))
            .is_some())
    }
}
