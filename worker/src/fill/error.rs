//! How filling a container fails.

use indicatif::HumanBytes;

use super::{
    overlay::{OverlayError, Unavailable},
    plan::{PlanError, Refusal},
    transport::TransportError,
};
use crate::{
    engine::EngineError,
    retry::{Retry, Retryable},
    sandbox::SandboxError,
    snapshot::{self, SnapshotError},
    source::{origin::OriginError, tree::TreeError, upload::UploadError},
};

#[derive(Debug, thiserror::Error)]
pub enum FillError {
    #[error(transparent)]
    Origin(#[from] OriginError),
    #[error(transparent)]
    Upload(#[from] UploadError),
    #[error(transparent)]
    Tree(#[from] TreeError),
    #[error(transparent)]
    Plan(#[from] Refusal),
    #[error(transparent)]
    Transport(#[from] TransportError),
    #[error(transparent)]
    Sandbox(#[from] SandboxError),
    #[error(transparent)]
    Overlay(#[from] OverlayError),
    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
    #[error("{label} needs {}, but the engine's disk has {} to spare; import less, or free some of that disk", HumanBytes(*.wanted), HumanBytes(*.room))]
    NoRoom { label: String, wanted: u64, room: u64 },
}

impl From<EngineError> for FillError {
    fn from(error: EngineError) -> Self {
        Self::Sandbox(error.into())
    }
}

impl From<Unavailable> for FillError {
    fn from(why: Unavailable) -> Self {
        Self::Overlay(why.into())
    }
}

impl From<snapshot::Refusal> for FillError {
    fn from(why: snapshot::Refusal) -> Self {
        Self::Snapshot(why.into())
    }
}

impl From<PlanError> for FillError {
    fn from(error: PlanError) -> Self {
        match error {
            PlanError::Refused(error) => error.into(),
            PlanError::Engine(error) => error.into(),
            PlanError::Tree(error) => error.into(),
            PlanError::Sandbox(error) => error.into(),
            PlanError::Transport(error) => error.into(),
        }
    }
}

impl Retryable for FillError {
    fn retry(&self) -> Retry {
        match self {
            Self::Origin(error) => error.retry(),
            Self::Upload(error) => error.retry(),
            Self::Tree(error) => error.retry(),
            Self::Plan(error) => error.retry(),
            Self::Transport(error) => error.retry(),
            Self::Sandbox(error) => error.retry(),
            Self::Overlay(error) => error.retry(),
            Self::Snapshot(error) => error.retry(),
            Self::NoRoom { .. } => Retry::Permanent,
        }
    }
}
