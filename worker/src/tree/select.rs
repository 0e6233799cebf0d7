//! Which entries travel: the job's `exclude`, and with `gitignore`, the rules that git obeys.

use std::{io, os::fd::BorrowedFd};

use rustix::fs::AtFlags;

use super::{
    Tree, TreeError,
    git::{MAX_RULES_BYTES, Repository},
    join,
    patterns::Patterns,
    roots,
};

/// Follows a walk: told of each directory entered and left, and asked about each entry.
pub(super) struct Selection<'a> {
    tree: &'a Tree,
    /// With `gitignore`, one for each directory from the top down to the present one.
    levels: Vec<Level>,
}

#[derive(Default)]
struct Level {
    /// How much of an entry's path leads to this directory.
    prefix_len: usize,
    git_status: GitStatus,
    rules: Patterns,
    /// Set where a repository begins. Rules from above it do not reach in.
    repository: Option<Repository>,
}

/// What git makes of a selected entry. A directory's status decides about its content.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum GitStatus {
    #[default]
    Ordinary,
    /// Ignored, but tracked or holding tracked files: only those travel.
    OnlyTracked,
    /// Inside `.git`, where no rule applies.
    InsideGitDir,
}

impl<'a> Selection<'a> {
    pub fn new(tree: &'a Tree) -> Self {
        Self { tree, levels: Vec::new() }
    }

    pub fn excludes(&self, path: &[u8], is_directory: bool) -> bool {
        self.tree.rules.excludes.matches(path, is_directory)
    }

    /// `None` if git ignores the entry.
    pub fn git_status(
        &mut self,
        path: &[u8],
        is_directory: bool,
    ) -> Result<Option<GitStatus>, TreeError> {
        let Some(parent) = self.levels.last() else { return Ok(Some(GitStatus::Ordinary)) };
        if parent.git_status == GitStatus::InsideGitDir || parent.relative(path) == b".git" {
            return Ok(Some(GitStatus::InsideGitDir));
        }
        if parent.git_status == GitStatus::Ordinary && !self.git_ignores(path, is_directory) {
            return Ok(Some(GitStatus::Ordinary));
        }
        for level in self.levels.iter_mut().rev() {
            let relative = level.relative(path);
            if let Some(repository) = &mut level.repository {
                let tracked = repository.tracks(relative, &self.tree.roots)?;
                return Ok(tracked.then_some(GitStatus::OnlyTracked));
            }
        }
        Ok(None)
    }

    fn git_ignores(&self, path: &[u8], is_directory: bool) -> bool {
        for level in self.levels.iter().rev() {
            let relative = level.relative(path);
            if let Some(ignored) = level.rules.ignore(relative, is_directory) {
                return ignored;
            }
            if let Some(repository) = &level.repository {
                return repository.info_exclude.ignore(relative, is_directory) == Some(true);
            }
        }
        false
    }

    pub fn enter(
        &mut self,
        path: &[u8],
        directory: BorrowedFd<'_>,
        git_status: GitStatus,
    ) -> Result<(), TreeError> {
        if !self.tree.rules.gitignore {
            return Ok(());
        }
        let prefix_len = if path.is_empty() { 0 } else { path.len() + 1 };
        let mut level = Level { prefix_len, git_status, ..Level::default() };
        if git_status != GitStatus::InsideGitDir {
            let (real_path, roots) = (join(&self.tree.real_path, path), &self.tree.roots);
            if rustix::fs::statat(directory, ".git", AtFlags::SYMLINK_NOFOLLOW).is_ok() {
                level.repository = Repository::at(&real_path, roots)?;
            }
            if level.repository.is_some() {
                level.git_status = GitStatus::Ordinary;
            } else if path.is_empty() {
                level.repository = Repository::above(&real_path, roots);
            }
            if level.git_status == GitStatus::Ordinary {
                level.rules = self.read_gitignore(path, directory)?;
            }
        }
        self.levels.push(level);
        Ok(())
    }

    pub fn leave(&mut self) {
        self.levels.pop();
    }

    /// Rules that cannot be read fail the job even with `unreadable: skip`: they may be all that
    /// keeps a secret out of the sandbox. Like git, this does not follow a symlink.
    fn read_gitignore(
        &self,
        path: &[u8],
        directory: BorrowedFd<'_>,
    ) -> Result<Patterns, TreeError> {
        let shown = || self.tree.shown_path(path).join(".gitignore");
        match roots::open_entry(directory, ".gitignore") {
            Ok(Some((file, stat))) if stat.kind.is_file() => {
                Ok(Patterns::parse(&roots::read_whole(file, &shown(), stat, MAX_RULES_BYTES)?))
            }
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(TreeError::unreadable(shown(), error))
            }
            _ => Ok(Patterns::default()),
        }
    }
}

impl Level {
    fn relative<'p>(&self, path: &'p [u8]) -> &'p [u8] {
        path.get(self.prefix_len..).unwrap_or_default()
    }
}
