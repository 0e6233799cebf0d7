//! Jobs that wait a moment in this process, without a slot.
//!
//! Most waits are for another small job, and end much sooner than a trip through the delay queue.
//! Jobs that wait for the same thing stand in one line, and only the first keeps looking.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, PoisonError, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::{OwnedMutexGuard, Semaphore, SemaphorePermit, watch},
    time::{Instant, sleep_until, timeout_at},
};

/// Every job looks again after this long, wherever it stands, and so notices a cancel or its
/// deadline. If its line has not moved meanwhile, it goes to the delay queue.
const ROUND: Duration = Duration::from_secs(2);
/// This keeps a job far below the broker's consumer timeout.
const MAX_ROUNDS: u32 = 30;
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// The room holds this many bytes of messages. A small one counts as `SMALLEST_JOB_BYTES`.
const CAPACITY_BYTES: usize = 4 << 20;
const SMALLEST_JOB_BYTES: usize = 16 << 10;

#[derive(Default)]
struct Line {
    front: Arc<tokio::sync::Mutex<()>>,
    /// How many jobs have had their turn.
    served: AtomicU64,
}

pub(super) struct WaitingRoom {
    capacity: Semaphore,
    lines: Mutex<HashMap<String, Weak<Line>>>,
    load: watch::Sender<Load>,
}

/// The jobs that this worker has taken from the broker and not yet answered.
#[derive(Clone, Copy, Default)]
pub(super) struct Load {
    held: usize,
    /// How many of those are waiting here.
    waiting: usize,
    /// How many of the held ones were parked, and so do not count against the prefetch.
    unparked: usize,
}

impl Load {
    /// Whether waiting jobs have used up the prefetch, so that the broker sends no more though a
    /// slot is free.
    pub fn starves(self, slots: usize) -> bool {
        self.held >= slots && self.held.saturating_sub(self.waiting) < slots
    }
}

/// Counts one job in the [`Load`] until it is dropped.
pub(super) struct Counted(watch::Sender<Load>, fn(&mut Load) -> &mut usize);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.send_modify(|load| *self.1(load) -= 1);
    }
}

impl WaitingRoom {
    pub fn new() -> Self {
        let capacity = Semaphore::new(CAPACITY_BYTES);
        Self { capacity, lines: Mutex::default(), load: watch::Sender::default() }
    }

    pub fn watch_load(&self) -> watch::Receiver<Load> {
        self.load.subscribe()
    }

    pub fn count_delivery(&self) -> Counted {
        self.count(|load| &mut load.held)
    }

    pub fn count_unparked(&self) -> Counted {
        self.count(|load| &mut load.unparked)
    }

    /// Whether the broker may send this worker more jobs than it has slots for.
    pub fn has_unparked(&self) -> bool {
        self.load.borrow().unparked > 0
    }

    fn count(&self, counter: fn(&mut Load) -> &mut usize) -> Counted {
        self.load.send_modify(|load| *counter(load) += 1);
        Counted(self.load.clone(), counter)
    }

    /// Joins the line with this name. `None` if the room is full.
    pub fn enter(&self, line: String, job_bytes: usize) -> Option<Spot<'_>> {
        let size = u32::try_from(job_bytes.max(SMALLEST_JOB_BYTES)).ok()?;
        let _room = self.capacity.try_acquire_many(size).ok()?;
        let mut lines = self.lines.lock().unwrap_or_else(PoisonError::into_inner);
        lines.retain(|_, line| line.strong_count() > 0);
        let entry = lines.entry(line).or_default();
        let line = entry.upgrade().unwrap_or_default();
        *entry = Arc::downgrade(&line);
        Some(Spot {
            room: self,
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
    room: &'a WaitingRoom,
    _room: SemaphorePermit<'a>,
    line: Arc<Line>,
    /// The job keeps the front of its line while it runs, so that the next does not look in vain.
    front: Option<OwnedMutexGuard<()>>,
    pause: Duration,
    round_ends: Instant,
    rounds: u32,
    /// The line's count as this round began.
    served_before: u64,
}

impl Spot<'_> {
    /// Says whether the job may wait on, and begins another round if that is due.
    pub fn may_stay(&mut self) -> bool {
        let (now, served) = (Instant::now(), self.line.served.load(Relaxed));
        if now >= self.round_ends && served != self.served_before && self.rounds < MAX_ROUNDS {
            (self.round_ends, self.rounds, self.served_before) =
                (now + ROUND, self.rounds + 1, served);
        }
        now < self.round_ends
    }

    /// The job has had its turn.
    pub fn leave_served(self) {
        self.line.served.fetch_add(1, Relaxed);
    }

    /// Returns when the job should look again.
    pub async fn wait(&mut self) {
        let _waiting = self.room.count(|load| &mut load.waiting);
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
        let room = WaitingRoom::new();
        let [mut first, mut second, mut other] =
            ["box", "box", "other"].map(|line| room.enter(line.to_owned(), 1).unwrap());
        assert!(first.wait().now_or_never().is_some() && other.wait().now_or_never().is_some());
        assert!(second.wait().now_or_never().is_none());
        drop(first);
        assert!(second.wait().now_or_never().is_some());
    }

    #[test]
    fn a_job_stays_for_another_round_only_if_its_line_has_moved() {
        let room = WaitingRoom::new();
        let [first, mut second] = [(); 2].map(|()| room.enter("box".to_owned(), 1).unwrap());
        first.leave_served();
        for may_stay in [true, false] {
            second.round_ends = Instant::now();
            assert_eq!(second.may_stay(), may_stay);
        }
    }

    #[test]
    fn the_room_is_bounded() {
        let room = WaitingRoom::new();
        let spots: Vec<_> = std::iter::from_fn(|| room.enter(String::new(), 1 << 20)).collect();
        assert_eq!(spots.len(), 4);
    }

    #[test]
    fn only_waiting_jobs_can_starve_a_slot() {
        let starves = |held, waiting| Load { held, waiting, unparked: 0 }.starves(2);
        assert_eq!(
            [starves(2, 0), starves(1, 1), starves(2, 1), starves(9, 7)],
            [false, false, true, false]
        );
    }
}
