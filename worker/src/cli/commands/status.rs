//! `longshore status`: the queues from the broker, the jobs from the ledger.

use longshore_messages::{Pool, Timestamp};
use serde_json::{Map, Value, json};

use crate::{
    cli::{
        args::{BrokerArgs, StateArgs},
        exit::{CliError, CommandResult, Exit},
        output, summary,
    },
    lifecycle::{Ledger, LedgerError, Record, Stage, Wait},
    printable,
    serve::broker::{self, BrokerError},
};

const RECENT_JOBS: u32 = 10;
const UNFINISHED_JOBS: u32 = 1000;
/// Thousands of jobs may wait for a place, and the text shows only the first of them.
const SHOWN_PARKED_JOBS: usize = 10;

#[derive(clap::Args)]
pub struct Args {
    /// Show this job alone, which needs no broker
    job_id: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    state: StateArgs,
    #[command(flatten)]
    broker: BrokerArgs,
}

/// A part of the status, in both forms.
struct View {
    json: Value,
    lines: Vec<String>,
}

pub async fn run(args: Args) -> CommandResult {
    let pool = &args.broker.pool;
    let ledger = Ledger::open_read_only(&args.state.directory(), pool, false);
    if let Some(job_id) = &args.job_id {
        let view = one_job(&ledger?, job_id, pool)?;
        output::either(args.json, &view.json, view.lines.join("\n"))?;
        return Ok(Exit::Done);
    }

    // Each half is worth seeing when the other is what is broken.
    let (queues, jobs) = (queues(&args.broker).await, ledger.and_then(|ledger| jobs(&ledger)));
    // A producer's host has no ledger, and nothing is wrong with that.
    let is_whole = queues.is_ok() && matches!(jobs, Ok(_) | Err(LedgerError::Missing(_)));
    let (mut json, mut lines, mut problems) =
        (Map::new(), vec![format!("pool {pool}")], Vec::new());
    for part in [queues.map_err(|error| error.to_string()), jobs.map_err(|error| error.to_string())]
    {
        match part {
            Ok(view) => {
                json.extend(view.json.as_object().cloned().unwrap_or_default());
                lines.extend(view.lines);
            }
            Err(problem) => {
                output::note(format_args!("warning: {problem}"));
                problems.push(problem);
            }
        }
    }
    json.extend([
        ("pool".to_owned(), json!(pool.as_str())),
        ("problems".to_owned(), json!(problems)),
    ]);
    output::either(args.json, &json.into(), lines.join("\n"))?;
    Ok(if is_whole { Exit::Done } else { Exit::NoVerdict })
}

async fn queues(args: &BrokerArgs) -> Result<View, BrokerError> {
    let client = args.connect("status").await?;
    let (mut json, mut lines) =
        (Map::new(), vec![format!("\n{:>8} {:>9}  queue", "waiting", "consumers")]);
    for queue in broker::queue_names(&args.pool) {
        let depth = client.depth(&queue).await?;
        lines.push(format!("{:>8} {:>9}  {queue}", depth.messages, depth.consumers));
        json.insert(queue, json!(depth));
    }
    client.close().await;
    Ok(View { json: json!({"queues": json}), lines })
}

fn jobs(ledger: &Ledger) -> Result<View, LedgerError> {
    let (running, waiting) = ledger
        .unfinished(UNFINISHED_JOBS)?
        .into_iter()
        .partition(|record| is_running(ledger, record));
    let groups: [(_, Vec<Record>); 4] = [
        ("running", running),
        ("waiting", waiting),
        ("owed_removals", ledger.owed_removals()?),
        ("recent", ledger.recently_finished(RECENT_JOBS)?),
    ];
    let backlog = ledger.backlog()?;
    let parked = backlog.waiting.iter().find(|(wait, _)| *wait == Wait::Capacity);
    let parked = parked.map_or(0, |(_, count)| *count as usize);
    let (mut json, mut lines) = (Map::new(), vec![format!("\nsandboxes: {}", backlog.sandboxes)]);
    json.insert("sandboxes".to_owned(), backlog.sandboxes.into());
    for (name, records) in groups {
        let views: Vec<_> = records.iter().map(|record| describe(ledger, record)).collect();
        let others =
            records.iter().filter(|record| record.waiting_for() != Some(Wait::Capacity)).count();
        let total = others + if name == "waiting" { parked } else { 0 };
        lines.push(format!("\n{}: {total}", name.replace('_', " ")));
        let shown = views.iter().take(others + SHOWN_PARKED_JOBS);
        let hidden = total.saturating_sub(shown.len());
        lines.extend(shown.filter_map(|view| Some(format!("  {}", view.lines.first()?))));
        lines.extend((hidden > 0).then(|| format!("  and {hidden} more that wait for a place")));
        json.insert(name.to_owned(), views.into_iter().map(|view| view.json).collect());
    }
    let grants = ledger.grants_in_use();
    if grants.len() > 1 {
        lines.push(
            "\nthe workers have different grants, so a job's verdict depends on who takes it:"
                .to_owned(),
        );
        lines.extend(grants.iter().map(|flags| format!("  {flags}")));
    }
    json.insert("grants".to_owned(), grants.into());
    Ok(View { json: json.into(), lines })
}

fn one_job(ledger: &Ledger, job_id: &str, pool: &Pool) -> Result<View, CliError> {
    let record = ledger.record(job_id)?.ok_or_else(|| {
        let id = printable::text(job_id);
        CliError::Unavailable(format!("pool `{pool}` has no record of `{id}`: it is still queued, was rejected, or ended over a week ago"))
    })?;
    let mut view = describe(ledger, &record);
    view.lines.extend(record.verdict().iter().flat_map(|event| summary::setup_output(&event.data)));
    // The verdict never changes, so it may tell of a lease that has.
    view.lines.extend(ledger.sandbox_of(&record)?.map(|sandbox| {
        match (sandbox.reason, sandbox.expires_at) {
            (Some(reason), _) if sandbox.outcome.is_some() => {
                format!("now: the container is gone ({reason})")
            }
            (Some(reason), _) => format!("now: the container is being removed ({reason})"),
            (None, Some(end)) => {
                format!("now: the container is leased until {}", Timestamp::from(end))
            }
            (None, None) => "now: the container has no lease".to_owned(),
        }
    }));
    Ok(view)
}

/// A job that waits takes its lock now and then to look, and is still waiting.
fn is_running(ledger: &Ledger, record: &Record) -> bool {
    record.waiting_for().is_none() && ledger.is_running(&record.job_id)
}

/// The view's first line can stand alone.
fn describe(ledger: &Ledger, record: &Record) -> View {
    let body = if let Stage::Sealed(body) = &record.stage { body.as_slice() } else { &[] };
    let event = record.verdict();
    let state = match &event {
        Some(event) => event.kind().to_string(),
        None if is_running(ledger, record) => "running".to_owned(),
        None => "waiting".to_owned(),
    };
    let (changed, container) = (Timestamp::from(record.updated_at), record.container());
    let name = container.map_or("not known yet", |container| &container.name);
    let waiting_for = record.waiting_for().map(Wait::as_str);
    let reason = waiting_for.map(|reason| format!(" ({reason})")).unwrap_or_default();
    let headline = event.as_ref().map_or_else(
        || {
            format!(
                "{} {state}{reason}: attempt {}, container {name}",
                record.job_id, record.attempts
            )
        },
        summary::one_line,
    );
    let mut lines = vec![format!("{changed} {headline}")];
    lines.extend(
        event.iter().flat_map(|event| event.data.warnings.iter().flatten()).map(summary::warning),
    );
    if record.owes_removal() {
        lines.push(format!("container {name} is still to be removed; the workers keep trying"));
    }
    let json = json!({
        "job_id": record.job_id,
        "state": state,
        "waiting_for": waiting_for,
        "attempts": record.attempts,
        "container": container,
        "owes_removal": record.owes_removal(),
        "updated_at": changed,
        "event": serde_json::from_slice::<Value>(body).ok(),
    });
    View { json, lines }
}
