//! Helpers: containers through which the engine's API reaches a volume, or a sandbox's files.

use bollard::{
    container::LogOutput,
    models::{ContainerCreateBody, HealthConfig, HostConfig, HostConfigLogConfig},
    query_parameters::{AttachContainerOptions, StartContainerOptions},
};
use futures_util::{StreamExt, stream::BoxStream};

use super::{Container, Docker, EngineError, GUEST_PATH, Image, Labels, Output, VolumeMount};

pub struct HelperSpec<'a> {
    pub name: String,
    pub labels: Labels,
    pub image: &'a Image,
    /// Where it has an anonymous volume, which another container can take over.
    pub anonymous_volume: Option<String>,
    pub volumes: Vec<VolumeMount>,
    /// Without this, it never runs. With it, it runs the guest with these words, among the
    /// processes of that container, all of whose files it may read.
    pub reads: Option<(&'a Container, Vec<String>)>,
}

impl HelperSpec<'_> {
    fn request(&self) -> ContainerCreateBody {
        let words = |words: &[&str]| Some(words.iter().map(|&word| word.to_owned()).collect());
        let host = HostConfig {
            network_mode: Some("none".to_owned()),
            mounts: Some(self.volumes.iter().map(VolumeMount::request).collect()),
            // This keeps the engine from making the image's own volumes, which would be taken over too.
            tmpfs: Some(
                self.image.volumes.iter().map(|path| (path.clone(), String::new())).collect(),
            ),
            ..HostConfig::default()
        };
        let body = ContainerCreateBody {
            image: Some(self.image.id.clone()),
            // The engine wants a command, even if none is run.
            entrypoint: words(&["/never-run"]),
            labels: Some(self.labels.clone()),
            // With `Mounts`, the engine would not notice that a second container uses the volume.
            volumes: Some(self.anonymous_volume.iter().cloned().collect()),
            ..ContainerCreateBody::default()
        };
        let Some((container, arguments)) = &self.reads else {
            return ContainerCreateBody { host_config: Some(host), ..body };
        };
        ContainerCreateBody {
            entrypoint: words(&[GUEST_PATH]),
            cmd: Some(arguments.clone()),
            user: Some("0:0".to_owned()),
            working_dir: Some("/".to_owned()),
            // Nothing of the image's may run with these rights.
            healthcheck: Some(HealthConfig { test: words(&["NONE"]), ..HealthConfig::default() }),
            // The engine would take a while to set up a network, even one that leads nowhere.
            network_disabled: Some(true),
            host_config: Some(HostConfig {
                // Podman starts nothing that depends on a paused container.
                pid_mode: Some(match container.is_podmans() {
                    true => format!("ns:/proc/{}/ns/pid", container.pid),
                    false => format!("container:{}", container.id),
                }),
                userns_mode: container.user_namespace.clone(),
                runtime: Some(container.runtime.clone()).filter(|_| !container.is_podmans()),
                init: Some(false),
                readonly_rootfs: Some(true),
                cap_drop: words(&["ALL"]),
                cap_add: words(&["DAC_OVERRIDE", "SYS_CHROOT", "SYS_PTRACE"]),
                // Under its own profile or label, it could not look at a privileged container.
                security_opt: words(&["no-new-privileges", "apparmor=unconfined", "label=disable"]),
                log_config: Some(HostConfigLogConfig {
                    typ: Some("none".to_owned()),
                    config: None,
                }),
                ..host
            }),
            ..body
        }
    }
}

impl Docker {
    pub async fn create_helper(&self, spec: &HelperSpec<'_>) -> Result<String, EngineError> {
        self.request(&spec.name, spec.request()).await
    }

    /// Starts a helper that has something to run, and gives all that it prints.
    pub async fn run_helper(
        &self,
        id: &str,
    ) -> Result<BoxStream<'static, Result<Output, EngineError>>, EngineError> {
        let client = self.client().await?;
        let options = AttachContainerOptions {
            stream: true,
            stdout: true,
            stderr: true,
            ..Default::default()
        };
        let attached = client.attach_container(id, Some(options)).await?;
        client.start_container(id, None::<StartContainerOptions>).await?;
        Ok(attached.output.map(|frame| Ok(Output::from(frame?))).boxed())
    }
}

impl From<LogOutput> for Output {
    fn from(frame: LogOutput) -> Self {
        match frame {
            LogOutput::StdErr { message } => Self::Stderr(message),
            other => Self::Stdout(other.into_bytes()),
        }
    }
}
