//! The settings in a repository's own config that change what git ignores.
//!
//! gix would follow includes to any path, so they are followed here, within the source roots.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use gix_config::{Boolean, File, file::Metadata};

use super::{Roots, TreeError, git::MAX_RULES_BYTES};
use crate::retry::{Retry, Retryable};

/// Git's own limit is ten levels. This bounds the files in all, since includes can branch.
const MAX_FILES: usize = 32;

#[derive(Clone, Default, PartialEq)]
pub(super) struct Config {
    /// `core.ignoreCase`
    pub ignores_case: bool,
    /// `core.excludesFile`, relative to the work tree unless it is absolute.
    pub excludes_file: Option<PathBuf>,
    /// `core.sparseCheckout`
    pub is_sparse: bool,
    /// A file that may set these too, but that could not be read or judged.
    pub unread: Option<PathBuf>,
    /// `extensions.worktreeConfig`
    has_worktree_config: bool,
}

impl Config {
    /// A linked worktree has its own `git_dir`, and shares `common_dir` with its main repository.
    pub fn read(git_dir: &Path, common_dir: &Path, roots: &Roots) -> Result<Self, TreeError> {
        let (mut config, mut files_left) = (Self::default(), MAX_FILES);
        config.apply(&common_dir.join("config"), roots, &mut files_left)?;
        if config.has_worktree_config {
            config.apply(&git_dir.join("config.worktree"), roots, &mut files_left)?;
        }
        Ok(config)
    }

    fn apply(
        &mut self,
        path: &Path,
        roots: &Roots,
        files_left: &mut usize,
    ) -> Result<(), TreeError> {
        let is_in_reach = *files_left > 0 && !roots.exclude(path);
        *files_left = files_left.saturating_sub(1);
        let text = match is_in_reach.then(|| roots.read(path, MAX_RULES_BYTES)) {
            Some(Ok(text)) => Some(text.unwrap_or_default()),
            Some(Err(error)) if error.retry() != Retry::Permanent => return Err(error),
            _ => None,
        };
        let parse = |text: Vec<u8>| {
            File::from_bytes_no_includes(&text, Metadata::api(), Default::default()).ok()
        };
        let Some(file) = text.and_then(parse) else {
            self.unread.get_or_insert_with(|| path.to_owned());
            return Ok(());
        };
        for section in file.sections() {
            let (header, directory) = (section.header(), path.parent().unwrap_or(path));
            // A key with no value at all means true.
            let flag = |key| {
                let value = section.value_implicit(key)?;
                Some(value.is_none_or(|value| Boolean::try_from(value).is_ok_and(bool::from)))
            };
            let included =
                || section.values("path").into_iter().map(|path| directory.join(expand(&path)));
            match (header.name().to_ascii_lowercase().as_slice(), header.subsection_name()) {
                (b"core", None) => {
                    self.ignores_case = flag("ignoreCase").unwrap_or(self.ignores_case);
                    self.is_sparse = flag("sparseCheckout").unwrap_or(self.is_sparse);
                    if let Some(file) = section.value("excludesFile") {
                        self.excludes_file = (!file.is_empty()).then(|| expand(&file));
                    }
                }
                (b"extensions", None) => {
                    self.has_worktree_config |= flag("worktreeConfig") == Some(true)
                }
                (b"include", None) => {
                    included().try_for_each(|path| self.apply(&path, roots, files_left))?
                }
                // The condition is not judged. That matters only if the file would change something.
                (b"includeif", Some(_)) => {
                    for path in included() {
                        let mut with_it = self.clone();
                        with_it.apply(&path, roots, files_left)?;
                        if with_it != *self {
                            self.unread.get_or_insert(path);
                        }
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// Git takes a leading `~/` for the user's home directory.
fn expand(path: &[u8]) -> PathBuf {
    let path = Path::new(OsStr::from_bytes(path));
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.to_owned(),
    }
}
