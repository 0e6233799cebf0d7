//! Locks on jobs and containers: files in the state directory, which the kernel frees when
//! their worker dies.

use std::{
    fs::{self, File, TryLockError},
    io,
    os::unix::fs::MetadataExt,
    path::PathBuf,
};

use super::{Ledger, LedgerError};

pub(super) const DIRECTORY: &str = "locks";

pub struct Lock {
    path: PathBuf,
    _file: File,
}

impl Ledger {
    /// `None` if someone else holds it. Valid job ids are safe as file names.
    pub fn lock_job(&self, job_id: &str) -> Result<Option<Lock>, LedgerError> {
        self.lock(&self.job_lock_name(job_id))
    }

    /// `None` if someone else holds it. Take the job's lock first.
    pub fn lock_container(&self, container_id: &str) -> Result<Option<Lock>, LedgerError> {
        self.lock(&format!("container.{container_id}"))
    }

    /// Whether a worker has this job in hand right now.
    pub fn is_running(&self, job_id: &str) -> bool {
        let file = File::open(self.directory.join(DIRECTORY).join(self.job_lock_name(job_id)));
        file.is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    fn job_lock_name(&self, job_id: &str) -> String {
        format!("job.{}.{job_id}", self.pool)
    }

    fn lock(&self, name: &str) -> Result<Option<Lock>, LedgerError> {
        try_lock(self.directory.join(DIRECTORY).join(name))
            .map_err(|error| LedgerError::from_io(&self.directory, &error))
    }
}

fn try_lock(path: PathBuf) -> io::Result<Option<Lock>> {
    let file = File::create(&path)?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => return Ok(None),
        locked => locked?,
    }
    // The last holder deletes the file as it lets go, and a lock on a deleted file excludes nobody.
    let inode = file.metadata()?.ino();
    let is_current = fs::metadata(&path).is_ok_and(|current| current.ino() == inode);
    Ok(is_current.then(|| Lock { path, _file: file }))
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
