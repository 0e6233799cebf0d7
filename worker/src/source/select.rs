//! Which entries travel: the job's `exclude`, and with `gitignore`, the rules that git obeys.

use std::{io, os::fd::BorrowedFd};

use rustix::fs::AtFlags;

use super::{
    Tree,
    git::{MAX_RULES_BYTES, Repository},
    join,
    patterns::Patterns,
    roots,
};
use crate::failure::Failure;

/// Follows a walk: told of each directory entered and left, and asked about each entry.
pub(super) struct Selection<'a> {
    tree: &'a Tree,
    excludes: Patterns,
    /// With `gitignore`, one for each directory from the top down to the present one.
    levels: Vec<Level>,
}

#[derive(Default)]
struct Level {
    /// How much of an entry's path leads to this directory.
    prefix_len: usize,
    standing: Standing,
    rules: Patterns,
    /// Set where a repository begins. Rules from above it do not reach in.
    repository: Option<Repository>,
}

/// How a selected entry stands with git, which for a directory decides about its content.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Standing {
    #[default]
    Ordinary,
    /// Ignored, but tracked or holding tracked files: only those travel.
    OnlyTracked,
    /// Inside `.git`, where no rule applies.
    GitsOwn,
}

impl<'a> Selection<'a> {
    pub fn new(tree: &'a Tree) -> Self {
        let excludes = Patterns::parse(tree.source.exclude.join("\n").as_bytes());
        Self { tree, excludes, levels: Vec::new() }
    }

    pub fn excludes(&self, path: &[u8], is_directory: bool) -> bool {
        self.excludes.ignore(path, is_directory) == Some(true)
    }

    /// `None` if git ignores the entry.
    pub fn standing(
        &mut self,
        path: &[u8],
        is_directory: bool,
    ) -> Result<Option<Standing>, Failure> {
        let Some(parent) = self.levels.last() else { return Ok(Some(Standing::Ordinary)) };
        if parent.standing == Standing::GitsOwn || parent.relative(path) == b".git" {
            return Ok(Some(Standing::GitsOwn));
        }
        if parent.standing == Standing::Ordinary && !self.git_ignores(path, is_directory) {
            return Ok(Some(Standing::Ordinary));
        }
        for level in self.levels.iter_mut().rev() {
            let relative = level.relative(path);
            if let Some(repository) = &mut level.repository {
                let tracked = repository.tracks(relative, &self.tree.roots)?;
                return Ok(tracked.then_some(Standing::OnlyTracked));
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
        standing: Standing,
    ) -> Result<(), Failure> {
        if !self.tree.source.gitignore {
            return Ok(());
        }
        let prefix_len = if path.is_empty() { 0 } else { path.len() + 1 };
        let mut level = Level { prefix_len, standing, ..Level::default() };
        if standing != Standing::GitsOwn {
            let (real_path, roots) = (join(&self.tree.real_path, path), &self.tree.roots);
            if rustix::fs::statat(directory, ".git", AtFlags::SYMLINK_NOFOLLOW).is_ok() {
                level.repository = Repository::at(&real_path, roots)?;
            }
            if level.repository.is_some() {
                level.standing = Standing::Ordinary;
            } else if path.is_empty() {
                level.repository = Repository::above(&real_path, roots);
            }
            if level.standing == Standing::Ordinary {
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
    fn read_gitignore(&self, path: &[u8], directory: BorrowedFd<'_>) -> Result<Patterns, Failure> {
        let shown = || self.tree.host_path(path).join(".gitignore");
        match roots::open_entry(directory, ".gitignore") {
            Ok(Some((file, stat))) if stat.kind.is_file() => {
                Ok(Patterns::parse(&roots::read_whole(file, &shown(), stat, MAX_RULES_BYTES)?))
            }
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(roots::failure(&shown(), error))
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
