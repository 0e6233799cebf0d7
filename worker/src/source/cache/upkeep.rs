//! Keeps the cache within its size, and deletes what dead workers and finished jobs have left.

use std::{
    fs, io,
    path::Path,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant, SystemTime},
};

use super::{Cache, ENTRIES, InUse, Key, Kind, LOCKS, Manifest, SCRATCH, disk, entry};
use crate::{blocking, file_lock::Lock, telemetry::metrics};

/// Other workers use the cache too, so it is looked at this often even when nothing happens here.
const ROUND: Duration = Duration::from_secs(30);
/// Others write to the cache's disk too, so its floor is looked at this often.
const GLANCE: Duration = Duration::from_secs(1);
/// A busy worker lets go of a directory every moment, and each look reads every manifest.
const PAUSE: Duration = Duration::from_millis(250);
/// By this age the kernel has written most of an entry, so flushing it costs little.
const FLUSH_AGE: Duration = Duration::from_secs(120);
/// Each takes a descriptor meanwhile.
const MAX_FLUSHED_AT_ONCE: usize = 200;
/// An upload of a few changes is so small that the size alone would let these pile up.
const MAX_UPLOADS: usize = 4096;

pub struct Listed {
    pub key: Key,
    pub manifest: Manifest,
    pub bytes: u64,
    pub last_used: SystemTime,
}

impl Cache {
    /// The entries, the least recently used first.
    pub fn list(&self) -> io::Result<Vec<Listed>> {
        let mut listed = Vec::new();
        for key in self.keys(ENTRIES)? {
            let path = self.path(ENTRIES, &key);
            let last_used = path.metadata().and_then(|directory| directory.modified());
            if let (Some(manifest), Ok(last_used)) = (Manifest::read(&path)?, last_used) {
                listed.push(Listed { key, bytes: manifest.bytes, manifest, last_used });
            }
        }
        listed.sort_by_key(|entry| entry.last_used);
        Ok(listed)
    }

    pub fn is_in_use(&self, key: &Key) -> bool {
        self.has(key) && matches!(entry::take_if_unused(&self.path(ENTRIES, key)), Ok(None))
    }

    /// Removes an entry unless it is in use, and says whether it did. The next sweep frees its space.
    pub fn evict(&self, key: &Key) -> bool {
        let path = self.path(ENTRIES, key);
        let Ok(Some(_unused)) = entry::take_if_unused(&path) else { return false };
        self.chores.wake.notify_one();
        // On a full disk there may be no room for the new name.
        let delete_in_place = |_| {
            self.forget_pieces(&path);
            Manifest::remove(&path).and_then(|()| disk::remove_tree(&path))
        };
        fs::rename(&path, self.new_scratch_path()).or_else(delete_in_place).is_ok()
    }

    /// Evicts the least recently used entries until the rest take at most `max_bytes`, or are in
    /// use. Gives those that went, and those that stay.
    pub fn shrink_to(&self, max_bytes: u64) -> io::Result<(Vec<Listed>, Vec<Listed>)> {
        self.evict_until(|total| total <= max_bytes)
    }

    /// The same, until `is_enough` says so of the bytes that the rest take.
    pub(super) fn evict_until(
        &self,
        mut is_enough: impl FnMut(u64) -> bool,
    ) -> io::Result<(Vec<Listed>, Vec<Listed>)> {
        for key in self.keys(ENTRIES)? {
            // A power cut can leave a manifest empty, and such an entry is never listed.
            if Manifest::read(&self.path(ENTRIES, &key))?.is_none() {
                self.evict(&key);
            }
        }
        let listed = self.list()?;
        let mut total: u64 = listed.iter().map(|entry| entry.bytes).sum();
        let mut uploads = listed.iter().filter(|entry| entry.manifest.kind == Kind::Upload).count();
        let mut is_done = false;
        let (evicted, kept): (Vec<_>, Vec<_>) = listed.into_iter().partition(|entry| {
            is_done = is_done || is_enough(total);
            let is_upload = entry.manifest.kind == Kind::Upload;
            let is_unwanted =
                !is_done || !entry.manifest.is_sound() || (is_upload && uploads > MAX_UPLOADS);
            uploads -= usize::from(is_upload);
            let is_evicted = is_unwanted && self.evict(&entry.key);
            total -= if is_evicted { entry.bytes } else { 0 };
            is_evicted
        });
        metrics::cache_tidied(evicted.len(), kept.len(), total, self.max_bytes);
        if !evicted.is_empty() {
            self.forget_evicted()?;
        }
        Ok((evicted, kept))
    }

    /// Deletes the scratch directories that nobody holds.
    pub fn sweep(&self) -> io::Result<()> {
        let delete = |key: Key| {
            let path = self.path(SCRATCH, &key);
            let Some(_unused) = entry::take_if_unused(&path)? else { return Ok(()) };
            self.forget_pieces(&path);
            disk::remove_tree(&path)
        };
        // One directory that cannot be deleted must not keep the others.
        let results: Vec<_> = self.keys(SCRATCH)?.into_iter().map(delete).collect();
        results.into_iter().collect()
    }

    /// Evicts as [`Cache::shrink_to`] does, and returns once the space is free.
    pub fn prune(&self, max_bytes: u64) -> io::Result<(Vec<Listed>, Vec<Listed>)> {
        let outcome = self.shrink_to(max_bytes)?;
        self.sweep()?;
        // A worker may have been first to delete one. Taking it waits for that, and for nothing else.
        for key in self.keys(SCRATCH)? {
            InUse::take(self.path(SCRATCH, &key), self)?;
        }
        Ok(outcome)
    }

    /// Does what is due. This blocks for as long as deleting takes.
    pub fn tidy(&self) -> io::Result<()> {
        if self.chores.may_be_too_large.swap(false, Relaxed) {
            let (_, kept) = self.shrink_to(self.max_bytes)?;
            let bytes: u64 = kept.iter().map(|entry| entry.bytes).sum();
            self.chores.may_be_too_large.fetch_or(bytes > self.max_bytes, Relaxed);
        }
        self.keep_floor();
        self.sweep()
    }

    pub async fn keep_tidy(self) -> std::convert::Infallible {
        let mut next_round = Instant::now();
        loop {
            let (cache, is_round_due) = (self.clone(), Instant::now() >= next_round);
            if is_round_due {
                next_round = Instant::now() + ROUND;
                self.chores.may_be_too_large.store(true, Relaxed);
            }
            let tidied = blocking::run(move |_| {
                cache.tidy()?;
                if is_round_due { cache.free_stale_locks().and(cache.flush()) } else { Ok(()) }
            });
            if let Err(error) = tidied.await {
                tracing::warn!(%error, "cannot tidy the cache; check --cache-dir");
            }
            tokio::time::sleep(PAUSE).await;
            let _ = tokio::time::timeout(GLANCE, self.chores.wake.notified()).await;
        }
    }

    /// The lock files of killed workers are deleted by locking them and letting go.
    fn free_stale_locks(&self) -> io::Result<()> {
        self.keys(LOCKS)?.iter().for_each(|key| drop(Lock::try_take(self.path(LOCKS, key))));
        Ok(())
    }

    /// Makes sure that older entries are on the disk, so that they can be trusted after a reboot.
    fn flush(&self) -> io::Result<()> {
        let is_old = |path: &Path| {
            Manifest::written_at(path).and_then(|time| time.elapsed().ok()) > Some(FLUSH_AGE)
        };
        let mut due = Vec::new();
        for Listed { key, manifest, last_used, .. } in self.list()? {
            let path = self.path(ENTRIES, &key);
            let is_pending = manifest.unflushed_in.is_some() && manifest.is_sound();
            if is_pending && is_old(&path) && due.len() < MAX_FLUSHED_AT_ONCE {
                due.extend(InUse::take(path, self)?.map(|in_use| (in_use, last_used)));
            }
        }
        if !due.is_empty() {
            disk::flush_file_system(&self.root)?;
        }
        for (in_use, last_used) in due {
            // A repository that has grown meanwhile has a new manifest, and waits for a later round.
            if let Some(manifest) = Manifest::read(in_use.path())?.filter(|_| is_old(in_use.path()))
            {
                Manifest { unflushed_in: None, ..manifest }.write(in_use.path())?;
                fs::File::open(in_use.path())?.set_modified(last_used)?;
            }
        }
        Ok(())
    }
}
