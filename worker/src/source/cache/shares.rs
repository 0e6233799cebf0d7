//! Tells one job's part of the cache from that of the others. That decides whether a job that
//! finds no room waits or fails.

use std::{
    collections::{HashMap, HashSet},
    sync::PoisonError,
    time::Duration,
};

use super::{Cache, ENTRIES, InUse, Key, Kind, Manifest, NoRoom, SCRATCH, Space, disk, room::STEP};
use crate::retry::Retry;

/// Writers that meet at the floor wait this long for each other. The one that has written most
/// waits longest, so the others give way to it.
const SHORT_WAIT: Duration = Duration::from_millis(100);
const LONG_WAIT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Shares {
    pub own: Space,
    /// The part of its own that no manifest counts yet.
    pub being_built: Space,
    pub others: Space,
    largest_other_bytes: u64,
}

impl Shares {
    /// A stream's size is not known. If the others hold little, it would only fail again later.
    pub fn is_worth_waiting(&self) -> bool {
        self.others.bytes > self.own.bytes / 4
            || self.others.inodes > STEP.inodes.max(self.own.inodes / 4)
    }

    pub fn refusal(&self, wanted: Space, room: Space, retry: Retry) -> NoRoom {
        NoRoom { needed: self.own + wanted, available: self.own + room, retry }
    }

    pub fn patience(&self) -> Duration {
        let wait = if self.own.bytes >= self.largest_other_bytes { LONG_WAIT } else { SHORT_WAIT };
        // Two equal writers must not give up together.
        wait + Duration::from_millis(uuid::Uuid::new_v4().as_bytes()[0].into())
    }
}

impl Cache {
    /// A handle that tells one job's directories from those of others. A job's handle stays one.
    pub fn for_one_job(&self) -> Self {
        Self { taken: Some(self.taken.clone().unwrap_or_default()), ..self.clone() }
    }

    pub(super) fn note_taken(&self, in_use: &InUse, inherited: Space) {
        if let Some(taken) = &self.taken {
            let mut taken = taken.lock().unwrap_or_else(PoisonError::into_inner);
            taken.entry(in_use.key()).or_insert(inherited);
        }
    }

    fn taken(&self) -> HashMap<Key, Space> {
        let taken = self.taken.as_ref().and_then(|taken| taken.lock().ok());
        taken.map(|taken| taken.clone()).unwrap_or_default()
    }

    /// An entry that the job has taken is its own if `is_needed` says so.
    pub(super) fn shares(&self, is_needed: impl Fn(&Key) -> bool) -> Shares {
        let (taken, mut shares) = (self.taken(), Shares::default());
        let mut seen = HashSet::new();
        // Meanwhile a directory may become an entry, or an entry be evicted into a new one.
        for part in [SCRATCH, ENTRIES, SCRATCH] {
            let keys = self.keys(part).unwrap_or_default();
            for key in keys.into_iter().filter(|key| seen.insert((part, key.clone()))) {
                let (measured, space) = self.sizes(part, &key);
                if taken.contains_key(&key) && (part == SCRATCH || is_needed(&key)) {
                    shares.own = shares.own + space;
                    shares.being_built = shares.being_built + space.less(measured);
                } else {
                    shares.others = shares.others + space;
                    shares.largest_other_bytes = shares.largest_other_bytes.max(space.bytes);
                }
            }
        }
        shares
    }

    /// What a directory's manifest says, and what it takes now. Of the entries, only a repository
    /// grows. Older manifests count no inodes.
    fn sizes(&self, part: &str, key: &Key) -> (Space, Space) {
        let path = self.path(part, key);
        let Ok(Some(manifest)) = Manifest::read(&path) else {
            return (Space::default(), disk::measure(&path));
        };
        let measured = manifest.space();
        if measured.inodes == 0 {
            let space = disk::measure(&path);
            return (space, space);
        }
        let may_have_grown = manifest.kind == Kind::Repository;
        (measured, if may_have_grown { disk::measure(&path) } else { measured })
    }

    /// For a job that was refused and has let go of its source. A repository also holds the
    /// commits of earlier jobs, and could crowd out every later one. So it goes, and the job
    /// may then try again.
    pub fn reconsider(&self, refusal: NoRoom) -> NoRoom {
        if refusal.retry != Retry::Permanent {
            return refusal;
        }
        let mut retry = Retry::Permanent;
        for (key, inherited) in self.taken() {
            let manifest = Manifest::read(&self.path(ENTRIES, &key)).ok().flatten();
            if manifest.is_some_and(|manifest| manifest.kind == Kind::Repository) {
                self.evict(&key);
                if inherited.bytes > STEP.bytes {
                    retry = Retry::Shortage;
                }
            }
        }
        let _ = self.sweep();
        NoRoom { retry, ..refusal }
    }
}
