//! A list of patterns in gitignore syntax.

pub(super) use gix_ignore::glob::pattern::Case;
use gix_ignore::glob::{Pattern, wildmatch::Mode};

/// A source's `exclude`.
pub struct Excludes {
    all: Patterns,
    /// Only patterns that name `.git` reach inside it. Otherwise `build/` would drop the branch
    /// `build/fix`, and `*.pack` the history.
    inside_git: Patterns,
}

impl Excludes {
    pub fn new(patterns: &[String]) -> Self {
        let names_git =
            |pattern: &str| has_git_component(pattern.trim_start_matches('!').as_bytes());
        let for_git: Vec<_> =
            patterns.iter().map(String::as_str).filter(|pattern| names_git(pattern)).collect();
        Self {
            all: Patterns::parse(patterns.join("\n").as_bytes()),
            inside_git: Patterns::parse(for_git.join("\n").as_bytes()),
        }
    }

    pub fn matches(&self, path: &[u8], is_directory: bool) -> bool {
        if self.all.0.is_empty() {
            return false;
        }
        let parent = &path[..path.iter().rposition(|&byte| byte == b'/').unwrap_or(0)];
        let patterns = if has_git_component(parent) { &self.inside_git } else { &self.all };
        patterns.ignore(path, is_directory, Case::Sensitive) == Some(true)
    }
}

fn has_git_component(path: &[u8]) -> bool {
    path.split(|&byte| byte == b'/').any(|name| name == b".git")
}

#[derive(Default)]
pub(super) struct Patterns(Vec<Pattern>);

impl Patterns {
    pub fn parse(lines: &[u8]) -> Self {
        Self(gix_ignore::parse(lines, false).map(|(pattern, _, _)| pattern).collect())
    }

    /// What the last pattern that matches says; `None` if none matches.
    pub fn ignore(&self, path: &[u8], is_directory: bool, case: Case) -> Option<bool> {
        if self.0.is_empty() {
            return None;
        }
        let name_starts = path.iter().rposition(|&byte| byte == b'/').map(|slash| slash + 1);
        let matches = |pattern: &&Pattern| {
            pattern.matches_repo_relative_path(
                path.into(),
                name_starts,
                Some(is_directory),
                case,
                Mode::NO_MATCH_SLASH_LITERAL,
            )
        };
        self.0.iter().rev().find(matches).map(|pattern| !pattern.is_negative())
    }
}
