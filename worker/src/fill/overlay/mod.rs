//! The method `overlay`: one shared copy of a tree, its *base*, and a private view of it for each sandbox.
//!
//! All of it lives in the engine, as volumes with the pool's label:
//!
//! ```text
//! tree      holds the base. It is filled once, and never written again.
//! marker    is empty, and named after the base's key. It is made once the tree is whole.
//! layers    holds what one sandbox writes.
//! view      is the overlay of a tree and a directory of the layers, mounted at `dest`.
//! ```
//!
//! The view of a snapshot's child also shows that snapshot's layers, which lie in *frozen* volumes.
//!
//! A sandbox has all four, though it sees only the view. So the engine refuses to remove any of them
//! under it, and `docker rm -v` removes the last two, which are anonymous. Until then a *helper*, a
//! container that never runs, has each volume. No lock is needed for safety: a volume that no
//! container has is either a whole base, or left over. If a base goes just after a job has
//! found it, the job notices that once it has its container, and begins again.
//!
//! The volumes must be on a file system that can hold an overlay, such as ext4 or XFS. An engine that dies
//! while it creates or removes a container may leave an anonymous one with no label, for `docker volume prune`.
//! `import` keeps its bases under the pool `local`, and shares their making only through a `--cache-dir`.

mod base;
mod error;
mod guest;
mod helper;
mod last_use;
mod layers;
mod stacks;
mod upkeep;

use std::{path::Path, sync::Arc};

use tokio::sync::Mutex;

use self::last_use::LastUse;
pub use self::{
    base::Base,
    error::{OverlayError, Unavailable},
    helper::{Helper, NAME_PREFIX as HELPER_PREFIX},
    layers::{Layers, directories_in_image},
    upkeep::Room,
};
use crate::{
    engine::{Docker, Labels, VolumeMount},
    sandbox::POOL_LABEL,
};

/// Says what a volume is for. The layers cannot have a label, and a plain volume counts as a view.
const KIND_LABEL: &str = "longshore.volume";
const VIEW: &str = "view";
const FROZEN: &str = "frozen";
pub const FROZEN_PREFIX: &str = "longshore-frozen-";

/// The volumes of one pool: its bases, its views, and that of its guest.
pub struct Overlays {
    engine: Docker,
    pool: String,
    /// The most that the snapshots, and the bases which no container has, may take.
    max_bytes: u64,
    last_use: LastUse,
    /// The serial of the guest's volume, once that is known to be filled.
    filled_guest_volume: Mutex<Option<String>>,
    guest_removal: Arc<Mutex<()>>,
}

impl Overlays {
    pub fn new(engine: Docker, pool: &str, cache: &Path, max_bytes: u64) -> Self {
        Self {
            engine,
            pool: pool.to_owned(),
            max_bytes,
            last_use: LastUse::new(cache.join("snapshots").join(pool)),
            filled_guest_volume: Mutex::default(),
            guest_removal: Arc::default(),
        }
    }

    /// An empty volume at `dest`, which takes a copy where there can be no overlay. Like a view it
    /// hides what the image has there, and goes with its container.
    pub fn plain_volume(&self, dest: &str) -> VolumeMount {
        let labels = self.labels(&[(KIND_LABEL, VIEW)]);
        VolumeMount { dest: dest.to_owned(), labels, ..VolumeMount::default() }
    }

    /// These labels, and the pool's.
    pub fn labels(&self, labels: &[(&str, &str)]) -> Labels {
        let all = labels.iter().copied().chain([(POOL_LABEL, self.pool.as_str())]);
        all.map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
    }
}

fn random_name() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}
