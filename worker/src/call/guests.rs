//! The links that this process has to guests: one for each user of each sandbox, opened when it is needed.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, PoisonError},
};

use tokio::time::Instant;

use super::{link::Link, process};
use crate::{
    engine::{
        Command, Container, Engine, EngineError, GUEST_PATH, NOT_RUNNABLE, Output, Process, Reason,
        State, is_about_unknown_user,
    },
    printable,
    supervisor::Supervisor,
};

#[derive(Clone, Debug, thiserror::Error)]
pub enum GuestError {
    #[error(transparent)]
    Engine(#[from] EngineError),
    #[error("the container is gone: someone removed it, or its lease ended")]
    Gone,
    #[error("the container is not running{}", .0.map(|code| format!(": it has stopped with exit code {code}")).unwrap_or_default())]
    Stopped(Option<i64>),
    #[error("the container is paused; unpause it")]
    Paused,
    #[error(
        "the container has no guest, since an earlier release created it; make the sandbox anew"
    )]
    Missing,
    #[error("the container has no such user or group: `{0}`")]
    NoSuchUser(String),
    #[error(
        "the guest did not start, and the container said: {0}; check its limits on processes and memory"
    )]
    NotStarted(String),
    #[error("the connection to the guest broke; something in the container may have killed it")]
    HungUp,
}

/// Whom a link is to.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Peer {
    pub container_id: String,
    /// `None` for the container's own.
    pub user: Option<String>,
    /// With this, it is to a guest that served the user earlier, and may still run its commands.
    pub address: Option<u64>,
}

type Slot = Arc<tokio::sync::Mutex<Opening>>;

#[derive(Default)]
enum Opening {
    #[default]
    None,
    Done(Arc<Link>),
    /// Those who waited meanwhile share this, rather than try one after another.
    Failed(Instant, GuestError),
}

impl Opening {
    fn link(&self) -> Option<&Arc<Link>> {
        let Self::Done(link) = self else { return None };
        link.is_open().then_some(link)
    }
}

pub struct Guests {
    engine: Arc<dyn Engine>,
    supervisor: Supervisor,
    links: Mutex<BTreeMap<Peer, Slot>>,
}

impl Peer {
    pub fn new(container_id: &str, user: Option<&str>) -> Self {
        Self { container_id: container_id.to_owned(), user: user.map(str::to_owned), address: None }
    }
}

impl Guests {
    pub fn new(engine: Arc<dyn Engine>, supervisor: Supervisor) -> Self {
        Self { engine, supervisor, links: Mutex::default() }
    }

    /// Returns once the guest of the container's own user answers.
    pub async fn greet(&self, container: &Container) -> Result<(), GuestError> {
        self.link(&Peer::new(&container.id, None)).await.map(drop)
    }

    /// Runs a command through the container's guest. One that has none is left to the engine.
    pub async fn spawn(
        &self,
        container: &Container,
        command: Command,
    ) -> Result<Process, GuestError> {
        if container.guest_volume.is_none() {
            return Ok(self.engine.spawn(&container.id, command).await?);
        }
        let (peer, request) =
            (Peer::new(&container.id, command.user.as_deref()), process::start(command));
        let starting = async {
            let mut link = self.link(&peer).await?;
            let mut reply = link.ask(request.clone()).await?.0;
            if reply.is_outdated {
                link = self.reopen(&peer, &link).await?;
                reply = link.ask(request.clone()).await?.0;
            }
            reply
                .is_known
                .then(|| process::attach(link, request.command_id))
                .ok_or(GuestError::HungUp)
        };
        match starting.await {
            Err(unknown @ GuestError::NoSuchUser(_)) => {
                Ok(Process::ended(Output::Stderr(format!("{unknown}\n").into()), NOT_RUNNABLE))
            }
            started => started,
        }
    }

    pub(super) async fn link(&self, peer: &Peer) -> Result<Arc<Link>, GuestError> {
        let (slot, asked_at) = (self.slot(peer), Instant::now());
        let mut slot = slot.lock().await;
        match (slot.link(), &*slot) {
            (Some(link), _) => return Ok(Arc::clone(link)),
            (_, Opening::Failed(time, error)) if *time > asked_at => return Err(error.clone()),
            _ => {}
        }
        let opened = self.open(peer).await.map(Arc::new);
        *slot = opened
            .clone()
            .map_or_else(|error| Opening::Failed(Instant::now(), error), Opening::Done);
        opened
    }

    /// Later calls get another link. Those that are using this one may go on.
    pub(super) async fn retire(&self, peer: &Peer, link: &Arc<Link>) {
        let slot = self.slot(peer);
        let mut slot = slot.lock().await;
        if slot.link().is_some_and(|known| Arc::ptr_eq(known, link)) {
            *slot = Opening::None;
        }
    }

    pub(super) async fn reopen(
        &self,
        peer: &Peer,
        link: &Arc<Link>,
    ) -> Result<Arc<Link>, GuestError> {
        self.retire(peer, link).await;
        self.link(peer).await
    }

    fn slot(&self, peer: &Peer) -> Slot {
        let mut links = self.links.lock().unwrap_or_else(PoisonError::into_inner);
        if !links.contains_key(peer) {
            let is_live = |slot: &Slot| slot.try_lock().is_ok_and(|it| it.link().is_some());
            links.retain(|_, slot| Arc::strong_count(slot) > 1 || is_live(slot));
        }
        Arc::clone(links.entry(peer.clone()).or_default())
    }

    async fn open(&self, peer: &Peer) -> Result<Link, GuestError> {
        let Container { id, workdir, .. } = self.usable(&peer.container_id).await?;
        let words = [GUEST_PATH, "relay", &id, &workdir].map(str::to_owned);
        let command = Command {
            words: words
                .into_iter()
                .chain(peer.address.map(|address| address.to_string()))
                .collect(),
            user: peer.user.clone(),
            // The container's own may be gone, or closed to this user.
            workdir: Some("/".to_owned()),
            env: Vec::new(),
            reads_input: true,
        };
        let said = match self.engine.spawn(&id, command).await {
            Ok(relay) => match Link::open(relay, &self.supervisor).await {
                Ok(link) => return Ok(link),
                Err(said) => printable::text(said.trim_ascii()),
            },
            Err(error) if matches!(error.reason(), Some(Reason::Conflict | Reason::NotFound)) => {
                error.to_string()
            }
            Err(error) => return Err(error.into()),
        };
        let container = self.usable(&id).await?;
        Err(match is_about_unknown_user(&said) {
            true => GuestError::NoSuchUser(printable::text(
                peer.user.as_ref().unwrap_or(&container.user),
            )),
            false => GuestError::NotStarted(said),
        })
    }

    pub(super) async fn usable(&self, container_id: &str) -> Result<Container, GuestError> {
        let container = self.engine.inspect(container_id).await?.ok_or(GuestError::Gone)?;
        match container.state {
            State::Stopped => Err(GuestError::Stopped(container.exit_code)),
            _ if container.guest_volume.is_none() => Err(GuestError::Missing),
            State::Paused => Err(GuestError::Paused),
            State::Running => Ok(container),
        }
    }
}

impl From<GuestError> for EngineError {
    fn from(error: GuestError) -> Self {
        match error {
            GuestError::Engine(error) => error,
            other => Self::Guest(other.to_string()),
        }
    }
}
