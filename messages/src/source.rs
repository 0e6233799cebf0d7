//! A source of a job: a tree or a file, what to take of it, and where it goes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{ArchiveOrigin, FileOrigin, GitOrigin, job::is_default, lenient::or_default};

/// A directory or a file, and where it goes. It has exactly one of `path`, `git`, `archive` and `file`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(
    deny_unknown_fields,
    expecting = "an object with `dest`, and `path`, `git`, `archive` or `file`"
)]
#[schemars(extend("oneOf" = [
    {"required": ["path"], "properties": {"path": {"type": "string"}}},
    {"required": ["git"], "properties": {"git": {"type": "object"}}},
    {"required": ["archive"], "properties": {"archive": {"type": "object"}}},
    {"required": ["file"], "properties": {"file": {"type": "object"}}},
]))]
#[non_exhaustive]
pub struct Source {
    /// The absolute path of a directory or a file, as the worker sees it.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<String>", pattern("^/"))]
    pub path: String,
    /// A commit of a git repository.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub git: Option<GitOrigin>,
    /// An archive, which is unpacked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub archive: Option<ArchiveOrigin>,
    /// A single file, from the job itself or from a URL.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<FileOrigin>,
    /// The absolute path that it has in the container; not `/`. A file goes inside one that ends in `/`.
    #[schemars(pattern("^/"))]
    pub dest: String,
    /// Whether it is copied, mounted, or laid over a snapshot.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<Method>")]
    pub method: Method,
    /// Whether the container may write to a mount.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<bool>")]
    pub writable: bool,
    /// Patterns in gitignore syntax, relative to the top of the source.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<Vec<String>>")]
    pub exclude: Vec<String>,
    /// Also leave out what git ignores. Tracked files and `.git` still travel.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<bool>")]
    pub gitignore: bool,
    /// For `gitignore`: the lines of the producer's global ignore file. They rank as in git.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<Vec<String>>")]
    pub global_ignore: Vec<String>,
    /// What to do with symbolic links.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<Symlinks>")]
    pub symlinks: Symlinks,
    /// What to do with entries that the worker may not read.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<Unreadable>")]
    pub unreadable: Unreadable,
    /// If the source is a file and `dest` is a directory already, put the file inside it, as `cp` does.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<bool>")]
    pub into_directory: bool,
    /// Make a directory's `dest` equal to the selection, by deleting what it held before.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<bool>")]
    pub replace: bool,
}

/// Whether a source is copied, mounted, or laid over a snapshot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Method {
    /// Copy it, merging into `dest`.
    #[default]
    Copy,
    /// Bind-mount it. Needs `create`.
    Mount,
    /// Give the container a private, writable view of a snapshot that the pool keeps. Needs `create`.
    Overlay,
}

/// What to do with symbolic links. They are never followed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Symlinks {
    /// Copy them as links.
    #[default]
    Preserve,
    /// Leave them out, and count them.
    Skip,
}

/// What to do with entries that the worker may not read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Unreadable {
    /// Fail the job as `source_unreadable`.
    #[default]
    Fail,
    /// Leave them out, and count them.
    Skip,
}

impl Source {
    /// Copies the directory or file at `path` to `dest`.
    pub fn copy(path: impl Into<String>, dest: impl Into<String>) -> Self {
        Self {
            path: path.into(),
            git: None,
            archive: None,
            file: None,
            dest: dest.into(),
            method: Method::Copy,
            writable: false,
            exclude: Vec::new(),
            gitignore: false,
            global_ignore: Vec::new(),
            symlinks: Symlinks::default(),
            unreadable: Unreadable::default(),
            into_directory: false,
            replace: false,
        }
    }

    /// Checks a commit out at `dest`.
    pub fn git(git: GitOrigin, dest: impl Into<String>) -> Self {
        Self { git: Some(git), ..Self::copy("", dest) }
    }

    /// Unpacks an archive at `dest`.
    pub fn archive(archive: ArchiveOrigin, dest: impl Into<String>) -> Self {
        Self { archive: Some(archive), ..Self::copy("", dest) }
    }

    /// Writes the file `dest`.
    pub fn file(file: FileOrigin, dest: impl Into<String>) -> Self {
        Self { file: Some(file), ..Self::copy("", dest) }
    }

    /// Bind-mounts `path` at `dest`, read-only. The job needs [`Job::create`](crate::Job::create).
    pub fn mount(path: impl Into<String>, dest: impl Into<String>) -> Self {
        Self { method: Method::Mount, ..Self::copy(path, dest) }
    }

    /// Leaves out what matches a pattern in gitignore syntax.
    #[must_use]
    pub fn exclude(mut self, pattern: impl Into<String>) -> Self {
        self.exclude.push(pattern.into());
        self
    }

    /// Leaves out what git ignores.
    #[must_use]
    pub fn gitignore(mut self) -> Self {
        self.gitignore = true;
        self
    }

    /// Shows a directory through [`Method::Overlay`]. The job needs [`Job::create`](crate::Job::create).
    #[must_use]
    pub fn overlay(mut self) -> Self {
        self.method = Method::Overlay;
        self
    }

    /// Deletes what `dest` held before.
    #[must_use]
    pub fn replace(mut self) -> Self {
        self.replace = true;
        self
    }
}
