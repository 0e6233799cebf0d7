//! Deletes from the host. Emptying never enters a mount below `dest`, and no mount point is deleted.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::io::Errno;
use tokio_util::sync::CancellationToken;

use super::Target;
use crate::{
    blocking,
    fill::{
        rootfs::{Directory, Removal, WriteError},
        transport::{Transfer, TransportError, entries::Kind},
    },
    source::tree::MAX_DEPTH,
};

/// Some file systems skip names when others are deleted during a listing, so it is read again.
/// After this many passes, the sandbox is taken to be filling the directory as fast.
const MAX_PASSES: usize = 16;

pub(in crate::fill::transport) async fn empty_dest(
    transfer: &Transfer<'_>,
) -> Result<(), TransportError> {
    let (target, _container_lock) = Target::of(transfer)?;
    let shared = Arc::clone(&target);
    let emptied = blocking::run(move |stop| {
        let path = &shared.dest.path;
        let dest = shared.open(path).map_err(|error| TransportError::of_write(path, error))?;
        Emptier { target: &shared, stop }.empty(&dest, path, 0).map(drop)
    });
    target.unless_ended(emptied.await)
}

/// What is gone, is of another kind, or is a directory that is not empty, is passed over.
pub(in crate::fill::transport) async fn delete(
    transfer: &Transfer<'_>,
    paths: Vec<PathBuf>,
    kind: Kind,
) -> Result<(), TransportError> {
    let (target, _container_lock) = Target::of(transfer)?;
    let shared = Arc::clone(&target);
    let deleted = blocking::run(move |stop| {
        for path in paths {
            let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { continue };
            let _lock = shared.keep_lock(stop)?;
            let deleted = shared.open(parent).and_then(|parent| match kind {
                Kind::Other => parent.remove(name).map(drop),
                Kind::Directory => {
                    parent.enter_on_this_mount(name).and_then(|_| parent.remove_directory(name))
                }
            });
            if let Err(error @ WriteError::System(errno)) = deleted
                && errno != Errno::NOTEMPTY
            {
                return Err(TransportError::of_write(path, error));
            }
        }
        Ok(())
    });
    target.unless_ended(deleted.await)
}

struct Emptier<'a> {
    target: &'a Target,
    stop: &'a CancellationToken,
}

impl Emptier<'_> {
    /// Says whether it is empty now. If not, all that is left are mounts and the ways to them.
    fn empty(
        &self,
        directory: &Directory<'_>,
        path: &Path,
        depth: usize,
    ) -> Result<bool, TransportError> {
        let failed = |error| TransportError::of_write(path, error);
        if depth > MAX_DEPTH {
            return Err(TransportError::TooDeepToEmpty(self.target.dest.path.clone()));
        }
        for _ in 0..MAX_PASSES {
            let (mut has_removed, mut has_spared) = (false, false);
            let names = match directory.names() {
                // The sandbox has removed it meanwhile.
                Err(WriteError::Disturbed) => return Ok(true),
                names => names.map_err(failed)?,
            };
            for name in names {
                let name = name.map_err(|errno: Errno| failed(errno.into()))?;
                match self.remove(directory, OsStr::from_bytes(name.as_bytes()), path, depth)? {
                    true => has_removed = true,
                    false => has_spared = true,
                }
            }
            if !has_removed {
                return Ok(!has_spared);
            }
        }
        Err(failed(WriteError::Disturbed))
    }

    /// Returns `false` if it has to stay. One that the sandbox has changed meanwhile is left to the next pass.
    fn remove(
        &self,
        parent: &Directory<'_>,
        name: &OsStr,
        parent_path: &Path,
        depth: usize,
    ) -> Result<bool, TransportError> {
        let path = || parent_path.join(name);
        let settle = |error| match error {
            WriteError::Conflict | WriteError::Disturbed | WriteError::System(Errno::NOTEMPTY) => {
                Ok(true)
            }
            _ => Err(TransportError::of_write(path(), error)),
        };
        let lock = self.target.keep_lock(self.stop)?;
        match parent.remove(name) {
            Ok(Removal::Directory) => drop(lock),
            removal => return removal.map(|removal| removal == Removal::Gone).or_else(settle),
        }
        let directory = match parent.enter_on_this_mount(name) {
            Ok(directory) => directory,
            Err(error) => return settle(error),
        };
        if !self.empty(&directory, &path(), depth + 1)? {
            return Ok(false);
        }
        let _lock = self.target.keep_lock(self.stop)?;
        parent.remove_directory(name).map(|()| true).or_else(settle)
    }
}
