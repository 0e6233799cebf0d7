//! Gathers the facts about a copy's `dest`: where it really is, and what the tree would meet there.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use longshore_messages::Source;
use tokio::runtime::Handle;

use super::{Cause, Locator, PlanError, Refusal, locator::text, system_directories};
use crate::{
    blocking,
    engine::{Mount, MountKind},
    rootfs::{NoAccess, Node, Rootfs, WritableMounts},
    transport::{Destination, MountBelow, Reach},
    tree::{self, Flow, Limits, Step, Tally, Tree, Walk},
};

impl Locator {
    pub async fn locate(
        &self,
        source: &Source,
        tree: &Arc<Tree>,
        tally: &Tally,
    ) -> Result<Destination, PlanError> {
        let mut resolved = self.resolve(Path::new(&source.dest)).await?;
        if let Some(name) = Path::new(tree.label()).file_name()
            && source.into_directory
            && !tree.is_directory()
            && resolved.is_directory()
        {
            resolved = self.resolve(&resolved.existing.join(name)).await?;
        }
        let path = resolved.path();
        let existing_mode = match (&resolved.node, resolved.missing.is_empty(), tree.is_directory())
        {
            _ if path.parent().is_none() => Err(Refusal::new(&source.dest, Cause::Root)),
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
            existing_repository: None,
            is_known_empty: false,
            overlaps_source: false,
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
        if !dest.is_new() {
            dest.overlaps_source =
                source.replace && overlaps(&dest.path, &dest.mount, tree.real_path());
            dest.existing_repository = self.existing_repository(&dest.path, tally).await;
        }
        Ok(dest)
    }

    /// The mounts that `direct` may write, if they hold all that the tree reaches.
    pub async fn writable_mounts(
        &self,
        rootfs: Arc<Rootfs>,
        dest: &Destination,
        tree: &Tree,
        may_write_to_host: bool,
    ) -> Result<WritableMounts, NoAccess> {
        let below = dest.reached_mounts().map(|below| dest.path.join(&below.mount.path));
        let wanted: Vec<_> = below.chain([dest.path.clone()]).collect();
        if wanted.iter().any(|path| overlaps(path, self.mount_of(path), tree.real_path())) {
            return Err(NoAccess::OverlapsSource);
        }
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

    /// This only serves a warning, so a path that cannot be looked at is passed over.
    async fn existing_repository(&self, dest: &Path, tally: &Tally) -> Option<Vec<u8>> {
        for relative in &tally.git_directories {
            if let Ok(Some(Node::Directory { .. })) = self.node(&tree::join(dest, relative)).await {
                return Some(relative.clone());
            }
        }
        None
    }
}

/// Whether a mount shows the source, a part of it, or a directory above it at `dest`.
fn overlaps(dest: &Path, mount: &Mount, source: &Path) -> bool {
    let on_host = || {
        let below_mount = dest.strip_prefix(&mount.path).ok()?;
        Some(mount.host_path.as_ref()?.canonicalize().ok()?.join(below_mount))
    };
    on_host().is_some_and(|on_host| on_host.starts_with(source) || source.starts_with(on_host))
}
