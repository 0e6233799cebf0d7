//! What an import needs to know about a container.

use std::collections::HashMap;

use bollard::{
    models::{ContainerInspectResponse, ContainerStateStatusEnum, HostConfig, MountPoint},
    query_parameters::{InspectContainerOptions, ListContainersOptions},
};
use longshore_messages::ContainerRef;

use super::{Engine, EngineError, error::unless_missing};

const MIN_ID_DIGITS: usize = 12;

#[derive(Clone, Debug)]
pub struct Container {
    pub id: String,
    pub name: String,
    pub image_id: String,
    /// As configured: empty for root, else `USER[:GROUP]` by name or number.
    pub user: String,
    pub labels: HashMap<String, String>,
    pub is_running: bool,
    pub is_paused: bool,
    pub was_never_started: bool,
    pub has_read_only_root: bool,
    /// Whether its root may give files away, and write to and change other users' files.
    pub root_rules_files: bool,
    pub mounts: Vec<Mount>,
    runtime: String,
}

#[derive(Clone, Debug)]
pub struct Mount {
    /// As configured, so it may pass through symlinks.
    pub path: String,
    pub kind: MountKind,
    pub is_writable: bool,
    pub volume: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MountKind {
    /// The root file system, or a volume.
    Storage,
    Bind,
    Tmpfs,
    /// What the engine puts into every container as it starts.
    Provided,
}

impl Engine {
    /// The container with exactly this name, or whose id begins with these 12 or more digits.
    pub async fn inspect(&self, name_or_id: &str) -> Result<Option<Container>, EngineError> {
        let answer = self
            .client()
            .await?
            .inspect_container(name_or_id, None::<InspectContainerOptions>)
            .await;
        let found = match unless_missing(answer) {
            // Several ids begin like this, and no container has it as its name.
            Err(EngineError::Refused { message, .. }) if is_ambiguity(&message) => None,
            found => found?.map(Container::from),
        };
        // The engine would take `db` for the start of an id.
        let is_meant = |found: &Container| {
            found.name == name_or_id
                || (name_or_id.len() >= MIN_ID_DIGITS && found.id.starts_with(name_or_id))
        };
        Ok(found.filter(is_meant))
    }

    /// The labels of every container that carries `label`, given as `KEY=VALUE`.
    pub async fn labels_of_containers_with(
        &self,
        label: String,
    ) -> Result<Vec<HashMap<String, String>>, EngineError> {
        let filters = Some(HashMap::from([("label".to_owned(), vec![label])]));
        let options = ListContainersOptions { all: true, filters, ..Default::default() };
        let listed = self.client().await?.list_containers(Some(options)).await?;
        Ok(listed.into_iter().filter_map(|container| container.labels).collect())
    }

    /// A volume may really be a directory of the host, or a tmpfs. The engine reaches the latter
    /// only while a container runs on it.
    pub async fn kind_of_volume(
        &self,
        volume: &str,
        is_in_use: bool,
    ) -> Result<MountKind, EngineError> {
        let found = unless_missing(self.client().await?.inspect_volume(volume).await)?;
        let options = found.map(|found| found.options).unwrap_or_default();
        let has = |key: &str, word: &str| {
            options.get(key).is_some_and(|list| list.split(',').any(|each| each == word))
        };
        Ok(if has("o", "bind") || has("o", "rbind") {
            MountKind::Bind
        } else if has("type", "tmpfs") && !is_in_use {
            MountKind::Tmpfs
        } else {
            MountKind::Storage
        })
    }

    /// Whether the container runs on a kernel of its own, as under gVisor or Kata, which does not
    /// notice what the engine writes into its file system.
    pub async fn has_own_kernel(&self, container: &Container) -> Result<bool, EngineError> {
        let is_sandboxing =
            |text: &str| ["runsc", "gvisor", "kata"].iter().any(|name| text.contains(name));
        let runtime = container.runtime.as_str();
        if !container.is_running
            || matches!(runtime, "" | "oci" | "runc" | "crun" | "io.containerd.runc.v2")
        {
            return Ok(false);
        }
        if is_sandboxing(runtime) {
            return Ok(true);
        }
        // A runtime can be registered under any name. One without a path is a containerd shim,
        // of which we know too little to trust the archive endpoint.
        let mut runtimes = self.client().await?.info().await?.runtimes.unwrap_or_default();
        let path = runtimes.remove(runtime).and_then(|runtime| runtime.path);
        Ok(path.is_none_or(|path| path.is_empty() || is_sandboxing(&path)))
    }
}

fn is_ambiguity(message: &str) -> bool {
    let message = message.to_lowercase();
    message.contains("multiple ids") || message.contains("more than one result")
}

impl Container {
    pub fn reference(&self) -> ContainerRef {
        ContainerRef::new(&self.id, &self.name)
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }
}

impl From<ContainerInspectResponse> for Container {
    fn from(inspected: ContainerInspectResponse) -> Self {
        let config = inspected.config.unwrap_or_default();
        let state = inspected.state.unwrap_or_default();
        let host = inspected.host_config.unwrap_or_default();
        Self {
            id: inspected.id.unwrap_or_default(),
            name: inspected.name.unwrap_or_default().trim_start_matches('/').to_owned(),
            image_id: inspected.image.unwrap_or_default(),
            user: config.user.unwrap_or_default(),
            labels: config.labels.unwrap_or_default(),
            is_running: state.running == Some(true) || state.paused == Some(true),
            is_paused: state.paused == Some(true),
            was_never_started: state.status == Some(ContainerStateStatusEnum::CREATED),
            has_read_only_root: host.readonly_rootfs == Some(true),
            root_rules_files: root_rules_files(&host),
            mounts: mounts(inspected.mounts.unwrap_or_default(), &host),
            runtime: host.runtime.unwrap_or_default(),
        }
    }
}

fn root_rules_files(host: &HostConfig) -> bool {
    let names = |list: &Option<Vec<String>>, capability: &str| {
        list.iter()
            .flatten()
            .any(|listed| listed.to_uppercase().trim_start_matches("CAP_") == capability)
    };
    let has = |capability: &&str| {
        let (added, dropped) = (&host.cap_add, &host.cap_drop);
        names(added, capability)
            || !names(dropped, capability) && (names(added, "ALL") || !names(dropped, "ALL"))
    };
    host.privileged == Some(true) || ["CHOWN", "DAC_OVERRIDE", "FOWNER"].iter().all(has)
}

/// `--tmpfs` shows only in the host configuration, `--mount type=tmpfs` only among the mounts.
fn mounts(points: Vec<MountPoint>, host: &HostConfig) -> Vec<Mount> {
    let listed = points.into_iter().map(|point| Mount {
        path: point.destination.unwrap_or_default(),
        kind: match point.typ.as_deref() {
            Some("bind") => MountKind::Bind,
            Some("tmpfs") => MountKind::Tmpfs,
            _ => MountKind::Storage,
        },
        is_writable: point.rw != Some(false),
        volume: point.name.filter(|name| !name.is_empty()),
    });
    let tmpfs = host.tmpfs.iter().flatten().map(|(path, options)| Mount {
        path: path.clone(),
        kind: MountKind::Tmpfs,
        is_writable: !options.split(',').any(|option| option == "ro"),
        volume: None,
    });
    listed.chain(tmpfs).collect()
}
