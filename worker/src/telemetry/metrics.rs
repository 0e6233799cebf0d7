//! Every metric: its name, help text and labels. Without [`install`], recording does nothing.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use longshore_messages::{
    Answer, CallErrorCode, Compensation, ErrorCode, EventData, EventKind, Pool, ReleaseReason,
    SnapshotInfo,
};
use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram};
use metrics_exporter_prometheus::{BuildError, PrometheusBuilder, PrometheusHandle};
use strum::IntoEnumIterator;

use super::Phase;
use crate::snapshot;

const JOBS: &str = "longshore_jobs_total";
const JOB_DURATION: &str = "longshore_job_duration_seconds";
const QUEUE_WAIT: &str = "longshore_queue_wait_seconds";
const STAGE_DURATION: &str = "longshore_stage_duration_seconds";
const IMPORTED_BYTES: &str = "longshore_imported_bytes_total";
const IMPORTED_FILES: &str = "longshore_imported_files_total";
const IN_FLIGHT: &str = "longshore_jobs_in_flight";
const WAITING: &str = "longshore_jobs_waiting";
const CONCURRENCY_LIMIT: &str = "longshore_concurrency_limit";
const RETRIES: &str = "longshore_retries_total";
const COMPENSATIONS: &str = "longshore_compensations_total";
const PENDING_REMOVALS: &str = "longshore_pending_removals";
const SANDBOXES: &str = "longshore_sandboxes";
const SANDBOX_LIMIT: &str = "longshore_sandboxes_limit";
const OVERDUE_LEASES: &str = "longshore_overdue_leases";
const RELEASES: &str = "longshore_releases_total";
const SETUP_TIMEOUTS: &str = "longshore_setup_timeouts_total";
const BACKPRESSURE: &str = "longshore_backpressure_seconds_total";
const FETCHED_BYTES: &str = "longshore_fetched_bytes_total";
const CACHE_LOOKUPS: &str = "longshore_cache_lookups_total";
const CACHE_EVICTIONS: &str = "longshore_cache_evictions_total";
const CACHE_ENTRIES: &str = "longshore_cache_entries";
const CACHE_BYTES: &str = "longshore_cache_bytes";
const CACHE_LIMIT: &str = "longshore_cache_limit_bytes";
const BASE_LOOKUPS: &str = "longshore_snapshot_lookups_total";
const BASES: &str = "longshore_snapshots";
const BASE_BYTES: &str = "longshore_snapshot_bytes";
const SNAPSHOT_LIMIT: &str = "longshore_snapshot_limit_bytes";
const SNAPSHOTS: &str = "longshore_sandbox_snapshots";
const SNAPSHOT_BYTES: &str = "longshore_sandbox_snapshot_bytes";
const SNAPSHOT_VERDICTS: &str = "longshore_sandbox_snapshot_verdicts_total";
const SNAPSHOT_REMOVALS: &str = "longshore_sandbox_snapshot_removals_total";
const CALLS: &str = "longshore_calls_total";
const COMMANDS: &str = "longshore_commands_total";
const COMMAND_DURATION: &str = "longshore_command_duration_seconds";
const CALL_BYTES: &str = "longshore_call_bytes_total";
const GUEST_LINKS: &str = "longshore_guest_connections";
const STUCK: &str = "longshore_stuck_lock_holder";
const BROKER_UP: &str = "longshore_broker_up";
const ENGINE_UP: &str = "longshore_engine_up";
const READY: &str = "longshore_ready";
const BUILD_INFO: &str = "longshore_build_info";
const RESIDENT_MEMORY: &str = "process_resident_memory_bytes";

const BUCKETS: [f64; 18] = [
    0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 10., 30., 60., 120., 300., 600., 1800.,
    3600.,
];
const NO_CODE: &str = "none";

/// The `metrics` crate counts in whole numbers, so this one is kept and written here.
static BACKPRESSURE_MICROSECONDS: AtomicU64 = AtomicU64::new(0);

/// The state of the worker at the moment of a scrape.
pub struct Gauges {
    pub broker_up: bool,
    pub engine_up: bool,
    pub ready: bool,
    pub jobs_in_flight: usize,
}

#[derive(Clone)]
pub struct Exporter(PrometheusHandle);

pub fn install(
    pool: &Pool,
    concurrency: u16,
    max_sandboxes: Option<u32>,
) -> Result<Exporter, BuildError> {
    let handle = PrometheusBuilder::new().set_buckets(&BUCKETS)?.install_recorder()?;
    describe();
    register_at_zero();
    gauge!(CONCURRENCY_LIMIT).set(concurrency);
    gauge!(SANDBOX_LIMIT).set(max_sandboxes.unwrap_or(0));
    gauge!(BUILD_INFO, "version" => env!("CARGO_PKG_VERSION"), "pool" => pool.to_string()).set(1);
    Ok(Exporter(handle))
}

fn describe() {
    describe_counter!(
        JOBS,
        "Verdicts and rejections, by outcome and error code. A repeated verdict counts once."
    );
    describe_histogram!(JOB_DURATION, "How long the attempt that ended in a verdict took.");
    describe_histogram!(
        QUEUE_WAIT,
        "From publishing a job to its first attempt, for messages that carry a timestamp."
    );
    describe_histogram!(STAGE_DURATION, "Time spent in each stage of a job.");
    describe_counter!(IMPORTED_BYTES, "Bytes of file content in jobs that succeeded.");
    describe_counter!(IMPORTED_FILES, "Files in jobs that succeeded.");
    describe_gauge!(IN_FLIGHT, "Slots that hold a job now.");
    describe_gauge!(
        WAITING,
        "Jobs of the pool that wait, by reason. Its workers all report the same."
    );
    describe_gauge!(CONCURRENCY_LIMIT, "Slots of this worker.");
    describe_counter!(RETRIES, "Attempts that met a transient fault and were queued again.");
    describe_counter!(COMPENSATIONS, "What became of the containers of failed jobs.");
    describe_gauge!(
        PENDING_REMOVALS,
        "Containers that the pool still has to remove. Its workers all report the same."
    );
    describe_gauge!(
        SANDBOXES,
        "Containers that the pool has created or is creating. Its workers all report the same."
    );
    describe_gauge!(SANDBOX_LIMIT, "The worker's --max-sandboxes, or 0 if it has none.");
    describe_gauge!(
        OVERDUE_LEASES,
        "Containers that are past their lease or released, and still there. The pool's workers all report the same."
    );
    describe_counter!(RELEASES, "Containers that were released, by reason.");
    describe_counter!(SETUP_TIMEOUTS, "Jobs that failed as `timeout` while a set-up command ran.");
    describe_counter!(FETCHED_BYTES, "Bytes downloaded from git servers and URLs.");
    describe_counter!(
        CACHE_LOOKUPS,
        "Sources that the cache served (hit), or that were fetched (miss)."
    );
    describe_counter!(CACHE_EVICTIONS, "Entries that this worker removed from the cache.");
    describe_gauge!(CACHE_ENTRIES, "Entries in the cache. Workers that share it report the same.");
    describe_gauge!(CACHE_BYTES, "Disk space that the cache's entries take.");
    describe_gauge!(CACHE_LIMIT, "The size that the cache is kept within.");
    describe_counter!(
        BASE_LOOKUPS,
        "Overlays whose base was there (hit), was made (miss), or that were copied instead (unavailable)."
    );
    describe_gauge!(
        BASES,
        "Bases of the pool, by whether a container uses them. Its workers all report the same."
    );
    describe_gauge!(BASE_BYTES, "About how much disk space those bases take.");
    describe_gauge!(SNAPSHOT_LIMIT, "The size that snapshots and unused bases are kept within.");
    describe_gauge!(
        SNAPSHOTS,
        "Snapshots of sandboxes, by whether a sandbox uses them. The pool's workers all report the same."
    );
    describe_gauge!(SNAPSHOT_BYTES, "About how much disk space those snapshots take together.");
    describe_counter!(
        SNAPSHOT_VERDICTS,
        "Jobs that have taken a snapshot, prepared one, or found it cached."
    );
    describe_counter!(SNAPSHOT_REMOVALS, "Snapshots that this worker removed, by reason.");
    describe_gauge!(
        STUCK,
        "1 for a process that seems frozen, and keeps the ledger or its jobs locked."
    );
    describe_counter!(
        CALLS,
        "Calls that were answered, by error code. A command takes one or more."
    );
    describe_counter!(
        COMMANDS,
        "Commands, reads and writes whose end was answered, by how they ended."
    );
    describe_histogram!(COMMAND_DURATION, "How long those ran.");
    describe_counter!(CALL_BYTES, "Raw bytes of calls (in) and of their answers (out).");
    describe_gauge!(GUEST_LINKS, "Open connections from this worker to guests.");
    describe_gauge!(BROKER_UP, "1 while the worker is connected to the broker.");
    describe_gauge!(ENGINE_UP, "1 while the container engine answers.");
    describe_gauge!(READY, "1 while /readyz answers 200.");
    describe_gauge!(BUILD_INFO, "Always 1. The labels give the worker's version and pool.");
    describe_gauge!(RESIDENT_MEMORY, "Resident memory of the worker.");
}

/// A series that first appears with the value 1 shows no increase, and so raises no alert.
fn register_at_zero() {
    counter!(JOBS, "outcome" => "succeeded", "code" => NO_CODE).increment(0);
    for code in ErrorCode::KNOWN {
        let rejects = matches!(code, ErrorCode::InvalidJob | ErrorCode::IdConflict);
        let outcome = if rejects { "rejected" } else { "failed" };
        counter!(JOBS, "outcome" => outcome, "code" => code.as_str()).increment(0);
    }
    for result in Compensation::KNOWN {
        counter!(COMPENSATIONS, "result" => result.as_str()).increment(0);
    }
    for reason in ReleaseReason::KNOWN {
        counter!(RELEASES, "reason" => reason.as_str()).increment(0);
    }
    sandboxes(0, 0);
    stuck("none", false);
    for code in CallErrorCode::KNOWN.iter().map(CallErrorCode::as_str).chain([NO_CODE]) {
        counter!(CALLS, "code" => code).increment(0);
    }
    for end in ["exited", "timed_out", "out_of_memory"] {
        counter!(COMMANDS, "end" => end).increment(0);
    }
    for direction in ["in", "out"] {
        counter!(CALL_BYTES, "direction" => direction).increment(0);
    }
    let _ = (histogram!(COMMAND_DURATION), gauge!(GUEST_LINKS));
    for result in ["hit", "miss"] {
        counter!(CACHE_LOOKUPS, "result" => result).increment(0);
    }
    cache_tidied(0, 0, 0, 0);
    for result in ["hit", "miss", "unavailable"] {
        counter!(BASE_LOOKUPS, "result" => result).increment(0);
    }
    bases(&[], &[], 0);
    snapshots(&[], 0);
    for result in ["taken", "prepared", "cached"] {
        counter!(SNAPSHOT_VERDICTS, "result" => result).increment(0);
    }
    for cause in snapshot::Cause::iter() {
        counter!(SNAPSHOT_REMOVALS, "reason" => <&str>::from(cause)).increment(0);
    }
    for name in [IMPORTED_BYTES, IMPORTED_FILES, RETRIES, FETCHED_BYTES, SETUP_TIMEOUTS] {
        counter!(name).increment(0);
    }
    for phase in Phase::iter() {
        let _ = histogram!(STAGE_DURATION, "stage" => <&str>::from(phase));
    }
    let _ = (histogram!(JOB_DURATION), histogram!(QUEUE_WAIT), gauge!(PENDING_REMOVALS));
}

pub fn set_gauges(now: &Gauges) {
    gauge!(BROKER_UP).set(u8::from(now.broker_up));
    gauge!(ENGINE_UP).set(u8::from(now.engine_up));
    gauge!(READY).set(u8::from(now.ready));
    gauge!(IN_FLIGHT).set(now.jobs_in_flight as f64);
    if let Some(bytes) = resident_bytes() {
        gauge!(RESIDENT_MEMORY).set(bytes);
    }
}

impl Exporter {
    pub fn render(&self) -> String {
        let blocked = Duration::from_micros(BACKPRESSURE_MICROSECONDS.load(Relaxed)).as_secs_f64();
        format!(
            "{}# HELP {BACKPRESSURE} Time that walks spent waiting for the engine to take more.\n\
             # TYPE {BACKPRESSURE} counter\n{BACKPRESSURE} {blocked}\n",
            self.0.render()
        )
    }

    /// Folds samples into their buckets. Without a scrape they would pile up.
    pub fn run_upkeep(&self) {
        self.0.run_upkeep();
    }
}

fn resident_bytes() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes =
        status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"))?;
    Some(kibibytes.trim().parse::<f64>().ok()? * 1024.)
}

/// Counts a verdict or a rejection.
pub fn concluded(kind: &EventKind, data: &EventData) {
    let code = data.error.as_ref().map_or(NO_CODE, |error| error.code.as_str());
    counter!(JOBS, "outcome" => kind.to_string(), "code" => code.to_owned()).increment(1);
    if code == ErrorCode::Timeout.as_str() && data.setup.iter().flatten().next().is_some() {
        counter!(SETUP_TIMEOUTS).increment(1);
    }
    if let Some(milliseconds) = data.duration_ms {
        histogram!(JOB_DURATION).record(Duration::from_millis(milliseconds));
    }
    if let Some(result) = &data.compensation {
        compensated(result);
    }
    if let Some(snapshot) = &data.snapshot_info {
        let made = if snapshot.prepared { "prepared" } else { "taken" };
        counter!(SNAPSHOT_VERDICTS, "result" => if snapshot.cached { "cached" } else { made })
            .increment(1);
    }
    for source in data.sources.iter().flatten() {
        counter!(IMPORTED_FILES).increment(source.files);
        counter!(IMPORTED_BYTES).increment(source.bytes);
    }
}

pub fn compensated(result: &Compensation) {
    counter!(COMPENSATIONS, "result" => result.to_string()).increment(1);
}

pub fn released(reason: &ReleaseReason) {
    counter!(RELEASES, "reason" => reason.to_string()).increment(1);
}

pub fn sandboxes(count: u32, overdue: u32) {
    gauge!(SANDBOXES).set(count);
    gauge!(OVERDUE_LEASES).set(overdue);
}

pub fn stuck(process: &str, is_stuck: bool) {
    gauge!(STUCK, "process" => process.to_owned()).set(u8::from(is_stuck));
}

pub fn answered(bytes_in: usize, answer: &Answer) {
    let code = answer.error.as_ref().map_or(NO_CODE, |error| error.code.as_str());
    counter!(CALLS, "code" => code.to_owned()).increment(1);
    counter!(CALL_BYTES, "direction" => "in").increment(bytes_in as u64);
    counter!(CALL_BYTES, "direction" => "out").increment(answer.data.len() as u64);
    if let Some(end) = answer.end {
        let how = if end.timed_out {
            "timed_out"
        } else if end.out_of_memory {
            "out_of_memory"
        } else {
            "exited"
        };
        counter!(COMMANDS, "end" => how).increment(1);
        histogram!(COMMAND_DURATION).record(Duration::from_millis(end.duration_ms));
    }
}

pub fn guest_links(change: f64) {
    gauge!(GUEST_LINKS).increment(change);
}

pub fn retried() {
    counter!(RETRIES).increment(1);
}

pub fn fetched(bytes: u64) {
    counter!(FETCHED_BYTES).increment(bytes);
}

pub fn looked_in_cache(is_hit: bool) {
    counter!(CACHE_LOOKUPS, "result" => if is_hit { "hit" } else { "miss" }).increment(1);
}

pub fn cache_tidied(evicted: usize, entries: usize, bytes: u64, max_bytes: u64) {
    counter!(CACHE_EVICTIONS).increment(evicted as u64);
    gauge!(CACHE_ENTRIES).set(entries as f64);
    gauge!(CACHE_BYTES).set(bytes as f64);
    gauge!(CACHE_LIMIT).set(max_bytes as f64);
}

/// `was_there` is `None` for a tree that had to be copied.
pub fn looked_for_base(was_there: Option<bool>) {
    let result =
        was_there.map_or("unavailable", |was_there| if was_there { "hit" } else { "miss" });
    counter!(BASE_LOOKUPS, "result" => result).increment(1);
}

/// Takes the size of each base.
pub fn bases(used: &[u64], unused: &[u64], max_unused_bytes: u64) {
    for (state, sizes) in [("used", used), ("unused", unused)] {
        gauge!(BASES, "state" => state).set(sizes.len() as f64);
        gauge!(BASE_BYTES, "state" => state)
            .set(sizes.iter().map(|bytes| *bytes as f64).sum::<f64>());
    }
    gauge!(SNAPSHOT_LIMIT).set(max_unused_bytes as f64);
}

pub fn snapshots(listed: &[SnapshotInfo], bytes: u64) {
    let used = listed.iter().filter(|snapshot| snapshot.sandboxes > 0).count();
    gauge!(SNAPSHOTS, "state" => "used").set(used as f64);
    gauge!(SNAPSHOTS, "state" => "unused").set((listed.len() - used) as f64);
    gauge!(SNAPSHOT_BYTES).set(bytes as f64);
}

pub fn snapshot_ended(reason: &'static str) {
    counter!(SNAPSHOT_REMOVALS, "reason" => reason).increment(1);
}

pub fn waited_in_queue(time: Duration) {
    histogram!(QUEUE_WAIT).record(time);
}

pub fn blocked_by_backpressure(time: Duration) {
    BACKPRESSURE_MICROSECONDS.fetch_add(time.as_micros() as u64, Relaxed);
}

pub fn pending_removals(count: u32) {
    gauge!(PENDING_REMOVALS).set(count);
}

pub fn waiting(reason: &'static str, count: u32) {
    gauge!(WAITING, "reason" => reason).set(count);
}

pub(super) fn spent(phase: Phase, time: Duration) {
    histogram!(STAGE_DURATION, "stage" => <&str>::from(phase)).record(time);
}
