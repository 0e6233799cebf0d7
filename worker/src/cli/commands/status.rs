//! `longshore status`: the queues from the broker, the jobs from the ledger or else from a worker.

use longshore_messages::{Call, CallKind, Event};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::{
    call::{JobStatus, PoolStatus},
    cli::{
        args::{BrokerArgs, StateArgs},
        exit::{CliError, CommandResult, Exit},
        output, summary,
    },
    job::WaitReason,
    ledger::{Ledger, LedgerError},
    printable,
    serve::broker::{self, BrokerError},
};

/// Thousands of jobs may wait for a place, and the text shows only the first of them.
const SHOWN_PARKED_JOBS: usize = 10;

#[derive(clap::Args)]
pub struct Args {
    /// Show this job alone, which needs no broker on the pool's host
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
    let is_elsewhere = matches!(ledger, Err(LedgerError::Missing(_)));
    if let Some(job_id) = &args.job_id {
        let found = read(&args, ledger, async |ledger| JobStatus::read(ledger, job_id)).await?;
        let job = found.ok_or_else(|| {
            let id = printable::text(job_id);
            CliError::Unavailable(format!("pool `{pool}` has no record of `{id}`: it is still queued, was rejected, or ended over a week ago"))
        })?;
        output::either(args.json, &json!(job), in_full(&job).join("\n"))?;
        return Ok(Exit::Done);
    }

    // Each half is worth seeing when the other is what is broken.
    let (queues, jobs) = tokio::join!(queues(&args.broker), read(&args, ledger, PoolStatus::read));
    let jobs = jobs.map(|status| jobs_view(&status));
    // A producer's host has no ledger, and a pool need not have a worker.
    let is_whole = queues.is_ok() && (jobs.is_ok() || is_elsewhere);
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

async fn read<T: DeserializeOwned>(
    args: &Args,
    ledger: Result<Ledger, LedgerError>,
    from_ledger: impl AsyncFnOnce(&Ledger) -> Result<T, LedgerError>,
) -> Result<T, CliError> {
    let Err(missing @ LedgerError::Missing(_)) = ledger else {
        return Ok(from_ledger(&ledger?).await?);
    };
    let mut call = Call::new(CallKind::Status);
    call.job_id.clone_from(&args.job_id);
    let answer = args.broker.ask(&call).await.map_err(|error| CliError::after(&missing, &error))?;
    serde_json::from_slice(&answer.data).map_err(|_| {
        CliError::unavailable("the pool's workers are of another version; use their `longshore`")
    })
}

fn jobs_view(status: &PoolStatus) -> View {
    let mut lines = vec![format!("\nsandboxes: {}", status.sandboxes)];
    let groups = [
        ("running", &status.running, 0),
        ("waiting", &status.waiting, status.waiting_for_a_place as usize),
        ("owed removals", &status.owed_removals, 0),
        ("recent", &status.recent, 0),
    ];
    for (name, jobs, parked) in groups {
        let others =
            jobs.iter().filter(|job| job.waiting_for != Some(WaitReason::Capacity)).count();
        lines.push(format!("\n{name}: {}", others + parked));
        let shown = jobs.iter().take(others + SHOWN_PARKED_JOBS);
        let hidden = (others + parked).saturating_sub(shown.len());
        lines.extend(shown.map(|job| format!("  {}", headline(job))));
        lines.extend((hidden > 0).then(|| format!("  and {hidden} more that wait for a place")));
    }
    for holder in &status.stuck {
        let locks = Some(holder.locks.join(", "))
            .filter(|locks| !locks.is_empty())
            .unwrap_or("no lock".to_owned());
        lines.push(format!(
            "\n{holder} seems frozen, and holds {}; resume or kill it",
            printable::text(locks)
        ));
    }
    if status.grants.len() > 1 {
        lines.push(
            "\nthe workers have different grants, so a job's verdict depends on who takes it:"
                .to_owned(),
        );
        lines.extend(status.grants.iter().map(|flags| format!("  {flags}")));
    }
    View { json: json!(status), lines }
}

fn verdict(job: &JobStatus) -> Option<Event> {
    Event::parse(job.event.as_ref()?.to_string().as_bytes()).ok()
}

fn container_name(job: &JobStatus) -> &str {
    job.container.as_ref().map_or("not known yet", |container| &container.name)
}

fn headline(job: &JobStatus) -> String {
    let JobStatus { job_id, state, attempts, updated_at, .. } = job;
    let reason =
        job.waiting_for.map(|reason| format!(" ({})", reason.as_str())).unwrap_or_default();
    match verdict(job) {
        Some(event) => format!("{updated_at} {}", summary::one_line(&event)),
        None => format!(
            "{updated_at} {job_id} {state}{reason}: attempt {attempts}, container {}",
            container_name(job)
        ),
    }
}

fn in_full(job: &JobStatus) -> Vec<String> {
    let (mut lines, data) =
        (vec![headline(job)], verdict(job).map(|event| event.data).unwrap_or_default());
    lines.extend(data.warnings.iter().flatten().map(summary::warning));
    if job.owes_removal {
        lines.push(format!(
            "container {} is still to be removed; the workers keep trying",
            container_name(job)
        ));
    }
    lines.extend(summary::setup_output(&data));
    lines.extend(job.container_now.iter().map(|state| format!("now: the container {state}")));
    lines
}
