//! Deleting all that a destination holds, but never anything on a mount below it.
//!
//! The image's `find` keeps the directory itself, so processes that work in it see the new tree.
//! The engine needs nothing from the image, but it can only swap the directory for a new one.

use std::fmt;

use longshore_messages::Transport as Requested;

use super::{Facts, Journal, Obstacle, Transfer, TransportError, archive, exec};
use crate::engine::{MountKind, State};

/// The ways that are tried, in this order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Emptying {
    pub by_find: bool,
    pub by_engine: bool,
}

impl Emptying {
    /// For a source with `replace`. It is `None` if there is nothing to delete. This does no I/O.
    pub fn to_replace(facts: &Facts) -> Result<Option<Self>, Obstacle> {
        if !facts.replaces || facts.dest.is_new() || facts.dest.is_known_empty {
            return Ok(None);
        }
        let obstacle = match facts.container.state {
            _ if facts.requested == Requested::Archive => Some(Obstacle::RunsNothing),
            State::Stopped => Some(Obstacle::Stopped),
            State::Paused => Some(Obstacle::Paused),
            State::Running => None,
        };
        match (obstacle, Self::can_engine_replace(facts)) {
            (Some(obstacle), false) => Err(obstacle),
            (obstacle, by_engine) => Ok(Some(Self { by_find: obstacle.is_none(), by_engine })),
        }
    }

    /// For a destination that an earlier attempt made. It is `None` if that has to stay as it is.
    pub fn of_leftovers(facts: &Facts) -> Option<Self> {
        let is_hidden = facts.is_dest_hidden();
        facts
            .dest
            .is_plain_directory()
            .then_some(Self { by_find: is_hidden, by_engine: !is_hidden })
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
        f.write_str(match (self.by_find, self.by_engine) {
            (true, true) => "the image's `find`, or else the engine,",
            (true, false) => "the image's `find`",
            (false, _) => "the engine",
        })
    }
}

impl Transfer<'_> {
    /// Fails with [`TransportError::NotEmptied`] if something stays.
    pub async fn empty_dest(
        &self,
        emptying: Emptying,
        journal: &mut impl Journal,
    ) -> Result<(), TransportError> {
        if emptying.by_find {
            match exec::empty_dest(self, journal).await {
                Err(TransportError::NotEmptied { .. }) if emptying.by_engine => {}
                result => return result,
            }
        }
        archive::empty_dest(self).await
    }
}
