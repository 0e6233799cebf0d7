//! Empties a destination from the host. It never enters a mount below that, nor deletes its mount point.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::Path, sync::Arc};

use rustix::io::Errno;
use tokio_util::sync::CancellationToken;

use super::Target;
use crate::{
    blocking,
    rootfs::{Directory, Removal, WriteError},
    transport::{Transfer, TransportError},
    tree::MAX_DEPTH,
};

/// Some file systems skip names when others are deleted during a listing, so it is read again.
/// After this many passes, the sandbox is taken to be filling the directory as fast.
const MAX_PASSES: usize = 16;

pub(in crate::transport) async fn empty_dest(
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
            for name in directory.names().map_err(failed)? {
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

    /// Says whether it is gone.
    fn remove(
        &self,
        parent: &Directory<'_>,
        name: &OsStr,
        parent_path: &Path,
        depth: usize,
    ) -> Result<bool, TransportError> {
        let failed = |error| {
            // Every kind of entry can be removed, so a conflict means that it was swapped.
            let is_swapped =
                matches!(error, WriteError::Conflict | WriteError::System(Errno::NOTEMPTY));
            let error = if is_swapped { WriteError::Disturbed } else { error };
            TransportError::of_write(parent_path.join(name), error)
        };
        let turn = self.target.turn(self.stop)?;
        match parent.remove(name).map_err(failed)? {
            Removal::Directory => drop(turn),
            removal => return Ok(removal == Removal::Gone),
        }
        let directory = parent.enter_on_this_mount(name).map_err(failed)?;
        let is_empty = self.empty(&directory, &parent_path.join(name), depth + 1)?;
        if is_empty {
            let _turn = self.target.turn(self.stop)?;
            parent.remove_directory(name).map_err(failed)?;
        }
        Ok(is_empty)
    }
}
