//! What the process tells its operator: logs and metrics.

pub mod logs;
pub mod metrics;
