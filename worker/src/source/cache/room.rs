//! Keeps the floor of the cache's disk free. Unused entries go first, and then writers are refused.
//!
//! Nothing is reserved. Every writer looks at the disk itself, and so sees what all others have
//! written, in whichever process. Our own code does that through a [`Meter`], before it writes.
//! [`Cache::guard`] does it on behalf of the rest, such as git.

use std::{
    io,
    path::Path,
    time::{Duration, Instant},
};

use super::{Cache, NoRoom, Space, room_at, shares::Shares, space::Disk};
use crate::{blocking, retry::Retry};

/// A writer looks at the disk after this much. So a small source gets through even at the floor.
pub(super) const STEP: Space = Space { bytes: 256 << 10, inodes: 64 };
const POLL: Duration = Duration::from_millis(20);
/// A guard looks again before a writer of this speed could reach the floor.
const MOST_PER_MILLISECOND: Space = Space { bytes: 2 << 20, inodes: 200 };

impl Cache {
    /// Sees to it that `wanted` fits above the floor. It blocks while it deletes or waits.
    pub fn make_room(&self, wanted: Space) -> Result<(), NoRoom> {
        if self.disk().fits(wanted) {
            return Ok(());
        }
        // Nothing is deleted for what would not fit into an empty cache.
        let _ = self.sweep();
        self.check_capacity(wanted)?;
        if self.free_up(wanted) {
            return Ok(());
        }
        let shares = self.check_capacity(wanted)?;
        if !shares.is_worth_waiting() {
            return Err(shares.refusal(wanted, self.room(), Retry::Permanent));
        }
        let deadline = Instant::now() + shares.patience();
        while Instant::now() < deadline && !self.is_full() {
            std::thread::sleep(POLL);
            if self.free_up(wanted) {
                return Ok(());
            }
        }
        Err(shares.refusal(wanted, self.room(), Retry::Shortage))
    }

    /// Deletes unused entries if anything has eaten into the floor.
    pub fn keep_floor(&self) {
        self.free_up(Space::default());
    }

    /// Deletes unused entries until `bytes` are free above the floor at `path`, and gives what is
    /// free there then. Nothing goes if that is on another disk, or if all entries would not be
    /// enough. It blocks while it deletes.
    pub fn free_at(&self, path: &Path, bytes: u64) -> io::Result<u64> {
        // Whoever writes there needs some inodes too.
        let wanted = Space { bytes, inodes: STEP.inodes };
        if !Disk::at(path)?.fits(wanted)
            && Disk::at(&self.root).is_ok_and(|disk| Disk::at(path).is_ok_and(|at| at.is(disk)))
            && self.check_capacity(wanted).is_ok()
        {
            self.free_up(wanted);
        }
        room_at(path)
    }

    /// Runs `work`, which writes into the cache, and ends it if it reaches the floor.
    pub async fn guard<T>(&self, work: impl Future<Output = T>) -> Result<T, NoRoom> {
        let mut work = std::pin::pin!(work);
        if !self.disk().fits(Space::default()) {
            let cache = self.clone();
            blocking::run(move |_| cache.keep_floor()).await;
        }
        loop {
            let Space { bytes, inodes } = self.room();
            let safe =
                (bytes / MOST_PER_MILLISECOND.bytes).min(inodes / MOST_PER_MILLISECOND.inodes);
            let pause = Duration::from_millis(safe.clamp(5, 250));
            if let Ok(done) = tokio::time::timeout(pause, &mut work).await {
                return Ok(done);
            }
            // Git goes on writing while entries are deleted, so that begins well above the floor.
            let (cache, disk) = (self.clone(), self.disk());
            if !disk.fits(disk.floor) {
                blocking::run(move |_| cache.make_room_for_guarded()).await?;
            }
        }
    }

    fn make_room_for_guarded(&self) -> Result<(), NoRoom> {
        self.free_up(self.disk().floor);
        // A job that only reads the cache, or writes next to nothing, is not what fills the disk.
        if self.disk().fits(Space::default()) || STEP.holds(self.shares_now().being_built) {
            return Ok(());
        }
        self.make_room(STEP)
    }

    /// What is free above the floor.
    pub fn room(&self) -> Space {
        self.disk().room()
    }

    /// Whether next to nothing is free, even of the floor.
    pub fn is_full(&self) -> bool {
        !self.disk().has_half_of_floor()
    }

    /// For a write that has failed all the same, under a quota or because git was faster than the
    /// guard. Deletes all unused entries. The job had `room_before` when it began.
    pub fn after_failed_write(&self, room_before: Space) -> NoRoom {
        let (shares, nothing) = (self.shares(|_| true), Space::default());
        let refusal = self.reconsider(shares.refusal(nothing, nothing, Retry::Permanent));
        let _ = self.shrink_to(0).and_then(|_| self.sweep());
        // The entries that were in the way may have gone just after the write failed.
        let room = self.room();
        let has_gained = !(room_before + STEP).holds(room) && room.holds(shares.own);
        if has_gained || shares.is_worth_waiting() {
            NoRoom { retry: Retry::Shortage, ..refusal }
        } else {
            refusal
        }
    }

    /// If the disk cannot be asked, the write itself will tell.
    fn disk(&self) -> Disk {
        Disk::at(&self.root).unwrap_or(Disk::UNLIMITED)
    }

    /// Deletes unused entries, the least recently used first, and says whether `wanted` fits now.
    fn free_up(&self, wanted: Space) -> bool {
        let fits = || self.disk().fits(wanted);
        // The upkeep reports what cannot be deleted.
        let fits_after_sweep = || {
            let _ = self.sweep();
            fits()
        };
        if fits() || fits_after_sweep() {
            return true;
        }
        let _ = self.evict_until(|_| fits_after_sweep());
        fits_after_sweep()
    }

    /// An entry that the job has let go of can be deleted like any other.
    fn shares_now(&self) -> Shares {
        self.shares(|key| self.is_in_use(key))
    }

    /// Fails if `wanted` would not fit even if the job had the cache to itself.
    fn check_capacity(&self, wanted: Space) -> Result<Shares, NoRoom> {
        // Others may be growing or deleting meanwhile, and neither must count against this job.
        let (before, shares, after) = (self.disk(), self.shares_now(), self.disk());
        let emptied = Disk { free: before.free.max(after.free) + shares.others, ..after };
        if emptied.fits(wanted) {
            Ok(shares)
        } else {
            Err(shares.refusal(wanted, emptied.room(), Retry::Permanent))
        }
    }
}

/// Counts what one writer puts into the cache, and makes room for it step by step.
pub struct Meter {
    cache: Cache,
    /// What may be written before the next look at the disk.
    left: Space,
}

impl Meter {
    pub fn new(cache: &Cache) -> Self {
        Self { cache: cache.clone(), left: STEP }
    }

    /// Refuses now what is known to come, and could not be taken.
    pub fn expect(&self, coming: Space) -> Result<(), NoRoom> {
        if STEP.holds(coming) { Ok(()) } else { self.cache.make_room(coming) }
    }

    /// Call this before each write.
    pub fn take(&mut self, wanted: Space) -> Result<(), NoRoom> {
        if !self.left.holds(wanted) {
            self.left = wanted.max(STEP);
            self.cache.make_room(self.left)?;
        }
        self.left = self.left.less(wanted);
        Ok(())
    }
}
