//! `longshore sandboxes`: the jobs and leases from the ledger, the states from the engine.
//! Where there is no ledger, a worker is asked.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use longshore_messages::{Call, CallKind, SandboxInfo, Timestamp};
use serde_json::json;

use crate::{
    call,
    cli::{
        args::{BrokerArgs, StateArgs},
        exit::{CliError, CommandResult, Exit},
        output,
    },
    engine::{Docker, Engine, EngineError, Listed},
    ledger::{Ledger, LedgerError},
    printable,
};

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    state: StateArgs,
    #[command(flatten)]
    broker: BrokerArgs,
}

pub async fn run(args: Args) -> CommandResult {
    let (rows, exit) =
        match Ledger::open_read_only(&args.state.directory(), args.broker.pool.as_str()) {
            Err(missing @ LedgerError::Missing(_)) => {
                let asked = args.broker.ask(&Call::new(CallKind::Sandboxes)).await;
                (asked.map_err(|error| CliError::after(&missing, &error))?.sandboxes, Exit::Done)
            }
            opened => {
                let listed = list()
                    .await
                    .inspect_err(|error| output::note(format_args!("warning: {error}")));
                (
                    call::sandboxes(&opened?, listed.as_ref().ok())?,
                    if listed.is_ok() { Exit::Done } else { Exit::NoVerdict },
                )
            }
        };
    output::either(args.json, &json!(rows), table(&rows))?;
    Ok(exit)
}

async fn list() -> Result<BTreeMap<String, Listed>, EngineError> {
    Docker::from_environment()?.list().await
}

fn table(rows: &[SandboxInfo]) -> String {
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
