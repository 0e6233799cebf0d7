//! A directory in a container, and all the ways in which we change one.
//!
//! Each call takes one name, which holds no `/`. The sandbox may swap what has that name at any
//! moment. So an entry is either made anew in one call, or opened first and changed by its descriptor.

use std::{
    ffi::{CString, OsStr},
    os::fd::{AsFd, OwnedFd},
    path::Path,
};

use longshore_messages::Owner;
use rustix::{
    fs::{self, AtFlags, CWD, Gid, Mode, OFlags, Timespec, Timestamps, Uid},
    io::Errno,
};

use super::{
    Rootfs, WritableMounts, WriteError, path_of,
    sys::{self, ITSELF, NAME_ONLY, Resolve},
};
use crate::source::tree::Stat;

/// How often a name is freed, if the sandbox keeps taking it again.
const REPLACE_TRIES: usize = 8;
const SET_GID: u32 = 0o2000;

/// One that lies on a mount that the job may write.
pub struct Directory<'a> {
    descriptor: OwnedFd,
    mount_id: u64,
    writable: &'a WritableMounts,
    /// The host's ids of a user of the container.
    creator: Owner,
}

/// What an entry is given. The owner has the host's ids.
#[derive(Clone, Copy)]
pub struct Attributes {
    pub owner: Owner,
    pub mode: u32,
}

/// A regular file that we have just made.
pub struct NewFile {
    descriptor: OwnedFd,
    pub inode: u64,
}

#[derive(PartialEq)]
pub enum Removal {
    Gone,
    /// It is a directory, which has to be emptied first.
    Directory,
    /// It is a mount point, and stays.
    Mount,
}

impl Rootfs {
    /// Opens a directory whose path has no symlinks. The way there may lead over any mount.
    pub fn directory<'a>(
        &self,
        path: &Path,
        writable: &'a WritableMounts,
        creator: Owner,
    ) -> Result<Directory<'a>, WriteError> {
        let opened = sys::open(&self.root, path, OFlags::DIRECTORY, Resolve::Literally);
        let descriptor = opened.map_err(|errno| WriteError::from(errno).of_known_directory())?;
        Directory::checked(descriptor, writable, creator)
    }
}

impl<'a> Directory<'a> {
    fn checked(
        descriptor: OwnedFd,
        writable: &'a WritableMounts,
        creator: Owner,
    ) -> Result<Self, WriteError> {
        let mount_id = sys::identify(&descriptor, "")?.mount_id;
        let directory = Self { descriptor, mount_id, writable, creator };
        writable.0.contains(&mount_id).then_some(directory).ok_or(WriteError::Mount)
    }

    pub fn is_same_as(&self, other: &Self) -> Result<bool, WriteError> {
        Ok(sys::identify(&self.descriptor, "")? == sys::identify(&other.descriptor, "")?)
    }

    /// Opens a directory in this one. A mount point is [`WriteError::Mount`].
    pub fn enter_on_this_mount(&self, name: &OsStr) -> Result<Self, WriteError> {
        match sys::open(&self.descriptor, name, OFlags::DIRECTORY, Resolve::OnThisMount) {
            Err(Errno::XDEV) => Err(WriteError::Mount),
            opened => Ok(Self { descriptor: opened?, ..*self }),
        }
    }

    /// Opens a directory in this one, after making it with `mode` if it is missing. Says whether it made it.
    pub fn enter(&self, name: &OsStr, mode: u32) -> Result<(Self, bool), WriteError> {
        let is_new = match self.create(|| fs::mkdirat(&self.descriptor, name, to_mode(mode))) {
            Err(Errno::EXIST) => false,
            made => made.map(|()| true)?,
        };
        let entered = match self.enter_on_this_mount(name) {
            Err(WriteError::Mount) => {
                let flags = OFlags::DIRECTORY;
                let descriptor = sys::open(&self.descriptor, name, flags, Resolve::Literally)?;
                Self::checked(descriptor, self.writable, self.creator)
            }
            Err(error) if is_new => Err(error.of_known_directory()),
            entered => entered,
        };
        Ok((entered?, is_new))
    }

    pub fn set_attributes(&self, attributes: Attributes) -> Result<(), WriteError> {
        let Attributes { owner, mode } = attributes;
        set_attributes(&self.descriptor, attributes)?;
        // Without CAP_FSETID, set-gid sticks only while the directory has one of our own groups.
        if mode & SET_GID != 0 && Stat::from(fs::fstat(&self.descriptor)?).mode != mode {
            let chmod = || fs::fchmod(&self.descriptor, to_mode(mode));
            match fs::fchown(&self.descriptor, None, Some(rustix::process::getegid())) {
                // A tmpfs with remapped ids does not know our group, so we take on the owner's.
                Err(Errno::OVERFLOW) => sys::as_user(owner, chmod),
                given => {
                    given.and_then(|()| chmod()).and_then(|()| set_owner(&self.descriptor, owner))
                }
            }?;
        }
        Ok(())
    }

    pub fn set_mtime(&self, mtime: i64) -> Result<(), WriteError> {
        Ok(fs::futimens(&self.descriptor, &times(mtime))?)
    }

    pub fn create_file(&self, name: &OsStr, attributes: Attributes) -> Result<NewFile, WriteError> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mode = to_mode(attributes.mode);
        let descriptor = self.replace(name, || fs::openat(&self.descriptor, name, flags, mode))?;
        Ok(NewFile { inode: set_attributes(&descriptor, attributes)?, descriptor })
    }

    pub fn create_symlink(
        &self,
        name: &OsStr,
        target: &[u8],
        owner: Owner,
        mtime: i64,
    ) -> Result<(), WriteError> {
        self.replace(name, || fs::symlinkat(target, &self.descriptor, name))?;
        let flags = NAME_ONLY | OFlags::NOFOLLOW;
        let link = sys::open(&self.descriptor, name, flags, Resolve::OnThisMount)?;
        // By now the name may stand for a file of root's, which the sandbox would like to own.
        if !fs::readlinkat(&link, "", Vec::new()).is_ok_and(|found| found.as_bytes() == target) {
            return Err(WriteError::Disturbed);
        }
        set_owner(&link, owner)?;
        Ok(fs::utimensat(&link, "", &times(mtime), ITSELF)?)
    }

    /// Gives a further name to a file that we have made at `path` below `top`. Returns `false` if
    /// that lies on another mount.
    pub fn create_hard_link(
        &self,
        name: &OsStr,
        (top, path, inode): (&Self, &[u8], u64),
    ) -> Result<bool, WriteError> {
        let flags = NAME_ONLY | OFlags::NOFOLLOW;
        let original = sys::open(&top.descriptor, path, flags, Resolve::Literally)?;
        let found = sys::identify(&original, "")?;
        if !found.kind.is_file() || found.inode != inode {
            return Err(WriteError::Disturbed);
        }
        if found.mount_id != self.mount_id {
            return Ok(false);
        }
        let (original, follow) = (path_of(&original), AtFlags::SYMLINK_FOLLOW);
        self.replace(name, || fs::linkat(CWD, &original, &self.descriptor, name, follow))?;
        Ok(true)
    }

    /// The names in it, except `.` and `..`.
    pub fn names(&self) -> Result<impl Iterator<Item = Result<CString, Errno>>, WriteError> {
        let names =
            fs::Dir::read_from(&self.descriptor)?.map(|entry| Ok(entry?.file_name().to_owned()));
        Ok(names.filter(|name| !matches!(name.as_ref().map(CString::as_bytes), Ok(b"." | b".."))))
    }

    /// Removes anything but a directory or a mount point.
    pub fn remove(&self, name: &OsStr) -> Result<Removal, WriteError> {
        // The kernel protects only the mount points of our own namespace. It would let us delete
        // one of the container's, and so take the mount away.
        let removed = sys::identify(&self.descriptor, name).and_then(|found| match found {
            _ if found.mount_id != self.mount_id => Ok(Removal::Mount),
            _ if found.kind.is_dir() => Ok(Removal::Directory),
            _ => fs::unlinkat(&self.descriptor, name, AtFlags::empty()).map(|()| Removal::Gone),
        });
        match removed {
            Err(Errno::NOENT) => Ok(Removal::Gone),
            removed => Ok(removed?),
        }
    }

    /// Removes an empty directory, for which [`Self::remove`] has ruled out a mount.
    pub fn remove_directory(&self, name: &OsStr) -> Result<(), WriteError> {
        match fs::unlinkat(&self.descriptor, name, AtFlags::REMOVEDIR) {
            Err(Errno::NOENT) => Ok(()),
            removed => Ok(removed?),
        }
    }

    /// Makes an entry with a call that fails if the name is taken. What has the name is removed,
    /// and never opened: it may be a FIFO, a device, or another name of a file elsewhere.
    fn replace<T: Send>(
        &self,
        name: &OsStr,
        call: impl Fn() -> Result<T, Errno> + Sync,
    ) -> Result<T, WriteError> {
        for _ in 0..REPLACE_TRIES {
            match self.create(&call) {
                Err(Errno::EXIST) => {}
                made => return Ok(made?),
            }
            match self.remove(name)? {
                Removal::Gone => {}
                Removal::Directory => return Err(WriteError::Conflict),
                Removal::Mount => return Err(WriteError::Mount),
            }
        }
        Err(WriteError::Disturbed)
    }

    /// A tmpfs of a container with remapped ids takes new entries only from that container's users.
    fn create<T: Send>(&self, call: impl Fn() -> Result<T, Errno> + Sync) -> Result<T, Errno> {
        match call() {
            Err(Errno::OVERFLOW) => sys::as_user(self.creator, &call),
            made => made,
        }
    }
}

impl NewFile {
    pub fn write(&mut self, mut bytes: &[u8]) -> Result<(), WriteError> {
        while !bytes.is_empty() {
            match rustix::io::retry_on_intr(|| rustix::io::write(&self.descriptor, bytes))? {
                0 => return Err(Errno::NOSPC.into()),
                written => bytes = &bytes[written..],
            }
        }
        Ok(())
    }

    /// FUSE and network file systems report a failed write only when the file is closed.
    pub fn finish(self, mtime: i64) -> Result<(), WriteError> {
        fs::futimens(&self.descriptor, &times(mtime))?;
        let closed = nix::unistd::close(self.descriptor);
        closed.map_err(|errno| Errno::from_raw_os_error(errno as i32).into())
    }
}

/// Changes only what differs, since each change goes through the file system's journal. Gives the inode.
fn set_attributes(file: &OwnedFd, Attributes { owner, mode }: Attributes) -> Result<u64, Errno> {
    let found = fs::fstat(file)?;
    if (found.st_uid, found.st_gid) != (owner.uid, owner.gid) {
        set_owner(file, owner)?;
    }
    if Stat::from(found).mode != mode {
        fs::fchmod(file, to_mode(mode))?;
    }
    Ok(found.st_ino)
}

fn set_owner(file: impl AsFd, owner: Owner) -> Result<(), Errno> {
    fs::chownat(file, "", Some(Uid::from_raw(owner.uid)), Some(Gid::from_raw(owner.gid)), ITSELF)
}

fn to_mode(mode: u32) -> Mode {
    Mode::from_raw_mode(mode as fs::RawMode)
}

fn times(mtime: i64) -> Timestamps {
    let time = Timespec { tv_sec: mtime, tv_nsec: 0 };
    Timestamps { last_access: time, last_modification: time }
}
