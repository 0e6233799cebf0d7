//! `longshore sandboxes`: the jobs and leases from the ledger, the states from the engine.
//! Where there is no ledger, a worker is asked.

use std::{collections::BTreeMap, time::Duration};

use longshore_messages::{Call, CallKind, SandboxInfo};
use serde_json::json;

use crate::{
    call,
    cli::{
        args::{BrokerArgs, StateArgs},
        exit::{CliError, CommandResult, Exit},
        output, table,
    },
    engine::{Docker, Engine, EngineError, Listed},
    ledger::{Ledger, LedgerError},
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
    let cells = rows.iter().map(|row| {
        let name = row.container.as_ref().map_or("-", |container| &container.name);
        let age = table::roughly(Duration::from_secs(row.age_secs));
        [&*row.job_id, name, &age, &table::lease(row.expires_at), &row.state].map(str::to_owned)
    });
    table::of(["JOB", "CONTAINER", "AGE", "LEASE", "STATE"], cells)
}
