//! What a pool holds, and how its jobs stand. A command on the pool's host reads this from the
//! ledger, and any other asks a worker.

use std::collections::BTreeMap;

use longshore_messages::{
    Answer, Call, CallError, CallErrorCode, CallKind, ContainerRef, SandboxInfo, Timestamp,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    engine::Listed,
    job::{Context, Record, Stage, WaitReason},
    ledger::{Holder, Key, Ledger, LedgerError, Tables, Use},
    sandbox::{Sandbox, State},
    snapshot,
};

const RECENT_JOBS: u32 = 10;
const UNFINISHED_JOBS: u32 = 1000;
/// The most verdicts in one answer, and the most bytes.
const VERDICTS: u32 = 1000;
const VERDICT_BYTES: usize = 4 << 20;

#[derive(Serialize, Deserialize)]
pub struct PoolStatus {
    /// The places that are taken.
    pub sandboxes: u32,
    pub running: Vec<JobStatus>,
    /// Of the jobs that wait for a place, this has only the first.
    pub waiting: Vec<JobStatus>,
    pub waiting_for_a_place: u32,
    pub owed_removals: Vec<JobStatus>,
    pub recent: Vec<JobStatus>,
    pub stuck: Vec<Holder>,
    pub grants: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct JobStatus {
    pub job_id: String,
    pub state: String,
    pub waiting_for: Option<WaitReason>,
    pub attempts: u32,
    pub container: Option<ContainerRef>,
    /// How its container stands now, in words. The verdict may tell of a lease that has changed since.
    pub container_now: Option<String>,
    pub owes_removal: bool,
    pub updated_at: Timestamp,
    pub event: Option<Value>,
}

pub(super) async fn answer(context: &Context, call: &Call) -> Result<Answer, CallError> {
    let (ledger, mut answer) = (&*context.ledger, Answer::default());
    let unavailable =
        |error: &dyn ToString| CallError::new(CallErrorCode::Unavailable, error.to_string());
    match (call.call, &call.job_id) {
        (CallKind::Sandboxes, _) => {
            let listed =
                context.containers.engine().list().await.map_err(|error| unavailable(&error))?;
            answer.sandboxes =
                sandboxes(ledger, Some(&listed)).map_err(|error| unavailable(&error))?;
            answer.sandboxes.retain(|it| {
                call.labels.iter().all(|(key, value)| it.labels.get(key) == Some(value))
            });
        }
        (CallKind::Snapshots, _) => {
            let listing =
                ledger.read(|tables| snapshot::leases::describe(tables, &tables.snapshots()?));
            answer.snapshots = listing.await;
        }
        (CallKind::Jobs, _) => {
            let since = call.since.map(Into::into).unwrap_or_default();
            (answer.data, answer.truncated) = ledger
                .read(|tables| tables.verdicts(call.failed, since, (VERDICTS, VERDICT_BYTES)))
                .await;
        }
        (_, job_id) => {
            let status = match job_id {
                Some(job_id) => JobStatus::read(ledger, job_id).map(|it| serde_json::to_vec(&it)),
                None => PoolStatus::read(ledger).await.map(|it| serde_json::to_vec(&it)),
            };
            answer.data = status.map_err(|error| unavailable(&error))?.unwrap_or_default();
        }
    }
    Ok(answer)
}

/// Without the engine's list, their states are `unknown`.
pub fn sandboxes(
    ledger: &Ledger,
    listed: Option<&BTreeMap<String, Listed>>,
) -> Result<Vec<SandboxInfo>, LedgerError> {
    let describe = |sandbox: &Sandbox| {
        let mut info = SandboxInfo::default();
        info.container = sandbox.container();
        let found = listed
            .zip(info.container.as_ref())
            .map(|(listed, container)| listed.get(&container.id));
        let state = match found {
            _ if sandbox.is_unfinished() => "preparing",
            _ if sandbox.state() == State::Ending => "removing",
            Some(found) => found.map_or("gone", |found| &found.state),
            None => "unknown",
        };
        info.state = state.to_owned();
        info.labels.extend(found.flatten().into_iter().flat_map(|found| found.labels.clone()));
        (info.job_id, info.is_own) = (sandbox.job_id().to_owned(), sandbox.is_own());
        info.age_secs = ledger.now().since(sandbox.since()).as_secs();
        info.expires_at = sandbox.lease_end().map(Into::into);
        info
    };
    let present = ledger.try_read(|tables| tables.present_sandboxes())?;
    Ok(present
        .iter()
        .filter(|it| it.has_place() || it.lease_end().is_some())
        .map(describe)
        .collect())
}

impl PoolStatus {
    pub async fn read(ledger: &Ledger) -> Result<Self, LedgerError> {
        let stuck = ledger.stuck_processes().await;
        ledger.try_read(|tables| {
            let describe = |records: Vec<Record>| {
                Vec::from_iter(records.iter().map(|it| JobStatus::of(ledger, tables, it)))
            };
            let unfinished = describe(tables.unfinished_jobs(UNFINISHED_JOBS)?);
            let (running, waiting) = unfinished.into_iter().partition(|job| job.state == "running");
            let mut owing = Vec::new();
            for sandbox in tables.present_sandboxes()?.iter().filter(|it| it.is_pending_removal()) {
                owing.extend(tables.job(sandbox.ended_by().unwrap_or(sandbox.job_id()))?);
            }
            Ok(Self {
                sandboxes: tables.places_taken()?,
                running,
                waiting,
                waiting_for_a_place: tables.count_waiting(WaitReason::Capacity)?,
                owed_removals: describe(owing),
                recent: describe(tables.recent_jobs(RECENT_JOBS)?),
                stuck,
                grants: ledger.locks().grants_in_use(),
            })
        })
    }
}

impl JobStatus {
    pub fn read(ledger: &Ledger, job_id: &str) -> Result<Option<Self>, LedgerError> {
        ledger.try_read(|tables| {
            Ok(tables.job(job_id)?.map(|record| Self::of(ledger, tables, &record)))
        })
    }

    fn of(ledger: &Ledger, tables: &Tables<'_>, record: &Record) -> Self {
        let body = if let Stage::Sealed(body) = &record.stage { body.as_slice() } else { &[] };
        // A job that waits takes its lock now and then to look, and is still waiting.
        let is_running = record.waiting_for().is_none()
            && ledger.locks().use_of(Key::Job(&record.job_id), tables.now) != Use::Free;
        let sandbox = tables.sandbox_of(record).ok().flatten();
        Self {
            job_id: record.job_id.clone(),
            state: match record.verdict() {
                Some(event) => event.kind().to_string(),
                None => if is_running { "running" } else { "waiting" }.to_owned(),
            },
            waiting_for: record.waiting_for(),
            attempts: record.attempts(),
            container: record.container.clone(),
            container_now: sandbox.as_ref().and_then(present_state),
            owes_removal: sandbox.is_some_and(|sandbox| sandbox.is_pending_removal()),
            updated_at: record.updated_at.into(),
            event: serde_json::from_slice(body).ok(),
        }
    }
}

fn present_state(sandbox: &Sandbox) -> Option<String> {
    Some(match (sandbox.state(), sandbox.release_reason(), sandbox.lease_end()) {
        (State::Gone, Some(reason), _) => format!("is gone ({reason})"),
        (State::Ending, Some(reason), _) => format!("is being removed ({reason})"),
        (State::Live, _, Some(end)) => format!("is leased until {}", Timestamp::from(end)),
        (State::Live, _, None) => "has no lease".to_owned(),
        _ => return None,
    })
}
