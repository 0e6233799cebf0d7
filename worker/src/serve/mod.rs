//! The core's intakes and outlets, and the worker's process around it.

pub mod broker;
mod health;
pub mod local;
pub mod memory;
pub mod pipe;
pub mod worker;
