//! The system calls that only Linux has. Elsewhere [`check`] refuses, and nothing else is called.

use rustix::fs::FileType;

#[cfg(target_os = "linux")]
pub(super) use self::linux::*;
#[cfg(not(target_os = "linux"))]
pub(super) use self::other::*;

/// How a path is resolved. None of these follows a magic link of `/proc`.
#[derive(Clone, Copy)]
pub(super) enum Resolve {
    /// No symlink is followed, and a mount point gives `EXDEV`.
    OnThisMount,
    /// No symlink is followed.
    Literally,
    /// Symlinks are followed as if the starting directory were `/`.
    InRoot,
}

/// Which file something is, and through which mount it was reached.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Identity {
    pub mount_id: u64,
    pub device: (u32, u32),
    pub inode: u64,
    pub kind: FileType,
}

#[cfg(target_os = "linux")]
mod linux {
    use std::os::fd::{AsFd, OwnedFd};

    use longshore_messages::Owner;
    use rustix::{
        fs::{AtFlags, CWD, FileType, Gid, Mode, OFlags, ResolveFlags, StatxFlags, Uid},
        io::{Errno, Result},
        path::Arg,
        thread::{self, CapabilitySet},
    };

    use super::{Identity, Resolve};
    use crate::fill::rootfs::NoAccess;

    /// Gives a descriptor that only names a file. Opening a FIFO or a device so has no effect.
    pub const NAME_ONLY: OFlags = OFlags::PATH;
    /// With an empty path, makes a call act on the descriptor itself, even if that is a symlink.
    pub const ITSELF: AtFlags = AtFlags::EMPTY_PATH.union(AtFlags::SYMLINK_NOFOLLOW);

    /// Fails unless the kernel and this process's capabilities allow direct writes.
    pub fn check(has_remapped_ids: bool) -> std::result::Result<(), NoAccess> {
        let mut needed = CapabilitySet::CHOWN
            | CapabilitySet::DAC_OVERRIDE
            | CapabilitySet::FOWNER
            | CapabilitySet::SYS_PTRACE;
        needed.set(CapabilitySet::SETUID | CapabilitySet::SETGID, has_remapped_ids);
        let missing = needed - thread::capabilities(None).map_err(NoAccess::Failed)?.effective;
        if !missing.is_empty() {
            let names: Vec<_> =
                missing.iter_names().map(|(name, _)| format!("CAP_{name}")).collect();
            return Err(NoAccess::Capabilities(names.join(", ")));
        }
        match open(CWD, "/", NAME_ONLY, Resolve::InRoot).and_then(|root| identify(root, "")) {
            Err(Errno::NOSYS | Errno::PERM) => Err(NoAccess::Kernel),
            found => found.map(drop).map_err(NoAccess::Failed),
        }
    }

    pub fn open(
        directory: impl AsFd,
        path: impl Arg + Copy,
        flags: OFlags,
        resolve: Resolve,
    ) -> Result<OwnedFd> {
        let literally = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
        let resolve = match resolve {
            Resolve::OnThisMount => literally | ResolveFlags::NO_XDEV,
            Resolve::Literally => literally,
            Resolve::InRoot => ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS,
        };
        rustix::fs::openat2(directory, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve)
    }

    /// `name` is one name in the directory, or empty for the descriptor itself.
    pub fn identify(directory: impl AsFd, name: impl Arg) -> Result<Identity> {
        let wanted = StatxFlags::TYPE | StatxFlags::INO | StatxFlags::MNT_ID;
        let found = rustix::fs::statx(directory, name, ITSELF | AtFlags::NO_AUTOMOUNT, wanted)?;
        if !StatxFlags::from_bits_retain(found.stx_mask).contains(wanted) {
            return Err(Errno::NOSYS);
        }
        Ok(Identity {
            mount_id: found.stx_mnt_id,
            device: (found.stx_dev_major, found.stx_dev_minor),
            inode: found.stx_ino,
            kind: FileType::from_raw_mode(found.stx_mode.into()),
        })
    }

    /// Makes one call as another user, with our capabilities. It runs on a thread that then ends,
    /// so that nothing else is ever done under those ids.
    pub fn as_user<T: Send>(user: Owner, call: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let switched = move || {
            let capabilities = thread::capabilities(None)?;
            thread::set_thread_res_gid(None, Gid::from_raw(user.gid), None)?;
            thread::set_thread_res_uid(None, Uid::from_raw(user.uid), None)?;
            thread::set_capabilities(None, capabilities)?;
            call()
        };
        std::thread::scope(|scope| {
            let spawned = std::thread::Builder::new().spawn_scoped(scope, switched);
            spawned.map_err(|_| Errno::NOMEM)?.join().unwrap_or(Err(Errno::IO))
        })
    }
}

#[cfg(not(target_os = "linux"))]
mod other {
    use std::os::fd::{AsFd, OwnedFd};

    use longshore_messages::Owner;
    use rustix::{
        fs::{AtFlags, OFlags},
        io::{Errno, Result},
        path::Arg,
    };

    use super::{Identity, Resolve};
    use crate::fill::rootfs::NoAccess;

    pub const NAME_ONLY: OFlags = OFlags::empty();
    pub const ITSELF: AtFlags = AtFlags::empty();

    pub fn check(_: bool) -> std::result::Result<(), NoAccess> {
        Err(NoAccess::Kernel)
    }

    pub fn open(_: impl AsFd, _: impl Arg, _: OFlags, _: Resolve) -> Result<OwnedFd> {
        Err(Errno::NOSYS)
    }

    pub fn identify(_: impl AsFd, _: impl Arg) -> Result<Identity> {
        Err(Errno::NOSYS)
    }

    pub fn as_user<T>(_: Owner, _: impl FnOnce() -> Result<T>) -> Result<T> {
        Err(Errno::NOSYS)
    }
}
