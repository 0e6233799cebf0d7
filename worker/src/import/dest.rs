//! Where a `dest` really is: past the container's symlinks, and on which of its mounts.

use std::path::{Component, Path, PathBuf};

use longshore_messages::ErrorCode;

use super::image_tar::ImageTar;
use crate::{
    archive::Layout,
    engine::{Container, Engine, Mount, MountKind},
    failure::Failure,
};

/// The kernel's own limit.
const MAX_SYMLINKS: usize = 40;
/// Mounted over whatever a stopped container has there, though no inspect shows it.
const PROVIDED: [&str; 5] = ["/proc", "/sys", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf"];

/// What is at a path in the container.
pub(super) enum Node {
    Directory { mode: u32 },
    Symlink(String),
    Other,
}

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
}

pub(super) struct Dest {
    /// Without symlinks.
    pub path: PathBuf,
    /// The names at the end of `path` that do not exist.
    missing: Vec<String>,
    /// Set if it is a directory already.
    pub existing_mode: Option<u32>,
    /// The mount that it lies on.
    pub mount: Mount,
    /// How many levels above it lies each directory in which the engine would unpack, nearest first.
    upload_levels: Vec<usize>,
    /// With their paths relative to it.
    pub mounts_below: Vec<Mount>,
}

impl Dest {
    /// From the deepest directory above `dest` that exists.
    pub fn layout_from_above(&self) -> (String, Layout) {
        self.layout_from(self.missing.len().max(1))
    }

    /// For the engine: as deep as can be, since some engines refuse to cross mounts. But Docker
    /// also refuses a symlink that leads out of the directory where it unpacks, and the tree's
    /// links climb `links_climb` levels above `dest`. `None` if there is no such directory.
    pub fn layout_for_upload(&self, links_climb: usize) -> Option<(String, Layout)> {
        let depth = self.path.iter().count() - 1;
        let least = self.missing.len().max(links_climb).clamp(1, depth.max(1));
        match self.upload_levels.iter().find(|&&levels| levels >= least) {
            Some(&levels) => Some(self.layout_from(levels)),
            // A volume on a read-only root. Docker ignores an entry `.`, but applies one named `/`.
            None => (self.existing_mode.is_some() && links_climb == 0)
                .then(|| self.layout_at(&self.path, "/")),
        }
    }

    fn layout_from(&self, levels: usize) -> (String, Layout) {
        let base = self.path.ancestors().nth(levels).unwrap_or(Path::new("/"));
        let relative = |path: &Path| text(path.strip_prefix(base).unwrap_or(path));
        let mut parents: Vec<_> =
            self.path.ancestors().take(self.missing.len()).skip(1).map(relative).collect();
        parents.reverse();
        (text(base), Layout { parents, dest: relative(&self.path), dest_mode: self.existing_mode })
    }

    /// Once every directory down to `dest` is there.
    pub fn layout_in_place(&self, is_directory: bool) -> (String, Layout) {
        match (self.path.parent(), self.path.file_name()) {
            (Some(parent), Some(name)) if !is_directory => {
                self.layout_at(parent, &text(name.as_ref()))
            }
            _ => self.layout_at(&self.path, "."),
        }
    }

    fn layout_at(&self, base: &Path, dest: &str) -> (String, Layout) {
        (
            text(base),
            Layout { parents: Vec::new(), dest: dest.to_owned(), dest_mode: self.existing_mode },
        )
    }

    pub fn lacks_parents(&self) -> bool {
        self.missing.len() > 1
    }
}

/// Container paths come from jobs and from the engine as UTF-8, so nothing is lost.
fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

pub(super) struct Locator<'a> {
    engine: &'a Engine,
    container: &'a Container,
    /// Looks where the engine cannot. Without it, a tmpfs is taken to be empty.
    tar: Option<&'a ImageTar>,
    has_own_kernel: bool,
    /// With their real paths. The first is the root file system.
    mounts: Vec<Mount>,
}

impl<'a> Locator<'a> {
    pub fn new(
        engine: &'a Engine,
        container: &'a Container,
        tar: Option<&'a ImageTar>,
        has_own_kernel: bool,
    ) -> Self {
        let mount = |path: &str, kind, is_writable| Mount {
            path: path.to_owned(),
            kind,
            is_writable,
            volume: None,
        };
        let mut mounts = vec![
            mount("/", MountKind::Storage, !container.has_read_only_root),
            mount("/dev", MountKind::Tmpfs, true),
        ];
        mounts.extend(PROVIDED.map(|path| mount(path, MountKind::Provided, false)));
        Self { engine, container, tar, has_own_kernel, mounts }
    }

    pub async fn locate(mut self, dest: &str, is_directory: bool) -> Result<Dest, Failure> {
        let mut configured = self.container.mounts.clone();
        configured.sort_by_key(|mount| mount.path.len());
        for mut mount in configured {
            if let Some(volume) = &mount.volume {
                mount.kind = self.engine.kind_of_volume(volume, self.container.is_running).await?;
            }
            let path = text(&self.resolve(&mount.path).await?.path());
            self.mounts.retain(|covered| covered.path != path || path == "/");
            self.mounts.push(Mount { path, ..mount });
        }
        let resolved = self.resolve(dest).await?;
        let path = resolved.path();
        let existing_mode = match (&resolved.node, resolved.missing.is_empty()) {
            (Node::Directory { .. }, true) if path.parent().is_none() => {
                return Err(Failure::at(
                    ErrorCode::DestNotWritable,
                    dest,
                    "leads to `/`; name a directory below it",
                ));
            }
            (Node::Directory { mode }, true) if is_directory => Some(*mode),
            (Node::Directory { .. }, false) => None,
            (Node::Other, true) if !is_directory => None,
            (Node::Directory { .. }, true) => {
                let rest = "is a directory in the container, but the source is a file; end dest with the file's own name";
                return Err(Failure::at(ErrorCode::DestConflict, &path, rest));
            }
            _ => {
                let rest = "is not a directory in the container; choose another dest";
                return Err(Failure::at(ErrorCode::DestConflict, &resolved.existing, rest));
            }
        };
        let below = |mount: &Mount| {
            let relative = text(Path::new(&mount.path).strip_prefix(&path).ok()?);
            (!relative.is_empty()).then(|| Mount { path: relative, ..mount.clone() })
        };
        let takes_uploads = |(levels, above): (usize, &Path)| {
            let mount = self.mount_of(above);
            (mount.is_writable && mount.kind != MountKind::Tmpfs).then_some(levels)
        };
        Ok(Dest {
            missing: resolved.missing,
            existing_mode,
            mount: self.mount_of(&path).clone(),
            upload_levels: path.ancestors().enumerate().filter_map(takes_uploads).collect(),
            mounts_below: self.mounts.iter().filter_map(below).collect(),
            path,
        })
    }

    fn mount_of(&self, path: &Path) -> &Mount {
        let holding = self.mounts.iter().filter(|mount| path.starts_with(&mount.path));
        holding.max_by_key(|mount| mount.path.len()).unwrap_or(&self.mounts[0])
    }

    async fn resolve(&self, path: &str) -> Result<Resolved, Failure> {
        let root = || Resolved {
            existing: "/".into(),
            node: Node::Directory { mode: 0o755 },
            missing: Vec::new(),
        };
        let mut wanted = PathBuf::from(path);
        'restart: for _ in 0..=MAX_SYMLINKS {
            let mut so_far = root();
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
                let can_exist =
                    so_far.missing.is_empty() && matches!(so_far.node, Node::Directory { .. });
                match if can_exist { self.node(&next).await? } else { None } {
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
        Err(looping(path))
    }

    async fn node(&self, path: &Path) -> Result<Option<Node>, Failure> {
        let on_tmpfs = self.mount_of(path).kind == MountKind::Tmpfs;
        match self.tar {
            Some(tar) if on_tmpfs || self.has_own_kernel => return tar.look_at(&text(path)).await,
            None if on_tmpfs => {
                let leads_to_mount =
                    self.mounts.iter().any(|mount| Path::new(&mount.path).starts_with(path));
                return Ok(leads_to_mount.then_some(Node::Directory { mode: 0o755 }));
            }
            _ => {}
        }
        let stat = match self.engine.stat(&self.container.id, &text(path)).await {
            Ok(stat) => stat,
            // The answer to a HEAD gives no reason. A download of the same path does.
            Err(error) => {
                let reason = self.engine.download(&self.container.id, &text(path), 1).await.err();
                let is_loop =
                    reason.as_ref().is_some_and(|reason| reason.to_string().contains("too many l"));
                return Err(if is_loop {
                    looping(&text(path))
                } else {
                    reason.unwrap_or(error).into()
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

fn looping(path: &str) -> Failure {
    Failure::at(
        ErrorCode::DestConflict,
        path,
        "leads into a loop of symlinks in the container; choose another dest",
    )
}
