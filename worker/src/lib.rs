//! Longshore loads source trees into containers. This crate is the `longshore` command; producers
//! want `longshore-messages`.
//!
//! A job goes this way, and docs/maintaining.md has the map:
//!
//! ```text
//! serve -> schedule -> job -> source -> fill -> call -> sandbox -> serve
//! ```
//!
//! # Glossary
//!
//! | Word | Meaning |
//! |---|---|
//! | Attempt | One counted try at filling the container. A *refunded* one no longer counts. |
//! | Base | The one copy of a tree under its overlays. Released names in flags, metrics and volumes say `snapshot`. |
//! | Checkout | One commit in the cache, as a sandbox gets it. A *store* has its repository's objects. |
//! | Compensation | What becomes of a failed job's container |
//! | Delivery | One message from the intake. A job may have many. |
//! | Destination | Where a source's `dest` really is, past the container's symlinks |
//! | Facts | Plain data about a tree, a container and a destination, which the *probe* gathers |
//! | Fingerprint | A hash that tells a job from another with its id, or one state of a tree from another |
//! | Helper | A container through which the engine's API reaches a volume, or a sandbox's files |
//! | Keeper | The container that holds a snapshot's image and volumes, so that the engine keeps them |
//! | Phase | A timed part of a job. Its metric's label is `stage`, as released. |
//! | Pin | The commit that a job's ref named, which all its attempts load |
//! | Place | The right to one container. A job that waits in the broker for one is *parked*. |
//! | Plan | The chosen transport. Its *layout* says how that will do the copy. |
//! | Receipt | An unpacker's proof of how far it read |
//! | Record | One job's state in the ledger. It stands at a *stage*. |
//! | Run | One pass over a job, which ends in a verdict, a wait or a retry |
//! | Share | The part of a tree that one of several streams or threads carries |
//! | Snapshot | A sandbox's files at one moment. The sandboxes that start from it are its *children*. |
//! | Stack | What an overlay shows: a base, and the *layers* that snapshots have put on it |
//! | Survey | The walk that counts a tree before a copy. What it found is its *tally*. |
//! | Upkeep | The removal of helpers, volumes and bases that nobody needs |
//! | View | One sandbox's overlay on a stack |
//!
//! # Adding to it
//!
//! - **A source option.** Add it to `Source` and its rules, and write the schema anew with `longshore schema job`.
//!   Apply it through `Rules` in `source/tree/select.rs`, which every walk shares. Add its flag in `cli/args/job.rs`.
//!   Tests fail until the client and docs/messages.md have it too.
//! - **An origin.** Add it to `Origin` and its rules. Write `source/origin/NAME.rs`, which gives a `Tree`, and
//!   builds in the cache's scratch space. Give its errors codes in `job/error.rs`, and any grant a place in `grants.rs`.
//! - **A transport.** Add it to `Transport`, `Route` and `--transport`. Write `fill/transport/NAME/`, and gather any
//!   new fact in `fill/plan/probe.rs`. Add it to `fill/plan/tests.rs`, and to `every_way` in the import tests.

#![forbid(unsafe_code)]

// The commands, and the way of a job.
mod call;
mod cli;
mod fill;
mod job;
mod sandbox;
mod schedule;
mod serve;
mod snapshot;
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
