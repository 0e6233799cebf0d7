//! A running container's file system, reached from the host through `/proc/PID/root`.
//!
//! The container is hostile, and this process is privileged. These rules keep that safe:
//!
//! 1. The process is proven to be the container's, and its root to be the container's (`process`).
//! 2. The kernel resolves every path inside that root. No path is checked first and used later:
//!    each call starts from a descriptor.
//! 3. A directory is written only if it lies on a mount that the job may write (`mounts`).
//! 4. Nothing that is there already is opened for writing, or changed by its name (`directory`).
//!
//! Every call here blocks.
//!
//! | The danger | The defence |
//! |---|---|
//! | The engine's process number names another process | It must be in the container's control group, and is then held by a descriptor. |
//! | The process has another root | That must be the top of its own mounts, and not the host's. |
//! | A FIFO, a device or a hard link lies in the way, or is `/etc/passwd` | It is never opened. |
//! | A bind mount is moved into the tree's way | A mount is known by the directory that is mounted, not by where it is. |
//! | Deleting a mount point from outside would remove the mount | Each name is checked for a mount first. |
//! | A process with a user namespace rearranges its mounts | With a bind mount and no `--allow-host-writes`, it gets another transport. |
//!
//! A privileged container is root on the host, and nothing here holds it back.

mod directory;
mod error;
mod ids;
mod mounts;
mod process;
mod sys;
mod table;

use std::{
    fs::File,
    io::{self, Read},
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
};

use longshore_messages::Owner;
use rustix::{
    fs::{FileType, Mode, OFlags},
    io::Errno,
};

pub use self::{
    directory::{Attributes, Directory, NewFile, Removal},
    error::{NoAccess, WriteError},
    table::{MountTable, Place},
};
use self::{
    ids::IdMaps,
    mounts::{LiveMount, Rules},
    process::Process,
    sys::{NAME_ONLY, Resolve},
};
use crate::engine::{Container, Mount, MountKind};

/// How often a path is resolved again when the kernel says that a rename raced with it.
const RESOLVE_TRIES: usize = 16;

pub struct Rootfs {
    root: OwnedFd,
    root_mount_id: u64,
    container_id: String,
    /// `None` for a volume that no container runs on.
    process: Option<Process>,
    mounts: Vec<LiveMount>,
    ids: IdMaps,
}

/// What is at a path in a container.
#[derive(Clone, Debug, PartialEq)]
pub enum Node {
    Directory { mode: u32 },
    Symlink(String),
    Other,
}

/// The ids of the mounts that a job may write.
#[derive(Clone, Debug, Default)]
pub struct WritableMounts(Vec<u64>);

/// Fails unless this process could write into a container that it can see.
pub fn check_this_process() -> Result<(), NoAccess> {
    sys::check(false)
}

impl Rootfs {
    /// A process that cannot be found gives [`NoAccess::Ended`], also if it is on another host.
    pub fn of_container(container: &Container) -> Result<Self, NoAccess> {
        let process = Process::of_container(container.pid, &container.id)?;
        let (mounts, ids) = (process.mounts()?, process.id_maps()?);
        if ids.are_remapped() {
            sys::check(true)?;
        }
        let root = process.root(&mounts)?;
        // An engine that remaps ids gives the root directory to the remapped root. If that belongs
        // to anyone else, the process has made the namespace itself, and its ids are not the container's.
        let remapped_root = ids.on_host(Owner { uid: 0, gid: 0 }).map(|root| root.uid);
        if ids.are_remapped() && remapped_root != Some(rustix::fs::fstat(&root)?.st_uid) {
            return Err(NoAccess::OtherRoot);
        }
        Ok(Self {
            root_mount_id: sys::identify(&root, "")?.mount_id,
            root,
            container_id: container.id.clone(),
            process: Some(process),
            mounts,
            ids,
        })
    }

    /// A volume that has just been made, and that no container runs on. Its name is random, so a
    /// directory at its path can be no other. `None` if there is none. It is also `None` if the
    /// directory is not root's, which means that the engine remaps ids.
    pub fn of_new_volume(engine_pid: i32, directory: &Path) -> Option<Self> {
        let flags = NAME_ONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        // Our own root would not do for a worker in a container, or with a read-only view of the host.
        let host =
            rustix::fs::open(format!("/proc/{engine_pid}/root"), flags, Mode::empty()).ok()?;
        let root = sys::open(host, directory, flags, Resolve::InRoot).ok()?;
        rustix::fs::fstat(&root).ok().filter(|stat| stat.st_uid == 0)?;
        Some(Self {
            root_mount_id: sys::identify(&root, "").ok()?.mount_id,
            root,
            container_id: String::new(),
            process: None,
            mounts: Vec::new(),
            ids: IdMaps::default(),
        })
    }

    pub fn root_mount(&self) -> WritableMounts {
        WritableMounts(vec![self.root_mount_id])
    }

    /// `None` if the container has no such ids.
    pub fn ids_on_host(&self, owner: Owner) -> Option<Owner> {
        self.ids.on_host(owner)
    }

    /// Once the process has ended, writes still work, but nobody may ever see them.
    pub fn is_alive(&self) -> bool {
        self.process.as_ref().is_none_or(Process::is_alive)
    }

    /// The mounts that a job may write. It fails unless they hold all the `wanted` paths. `listed`
    /// is what the engine says about the container's mounts.
    pub fn writable_mounts(
        &self,
        listed: &[Mount],
        may_write_to_host: bool,
        wanted: &[impl AsRef<Path>],
    ) -> Result<WritableMounts, NoAccess> {
        // In a user namespace of its own making, a sandbox could make a bind mount its root.
        let has_bind = listed.iter().any(|mount| mount.kind == MountKind::Bind);
        if has_bind && !may_write_to_host && self.ids.are_remapped() {
            return Err(NoAccess::UnprovenMount);
        }
        let mut ids = vec![self.root_mount_id];
        let holding: Vec<_> = wanted.iter().map(|path| self.mount_holding(path.as_ref())).collect();
        // The host's list is long, so it is read only for a job that needs more than the root.
        if let Some(process) =
            self.process.as_ref().filter(|_| holding.iter().any(|id| *id != ids[0]))
        {
            let on_host = &process.parent()?.mounts()?;
            let rules =
                Rules { container_id: &self.container_id, listed, on_host, may_write_to_host };
            ids.extend(self.mounts.iter().filter(|mount| rules.allow(mount)).map(|mount| mount.id));
        }
        let holds_all = holding.iter().all(|id| ids.contains(id));
        holds_all.then_some(WritableMounts(ids)).ok_or(NoAccess::UnprovenMount)
    }

    /// This serves the plan alone. Each directory is checked again when it is opened.
    fn mount_holding(&self, path: &Path) -> u64 {
        let holding = self.mounts.iter().filter(|mount| path.starts_with(&mount.point));
        let deepest = holding.max_by_key(|mount| mount.point.as_os_str().len());
        deepest.map_or(self.root_mount_id, |mount| mount.id)
    }

    /// What is at a path that has no symlink above it.
    pub fn look_at(&self, path: &Path) -> Result<Option<Node>, WriteError> {
        let found = sys::open(&self.root, path, NAME_ONLY | OFlags::NOFOLLOW, Resolve::Literally);
        let found = match found {
            Err(Errno::NOENT) => return Ok(None),
            found => found.map_err(|errno| WriteError::from(errno).of_known_directory())?,
        };
        let stat = crate::source::tree::Stat::from(rustix::fs::fstat(&found)?);
        Ok(Some(match stat.kind {
            FileType::Directory => Node::Directory { mode: stat.mode },
            FileType::Symlink => {
                let target = rustix::fs::readlinkat(&found, "", Vec::new())?;
                // A path that is not UTF-8 could be named neither in an event nor to the engine.
                Node::Symlink(target.into_string().map_err(|_| WriteError::Conflict)?)
            }
            _ => Node::Other,
        }))
    }

    /// The first `limit` bytes of a file, through any symlinks. `None` unless it is an ordinary file.
    pub fn read(&self, path: &str, limit: u64) -> io::Result<Option<Vec<u8>>> {
        let mut tries =
            std::iter::repeat_with(|| sys::open(&self.root, path, NAME_ONLY, Resolve::InRoot));
        let found =
            tries.by_ref().take(RESOLVE_TRIES).find(|found| !matches!(found, Err(Errno::AGAIN)));
        let found = match found.unwrap_or(Err(Errno::AGAIN)) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NAMETOOLONG) => {
                return Ok(None);
            }
            found => found?,
        };
        let identity = sys::identify(&found, "")?;
        let mount = self.mounts.iter().find(|mount| mount.id == identity.mount_id);
        if !identity.kind.is_file() || mount.is_none_or(LiveMount::is_the_kernels) {
            return Ok(None);
        }
        // This opens the very file that was checked, and does not wait for a lease on it.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(path_of(&found), flags, Mode::empty())?);
        let mut content = Vec::new();
        file.take(limit).read_to_end(&mut content)?;
        Ok(Some(content))
    }
}

/// A path that leads to the open file, whatever has become of its name.
fn path_of(file: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}
