//! Creating a container from an operator's profile and a job's wishes.

use std::collections::HashMap;

use bollard::{
    models::{ContainerCreateBody, Mount, MountType},
    query_parameters::{CreateContainerOptions, CreateImageOptions},
};
use futures_util::TryStreamExt;
use longshore_messages::Create;

use super::{Engine, EngineError, NO_TIMEOUT};

/// The engine's own create request, as the operator wrote it.
#[derive(Clone, Default)]
pub struct Profile(ContainerCreateBody);

#[derive(Debug, thiserror::Error)]
pub enum InvalidProfile {
    /// Without serde's own words, which may quote a secret.
    #[error(
        "line {line}, column {column} is not JSON of the kind that the engine's create request takes there"
    )]
    Malformed { line: usize, column: usize },
    #[error("`{0}` is not a field of the engine's create request; check its spelling and case")]
    UnknownField(String),
}

impl Profile {
    /// Refuses unknown fields: dropped in silence, a misspelt one would weaken every sandbox.
    pub fn parse(json: &[u8]) -> Result<Self, InvalidProfile> {
        let mut deserializer = serde_json::Deserializer::from_slice(
            json.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(json),
        );
        let mut unknown = None;
        let body = serde_ignored::deserialize(&mut deserializer, |path| {
            unknown.get_or_insert_with(|| path.to_string().replace("?.", ""));
        })
        .and_then(|body| deserializer.end().map(|()| body))
        .map_err(|error| InvalidProfile::Malformed {
            line: error.line(),
            column: error.column(),
        })?;
        unknown.map_or(Ok(Self(body)), |field| Err(InvalidProfile::UnknownField(field)))
    }
}

pub struct Bind {
    pub host_path: String,
    pub dest: String,
    pub is_writable: bool,
}

/// Everything that goes into a new container.
pub struct Blueprint {
    pub name: String,
    pub profile: Profile,
    pub wishes: Create,
    pub own_labels: HashMap<String, String>,
    pub binds: Vec<Bind>,
}

impl Blueprint {
    fn request(&self) -> ContainerCreateBody {
        let (mut body, wishes) = (self.profile.0.clone(), self.wishes.clone());
        body.image = Some(wishes.image);
        body.cmd = wishes.command.or(body.cmd);
        body.user = wishes.user.or(body.user);
        body.working_dir = wishes.workdir.or(body.working_dir);

        let env = body.env.get_or_insert_default();
        env.retain(|entry| !wishes.env.contains_key(entry.split('=').next().unwrap_or_default()));
        env.extend(wishes.env.iter().map(|(name, value)| format!("{name}={value}")));

        // The operator's labels may drive policy elsewhere, so they win over the job's.
        let operators = body.labels.take().unwrap_or_default();
        body.labels = Some(
            wishes.labels.into_iter().chain(operators).chain(self.own_labels.clone()).collect(),
        );

        let mounts = body.host_config.get_or_insert_default().mounts.get_or_insert_default();
        mounts.extend(self.binds.iter().map(|bind| Mount {
            typ: Some(MountType::BIND),
            source: Some(bind.host_path.clone()),
            target: Some(bind.dest.clone()),
            read_only: Some(!bind.is_writable),
            ..Mount::default()
        }));
        body
    }
}

impl Engine {
    /// Gives the new container's id. A missing image is a 404.
    pub async fn create(&self, blueprint: &Blueprint) -> Result<String, EngineError> {
        let options =
            CreateContainerOptions { name: Some(blueprint.name.clone()), ..Default::default() };
        Ok(self.client().await?.create_container(Some(options), blueprint.request()).await?.id)
    }

    pub async fn pull(&self, image: &str) -> Result<(), EngineError> {
        // Without a tag the engine would pull every tag of the repository.
        let is_pinned = image.rsplit('/').next().is_some_and(|name| name.contains([':', '@']));
        let tag = (!is_pinned).then(|| "latest".to_owned());
        let options =
            CreateImageOptions { from_image: Some(image.to_owned()), tag, ..Default::default() };
        let client = self.client().await?.with_timeout(NO_TIMEOUT);
        Ok(client
            .create_image(Some(options), None, None)
            .try_for_each(|_| async { Ok(()) })
            .await?)
    }
}
