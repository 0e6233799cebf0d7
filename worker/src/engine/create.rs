//! Creating a container from an operator's profile and a job's `create`.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use bollard::{
    models::{ContainerCreateBody, HealthConfig, HostConfig, Mount, MountBindOptions, MountType},
    query_parameters::CreateContainerOptions,
};
use longshore_messages::Create;

use super::{
    Docker, EngineError, GUEST_PATH, Labels, Profile, Reason, VolumeMount,
    error::unless_missing,
    limits::{self, DEFAULT_PROCESS_LIMIT},
    volumes::is_unseen,
};

#[derive(Clone)]
pub struct Bind {
    pub host_path: String,
    pub dest: String,
    pub is_writable: bool,
    /// Whether file systems that are mounted below `host_path` come along.
    pub is_recursive: bool,
}

/// Everything that goes into a new container.
#[derive(Clone)]
pub struct ContainerSpec {
    pub name: String,
    pub profile: Profile,
    pub create: Create,
    pub own_labels: HashMap<String, String>,
    pub binds: Vec<Bind>,
    pub volumes: Vec<VolumeMount>,
    /// A container whose volume it takes over, and that volume's path below [`super::UNSEEN`].
    pub inherits: Option<(String, String)>,
}

/// A container that never runs. Through one, the engine's API reaches a volume.
pub struct HelperSpec<'a> {
    pub name: String,
    pub labels: Labels,
    pub image: &'a Image,
    /// Where it has an anonymous volume, which another container can take over.
    pub anonymous_volume: Option<String>,
    pub volume: Option<VolumeMount>,
}

pub struct Image {
    id: String,
    /// The absolute paths where each of its containers gets a volume, spelt as the engine compares them.
    volumes: Vec<String>,
}

impl HelperSpec<'_> {
    fn request(&self) -> ContainerCreateBody {
        ContainerCreateBody {
            image: Some(self.image.id.clone()),
            // The engine wants a command, even though none is run.
            entrypoint: Some(vec!["/never-run".to_owned()]),
            labels: Some(self.labels.clone()),
            // With `Mounts`, the engine would not notice that a second container uses the volume.
            volumes: Some(self.anonymous_volume.iter().cloned().collect()),
            host_config: Some(HostConfig {
                network_mode: Some("none".to_owned()),
                mounts: Some(self.volume.iter().map(VolumeMount::request).collect()),
                // This keeps the engine from making the image's own volumes, which would be taken over too.
                tmpfs: Some(
                    self.image.volumes.iter().map(|path| (path.clone(), String::new())).collect(),
                ),
                ..HostConfig::default()
            }),
            ..ContainerCreateBody::default()
        }
    }
}

impl ContainerSpec {
    /// One with no profile, no labels of ours and no mounts.
    pub fn plain(name: &str, create: &Create) -> Self {
        Self {
            name: name.to_owned(),
            profile: Profile::default(),
            create: create.clone(),
            own_labels: HashMap::new(),
            binds: Vec::new(),
            volumes: Vec::new(),
            inherits: None,
        }
    }

    /// The user that the job or the profile names, in place of the image's.
    pub fn user(&self) -> Option<&str> {
        self.create
            .user
            .as_deref()
            .or(self.profile.0.user.as_deref())
            .filter(|user| !user.is_empty())
    }

    fn request(&self) -> ContainerCreateBody {
        let (mut body, create) = (self.profile.0.clone(), self.create.clone());
        limits::tighten(&mut body, &create);
        body.image = Some(create.image);
        body.entrypoint = create.entrypoint.or(body.entrypoint);
        body.cmd = create.command.or(body.cmd);
        body.user = create.user.or(body.user);
        body.working_dir = create.workdir.or(body.working_dir);
        if create.idle {
            (body.entrypoint, body.cmd) =
                (Some(vec![GUEST_PATH.to_owned()]), Some(vec!["idle".to_owned()]));
            // As the first process, it is safe from every signal that is sent inside.
            body.host_config.get_or_insert_default().init = Some(false);
            // The image's own are meant for the program that does not run.
            body.stop_signal = Some("SIGTERM".to_owned());
            body.healthcheck = Some(HealthConfig {
                test: Some(vec!["NONE".to_owned()]),
                ..HealthConfig::default()
            });
        }

        let env = body.env.get_or_insert_default();
        env.retain(|entry| !create.env.contains_key(entry.split('=').next().unwrap_or_default()));
        env.extend(create.env.iter().map(|(name, value)| format!("{name}={value}")));

        // The operator's labels may drive policy elsewhere, so they win over the job's.
        let operators = body.labels.take().unwrap_or_default();
        body.labels = Some(
            create.labels.into_iter().chain(operators).chain(self.own_labels.clone()).collect(),
        );

        let host = body.host_config.get_or_insert_default();
        let inherited = self.inherits.iter().map(|(_, path)| path);
        let paths = self.volumes.iter().map(|volume| &volume.dest).chain(inherited);
        for path in paths.filter(|path| is_unseen(path)) {
            host.tmpfs.get_or_insert_default().insert(path.clone(), "ro".to_owned());
        }
        if let Some((id, _)) = &self.inherits {
            host.volumes_from.get_or_insert_default().push(format!("{id}:ro"));
        }
        let mounts = host.mounts.get_or_insert_default();
        mounts.extend(self.volumes.iter().map(VolumeMount::request));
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

impl Docker {
    pub(super) async fn create_with_defaults(
        &self,
        spec: &ContainerSpec,
    ) -> Result<String, EngineError> {
        let (make, mut body) = (self.make().await?, spec.request());
        let host = body.host_config.get_or_insert_default();
        host.pids_limit.get_or_insert(DEFAULT_PROCESS_LIMIT);
        // An init reaps only as the first process of a namespace. Docker would miss its program
        // only at the start.
        let has_own_pids = matches!(host.pid_mode.as_deref(), None | Some("" | "private"));
        if host.init.is_some() || !has_own_pids || (make.is_docker && !make.has_docker_init) {
            return self.request(&spec.name, body).await;
        }
        let mut with_init = body.clone();
        with_init.host_config.get_or_insert_default().init = Some(true);
        match self.request(&spec.name, with_init).await {
            Err(error) if error.reason() == Some(&Reason::NoInit) => {
                self.request(&spec.name, body).await
            }
            created => created,
        }
    }

    pub async fn create_helper(&self, spec: &HelperSpec<'_>) -> Result<String, EngineError> {
        self.request(&spec.name, spec.request()).await
    }

    async fn request(&self, name: &str, body: ContainerCreateBody) -> Result<String, EngineError> {
        let options = CreateContainerOptions { name: Some(name.to_owned()), ..Default::default() };
        Ok(self.client().await?.create_container(Some(options), body).await?.id)
    }

    /// `None` if it has to be pulled first.
    pub async fn image(&self, name: &str) -> Result<Option<Image>, EngineError> {
        let found = unless_missing(self.client().await?.inspect_image(name).await)?;
        let clean =
            |path: &String| PathBuf::from_iter(Path::new(path)).to_string_lossy().into_owned();
        Ok(found.map(|found| Image {
            id: found.id.unwrap_or_default(),
            volumes: found
                .config
                .iter()
                .flat_map(|config| config.volumes.iter().flatten())
                .filter(|path| path.starts_with('/'))
                .map(clean)
                .collect(),
        }))
    }

    /// Whether the engine can make a bind mount read-only together with the mounts below it.
    pub async fn has_recursive_read_only_mounts(&self) -> Result<bool, EngineError> {
        // Podman claims an API version without obeying all of its options.
        Ok(self.make().await?.is_docker
            && self.client().await?.client_version().minor_version >= 44)
    }

    /// A path of a mount that this engine would not take as plain text. Podman joins a mount's
    /// fields with commas and parses them again, so such a path could name another source.
    pub async fn misread_path<'s>(
        &self,
        spec: &'s ContainerSpec,
    ) -> Result<Option<&'s String>, EngineError> {
        let binds = spec.binds.iter().flat_map(|bind| [&bind.host_path, &bind.dest]);
        let mut paths = binds.chain(spec.volumes.iter().map(|volume| &volume.dest));
        match paths.find(|path| path.contains([',', '"', '\n', '\r'])) {
            Some(path) if !self.make().await?.is_docker => Ok(Some(path)),
            _ => Ok(None),
        }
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
        let profile = Profile::parse(json).unwrap();
        let spec = ContainerSpec { profile, ..ContainerSpec::plain("box", &create) };
        let request = spec.request();
        assert_eq!(request.env.unwrap(), ["B=kept", "A=new"]);
        assert_eq!(request.labels.unwrap()["tier"], "operator");
    }
}
