//! What jobs and producers do to a snapshot. Each is a part of one transaction.

use std::time::Duration;

use longshore_messages::{EventData, Job, SnapshotInfo};

use super::{Cause, Content, Snapshot, SnapshotError, State, total_bytes};
use crate::{
    ledger::{Result, Tables},
    sandbox::Terms,
};

const DEFAULT_TTL: Duration = Duration::from_secs(24 * 3600);

/// Renews a snapshot that is to be used. One whose lease is over ends here, if the reconciler is late.
pub fn take_into_use(tables: &Tables<'_>, id: &str) -> Result<Option<Snapshot>> {
    let Some(mut snapshot) = tables.snapshot(id)?.filter(Snapshot::is_ready) else {
        return Ok(None);
    };
    if snapshot.lease_end() <= tables.now && tables.count_children(id)? == 0 {
        snapshot.end(Cause::Expired);
    } else {
        snapshot.renew(Duration::ZERO, tables.now);
    }
    tables.save_snapshot(&snapshot).map(|()| Some(snapshot).filter(Snapshot::is_ready))
}

/// Gives a job's snapshot its room, at the cost of the prepared ones that were used longest ago.
pub fn admit(
    tables: &Tables<'_>,
    id: &str,
    content: &Content,
    limit: u64,
) -> Result<Result<(), SnapshotError>> {
    let Some(mut snapshot) = tables.snapshot(id)?.filter(|it| it.state() == State::Making) else {
        return Ok(Err(SnapshotError::Disturbed));
    };
    let (mut evictable, staying) = by_fate(tables)?;
    let fits = |evictable: &[Snapshot]| {
        let others = staying.iter().chain(evictable).filter_map(Snapshot::content);
        total_bytes(others.chain([content])) <= limit
    };
    if !fits(&[]) {
        let taken = total_bytes(staying.iter().filter_map(Snapshot::content));
        let bytes = total_bytes([content]);
        return Ok(Err(if bytes > limit {
            SnapshotError::TooLarge(limit)
        } else {
            SnapshotError::Full { bytes, limit, taken }
        }));
    }
    while !fits(&evictable)
        && let Some(oldest) = evictable.pop()
    {
        end(tables, oldest.id(), Cause::Evicted)?;
    }
    snapshot.note_content(content.clone());
    tables.save_snapshot(&snapshot).map(Ok)
}

/// For a disk that is full: ends at least one prepared snapshot, and enough to free `bytes` if there
/// are so many. Gives their ids.
pub fn evict(tables: &Tables<'_>, bytes: u64) -> Result<Vec<String>> {
    let (mut evictable, staying) = by_fate(tables)?;
    let taken = |evictable: &[Snapshot]| {
        total_bytes(staying.iter().chain(evictable).filter_map(Snapshot::content))
    };
    let (before, mut evicted) = (taken(&evictable), Vec::new());
    while before - taken(&evictable) <= bytes
        && let Some(oldest) = evictable.pop()
    {
        end(tables, oldest.id(), Cause::Evicted)?;
        evicted.push(oldest.id().to_owned());
    }
    Ok(evicted)
}

/// Those that may be evicted, with the one that was used last in front, and those that have to stay.
fn by_fate(tables: &Tables<'_>) -> Result<(Vec<Snapshot>, Vec<Snapshot>)> {
    let (mut evictable, mut staying) = (Vec::new(), Vec::new());
    for snapshot in tables.snapshots()? {
        let may_go = snapshot.is_prepared() || snapshot.lease_end() <= tables.now;
        match snapshot.state() {
            _ if tables.count_children(snapshot.id())? > 0 => staying.push(snapshot),
            State::Ready if may_go => evictable.push(snapshot),
            State::Making | State::Ready => staying.push(snapshot),
            _ => {}
        }
    }
    evictable.sort_by_key(|snapshot| std::cmp::Reverse(snapshot.used_at()));
    Ok((evictable, staying))
}

/// Puts a job's snapshot into its verdict of success. Says whether there still is one to put there.
pub fn grant(
    tables: &Tables<'_>,
    (job, id): (&Job, &str),
    terms: Terms,
    data: &mut EventData,
) -> Result<bool> {
    let Some(mut snapshot) = tables.snapshot(id)? else { return Ok(false) };
    let is_cached = snapshot.state() != State::Making;
    snapshot.make_ready(tables.now);
    if !snapshot.is_ready() {
        return Ok(false);
    }
    let asked = job.snapshot.as_ref().and_then(|request| request.ttl_secs);
    let asked = asked.or(job.ttl_secs.filter(|_| job.prepares())).map(Duration::from_secs);
    let ttl = asked.unwrap_or(DEFAULT_TTL).min(terms.max_ttl.unwrap_or(Duration::MAX));
    if Some(ttl) < asked {
        data.warnings.get_or_insert_default().push(Terms::warning());
    }
    snapshot.renew(ttl, tables.now);
    data.snapshot_info = snapshot.describe(tables.count_children(id)?);
    data.snapshot_info.iter_mut().for_each(|info| info.cached = is_cached);
    tables.save_snapshot(&snapshot).map(|()| true)
}

/// Ends those that a job has begun and not finished.
pub fn abandon(tables: &Tables<'_>, job_id: &str) -> Result<()> {
    let mut unfinished = tables.snapshots_made_by(job_id)?;
    unfinished.retain(|snapshot| snapshot.state() == State::Making);
    unfinished.iter().try_for_each(|snapshot| end(tables, snapshot.id(), Cause::Abandoned))
}

pub fn end(tables: &Tables<'_>, id: &str, cause: Cause) -> Result<()> {
    let Some(mut snapshot) = tables.snapshot(id)? else { return Ok(()) };
    snapshot.end(cause);
    tables.save_snapshot(&snapshot)
}

/// What producers are shown of these.
pub fn describe(tables: &Tables<'_>, snapshots: &[Snapshot]) -> Result<Vec<SnapshotInfo>> {
    let described = snapshots.iter().map(|it| Ok(it.describe(tables.count_children(it.id())?)));
    described.filter_map(Result::transpose).collect()
}

/// The disk space that the pool's snapshots take, or are about to.
pub fn bytes_taken(tables: &Tables<'_>) -> Result<u64> {
    let (evictable, staying) = by_fate(tables)?;
    Ok(total_bytes(evictable.iter().chain(&staying).filter_map(Snapshot::content)))
}
