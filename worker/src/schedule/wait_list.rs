//! Jobs that wait a moment in this process, without a slot.
//!
//! Most waits are for another small job, and end much sooner than a trip through the delay queue.
//! Jobs that wait for the same resource stand in one line, and only the first keeps looking.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, PoisonError, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::{OwnedMutexGuard, Semaphore, SemaphorePermit},
    time::{Instant, sleep_until, timeout_at},
};

use crate::job::{Wait, WaitReason};

/// Every job looks again after this long, wherever it stands, and so notices a cancel or its
/// deadline. If its line has not moved meanwhile, it goes to the delay queue.
const ROUND: Duration = Duration::from_secs(2);
/// This keeps a job far below the broker's consumer timeout.
const MAX_ROUNDS: u32 = 30;
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// The list holds this many bytes of messages. A small one counts as `SMALLEST_JOB_BYTES`.
const CAPACITY_BYTES: usize = 4 << 20;
const SMALLEST_JOB_BYTES: usize = 16 << 10;

#[derive(Default)]
struct Line {
    front: Arc<tokio::sync::Mutex<()>>,
    /// How many jobs have had their turn.
    served: AtomicU64,
}

pub(super) struct WaitList {
    capacity: Semaphore,
    lines: Mutex<HashMap<String, Weak<Line>>>,
}

impl Default for WaitList {
    fn default() -> Self {
        Self { capacity: Semaphore::new(CAPACITY_BYTES), lines: Mutex::default() }
    }
}

impl WaitList {
    /// Joins the line for this resource. `None` if the list is full.
    pub fn join(&self, wait: &Wait, job_bytes: usize) -> Option<Spot<'_>> {
        let size = u32::try_from(job_bytes.max(SMALLEST_JOB_BYTES)).ok()?;
        let _room = self.capacity.try_acquire_many(size).ok()?;
        let mut lines = self.lines.lock().unwrap_or_else(PoisonError::into_inner);
        lines.retain(|_, line| line.strong_count() > 0);
        let entry = lines.entry(wait.resource.clone()).or_default();
        let line = entry.upgrade().unwrap_or_default();
        *entry = Arc::downgrade(&line);
        Some(Spot {
            wait: wait.clone(),
            _room,
            served_before: line.served.load(Relaxed),
            line,
            front: None,
            pause: FIRST_PAUSE,
            round_ends: Instant::now() + ROUND,
            rounds: 1,
        })
    }
}

pub(super) struct Spot<'a> {
    wait: Wait,
    _room: SemaphorePermit<'a>,
    line: Arc<Line>,
    front: Option<OwnedMutexGuard<()>>,
    pause: Duration,
    round_ends: Instant,
    rounds: u32,
    /// The line's count as this round began.
    served_before: u64,
}

impl Spot<'_> {
    pub fn is_for(&self, wait: &Wait) -> bool {
        self.wait.resource == wait.resource
    }

    /// Says whether the job may wait on, and begins another round if that is due.
    pub fn may_stay(&mut self) -> bool {
        let (now, served) = (Instant::now(), self.line.served.load(Relaxed));
        if now >= self.round_ends && served != self.served_before && self.rounds < MAX_ROUNDS {
            (self.round_ends, self.rounds, self.served_before) =
                (now + ROUND, self.rounds + 1, served);
        }
        now < self.round_ends
    }

    /// The job has its turn. It keeps the front while it has the resource to itself, so that the
    /// next does not look in vain.
    pub fn note_turn(&mut self) {
        self.line.served.fetch_add(1, Relaxed);
        self.front.take_if(|_| self.wait.reason != WaitReason::ContainerBusy);
    }

    /// Returns when the job should look again.
    pub async fn wait(&mut self) {
        if self.front.is_none() {
            self.front =
                timeout_at(self.round_ends, Arc::clone(&self.line.front).lock_owned()).await.ok();
        } else {
            sleep_until(self.round_ends.min(Instant::now() + self.pause)).await;
            self.pause = LONGEST_PAUSE.min(self.pause * 3 / 2);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_job_waits_behind_those_in_its_own_line_only() {
        let list = WaitList::default();
        let [mut first, mut second, mut other] =
            ["box", "box", "other"].map(|line| list.join(&WaitReason::Fetch.on(line), 1).unwrap());
        assert!(first.wait().now_or_never().is_some() && other.wait().now_or_never().is_some());
        assert!(second.wait().now_or_never().is_none());
        drop(first);
        assert!(second.wait().now_or_never().is_some());
    }

    #[test]
    fn a_job_stays_for_another_round_only_if_its_line_has_moved() {
        let list = WaitList::default();
        let [mut first, mut second] =
            [(); 2].map(|()| list.join(&WaitReason::Fetch.on("box"), 1).unwrap());
        first.note_turn();
        for may_stay in [true, false] {
            second.round_ends = Instant::now();
            assert_eq!(second.may_stay(), may_stay);
        }
    }

    #[test]
    fn the_list_is_bounded() {
        let list = WaitList::default();
        let spots: Vec<_> =
            std::iter::from_fn(|| list.join(&WaitReason::Fetch.on(""), 1 << 20)).collect();
        assert_eq!(spots.len(), 4);
    }
}
