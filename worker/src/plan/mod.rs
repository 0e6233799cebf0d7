//! Chooses how one source gets into its container. `probe` gathers facts, and `decide` turns them
//! into a plan without any I/O. The transport then carries the plan out.

mod decide;
mod emptiness;
mod error;
mod locate;
mod probe;
mod system_directories;
#[cfg(test)]
mod tests;

pub use self::{
    decide::{Plan, decide},
    error::{Cause, PlanError, Refusal},
    locate::{Locator, Sight},
    probe::Probe,
};
