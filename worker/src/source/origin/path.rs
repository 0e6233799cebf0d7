//! The origin `path`: a directory or a file that is on this host already.

use std::path::{Path, PathBuf};

use longshore_messages::Source;

use super::{Fault, Fetch, Opened};
use crate::{
    blocking,
    source::tree::{self, Roots, Rules, Tree, TreeError},
};

pub(super) async fn open(fetch: &Fetch<'_>, source: &Source, path: &str) -> Result<Opened, Fault> {
    let (path, rules) = (path.to_owned(), Rules::of(source));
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
