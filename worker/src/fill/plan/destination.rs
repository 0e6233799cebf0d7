//! Gathers the facts about a copy's `dest`: where it really is, and what the tree would meet there.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use tokio::runtime::Handle;

use super::{Cause, Locator, PlanError, Refusal, Wanted, locator::text, system_directories};
use crate::{
    blocking,
    engine::{Mount, MountKind},
    fill::{
        rootfs::{NoAccess, Node, Rootfs, WritableMounts},
        transport::{Destination, MountBelow, Reach},
    },
    source::tree::{self, Flow, Limits, Step, Tally, Tree, Walk},
};

impl Locator {
    pub async fn locate(
        &self,
        wanted: Wanted<'_>,
        tree: &Arc<Tree>,
        tally: &Tally,
    ) -> Result<Destination, PlanError> {
        let mut resolved = self.resolve(Path::new(wanted.dest)).await?;
        if let Some(name) = Path::new(tree.label()).file_name()
            && wanted.into_directory
            && !tree.is_directory()
            && resolved.is_directory()
        {
            resolved = self.resolve(&resolved.existing.join(name)).await?;
        }
        let path = resolved.path();
        let existing_mode = match (&resolved.node, resolved.missing.is_empty(), tree.is_directory())
        {
            _ if path.parent().is_none() => Err(Refusal::new(wanted.dest, Cause::Root)),
            (Node::Directory { mode }, true, true) => Ok(Some(*mode)),
            (Node::Directory { .. }, true, false) => Err(Refusal::new(&path, Cause::IsDirectory)),
            (Node::Directory { .. }, false, _) | (Node::Other, true, false) => Ok(None),
            _ => Err(Refusal::new(&resolved.existing, Cause::NotDirectory)),
        }?;
        let takes_uploads = |(levels, above): (usize, &Path)| {
            let mount = self.mount_of(above);
            let reaches_dest = self.do_uploads_cross_mounts || mount == self.mount_of(&path);
            (reaches_dest && mount.is_writable && mount.kind != MountKind::Tmpfs).then_some(levels)
        };
        let mut dest = Destination {
            missing_names: resolved.missing.len(),
            existing_mode,
            mount: self.mount_of(&path).clone(),
            upload_levels: path.ancestors().enumerate().filter_map(takes_uploads).collect(),
            mounts_below: self.mounts_below(&path, tree).await?,
            system_directories: Vec::new(),
            new_system_directories: Vec::new(),
            has_repository: false,
            is_known_empty: false,
            path,
        };
        let missing_parents = dest.path.ancestors().take(dest.missing_names).skip(1);
        (dest.system_directories, dest.new_system_directories) =
            self.system_directories(&dest.path, tree).await?;
        dest.new_system_directories.extend(
            missing_parents
                .filter(|path| system_directories::is_made_for_root(path))
                .map(Path::to_owned),
        );
        dest.has_repository = !dest.is_new() && self.has_repository(&dest.path, tally).await?;
        Ok(dest)
    }

    /// The mounts that `direct` may write, if they hold all that the tree reaches.
    pub async fn writable_mounts(
        &self,
        rootfs: Arc<Rootfs>,
        dest: &Destination,
        may_write_to_host: bool,
    ) -> Result<WritableMounts, NoAccess> {
        let below = dest.reached_mounts().map(|below| dest.path.join(&below.mount.path));
        let wanted: Vec<_> = below.chain([dest.path.clone()]).collect();
        let listed: Vec<_> = self.listed.iter().map(|(mount, _)| mount.clone()).collect();
        blocking::run(move |_| rootfs.writable_mounts(&listed, may_write_to_host, &wanted)).await
    }

    pub(super) async fn mounts_below(
        &self,
        dest: &Path,
        tree: &Arc<Tree>,
    ) -> Result<Vec<MountBelow>, PlanError> {
        let mut found = Vec::new();
        for mount in &self.mounts {
            let relative = Path::new(&mount.path).strip_prefix(dest).map(text).unwrap_or_default();
            if relative.is_empty() {
                continue;
            }
            let (tree, wanted) = (Arc::clone(tree), relative.clone());
            let kind = blocking::run(move |stop| {
                Walk::counting(&tree, Limits::NONE, stop).kind_at(wanted.as_bytes())
            });
            found.push(MountBelow {
                reach: match kind.await? {
                    None => Reach::Nothing,
                    Some(kind) if kind.is_dir() => Reach::Directory,
                    Some(_) => Reach::Other,
                },
                is_file: self.mounted_files.contains(&mount.path),
                mount: Mount { path: relative, ..mount.clone() },
            });
        }
        Ok(found)
    }

    /// The system directories that the tree has entries for: those that exist, relative to `dest`,
    /// and those that are to be made for root.
    async fn system_directories(
        &self,
        dest: &Path,
        tree: &Arc<Tree>,
    ) -> Result<(Vec<Vec<u8>>, Vec<PathBuf>), PlanError> {
        if !system_directories::contains(dest) {
            return Ok(Default::default());
        }
        let (locator, dest, tree) = (self.clone(), dest.to_owned(), Arc::clone(tree));
        blocking::run(move |stop| {
            let (mut existing, mut missing) = (Vec::new(), Vec::new());
            Walk::counting(&tree, Limits::NONE, stop).run::<PlanError>(|relative, step| {
                let path = tree::join(&dest, relative);
                if !matches!(step, Step::Enter(_)) || !system_directories::contains(&path) {
                    return Ok(Flow::Prune);
                }
                match Handle::current().block_on(locator.node(&path))? {
                    Some(Node::Directory { .. }) => existing.push(relative.to_vec()),
                    None if system_directories::is_made_for_root(&path) => missing.push(path),
                    _ => return Ok(Flow::Prune),
                }
                Ok(Flow::Continue)
            })?;
            Ok((existing, missing))
        })
        .await
    }

    async fn has_repository(&self, dest: &Path, tally: &Tally) -> Result<bool, PlanError> {
        for relative in &tally.git_directories {
            if self.resolve(&tree::join(dest, relative)).await?.is_directory() {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
