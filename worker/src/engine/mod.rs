//! The container engine. No other module names bollard.

mod about;
mod capabilities;
mod container;
mod create;
mod endpoint;
mod error;
mod exec;
mod files;
mod login;
mod mounts;
mod profile;
mod pull;
mod reason;
mod states;
mod usage;
mod volumes;
mod watching;

use std::{sync::Arc, time::Duration};

use bollard::{
    Docker,
    query_parameters::{KillContainerOptions, RemoveContainerOptions, StartContainerOptions},
};
use tokio::{
    net::UnixStream,
    sync::{Mutex, watch},
};

use self::endpoint::Endpoint;
pub use self::{
    container::{Container, Listed, Privilege, State},
    create::{Bind, ContainerSpec, HelperSpec, Image},
    error::EngineError,
    exec::{Command, Exec, ExecState, Output},
    files::{OnConflict, PathStat},
    login::LoginError,
    mounts::{Mount, MountKind},
    profile::{InvalidProfile, Profile},
    reason::{NotBegun, Reason, why_not_begun},
    volumes::{Labels, UNSEEN, Volume, VolumeMount},
};

/// The limit for calls that should be quick. Uploads and pulls are bounded by their job instead.
const CALL_TIMEOUT: Duration = Duration::from_secs(60);
/// Deleting a volume of millions of files takes longer.
const LONG_CALL_TIMEOUT: Duration = Duration::from_secs(600);
/// Connecting asks for the version, which takes Podman seconds on a busy host.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const PING_TIMEOUT: Duration = Duration::from_secs(5);
const NO_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

/// The engine that the docker command would use. It need not be up until it is called.
#[derive(Clone)]
pub struct Engine {
    endpoint: Arc<Endpoint>,
    client: Arc<Mutex<Option<Docker>>>,
    answers: Arc<Mutex<about::Answers>>,
    health: watch::Sender<Health>,
}

/// What the pings have shown.
#[derive(Clone, Copy, Debug, Default)]
pub struct Health {
    pub is_up: bool,
    /// How often the engine has stopped answering. A job compares this before and after an attempt.
    pub outages: u64,
}

impl Engine {
    pub fn from_environment() -> Result<Self, EngineError> {
        let endpoint = Arc::new(Endpoint::from_environment()?);
        Ok(Self {
            endpoint,
            client: Arc::default(),
            answers: Arc::default(),
            health: watch::Sender::default(),
        })
    }

    pub fn address(&self) -> &str {
        self.endpoint.address()
    }

    /// Whether it is reached through a socket of this host.
    pub fn is_local(&self) -> bool {
        self.address().starts_with("unix://")
    }

    /// The process that made its socket, if that can be seen from here. It has the engine's view of the host.
    pub async fn listener_pid(&self) -> Option<i32> {
        let socket = UnixStream::connect(self.address().strip_prefix("unix://")?).await.ok()?;
        socket.peer_cred().ok()?.pid().filter(|pid| *pid > 0)
    }

    pub fn health(&self) -> Health {
        *self.health.borrow()
    }

    pub fn watch_health(&self) -> watch::Receiver<Health> {
        self.health.subscribe()
    }

    async fn client(&self) -> Result<Docker, EngineError> {
        if let Some(connected) = &*self.client.lock().await {
            return Ok(connected.clone());
        }
        // The lock is not held here, or callers would queue for a frozen engine one by one.
        let connected = self.endpoint.connect(CONNECT_TIMEOUT).await?.with_timeout(CALL_TIMEOUT);
        Ok(self.client.lock().await.insert(connected).clone())
    }

    /// Asks whether the engine answers, and updates [`Self::health`].
    pub async fn ping(&self) -> Result<(), EngineError> {
        let asking = async {
            let client = self.client().await?.with_timeout(PING_TIMEOUT);
            client.ping().await.map(drop).map_err(|error| self.endpoint.unreachable(error))
        };
        let answer = asking.await;
        if matches!(answer, Err(EngineError::Shortage(_))) {
            return answer;
        }
        let is_up = answer.is_ok();
        if !is_up {
            // The engine may come back as another version.
            *self.client.lock().await = None;
            *self.answers.lock().await = Default::default();
        }
        self.health.send_if_modified(|health| {
            health.outages += u64::from(health.is_up && !is_up);
            std::mem::replace(&mut health.is_up, is_up) != is_up
        });
        answer
    }

    /// The engine's version, and that of the API agreed with it.
    pub async fn version(&self) -> Result<String, EngineError> {
        let client = self.client().await?;
        let version = client.version().await?.version.unwrap_or_default();
        Ok(format!("version {version}, API {}", client.client_version()))
    }

    /// Starting a running container is no error.
    pub async fn start(&self, id: &str) -> Result<(), EngineError> {
        Ok(self.client().await?.start_container(id, None::<StartContainerOptions>).await?)
    }

    /// Ends every process in a running container.
    pub async fn kill(&self, id: &str) -> Result<(), EngineError> {
        Ok(self.client().await?.kill_container(id, None::<KillContainerOptions>).await?)
    }

    /// The one function that removes containers. Says whether there was one to remove.
    pub async fn remove(&self, id: &str) -> Result<bool, EngineError> {
        let options = RemoveContainerOptions { force: true, v: true, link: false };
        let removed = self.client().await?.remove_container(id, Some(options)).await;
        Ok(error::unless_missing(removed)?.is_some())
    }
}
