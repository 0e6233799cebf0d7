//! The origin `path`: a directory or a file that is on this host already.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
};

use longshore_messages::Source;

use super::{Authority, Fault, Fetch, Opened, STDIN};
use crate::{
    blocking,
    source::tree::{self, Roots, Rules, Stat, Tree, TreeError, TreeErrorKind},
};

pub(super) async fn open(fetch: &Fetch<'_>, source: &Source, path: &str) -> Result<Opened, Fault> {
    let (path, mut rules) = (path.to_owned(), Rules::of(source));
    rules.takes_fingerprint |= fetch.takes_fingerprints;
    let roots = fetch.origins.grants.roots.clone();
    blocking::run(move |_| {
        let real_path = resolve(&roots, path.as_ref())?;
        Ok(Opened::new(Tree::open(path, real_path, roots, rules)?, None))
    })
    .await
}

/// The path without symlinks, if it exists under a source root.
pub(super) fn resolve(roots: &Roots, path: &Path) -> Result<PathBuf, Fault> {
    match roots.resolve(path) {
        Ok(real_path) => real_path.ok_or(Fault::OutsideRoots),
        Err(error) if tree::is_missing(&error) => Err(Fault::NoSuchPath),
        Err(error) => Err(TreeError::unreadable(path, error).into()),
    }
}

/// `None` for anything but a regular file.
pub(super) fn open_file(roots: &Roots, path: &Path) -> Result<Option<(File, Stat)>, Fault> {
    Ok(tree::open_file(&resolve(roots, path)?)?)
}

/// Standard input or a pipe, if the path names one. Only a command's own caller may do that.
pub(super) async fn open_stream(
    fetch: &Fetch<'_>,
    path: &str,
) -> Result<Option<Box<dyn Read + Send>>, Fault> {
    let path = PathBuf::from(path);
    Ok(match fetch.origins.authority {
        Authority::Caller if path == Path::new(STDIN) => Some(Box::new(io::stdin())),
        Authority::Caller if path.metadata().is_ok_and(|found| found.file_type().is_fifo()) => {
            Some(Box::new(blocking::run(|_| File::open(path)).await.map_err(TreeErrorKind::Io)?))
        }
        _ => None,
    })
}
