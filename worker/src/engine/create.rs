//! Creating a container from an operator's profile and a job's `create`.

use std::collections::HashMap;

use bollard::{
    models::{ContainerCreateBody, HealthConfig, Mount, MountBindOptions, MountType},
    query_parameters::{AttachContainerOptions, CreateContainerOptions},
};
use longshore_messages::Create;

use super::{
    Container, Docker, EngineError, GUEST_PATH, Profile, Reason, VolumeMount,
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
    pub image: String,
    pub profile: Profile,
    pub create: Create,
    pub own_labels: HashMap<String, String>,
    pub binds: Vec<Bind>,
    pub volumes: Vec<VolumeMount>,
    /// Where it has anonymous volumes that the engine fills from the image.
    pub filled_volumes: Vec<String>,
    /// A container whose volume it takes over, and that volume's path below [`super::UNSEEN`].
    pub inherits: Option<(String, String)>,
}

impl ContainerSpec {
    /// One with no profile, no labels of ours and no mounts.
    pub fn plain(name: &str, create: &Create) -> Self {
        Self {
            name: name.to_owned(),
            profile: Profile::default(),
            image: create.image.clone().unwrap_or_default(),
            filled_volumes: Vec::new(),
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
        let is_idle = create.is_idle();
        body.image = Some(self.image.clone());
        body.entrypoint = create.entrypoint.or(body.entrypoint);
        body.cmd = create.command.or(body.cmd);
        body.user = create.user.or(body.user);
        body.working_dir = create.workdir.or(body.working_dir);
        if is_idle {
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

        body.volumes.get_or_insert_default().extend(self.filled_volumes.iter().cloned());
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
        for mount in mounts.iter_mut().filter(|mount| mount.source.is_none()) {
            if mount.target.as_ref().is_some_and(|path| self.filled_volumes.contains(path)) {
                mount.volume_options.iter_mut().for_each(|options| options.no_copy = None);
            }
        }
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
        if !make.is_docker {
            host.mounts.iter_mut().flatten().for_each(tell_podman_not_to_copy);
        }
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

    pub(super) async fn request(
        &self,
        name: &str,
        body: ContainerCreateBody,
    ) -> Result<String, EngineError> {
        let options = CreateContainerOptions { name: Some(name.to_owned()), ..Default::default() };
        Ok(self.client().await?.create_container(Some(options), body).await?.id)
    }

    /// Podman gives a new volume the owner and the mode of the image's directory when it first sets a
    /// container up. An attach makes it do so now, rather than over what has been copied by the start.
    pub async fn set_up_volumes(&self, container: &Container) -> Result<(), EngineError> {
        if !container.is_podmans() {
            return Ok(());
        }
        let options = AttachContainerOptions { stream: true, stdout: true, ..Default::default() };
        let attached = self.client().await?.attach_container(&container.id, Some(options)).await;
        match attached.map_err(EngineError::from) {
            // The volumes come first. What fails after them may lack only the tree, or fails at the start too.
            Ok(_) | Err(EngineError::Refused(_)) => Ok(()),
            Err(error) => Err(error),
        }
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

/// Podman ignores `NoCopy`, and would fill the volume from the image. It has no use for
/// `Consistency` either, but reads what follows a comma there as further options.
fn tell_podman_not_to_copy(mount: &mut Mount) {
    let options = mount.volume_options.as_ref().filter(|_| mount.source.is_none());
    if options.is_some_and(|options| options.no_copy == Some(true)) {
        mount.consistency = Some("default,volume-opt=nocopy=true".to_owned());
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
