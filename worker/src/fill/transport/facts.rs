//! The plain facts from which a copy is planned. Nothing here does any I/O.

use std::path::{Path, PathBuf};

use longshore_messages::{Owner, Transport};

use super::{exec::TarFacts, tar::Placement};
use crate::{
    engine::{Mount, MountKind, Privilege, State},
    fill::rootfs::{NoAccess, WritableMounts},
};

/// Below this many entries, starting the image's tar takes longer than it saves.
const LARGE_TREE_ENTRIES: u64 = 4000;
const HEAVY_TREE_BYTES: u64 = 4 << 20;

#[derive(Clone, Debug)]
pub struct Facts {
    /// The job's `transport`.
    pub requested: Transport,
    /// Whether a directory is to replace what `dest` holds.
    pub replaces: bool,
    pub may_write_to_host: bool,
    pub owner: Owner,
    pub tree: TreeFacts,
    pub container: ContainerFacts,
    pub dest: Destination,
    pub tar: TarProbe,
    /// Where `direct` may write, or why it cannot be used.
    pub direct: Result<WritableMounts, NoAccess>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct TreeFacts {
    pub is_directory: bool,
    /// The number of files and directories.
    pub entries: u64,
    pub bytes: u64,
    pub has_symlinks: bool,
    pub has_hard_links: bool,
    pub has_read_only_directories: bool,
    /// How many levels above its top its symlinks lead, at most.
    pub links_climb: usize,
}

impl TreeFacts {
    pub fn is_large(self) -> bool {
        self.entries >= LARGE_TREE_ENTRIES
    }

    /// Whether writing it from inside could matter to a container that is near its limits.
    pub fn is_heavy(self) -> bool {
        self.is_large() || self.bytes >= HEAVY_TREE_BYTES
    }
}

#[derive(Clone, Copy, Debug)]
pub struct ContainerFacts {
    pub state: State,
    pub privilege: Privilege,
    /// Whether it may miss whatever the engine writes, as under gVisor.
    pub is_hidden: bool,
    /// Whether the engine's unpacker sees the mounts below the directory where it unpacks.
    pub do_uploads_cross_mounts: bool,
    /// Whether its limits leave room for several tars. It is asked only where it matters.
    pub has_headroom: bool,
    pub has_guest: bool,
}

/// What is known about the image's tar. Asking costs an exec, so it is done only when it matters.
#[derive(Clone, Debug)]
pub enum TarProbe {
    NotAsked,
    /// There is no tar that we can use. The text says what was found instead.
    Unusable(String),
    Found(TarFacts),
}

/// Where a source's `dest` really is.
#[derive(Clone, Debug)]
pub struct Destination {
    /// The path without symlinks.
    pub path: PathBuf,
    /// How many names at the end of `path` do not exist.
    pub missing_names: usize,
    /// Its mode, if it is a directory already.
    pub existing_mode: Option<u32>,
    /// The mount that it lies on.
    pub mount: Mount,
    /// The levels above it at which the engine can unpack, nearest first. Level 0 is `path`.
    pub upload_levels: Vec<usize>,
    pub mounts_below: Vec<MountBelow>,
    /// The system directories that exist where the tree has a directory, relative to `path`.
    pub system_directories: Vec<Vec<u8>>,
    /// The missing directories at, above or below `path` that are to be made for root.
    pub new_system_directories: Vec<PathBuf>,
    /// Whether a `.git` exists where the tree has one.
    pub has_repository: bool,
    /// Whether it holds nothing that `replace` would delete. It is asked only where that matters.
    pub is_known_empty: bool,
}

#[derive(Clone, Debug)]
pub struct MountBelow {
    /// Its path is relative to the destination.
    pub mount: Mount,
    pub is_file: bool,
    pub reach: Reach,
}

/// What the tree has at a mount point.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reach {
    Nothing,
    Directory,
    /// A file, or a symlink there or on the way there.
    Other,
}

impl Facts {
    /// Whether the plan will take `direct`.
    pub fn goes_direct(&self) -> bool {
        self.direct.is_ok() && matches!(self.requested, Transport::Auto | Transport::Direct)
    }

    /// Whether the container would miss what the engine writes at `dest` itself.
    pub fn is_dest_hidden(&self) -> bool {
        self.dest.mount.kind == MountKind::Tmpfs || self.container.is_hidden
    }

    /// Notes that `replace` has emptied the destination. It counts as new only if the engine can
    /// give it to the owner as it would a new one.
    pub fn note_replaced(&mut self) {
        if self.dest.is_plain_directory() && !self.is_dest_hidden() {
            self.dest.forget_content();
        }
        // One on a mount below it has been spared.
        self.dest.has_repository &= !self.dest.mounts_below.is_empty();
    }
}

impl Destination {
    pub fn is_new(&self) -> bool {
        self.existing_mode.is_none()
    }

    pub fn is_mount_point(&self) -> bool {
        self.path == Path::new(&self.mount.path)
    }

    /// Whether other containers may see some of what is written there.
    pub fn may_be_shared(&self) -> bool {
        self.mount.may_be_shared() || self.reached_mounts().any(|below| below.mount.may_be_shared())
    }

    /// Whether it is no mount point, and holds none.
    pub fn is_plain_directory(&self) -> bool {
        !self.is_mount_point() && self.mounts_below.is_empty()
    }

    /// Whether emptying spares this relative path: the top, a mount below it, or the way to one.
    pub fn is_spared(&self, relative: &Path) -> bool {
        let mut mounts = self.mounts_below.iter().map(|below| Path::new(&below.mount.path));
        relative.as_os_str().is_empty()
            || mounts.any(|mount| mount.starts_with(relative) || relative.starts_with(mount))
    }

    /// Whether a mount below it lies at this relative path, or below that.
    pub(super) fn leads_to_mount(&self, relative: &[u8]) -> bool {
        let relative = crate::source::tree::join(Path::new(""), relative);
        self.mounts_below.iter().any(|below| Path::new(&below.mount.path).starts_with(&relative))
    }

    /// From now on the destination counts as new, because it has been emptied.
    fn forget_content(&mut self) {
        self.existing_mode = None;
        self.system_directories.clear();
    }

    /// The job has made the destination itself, so it takes the `mode` of the tree's top.
    pub fn note_made(&mut self, mode: u32) {
        self.existing_mode = self.existing_mode.and(Some(mode));
    }

    /// The destination is a new volume in place of an overlay, so nothing in it is the system's.
    pub fn note_in_place_of_overlay(&mut self, mode: u32) {
        self.note_made(mode);
        self.system_directories.clear();
        self.new_system_directories.clear();
    }

    /// Whether `path` itself goes to the owner.
    pub(super) fn goes_to_owner(&self) -> bool {
        self.system_directories.is_empty() && !self.is_made_for_root(&self.path)
    }

    /// Whether a system directory exists at this relative path.
    pub(super) fn has_system_directory(&self, relative: &[u8]) -> bool {
        self.system_directories.iter().any(|each| each == relative)
    }

    pub(super) fn is_made_for_root(&self, path: &Path) -> bool {
        self.new_system_directories.iter().any(|each| each == path)
    }

    pub fn reached_mounts(&self) -> impl Iterator<Item = &MountBelow> {
        self.mounts_below.iter().filter(|below| below.reach != Reach::Nothing)
    }

    /// Unpacks in the deepest directory above `dest` that exists.
    pub(super) fn place_from_above(&self) -> Placement {
        self.place_from(self.missing_names.max(1))
    }

    /// Unpacks as deep as the engine allows, since some engines refuse to cross mounts. Docker
    /// refuses a symlink that leads out of the directory where it unpacks, so that directory must
    /// lie at least `links_climb` levels above `dest`. `None` if there is no such directory.
    pub(super) fn place_for_upload(&self, links_climb: usize) -> Option<Placement> {
        let depth = self.path.iter().count().saturating_sub(1);
        let least = self.missing_names.max(links_climb).clamp(1, depth.max(1));
        match self.upload_levels.iter().find(|&&levels| levels >= least) {
            Some(&levels) => Some(self.place_from(levels)),
            // This is the top of a volume, and nothing above it takes uploads. Docker ignores an
            // entry named `.`, but applies one named `/`.
            None => (!self.is_new() && links_climb == 0).then(|| self.place_at(&self.path, "/")),
        }
    }

    /// Unpacks in `dest` itself, or for a file in its parent. That directory must exist.
    pub(super) fn place_inside(&self, is_directory: bool) -> Placement {
        match (self.path.parent(), self.path.file_name()) {
            (Some(parent), Some(name)) if !is_directory => {
                self.place_at(parent, &format!("./{}", name.to_string_lossy()))
            }
            _ => self.place_at(&self.path, "."),
        }
    }

    fn place_from(&self, levels: usize) -> Placement {
        let directory = self.path.ancestors().nth(levels).unwrap_or(Path::new("/"));
        let name = |path: &Path| {
            format!("./{}", path.strip_prefix(directory).unwrap_or(path).to_string_lossy())
        };
        let mut parents: Vec<_> =
            self.path.ancestors().take(self.missing_names).skip(1).map(name).collect();
        parents.reverse();
        Placement { parents, ..self.place_at(directory, &name(&self.path)) }
    }

    fn place_at(&self, directory: &Path, dest: &str) -> Placement {
        Placement {
            // Container paths come from jobs and from the engine as UTF-8, so nothing is lost.
            directory: directory.to_string_lossy().into_owned(),
            parents: Vec::new(),
            dest: dest.to_owned(),
        }
    }
}
