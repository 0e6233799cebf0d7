//! The containers that the pool answers for. **A sandbox's whole life is in `life.rs`.**

mod containers;
mod error;
pub mod leases;
mod life;
mod profiles;
mod reconciler;
mod rounds;
mod spec;
mod stop;

pub use self::{
    containers::{Containers, Identified},
    error::SandboxError,
    leases::Terms,
    life::{Cause, Sandbox, State},
    profiles::{ProfileError, Profiles},
    reconciler::{Halt, Hearing, Reconciler},
    rounds::{Rounds, Upkeep},
    spec::{MANAGED_LABEL, POOL_LABEL, Specs},
    stop::{Stop, without_log},
};
