//! Creating a container from an operator's profile and a job's `create`.

use std::collections::HashMap;

use bollard::{
    models::{ContainerCreateBody, Mount, MountBindOptions, MountType},
    query_parameters::CreateContainerOptions,
};
use longshore_messages::Create;

use super::{Engine, EngineError};

/// The engine's own create request, as the operator wrote it.
#[derive(Clone, Default)]
pub struct Profile(ContainerCreateBody);

#[derive(Debug, thiserror::Error)]
pub enum InvalidProfile {
    /// This leaves out serde's own words, which may quote a secret.
    #[error(
        "line {line}, column {column} is not JSON of the kind that the engine's create request takes there"
    )]
    Malformed { line: usize, column: usize },
    #[error("`{0}` is not a field of the engine's create request; check its spelling and case")]
    UnknownField(String),
}

impl Profile {
    /// Refuses unknown fields, because ignoring a misspelt one would weaken every sandbox.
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
    /// Whether file systems that are mounted below `host_path` come along.
    pub is_recursive: bool,
}

/// Everything that goes into a new container.
pub struct ContainerSpec {
    pub name: String,
    pub profile: Profile,
    pub create: Create,
    pub own_labels: HashMap<String, String>,
    pub binds: Vec<Bind>,
}

impl ContainerSpec {
    fn request(&self) -> ContainerCreateBody {
        let (mut body, create) = (self.profile.0.clone(), self.create.clone());
        body.image = Some(create.image);
        body.cmd = create.command.or(body.cmd);
        body.user = create.user.or(body.user);
        body.working_dir = create.workdir.or(body.working_dir);

        let env = body.env.get_or_insert_default();
        env.retain(|entry| !create.env.contains_key(entry.split('=').next().unwrap_or_default()));
        env.extend(create.env.iter().map(|(name, value)| format!("{name}={value}")));

        // The operator's labels may drive policy elsewhere, so they win over the job's.
        let operators = body.labels.take().unwrap_or_default();
        body.labels = Some(
            create.labels.into_iter().chain(operators).chain(self.own_labels.clone()).collect(),
        );

        let mounts = body.host_config.get_or_insert_default().mounts.get_or_insert_default();
        mounts.extend(self.binds.iter().map(|bind| Mount {
            typ: Some(MountType::BIND),
            source: Some(bind.host_path.clone()),
            target: Some(bind.dest.clone()),
            read_only: Some(!bind.is_writable),
            // By default a read-only mount would bring those below it along as writable.
            bind_options: Some(MountBindOptions {
                non_recursive: (!bind.is_recursive).then_some(true),
                read_only_force_recursive: (bind.is_recursive && !bind.is_writable).then_some(true),
                ..MountBindOptions::default()
            }),
            ..Mount::default()
        }));
        body
    }
}

impl Engine {
    /// Gives the new container's id. A missing image is [`super::Reason::NotFound`].
    pub async fn create(&self, spec: &ContainerSpec) -> Result<String, EngineError> {
        let options =
            CreateContainerOptions { name: Some(spec.name.clone()), ..Default::default() };
        Ok(self.client().await?.create_container(Some(options), spec.request()).await?.id)
    }

    /// Whether the engine can make a bind mount read-only together with the mounts below it.
    pub async fn has_recursive_read_only_mounts(&self) -> Result<bool, EngineError> {
        let client = self.client().await?;
        let components = client.version().await?.components.unwrap_or_default();
        // Podman claims an API version without obeying all of its options.
        let is_docker = components.iter().any(|component| component.name == "Engine");
        Ok(is_docker && client.client_version().minor_version >= 44)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_overrides_a_profiles_environment_but_not_its_labels() {
        let json = br#"{"Env": ["A=old", "B=kept"], "Labels": {"tier": "operator"}}"#;
        let mut create = Create::new("image").env("A", "new");
        create.labels.insert("tier".to_owned(), "job".to_owned());
        let (profile, own_labels) = (Profile::parse(json).unwrap(), HashMap::new());
        let spec =
            ContainerSpec { name: "box".to_owned(), profile, create, own_labels, binds: vec![] };
        let request = spec.request();
        assert_eq!(request.env.unwrap(), ["B=kept", "A=new"]);
        assert_eq!(request.labels.unwrap()["tier"], "operator");
    }

    #[test]
    fn a_misspelt_field_in_a_profile_is_named() {
        let error = Profile::parse(br#"{"HostConfig": {"Memry": 1}}"#).err().unwrap();
        assert!(
            matches!(error, InvalidProfile::UnknownField(field) if field == "HostConfig.Memry")
        );
    }
}
