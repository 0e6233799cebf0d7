//! `longshore snapshot` and `longshore snapshots`

use std::time::{Duration, SystemTime};

use indicatif::HumanBytes;
use longshore_messages::{Answer, Call, CallKind, Event, Job, SnapshotInfo};
use serde_json::json;

use crate::{
    call::JobStatus,
    cli::{
        args::{BrokerArgs, StateArgs, ttl},
        exit::{CliError, CommandResult, Exit},
        output, summary, table,
    },
    printable,
    serve::{memory::Queue, pipe},
};

pub const EXAMPLES: &str = "\
Examples:
  id=$(longshore snapshot task-17 --ttl 2h)
  longshore submit try-1 --snapshot $id --ttl 15m
  longshore snapshots
  longshore snapshots remove $id";

#[derive(clap::Args)]
pub struct TakeArgs {
    /// The sandbox's job
    #[arg(required_unless_present = "container", conflicts_with = "container")]
    job_id: Option<String>,
    /// The sandbox's container, in place of its job
    #[arg(long, value_name = "NAME")]
    container: Option<String>,
    /// How long the snapshot stays after each use [default: a day]
    #[arg(long, value_name = "TIME", value_parser = ttl)]
    ttl: Option<Duration>,
    /// Print the terminal event as JSON, and not just the snapshot's id
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pool: PoolArgs,
}

#[derive(clap::Args)]
pub struct Args {
    #[arg(default_value = "list")]
    action: Action,
    /// The snapshots that are meant [default for `list`: all]
    #[arg(value_name = "ID", required_if_eq_any = [("action", "remove"), ("action", "rm")])]
    ids: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pool: PoolArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Action {
    /// Show them
    List,
    /// Start no more sandboxes from them, and delete each once no sandbox uses it
    #[value(alias = "rm")]
    Remove,
}

#[derive(clap::Args)]
struct PoolArgs {
    /// Ask the pool of your `local()` programs, with no broker
    #[arg(long)]
    local: bool,
    #[command(flatten)]
    state: StateArgs,
    #[command(flatten)]
    broker: BrokerArgs,
}

impl PoolArgs {
    async fn ask(&self, call: &Call) -> Result<Answer, CliError> {
        if !self.local {
            return self.broker.ask(call).await;
        }
        let answer = Answer::parse(&self.ask_local(Queue::Calls, &call.to_bytes()).await?);
        let answer = answer.map_err(CliError::unavailable)?;
        answer.error.clone().map_or(Ok(answer), |error| Err(error.into()))
    }

    /// Gives the job's terminal event.
    async fn run(&self, job: &Job) -> Result<Vec<u8>, CliError> {
        if self.local {
            return self.ask_local(Queue::Jobs, &job.to_json()?).await;
        }
        let client = self.broker.connect("snapshot").await?;
        let mut inbox = client.inbox().await?;
        client.submit(&job.id, &job.to_json()?, Some(&inbox)).await?;
        let reply = inbox.next().await?;
        client.close().await;
        Ok(reply.body().to_vec())
    }

    async fn ask_local(&self, queue: Queue, body: &[u8]) -> Result<Vec<u8>, CliError> {
        let asked = pipe::ask_once(&self.state.directory(), queue, body).await;
        asked.map_err(|error| {
            CliError::Unavailable(format!("`longshore local` gave no answer: {error}"))
        })
    }
}

pub async fn take(args: TakeArgs) -> CommandResult {
    // This also ends the command at once if the pool has no worker.
    let mut asking = Call::new(CallKind::Status);
    asking.job_id.clone_from(&args.job_id);
    let status = serde_json::from_slice::<JobStatus>(&args.pool.ask(&asking).await?.data).ok();
    let container = args.container.or(status.and_then(|status| Some(status.container?.id)));
    let container = container.ok_or_else(|| {
        CliError::Usage(format!(
            "the pool has no container for the job `{}`; check --pool or --local, or give a container's name with --container",
            printable::text(args.job_id.unwrap_or_default())
        ))
    })?;
    let mut job = Job::new(uuid::Uuid::new_v4().to_string(), container).snapshot(args.ttl);
    job.results_queue = Some(false);
    let body = args.pool.run(&job).await?;
    let event = Event::parse(&body).map_err(CliError::unavailable)?;
    match &event.data.snapshot_info {
        Some(snapshot) if !args.json => {
            event.data.warnings.iter().flatten().map(summary::warning).for_each(output::note);
            output::line(printable::text(&snapshot.id)).map(|()| Exit::Done)
        }
        _ => summary::print_verdict(&event, &body, args.json),
    }
}

pub async fn run(args: Args) -> CommandResult {
    let mut found = Vec::new();
    if args.action == Action::List {
        found = args.pool.ask(&Call::new(CallKind::Snapshots)).await?.snapshots;
        found.retain(|snapshot| args.ids.is_empty() || args.ids.contains(&snapshot.id));
        output::either(args.json, &json!(found), listing(&found))?;
    } else {
        for id in &args.ids {
            let mut call = Call::new(CallKind::RemoveSnapshot);
            call.snapshot = Some(id.clone());
            found.extend(args.pool.ask(&call).await?.snapshots);
        }
        if args.json || !found.is_empty() {
            output::either(
                args.json,
                &json!(found),
                Vec::from_iter(found.iter().map(removal)).join("\n"),
            )?;
        }
    }
    let missing = Vec::from_iter(args.ids.iter().filter(|id| found.iter().all(|it| it.id != **id)));
    for id in &missing {
        output::note(format_args!(
            "error: the pool has no snapshot `{}`; an id ends in its pool's name, so check --pool or --local",
            printable::text(id)
        ));
    }
    Ok(if missing.is_empty() { Exit::Done } else { Exit::Failed })
}

fn removal(snapshot: &SnapshotInfo) -> String {
    printable::text(match snapshot.sandboxes {
        0 => format!("{} is removed", snapshot.id),
        users => format!("{} goes with the last sandbox that uses it, of {users}", snapshot.id),
    })
}

fn listing(snapshots: &[SnapshotInfo]) -> String {
    let cells = snapshots.iter().map(|it| {
        let is_ready = it.state == "ready";
        [
            it.id.clone(),
            it.image.clone(),
            if it.prepared { "prepared" } else { "taken" }.to_owned(),
            HumanBytes(it.bytes).to_string(),
            table::roughly(SystemTime::from(it.made_at).elapsed().unwrap_or_default()),
            if is_ready { table::lease(Some(it.expires_at)) } else { it.state.clone() },
            it.sandboxes.to_string(),
        ]
    });
    table::of(["ID", "IMAGE", "KIND", "SIZE", "AGE", "LEASE", "SANDBOXES"], cells)
}
