//! The transport `direct`: threads of this process write into the container's file system.
//!
//! `rootfs` has the calls that make this safe. Each thread reads a buffer only once it has written
//! the last, so a slow disk slows the walk and nothing piles up.
//!
//! A tree of 500 entries or more is shared among up to `--streams` threads. They do not take on the owner's ids,
//! which would save about 5%: they also read the source, so on NFS a job could then read as any user.

mod emptying;
mod writer;

use std::{
    fmt,
    path::Path,
    sync::{Arc, Mutex, Weak},
};

use futures_util::future::join_all;
use longshore_messages::Owner;
use tokio_util::sync::CancellationToken;

pub(super) use self::emptying::{delete, empty_dest};
use super::{
    Arrived, Destination, Facts, Obstacle, Rank, Transfer, Transport, TransportError, Written,
};
use crate::{
    blocking,
    fill::rootfs::{Directory, NoAccess, Rootfs, WritableMounts, WriteError},
    printable,
    progress::Progress,
    source::tree::{Share, TreeError, TreeErrorKind, Walk},
    spill_map::SpillMap,
};

/// Below this many entries, more threads cost more than they save.
const SHARED_TREE_ENTRIES: u64 = 500;

pub(super) struct Direct;

#[derive(Clone, Debug)]
pub struct Layout {
    dest: std::path::PathBuf,
    /// Whether several threads may each take a share of the tree.
    may_split: bool,
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let who = if self.may_split { "several threads write" } else { "one thread writes" };
        write!(f, "{who} {} from the host", printable::path(&self.dest))
    }
}

impl Transport for Direct {
    type Layout = Layout;
    /// What each thread has written.
    type Sent = Vec<Arrived>;

    fn lay_out(facts: &Facts) -> Result<Layout, Obstacle> {
        match &facts.direct {
            Ok(_) => Ok(Layout {
                dest: facts.dest.path.clone(),
                may_split: facts.tree.entries >= SHARED_TREE_ENTRIES,
            }),
            Err(NoAccess::Stopped) => Err(Obstacle::Stopped),
            Err(why) => Err(Obstacle::NoAccess(why.clone())),
        }
    }

    fn rank(_: &Facts) -> Rank {
        Rank::Fastest
    }

    async fn send(layout: &Layout, transfer: &Transfer<'_>) -> Result<Self::Sent, TransportError> {
        let (target, _container_lock) = Target::of(transfer)?;
        let extra = transfer.spare_streams.take(if layout.may_split { usize::MAX } else { 0 });
        let stop = CancellationToken::new();
        let _stop_on_drop = stop.clone().drop_guard();
        let write = |share| {
            let (target, tree) = (Arc::clone(&target), Arc::clone(transfer.tree));
            let (limits, stop) = (transfer.limits, stop.clone());
            blocking::run(move |_| {
                let walk = Walk { tree: &tree, limits, opens_files: true, share, stop: &stop };
                writer::write(&target, &walk).inspect_err(|_| stop.cancel())
            })
        };
        // After a failure, too, every thread must have ended before anything else writes there.
        let mut sent = join_all(Share::each_of(1 + extra.len()).map(write)).await;
        // A thread that was stopped by another's failure says nothing about the cause.
        sent.retain(|share| {
            !matches!(
                share,
                Err(TransportError::Tree(TreeError { kind: TreeErrorKind::Stopped, .. }))
            )
        });
        target.unless_ended(sent.into_iter().collect())
    }

    /// Every call that wrote has reported its own success, so only the shares are left to add up.
    async fn verify(
        _: &Layout,
        transfer: &Transfer<'_>,
        sent: Self::Sent,
    ) -> Result<Arrived, TransportError> {
        Arrived::sum(sent.into_iter().map(|share| (share.tally, share.warnings)), transfer)
    }
}

/// What the threads of one transfer share.
struct Target {
    rootfs: Arc<Rootfs>,
    writable: WritableMounts,
    dest: Destination,
    /// The mode that `dest` keeps, in place of the one that the tree's top has.
    kept_mode: Option<u32>,
    /// The host's ids for the job's owner.
    owner: Owner,
    /// The host's ids for the container's root.
    root: Owner,
    /// For each file with several names, its inode in the container and its first path there.
    first_names: Mutex<SpillMap>,
    progress: Arc<Progress>,
    written: Written,
    container_lock: Weak<dyn Send + Sync>,
}

impl Target {
    /// The threads may write for as long as the caller keeps the second value.
    fn of(transfer: &Transfer<'_>) -> Result<(Arc<Self>, Arc<dyn Send + Sync>), TransportError> {
        let Facts { direct, dest, owner, replaces, .. } = transfer.facts;
        // A plan takes `direct` only if it has both.
        let (Some(rootfs), Ok(writable)) = (transfer.rootfs, direct) else {
            return Err(TransportError::Incomplete);
        };
        let on_host = |owner| {
            rootfs
                .ids_on_host(owner)
                .ok_or_else(|| TransportError::OwnerNotSet(dest.path.clone(), owner))
        };
        let container_lock: Arc<dyn Send + Sync> = Arc::new(transfer.container_lock.clone());
        let target = Self {
            rootfs: Arc::clone(rootfs),
            writable: writable.clone(),
            dest: dest.clone(),
            kept_mode: dest.existing_mode.filter(|_| !replaces),
            owner: on_host(*owner)?,
            root: on_host(Owner { uid: 0, gid: 0 })?,
            first_names: Mutex::default(),
            progress: Arc::clone(transfer.progress),
            written: transfer.written.clone(),
            container_lock: Arc::downgrade(&container_lock),
        };
        Ok((Arc::new(target), container_lock))
    }

    /// A thread holds this while it changes a directory. One that lags behind its cancelled job
    /// thus keeps the next job out for that call, and makes no further one.
    fn keep_lock(&self, stop: &CancellationToken) -> Result<impl Sized + use<>, TransportError> {
        self.progress.beat();
        let lock = self.container_lock.upgrade().filter(|_| !stop.is_cancelled());
        lock.ok_or_else(|| TreeError::new(&self.dest.path, TreeErrorKind::Stopped).into())
    }

    fn open(&self, path: &Path) -> Result<Directory<'_>, WriteError> {
        self.rootfs.directory(path, &self.writable, self.owner)
    }

    /// The end of the container's process spoils a success, and explains a failure.
    fn unless_ended<T>(&self, result: Result<T, TransportError>) -> Result<T, TransportError> {
        if self.rootfs.is_alive() { result } else { Err(TransportError::ProcessEnded) }
    }
}
