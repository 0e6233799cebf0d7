//! Snapshots: the files of a sandbox at one moment, from which others start. **A snapshot's whole
//! life is in `life.rs`.** How one is taken, and what it is in the engine, is in `fill/snapshot`.

mod content;
mod error;
pub mod leases;
mod life;
mod reconciler;

use async_trait::async_trait;

pub use self::{
    content::{Content, Layer, Stack, Top, total_bytes},
    error::{Refusal, SnapshotError},
    life::{Cause, KEEPER_PREFIX, Snapshot, State},
    reconciler::Snapshots,
};
use crate::engine::EngineError;

/// What a snapshot's life asks of the engine. Each call is safe to repeat.
#[async_trait]
pub trait Store: Send + Sync {
    /// Whether all that it consists of is there.
    async fn is_whole(&self, snapshot: &Snapshot) -> Result<bool, EngineError>;

    /// Breaks off the taking of a snapshot, and lets the container that was paused for it run on.
    async fn resume(&self, snapshot: &Snapshot, container_id: &str) -> Result<(), EngineError>;

    /// Says whether it is gone. What others are built on stays until they go.
    async fn discard(&self, snapshot: &Snapshot) -> Result<bool, EngineError>;
}
