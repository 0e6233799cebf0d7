//! Locks on jobs, containers and pulls, and the list of live workers. Each is a locked file in the
//! state directory, which the kernel unlocks when its worker dies.

use std::{fs, path::PathBuf};

use sha2::{Digest, Sha256};

use super::{Ledger, LedgerError};
use crate::file_lock::{Lock, is_locked};

pub(super) const DIRECTORY: &str = "locks";

impl Ledger {
    /// `None` if someone else holds it. Valid job ids are safe as file names.
    pub fn lock_job(&self, job_id: &str) -> Result<Option<Lock>, LedgerError> {
        self.lock(&self.job_lock_name(job_id))
    }

    /// `None` if someone else holds it. Take the job's lock first.
    pub fn lock_container(&self, container_id: &str) -> Result<Option<Lock>, LedgerError> {
        self.lock(&format!("container.{container_id}"))
    }

    /// `None` if someone else is pulling this image.
    pub fn lock_pull(&self, image: &str) -> Result<Option<Lock>, LedgerError> {
        self.lock(&pull_lock_name(image))
    }

    pub fn is_being_pulled(&self, image: &str) -> Result<bool, LedgerError> {
        Ok(is_locked(&self.lock_path(&pull_lock_name(image))))
    }

    /// Whether a worker has this job in hand right now.
    pub fn is_running(&self, job_id: &str) -> bool {
        is_locked(&self.lock_path(&self.job_lock_name(job_id)))
    }

    pub(super) fn is_container_locked(&self, container_id: &str) -> bool {
        is_locked(&self.lock_path(&format!("container.{container_id}")))
    }

    /// Lists this worker's grants for as long as the lock is held.
    pub fn register_worker(&self, grants: &str) -> Result<Option<Lock>, LedgerError> {
        // What killed workers have left is deleted by locking it and letting go.
        self.worker_files().for_each(|stale| drop(Lock::try_take(stale)));
        let mut lock = self.lock(&format!("worker.{}.{}", self.pool, uuid::Uuid::new_v4()))?;
        let written = lock.iter_mut().try_for_each(|lock| lock.write(grants));
        written.map(|()| lock).map_err(|error| LedgerError::from_io(&self.directory, &error))
    }

    /// The different sets of grants that the pool's live workers have.
    pub fn grants_in_use(&self) -> Vec<String> {
        let live = self.worker_files().filter(|file| is_locked(file));
        let mut grants: Vec<_> = live
            .filter_map(|file| fs::read_to_string(file).ok())
            .filter(|text| !text.is_empty())
            .collect();
        grants.sort_unstable();
        grants.dedup();
        grants
    }

    fn worker_files(&self) -> impl Iterator<Item = PathBuf> {
        let prefix = format!("worker.{}.", self.pool);
        let entries = fs::read_dir(self.directory.join(DIRECTORY)).into_iter().flatten().flatten();
        let workers =
            entries.filter(move |entry| entry.file_name().to_string_lossy().starts_with(&prefix));
        workers.map(|entry| entry.path())
    }

    fn lock_path(&self, name: &str) -> PathBuf {
        self.directory.join(DIRECTORY).join(name)
    }

    fn job_lock_name(&self, job_id: &str) -> String {
        format!("job.{}.{job_id}", self.pool)
    }

    fn lock(&self, name: &str) -> Result<Option<Lock>, LedgerError> {
        Lock::try_take(self.lock_path(name))
            .map_err(|error| LedgerError::from_io(&self.directory, &error))
    }
}

fn pull_lock_name(image: &str) -> String {
    format!("pull.{}", hex::encode(Sha256::digest(image.strip_suffix(":latest").unwrap_or(image))))
}
