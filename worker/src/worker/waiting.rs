//! Jobs that wait a moment in this process, without a slot.
//!
//! Most waits are for another small job, and end much sooner than a trip through the delay queue.
//! Jobs that wait for the same thing stand in one line, and only the first keeps looking.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError, Weak},
    time::Duration,
};

use tokio::{
    sync::{OwnedMutexGuard, Semaphore, SemaphorePermit, watch},
    time::{Instant, sleep_until, timeout_at},
};

/// After this long a job goes to the delay queue. Each job looks once more before it goes, so
/// this is also the longest that a cancel or a deadline goes unnoticed here.
const STAY: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// The room holds this many bytes of messages. A small one counts as `SMALLEST_JOB_BYTES`.
const CAPACITY_BYTES: usize = 4 << 20;
const SMALLEST_JOB_BYTES: usize = 16 << 10;

type Line = tokio::sync::Mutex<()>;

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

    fn count(&self, counter: fn(&mut Load) -> &mut usize) -> Counted {
        self.load.send_modify(|load| *counter(load) += 1);
        Counted(self.load.clone(), counter)
    }

    /// Joins the line with this name. `None` if the room is full.
    pub fn enter(&self, line: String, job_bytes: usize) -> Option<Place<'_>> {
        let size = u32::try_from(job_bytes.max(SMALLEST_JOB_BYTES)).ok()?;
        let _room = self.capacity.try_acquire_many(size).ok()?;
        let mut lines = self.lines.lock().unwrap_or_else(PoisonError::into_inner);
        lines.retain(|_, line| line.strong_count() > 0);
        let entry = lines.entry(line).or_default();
        let line = entry.upgrade().unwrap_or_default();
        *entry = Arc::downgrade(&line);
        let until = Instant::now() + STAY;
        Some(Place { room: self, _room, line, front: None, pause: FIRST_PAUSE, until })
    }
}

pub(super) struct Place<'a> {
    room: &'a WaitingRoom,
    _room: SemaphorePermit<'a>,
    line: Arc<Line>,
    /// The job keeps the front of its line while it runs, so that the next does not look in vain.
    front: Option<OwnedMutexGuard<()>>,
    pause: Duration,
    until: Instant,
}

impl Place<'_> {
    pub fn has_time_left(&self) -> bool {
        Instant::now() < self.until
    }

    /// Returns when the job should look again.
    pub async fn wait(&mut self) {
        let _waiting = self.room.count(|load| &mut load.waiting);
        if self.front.is_none() {
            self.front = timeout_at(self.until, Arc::clone(&self.line).lock_owned()).await.ok();
        } else {
            sleep_until(self.until.min(Instant::now() + self.pause)).await;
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
    fn the_room_is_bounded() {
        let room = WaitingRoom::new();
        let places: Vec<_> = std::iter::from_fn(|| room.enter(String::new(), 1 << 20)).collect();
        assert_eq!(places.len(), 4);
    }

    #[test]
    fn only_waiting_jobs_can_starve_a_slot() {
        let starves = |held, waiting| Load { held, waiting }.starves(2);
        assert_eq!(
            [starves(2, 0), starves(1, 1), starves(2, 1), starves(9, 7)],
            [false, false, true, false]
        );
    }
}
