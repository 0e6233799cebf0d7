//! Longshore loads source trees into containers. This crate is the `longshore` command; producers
//! want `longshore-messages`.
//!
//! Each module uses only those on the lines below it:
//!
//! ```text
//! cli                       the commands
//! worker                    slots, shutdown and the life of a delivery
//! import, broker, ledger    one import; RabbitMQ; what survives a crash
//! archive, engine           a tree as a tar stream; Docker
//! source                    the walk, and what it selects
//! telemetry, backoff, failure, progress, printable, spill_map
//! ```

mod archive;
mod backoff;
mod broker;
mod cli;
mod engine;
mod failure;
mod import;
mod ledger;
mod printable;
mod progress;
mod source;
mod spill_map;
mod telemetry;
mod worker;

pub use cli::run;
