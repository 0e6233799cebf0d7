//! The source roots, and the only way to open a path: one that no symlink can redirect.

use std::{
    fs::File,
    io::{self, Read},
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::{
    fs::{AtFlags, Mode, OFlags},
    io::Errno,
    path::Arg,
};

use super::{Stat, TreeError, TreeErrorKind, error::Limit};
use crate::printable;

/// The directories under which jobs may read, without symlinks in their paths. By default there
/// are none.
#[derive(Clone, Debug, Default)]
pub struct Roots(Arc<[PathBuf]>);

#[derive(Debug, thiserror::Error)]
#[error("cannot use the source root {}: {cause}; give --source-root a directory that this user can enter", printable::path(.root))]
pub struct UnusableRoot {
    root: PathBuf,
    cause: io::Error,
}

impl Roots {
    pub fn new(directories: &[PathBuf]) -> Result<Self, UnusableRoot> {
        let real = |root: &PathBuf| {
            // The `.` fails unless the root is a directory that can be entered.
            root.join(".")
                .metadata()
                .and_then(|_| root.canonicalize())
                .map_err(|cause| UnusableRoot { root: root.clone(), cause })
        };
        directories.iter().map(real).collect::<Result<_, _>>().map(Self)
    }

    /// The whole file system, for a caller that acts on its own authority.
    pub fn anywhere() -> Self {
        Self::only("/".into())
    }

    pub(super) fn only(real_path: PathBuf) -> Self {
        Self(Arc::new([real_path]))
    }

    pub(super) fn and(&self, real_path: PathBuf) -> Self {
        Self(self.0.iter().cloned().chain([real_path]).collect())
    }

    pub fn directories(&self) -> &[PathBuf] {
        &self.0
    }

    fn contain(&self, real_path: &Path) -> bool {
        self.0.iter().any(|root| real_path.starts_with(root))
    }

    /// The path without symlinks and `..`. `None` if that lies outside the roots.
    pub fn resolve(&self, path: &Path) -> io::Result<Option<PathBuf>> {
        let real = path.canonicalize();
        // A missing path is judged by its nearest ancestor, so that errors reveal nothing about
        // what exists outside the roots.
        let inside = match &real {
            Ok(real) => self.contain(real),
            Err(_) => {
                let nearest = path.ancestors().find_map(|ancestor| ancestor.canonicalize().ok());
                nearest.is_some_and(|nearest| self.contain(&nearest))
            }
        };
        inside.then_some(real).transpose()
    }

    /// Whether a path leads outside the roots, so that nothing may be read there.
    pub(super) fn exclude(&self, path: &Path) -> bool {
        matches!(self.resolve(path), Ok(None))
    }

    /// The content of a regular file; `None` if there is none at `path` within the roots.
    pub fn read(&self, path: &Path, limit: u64) -> Result<Option<Vec<u8>>, TreeError> {
        let real_path = match self.resolve(path) {
            Ok(Some(real_path)) => real_path,
            Err(error) if !is_missing(&error) => return Err(TreeError::unreadable(path, error)),
            _ => return Ok(None),
        };
        let opened = open_file(&real_path).map_err(|error| TreeError::new(path, error.kind))?;
        opened.map(|(file, stat)| read_whole(file, path, stat, limit)).transpose()
    }

    /// As [`Self::read`], for a file that decides what git ignores. One outside the roots must not
    /// pass for missing.
    pub(super) fn read_rules(&self, path: &Path, limit: u64) -> Result<Option<Vec<u8>>, TreeError> {
        if self.exclude(path) && path != Path::new("/dev/null") {
            let why = "it lies outside the source roots; add a --source-root that holds it";
            return Err(TreeError::new(path, TreeErrorKind::RulesOutOfReach(why)));
        }
        self.read(path, limit)
    }
}

/// Opens a resolved path. `None` for anything but a regular file.
pub fn open_file(real_path: &Path) -> Result<Option<(File, Stat)>, TreeError> {
    let opened = open(real_path).map_err(|error| TreeError::unreadable(real_path, error))?;
    Ok(opened.filter(|(_, stat)| stat.kind.is_file()))
}

pub(super) fn read_whole(
    file: File,
    path: &Path,
    stat: Stat,
    limit: u64,
) -> Result<Vec<u8>, TreeError> {
    if stat.size > limit {
        return Err(TreeError::new(path, Limit::GitFile(limit)));
    }
    let mut content = Vec::with_capacity(stat.size as usize);
    file.take(limit)
        .read_to_end(&mut content)
        .map_err(|error| TreeError::unreadable(path, error))?;
    Ok(content)
}

/// Opens a resolved path name by name, so that a symlink swapped in since is refused.
/// `None` for anything but a directory or a regular file.
pub(super) fn open(real_path: &Path) -> io::Result<Option<(File, Stat)>> {
    // Passing through a directory must not need permission to list it.
    #[cfg(target_os = "linux")]
    const PASS_THROUGH: OFlags = OFlags::PATH.union(OFlags::DIRECTORY);
    #[cfg(not(target_os = "linux"))]
    const PASS_THROUGH: OFlags = OFlags::DIRECTORY;

    let mut directory = open_in(rustix::fs::CWD, "/", PASS_THROUGH)?;
    for name in real_path.parent().into_iter().flatten().skip(1) {
        directory = open_in(&directory, name, PASS_THROUGH)?;
    }
    open_entry(&directory, real_path.file_name().unwrap_or(".".as_ref()))
}

/// Opens a directory or a regular file; `None` for anything else, since opening a device can
/// have effects.
pub(super) fn open_entry(
    directory: impl AsFd,
    name: impl Arg + Copy,
) -> io::Result<Option<(File, Stat)>> {
    let is_plain = |stat: &Stat| stat.kind.is_dir() || stat.kind.is_file();
    if !is_plain(&rustix::fs::statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW)?.into()) {
        return Ok(None);
    }
    let file = File::from(open_in(directory, name, OFlags::empty())?);
    let stat = rustix::fs::fstat(&file)?.into();
    Ok(is_plain(&stat).then_some((file, stat)))
}

/// Never follows a symlink, and never waits for the other end of a FIFO.
pub(super) fn open_in(
    directory: impl AsFd,
    name: impl Arg,
    flags: OFlags,
) -> Result<OwnedFd, Errno> {
    let always =
        OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    rustix::fs::openat(directory, name, flags | always, Mode::empty())
}

/// Whether there is nothing at the path that a call was given.
pub fn is_missing(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}
