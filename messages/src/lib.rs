//! The messages of Longshore, a pool of workers that load source trees into containers.
//!
//! A producer publishes a [`Job`] to its [`Pool`]'s queue and gets an [`Event`] back. This crate
//! has the types, their validation and the broker's names. It does no I/O: bring an AMQP client.
//!
//! ```
//! use longshore_messages::{FileOrigin, GitOrigin, Job, Pool, Source};
//!
//! let app = GitOrigin::new("https://git.example/acme/app.git").reference("v2.1");
//! let job = Job::new("scan-42", "sandbox-42")
//!     .source(Source::git(app, "/workspace/app").exclude("docs/"))
//!     .source(Source::file(FileOrigin::text("Find the bug.\n"), "/workspace/task.md"))
//!     .source(Source::copy("/srv/rules", "/workspace/rules"))
//!     .owner("agent");
//!
//! // Publish `body` to `queue` through the default exchange, with `mandatory` and confirms.
//! let (queue, body) = (Pool::default().jobs_queue(), job.to_json()?);
//! assert_eq!(queue, "longshore.jobs.default");
//! assert_eq!(Job::parse(&body)?, job);
//! # Ok::<(), longshore_messages::InvalidJob>(())
//! ```
//!
//! `examples/submit.rs` is a whole producer, which also waits for the verdict.

#![forbid(unsafe_code)]

mod answer;
mod call;
mod codes;
mod control;
mod create;
mod event;
mod invalid;
mod job;
mod lenient;
mod names;
mod origin;
mod parse;
mod schema;
mod setup;
mod snapshot;
mod source;
mod text;
mod timestamp;
mod upload;
mod validate;

pub use answer::{Answer, CallError, CommandEnd, SandboxInfo, Stream};
pub use call::{Call, CallKind, CommandInput, Program, Start, TerminalSize};
pub use codes::{
    Activity, CallErrorCode, Compensation, ErrorCode, EventKind, ReleaseReason, Route, SkipReason,
    WarningCode,
};
pub use control::{Cancel, Control, Release, Renew, VerdictRequest};
pub use create::{Create, Network};
pub use event::{
    ContainerRef, Endpoints, ErrorInfo, Event, EventData, InvalidEvent, Owner, PublishedPort,
    SkippedPath, SourceReport, Warning,
};
pub use invalid::InvalidJob;
pub use job::{Job, Metadata, OnFailure, Transport};
pub use names::{EVENTS_EXCHANGE, InvalidPool, Pool};
pub use origin::{ArchiveOrigin, FileOrigin, GitOrigin};
pub use schema::{answer_schema, call_schema, event_schema, job_schema};
pub use setup::{SetupCommand, SetupReport};
pub use snapshot::{SnapshotInfo, SnapshotRequest};
pub use source::{Method, Origin, Source, Symlinks, Unreadable};
pub use timestamp::{InvalidTimestamp, Timestamp};
pub use upload::{ListedEntry, Piece, Upload, UploadStep, UploadedTree};
