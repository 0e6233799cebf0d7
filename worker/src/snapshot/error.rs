//! How taking or using a snapshot fails.

use std::io;

use indicatif::HumanBytes;

use crate::{
    fill::overlay::Unavailable,
    retry::{self, Retry, Retryable},
    source::cache::NoRoom,
};

#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    #[error("pool `{pool}` has no snapshot `{id}`: {}", why_missing(.id, .pool))]
    NotFound { id: String, pool: String },
    #[error(
        "snapshot `{0}` is gone, since someone has pruned a part of it; take or prepare it again"
    )]
    Pruned(String),
    #[error(
        "the image `{0}` is a part of a snapshot; give that snapshot's id in `create.snapshot`"
    )]
    NamedAsImage(String),
    #[error(
        "the snapshot has an overlay, and this sandbox can have none, because {0}; use its parent's profile"
    )]
    NoOverlay(Unavailable),
    #[error("there can be no snapshot of this container: {0}")]
    Refused(#[from] Refusal),
    #[error("the snapshot is larger than {}; keep less in the sandbox, or raise --snapshot-size", HumanBytes(*.0))]
    TooLarge(u64),
    #[error(
        "the snapshot of {} does not fit: all together may take {}, and those that have to stay take {}; remove some, or raise --snapshot-size",
        HumanBytes(*.bytes), HumanBytes(*.limit), HumanBytes(*.taken)
    )]
    Full { bytes: u64, limit: u64, taken: u64 },
    #[error("on its way through the worker's cache, the snapshot {0}")]
    NoRoom(#[from] NoRoom),
    #[error("cannot pass the snapshot through the cache directory: {0}; check --cache-dir")]
    Spool(#[from] io::Error),
    #[error(
        "the snapshot broke off, since its sandbox was resumed, or something that it needs was removed; try again"
    )]
    Disturbed,
    /// This never becomes a verdict: the job waits.
    #[error("another job is preparing the snapshot")]
    BeingPrepared,
    /// This never becomes a verdict: the job waits.
    #[error("the pool has no free place")]
    NoPlace,
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("this pool has not created it, or an earlier release has; make the sandbox anew")]
    NotOwn,
    #[error("it is not running; keep it up, as `create.idle` does")]
    Stopped(Option<i64>),
    #[error(
        "it has a kernel of its own, as under gVisor, which may keep writes to itself; use a profile with the runtime runc"
    )]
    OwnKernel,
    #[error(
        "it shares the processes of the host or of another container; use a profile without PidMode"
    )]
    SharedProcesses,
    #[error(
        "a source was copied below {0}, which is a tmpfs, a named volume or a directory of the host, and so would be missing; load it elsewhere"
    )]
    Unkept(String),
    /// In the guest's words.
    #[error("{0}")]
    Files(String),
}

fn why_missing(id: &str, pool: &str) -> String {
    match id.split_once('.') {
        None => "give its whole id, which ends in a dot and its pool's name".into(),
        Some((_, "local")) if pool != "local" => "start from it with `local()` in Python".into(),
        Some((_, its)) if its != pool => format!("send the job to the pool `{its}`"),
        _ => "its lease has ended, or it was removed, evicted or pruned; take or prepare it again"
            .into(),
    }
}

impl Retryable for SnapshotError {
    fn retry(&self) -> Retry {
        match self {
            Self::NoRoom(error) => error.retry(),
            Self::Spool(error) if retry::is_shortage(error) => Retry::Shortage,
            Self::Spool(_) | Self::Disturbed => Retry::Transient,
            _ => Retry::Permanent,
        }
    }
}
