//! What connects the core to the world.

pub mod broker;
