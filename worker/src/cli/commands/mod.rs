//! One module for each command. Its `Args` are its flags, and its doc comment here is its help.

mod cache;
mod cancel;
mod dead;
mod declare;
mod doctor;
mod download;
mod dry_run;
mod events;
mod exec;
mod health;
mod import;
mod lease;
mod local;
mod sandboxes;
mod snapshots;
mod status;
mod submit;
mod worker;

use clap::CommandFactory;
use longshore_messages::{answer_schema, call_schema, event_schema, job_schema};

use super::{
    Cli,
    args::{LocalArgs, WorkerArgs},
    exit::{CommandResult, Exit},
    output,
};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Take jobs from RabbitMQ and carry them out
    #[command(after_help = worker::EXAMPLES)]
    Worker(WorkerArgs),
    /// Load a tree into a container, with no broker
    #[command(after_help = import::EXAMPLES)]
    Import(import::Args),
    /// Publish a job and follow it to its verdict
    #[command(after_help = submit::EXAMPLES)]
    Submit(submit::Args),
    /// Run a command in a job's sandbox
    #[command(after_help = exec::EXAMPLES)]
    Exec(exec::Args),
    /// Copy a directory or a file out of a job's sandbox
    #[command(after_help = download::EXAMPLES)]
    Download(download::Args),
    /// Print the end of what a sandbox's own command has printed
    Logs(exec::LogsArgs),
    /// Fail a queued or running job as `cancelled`
    Cancel(cancel::Args),
    /// Remove a job's container now, and cancel the job if it is unfinished
    Release(lease::ReleaseArgs),
    /// Set when a job's container ends
    #[command(
        after_help = "Example:\n  longshore renew task-17 15m",
        allow_missing_positional = true
    )]
    Renew(lease::RenewArgs),
    /// List the containers that the pool has created or given a lease
    Sandboxes(sandboxes::Args),
    /// Keep the files of a job's sandbox, so that others can start from them
    #[command(after_help = snapshots::EXAMPLES)]
    Snapshot(snapshots::TakeArgs),
    /// List the pool's snapshots, or remove some
    #[command(after_help = snapshots::EXAMPLES)]
    Snapshots(snapshots::Args),
    /// Follow the stream of events
    #[command(after_help = events::EXAMPLES)]
    Events(events::Args),
    /// Show the pool's queues and jobs, or one job
    Status(status::Args),
    /// List, replay or purge rejected messages
    #[command(after_help = dead::EXAMPLES)]
    Dead(dead::Args),
    /// List or prune what the workers have fetched
    #[command(after_help = cache::EXAMPLES)]
    Cache(cache::Args),
    /// Check all that a worker needs, and say how to mend it
    Doctor(doctor::Args),
    /// Ask a running worker whether it is ready
    Health(health::Args),
    /// Declare the pool's queues, as a worker does when it starts
    Declare(declare::Args),
    /// Serve one program over standard input and output, with no broker
    Local(LocalArgs),
    /// Print the JSON Schema of a message
    Schema { of: SchemaOf },
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(longshore completions bash)")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum SchemaOf {
    Job,
    Event,
    Call,
    Answer,
}

impl Command {
    pub async fn run(self) -> CommandResult {
        let print = |text: &str| output::line(text).map(|()| Exit::Done);
        match self {
            Self::Worker(args) => worker::run(args).await,
            Self::Import(args) => import::run(args).await,
            Self::Submit(args) => submit::run(args).await,
            Self::Exec(args) => exec::run(args).await,
            Self::Download(args) => download::run(args).await,
            Self::Local(args) => local::run(args).await,
            Self::Logs(args) => exec::logs(args).await,
            Self::Cancel(args) => cancel::run(args).await,
            Self::Release(args) => lease::release(args).await,
            Self::Renew(args) => lease::renew(args).await,
            Self::Sandboxes(args) => sandboxes::run(args).await,
            Self::Snapshot(args) => snapshots::take(args).await,
            Self::Snapshots(args) => snapshots::run(args).await,
            Self::Events(args) => events::run(args).await,
            Self::Status(args) => status::run(args).await,
            Self::Dead(args) => dead::run(args).await,
            Self::Cache(args) => cache::run(&args),
            Self::Doctor(args) => doctor::run(args).await,
            Self::Health(args) => health::run(args).await,
            Self::Declare(args) => declare::run(args).await,
            Self::Schema { of: SchemaOf::Job } => print(&job_schema()),
            Self::Schema { of: SchemaOf::Event } => print(&event_schema()),
            Self::Schema { of: SchemaOf::Call } => print(&call_schema()),
            Self::Schema { of: SchemaOf::Answer } => print(&answer_schema()),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "longshore", &mut script);
                print(String::from_utf8_lossy(&script).trim_end())
            }
        }
    }
}
