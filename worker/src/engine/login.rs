//! The login for an image's registry, from the Docker configuration and its credential helpers.
//!
//! The engine keeps no logins itself: whoever asks for a pull has to send one along.

use std::{env, fs, io, time::Duration};

use bollard::auth::DockerCredentials;
use docker_credential::{CredentialRetrievalError, DockerCredential};
use serde_json::{Value, json};

use super::Docker;
use crate::printable;

/// The name under which `docker login` keeps the login for Docker Hub.
const DOCKER_HUB: &str = "https://index.docker.io/v1/";
/// A configuration with `auths` alone, as CI systems give it. It comes before the file.
const VARIABLE: &str = "DOCKER_AUTH_CONFIG";
const HELPER_TIMEOUT: Duration = Duration::from_secs(30);

/// It has no `Debug` that could show it.
pub struct Login(pub(super) DockerCredentials);

/// This never quotes the file or a helper's output, since either may hold a secret.
#[derive(Debug, thiserror::Error)]
#[error("the login for {registry} could not be read from {place}: {cause}")]
pub struct LoginError {
    registry: String,
    place: String,
    cause: String,
}

impl Docker {
    /// `None` if no login is configured. The file is read each time, since logins expire.
    pub async fn login_for(&self, image: &str) -> Result<Option<Login>, LoginError> {
        let (registry, file) = (registry_of(image).to_owned(), self.endpoint.config_file());
        let given = from_variable(&env::var(VARIABLE).unwrap_or_default(), &registry);
        let place = if given.is_some() { VARIABLE.to_owned() } else { printable::path(&file) };
        let looking = tokio::task::spawn_blocking({
            let registry = registry.clone();
            move || match given.map_or_else(|| fs::read(file), Ok) {
                Ok(config) => look_up(&config, &registry),
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
                Err(error) => Err(error.to_string()),
            }
        });
        let found = match tokio::time::timeout(HELPER_TIMEOUT, looking).await {
            Ok(Ok(found)) => found,
            _ => Err("its credential helper did not answer in 30 s".to_owned()),
        };
        found.map_err(|cause| LoginError { registry, place, cause })
    }
}

/// A configuration with the variable's login for `registry`, if it has one.
fn from_variable(text: &str, registry: &str) -> Option<Vec<u8>> {
    if text.is_empty() {
        return None;
    }
    let Ok(config) = serde_json::from_str(text) else {
        tracing::warn!("{VARIABLE} is not JSON, so it is passed over, as the docker command does");
        return None;
    };
    Some(json!({"auths": {registry: entry_for(&config, registry)?}}).to_string().into_bytes())
}

/// A registry's key in `auths` is its host, or a URL with that host.
fn entry_for<'a>(config: &'a Value, registry: &str) -> Option<&'a Value> {
    fn host(key: &str) -> Option<&str> {
        let host = key.split_once("://").map_or(key, |(_, rest)| rest).split('/').next();
        host.map(|host| if host == "docker.io" { "index.docker.io" } else { host })
    }
    let entries = config["auths"].as_object()?;
    let by_host = || Some(entries.iter().find(|(key, _)| host(key) == host(registry))?.1);
    entries.get(registry).or_else(by_host)
}

fn look_up(config: &[u8], registry: &str) -> Result<Option<Login>, String> {
    use CredentialRetrievalError::*;
    let mut login =
        DockerCredentials { serveraddress: Some(registry.to_owned()), ..Default::default() };
    // The engine prefers this token to any other login, and helpers do not keep it.
    let fields = serde_json::from_slice(config).unwrap_or_default();
    let token = entry_for(&fields, registry).and_then(|entry| entry["registrytoken"].as_str());
    login.registrytoken = token.filter(|token| !token.is_empty()).map(str::to_owned);
    let only_token =
        |login: DockerCredentials| login.registrytoken.is_some().then_some(Login(login));
    match docker_credential::get_credential_from_reader(
        as_docker_reads(config).as_slice(),
        registry,
    ) {
        Ok(DockerCredential::IdentityToken(token)) => login.identitytoken = Some(token),
        Ok(DockerCredential::UsernamePassword(user, password)) => {
            (login.username, login.password) = (Some(user), Some(password));
        }
        Err(NoCredentialConfigured | ConfigNotFound) => return Ok(only_token(login)),
        // The helpers' protocol fixes these words.
        Err(HelperFailure { stdout, .. }) if stdout.starts_with("credentials not found") => {
            return Ok(only_token(login));
        }
        Err(HelperFailure { helper, .. }) => {
            return Err(format!("`{} get` failed; run it by hand", printable::text(helper)));
        }
        Err(HelperCommunicationError) => {
            return Err("its credential helper could not be run; put it on the PATH".to_owned());
        }
        Err(MalformedHelperResponse) => {
            return Err("its credential helper did not answer with a login".to_owned());
        }
        Err(ConfigReadError | CredentialDecodingError | CredentialMismatchError) => {
            return Err("it is malformed; run `docker login` again".to_owned());
        }
    }
    Ok(Some(Login(login)))
}

/// The docker command ignores an empty `credsStore`, and where there is one, the logins in the file.
fn as_docker_reads(config: &[u8]) -> Vec<u8> {
    let Ok(Value::Object(mut fields)) = serde_json::from_slice(config) else {
        return if config.trim_ascii().is_empty() { b"{}" } else { config }.to_vec();
    };
    let has_store =
        fields.get("credsStore").and_then(Value::as_str).is_some_and(|it| !it.is_empty());
    fields.remove(if has_store { "auths" } else { "credsStore" });
    Value::Object(fields).to_string().into_bytes()
}

/// The first part of a name is a registry only if it looks like a host.
fn registry_of(image: &str) -> &str {
    let is_host = |first: &&str| {
        *first == "localhost" || first.contains(|c: char| c == '.' || c == ':' || c.is_uppercase())
    };
    match image.split_once('/').map(|(first, _)| first).filter(is_host) {
        None | Some("docker.io" | "index.docker.io") => DOCKER_HUB,
        Some(host) => host,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_store_comes_before_the_file_unless_it_is_empty() {
        let found = |store: &str| {
            let config = format!(
                r#"{{"credsStore": "{store}", "auths": {{"a.example": {{"auth": "b3duOng="}}}}}}"#
            );
            ["a.example", "b.example"]
                .map(|host| look_up(config.as_bytes(), host).ok().map(|it| it.is_some()))
        };
        assert_eq!([found(""), found("not-installed")], [[Some(true), Some(false)], [None, None]]);
    }

    #[test]
    fn a_registry_token_is_sent_alone_or_beside_a_password() {
        let config = br#"{"auths": {
            "https://a.example/v2/": {"registrytoken": "one"},
            "b.example": {"auth": "b3duOng=", "registrytoken": "two"}}}"#;
        let found = |host| {
            let Login(login) = look_up(config, host).unwrap()?;
            Some((login.registrytoken?, login.username))
        };
        assert_eq!(found("a.example"), Some(("one".into(), None)));
        assert_eq!(found("b.example"), Some(("two".into(), Some("own".into()))));
        assert_eq!(found("a.example:5000"), None);
    }

    #[test]
    fn the_variable_counts_only_for_the_registries_that_it_names() {
        let text = r#"{"credsStore": "unused", "auths": {"docker.io": {"auth": "aHViOng="}}}"#;
        let login = look_up(&from_variable(text, DOCKER_HUB).unwrap(), DOCKER_HUB).unwrap();
        assert_eq!(login.unwrap().0.username.as_deref(), Some("hub"));
        for text in [text, "", "{", "[]"] {
            assert_eq!(from_variable(text, "a.example"), None);
        }
    }

    #[test]
    fn a_login_goes_only_to_its_own_registry() {
        let config = br#"{"auths": {
            "https://index.docker.io/v1/": {"auth": "aHViOng="},
            "registry.example:5000": {"auth": "b3duOng="}}}"#;
        let cases = [
            ("debian:12", Some("hub")),
            ("acme/app@sha256:00", Some("hub")),
            ("docker.io/acme/app", Some("hub")),
            ("registry.example:5000/app:1", Some("own")),
            ("registry.example/app", None),
            ("localhost/registry.example:5000/app", None),
        ];
        for (image, user) in cases {
            let login = look_up(config, registry_of(image)).unwrap();
            assert_eq!(login.and_then(|login| login.0.username).as_deref(), user, "{image}");
        }
    }
}
