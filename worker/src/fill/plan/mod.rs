//! Chooses how one source gets into its container. `probe` gathers facts, and `decide` turns them
//! into a plan without any I/O. The transport then carries the plan out.

mod decide;
mod destination;
mod emptiness;
mod error;
mod locator;
mod mount_point;
mod overlap;
mod own_mounts;
mod probe;
mod system_directories;
#[cfg(test)]
mod tests;

pub use self::{
    decide::{Plan, decide},
    error::{Cause, PlanError, Refusal},
    locator::{Locator, Sight},
    overlap::{Input, InputKind},
    probe::{Probe, Wanted},
    system_directories::is_made_for_root,
};
