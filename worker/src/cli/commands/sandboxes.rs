//! `longshore sandboxes`: the jobs and leases from the ledger, the states from the engine.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use longshore_messages::{ContainerRef, Pool, Timestamp};
use serde::Serialize;
use serde_json::json;

use crate::{
    cli::{
        args::StateArgs,
        exit::{CommandResult, Exit},
        output,
    },
    engine::{Docker, Engine, EngineError, Listed},
    ledger::Ledger,
    printable,
    sandbox::{Sandbox, State},
};

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    state: StateArgs,
    /// The pool whose sandboxes to list
    #[arg(long, env = "LONGSHORE_POOL", default_value_t)]
    pool: Pool,
}

#[derive(Serialize)]
struct Row {
    job_id: String,
    /// A job that holds a place may not have its container yet.
    container: Option<ContainerRef>,
    /// Whether it counts against `--max-sandboxes`.
    is_own: bool,
    age_secs: u64,
    expires_at: Option<Timestamp>,
    state: String,
}

pub async fn run(args: Args) -> CommandResult {
    let ledger = Ledger::open_read_only(&args.state.directory(), args.pool.as_str())?;
    let mut sandboxes = ledger.try_read(|tables| tables.present_sandboxes())?;
    sandboxes.retain(|sandbox| sandbox.has_place() || sandbox.lease_end().is_some());
    let listed = list().await.inspect_err(|error| output::note(format_args!("warning: {error}")));
    let rows: Vec<_> = sandboxes.iter().map(|sandbox| row(sandbox, listed.as_ref().ok())).collect();
    output::either(args.json, &json!(rows), table(&rows))?;
    Ok(if listed.is_ok() { Exit::Done } else { Exit::NoVerdict })
}

async fn list() -> Result<BTreeMap<String, Listed>, EngineError> {
    Docker::from_environment()?.list().await
}

fn row(sandbox: &Sandbox, listed: Option<&BTreeMap<String, Listed>>) -> Row {
    let container = sandbox.container();
    let state = match (sandbox.state(), listed.zip(container.as_ref())) {
        _ if sandbox.is_unfinished() => "preparing",
        (State::Ending, _) => "removing",
        (_, Some((listed, container))) => {
            listed.get(&container.id).map_or("gone", |found| &found.state)
        }
        (_, None) => "unknown",
    };
    Row {
        job_id: sandbox.job_id().to_owned(),
        state: state.to_owned(),
        container,
        is_own: sandbox.is_own(),
        age_secs: SystemTime::from(sandbox.since()).elapsed().unwrap_or_default().as_secs(),
        expires_at: sandbox.lease_end().map(Into::into),
    }
}

fn table(rows: &[Row]) -> String {
    let heading = ["JOB", "CONTAINER", "AGE", "LEASE", "STATE"].map(str::to_owned);
    let cells = rows.iter().map(|row| {
        let name = row.container.as_ref().map_or("-", |container| &container.name);
        let age = roughly(Duration::from_secs(row.age_secs));
        [&*row.job_id, name, &age, &lease(row.expires_at), &row.state].map(printable::text)
    });
    let lines: Vec<_> = std::iter::once(heading).chain(cells).collect();
    let width = |column: usize| lines.iter().map(|line| line[column].len()).max().unwrap_or(0);
    let widths: [usize; 5] = std::array::from_fn(width);
    let padded = lines.iter().map(|line| {
        let cells = line.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    });
    padded.collect::<Vec<_>>().join("\n")
}

fn lease(expires_at: Option<Timestamp>) -> String {
    match expires_at.map(|end| SystemTime::from(end).elapsed()) {
        None => "none".to_owned(),
        Some(Ok(past)) => format!("{} overdue", roughly(past)),
        Some(Err(ahead)) => format!("{} left", roughly(ahead.duration())),
    }
}

/// The two largest units, such as `2h5m`.
fn roughly(time: Duration) -> String {
    let exact = humantime::format_duration(Duration::from_secs(time.as_secs())).to_string();
    exact.split(' ').take(2).collect()
}
