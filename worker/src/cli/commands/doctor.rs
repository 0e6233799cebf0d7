//! `longshore doctor`: checks what a worker with the same flags would need, and changes nothing.

use std::{fmt::Display, path::Path};

use rustix::fs::Access;
use serde_json::json;

use crate::{
    broker::BrokerError,
    cli::{
        args::{BrokerArgs, WorkerArgs},
        exit::{Exit, Outcome},
        output, summary,
    },
    engine::{Engine, EngineError},
    ledger::{Ledger, LedgerError},
    printable,
};

const MIN_FREE_BYTES: u64 = 16 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    worker: WorkerArgs,
}

/// What was found, or the problem and how to mend it.
type Finding = Result<String, String>;

fn problem(cause: impl Display) -> String {
    cause.to_string()
}

pub async fn run(args: Args) -> Outcome {
    let worker = &args.worker;
    let (broker, engine) = tokio::join!(broker(&worker.broker), engine());
    let profiles = worker.import.profiles().check();
    let findings = [
        ("broker", broker.map_err(problem)),
        ("engine", engine.map_err(problem)),
        ("source roots", source_roots(worker)),
        ("state directory", state_directory(worker)),
        (
            "profiles",
            profiles
                .map(|count| summary::count(count as u64, "profile"))
                .map_err(|failure| failure.message),
        ),
    ];
    let is_well = findings.iter().all(|(_, finding)| finding.is_ok());
    let (mut checks, mut lines) = (Vec::new(), Vec::new());
    for (name, finding) in &findings {
        let (Ok(detail) | Err(detail)) = finding;
        checks.push(json!({"name": name, "ok": finding.is_ok(), "detail": detail}));
        lines
            .push(format!("{:7} {name}: {detail}", if finding.is_ok() { "ok" } else { "PROBLEM" }));
    }
    output::either(args.json, &json!({"ok": is_well, "checks": checks}), lines.join("\n"))?;
    Ok(if is_well { Exit::Done } else { Exit::Failed })
}

async fn broker(args: &BrokerArgs) -> Result<String, BrokerError> {
    let (address, pool) = (args.address()?, &args.pool);
    let client = args.connect("doctor").await?;
    let state = match client.depth(&pool.jobs_queue()).await {
        Ok(depth) => format!(
            "has {} and {} waiting",
            summary::count(depth.consumers.into(), "worker"),
            summary::count(depth.messages.into(), "job")
        ),
        Err(BrokerError::NoQueue(_)) => {
            "is not declared yet, which the first worker does".to_owned()
        }
        Err(error) => return Err(error),
    };
    client.probe_publishing().await?;
    client.close().await;
    Ok(format!("{address}; pool `{pool}` {state}"))
}

async fn engine() -> Result<String, EngineError> {
    let engine = Engine::from_environment()?;
    Ok(printable::text(format!("{}; {}", engine.address(), engine.version().await?)))
}

fn source_roots(args: &WorkerArgs) -> Finding {
    args.roots().map_err(problem)?;
    Ok(args.source_root.iter().map(printable::path).collect::<Vec<_>>().join(", "))
}

fn state_directory(args: &WorkerArgs) -> Finding {
    let directory = args.state.directory();
    let unusable = |cause: &dyn Display| {
        problem(LedgerError::Unusable { directory: directory.clone(), cause: cause.to_string() })
    };
    let nearest = directory.ancestors().find(|above| above.exists()).unwrap_or(Path::new("."));
    rustix::fs::access(nearest.join("."), Access::WRITE_OK | Access::EXEC_OK)
        .map_err(|error| unusable(&error))?;
    let space = rustix::fs::statvfs(nearest).map_err(|error| unusable(&error))?;
    if space.f_bavail.saturating_mul(space.f_frsize) < MIN_FREE_BYTES {
        return Err(unusable(&"less than 16 MiB are free"));
    }
    let state = match Ledger::open_read_only(&directory, &args.broker.pool, true)
        .and_then(|ledger| ledger.owed_removals())
    {
        Ok(owed) => format!(
            "the ledger is sound, with {}",
            summary::count(owed.len() as u64, "owed removal")
        ),
        Err(LedgerError::Missing(_)) => "no ledger yet, which the first worker makes".to_owned(),
        Err(error) => return Err(problem(error)),
    };
    Ok(format!("{}; {state}", printable::path(&directory)))
}
