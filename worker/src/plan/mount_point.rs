//! Where an overlay can be mounted, and whether another mount would hide it.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{Cause, Locator, PlanError, Refusal, locator::text};
use crate::{
    engine::{Mount, MountKind},
    rootfs::Node,
    transport::Reach,
    tree::Tree,
};

impl Locator {
    /// The path without symlinks at which a directory can be mounted as `dest`.
    pub async fn mount_point(&self, dest: &str) -> Result<String, PlanError> {
        let resolved = self.resolve(Path::new(dest)).await?;
        let cause = match resolved.path() {
            path if path.parent().is_none() => Cause::Root,
            path if self.mount_of(&path).kind == MountKind::Provided => Cause::Provided,
            _ if resolved.node == Node::Other => Cause::NotDirectory,
            path => return Ok(text(&path)),
        };
        Err(Refusal::new(dest, cause).into())
    }

    /// A mount that may hide some of a tree that is mounted at `dest`. Those at the `intended`
    /// paths, which the job has put there itself, do not count.
    pub async fn mount_over(
        &self,
        dest: &Path,
        tree: &Arc<Tree>,
        intended: &[&Path],
    ) -> Result<Option<PathBuf>, PlanError> {
        let path = self.resolve(dest).await?.path();
        let is_intended = |real: &Path| {
            self.listed
                .iter()
                .any(|(mount, at)| at == real && intended.contains(&Path::new(&mount.path)))
        };
        // The engine mounts in the order of the configured paths, which symlinks can upset.
        let covers = |(mount, at): &&(Mount, PathBuf)| {
            let is_in_order = path == dest && at == Path::new(&mount.path);
            Path::new(&mount.path) != dest && path.starts_with(at) && !is_in_order
        };
        let below = self.mounts_below(&path, tree).await?.into_iter();
        let mut reached = below
            .filter(|below| below.reach != Reach::Nothing)
            .map(|below| path.join(below.mount.path));
        let above = self.listed.iter().find(covers).map(|(_, at)| at.clone());
        Ok(above.or_else(|| reached.find(|real| !is_intended(real))))
    }
}
