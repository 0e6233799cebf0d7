//! The origin `path`: a directory or a file that is on this host already.

use super::OriginError;
use crate::tree::{self, Roots, Rules, Tree, TreeError};

pub(super) fn open(path: String, roots: Roots, rules: Rules) -> Result<Tree, OriginError> {
    match roots.resolve(path.as_ref()) {
        Ok(Some(real_path)) => Ok(Tree::open(path, real_path, roots, rules)?),
        Ok(None) => Err(OriginError::OutsideRoots(path)),
        Err(error) if tree::is_missing(&error) => Err(OriginError::NotFound(path)),
        Err(error) => Err(TreeError::unreadable(path, error).into()),
    }
}
