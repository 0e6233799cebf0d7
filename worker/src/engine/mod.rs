//! The container engine. No other module names bollard.

mod container;
mod create;
mod endpoint;
mod error;
mod exec;
mod files;

use std::{sync::Arc, time::Duration};

use bollard::{
    Docker,
    query_parameters::{RemoveContainerOptions, StartContainerOptions},
};
use tokio::sync::Mutex;

use self::endpoint::Endpoint;
pub use self::{
    container::{Container, Mount, MountKind},
    create::{Bind, Blueprint, Profile},
    error::EngineError,
    exec::{Command, Exec, Output},
    files::PathStat,
};

/// For calls that should be quick. Uploads and pulls are bounded by their job instead.
const CALL_TIMEOUT: Duration = Duration::from_secs(60);
const PING_TIMEOUT: Duration = Duration::from_secs(5);
const NO_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

/// The engine that the docker command would use. It need not be up until it is called.
#[derive(Clone)]
pub struct Engine {
    endpoint: Arc<Endpoint>,
    client: Arc<Mutex<Option<Docker>>>,
}

impl Engine {
    pub fn from_environment() -> Result<Self, EngineError> {
        Ok(Self { endpoint: Arc::new(Endpoint::from_environment()?), client: Arc::default() })
    }

    pub fn address(&self) -> &str {
        self.endpoint.address()
    }

    async fn client(&self) -> Result<Docker, EngineError> {
        let mut client = self.client.lock().await;
        Ok(match &*client {
            Some(connected) => connected.clone(),
            None => client
                .insert(self.endpoint.connect(PING_TIMEOUT).await?.with_timeout(CALL_TIMEOUT))
                .clone(),
        })
    }

    pub async fn ping(&self) -> Result<(), EngineError> {
        let answer = self.client().await?.with_timeout(PING_TIMEOUT).ping().await;
        if answer.is_err() {
            // It may come back as another version.
            *self.client.lock().await = None;
        }
        answer.map(drop).map_err(|error| self.endpoint.unreachable(error))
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

    /// The one function that removes containers. One that is already gone counts as removed.
    pub async fn remove(&self, id: &str) -> Result<(), EngineError> {
        let options = RemoveContainerOptions { force: true, v: true, link: false };
        let removed = self.client().await?.remove_container(id, Some(options)).await;
        error::unless_missing(removed).map(drop)
    }
}
