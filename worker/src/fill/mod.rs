//! From a local tree into a container.

pub mod overlay;
pub mod plan;
pub mod rootfs;
pub mod transport;
