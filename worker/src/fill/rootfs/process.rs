//! A container's main process, and the proof that it is that container's.
//!
//! The engine gives only a number. On another host, in another PID namespace, or after the process
//! has ended, that number names some other process.

use std::{fs::File, io::Read, os::fd::OwnedFd};

use rustix::{
    fs::{AtFlags, CWD, Mode, OFlags},
    io::Errno,
};

use super::{
    NoAccess,
    ids::IdMaps,
    mounts::{self, LiveMount},
    sys::{self, NAME_ONLY},
};

/// A process's directory in `/proc`. It goes on naming that process even if its number is reused.
pub(super) struct Process(OwnedFd);

impl Process {
    fn open(pid: u32) -> Result<Self, Errno> {
        open_in(CWD, &format!("/proc/{pid}"), OFlags::DIRECTORY).map(Self)
    }

    pub fn of_container(pid: u32, container_id: &str) -> Result<Self, NoAccess> {
        let process = Self::open(pid)?;
        let groups = process.read("cgroup")?;
        if is_in_group_of(&String::from_utf8_lossy(&groups), container_id) {
            return Ok(process);
        }
        // A process that is ending leaves its control group before its directory goes.
        Err(if process.is_alive() { NoAccess::NotVisible } else { NoAccess::Ended })
    }

    /// The runtime's process that started this one. It sees the mounts that the engine sees.
    pub fn parent(&self) -> Result<Self, Errno> {
        let status = self.read("status")?;
        // The process chooses its own name, but the kernel escapes line breaks in that.
        let pid = String::from_utf8_lossy(&status)
            .lines()
            .find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok());
        Self::open(pid.ok_or(Errno::SRCH)?)
    }

    /// Its root directory, if that is the top of a container's own tree of mounts.
    pub fn root(&self, mounts: &[LiveMount]) -> Result<OwnedFd, NoAccess> {
        let root = open_in(&self.0, "root", NAME_ONLY | OFlags::DIRECTORY)?;
        let identity = sys::identify(&root, "")?;
        // After a `chroot`, there is a directory above the root.
        let is_top = sys::identify(&root, "..")? == identity;
        // Under a virtual machine or gVisor the process has the host's root, or an empty one.
        let hosts = sys::identify(open_in(self.parent()?.0, "root", NAME_ONLY)?, "")?;
        let is_host_root = (hosts.device, hosts.inode) == (identity.device, identity.inode);
        let has = |point: &str| mounts.iter().any(|mount| mount.point.as_os_str() == point);
        let is_container_root = is_top && !is_host_root && has("/proc") && has("/dev");
        is_container_root.then_some(root).ok_or(NoAccess::OtherRoot)
    }

    pub fn is_alive(&self) -> bool {
        rustix::fs::statat(&self.0, "root", AtFlags::empty()).is_ok()
    }

    pub fn mounts(&self) -> Result<Vec<LiveMount>, Errno> {
        Ok(mounts::parse(&self.read("mountinfo")?))
    }

    pub fn id_maps(&self) -> Result<IdMaps, Errno> {
        let namespace = rustix::fs::statat(&self.0, "ns/user", AtFlags::empty())?.st_ino;
        if rustix::fs::stat("/proc/self/ns/user")?.st_ino == namespace {
            return Ok(IdMaps::default());
        }
        Ok(IdMaps::parse([&self.read("uid_map")?, &self.read("gid_map")?]))
    }

    pub fn read(&self, name: &str) -> Result<Vec<u8>, Errno> {
        let mut content = Vec::with_capacity(8 << 10);
        let read = File::from(open_in(&self.0, name, OFlags::RDONLY)?).read_to_end(&mut content);
        read.map(|_| content).map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
    }
}

impl From<Errno> for NoAccess {
    fn from(errno: Errno) -> Self {
        match errno {
            // A process that is ending has no mounts, and answers `EINVAL` when asked for them.
            Errno::NOENT | Errno::SRCH | Errno::INVAL => Self::Ended,
            _ => Self::Failed(errno),
        }
    }
}

fn open_in(directory: impl std::os::fd::AsFd, path: &str, flags: OFlags) -> Result<OwnedFd, Errno> {
    rustix::fs::openat(directory, path, flags | OFlags::CLOEXEC, Mode::empty())
}

/// Engines name a container's control group after its id. Podman's monitor, which runs on the
/// host's root, has the id in its group's name too, but under another prefix.
fn is_in_group_of(groups: &str, container_id: &str) -> bool {
    let names_container = |name: &str| {
        let name = name.strip_suffix(".scope").unwrap_or(name);
        matches!(name.strip_suffix(container_id), Some("" | "docker-" | "libpod-"))
    };
    container_id.len() == 64 && groups.split(['/', '\n']).any(names_container)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_containers_own_control_group_counts() {
        let id = "a".repeat(64);
        let cases = [
            ("5:pids:/docker/ID\n", true),
            ("0::/system.slice/docker-ID.scope\n", true),
            ("0::/../docker-ID.scope/init.scope\n", true),
            ("0::/machine.slice/libpod-ID.scope/container\n", true),
            ("0::/machine.slice/libpod-conmon-ID.scope\n", false),
            ("0::/docker/IDb\n", false),
            ("0::/\n", false),
        ];
        for (groups, expected) in cases {
            assert_eq!(is_in_group_of(&groups.replace("ID", &id), &id), expected, "{groups}");
        }
        assert!(!is_in_group_of("0::/\n", ""));
    }

    #[test]
    fn a_process_of_the_host_is_no_containers() {
        let process = Process::of_container(std::process::id(), &"a".repeat(64));
        assert_eq!(process.err(), Some(NoAccess::NotVisible));
        let own = Process::open(std::process::id()).unwrap();
        assert_eq!(own.root(&own.mounts().unwrap()).err(), Some(NoAccess::OtherRoot));
    }
}
