//! Longshore loads source trees into containers. This crate is the `longshore` command; producers
//! want `longshore-messages`.
//!
//! A job goes this way, and docs/maintaining.md has the map:
//!
//! ```text
//! broker -> worker -> lifecycle -> origin -> tree -> plan -> transport -> sandbox -> broker
//! ```

// The commands, and the way of a job.
mod cli;
mod fill;
mod lifecycle;
mod sandbox;
mod serve;
mod source;
mod worker;

// What those are built on.
mod backoff;
mod blocking;
mod engine;
mod file_lock;
mod grants;
mod printable;
mod progress;
mod retry;
mod spill_map;
mod telemetry;
mod write_fault;

pub use cli::run;
