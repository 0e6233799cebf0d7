//! Longshore loads source trees into containers. This crate is the `longshore` command; producers
//! want `longshore-messages`.
//!
//! A job goes this way, and docs/maintaining.md has the map:
//!
//! ```text
//! serve -> schedule -> job -> source -> fill -> call -> sandbox -> serve
//! ```

#![forbid(unsafe_code)]

// The commands, and the way of a job.
mod call;
mod cli;
mod fill;
mod job;
mod sandbox;
mod schedule;
mod serve;
mod source;

// What those are built on.
mod backoff;
mod blocking;
mod clock;
mod engine;
mod file_lock;
mod grants;
mod ledger;
mod outlet;
mod printable;
mod process_name;
mod progress;
mod retry;
mod settings;
mod spill_map;
mod supervisor;
mod telemetry;
mod write_fault;

#[cfg(test)]
mod simulation;

pub use cli::run;
