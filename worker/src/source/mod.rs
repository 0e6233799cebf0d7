//! Reading a source: what lies under its path, and which of that the job selects.
//!
//! Everything here blocks, so callers run it off the async threads.

mod content;
mod git;
mod git_index;
mod listing;
mod patterns;
mod roots;
mod select;
mod share;
mod stat;
mod tally;
mod walk;

use std::{
    ffi::OsStr,
    fs::File,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use longshore_messages::{ErrorCode, Source};

pub use self::{
    content::Content,
    roots::{Roots, UnusableRoot},
    share::Share,
    stat::Stat,
    tally::{Limits, Tally},
    walk::{Flow, Omission, Step, Walk},
};
use crate::failure::Failure;

/// A source that lies within the roots, held open so that its path cannot be redirected.
pub struct Tree {
    source: Source,
    roots: Roots,
    real_path: PathBuf,
    top: File,
    is_directory: bool,
}

impl Tree {
    pub fn open(source: &Source, roots: &Roots) -> Result<Self, Failure> {
        let real_path = roots.resolve(source.path.as_ref())?;
        let (top, stat) = roots::open(&real_path)
            .map_err(|error| roots::failure(source.path.as_ref(), error))?
            .ok_or_else(|| {
                let rest = "is neither a directory nor a regular file; name one that is";
                Failure::at(ErrorCode::SourceUnreadable, &source.path, rest)
            })?;
        let is_directory = stat.kind.is_dir();
        Ok(Self { source: source.clone(), roots: roots.clone(), real_path, top, is_directory })
    }

    pub fn source(&self) -> &Source {
        &self.source
    }

    pub fn real_path(&self) -> &Path {
        &self.real_path
    }

    pub fn is_directory(&self) -> bool {
        self.is_directory
    }

    /// Where an entry lies on the host, in the job's own spelling of the source.
    pub fn host_path(&self, relative: &[u8]) -> PathBuf {
        join(self.source.path.as_ref(), relative)
    }
}

/// `base` with a path of a walk appended, where the empty path is the top itself.
pub fn join(base: &Path, relative: &[u8]) -> PathBuf {
    if relative.is_empty() { base.to_owned() } else { base.join(OsStr::from_bytes(relative)) }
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
