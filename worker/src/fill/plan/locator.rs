//! Looks at a container: which mounts it has, and where a path leads past its symlinks.

use std::{
    collections::HashMap,
    path::{Component, Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use super::{Cause, PlanError, Refusal};
use crate::{
    blocking,
    engine::{Container, Docker, GUEST_DIRECTORY, Mount, MountKind, Reason, State},
    fill::{
        rootfs::{Node, Rootfs},
        transport::{GuestFiles, ImageTar, TransportError},
    },
};

/// The kernel's own limit.
const MAX_SYMLINKS: usize = 40;
/// The engine mounts these over whatever a stopped container has there, though no inspect shows it.
const PROVIDED: [&str; 5] = ["/proc", "/sys", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf"];
/// Docker mounts its init at the first of these, and images link `/sbin` to the others.
const INIT: [&str; 3] = ["/sbin/docker-init", "/usr/sbin/docker-init", "/usr/bin/docker-init"];

/// A path without symlinks, of which a part may not exist.
pub(super) struct Resolved {
    pub(super) existing: PathBuf,
    /// What is at `existing`.
    pub(super) node: Node,
    pub(super) missing: Vec<String>,
}

impl Resolved {
    pub(super) fn path(&self) -> PathBuf {
        self.existing.iter().chain(self.missing.iter().map(AsRef::as_ref)).collect()
    }

    pub(super) fn is_directory(&self) -> bool {
        self.missing.is_empty() && matches!(self.node, Node::Directory { .. })
    }
}

/// How a locator looks at the container's files.
#[derive(Clone)]
pub enum Sight {
    /// It takes a tmpfs to be empty, since the engine cannot look there.
    Engine,
    /// The tar looks where the engine cannot.
    EngineAndTar(ImageTar),
    EngineAndGuest(GuestFiles),
    Host(Arc<Rootfs>),
}

#[derive(Clone)]
pub struct Locator {
    pub(super) engine: Docker,
    container_id: String,
    sight: Sight,
    is_hidden: bool,
    pub(super) do_uploads_cross_mounts: bool,
    /// The mounts with their real paths. The first is the root file system.
    pub(super) mounts: Vec<Mount>,
    pub(super) mounted_files: Vec<String>,
    /// The mounts that the engine lists, also those that others cover, and the real path of each.
    pub(super) listed: Vec<(Mount, PathBuf)>,
    /// What has been found at each path, since every look costs a call.
    seen: Arc<Mutex<HashMap<PathBuf, Option<Node>>>>,
}

impl Locator {
    pub async fn new(
        engine: &Docker,
        container: &Container,
        sight: Sight,
        is_hidden: bool,
    ) -> Result<Self, PlanError> {
        let mut mounts = vec![
            Mount::new("/", MountKind::Storage, !container.has_read_only_root),
            Mount::new("/dev", MountKind::Tmpfs, true),
        ];
        let provided = PROVIDED.iter().chain(INIT.iter().filter(|_| container.has_init));
        let provided = provided.chain(container.guest_volume.as_ref().and(Some(&GUEST_DIRECTORY)));
        mounts.extend(provided.map(|path| Mount::new(*path, MountKind::Provided, false)));
        let mut locator = Self {
            engine: engine.clone(),
            container_id: container.id.clone(),
            sight,
            is_hidden,
            do_uploads_cross_mounts: container.do_uploads_cross_mounts(),
            mounts,
            mounted_files: Vec::new(),
            listed: Vec::new(),
            seen: Arc::default(),
        };
        let mut configured = container.mounts.clone();
        configured.sort_by_key(|mount| mount.path.len());
        for mount in configured {
            let mount = engine.refine_mount(mount, container.state != State::Stopped).await?;
            let resolved = locator.resolve(Path::new(&mount.path)).await?;
            locator.listed.push((mount.clone(), resolved.path()));
            let path = text(&resolved.path());
            if resolved.node == Node::Other {
                locator.mounted_files.push(path.clone());
            }
            locator.mounts.retain(|covered| covered.path != path || path == "/");
            locator.mounts.push(Mount { path, ..mount });
        }
        Ok(locator)
    }

    pub(super) fn mount_of(&self, path: &Path) -> &Mount {
        let holding = self.mounts.iter().filter(|mount| path.starts_with(&mount.path));
        holding.max_by_key(|mount| mount.path.len()).unwrap_or(&self.mounts[0])
    }

    pub(super) async fn resolve(&self, path: &Path) -> Result<Resolved, PlanError> {
        let mut wanted = path.to_owned();
        'restart: for _ in 0..=MAX_SYMLINKS {
            let node = Node::Directory { mode: 0o755 };
            let mut so_far = Resolved { existing: "/".into(), node, missing: Vec::new() };
            let mut names = wanted.components();
            while let Some(name) = names.next() {
                let name = match name {
                    Component::Normal(name) => name,
                    Component::ParentDir => {
                        let here = so_far.path();
                        wanted = here.parent().unwrap_or(&here).join(names.as_path());
                        continue 'restart;
                    }
                    _ => continue,
                };
                let next = so_far.existing.join(name);
                match if so_far.is_directory() { self.node(&next).await? } else { None } {
                    Some(Node::Symlink(target)) => {
                        wanted = so_far.existing.join(target).join(names.as_path());
                        continue 'restart;
                    }
                    Some(node) => (so_far.existing, so_far.node) = (next, node),
                    None => so_far.missing.push(text(name.as_ref())),
                }
            }
            return Ok(so_far);
        }
        Err(Refusal::new(path, Cause::SymlinkLoop).into())
    }

    pub(super) async fn node(&self, path: &Path) -> Result<Option<Node>, PlanError> {
        let seen = || self.seen.lock().unwrap_or_else(PoisonError::into_inner);
        // What is said about a tmpfs may be a guess, which a mount below it would prove wrong.
        if self.mount_of(path).kind == MountKind::Tmpfs {
            return self.look_at(path, true).await;
        }
        if let Some(node) = seen().get(path).cloned() {
            return Ok(node);
        }
        let node = self.look_at(path, false).await?;
        seen().insert(path.to_owned(), node.clone());
        Ok(node)
    }

    async fn look_at(&self, path: &Path, on_tmpfs: bool) -> Result<Option<Node>, PlanError> {
        match &self.sight {
            Sight::Host(rootfs) => {
                let (rootfs, wanted) = (Arc::clone(rootfs), path.to_owned());
                let found = blocking::run(move |_| rootfs.look_at(&wanted)).await;
                return Ok(found.map_err(|error| TransportError::of_write(path, error))?);
            }
            Sight::EngineAndTar(tar) if on_tmpfs || self.is_hidden => {
                return Ok(tar.look_at(&text(path)).await?);
            }
            Sight::EngineAndGuest(guest) if on_tmpfs || self.is_hidden => {
                return Ok(guest.look_at(&text(path)).await?);
            }
            Sight::Engine if on_tmpfs => {
                let leads_to_mount =
                    self.mounts.iter().any(|mount| Path::new(&mount.path).starts_with(path));
                return Ok(leads_to_mount.then_some(Node::Directory { mode: 0o755 }));
            }
            _ => {}
        }
        let stat = match self.engine.stat(&self.container_id, &text(path)).await {
            Ok(stat) => stat,
            // The answer to a HEAD gives no reason. A download of the same path does.
            Err(error) => {
                let download = self.engine.download(&self.container_id, &text(path), 1).await;
                let error = download.err().unwrap_or(error);
                return Err(match error.reason() {
                    Some(Reason::SymlinkLoop) => Refusal::new(path, Cause::SymlinkLoop).into(),
                    _ => error.into(),
                });
            }
        };
        Ok(stat.map(|stat| match stat.link_target {
            Some(target) => Node::Symlink(target),
            None if stat.is_directory => Node::Directory { mode: stat.mode },
            None => Node::Other,
        }))
    }
}

/// Container paths come from jobs and from the engine as UTF-8, so nothing is lost.
pub(super) fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}
