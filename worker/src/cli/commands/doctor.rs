//! `longshore doctor`: checks what a worker with the same flags would need, and changes nothing.

use std::{fmt::Display, path::Path, time::Duration};

use indicatif::HumanBytes;
use rustix::fs::Access;
use serde_json::json;
use tokio::time::timeout;

use crate::{
    cli::{
        args::WorkerArgs,
        exit::{CommandResult, Exit},
        output, summary,
    },
    engine::{Docker, Engine, EngineError, is_in_hosts_pid_namespace},
    fill::{
        self,
        rootfs::{self, NoAccess},
    },
    ledger::{Ledger, LedgerError, Tables},
    printable,
    sandbox::POOL_LABEL,
    serve::broker::BrokerError,
    snapshot::{self, Snapshot},
    source::{cache::room_at, origin::git_version},
};

const MIN_FREE_BYTES: u64 = 16 << 20;
/// On how many containers `direct` is tried.
const DIRECT_TRIES: usize = 5;
const INSPECT_TIME: Duration = Duration::from_secs(1);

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
        ("direct", direct(worker).await),
        ("git", git(worker).await),
        (
            "credentials",
            worker
                .import
                .credentials()
                .check()
                .map(|count| summary::count(count as u64, "login"))
                .map_err(problem),
        ),
        ("cache", cache(worker)),
        ("snapshots", snapshots(worker).await),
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

fn open_ledger(args: &WorkerArgs) -> Result<Ledger, LedgerError> {
    Ledger::open_read_only(&args.state.directory(), args.broker.pool.as_str())
}

async fn broker(worker: &WorkerArgs) -> Result<String, BrokerError> {
    // A ledger that is yet to be made cannot be the one that live workers use.
    let identity =
        open_ledger(worker).and_then(|ledger| ledger.identity()).unwrap_or("none".to_owned());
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
    let engine = Docker::from_environment()?;
    Ok(printable::text(format!("{}; {}", engine.address(), engine.version().await?)))
}

fn source_roots(args: &WorkerArgs) -> Finding {
    args.grants().map_err(problem)?;
    if args.source_roots().is_empty() {
        return Ok("none, so no job can name a path; add --source-root if one should".to_owned());
    }
    Ok(args.source_roots().iter().map(printable::path).collect::<Vec<_>>().join(", "))
}

fn grants(args: &WorkerArgs) -> Finding {
    args.check_terms()?;
    let Ok(own) = args.settings().map(|settings| settings.as_flags()) else {
        return Ok("not compared, since a source root is unusable".to_owned());
    };
    let in_use = open_ledger(args).map(|ledger| ledger.locks().grants_in_use()).unwrap_or_default();
    match in_use.into_iter().find(|other| *other != own) {
        Some(other) => Err(format!(
            "a live worker of this pool has `{other}`, so a job's verdict would depend on who takes it; give all workers the same flags"
        )),
        None => Ok(own),
    }
}

/// Without the grant nothing is wrong, but the operator learns what giving it would take.
async fn direct(args: &WorkerArgs) -> Finding {
    match (args.grants().is_ok_and(|grants| grants.direct), try_direct().await) {
        (true, Ok(evidence)) => Ok(evidence),
        (true, Err(why)) => Err(format!("granted, but jobs will take a slower way, because {why}")),
        (false, Ok(_)) => Ok("not granted; add --allow-direct for the fastest imports".to_owned()),
        (false, Err(why)) => Ok(format!("not granted, and could not be used, because {why}")),
    }
}

/// Opens the file system of a running container, if there is one. It writes nothing.
async fn try_direct() -> Result<String, NoAccess> {
    rootfs::check_this_process()?;
    let untried = "this process has what it takes, but no container is running to try it on";
    let Ok(engine) = Docker::from_environment() else { return Ok(untried.to_owned()) };
    let is_on_host = engine.is_local() && is_in_hosts_pid_namespace();
    let mut found = if is_on_host { Ok(untried.to_owned()) } else { Err(NoAccess::NotVisible) };
    let listed = engine.list().await.unwrap_or_default();
    for (id, _) in listed.iter().filter(|(_, each)| each.state == "running").take(DIRECT_TRIES) {
        // A container that is taking an upload does not answer.
        let Ok(Ok(Some(container))) = timeout(INSPECT_TIME, engine.inspect(id)).await else {
            continue;
        };
        match fill::reach(&engine, &container).await {
            Ok(Ok(_)) => return Ok(format!("it reaches the container `{}`", container.name)),
            Ok(Err(NoAccess::Stopped | NoAccess::Ended)) | Err(_) => {}
            Ok(Err(why)) => found = Err(why),
        }
    }
    found
}

/// A pool that may fetch no URL can do without git, unless its jobs name local repositories.
async fn git(args: &WorkerArgs) -> Finding {
    let prefixes = args.grants().map(|grants| grants.urls.listed()).unwrap_or_default();
    let version = match git_version().await {
        Err(lack) if prefixes.is_empty() => {
            return Ok(format!("needed only for `git` sources: {lack}"));
        }
        version => version?,
    };
    let directories =
        std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect::<Vec<_>>();
    for prefix in prefixes.iter().filter(|prefix| prefix.starts_with("ssh:")) {
        if !directories.iter().any(|directory| directory.join("ssh").is_file()) {
            return Err(format!(
                "{prefix} is allowed, but ssh is not on the PATH; install OpenSSH's client"
            ));
        } else if args.import.credentials().0.is_none() {
            return Err(format!(
                "{prefix} is allowed, but ssh needs a key; give one in --credentials"
            ));
        }
    }
    Ok(version)
}

fn cache(args: &WorkerArgs) -> Finding {
    let cache = args.cache();
    let directory = printable::path(cache.directory());
    let unusable = |cause: String| {
        format!(
            "cannot use {directory}: {cause}; give --cache-dir a writable directory with free space"
        )
    };
    let free = free_bytes(cache.directory()).map_err(unusable)?;
    let used = cache
        .list()
        .map_err(|error| unusable(error.to_string()))?
        .iter()
        .map(|entry| entry.bytes)
        .sum();
    let (limit, room) = (cache.max_bytes(), free.saturating_add(used));
    let note = if room < limit {
        format!(", but its disk has room for only {}; lower --cache-size", HumanBytes(room))
    } else {
        String::new()
    };
    Ok(format!("{directory}; {} of {} used{note}", HumanBytes(used), HumanBytes(limit)))
}

async fn snapshots(args: &WorkerArgs) -> Finding {
    let reading =
        |tables: &Tables<'_>| Ok((tables.snapshots()?, snapshot::leases::bytes_taken(tables)?));
    let (mut ready, taken) =
        open_ledger(args).and_then(|ledger| ledger.try_read(reading)).unwrap_or_default();
    ready.retain(Snapshot::is_ready);
    let limit = args.import.rules().snapshot_bytes;
    let summary = format!(
        "{}; {} of {} used",
        summary::count(ready.len() as u64, "snapshot"),
        HumanBytes(taken),
        HumanBytes(limit)
    );
    // The engine has a finding of its own.
    let Ok(engine) = Docker::from_environment() else { return Ok(summary) };
    let Ok(listed) = engine.list().await else { return Ok(summary) };
    ready.retain(|snapshot| listed.values().all(|found| found.name != snapshot.keeper_name()));
    if let Some(pruned) = ready.first() {
        return Err(format!(
            "{summary}, but {} has been pruned; keep `docker container prune` and `docker system prune` away from the label {POOL_LABEL}",
            pruned.id()
        ));
    }
    let directory = engine.data_directory().await.ok().flatten();
    let disk = directory.as_deref().and_then(|directory| engine.disk_of(directory));
    Ok(match disk.and_then(|disk| room_at(disk).ok()).map(|room| room.saturating_add(taken)) {
        Some(room) if room < limit => format!(
            "{summary}, but the engine's disk has room for only {}; lower --snapshot-size",
            HumanBytes(room)
        ),
        _ => summary,
    })
}

/// The free space for a directory that can be written, or can be made.
fn free_bytes(directory: &Path) -> Result<u64, String> {
    let nearest = directory.ancestors().find(|above| above.exists()).unwrap_or(Path::new("."));
    rustix::fs::access(nearest.join("."), Access::WRITE_OK | Access::EXEC_OK).map_err(problem)?;
    let space = rustix::fs::statvfs(nearest).map_err(problem)?;
    let free = space.f_bavail.saturating_mul(space.f_frsize);
    if free < MIN_FREE_BYTES { Err("less than 16 MiB are free".to_owned()) } else { Ok(free) }
}

fn state_directory(args: &WorkerArgs) -> Finding {
    let directory = args.state.directory();
    free_bytes(&directory)
        .map_err(|cause| problem(LedgerError::Unusable { directory: directory.clone(), cause }))?;
    let checked = open_ledger(args).and_then(|ledger| {
        ledger.check().and(ledger.try_read(|tables| tables.present_sandboxes()))
    });
    let state = match checked {
        Ok(sandboxes) => format!(
            "the ledger is sound, with {}",
            summary::count(
                sandboxes.iter().filter(|it| it.is_pending_removal()).count() as u64,
                "owed removal"
            )
        ),
        Err(LedgerError::Missing(_)) => "no ledger yet, which the first worker makes".to_owned(),
        Err(error) => return Err(problem(error)),
    };
    Ok(format!("{}; {state}", printable::path(&directory)))
}
