//! Which entries travel: the job's `exclude`, and with `gitignore`, the rules that git obeys.

use std::{
    io,
    os::{fd::BorrowedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
};

use rustix::fs::AtFlags;

use super::{
    Tree, TreeError,
    git::{MAX_RULES_BYTES, Repository},
    join,
    patterns::{Case, Patterns},
    roots,
};

/// A walk tells this of each directory that it enters and leaves, and asks it about each entry.
pub(super) struct Selection<'a> {
    tree: &'a Tree,
    /// With `gitignore` there is one for each directory down to the present one. They begin at the tree's
    /// top, or above it if the tree is part of a repository.
    levels: Vec<Level>,
    /// The path from the first level to the tree's top. It ends in `/` unless it is empty.
    way_to_top: Vec<u8>,
    /// The first file with rules or settings that could not be applied.
    pub unread_rules: Option<PathBuf>,
}

#[derive(Default)]
struct Level {
    /// How much of an entry's path, counted from the first level, leads to this directory.
    prefix_len: usize,
    git_status: GitStatus,
    rules: Patterns,
    /// This is set where a repository begins. Rules from above it do not reach in.
    repository: Option<Repository>,
}

/// What git makes of a selected entry. A directory's status decides about its content.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum GitStatus {
    #[default]
    Ordinary,
    /// It is ignored, but it is tracked or holds tracked files. Only those travel.
    OnlyTracked,
    /// It is inside `.git`, where no rule applies.
    InsideGitDir,
}

impl<'a> Selection<'a> {
    pub fn new(tree: &'a Tree) -> Self {
        Self { tree, levels: Vec::new(), way_to_top: Vec::new(), unread_rules: None }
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
        let path = &[&self.way_to_top, path].concat();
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

    /// `path` is counted from the first level.
    fn git_ignores(&self, path: &[u8], is_directory: bool) -> bool {
        let repository = self.levels.iter().rev().find_map(|level| level.repository.as_ref());
        let case = repository.map_or(Case::Sensitive, |repository| repository.case);
        for level in self.levels.iter().rev() {
            let relative = level.relative(path);
            if let Some(ignored) = level.rules.ignore(relative, is_directory, case) {
                return ignored;
            }
            if let Some(repository) = &level.repository {
                return repository.excludes.ignore(relative, is_directory, case) == Some(true);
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
        let mut level = Level { git_status, ..Level::default() };
        if git_status != GitStatus::InsideGitDir {
            if rustix::fs::statat(directory, ".git", AtFlags::SYMLINK_NOFOLLOW).is_ok() {
                level.repository =
                    Repository::at(&join(&self.tree.real_path, path), &self.tree.roots)?;
            }
            if let Some(repository) = &mut level.repository {
                level.git_status = GitStatus::Ordinary;
                self.unread_rules = self.unread_rules.take().or(repository.unread.take());
            } else if path.is_empty() && !self.tree.stands_alone {
                self.enter_from_above()?;
            }
            if level.git_status == GitStatus::Ordinary {
                level.rules = self.read_gitignore(path, directory)?;
            }
        }
        level.prefix_len = self.way_to_top.len() + if path.is_empty() { 0 } else { path.len() + 1 };
        self.levels.push(level);
        let file = join(&self.tree.real_path, path).join(".gitignore");
        let mut prefix = [&self.way_to_top, path].concat();
        if !path.is_empty() {
            prefix.push(b'/');
        }
        self.note_if_not_checked_out(&prefix, file)
    }

    /// In a sparse checkout git reads a `.gitignore` from its objects if the work tree lacks it.
    /// We do not, and so warn. `directory` is counted from the first level, and ends in `/`.
    fn note_if_not_checked_out(
        &mut self,
        directory: &[u8],
        file: PathBuf,
    ) -> Result<(), TreeError> {
        let path = [directory, b".gitignore"].concat();
        if let Some(level) = self.levels.iter_mut().rfind(|level| level.repository.is_some())
            && let relative = level.relative(&path)
            && let Some(repository) =
                level.repository.as_mut().filter(|repository| repository.is_sparse)
            && file.symlink_metadata().is_err()
            && repository.tracks(relative, &self.tree.roots)?
        {
            self.unread_rules.get_or_insert(file);
        }
        Ok(())
    }

    /// If the tree is part of a repository, adds the levels from that repository's top down to it.
    fn enter_from_above(&mut self) -> Result<(), TreeError> {
        let (top, roots) = (&self.tree.real_path, &self.tree.roots);
        let found = top
            .ancestors()
            .skip(1)
            .find_map(|above| Some((above, Repository::at(above, roots).transpose()?)));
        let Some((work_tree, repository)) = found else { return Ok(()) };
        let (mut repository, mut directory, mut is_ignored) =
            (Some(repository?), work_tree.to_owned(), false);
        for name in top.strip_prefix(work_tree).unwrap_or(Path::new("")) {
            let file = directory.join(".gitignore");
            let rules =
                if file.is_symlink() { None } else { roots.read(&file, MAX_RULES_BYTES)? };
            self.levels.push(Level {
                prefix_len: self.way_to_top.len(),
                rules: Patterns::parse(&rules.unwrap_or_default()),
                repository: repository.take(),
                ..Level::default()
            });
            self.note_if_not_checked_out(&self.way_to_top.clone(), file)?;
            self.way_to_top.extend_from_slice(name.as_bytes());
            is_ignored |= name == ".git" || self.git_ignores(&self.way_to_top, true);
            self.way_to_top.push(b'/');
            directory.push(name);
        }
        // Whoever imports an ignored directory wants its content, so the rules above do not apply.
        for level in self.levels.iter_mut().filter(|_| is_ignored) {
            level.rules = Patterns::default();
            level
                .repository
                .iter_mut()
                .for_each(|repository| repository.excludes = Patterns::default());
        }
        let unread =
            self.levels.iter_mut().find_map(|level| level.repository.as_mut()?.unread.take());
        self.unread_rules = unread.or(self.unread_rules.take());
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
