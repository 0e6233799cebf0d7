//! What the process tells its operator: logs and metrics.

pub mod logs;
pub mod metrics;
mod timings;

pub use self::timings::{Phase, Timings};
