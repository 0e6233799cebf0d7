//! The settings in a repository's own config that change what git ignores.
//!
//! gix would follow includes to any path, so they are followed here, within the repository's reach.

use std::path::{Path, PathBuf};

use gix_config::{Boolean, File, file::Metadata};

use super::{
    Roots, TreeError, TreeErrorKind,
    git::MAX_RULES_BYTES,
    git_include::{Conditions, expand},
};

/// Git's own limit is ten levels. This bounds the files in all, since includes can branch.
const MAX_FILES: usize = 32;

#[derive(Default)]
pub(super) struct Config {
    /// `core.ignoreCase`
    pub ignores_case: bool,
    /// `core.excludesFile`, relative to the work tree unless it is absolute.
    pub excludes_file: Option<PathBuf>,
    /// `extensions.worktreeConfig`
    has_worktree_config: bool,
    remote_urls: Vec<Vec<u8>>,
    has_conditions: bool,
    files_read: usize,
}

impl Config {
    /// A linked worktree has its own `git_dir`, and shares `common_dir` with its main repository.
    pub fn read(git_dir: &Path, common_dir: &Path, reach: &Roots) -> Result<Self, TreeError> {
        let read_with = |remote_urls| {
            let conditions = Conditions { git_dir, reach, remote_urls };
            let mut config = Self::default();
            config.apply(&common_dir.join("config"), &conditions)?;
            if config.has_worktree_config {
                config.apply(&git_dir.join("config.worktree"), &conditions)?;
            }
            Ok(config)
        };
        // A condition may ask about a remote that comes after it.
        let first = read_with(Vec::new())?;
        if first.has_conditions { read_with(first.remote_urls) } else { Ok(first) }
    }

    fn apply(&mut self, path: &Path, conditions: &Conditions<'_>) -> Result<(), TreeError> {
        let unusable = |why| TreeError::new(path, TreeErrorKind::RulesOutOfReach(why));
        self.files_read += 1;
        if self.files_read > MAX_FILES {
            return Err(unusable("git's config includes more than 32 files; include fewer"));
        }
        let text = conditions.reach.read_rules(path, MAX_RULES_BYTES)?.unwrap_or_default();
        let file = File::from_bytes_no_includes(&text, Metadata::api(), Default::default())
            .map_err(|_| unusable("it is not in the syntax of git's config; repair it"))?;
        for section in file.sections() {
            let (header, directory) = (section.header(), path.parent().unwrap_or(path));
            // A key with no value at all means true.
            let flag = |key| {
                let value = section.value_implicit(key)?;
                Some(value.is_none_or(|value| Boolean::try_from(value).is_ok_and(bool::from)))
            };
            let mut is_included = false;
            match (header.name().to_ascii_lowercase().as_slice(), header.subsection_name()) {
                (b"core", None) => {
                    self.ignores_case = flag("ignoreCase").unwrap_or(self.ignores_case);
                    if let Some(file) = section.value("excludesFile") {
                        self.excludes_file = Some(expand(&file)?);
                    }
                }
                (b"extensions", None) => {
                    self.has_worktree_config |= flag("worktreeConfig") == Some(true)
                }
                (b"remote", Some(_)) => {
                    self.remote_urls.extend(section.values("url").iter().map(|url| url.to_vec()))
                }
                (b"include", None) => is_included = true,
                (b"includeif", Some(condition)) => {
                    self.has_conditions = true;
                    is_included = conditions.hold(condition, directory).map_err(unusable)?;
                }
                _ => {}
            }
            if is_included {
                for included in section.values("path") {
                    self.apply(&directory.join(expand(&included)?), conditions)?;
                }
            }
        }
        Ok(())
    }
}
