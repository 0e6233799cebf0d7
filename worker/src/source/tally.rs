//! What a walk found and left out, and the limits on that.

use std::path::Path;

use longshore_messages::{
    ErrorCode, Route, SkipReason, SkippedPath, Source, SourceReport, Warning, WarningCode,
};

use super::Stat;
use crate::{failure::Failure, printable};

const SKIPPED_SAMPLE: usize = 20;

/// How much a job may import, over all its sources.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Files and symlinks; and, counted apart, directories.
    pub files: u64,
    pub bytes: u64,
}

impl Limits {
    pub const NONE: Self = Self { files: u64::MAX, bytes: u64::MAX };

    /// What is left for the next source.
    pub fn after(self, tally: &Tally) -> Self {
        Self {
            files: self.files.saturating_sub(tally.entries()),
            bytes: self.bytes.saturating_sub(tally.bytes),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub files: u64,
    pub directories: u64,
    pub symlinks: u64,
    pub bytes: u64,
    pub excluded: u64,
    pub skipped: u64,
    skipped_paths: Vec<SkippedPath>,
    unreadable: u64,
    has_hard_links: bool,
    /// Directories that their owner may not list, enter or write.
    pub has_closed_directories: bool,
    /// How many levels above the top its symlinks lead, at most.
    pub links_climb: usize,
    /// Of the paths of all the directories that were entered, in any order.
    shape: u64,
    /// The first `.git` that points outside the tree.
    outside_repository: Option<String>,
}

impl Tally {
    fn entries(&self) -> u64 {
        (self.files + self.symlinks).max(self.directories)
    }

    pub(super) fn check(&self, limits: Limits, source: &Source) -> Result<(), Failure> {
        let (what, flag) = if self.entries() > limits.files {
            ("files", "--max-files")
        } else if self.bytes > limits.bytes {
            ("bytes", "--max-bytes")
        } else {
            return Ok(());
        };
        let rest =
            format!("takes the job past the limit on {what}; exclude some of it, or raise {flag}");
        Err(Failure::at(ErrorCode::LimitExceeded, &source.path, rest))
    }

    pub(super) fn note_file(&mut self, stat: Stat) {
        self.files += 1;
        self.bytes = self.bytes.saturating_add(stat.size);
        self.has_hard_links |= stat.has_other_names;
    }

    pub(super) fn note_symlink(&mut self, depth: usize, target: &[u8]) {
        self.symlinks += 1;
        self.links_climb = self.links_climb.max(super::climb(depth, target));
    }

    pub(super) fn note_directory(&mut self, path_hash: u64, stat: Stat) {
        self.shape = self.shape.wrapping_add(path_hash);
        self.has_closed_directories |= stat.mode & 0o700 != 0o700;
    }

    /// Whether several walks can each take a [`Share`](super::Share) of this tree. A hard link
    /// needs its twin in the same archive, and one unpacker would close a directory that another
    /// still fills.
    pub fn can_be_shared(&self) -> bool {
        !self.has_hard_links && !self.has_closed_directories
    }

    /// Adds the tally of another share. Together they cover the tree only if both went through
    /// the same directories.
    pub fn merge(&mut self, other: Self, source: &Source) -> Result<(), Failure> {
        if self.shape != other.shape {
            let rest = "gained or lost a directory while it was read; stop what writes to it, or import a snapshot";
            return Err(Failure::at(ErrorCode::SourceChanged, &source.path, rest));
        }
        self.files += other.files;
        self.directories += other.directories;
        self.symlinks += other.symlinks;
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.excluded += other.excluded;
        self.skipped += other.skipped;
        self.unreadable += other.unreadable;
        self.skipped_paths.extend(other.skipped_paths);
        self.skipped_paths.truncate(SKIPPED_SAMPLE);
        self.outside_repository = self.outside_repository.take().or(other.outside_repository);
        Ok(())
    }

    pub(super) fn skip(&mut self, path: &Path, reason: SkipReason) {
        self.skipped += 1;
        self.unreadable += u64::from(reason == SkipReason::Unreadable);
        if self.skipped_paths.len() < SKIPPED_SAMPLE {
            self.skipped_paths.push(SkippedPath::new(printable::path(path), reason));
        }
    }

    pub(super) fn note_outside_repository(&mut self, dot_git: &Path) {
        self.outside_repository.get_or_insert_with(|| printable::path(dot_git));
    }

    pub fn warnings(&self, source: &Source) -> Vec<Warning> {
        let top = printable::path(&source.path);
        let mut warnings = Vec::new();
        if self.files + self.symlinks == 0 {
            let message = match self.excluded + self.skipped {
                0 => "the source holds no files",
                _ => "every file of the source was left out; check `exclude` and `gitignore`",
            };
            warnings.push(Warning::new(WarningCode::EmptySource, message, &top));
        }
        if self.unreadable > 0 {
            let message = format!("unreadable entries were left out: {}", self.unreadable);
            warnings.push(Warning::new(WarningCode::UnreadableSkipped, message, &top));
        }
        if let Some(dot_git) = &self.outside_repository {
            let message = "this repository keeps data outside the tree, so git will not work in the container; import a full clone";
            warnings.push(Warning::new(WarningCode::GitOutsideTree, message, dot_git));
        }
        warnings
    }

    pub fn report(&self, source: &Source, route: Route) -> SourceReport {
        let mut report = SourceReport::new(&source.path, &source.dest, route);
        report.files = self.files;
        report.directories = self.directories;
        report.symlinks = self.symlinks;
        report.bytes = self.bytes;
        report.excluded = self.excluded;
        report.skipped = self.skipped;
        report.skipped_paths.clone_from(&self.skipped_paths);
        report
    }
}
