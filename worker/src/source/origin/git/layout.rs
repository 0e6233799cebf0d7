//! The files of an empty repository. They are written here, since `git init` would add whatever
//! this host's templates hold.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::Path,
};

const SHA256_DIGITS: usize = 64;

/// The config of a repository, as its text. It is `None` once it was given a name that a config cannot hold.
pub(super) struct Config(Option<Vec<u8>>);

impl Config {
    /// For a repository whose commits have ids like this one.
    pub fn for_commit(commit: &str) -> Self {
        Self::with_extensions(Vec::from_iter(
            (commit.len() == SHA256_DIGITS).then_some(("objectFormat", "sha256")),
        ))
    }

    pub fn with_extensions(extensions: Vec<(&str, &str)>) -> Self {
        let version = if extensions.is_empty() { "0" } else { "1" };
        let config = Self(Some(Default::default())).section(
            "core",
            None,
            &[("repositoryFormatVersion", version)],
        );
        if extensions.is_empty() { config } else { config.section("extensions", None, &extensions) }
    }

    pub fn section(self, name: &str, subsection: Option<&str>, settings: &[(&str, &str)]) -> Self {
        Self(self.0.and_then(|mut text| {
            let mut file = gix_config::File::default();
            let mut section = file.new_section(name, subsection.map(Into::into)).ok()?;
            for (key, value) in settings {
                section.push(key, *value).ok()?;
            }
            file.write_to(&mut text).ok().map(|()| text)
        }))
    }

    pub fn write(&self, git_dir: &Path) -> io::Result<()> {
        let text = self
            .0
            .as_ref()
            .ok_or_else(|| io::Error::other("git's config cannot hold one of its names"))?;
        write(&git_dir.join("config"), text)
    }
}

/// Makes a repository that borrows the objects of `alternate`, if there is one.
pub(super) fn init(git_dir: &Path, config: &Config, alternate: Option<&Path>) -> io::Result<()> {
    make_directory(git_dir)?;
    for name in [
        "hooks",
        "info",
        "objects",
        "objects/info",
        "objects/pack",
        "refs",
        "refs/heads",
        "refs/tags",
    ] {
        make_directory(&git_dir.join(name))?;
    }
    write(&git_dir.join("HEAD"), "ref: refs/heads/main\n")?;
    if let Some(objects) = alternate {
        write(&git_dir.join(ALTERNATES), objects.as_os_str().as_bytes())?;
    }
    config.write(git_dir)
}

pub(super) const ALTERNATES: &str = "objects/info/alternates";

/// Lists the commits at which the history is cut off. Git takes even an empty list for a cut.
pub(super) fn write_shallow(git_dir: &Path, commits: &[String]) -> io::Result<()> {
    let lines: String = commits.iter().map(|commit| format!("{commit}\n")).collect();
    if lines.is_empty() { Ok(()) } else { write(&git_dir.join("shallow"), lines) }
}

// These end up in sandboxes, so their modes must not depend on the worker's umask.

pub(super) fn make_directory(path: &Path) -> io::Result<()> {
    fs::create_dir(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o755))
}

pub(super) fn write(path: &Path, content: impl AsRef<[u8]>) -> io::Result<()> {
    fs::write(path, content)?;
    fs::set_permissions(path, Permissions::from_mode(0o644))
}

pub(super) fn write_script(path: &Path, content: &str) -> io::Result<()> {
    fs::write(path, content)?;
    fs::set_permissions(path, Permissions::from_mode(0o755))
}

pub(super) fn copy(from: &Path, to: &Path) -> io::Result<u64> {
    let bytes = fs::copy(from, to)?;
    fs::set_permissions(to, Permissions::from_mode(0o644)).map(|()| bytes)
}
