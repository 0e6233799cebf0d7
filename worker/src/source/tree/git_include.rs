//! The conditions of `includeIf` in git's config, and the paths that a config names.

use std::{
    borrow::Cow,
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use gix_config::path::interpolate::Context;
use gix_ignore::glob::{wildmatch, wildmatch::Mode};

use super::{Roots, TreeError, TreeErrorKind, git::MAX_RULES_BYTES, join};

/// What a condition can ask about.
pub(super) struct Conditions<'a> {
    pub git_dir: &'a Path,
    pub reach: &'a Roots,
    pub remote_urls: Vec<Vec<u8>>,
}

impl Conditions<'_> {
    /// `directory` holds the file that has the condition. An error says why it cannot be judged.
    pub fn hold(&self, condition: &[u8], directory: &Path) -> Result<bool, &'static str> {
        if let Some(pattern) = condition.strip_prefix(b"gitdir:") {
            self.is_in(pattern, directory, Mode::empty())
        } else if let Some(pattern) = condition.strip_prefix(b"gitdir/i:") {
            self.is_in(pattern, directory, Mode::IGNORE_CASE)
        } else if let Some(pattern) = condition.strip_prefix(b"onbranch:") {
            self.is_on(pattern)
        } else if let Some(pattern) = condition.strip_prefix(b"hasconfig:remote.*.url:") {
            Ok(self.remote_urls.iter().any(|url| matches(pattern, url, Mode::empty())))
        } else {
            Ok(false)
        }
    }

    fn is_in(&self, pattern: &[u8], directory: &Path, mode: Mode) -> Result<bool, &'static str> {
        const UNKNOWN_HOME: &str =
            "an `includeIf` in it depends on another user's home directory; write the path in full";
        let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let git_dir = real(self.git_dir);
        let is_under = |base: &Path, rest: &[u8]| {
            matches(join(base, rest).as_os_str().as_bytes(), git_dir.as_os_str().as_bytes(), mode)
        };
        let (pattern, anywhere) = (with_all_below(pattern), Path::new("**"));
        match pattern.as_slice() {
            [b'.', b'/', rest @ ..] => Ok(is_under(&real(directory), rest)),
            [b'~', rest @ ..] => {
                let slash = rest.iter().position(|&byte| byte == b'/').ok_or(UNKNOWN_HOME)?;
                let (home, rest) = (&pattern[..=slash], &rest[slash + 1..]);
                let holds = expand(home).is_ok_and(|home| is_under(&real(&home), rest));
                // A worker's home need not be that of whoever wrote the config.
                let is_in_doubt =
                    !holds && self.reach.exclude("/".as_ref()) && is_under(anywhere, rest);
                if is_in_doubt { Err(UNKNOWN_HOME) } else { Ok(holds) }
            }
            // An absolute pattern replaces the base.
            _ => Ok(is_under(anywhere, &pattern)),
        }
    }

    fn is_on(&self, pattern: &[u8]) -> Result<bool, &'static str> {
        let head = self.reach.read_rules(&self.git_dir.join("HEAD"), MAX_RULES_BYTES);
        let head = head.map(Option::unwrap_or_default);
        match head.as_ref().map(|head| head.trim_ascii().strip_prefix(b"ref: refs/heads/")) {
            // A repository with a reftable has this name in the file.
            Err(_) | Ok(Some(b".invalid")) => {
                Err("an `includeIf` in it depends on a branch that cannot be read; use `include`")
            }
            Ok(Some(branch)) => Ok(matches(&with_all_below(pattern), branch, Mode::empty())),
            Ok(None) => Ok(false),
        }
    }
}

fn with_all_below(pattern: &[u8]) -> Vec<u8> {
    [pattern, if pattern.ends_with(b"/") { b"**" } else { b"" }].concat()
}

fn matches(pattern: &[u8], text: &[u8], mode: Mode) -> bool {
    wildmatch(pattern.into(), text.into(), mode | Mode::NO_MATCH_SLASH_LITERAL)
}

/// A path as git reads it from its config: `~` is a home directory, and an empty one names nothing.
pub(super) fn expand(path: &[u8]) -> Result<PathBuf, TreeError> {
    if path.is_empty() {
        return Ok("/dev/null".into());
    }
    let home = std::env::home_dir();
    let context = Context { home_dir: home.as_deref(), ..Context::default() };
    gix_config::Path::from(Cow::Borrowed(path.into())).interpolate(context).map_err(|_| {
        let why = "the place where it begins is not known here; write the path in full";
        TreeError::new(OsStr::from_bytes(path), TreeErrorKind::RulesOutOfReach(why))
    })
}
