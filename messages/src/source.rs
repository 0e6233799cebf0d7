//! A source of a job: a tree or a file, what to take of it, and where it goes.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::{ArchiveOrigin, FileOrigin, GitOrigin, Upload, job::is_default};

/// A directory or a file, and where it goes. It has exactly one of `path`, `git`, `archive` and `file`.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[schemars(deny_unknown_fields, extend("oneOf" = [
    {"required": ["path"], "properties": {"path": {"type": "string"}}},
    {"required": ["git"], "properties": {"git": {"type": "object"}}},
    {"required": ["archive"], "properties": {"archive": {"type": "object"}}},
    {"required": ["file"], "properties": {"file": {"type": "object"}}},
]))]
#[non_exhaustive]
pub struct Source {
    /// Where it comes from.
    #[serde(flatten)]
    #[schemars(with = "OriginFields")]
    pub origin: Origin,
    /// The absolute path that it has in the container; not `/`. A file goes inside one that ends in `/`.
    #[schemars(pattern("^/"))]
    pub dest: String,
    /// Whether it is copied, mounted, or laid over a base.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "Option<Method>")]
    pub method: Method,
    /// Whether the container may write to a mount.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "Option<bool>")]
    pub writable: bool,
    /// Patterns in gitignore syntax, relative to the top of the source.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "Option<Vec<String>>")]
    pub exclude: Vec<String>,
    /// Also leave out what git ignores. Tracked files and `.git` still travel.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "Option<bool>")]
    pub gitignore: bool,
    /// For `gitignore`: the lines of the producer's global ignore file. They rank as in git.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "Option<Vec<String>>")]
    pub global_ignore: Vec<String>,
    /// What to do with symbolic links.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "Option<Symlinks>")]
    pub symlinks: Symlinks,
    /// What to do with entries that the worker may not read.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "Option<Unreadable>")]
    pub unreadable: Unreadable,
    /// If the source is a file and `dest` is a directory already, put the file inside it, as `cp` does.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "Option<bool>")]
    pub into_directory: bool,
    /// Make a directory's `dest` equal to the selection, by deleting what it held before.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "Option<bool>")]
    pub replace: bool,
    /// Its path is on the producer's machine, and the producer sends the tree when the pool asks.
    #[serde(default, skip_serializing_if = "is_default")]
    pub upload: Option<Upload>,
}

/// Where a source comes from.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Origin {
    /// The absolute path of a directory or a file, as the worker sees it.
    Path(String),
    /// A commit of a git repository.
    Git(GitOrigin),
    /// An archive, which is unpacked.
    Archive(ArchiveOrigin),
    /// A single file, from the job itself or from a URL.
    File(FileOrigin),
}

impl Origin {
    /// The path, if it is [`Origin::Path`].
    pub fn path(&self) -> Option<&str> {
        if let Self::Path(path) = self { Some(path) } else { None }
    }

    /// The path of the directory, repository, archive or file, unless it is at a URL or in the job.
    pub fn local_path(&self) -> Option<&str> {
        match self {
            Self::Path(path) => Some(path),
            Self::Git(git) => git.url.starts_with('/').then_some(&git.url),
            Self::Archive(archive) => archive.path.as_deref(),
            Self::File(file) => file.path.as_deref(),
        }
    }
}

// In JSON, the three origins that a source does not have may be `null`.
#[derive(JsonSchema)]
struct OriginFields {
    /// The absolute path of a directory or a file, as the worker sees it.
    #[schemars(pattern("^/"))]
    path: Option<String>,
    /// A commit of a git repository.
    git: Option<GitOrigin>,
    /// An archive, which is unpacked.
    archive: Option<ArchiveOrigin>,
    /// A single file, from the job itself or from a URL.
    file: Option<FileOrigin>,
}

impl OriginFields {
    fn only_one(self) -> Option<Origin> {
        match (self.path, self.git, self.archive, self.file) {
            (Some(path), None, None, None) => Some(Origin::Path(path)),
            (None, Some(git), None, None) => Some(Origin::Git(git)),
            (None, None, Some(archive), None) => Some(Origin::Archive(archive)),
            (None, None, None, Some(file)) => Some(Origin::File(file)),
            _ => None,
        }
    }
}

/// serde's `flatten` would let a misspelt field pass, and lose the position of any other mistake.
#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "an object with `dest`, and `path`, `git`, `archive` or `file`"
)]
struct Fields {
    path: Option<String>,
    git: Option<GitOrigin>,
    archive: Option<ArchiveOrigin>,
    file: Option<FileOrigin>,
    dest: String,
    method: Option<Method>,
    writable: Option<bool>,
    exclude: Option<Vec<String>>,
    gitignore: Option<bool>,
    global_ignore: Option<Vec<String>>,
    symlinks: Option<Symlinks>,
    unreadable: Option<Unreadable>,
    into_directory: Option<bool>,
    replace: Option<bool>,
    upload: Option<Upload>,
}

impl<'de> Deserialize<'de> for Source {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let it = Fields::deserialize(deserializer)?;
        let origin =
            OriginFields { path: it.path, git: it.git, archive: it.archive, file: it.file };
        let problem = "expected exactly one of `path`, `git`, `archive` and `file`";
        Ok(Self {
            origin: origin.only_one().ok_or_else(|| de::Error::custom(problem))?,
            dest: it.dest,
            method: it.method.unwrap_or_default(),
            writable: it.writable.unwrap_or_default(),
            exclude: it.exclude.unwrap_or_default(),
            gitignore: it.gitignore.unwrap_or_default(),
            global_ignore: it.global_ignore.unwrap_or_default(),
            symlinks: it.symlinks.unwrap_or_default(),
            unreadable: it.unreadable.unwrap_or_default(),
            into_directory: it.into_directory.unwrap_or_default(),
            replace: it.replace.unwrap_or_default(),
            upload: it.upload,
        })
    }
}

/// Whether a source is copied, mounted, or laid over a base.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Method {
    /// Copy it, merging into `dest`.
    #[default]
    Copy,
    /// Bind-mount it. Needs `create`.
    Mount,
    /// Give the container a private, writable view of a base that the pool keeps. Needs `create`.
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
    fn new(origin: Origin, dest: impl Into<String>) -> Self {
        Self {
            origin,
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
            upload: None,
        }
    }

    /// Copies the directory or file at `path` to `dest`.
    pub fn copy(path: impl Into<String>, dest: impl Into<String>) -> Self {
        Self::new(Origin::Path(path.into()), dest)
    }

    /// Checks a commit out at `dest`.
    pub fn git(git: GitOrigin, dest: impl Into<String>) -> Self {
        Self::new(Origin::Git(git), dest)
    }

    /// Unpacks an archive at `dest`.
    pub fn archive(archive: ArchiveOrigin, dest: impl Into<String>) -> Self {
        Self::new(Origin::Archive(archive), dest)
    }

    /// Writes the file `dest`.
    pub fn file(file: FileOrigin, dest: impl Into<String>) -> Self {
        Self::new(Origin::File(file), dest)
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
