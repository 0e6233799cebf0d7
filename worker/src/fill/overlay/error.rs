//! Why a sandbox gets no overlay.

use std::{io, path::PathBuf};

use crate::{
    printable,
    retry::{self, Retry, Retryable},
};

/// The tree is then copied. Each text completes the sentence "the tree was copied, because".
#[derive(Debug, thiserror::Error)]
pub enum Unavailable {
    #[error("Podman cannot give a container an overlay that goes with it")]
    Podman,
    #[error("the engine is rootless, so its overlays cannot rename or delete every directory")]
    Rootless,
    #[error("the profile limits the container's disk space, which an overlay would get around")]
    StorageLimit,
    #[error("the profile chooses a user namespace, in which a base could have the wrong owners")]
    UserNamespace,
    #[error("the mount at {} would hide some of an overlay", printable::path(.0))]
    Hidden(PathBuf),
    #[error("the owner has other ids in the container than in its image")]
    OtherOwner,
    #[error("the image declares a volume whose path is relative, or holds `..`")]
    ImageVolume,
    #[error("the engine does not allow a call that an overlay needs: {0}")]
    Forbidden(String),
    #[error(
        "the path of the engine's volumes has a character that cannot stand in an overlay's options"
    )]
    VolumePath,
    #[error("the engine could not mount an overlay: {0}")]
    NotMounted(String),
}

#[derive(Debug, thiserror::Error)]
pub enum OverlayError {
    /// This never becomes a verdict: the tree is copied.
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
    /// This never becomes a verdict: the job waits.
    #[error("another job is making the base")]
    Busy,
    #[error(
        "the base or its helper was removed while the container was made; try again, and check what prunes this engine"
    )]
    Removed,
    #[error(
        "cannot lock the base in the cache directory: {0}; check --cache-dir, and its free space"
    )]
    Lock(io::Error),
}

impl Retryable for OverlayError {
    fn retry(&self) -> Retry {
        match self {
            Self::Lock(error) if retry::is_shortage(error) => Retry::Shortage,
            _ => Retry::Transient,
        }
    }
}
