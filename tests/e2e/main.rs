//! Tests of the real binary against a real broker and engine. Run them with `scripts/test`.
//!
//! - `import`: what arrives in a container. These need no broker, and run on every engine.
//! - `origins`: sources from git, archives and inline files, and the cache.
//! - `queue`: the worker's promises.
//! - `life`: a sandbox's life: set-up, leases and capacity.
//! - `upgrade`: what a release has stored.
//! - `cli`: the commands.
//! - `host`: tests that start servers of their own, and so need root on Debian.
//! - `large`: sizes that take minutes; `scripts/test --all` runs them.

mod cli;
mod host;
mod import;
mod large;
mod life;
mod origins;
mod queue;
mod upgrade;
