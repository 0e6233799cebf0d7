//! From facts to a plan, or to a refusal with its reason. Nothing here does any I/O.

use std::{fmt, path::Path};

use longshore_messages::{Route, Transport};

use super::{Cause, Refusal, system_directories};
use crate::{
    engine::{Mount, MountKind},
    fill::transport::{self, Emptying, Facts, Layout, Obstacle, Rank, Reach},
};

#[derive(Debug)]
pub struct Plan {
    /// How `dest` is emptied first, for a source with `replace`.
    pub emptying: Option<Emptying>,
    pub route: Route,
    pub layout: Layout,
    /// The plain way. It is there if `layout` was chosen for speed alone, and is tried if that fails.
    pub fallback: Option<(Route, Transport)>,
    /// The transports that `auto` would have preferred, and what stands in their way.
    pub passed_over: Vec<(Route, Obstacle)>,
}

pub fn decide(facts: &Facts) -> Result<Plan, Refusal> {
    check_mounts(facts)?;
    let emptying = plan_emptying(facts).map_err(|cause| Refusal::new(&facts.dest.path, cause))?;
    let mut offers = transport::offers(facts);
    offers.retain(|offer| facts.requested == Transport::Auto || facts.requested == offer.name);
    offers.retain(|offer| {
        offer.name != Transport::Guest
            || facts.container.has_guest
            || facts.requested == Transport::Guest
    });
    offers.sort_by_key(|offer| offer.rank);

    let (mut offers, mut passed_over) = (offers.into_iter(), Vec::new());
    while let Some(offer) = offers.next() {
        match offer.layout {
            Err(obstacle) => passed_over.push((offer.route, obstacle)),
            Ok(layout) => {
                let plain = offers.find(|other| other.rank == Rank::Plain && other.layout.is_ok());
                let fallback = plain
                    .filter(|_| offer.rank == Rank::Faster)
                    .map(|plain| (plain.route, plain.name));
                return Ok(Plan { emptying, route: offer.route, layout, fallback, passed_over });
            }
        }
    }
    Err(Refusal::new(&facts.dest.path, Cause::NoTransport(passed_over)))
}

fn plan_emptying(facts: &Facts) -> Result<Option<Emptying>, Cause> {
    if facts.replaces && system_directories::contains(&facts.dest.path) {
        return Err(Cause::SystemDirectory);
    }
    Emptying::to_replace(facts).map_err(Cause::CannotEmpty)
}

/// These refusals hold for every transport.
fn check_mounts(facts: &Facts) -> Result<(), Refusal> {
    let dest = &facts.dest;
    let check = |mount: &Mount, path: &Path, replaces_mounted_file: bool| {
        let cause = match mount.kind {
            MountKind::Bind if !facts.may_write_to_host => Cause::BindMount,
            MountKind::Provided => Cause::Provided,
            _ if !mount.is_writable => Cause::ReadOnly,
            _ if replaces_mounted_file => Cause::MountedFile,
            _ => return Ok(()),
        };
        Err(Refusal::new(path, cause))
    };
    check(&dest.mount, &dest.path, dest.is_mount_point() && !facts.tree.is_directory)?;
    dest.reached_mounts().try_for_each(|below| {
        let path = dest.path.join(&below.mount.path);
        check(&below.mount, &path, below.is_file && below.reach == Reach::Other)
    })
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}`: {}", self.route, self.layout)?;
        if let Some(emptying) = &self.emptying {
            write!(f, "; {emptying} empties it first")?;
        }
        if let Some((route, _)) = &self.fallback {
            write!(f, "; `{route}` if that fails")?;
        }
        self.passed_over
            .iter()
            .try_for_each(|(route, why)| write!(f, "; not `{route}`, because {why}"))
    }
}
