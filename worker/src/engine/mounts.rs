//! The file systems that are mounted in a container.

use std::path::PathBuf;

use bollard::models::{HostConfig, MountPoint};

use super::{Docker, EngineError, GUEST_DIRECTORY, GUEST_VOLUME_PREFIX, volumes::is_unseen};

#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    /// The path as configured, so it may pass through symlinks.
    pub path: String,
    pub kind: MountKind,
    pub is_writable: bool,
    /// The name of a volume of the `local` driver, whose options may change its kind.
    pub local_volume: Option<String>,
    /// Whether it is a volume that goes with its container.
    pub is_anonymous: bool,
    /// Where its content lies on the engine's host, if anywhere.
    pub host_path: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MountKind {
    /// The root file system, or a volume.
    Storage,
    Bind,
    /// A file system in memory, which exists only while the container runs.
    Tmpfs,
    /// What the engine puts into every container as it starts.
    Provided,
}

impl Mount {
    pub fn new(path: impl Into<String>, kind: MountKind, is_writable: bool) -> Self {
        Self {
            path: path.into(),
            kind,
            is_writable,
            local_volume: None,
            is_anonymous: false,
            host_path: None,
        }
    }

    /// Whether other containers may see it too.
    pub fn may_be_shared(&self) -> bool {
        let is_own_volume = self.is_anonymous && self.local_volume.is_some();
        self.path != "/" && self.kind != MountKind::Tmpfs && !is_own_volume
    }

    pub(super) fn is_unseen(&self) -> bool {
        self.kind != MountKind::Bind && is_unseen(&self.path)
    }

    pub(super) fn holds_guest(&self) -> bool {
        let is_guests =
            self.local_volume.as_ref().is_some_and(|name| name.starts_with(GUEST_VOLUME_PREFIX));
        is_guests && self.path == GUEST_DIRECTORY && !self.is_writable
    }

    /// `--tmpfs` shows only in the host configuration, `--mount type=tmpfs` only among the mounts.
    pub(super) fn all_of(points: Vec<MountPoint>, host: &HostConfig) -> Vec<Self> {
        let listed = points.into_iter().map(|point| Self {
            path: point.destination.unwrap_or_default(),
            kind: match point.typ.as_deref() {
                Some("bind") => MountKind::Bind,
                Some("tmpfs") => MountKind::Tmpfs,
                _ => MountKind::Storage,
            },
            is_writable: point.rw != Some(false),
            // The engine names such a volume with 64 hex digits.
            is_anonymous: point.name.as_ref().is_some_and(|name| {
                name.len() == 64 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
            }),
            // A plugin's options mean what the plugin likes, and bollard cannot parse its status.
            local_volume: point.name.filter(|_| point.driver.as_deref() == Some("local")),
            host_path: point.source.filter(|path| path.starts_with('/')).map(PathBuf::from),
        });
        let tmpfs = host.tmpfs.iter().flatten().map(|(path, options)| {
            Self::new(path, MountKind::Tmpfs, !options.split(',').any(|option| option == "ro"))
        });
        listed.chain(tmpfs).collect()
    }
}

impl Docker {
    /// A local volume may really be a directory of the host, or lie in memory. The engine can
    /// write to one in memory only while a container runs on it.
    pub async fn refine_mount(
        &self,
        mut mount: Mount,
        is_in_use: bool,
    ) -> Result<Mount, EngineError> {
        let Some(volume) = &mount.local_volume else { return Ok(mount) };
        let options = self.volume(volume).await?.map(|found| found.options).unwrap_or_default();
        let has = |key: &str, words: &[&str]| {
            options.get(key).is_some_and(|list| list.split(',').any(|each| words.contains(&each)))
        };
        if has("o", &["bind", "rbind"]) {
            mount.kind = MountKind::Bind;
            mount.host_path = options.get("device").map(PathBuf::from);
        } else if has("type", &["tmpfs", "ramfs", "hugetlbfs"]) && !is_in_use {
            mount.kind = MountKind::Tmpfs;
        }
        Ok(mount)
    }
}
