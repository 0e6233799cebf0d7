//! What a walk found and left out, and the limits on that.

use std::path::Path;

use longshore_messages::{Route, SkipReason, SkippedPath, SourceReport, Warning, WarningCode};

use super::{Stat, Tree, TreeError, TreeErrorKind, error::Limit, fingerprint::Fingerprint};
use crate::printable;

const SKIPPED_SAMPLE: usize = 20;
const REPOSITORY_SAMPLE: usize = 20;

/// How much a job may import, over all its sources.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most files and symlinks together. Directories are counted apart, against the same number.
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
    pub has_hard_links: bool,
    /// Whether it has a directory that its owner may not list, enter or write.
    pub has_read_only_directories: bool,
    /// How many levels above the top its symlinks lead, at most.
    pub links_climb: usize,
    /// The paths of its `.git` directories, shortest first, up to a small number.
    pub git_directories: Vec<Vec<u8>>,
    /// It is taken only of a path that is to be an overlay.
    pub fingerprint: Fingerprint,
    /// A hash of the paths of all the directories that were entered, in any order.
    shape: u64,
    /// The first `.git` that points outside the tree.
    outside_repository: Option<String>,
}

impl Tally {
    fn entries(&self) -> u64 {
        (self.files + self.symlinks).max(self.directories)
    }

    pub fn check(&self, limits: Limits, tree: &Tree) -> Result<(), TreeError> {
        if self.entries() > limits.files {
            Err(TreeError::new(&tree.label, Limit::Files))
        } else if self.bytes > limits.bytes {
            Err(TreeError::new(&tree.label, Limit::Bytes))
        } else {
            Ok(())
        }
    }

    /// About how much of a disk a copy takes, with half a block lost for each file.
    pub fn disk_bytes(&self) -> u64 {
        self.bytes.saturating_add(2048 * self.files + 4096 * (self.directories + 1))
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
        self.has_read_only_directories |= stat.mode & 0o700 != 0o700;
    }

    pub(super) fn note_git_directory(&mut self, path: &[u8]) {
        self.git_directories.push(path.to_vec());
        self.git_directories.sort_by_key(Vec::len);
        self.git_directories.truncate(REPOSITORY_SAMPLE);
    }

    /// Adds up the tallies of a tree's shares, and applies the limits to the whole.
    pub fn sum(
        shares: impl IntoIterator<Item = Self>,
        limits: Limits,
        tree: &Tree,
    ) -> Result<Self, TreeError> {
        let mut shares = shares.into_iter();
        let mut sum = shares.next().unwrap_or_default();
        shares.try_for_each(|share| sum.merge(share, tree))?;
        sum.check(limits, tree).map(|()| sum)
    }

    /// Two shares add up only if both walks went through the same directories.
    fn merge(&mut self, other: Self, tree: &Tree) -> Result<(), TreeError> {
        if self.shape != other.shape {
            return Err(TreeError::new(&tree.label, TreeErrorKind::Changed));
        }
        self.files += other.files;
        self.directories += other.directories;
        self.symlinks += other.symlinks;
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.excluded += other.excluded;
        self.skipped += other.skipped;
        self.unreadable += other.unreadable;
        self.has_hard_links |= other.has_hard_links;
        self.links_climb = self.links_climb.max(other.links_climb);
        self.fingerprint.merge(other.fingerprint);
        for path in other.git_directories.iter().filter(|path| !path.is_empty()) {
            self.note_git_directory(path);
        }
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

    pub fn warnings(&self, tree: &Tree) -> Vec<Warning> {
        let top = printable::path(&tree.label);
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

    pub fn report(&self, tree: &Tree, dest: &str, route: Route) -> SourceReport {
        let mut report = SourceReport::new(&tree.label, dest, route);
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
