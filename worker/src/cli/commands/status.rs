//! `longshore status`: the queues from the broker, the jobs from the ledger.

use longshore_messages::{Pool, Timestamp};
use serde_json::{Map, Value, json};

use crate::{
    cli::{
        args::{BrokerArgs, StateArgs},
        exit::{CliError, CommandResult, Exit},
        output, summary,
    },
    job::{Record, Stage, WaitReason},
    ledger::{Key, Ledger, LedgerError, Use},
    printable,
    sandbox::{Sandbox, State},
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
    let ledger = Ledger::open_read_only(&args.state.directory(), pool.as_str());
    if let Some(job_id) = &args.job_id {
        let view = one_job(&ledger?, job_id, pool)?;
        output::either(args.json, &view.json, view.lines.join("\n"))?;
        return Ok(Exit::Done);
    }

    // Each half is worth seeing when the other is what is broken.
    let (queues, jobs) = tokio::join!(queues(&args.broker), async { jobs(&ledger?).await });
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

async fn jobs(ledger: &Ledger) -> Result<View, LedgerError> {
    let (groups, parked, places) = ledger.try_read(|tables| {
        let unfinished = tables.unfinished_jobs(UNFINISHED_JOBS)?;
        let (running, waiting) =
            unfinished.into_iter().partition(|record| is_running(ledger, record));
        let mut owing = Vec::new();
        for sandbox in tables.present_sandboxes()?.iter().filter(|it| it.is_pending_removal()) {
            owing.extend(tables.job(sandbox.ended_by().unwrap_or(sandbox.job_id()))?);
        }
        let recent = tables.recent_jobs(RECENT_JOBS)?;
        let groups = [
            ("running", running),
            ("waiting", waiting),
            ("owed_removals", owing),
            ("recent", recent),
        ];
        Ok((groups, tables.count_waiting(WaitReason::Capacity)? as usize, tables.places_taken()?))
    })?;
    let (mut json, mut lines) = (Map::new(), vec![format!("\nsandboxes: {places}")]);
    json.insert("sandboxes".to_owned(), places.into());
    for (name, records) in groups {
        let views: Vec<_> = records.iter().map(|record| describe(ledger, record)).collect();
        let others = records
            .iter()
            .filter(|record| record.waiting_for() != Some(WaitReason::Capacity))
            .count();
        let total = others + if name == "waiting" { parked } else { 0 };
        lines.push(format!("\n{}: {total}", name.replace('_', " ")));
        let shown = views.iter().take(others + SHOWN_PARKED_JOBS);
        let hidden = total.saturating_sub(shown.len());
        lines.extend(shown.filter_map(|view| Some(format!("  {}", view.lines.first()?))));
        lines.extend((hidden > 0).then(|| format!("  and {hidden} more that wait for a place")));
        json.insert(name.to_owned(), views.into_iter().map(|view| view.json).collect());
    }
    let stuck = ledger.stuck_processes().await;
    for holder in &stuck {
        let locks = Some(holder.locks.join(", "))
            .filter(|locks| !locks.is_empty())
            .unwrap_or("no lock".to_owned());
        lines.push(format!(
            "\n{holder} seems frozen, and holds {}; resume or kill it",
            printable::text(locks)
        ));
    }
    json.insert("stuck".to_owned(), json!(stuck));
    let grants = ledger.locks().grants_in_use();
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
    let record = ledger.try_read(|tables| tables.job(job_id))?.ok_or_else(|| {
        let id = printable::text(job_id);
        CliError::Unavailable(format!("pool `{pool}` has no record of `{id}`: it is still queued, was rejected, or ended over a week ago"))
    })?;
    let mut view = describe(ledger, &record);
    view.lines.extend(record.verdict().iter().flat_map(|event| summary::setup_output(&event.data)));
    // The verdict never changes, so it may tell of a lease that has.
    view.lines.extend(sandbox_of(ledger, &record).and_then(|sandbox| present_state(&sandbox)));
    Ok(view)
}

fn sandbox_of(ledger: &Ledger, record: &Record) -> Option<Sandbox> {
    ledger.try_read(|tables| tables.sandbox_of(record)).ok().flatten()
}

fn present_state(sandbox: &Sandbox) -> Option<String> {
    let state = match (sandbox.state(), sandbox.release_reason(), sandbox.lease_end()) {
        (State::Gone, Some(reason), _) => format!("is gone ({reason})"),
        (State::Ending, Some(reason), _) => format!("is being removed ({reason})"),
        (State::Live, _, Some(end)) => format!("is leased until {}", Timestamp::from(end)),
        (State::Live, _, None) => "has no lease".to_owned(),
        _ => return None,
    };
    Some(format!("now: the container {state}"))
}

/// A job that waits takes its lock now and then to look, and is still waiting.
fn is_running(ledger: &Ledger, record: &Record) -> bool {
    record.waiting_for().is_none()
        && ledger.locks().use_of(Key::Job(&record.job_id), ledger.now()) != Use::Free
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
    let (changed, container) = (Timestamp::from(record.updated_at), record.container.as_ref());
    let name = container.map_or("not known yet", |container| &container.name);
    let waiting_for = record.waiting_for().map(WaitReason::as_str);
    let reason = waiting_for.map(|reason| format!(" ({reason})")).unwrap_or_default();
    let headline = event.as_ref().map_or_else(
        || {
            format!(
                "{} {state}{reason}: attempt {}, container {name}",
                record.job_id,
                record.attempts()
            )
        },
        summary::one_line,
    );
    let mut lines = vec![format!("{changed} {headline}")];
    lines.extend(
        event.iter().flat_map(|event| event.data.warnings.iter().flatten()).map(summary::warning),
    );
    let owes_removal =
        sandbox_of(ledger, record).is_some_and(|sandbox| sandbox.is_pending_removal());
    if owes_removal {
        lines.push(format!("container {name} is still to be removed; the workers keep trying"));
    }
    let json = json!({
        "job_id": record.job_id,
        "state": state,
        "waiting_for": waiting_for,
        "attempts": record.attempts(),
        "container": container,
        "owes_removal": owes_removal,
        "updated_at": changed,
        "event": serde_json::from_slice::<Value>(body).ok(),
    });
    View { json, lines }
}
