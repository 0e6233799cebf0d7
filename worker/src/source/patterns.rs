//! A list of patterns in gitignore syntax.

use gix_ignore::glob::{Pattern, pattern::Case, wildmatch::Mode};

#[derive(Default)]
pub(super) struct Patterns(Vec<Pattern>);

impl Patterns {
    pub fn parse(lines: &[u8]) -> Self {
        Self(gix_ignore::parse(lines, false).map(|(pattern, _, _)| pattern).collect())
    }

    /// What the last pattern that matches says; `None` if none matches.
    pub fn ignore(&self, path: &[u8], is_directory: bool) -> Option<bool> {
        if self.0.is_empty() {
            return None;
        }
        let name_starts = path.iter().rposition(|&byte| byte == b'/').map(|slash| slash + 1);
        let matches = |pattern: &&Pattern| {
            pattern.matches_repo_relative_path(
                path.into(),
                name_starts,
                Some(is_directory),
                Case::Sensitive,
                Mode::NO_MATCH_SLASH_LITERAL,
            )
        };
        self.0.iter().rev().find(matches).map(|pattern| !pattern.is_negative())
    }
}
