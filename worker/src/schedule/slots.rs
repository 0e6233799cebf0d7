//! The right to run a job in this process, and how many jobs are in hand for it.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, watch},
    time::timeout,
};

use crate::job::Company;

/// How long a job waits for a slot here, where another worker may have one free.
const PATIENCE: Duration = Duration::from_secs(1);

/// They bound the whole process: a job whose message the intake has taken back runs on, and keeps its slot.
pub(super) struct Slots {
    free: Arc<Semaphore>,
    count: u16,
    load: watch::Sender<Load>,
}

pub(super) struct Slot(OwnedSemaphorePermit);

/// The jobs that are in hand.
#[derive(Clone, Copy, Default)]
pub(super) struct Load {
    held: usize,
    /// How many of those are on the wait list.
    waiting: usize,
}

/// Counts one job in the [`Load`] until it is dropped.
pub(super) struct Counted(watch::Sender<Load>, fn(&mut Load) -> &mut usize);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.send_modify(|load| *self.1(load) -= 1);
    }
}

impl Slots {
    pub fn new(count: u16) -> Self {
        Self { free: Arc::new(Semaphore::new(count.into())), count, load: watch::Sender::default() }
    }

    pub fn try_take(&self) -> Option<Slot> {
        Arc::clone(&self.free).try_acquire_owned().ok().map(Slot)
    }

    /// `None` if none comes free soon.
    pub async fn take(&self) -> Option<Slot> {
        timeout(PATIENCE, Arc::clone(&self.free).acquire_owned()).await.ok()?.ok().map(Slot)
    }

    /// No job that asks later gets one meanwhile.
    pub async fn take_all(&self) -> Option<Slot> {
        Arc::clone(&self.free).acquire_many_owned(self.count.into()).await.ok().map(Slot)
    }

    pub fn company(&self, slot: &Slot) -> Company {
        if slot.0.num_permits() == usize::from(self.count) {
            Company::Alone
        } else {
            Company::WithOthers
        }
    }

    pub fn taken(&self) -> usize {
        usize::from(self.count) - self.free.available_permits()
    }

    pub fn count_held(&self) -> Counted {
        self.count(|load| &mut load.held)
    }

    pub fn count_waiting(&self) -> Counted {
        self.count(|load| &mut load.waiting)
    }

    fn count(&self, counter: fn(&mut Load) -> &mut usize) -> Counted {
        self.load.send_modify(|load| *counter(load) += 1);
        Counted(self.load.clone(), counter)
    }

    pub fn watch(&self) -> watch::Receiver<Load> {
        self.load.subscribe()
    }

    /// Whether jobs that only wait keep the intake from sending more, though a slot is free.
    pub fn is_starved(&self) -> bool {
        let (Load { held, waiting }, count) = (*self.load.borrow(), self.count.into());
        held >= count && held.saturating_sub(waiting) < count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_waiting_jobs_can_starve_a_slot() {
        let slots = Slots::new(2);
        let starves = |(held, waiting)| {
            slots.load.send_replace(Load { held, waiting });
            slots.is_starved()
        };
        assert_eq!([(2, 0), (1, 1), (2, 1), (9, 7)].map(starves), [false, false, true, false]);
    }
}
