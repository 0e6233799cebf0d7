//! Where a `dest` really is: past the container's symlinks, and on which of its mounts.

use std::{
    collections::HashMap,
    path::{Component, Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use longshore_messages::Source;
use tokio::runtime::Handle;

use super::{Cause, PlanError, Refusal, system_directories};
use crate::{
    blocking,
    engine::{Container, Engine, Mount, MountKind, Reason, State},
    rootfs::{NoAccess, Node, Rootfs, WritableMounts},
    transport::{Destination, ImageTar, MountBelow, Reach, TransportError},
    tree::{self, Flow, Limits, Step, Tally, Tree, Walk},
};

/// The kernel's own limit.
const MAX_SYMLINKS: usize = 40;
/// The engine mounts these over whatever a stopped container has there, though no inspect shows it.
const PROVIDED: [&str; 5] = ["/proc", "/sys", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf"];

/// A path without symlinks, of which a part may not exist.
struct Resolved {
    existing: PathBuf,
    /// What is at `existing`.
    node: Node,
    missing: Vec<String>,
}

impl Resolved {
    fn path(&self) -> PathBuf {
        self.existing.iter().chain(self.missing.iter().map(AsRef::as_ref)).collect()
    }

    fn is_directory(&self) -> bool {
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
    Host(Arc<Rootfs>),
}

#[derive(Clone)]
pub struct Locator {
    engine: Engine,
    container_id: String,
    sight: Sight,
    has_own_kernel: bool,
    do_uploads_cross_mounts: bool,
    /// The mounts with their real paths. The first is the root file system.
    mounts: Vec<Mount>,
    mounted_files: Vec<String>,
    /// The mounts that the engine lists, also those that others cover, and the real path of each.
    listed: Vec<(Mount, PathBuf)>,
    /// What has been found at each path, since every look costs a call.
    seen: Arc<Mutex<HashMap<PathBuf, Option<Node>>>>,
}

impl Locator {
    pub async fn new(
        engine: &Engine,
        container: &Container,
        sight: Sight,
        has_own_kernel: bool,
    ) -> Result<Self, PlanError> {
        let mut mounts = vec![
            Mount::new("/", MountKind::Storage, !container.has_read_only_root),
            Mount::new("/dev", MountKind::Tmpfs, true),
        ];
        mounts.extend(PROVIDED.map(|path| Mount::new(path, MountKind::Provided, false)));
        let mut locator = Self {
            engine: engine.clone(),
            container_id: container.id.clone(),
            sight,
            has_own_kernel,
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

    async fn mounts_below(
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

    fn mount_of(&self, path: &Path) -> &Mount {
        let holding = self.mounts.iter().filter(|mount| path.starts_with(&mount.path));
        holding.max_by_key(|mount| mount.path.len()).unwrap_or(&self.mounts[0])
    }

    async fn resolve(&self, path: &Path) -> Result<Resolved, PlanError> {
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

    async fn node(&self, path: &Path) -> Result<Option<Node>, PlanError> {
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
            Sight::EngineAndTar(tar) if on_tmpfs || self.has_own_kernel => {
                return Ok(tar.look_at(&text(path)).await?);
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

/// Whether a mount shows the source, a part of it, or a directory above it at `dest`.
fn overlaps(dest: &Path, mount: &Mount, source: &Path) -> bool {
    let on_host = || {
        let below_mount = dest.strip_prefix(&mount.path).ok()?;
        Some(mount.host_path.as_ref()?.canonicalize().ok()?.join(below_mount))
    };
    on_host().is_some_and(|on_host| on_host.starts_with(source) || source.starts_with(on_host))
}

/// Container paths come from jobs and from the engine as UTF-8, so nothing is lost.
fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}
