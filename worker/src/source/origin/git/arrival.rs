//! Follows a fetch by what it writes to the disk.

use std::{
    fs,
    path::Path,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use super::{Fault, Fetch};
use crate::source::{cache::disk_usage, tree::Limit};

const INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct Arrival<'a> {
    fetch: &'a Fetch<'a>,
    git_dir: &'a Path,
    bytes_before: u64,
    bytes: u64,
}

impl<'a> Arrival<'a> {
    pub fn new(fetch: &'a Fetch<'a>, git_dir: &'a Path) -> Self {
        Self { fetch, git_dir, bytes_before: disk_usage(&git_dir.join("objects")), bytes: 0 }
    }

    /// Notes what has arrived since the last call, and fails past the limit on bytes.
    pub fn count(&mut self) -> Result<(), Fault> {
        let now = disk_usage(&self.git_dir.join("objects")).saturating_sub(self.bytes_before);
        self.fetch.note_download(now.saturating_sub(self.bytes));
        self.bytes = self.bytes.max(now);
        // What earlier fetches have brought into this repository counts too.
        match self.bytes > 0 && self.bytes_before + self.bytes > self.fetch.limits.bytes {
            true => Err(Limit::Bytes.into()),
            false => Ok(()),
        }
    }

    /// Returns only at the limit, or if nothing arrives and git prints nothing either.
    pub async fn watch(&mut self, activity: &AtomicU64) -> Fault {
        let (stall, mut seen, mut moved) = (self.fetch.patience.stall, (0, 0), Instant::now());
        let packs_before = whole_packs(self.git_dir);
        loop {
            tokio::time::sleep(INTERVAL).await;
            if let Err(fault) = self.count() {
                return fault;
            }
            let now = (self.bytes, activity.load(Relaxed));
            // Once a pack is whole, git checks it without a word, which can take minutes.
            if now != seen || whole_packs(self.git_dir) > packs_before {
                (seen, moved) = (now, Instant::now());
            } else if moved.elapsed() >= stall {
                return Fault::Stalled(stall);
            }
        }
    }

    /// A fetch that was cut off leaves half a pack, and perhaps a lock that would refuse the next.
    pub fn remove_unfinished(&self) {
        let _ = fs::remove_file(self.git_dir.join("shallow.lock"));
        let unfinished = pack_files(self.git_dir)
            .filter(|file| file.file_name().as_encoded_bytes().starts_with(b"tmp_"));
        unfinished.for_each(|file| _ = fs::remove_file(file.path()));
    }
}

fn pack_files(git_dir: &Path) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(git_dir.join("objects/pack")).into_iter().flatten().flatten()
}

fn whole_packs(git_dir: &Path) -> usize {
    pack_files(git_dir)
        .filter(|file| file.file_name().as_encoded_bytes().ends_with(b".pack"))
        .count()
}
