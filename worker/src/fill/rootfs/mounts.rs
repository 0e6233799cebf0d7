//! The kernel's list of a process's mounts, and which of them a job may write.
//!
//! A sandbox can rename the directories above a mount point, and so move a bind mount to where the
//! engine lists a volume. A mount is therefore judged by what it shows, and never by where it is.

use std::{
    ffi::OsString,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use crate::engine::{Mount, MountKind};

#[derive(Debug)]
pub struct LiveMount {
    pub(super) id: u64,
    pub(super) device: String,
    /// The directory of its file system that appears at its mount point.
    pub(super) root: PathBuf,
    pub point: PathBuf,
    pub is_writable: bool,
    file_system: String,
}

/// Takes the text of a `mountinfo` file.
pub(super) fn parse(table: &[u8]) -> Vec<LiveMount> {
    let text = |field: &[u8]| String::from_utf8_lossy(field).into_owned();
    let mount = |line: &[u8]| {
        let mut fields = line.split(|&byte| byte == b' ');
        Some(LiveMount {
            id: text(fields.next()?).parse().ok()?,
            device: text(fields.nth(1)?),
            root: unescape(fields.next()?),
            point: unescape(fields.next()?),
            is_writable: fields.next()?.starts_with(b"rw"),
            file_system: text(fields.skip_while(|field| *field != b"-").nth(1)?),
        })
    };
    table.split(|&byte| byte == b'\n').filter_map(mount).collect()
}

/// The kernel writes white space and backslashes as a backslash and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        path.extend(str::from_utf8(digits).ok().and_then(|text| u8::from_str_radix(text, 8).ok()));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

/// What decides whether a job may write a mount of its container, other than the root.
pub(super) struct Rules<'a> {
    pub container_id: &'a str,
    /// The mounts that the engine lists for the container.
    pub listed: &'a [Mount],
    /// The mounts of the engine's host.
    pub on_host: &'a [LiveMount],
    pub may_write_to_host: bool,
}

impl Rules<'_> {
    pub fn allow(&self, mount: &LiveMount) -> bool {
        let is_volume = |listed: &Mount| {
            listed.kind != MountKind::Bind
                && listed.host_path.as_ref().is_some_and(|path| self.shows(mount, path))
        };
        !mount.is_the_kernels()
            && (self.may_write_to_host
                || self.is_private(mount)
                || self.listed.iter().any(is_volume))
    }

    /// Whether it is a tmpfs that the host has not mounted, or has mounted only for this container.
    fn is_private(&self, mount: &LiveMount) -> bool {
        let is_for_container =
            |other: &LiveMount| other.point.iter().any(|name| name == self.container_id);
        mount.file_system == "tmpfs"
            && !self.on_host.is_empty()
            && self.on_same_device(mount).all(is_for_container)
    }

    /// Whether its content is the directory that the host has at this path.
    fn shows(&self, mount: &LiveMount, host_path: &Path) -> bool {
        self.on_same_device(mount).any(|other| {
            let below = mount.root.strip_prefix(&other.root);
            below.is_ok_and(|below| other.point.join(below) == host_path)
        })
    }

    /// The host's mounts of the same file system.
    fn on_same_device(&self, mount: &LiveMount) -> impl Iterator<Item = &LiveMount> {
        self.on_host.iter().filter(|other| other.device == mount.device)
    }
}

impl LiveMount {
    pub(super) fn is_below(&self, directory: &Path) -> bool {
        self.point != directory && self.point.starts_with(directory)
    }

    /// Whether its files are really switches of the kernel, which even opening may set off.
    pub(super) fn is_the_kernels(&self) -> bool {
        const KINDS: [&str; 14] = [
            "binfmt_misc",
            "bpf",
            "cgroup",
            "cgroup2",
            "configfs",
            "debugfs",
            "devpts",
            "efivarfs",
            "mqueue",
            "proc",
            "pstore",
            "securityfs",
            "sysfs",
            "tracefs",
        ];
        KINDS.contains(&self.file_system.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: &[u8] = b"\
1 0 8:1 / / rw - ext4 /dev/a rw
2 1 8:2 /@data /var/lib/my\\040engine rw shared:1 - btrfs /dev/b rw
3 1 0:20 / /dev/shm rw - tmpfs tmpfs rw
4 2 0:21 / /var/lib/my\\040engine/containers/abc/shm rw - tmpfs shm rw
";
    const CONTAINER: &[u8] = b"\
10 9 8:1 /srv/secret /data rw - ext4 /dev/a rw
11 9 8:2 /@data/volumes/v/_data /moved\\012away rw master:1 - btrfs /dev/b rw
12 9 0:20 / /scratch rw - tmpfs tmpfs rw
13 9 0:21 / /dev/shm rw - tmpfs shm rw
14 9 0:22 / /tmp rw - tmpfs tmpfs rw
15 9 0:23 / /proc rw - proc proc rw
";

    #[test]
    fn only_a_mount_strictly_below_a_directory_counts() {
        let below = ["/var", "/var/lib/my engine", "/var/lib/my"]
            .map(|directory| parse(HOST)[1].is_below(Path::new(directory)));
        assert_eq!(below, [true, false, false]);
    }

    #[test]
    fn a_mount_is_judged_by_what_it_shows() {
        let at = |path: &str, kind, host_path: &str| Mount {
            host_path: Some(host_path.into()),
            ..Mount::new(path, kind, true)
        };
        let listed = [
            at("/data", MountKind::Storage, "/var/lib/my engine/volumes/v/_data"),
            at("/host", MountKind::Bind, "/srv/secret"),
            Mount::new("/scratch", MountKind::Tmpfs, true),
        ];
        let allowed = |on_host: &[u8], may_write_to_host| {
            let on_host = &parse(on_host);
            let rules = Rules { container_id: "abc", listed: &listed, on_host, may_write_to_host };
            let mounts = parse(CONTAINER).into_iter().filter(|mount| rules.allow(mount));
            mounts.map(|mount| mount.id).collect::<Vec<_>>()
        };
        assert_eq!(allowed(HOST, false), [11, 13, 14]);
        assert_eq!(allowed(HOST, true), [10, 11, 12, 13, 14]);
        assert_eq!(allowed(b"", false), [0; 0]);
        assert_eq!(parse(CONTAINER)[1].point, Path::new("/moved\naway"));
    }
}
