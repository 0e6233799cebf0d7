//! How far an import has come. The import writes it, and whoever watches reads it.

use std::sync::{
    Mutex, OnceLock, PoisonError,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use longshore_messages::{Activity, EventData, Owner};

#[derive(Debug, Default)]
pub struct Progress {
    files: AtomicU64,
    bytes: AtomicU64,
    fetched_bytes: AtomicU64,
    uploaded_bytes: AtomicU64,
    /// This goes up whenever data moves, so that a stall shows.
    heartbeat: AtomicU64,
    /// It is `None` while the attempt is preparing.
    activity: Mutex<Option<Activity>>,
    totals: OnceLock<(u64, u64)>,
    owner: Mutex<Option<Owner>>,
}

impl Progress {
    pub fn counted(&self, files: u64, bytes: u64) {
        self.totals.get_or_init(|| (files, bytes));
    }

    /// Whether all sources are fetched and counted.
    pub fn has_sources(&self) -> bool {
        self.totals.get().is_some()
    }

    pub fn total_bytes(&self) -> u64 {
        self.totals.get().map_or(0, |(_, bytes)| *bytes)
    }

    /// An overlay that falls back to a copy looks its owner up again, and may find another.
    pub fn owned_by(&self, owner: Owner) {
        *self.owner.lock().unwrap_or_else(PoisonError::into_inner) = Some(owner);
    }

    pub fn fetched(&self, bytes: u64) {
        self.fetched_bytes.fetch_add(bytes, Relaxed);
    }

    pub fn uploaded(&self, bytes: u64) {
        self.uploaded_bytes.fetch_add(bytes, Relaxed);
    }

    pub fn fetched_so_far(&self) -> u64 {
        self.fetched_bytes.load(Relaxed)
    }

    pub fn sent(&self, files: u64, bytes: u64) {
        self.files.fetch_add(files, Relaxed);
        self.bytes.fetch_add(bytes, Relaxed);
        self.beat();
    }

    /// The files and bytes that have been sent.
    pub fn sent_so_far(&self) -> (u64, u64) {
        (self.files.load(Relaxed), self.bytes.load(Relaxed))
    }

    /// Goes back to an earlier count, because what was sent since will be sent again.
    pub fn rewind(&self, (files, bytes): (u64, u64)) {
        self.files.store(files, Relaxed);
        self.bytes.store(bytes, Relaxed);
    }

    pub fn beat(&self) {
        self.heartbeat.fetch_add(1, Relaxed);
    }

    pub fn begin(&self, activity: Activity) {
        *self.activity.lock().unwrap_or_else(PoisonError::into_inner) = Some(activity);
    }

    fn activity(&self) -> Activity {
        let activity = self.activity.lock().unwrap_or_else(PoisonError::into_inner);
        activity.clone().unwrap_or(Activity::Preparing)
    }

    /// A number that changes while data moves; `None` while none is meant to move.
    pub fn heartbeat(&self) -> Option<u64> {
        (self.activity() == Activity::Copying).then(|| self.heartbeat.load(Relaxed))
    }

    pub fn owner(&self) -> Option<Owner> {
        *self.owner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Fills in the fields of a `progress` event.
    pub fn describe(&self, mut data: EventData) -> EventData {
        (data.owner, data.activity) = (self.owner(), Some(self.activity()));
        data.files = Some(self.files.load(Relaxed));
        data.bytes = Some(self.bytes.load(Relaxed));
        data.fetched_bytes = Some(self.fetched_bytes.load(Relaxed)).filter(|bytes| *bytes > 0);
        data.uploaded_bytes = Some(self.uploaded_bytes.load(Relaxed)).filter(|bytes| *bytes > 0);
        (data.total_files, data.total_bytes) = self.totals.get().copied().unzip();
        data
    }
}
