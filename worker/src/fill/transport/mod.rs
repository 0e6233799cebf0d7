//! The ways into a container. Each has a folder, implements [`Transport`], and is listed here.
//! `tar` holds the stream that `archive`, `exec` and `guest` share.

mod archive;
mod deleting;
mod direct;
mod emptying;
mod entries;
mod error;
mod exec;
mod facts;
mod guest;
mod repository;
mod tar;

use std::{fmt, sync::Arc};

use longshore_messages::{Owner, Route, Transport as Requested, Warning};

#[cfg(test)]
pub use self::exec::{Flavor, TarFacts};
use self::{archive::Archive, direct::Direct, exec::Exec, guest::Guest};
pub use self::{
    emptying::Emptying,
    entries::EntryList,
    error::TransportError,
    exec::{ImageTar, is_writing_command},
    facts::{ContainerFacts, Destination, Facts, MountBelow, Reach, TarProbe, TreeFacts},
    guest::GuestFiles,
    tar::directories as tar_of_directories,
};
use crate::{
    engine::Docker,
    file_lock::Guard,
    fill::rootfs::{NoAccess, Rootfs},
    progress::Progress,
    source::tree::{Limits, SpareStreams, Step, Tally, Tree},
};

const SYSTEM_DIRECTORY_KEPT: &str = "this is a system directory, so it does not go to the owner; what was copied into it has the right owner";

trait Transport {
    /// How it will do one copy, as plain data.
    type Layout;
    /// What was sent, and what the other end said about it.
    type Sent;

    /// Says whether it can serve these facts, and how. This does no I/O.
    fn lay_out(facts: &Facts) -> Result<Self::Layout, Obstacle>;

    /// Says how much `auto` should want it. It assumes the best of facts that were not asked.
    fn rank(facts: &Facts) -> Rank;

    /// Sends the tree. Dropping the future closes the connection.
    async fn send(
        layout: &Self::Layout,
        transfer: &Transfer<'_>,
    ) -> Result<Self::Sent, TransportError>;

    /// Proves that all of it arrived. An unpacker's word for success is not enough.
    async fn verify(
        layout: &Self::Layout,
        transfer: &Transfer<'_>,
        sent: Self::Sent,
    ) -> Result<Arrived, TransportError>;
}

/// The order in which `auto` tries the transports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    /// Nothing is faster, and its errors are exact.
    Fastest,
    /// It is faster than the plain way, and gives the same result.
    Faster,
    Plain,
    /// It is taken only if nothing else can serve.
    LastResort,
}

/// Why a transport cannot serve.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Obstacle {
    #[error(transparent)]
    NoAccess(NoAccess),
    #[error("it is on a tmpfs, or on a mount that the container made itself")]
    OnTmpfs,
    #[error("it has a tmpfs below it")]
    TmpfsBelow,
    #[error(
        "the tree reaches a mount below it, which this engine sees only while the container runs"
    )]
    UnseenMountBelow,
    #[error(
        "it is in a running sandbox that has a kernel of its own, or that can mount and has no `cat` to say what"
    )]
    Hidden,
    #[error("a symlink would lead out of its volume on a read-only root")]
    NoUploadDirectory,
    #[error("{}", NoAccess::Stopped)]
    Stopped,
    #[error("the container is paused; unpause it")]
    Paused,
    #[error("`transport: archive` runs nothing there; use `auto`")]
    RunsNothing,
    #[error("only a container that a pool has created has a guest")]
    NoGuest,
    #[error("the image's tar has not been looked at")]
    TarNotAsked,
    #[error("the image has neither GNU nor busybox tar ({0}); add one to it")]
    NoTar(String),
    #[error("tar runs as the container's user {}:{}, who cannot give files to {}:{}; leave out `owner`", .user.uid, .user.gid, .owner.uid, .owner.gid)]
    CannotGiveAway { user: Owner, owner: Owner },
}

#[derive(Clone, Debug)]
pub enum Layout {
    Archive(archive::Layout),
    Exec(exec::Layout),
    Direct(direct::Layout),
    Guest(guest::Layout),
}

/// What one transport says to a set of facts.
pub struct Offer {
    /// The value of a job's `transport` that asks for it.
    pub name: Requested,
    pub route: Route,
    pub rank: Rank,
    pub layout: Result<Layout, Obstacle>,
}

pub fn offers(facts: &Facts) -> Vec<Offer> {
    vec![
        Offer {
            name: Requested::Direct,
            route: Route::Direct,
            rank: Direct::rank(facts),
            layout: Direct::lay_out(facts).map(Layout::Direct),
        },
        Offer {
            name: Requested::Archive,
            route: Route::Archive,
            rank: Archive::rank(facts),
            layout: Archive::lay_out(facts).map(Layout::Archive),
        },
        Offer {
            name: Requested::Exec,
            route: Route::Exec,
            rank: Exec::rank(facts),
            layout: Exec::lay_out(facts).map(Layout::Exec),
        },
        Offer {
            name: Requested::Guest,
            route: Route::Guest,
            rank: Guest::rank(facts),
            layout: Guest::lay_out(facts).map(Layout::Guest),
        },
    ]
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Archive(layout) => layout.fmt(f),
            Self::Exec(layout) => layout.fmt(f),
            Self::Direct(layout) => layout.fmt(f),
            Self::Guest(layout) => layout.fmt(f),
        }
    }
}

/// One tree on its way into one container.
pub struct Transfer<'a> {
    pub engine: &'a Docker,
    pub container_id: &'a str,
    pub container_lock: Guard,
    /// The container's file system, if it can be reached from the host.
    pub rootfs: Option<&'a Arc<Rootfs>>,
    pub guest: Option<GuestFiles>,
    pub tree: &'a Arc<Tree>,
    pub facts: &'a Facts,
    /// What the job's earlier sources have left of its limits.
    pub limits: Limits,
    pub progress: &'a Arc<Progress>,
    pub spare_streams: &'a SpareStreams,
    pub written: Written,
}

/// Where a transfer notes each entry before it writes that, if another transfer may follow it.
#[derive(Clone, Default)]
pub struct Written(pub Option<Arc<EntryList>>);

impl Written {
    fn note(&self, path: &[u8], step: &Step<'_>) -> Result<(), TransportError> {
        match (&self.0, entries::Kind::of(step)) {
            (Some(list), Some(kind)) => list.add(path, kind).map_err(TransportError::List),
            _ => Ok(()),
        }
    }
}

/// A tree that is proven to be in the container.
#[derive(Default)]
pub struct Arrived {
    pub tally: Tally,
    pub warnings: Vec<Warning>,
}

impl Arrived {
    /// Adds up the shares of one tree. Of the warnings with one code, it keeps one share's.
    fn sum(
        shares: impl Iterator<Item = (Tally, Vec<Warning>)>,
        transfer: &Transfer<'_>,
    ) -> Result<Self, TransportError> {
        let (tallies, of_shares): (Vec<_>, Vec<_>) = shares.unzip();
        let mut warnings: Vec<Warning> = Vec::new();
        for mut more in of_shares {
            more.retain(|new| warnings.iter().all(|known| known.code != new.code));
            warnings.append(&mut more);
        }
        Ok(Self { tally: Tally::sum(tallies, transfer.limits, transfer.tree)?, warnings })
    }
}

impl Transfer<'_> {
    pub async fn execute(&self, layout: &Layout) -> Result<Arrived, TransportError> {
        match layout {
            Layout::Archive(layout) => self.through::<Archive>(layout).await,
            Layout::Exec(layout) => self.through::<Exec>(layout).await,
            Layout::Direct(layout) => self.through::<Direct>(layout).await,
            Layout::Guest(layout) => self.through::<Guest>(layout).await,
        }
    }

    async fn through<T: Transport>(&self, layout: &T::Layout) -> Result<Arrived, TransportError> {
        let sent = T::send(layout, self).await?;
        T::verify(layout, self, sent).await
    }
}
