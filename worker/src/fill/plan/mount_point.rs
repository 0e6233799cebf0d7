//! Where an overlay can be mounted, and whether another mount would hide it.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    Cause, Locator, PlanError, Refusal, is_made_for_root, locator::text, overlap::has_entry_at,
};
use crate::{
    engine::{Mount, MountKind},
    fill::{rootfs::Node, transport::Reach},
    source::tree::Tree,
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

    /// The directories above a path that do not exist, and that are not the system's.
    pub async fn missing_parents(&self, path: &Path) -> Result<Vec<PathBuf>, PlanError> {
        let resolved = self.resolve(path.parent().unwrap_or(path)).await?;
        let parent = resolved.path();
        let missing = parent.ancestors().take(resolved.missing.len());
        Ok(missing.filter(|path| !is_made_for_root(path)).map(Path::to_owned).collect())
    }

    /// Whether a directory that the image lacks is one that the engine has to make, in storage that
    /// is this container's alone. Each of the `overlays` comes with its mount point.
    pub async fn was_made_by_engine(
        &self,
        path: &Path,
        overlays: &[(&Path, &Arc<Tree>)],
    ) -> Result<bool, PlanError> {
        let mount = self.mount_of(path);
        let point = Path::new(&mount.path);
        if mount.kind != MountKind::Storage
            || !mount.is_writable
            || mount.may_be_shared()
            || path == point
        {
            return Ok(false);
        }
        match (overlays.iter().find(|(at, _)| *at == point), path.strip_prefix(point)) {
            (Some((_, tree)), Ok(relative)) => Ok(!has_entry_at(tree, relative.to_owned()).await?),
            _ => Ok(true),
        }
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
