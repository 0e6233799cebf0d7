//! A local tree: what lies in it, and which of that the job selects. Nothing here knows where the
//! tree came from, or how it gets into a container.
//!
//! The walk blocks, so callers run it off the async threads.

mod change_times;
mod content;
mod error;
mod fingerprint;
mod git;
mod git_config;
mod git_include;
mod git_index;
mod listing;
mod patterns;
mod roots;
mod select;
mod share;
mod stat;
mod survey;
mod tally;
mod uploaded;
mod walk;

use std::{
    ffi::OsStr,
    fs::File,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use longshore_messages::{Method, Source, Symlinks, Unreadable, UploadedTree};

pub use self::{
    content::Content,
    error::{Limit, TreeError, TreeErrorKind},
    patterns::Excludes,
    roots::{Roots, UnusableRoot, is_missing, open_file},
    share::{Share, SpareStreams},
    stat::Stat,
    tally::{Limits, Tally},
    walk::{Flow, MAX_DEPTH, MAX_PATH_BYTES, Omission, Step, Walk},
};
use self::{patterns::Patterns, uploaded::Uploaded};

use super::upload::{Pieces, Stream};

/// A directory or a file on this host.
pub struct Tree {
    /// What events and errors call the top of the tree.
    label: String,
    /// The path without symlinks.
    real_path: PathBuf,
    /// The directories from which git's files may be read, where they lie outside the tree.
    roots: Roots,
    rules: Rules,
    top: Top,
    is_directory: bool,
    /// Whether the directories above it are ours, and so have nothing to do with it.
    stands_alone: bool,
    /// For a single file, the mode that it gets in place of its own.
    mode: Option<u32>,
}

enum Top {
    /// It is held open, so that its path cannot be redirected.
    Here(File),
    Uploaded(Box<Uploaded>),
}

/// What a job selects from a tree. These fields of a source mean the same for every origin.
pub struct Rules {
    excludes: Excludes,
    gitignore: bool,
    global_ignore: Patterns,
    symlinks: Symlinks,
    unreadable: Unreadable,
    /// The length of `dest`, which counts towards the length of each path in the container.
    dest_bytes: usize,
    /// Whether a walk takes the tree's fingerprint.
    pub takes_fingerprint: bool,
}

impl Rules {
    pub fn of(source: &Source) -> Self {
        Self {
            excludes: Excludes::new(&source.exclude),
            gitignore: source.gitignore,
            global_ignore: Patterns::parse(source.global_ignore.join("\n").as_bytes()),
            symlinks: source.symlinks,
            unreadable: source.unreadable,
            dest_bytes: source.dest.len(),
            // A fetched tree never changes, and is known by where it came from.
            takes_fingerprint: source.method == Method::Overlay && source.origin.path().is_some(),
        }
    }

    pub fn without_gitignore(self) -> Self {
        Self { gitignore: false, ..self }
    }
}

impl Tree {
    /// `real_path` must have no symlinks. One that has been swapped in since is refused.
    pub fn open(
        label: String,
        real_path: PathBuf,
        roots: Roots,
        rules: Rules,
    ) -> Result<Self, TreeError> {
        let (top, stat) = roots::open(&real_path)
            .map_err(|error| TreeError::unreadable(&label, error))?
            .ok_or_else(|| TreeError::new(&label, TreeErrorKind::SpecialFile))?;
        let is_directory = stat.kind.is_dir();
        Ok(Self {
            label,
            real_path,
            roots,
            rules,
            top: Top::Here(top),
            is_directory,
            stands_alone: false,
            mode: None,
        })
    }

    /// A tree that we have made at `path`. Nothing outside it is ever read for it.
    pub fn fetched(label: String, path: &Path, rules: Rules) -> Result<Self, TreeError> {
        let real_path =
            path.canonicalize().map_err(|error| TreeError::unreadable(&label, error))?;
        let roots = Roots::only(real_path.clone());
        Ok(Self { stands_alone: true, ..Self::open(label, real_path, roots, rules)? })
    }

    /// A tree that is `listed` in these pieces. `directory` has those that came with it.
    pub fn uploaded(
        label: String,
        directory: PathBuf,
        (pieces, listed): (Pieces, UploadedTree),
        rules: Rules,
    ) -> Result<Self, TreeError> {
        let uploaded = Box::new(Uploaded { pieces, listed });
        let top = uploaded.top().map_err(|error| TreeError::of_upload(&label, error))?;
        Ok(Self {
            label,
            real_path: directory,
            roots: Roots::default(),
            rules,
            top: Top::Uploaded(uploaded),
            is_directory: top.kind.is_dir(),
            stands_alone: true,
            mode: None,
        })
    }

    /// Its content, if it is a single file that was uploaded.
    pub fn uploaded_file(&self) -> Option<Stream> {
        match &self.top {
            Top::Uploaded(tree) if !self.is_directory => Some(tree.pieces.content(&tree.listed)),
            _ => None,
        }
    }

    pub fn with_mode(self, mode: u32) -> Self {
        Self { mode: Some(mode), ..self }
    }

    pub fn label(&self) -> &str {
        &self.label
    }

    pub fn real_path(&self) -> &Path {
        &self.real_path
    }

    pub fn is_directory(&self) -> bool {
        self.is_directory
    }

    pub fn top(&self) -> Result<Stat, TreeError> {
        match &self.top {
            Top::Here(top) => Stat::of(top),
            Top::Uploaded(tree) => tree.top(),
        }
        .map_err(|error| TreeError::unreadable(&self.label, error))
    }

    /// Whether the top itself is a repository's `.git`.
    pub fn is_git_directory(&self) -> bool {
        let path =
            if let Top::Here(_) = self.top { &self.real_path } else { Path::new(&self.label) };
        self.is_directory && path.ends_with(".git")
    }

    /// What events and errors call an entry.
    pub fn shown_path(&self, relative: &[u8]) -> PathBuf {
        join(self.label.as_ref(), relative)
    }
}

/// `base` with a path of a walk appended, where the empty path is the top itself.
pub fn join(base: &Path, relative: &[u8]) -> PathBuf {
    if relative.is_empty() { base.to_owned() } else { base.join(OsStr::from_bytes(relative)) }
}

/// Whether a directory can have an entry of this name.
pub fn is_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..")
        && name.len() <= 255
        && !name.iter().any(|byte| matches!(byte, b'/' | 0))
}

/// How many levels above the top `target` leads, if it is read from `depth` levels below the top.
fn climb(depth: usize, target: &[u8]) -> usize {
    let (mut level, mut highest) = (depth.cast_signed(), 0);
    for name in target.split(|&byte| byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => level -= 1,
            _ => level += 1,
        }
        highest = highest.min(level);
    }
    highest.unsigned_abs()
}

#[cfg(test)]
mod tests;
