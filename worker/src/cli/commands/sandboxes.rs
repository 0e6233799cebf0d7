//! `longshore sandboxes`: the jobs and leases from the ledger, the states from the engine.

use std::{
    collections::HashMap,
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
    engine::{Engine, EngineError, Listed},
    lifecycle::{Ledger, LedgerError},
    printable,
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
    let ledger = Ledger::open_read_only(&args.state.directory(), &args.pool, false)?;
    let mut rows = read(&ledger)?;
    let listed = list().await.inspect_err(|error| output::note(format_args!("warning: {error}")));
    for row in rows.iter_mut().filter(|row| row.state.is_empty()) {
        let id = row.container.as_ref().map_or("", |container| &container.id);
        let state = listed.as_ref().map_or("unknown", |listed| {
            listed.get(id).map_or("gone", |container| &container.state)
        });
        row.state = state.to_owned();
    }
    output::either(args.json, &json!(rows), table(&rows))?;
    Ok(if listed.is_ok() { Exit::Done } else { Exit::NoVerdict })
}

async fn list() -> Result<HashMap<String, Listed>, EngineError> {
    Engine::from_environment()?.list().await
}

/// A row's state is left empty if it is the engine's to say.
fn read(ledger: &Ledger) -> Result<Vec<Row>, LedgerError> {
    let age = |since: SystemTime| since.elapsed().unwrap_or_default().as_secs();
    let (creators, mut rows) = (ledger.creators()?, Vec::new());
    for sandbox in ledger.sandboxes()? {
        let Some(is_own) = sandbox.is_own else { continue };
        rows.push(Row {
            job_id: sandbox.job_id,
            container: Some(sandbox.container),
            is_own,
            age_secs: age(sandbox.since),
            expires_at: sandbox.expires_at.map(Into::into),
            state: sandbox.reason.map_or("", |_| "removing").to_owned(),
        });
    }
    for record in creators {
        if ledger.sandbox_of(&record)?.is_none() {
            rows.push(Row {
                job_id: record.job_id.clone(),
                container: record.container().cloned(),
                is_own: true,
                age_secs: age(record.first_attempt_at.unwrap_or(record.updated_at)),
                expires_at: None,
                state: "preparing".to_owned(),
            });
        }
    }
    Ok(rows)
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
