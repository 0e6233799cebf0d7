//! The lists of what each job's attempts have written, by which the next one finds what to delete.

use std::{fs, path::PathBuf};

use longshore_messages::Job;

use crate::ledger::Ledger;

/// The directory of the lists. `None` if jobs get only one attempt.
pub(super) struct Lists(pub Option<PathBuf>);

impl Lists {
    pub fn path(&self, job_id: &str, source_index: usize) -> Option<PathBuf> {
        Some(self.0.as_ref()?.join(format!("{job_id}.{source_index}")))
    }

    pub fn forget(&self, job: &Job) {
        let paths = (0..job.sources.len()).filter_map(|index| self.path(&job.id, index));
        paths.for_each(|path| drop(fs::remove_file(path)));
    }

    /// Deletes those whose worker died just after the verdict, or whose job never came back.
    pub async fn tidy(&self, ledger: &Ledger) {
        let Some(Ok(files)) = self.0.as_ref().map(fs::read_dir) else { return };
        for file in files.flatten() {
            let name = file.file_name().to_string_lossy().into_owned();
            let job_id = name.rsplit_once('.').map_or("", |(job_id, _)| job_id);
            if ledger.read(|tables| tables.job(job_id)).await.is_none_or(|job| job.is_sealed()) {
                let _ = fs::remove_file(file.path());
            }
        }
    }
}
