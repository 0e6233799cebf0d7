//! The one stage where a source becomes a local tree. Each origin has a file here, and nothing
//! after this stage knows where a tree came from.

mod path;

use std::{path::Path, sync::Arc};

use longshore_messages::Source;

use crate::{
    blocking,
    grants::Grants,
    printable,
    retry::{Retry, Retryable},
    tree::{Rules, Tree, TreeError},
};

#[derive(Debug, thiserror::Error)]
pub enum OriginError {
    #[error("{} does not exist on the host that runs the import; check the path", printable::path(.0))]
    NotFound(String),
    #[error("{} is outside the worker's source roots; move it, or have the operator add a --source-root", printable::path(.0))]
    OutsideRoots(String),
    #[error(transparent)]
    Tree(#[from] TreeError),
}

impl OriginError {
    pub fn path(&self) -> &Path {
        match self {
            Self::NotFound(path) | Self::OutsideRoots(path) => path.as_ref(),
            Self::Tree(error) => &error.path,
        }
    }
}

impl Retryable for OriginError {
    fn retry(&self) -> Retry {
        match self {
            Self::NotFound(_) | Self::OutsideRoots(_) => Retry::Permanent,
            Self::Tree(error) => error.retry(),
        }
    }
}

/// Gives the source's tree, if the grants allow it.
pub async fn open(source: &Source, grants: &Grants) -> Result<Arc<Tree>, OriginError> {
    let (path, roots, rules) = (source.path.clone(), grants.roots.clone(), Rules::of(source));
    blocking::run(move |_| path::open(path, roots, rules).map(Arc::new)).await
}
