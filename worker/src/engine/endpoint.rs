//! Finds the engine as the docker command does, and agrees on an API version with it.

use std::{
    env, fs,
    path::{Path, PathBuf},
    time::Duration,
};

use bollard::{API_DEFAULT_VERSION, Docker};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::EngineError;
use crate::printable;

pub(super) struct Endpoint {
    address: String,
    /// The directory with `ca.pem`, `cert.pem` and `key.pem`, if the connection uses TLS.
    certificates: Option<PathBuf>,
    /// The directory of the docker command's configuration.
    config: PathBuf,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn json_text(file: &Path, pointer: &str) -> Option<String> {
    let json: Value = serde_json::from_slice(&fs::read(file).ok()?).ok()?;
    Some(json.pointer(pointer)?.as_str()?.to_owned()).filter(|text| !text.is_empty())
}

impl Endpoint {
    /// `DOCKER_HOST`, else `DOCKER_CONTEXT`, else the current context, else the usual socket.
    pub fn from_environment() -> Result<Self, EngineError> {
        let config = variable("DOCKER_CONFIG")
            .map_or_else(|| env::home_dir().unwrap_or_default().join(".docker"), PathBuf::from);
        let context = variable("DOCKER_CONTEXT")
            .or_else(|| json_text(&config.join("config.json"), "/currentContext"));
        let endpoint = match (variable("DOCKER_HOST"), context) {
            (None, Some(context)) if context != "default" => Self::of_context(&config, &context)?,
            (host, _) => Self {
                address: host.unwrap_or_else(|| "unix:///var/run/docker.sock".to_owned()),
                certificates: variable("DOCKER_TLS_VERIFY")
                    .or_else(|| variable("DOCKER_TLS"))
                    .map(|_| variable("DOCKER_CERT_PATH").map_or(config.clone(), PathBuf::from)),
                config,
            },
        };
        match endpoint.address.split_once("://") {
            Some(("unix" | "tcp", _)) => Ok(endpoint),
            _ => Err(EngineError::Misconfigured(
                "its address must begin with unix:// or tcp://; for ssh, forward the socket and set DOCKER_HOST to that".to_owned(),
            )),
        }
    }

    fn of_context(config: &Path, name: &str) -> Result<Self, EngineError> {
        let digest: String =
            Sha256::digest(name).iter().map(|byte| format!("{byte:02x}")).collect();
        let meta = config.join("contexts/meta").join(&digest).join("meta.json");
        let address = json_text(&meta, "/Endpoints/docker/Host").ok_or_else(|| {
            let name = printable::text(name);
            EngineError::Misconfigured(format!(
                "there is no Docker context `{name}`; see `docker context ls`"
            ))
        })?;
        let certificates = config.join("contexts/tls").join(digest).join("docker");
        let certificates = certificates.is_dir().then_some(certificates);
        Ok(Self { address, certificates, config: config.to_owned() })
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn config_file(&self) -> PathBuf {
        self.config.join("config.json")
    }

    pub async fn connect(&self, timeout: Duration) -> Result<Docker, EngineError> {
        let (address, seconds) = (self.address.as_str(), timeout.as_secs());
        let client = match &self.certificates {
            _ if address.starts_with("unix://") => {
                Docker::connect_with_unix(address, seconds, API_DEFAULT_VERSION)
            }
            None => Docker::connect_with_http(address, seconds, API_DEFAULT_VERSION),
            Some(directory) => {
                let [key, cert, ca] =
                    ["key.pem", "cert.pem", "ca.pem"].map(|name| directory.join(name));
                Docker::connect_with_ssl(address, &key, &cert, &ca, seconds, API_DEFAULT_VERSION)
            }
        };
        let client = client.map_err(|error| self.unreachable(error))?;
        let client = client.negotiate_version().await.map_err(|error| self.unreachable(error))?;
        Ok(with_version_in_paths(client))
    }

    pub fn unreachable(&self, error: bollard::errors::Error) -> EngineError {
        let cause = match EngineError::from(error) {
            shortage @ EngineError::Shortage(_) => return shortage,
            EngineError::Broken(cause) => cause,
            other => other.to_string(),
        };
        EngineError::Unreachable { address: printable::text(&self.address), cause }
    }
}

/// bollard 0.21 negotiates a version, but leaves it out of its requests.
fn with_version_in_paths(client: Docker) -> Docker {
    let version = client.client_version();
    client.with_request_modifier(move |mut request| {
        let uri = request.uri();
        if let (Some(scheme), Some(authority), Some(path)) =
            (uri.scheme(), uri.authority(), uri.path_and_query())
            && !path.path().starts_with("/v1.")
            && let Ok(versioned) = format!("{scheme}://{authority}/v{version}{path}").parse()
        {
            *request.uri_mut() = versioned;
        }
        request
    })
}
