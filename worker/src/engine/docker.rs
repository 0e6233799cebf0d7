//! The connection to Docker, or to an engine that has its API.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use bollard::query_parameters::{RemoveContainerOptions, StartContainerOptions};
use futures_util::stream::BoxStream;
use hashlink::LruCache;
use tokio::{net::UnixStream, sync::Mutex};

use super::{
    Change, Command, Container, ContainerSpec, Engine, EngineError, Listed, Process, Reason, State,
    Tail, about, endpoint::Endpoint, error::unless_missing,
};

/// The limit for calls that should be quick. Uploads and pulls are bounded by their job instead.
const CALL_TIMEOUT: Duration = Duration::from_secs(60);
/// Deleting a volume of millions of files takes longer.
pub(super) const LONG_CALL_TIMEOUT: Duration = Duration::from_secs(600);
/// Connecting asks for the version, which takes Podman seconds on a busy host.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const PING_TIMEOUT: Duration = Duration::from_secs(5);
pub(super) const NO_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);
/// How often, and how far apart, to ask again while someone else's removal is under way.
const REMOVAL_TRIES: u32 = 10;
const REMOVAL_PAUSE: Duration = Duration::from_millis(200);
const KNOWN_EXECS: usize = 4096;

/// The engine that the docker command would use. It need not be up until it is called.
#[derive(Clone)]
pub struct Docker {
    pub(super) endpoint: Arc<Endpoint>,
    client: Arc<Mutex<Option<bollard::Docker>>>,
    pub(super) answers: Arc<Mutex<about::Answers>>,
    /// The execs that need not be asked about again, such as those of guests.
    pub(super) other_execs: Arc<std::sync::Mutex<LruCache<String, ()>>>,
}

impl Docker {
    pub fn from_environment() -> Result<Self, EngineError> {
        let endpoint = Arc::new(Endpoint::from_environment()?);
        Ok(Self {
            endpoint,
            client: Arc::default(),
            answers: Arc::default(),
            other_execs: Arc::new(LruCache::new(KNOWN_EXECS).into()),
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

    pub(super) async fn client(&self) -> Result<bollard::Docker, EngineError> {
        if let Some(connected) = &*self.client.lock().await {
            return Ok(connected.clone());
        }
        // The lock is not held here, or callers would queue for a frozen engine one by one.
        let connected = self.endpoint.connect(CONNECT_TIMEOUT).await?.with_timeout(CALL_TIMEOUT);
        Ok(self.client.lock().await.insert(connected).clone())
    }

    /// Freezes every process of a running container. Doing so twice is no error.
    pub async fn pause(&self, id: &str) -> Result<(), EngineError> {
        // Docker deadlocks if a pause freezes an exec that is just starting.
        self.await_starting_execs(id).await?;
        let answer = self.client().await?.pause_container(id).await;
        self.unless_in_state(id, answer, |state| state == Some(State::Paused)).await
    }

    /// Lets a container run on, if it is there and paused.
    pub async fn resume(&self, id: &str) -> Result<(), EngineError> {
        let answer = self.client().await?.unpause_container(id).await;
        self.unless_in_state(id, answer, |state| state != Some(State::Paused)).await
    }

    /// Engines have no one answer for a container that is in the wanted state already.
    async fn unless_in_state(
        &self,
        id: &str,
        answer: Result<(), bollard::errors::Error>,
        is_wanted: fn(Option<State>) -> bool,
    ) -> Result<(), EngineError> {
        match answer {
            Err(_) if is_wanted(self.find(id).await?.map(|found| found.state)) => Ok(()),
            answer => Ok(answer?),
        }
    }

    /// The engine's version, and that of the API agreed with it.
    pub async fn version(&self) -> Result<String, EngineError> {
        let client = self.client().await?;
        let version = client.version().await?.version.unwrap_or_default();
        Ok(format!("version {version}, API {}", client.client_version()))
    }
}

#[async_trait]
impl Engine for Docker {
    async fn ping(&self) -> Result<(), EngineError> {
        let asking = async {
            let client = self.client().await?.with_timeout(PING_TIMEOUT);
            client.ping().await.map(drop).map_err(|error| self.endpoint.unreachable(error))
        };
        let answer = asking.await;
        if answer.as_ref().is_err_and(EngineError::is_outage) {
            // The engine may come back as another version.
            *self.client.lock().await = None;
            *self.answers.lock().await = Default::default();
        }
        answer
    }

    async fn changes(&self) -> BoxStream<'static, Change> {
        self.events().await
    }

    async fn list(&self) -> Result<BTreeMap<String, Listed>, EngineError> {
        self.list_labelled(&[]).await
    }

    async fn inspect(&self, name_or_id: &str) -> Result<Option<Container>, EngineError> {
        self.find(name_or_id).await
    }

    async fn create(&self, spec: &ContainerSpec) -> Result<String, EngineError> {
        self.create_with_defaults(spec).await
    }

    async fn start(&self, id: &str) -> Result<Option<Container>, EngineError> {
        self.client().await?.start_container(id, None::<StartContainerOptions>).await?;
        self.settled(id).await
    }

    async fn spawn(&self, id: &str, command: Command) -> Result<Process, EngineError> {
        self.exec(id, command).await
    }

    async fn log_tail(&self, id: &str, most: Tail) -> Result<(Vec<u8>, bool), EngineError> {
        self.last_lines(id, most).await
    }

    #[cfg(test)]
    async fn kill(&self, id: &str) -> Result<(), EngineError> {
        Ok(self.client().await?.kill_container(id, None).await?)
    }

    async fn remove(&self, id: &str) -> Result<bool, EngineError> {
        let options = RemoveContainerOptions { force: true, v: true, link: false };
        let mut tries_left = REMOVAL_TRIES;
        loop {
            let answer = self.client().await?.remove_container(id, Some(options.clone())).await;
            match unless_missing(answer) {
                Err(error) if error.reason() == Some(&Reason::Conflict) && tries_left > 0 => {}
                removed => return Ok(removed?.is_some()),
            }
            tries_left -= 1;
            tokio::time::sleep(REMOVAL_PAUSE).await;
        }
    }
}
