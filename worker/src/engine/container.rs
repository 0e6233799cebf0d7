//! What an import needs to know about a container.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use bollard::{
    models::{
        ContainerConfig, ContainerInspectResponse, ContainerStateStatusEnum, NetworkSettings,
    },
    query_parameters::{InspectContainerOptions, ListContainersOptions},
};
use longshore_messages::{ContainerRef, Endpoints, PublishedPort};

use super::{
    Docker, EngineError, GUEST_PATH, Mount, Reason, capabilities, states::in_dockers_words,
    usage::ResourceLimits,
};

const MIN_ID_DIGITS: usize = 12;
/// Podman gives this as the runtime of every container.
const PODMAN_RUNTIME: &str = "oci";

#[derive(Clone, Debug, Default)]
pub struct Container {
    pub id: String,
    pub name: String,
    pub image_id: String,
    /// The user as configured: empty for root, else `USER[:GROUP]` by name or number.
    pub user: String,
    pub(super) labels: HashMap<String, String>,
    pub state: State,
    /// The number of its main process on the engine's host, or 0.
    pub pid: u32,
    /// When it was last started, in the engine's words. A restart changes it.
    pub(super) started_at: String,
    pub was_never_started: bool,
    /// How its main process ended, if it has run and is stopped now.
    pub exit_code: Option<i64>,
    pub endpoints: Endpoints,
    pub has_read_only_root: bool,
    /// Whether its root may give files away, and write to and change other users' files.
    pub root_has_file_capabilities: bool,
    /// Whether its processes may mount file systems.
    pub can_mount: bool,
    /// Whether the engine runs an init of its own as the first process.
    pub has_init: bool,
    pub entrypoint: Vec<String>,
    /// The entrypoint, followed by its arguments.
    command: Vec<String>,
    /// The paths at which its main program may be found.
    pub program_paths: Vec<String>,
    /// Whether the kernel ended its main process for want of memory.
    pub ran_out_of_memory: bool,
    /// The directories on the engine's host that hold its root file system, if the engine says.
    pub root_directories: Vec<PathBuf>,
    pub workdir: String,
    /// The volume that holds its guest. That is not among the `mounts`.
    pub guest_volume: Option<String>,
    pub mounts: Vec<Mount>,
    /// What it has below [`super::UNSEEN`].
    pub unseen_mounts: Vec<Mount>,
    /// The commands that were started in it through exec, and that the engine still lists.
    pub exec_ids: Vec<String>,
    pub(super) limits: ResourceLimits,
    pub(super) runtime: String,
    pub(super) user_namespace: Option<String>,
    /// Whether its first process is the first of a PID namespace.
    pub has_own_pids: bool,
    /// Where an overlay driver keeps the container's changes to its image, on the engine's host.
    pub upper_directory: Option<PathBuf>,
}

/// A container as the engine lists it.
pub struct Listed {
    pub name: String,
    pub created_at: SystemTime,
    pub labels: HashMap<String, String>,
    /// In the engine's word, such as `running` or `exited`.
    pub state: String,
}

impl Listed {
    /// Whether it has run, and is stopped now.
    pub fn has_exited(&self) -> bool {
        matches!(self.state.as_str(), "exited" | "dead" | "restarting")
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    Running,
    Paused,
    /// It has exited, or was never started.
    #[default]
    Stopped,
}

/// What the container's user may do to other users' files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Privilege {
    Root,
    RootWithoutCapabilities,
    User,
}

impl Docker {
    pub(super) async fn find(&self, name_or_id: &str) -> Result<Option<Container>, EngineError> {
        let client = self.client().await?;
        let answer = client.inspect_container(name_or_id, None::<InspectContainerOptions>).await;
        let found = match in_dockers_words(answer)
            .map_err(|error| EngineError::read_with(error, Reason::of_inspect))
        {
            Err(error)
                if matches!(error.reason(), Some(Reason::NotFound | Reason::AmbiguousId)) =>
            {
                return Ok(None);
            }
            found => Container::from(found?),
        };
        Ok(Some(found).filter(|found| found.answers_to(name_or_id)))
    }

    /// The containers that have all these labels, each given as `KEY` or `KEY=VALUE`.
    pub async fn list_labelled(
        &self,
        labels: &[String],
    ) -> Result<BTreeMap<String, Listed>, EngineError> {
        let filters = (!labels.is_empty()).then(|| [("label".to_owned(), labels.to_vec())].into());
        let options = ListContainersOptions { all: true, filters, ..Default::default() };
        let listed = in_dockers_words(self.client().await?.list_containers(Some(options)).await)?;
        let by_id = listed.into_iter().map(|each| {
            let state = each.state.map(|state| state.to_string()).unwrap_or_default();
            let name = each.names.into_iter().flatten().next().unwrap_or_default();
            let age =
                Duration::from_secs(each.created.unwrap_or(0).unsigned_abs().min(u32::MAX.into()));
            let listed = Listed {
                name: name.trim_start_matches('/').to_owned(),
                created_at: SystemTime::UNIX_EPOCH + age,
                labels: each.labels.unwrap_or_default(),
                state,
            };
            (each.id.unwrap_or_default(), listed)
        });
        Ok(by_id.collect())
    }

    /// Whether the container runs on a kernel of its own, as under gVisor or Kata, which does not
    /// notice what the engine writes into its file system.
    pub async fn has_own_kernel(&self, container: &Container) -> Result<bool, EngineError> {
        Ok(container.state != State::Stopped && self.gets_own_kernel(container).await?)
    }

    /// Whether it has one whenever it runs.
    pub async fn gets_own_kernel(&self, container: &Container) -> Result<bool, EngineError> {
        let is_sandboxing =
            |text: &str| ["runsc", "gvisor", "kata"].iter().any(|name| text.contains(name));
        let runtime = container.runtime.as_str();
        if container.has_plain_runtime() {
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

impl Container {
    /// The engine would take `db` for the start of an id.
    pub(super) fn answers_to(&self, name_or_id: &str) -> bool {
        self.name == name_or_id
            || (name_or_id.len() >= MIN_ID_DIGITS && self.id.starts_with(name_or_id))
    }

    pub fn reference(&self) -> ContainerRef {
        ContainerRef::new(&self.id, &self.name)
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    /// Whether this very process runs in it. The engine names a container's host after its id.
    pub fn holds_this_process(&self) -> bool {
        let system = rustix::system::uname();
        let host = system.nodename().to_string_lossy();
        host.len() >= MIN_ID_DIGITS && self.id.starts_with(&*host)
    }

    /// Whether its main program has this name, also as the first argument of busybox.
    pub fn runs(&self, program: &str) -> bool {
        let mut names = self.command.iter().map(|word| word.rsplit('/').next().unwrap_or_default());
        names.find(|name| *name != "busybox") == Some(program)
    }

    pub fn is_idle(&self) -> bool {
        self.command.first().is_some_and(|program| program == GUEST_PATH)
    }

    pub fn has_running_guest(&self) -> bool {
        self.guest_volume.is_some() && self.state == State::Running
    }

    pub fn is_podmans(&self) -> bool {
        self.runtime == PODMAN_RUNTIME
    }

    /// Podman mounts nothing for a stopped container. It unpacks a whole upload on the file system
    /// of the upload's directory, where a volume would later hide some of it.
    pub fn do_uploads_cross_mounts(&self) -> bool {
        self.state != State::Stopped || !self.is_podmans()
    }

    /// Whether its runtime is known by name to use the host's kernel.
    pub fn has_plain_runtime(&self) -> bool {
        matches!(&*self.runtime, "" | PODMAN_RUNTIME | "runc" | "crun" | "io.containerd.runc.v2")
    }

    /// This goes by the configured name, so root under another name counts as a plain user.
    pub fn privilege(&self) -> Privilege {
        match (self.user.split(':').next(), self.root_has_file_capabilities) {
            (Some("" | "0" | "root"), true) => Privilege::Root,
            (Some("" | "0" | "root"), false) => Privilege::RootWithoutCapabilities,
            _ => Privilege::User,
        }
    }

    /// Whether it has been started, stopped or restarted since it was seen as `earlier`.
    pub fn has_changed_since(&self, earlier: &Self) -> bool {
        let is_stopped = |container: &Self| container.state == State::Stopped;
        self.started_at != earlier.started_at || is_stopped(self) != is_stopped(earlier)
    }

    /// Whether a file directly in `/etc` is sure to be the image's own. Only a process that may
    /// read the engine's storage can tell.
    pub fn has_unchanged_etc_file(&self, name: &str) -> bool {
        let Some(upper) = self.upper_directory.as_ref().filter(|upper| upper.is_dir()) else {
            return false;
        };
        let is_absent = |path: PathBuf| {
            path.symlink_metadata().is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
        };
        let etc = upper.join("etc");
        !etc.is_symlink() && is_absent(etc.join(name))
    }
}

impl From<ContainerInspectResponse> for Container {
    fn from(inspected: ContainerInspectResponse) -> Self {
        let config = inspected.config.unwrap_or_default();
        let state = inspected.state.unwrap_or_default();
        let host = inspected.host_config.unwrap_or_default();
        let was_never_started = state.status == Some(ContainerStateStatusEnum::CREATED);
        // Between the runs of a restart policy, Docker calls a container running.
        let is_running = state.running == Some(true) && state.restarting != Some(true);
        let network = inspected.network_settings.filter(|_| is_running);
        let mounts = Mount::all_of(inspected.mounts.unwrap_or_default(), &host).into_iter();
        let (guest, mounts): (Vec<_>, Vec<_>) = mounts.partition(Mount::holds_guest);
        let (unseen_mounts, mounts) = mounts.into_iter().partition(Mount::is_unseen);
        let storage = inspected.graph_driver.map(|driver| driver.data).unwrap_or_default();
        let directory = |name| storage.get(name).map(PathBuf::from);
        Self {
            program_paths: program_paths(&config),
            workdir: config
                .working_dir
                .clone()
                .filter(|path| !path.is_empty())
                .unwrap_or("/".to_owned()),
            guest_volume: guest.into_iter().find_map(|mount| mount.local_volume),
            command: config.entrypoint.iter().chain(&config.cmd).flatten().cloned().collect(),
            entrypoint: config.entrypoint.unwrap_or_default(),
            ran_out_of_memory: state.oom_killed == Some(true),
            can_mount: capabilities::allow_mounts(&host),
            has_init: host.init == Some(true),
            root_directories: ["MergedDir", "UpperDir"].into_iter().filter_map(directory).collect(),
            id: inspected.id.unwrap_or_default(),
            name: inspected.name.unwrap_or_default().trim_start_matches('/').to_owned(),
            image_id: inspected.image.unwrap_or_default(),
            user: config.user.unwrap_or_default(),
            labels: config.labels.unwrap_or_default(),
            state: match (state.running, state.paused) {
                (_, Some(true)) => State::Paused,
                (Some(true), _) => State::Running,
                _ => State::Stopped,
            },
            pid: state.pid.and_then(|pid| pid.try_into().ok()).unwrap_or(0),
            started_at: state.started_at.unwrap_or_default(),
            was_never_started,
            exit_code: state
                .exit_code
                .filter(|_| !is_running && !was_never_started && state.paused != Some(true)),
            endpoints: network.map(endpoints).unwrap_or_default(),
            has_read_only_root: host.readonly_rootfs == Some(true),
            root_has_file_capabilities: capabilities::allow_root_all_files(&host),
            mounts,
            unseen_mounts,
            exec_ids: inspected.exec_ids.unwrap_or_default(),
            limits: ResourceLimits::from(&host),
            upper_directory: directory("UpperDir"),
            has_own_pids: matches!(host.pid_mode.as_deref(), None | Some("" | "private")),
            user_namespace: host.userns_mode,
            runtime: host.runtime.unwrap_or_default(),
        }
    }
}

fn endpoints(settings: NetworkSettings) -> Endpoints {
    let mut endpoints = Endpoints::default();
    for (name, network) in settings.networks.unwrap_or_default() {
        let mut addresses = network.ip_address.into_iter().chain(network.global_ipv6_address);
        endpoints.addresses.extend(addresses.find(|ip| !ip.is_empty()).map(|ip| (name, ip)));
    }
    for (port, bindings) in settings.ports.unwrap_or_default() {
        for binding in bindings.into_iter().flatten() {
            let Some(Ok(host_port)) = binding.host_port.map(|port| port.parse()) else { continue };
            // Podman leaves the address empty for a port on all interfaces.
            let host_ip = binding.host_ip.filter(|ip| !ip.is_empty()).unwrap_or("0.0.0.0".into());
            let published = endpoints.ports.entry(port.clone()).or_default();
            published.push(PublishedPort::new(host_ip, host_port));
        }
    }
    endpoints
}

/// This is how the runtime looks for the program, and it has this `PATH` if the image sets none.
fn program_paths(config: &ContainerConfig) -> Vec<String> {
    const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
    let Some(program) = config.entrypoint.iter().chain(&config.cmd).flatten().next() else {
        return Vec::new();
    };
    let path = config.env.iter().flatten().rev().find_map(|entry| entry.strip_prefix("PATH="));
    let directories = if program.contains('/') { "" } else { path.unwrap_or(PATH) };
    let workdir = Path::new("/").join(config.working_dir.as_deref().unwrap_or_default());
    let within = |directory| workdir.join(directory).join(program).to_string_lossy().into_owned();
    directories.split(':').map(within).collect()
}
