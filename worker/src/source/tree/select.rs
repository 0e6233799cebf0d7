//! Which entries travel: the job's `exclude`, and with `gitignore`, the rules that git obeys.
//!
//! A rule that cannot be read may be all that keeps a secret out of the sandbox. So the job fails,
//! even with `unreadable: skip`, at the first untracked entry that such a rule could decide about.

use std::{
    os::{fd::BorrowedFd, unix::ffi::OsStrExt},
    path::Path,
};

use rustix::fs::AtFlags;

use super::{
    Stat, Tree, TreeError, TreeErrorKind,
    git::{self, MAX_RULES_BYTES, Repository, RuleFile},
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
    /// The rules of the levels before this one do not apply.
    first_in_force: usize,
    /// The path from the first level to the tree's top. It ends in `/` unless it is empty.
    way_to_top: Vec<u8>,
}

struct Level {
    /// How much of an entry's path, counted from the first level, leads to this directory.
    prefix_len: usize,
    git_status: GitStatus,
    rules: RuleFile,
    /// This is set where a repository begins. Rules from above it do not reach in.
    repository: Option<Repository>,
}

/// What git makes of a selected entry. A directory's status decides about its content.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum GitStatus {
    Ordinary,
    /// It is ignored, but it is tracked or holds tracked files. Only those travel.
    OnlyTracked,
    /// It is tracked or holds tracked files, and a rule that cannot be read may ignore it.
    InDoubt,
    /// It is inside `.git`, where no rule applies.
    InsideGitDir,
}

#[derive(PartialEq)]
enum Ignored {
    No,
    Yes,
    Unknown,
}

impl<'a> Selection<'a> {
    pub fn new(tree: &'a Tree) -> Self {
        Self { tree, levels: Vec::new(), first_in_force: 0, way_to_top: Vec::new() }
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
        let ignored = match parent.git_status {
            GitStatus::OnlyTracked => Ignored::Yes,
            _ => self.ignored(path, is_directory),
        };
        match ignored {
            Ignored::No if parent.git_status == GitStatus::Ordinary => {
                Ok(Some(GitStatus::Ordinary))
            }
            Ignored::Yes => Ok(self.tracks(path).then_some(GitStatus::OnlyTracked)),
            _ if self.tracks(path) => Ok(Some(GitStatus::InDoubt)),
            _ => self.require_rules().map(|()| None),
        }
    }

    /// `path` is counted from the first level.
    fn ignored(&self, path: &[u8], is_directory: bool) -> Ignored {
        let repository = self.levels.iter().rev().find_map(|level| level.repository.as_ref());
        let case = repository.map_or(Case::Sensitive, |repository| repository.case);
        let ask = |rules: Result<&Patterns, &TreeError>, relative| {
            let Ok(rules) = rules else { return Some(Ignored::Unknown) };
            let is_ignored = rules.ignore(relative, is_directory, case)?;
            Some(if is_ignored { Ignored::Yes } else { Ignored::No })
        };
        let global = Ok(&self.tree.rules.global_ignore);
        let mut relative = path;
        for level in self.levels[self.first_in_force..].iter().rev() {
            relative = level.relative(path);
            if let Some(answer) = ask(level.rules.as_ref(), relative) {
                return answer;
            }
            if let Some(repository) = &level.repository {
                let last = repository.excludes_file.as_ref().map_or(global, Result::as_ref);
                let answer = ask(Ok(&repository.info_exclude), relative);
                return answer.or_else(|| ask(last, relative)).unwrap_or(Ignored::No);
            }
        }
        ask(global, relative).unwrap_or(Ignored::No)
    }

    /// `path` is counted from the first level.
    fn tracks(&self, path: &[u8]) -> bool {
        let ask =
            |level: &Level| Some(level.repository.as_ref()?.tracked.contains(level.relative(path)));
        self.levels.iter().rev().find_map(ask).unwrap_or(false)
    }

    /// Fails with the nearest file of rules that could not be read, which ends the walk.
    fn require_rules(&mut self) -> Result<(), TreeError> {
        for level in self.levels.drain(..).rev() {
            level.rules?;
            level.repository.and_then(|repository| repository.excludes_file).transpose()?;
        }
        Ok(())
    }

    pub fn enter(
        &mut self,
        path: &[u8],
        directory: BorrowedFd<'_>,
        mut git_status: GitStatus,
    ) -> Result<(), TreeError> {
        if !self.tree.rules.gitignore {
            return Ok(());
        }
        let mut repository = None;
        if git_status != GitStatus::InsideGitDir {
            if rustix::fs::statat(directory, ".git", AtFlags::SYMLINK_NOFOLLOW).is_ok() {
                repository = Repository::at(&join(&self.tree.real_path, path), self.tree)?;
            }
            if repository.is_some() {
                git_status = GitStatus::Ordinary;
            } else if path.is_empty() && !self.tree.stands_alone {
                self.enter_from_above()?;
            }
        }
        let slash: &[u8] = if path.is_empty() { b"" } else { b"/" };
        let prefix = [&self.way_to_top, path, slash].concat();
        let rules = Ok(Patterns::default());
        self.levels.push(Level { prefix_len: prefix.len(), git_status, rules, repository });
        if matches!(git_status, GitStatus::Ordinary | GitStatus::InDoubt) {
            let shown = self.tree.shown_path(path).join(".gitignore");
            self.set_rules(&prefix, &shown, read_gitignore(directory, &shown));
        }
        Ok(())
    }

    /// Gives the last level the rules that were `found` in its directory. `prefix` leads there from
    /// the first level.
    fn set_rules(&mut self, prefix: &[u8], shown: &Path, found: Option<RuleFile>) {
        let repository = self.levels.iter().rev().find_map(|level| level.repository.as_ref());
        // Git reads a `.gitignore` that is not checked out from its objects. A sparse index has
        // one entry, with a slash at its end, for a directory and all that lies below it.
        let is_only_in_git = repository.is_some_and(|repository| repository.tracked.is_sparse)
            && (self.tracks(prefix)
                || found.is_none() && self.tracks(&[prefix, b".gitignore"].concat()));
        let why = "it is only in git's index; check it out, as with `git sparse-checkout add`";
        let unread = is_only_in_git.then(|| Err(out_of_reach(shown, why)));
        if let Some(level) = self.levels.last_mut()
            && let Some(rules) = unread.or(found)
        {
            level.rules = rules;
        }
    }

    /// If the tree is part of a repository, adds the levels from that repository's top down to it.
    fn enter_from_above(&mut self) -> Result<(), TreeError> {
        let (tree, top) = (self.tree, &self.tree.real_path);
        let found = top
            .ancestors()
            .skip(1)
            .find_map(|above| Some((above, Repository::at(above, tree).transpose()?)));
        let Some((work_tree, repository)) = found else { return Ok(()) };
        let repository = repository?;
        let reach = repository.reach.clone();
        let mut repository = Some(repository);
        let mut directory = work_tree.to_owned();
        let mut is_ignored = false;
        for name in top.strip_prefix(work_tree).unwrap_or(Path::new("")) {
            self.levels.push(Level {
                prefix_len: self.way_to_top.len(),
                git_status: GitStatus::Ordinary,
                rules: Ok(Patterns::default()),
                repository: repository.take(),
            });
            let file = directory.join(".gitignore");
            let found = match file.symlink_metadata() {
                Ok(found) if found.is_symlink() => Some(Err(out_of_reach(&file, SYMLINK))),
                Err(error) if roots::is_missing(&error) => None,
                _ => Some(git::read_rules(&file, &reach)),
            };
            self.set_rules(&self.way_to_top.clone(), &file, found);
            self.way_to_top.extend_from_slice(name.as_bytes());
            is_ignored |= name == ".git" || self.ignored(&self.way_to_top, true) == Ignored::Yes;
            self.way_to_top.push(b'/');
            directory.push(name);
        }
        // Whoever imports an ignored directory wants its content, so the rules above do not apply.
        if is_ignored {
            self.first_in_force = self.levels.len();
        }
        Ok(())
    }

    pub fn leave(&mut self) {
        self.levels.pop();
    }
}

const SYMLINK: &str =
    "it is a symlink, which git does not follow either; put the file in its place";

/// `None` if the directory has no such file.
fn read_gitignore(directory: BorrowedFd<'_>, shown: &Path) -> Option<RuleFile> {
    let is_symlink = || {
        let found = rustix::fs::statat(directory, ".gitignore", AtFlags::SYMLINK_NOFOLLOW);
        found.is_ok_and(|stat| Stat::from(stat).kind.is_symlink())
    };
    match roots::open_entry(directory, ".gitignore") {
        Ok(Some((file, stat))) if stat.kind.is_file() => {
            let lines = roots::read_whole(file, shown, stat, MAX_RULES_BYTES);
            Some(lines.map(|lines| Patterns::parse(&lines)))
        }
        Ok(None) if is_symlink() => Some(Err(out_of_reach(shown, SYMLINK))),
        Err(error) if !roots::is_missing(&error) => Some(Err(TreeError::unreadable(shown, error))),
        _ => None,
    }
}

fn out_of_reach(file: &Path, why: &'static str) -> TreeError {
    TreeError::new(file, TreeErrorKind::RulesOutOfReach(why))
}

impl Level {
    fn relative<'p>(&self, path: &'p [u8]) -> &'p [u8] {
        path.get(self.prefix_len..).unwrap_or_default()
    }
}
