//! `longshore doctor`: checks what a worker with the same flags would need, and changes nothing.

use std::{fmt::Display, path::Path};

use rustix::fs::Access;
use serde_json::json;

use crate::{
    broker::BrokerError,
    cli::{
        args::WorkerArgs,
        exit::{CommandResult, Exit},
        output, summary,
    },
    engine::{Engine, EngineError},
    lifecycle::{Ledger, LedgerError},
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

pub async fn run(args: Args) -> CommandResult {
    let worker = &args.worker;
    let (broker, engine) = tokio::join!(broker(worker), engine());
    let profiles = worker.import.profiles().check();
    let findings = [
        ("broker", broker.map_err(problem)),
        ("engine", engine.map_err(problem)),
        ("source roots", source_roots(worker)),
        ("state directory", state_directory(worker)),
        (
            "profiles",
            profiles.map(|count| summary::count(count as u64, "profile")).map_err(problem),
        ),
        ("grants", grants(worker)),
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

fn open_ledger(args: &WorkerArgs, thorough: bool) -> Result<Ledger, LedgerError> {
    Ledger::open_read_only(&args.state.directory(), &args.broker.pool, thorough)
}

async fn broker(worker: &WorkerArgs) -> Result<String, BrokerError> {
    // A ledger that is yet to be made cannot be the one that live workers use.
    let identity = open_ledger(worker, false)
        .and_then(|ledger| ledger.identity())
        .unwrap_or("none".to_owned());
    let args = &worker.broker;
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
    client.check_claim(&identity).await?;
    client.probe_publishing().await?;
    client.close().await;
    Ok(format!("{address}; pool `{pool}` {state}"))
}

async fn engine() -> Result<String, EngineError> {
    let engine = Engine::from_environment()?;
    Ok(printable::text(format!("{}; {}", engine.address(), engine.version().await?)))
}

fn source_roots(args: &WorkerArgs) -> Finding {
    args.grants().map_err(problem)?;
    Ok(args.source_root.iter().map(printable::path).collect::<Vec<_>>().join(", "))
}

fn grants(args: &WorkerArgs) -> Finding {
    let Ok(own) = args.grants().map(|grants| grants.to_string()) else {
        return Ok("not compared, for lack of source roots".to_owned());
    };
    let in_use = open_ledger(args, false).map(|ledger| ledger.grants_in_use()).unwrap_or_default();
    match in_use.into_iter().find(|other| *other != own) {
        Some(other) => Err(format!(
            "a live worker of this pool has `{other}`, so a job's verdict would depend on who takes it; give all workers the same flags"
        )),
        None => Ok(own),
    }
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
    let state = match open_ledger(args, true).and_then(|ledger| ledger.owed_removals()) {
        Ok(owed) => format!(
            "the ledger is sound, with {}",
            summary::count(owed.len() as u64, "owed removal")
        ),
        Err(LedgerError::Missing(_)) => "no ledger yet, which the first worker makes".to_owned(),
        Err(error) => return Err(problem(error)),
    };
    Ok(format!("{}; {state}", printable::path(&directory)))
}
