//! Deleting all that a destination holds, but never anything on a mount below it.
//!
//! `direct` and the image's `find` keep the directory itself, so processes that work in it see the new tree.
//! The engine needs nothing from the image, but it can only swap the directory for a new one.
//!
//! That fails for a mount point, a directory with a mount below it, a bind mount, a tmpfs and a running gVisor
//! sandbox, so those need one of the first two, unless they are empty.

use std::fmt;

use longshore_messages::Transport as Requested;

use super::{Facts, Obstacle, Transfer, TransportError, archive, direct, exec};
use crate::engine::{MountKind, State};

/// Who deletes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Emptying {
    Direct,
    Find,
    /// The engine is asked if `find` leaves something.
    FindOrEngine,
    Engine,
}

impl Emptying {
    /// For a source with `replace`. It is `None` if there is nothing to delete. This does no I/O.
    pub fn to_replace(facts: &Facts) -> Result<Option<Self>, Obstacle> {
        if !facts.replaces || facts.dest.is_new() || facts.dest.is_known_empty {
            return Ok(None);
        }
        if facts.goes_direct() {
            return Ok(Some(Self::Direct));
        }
        let obstacle = match facts.container.state {
            _ if facts.requested == Requested::Archive => Some(Obstacle::RunsNothing),
            State::Stopped => Some(Obstacle::Stopped),
            State::Paused => Some(Obstacle::Paused),
            State::Running => None,
        };
        match (obstacle, Self::can_engine_replace(facts)) {
            (Some(obstacle), false) => Err(obstacle),
            (Some(_), true) => Ok(Some(Self::Engine)),
            (None, false) => Ok(Some(Self::Find)),
            (None, true) => Ok(Some(Self::FindOrEngine)),
        }
    }

    /// In a bind mount the engine would also delete through the host's mounts, which it does not list.
    pub fn can_engine_replace(facts: &Facts) -> bool {
        facts.dest.is_plain_directory()
            && !facts.is_dest_hidden()
            && facts.dest.mount.kind != MountKind::Bind
    }
}

impl fmt::Display for Emptying {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Direct => "Longshore",
            Self::Find => "the image's `find`",
            Self::FindOrEngine => "the image's `find`, or else the engine,",
            Self::Engine => "the engine",
        })
    }
}

impl Transfer<'_> {
    /// Fails if something stays. `find` and the engine then give [`TransportError::NotEmptied`].
    pub async fn empty_dest(&self, emptying: Emptying) -> Result<(), TransportError> {
        match emptying {
            Emptying::Direct => direct::empty_dest(self).await,
            Emptying::Find => exec::empty_dest(self).await,
            Emptying::FindOrEngine => match exec::empty_dest(self).await {
                Err(TransportError::NotEmptied { .. }) => archive::empty_dest(self).await,
                result => result,
            },
            Emptying::Engine => archive::empty_dest(self).await,
        }
    }
}
