//! Git repositories in a tree: where their data lies, and whether it travels with them.

use std::{
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use super::{Roots, Tree, TreeError, climb, git_index::Tracked, join, patterns::Patterns};

pub(super) const MAX_RULES_BYTES: u64 = 1 << 20;
const MAX_POINTER_BYTES: u64 = 64 << 10;

pub(super) struct Repository {
    git_dir: PathBuf,
    /// The path within the repository at which the walk met it, ending in `/` unless empty.
    prefix: Vec<u8>,
    pub info_exclude: Patterns,
    /// Read when the first entry is ignored, which in many trees is never.
    tracked: Option<Tracked>,
}

impl Repository {
    /// The repository whose work tree begins at `directory`.
    pub fn at(directory: &Path, roots: &Roots) -> Result<Option<Self>, TreeError> {
        let Some(git_dir) = git_dir(directory, roots) else { return Ok(None) };
        // A linked worktree shares `info` with its main repository.
        let common = pointer(&git_dir.join("commondir"), roots).unwrap_or_default();
        let rules = roots
            .read(&join(&git_dir, common.trim_ascii()).join("info/exclude"), MAX_RULES_BYTES)?;
        let info_exclude = Patterns::parse(&rules.unwrap_or_default());
        Ok(Some(Self { git_dir, prefix: Vec::new(), info_exclude, tracked: None }))
    }

    /// The repository that `directory` is a part of. It says what is tracked, but lends no rules.
    pub fn above(directory: &Path, roots: &Roots) -> Option<Self> {
        directory.ancestors().skip(1).take_while(|above| roots.contain(above)).find_map(|above| {
            let git_dir = git_dir(above, roots)?;
            let prefix =
                [directory.strip_prefix(above).ok()?.as_os_str().as_bytes(), b"/"].concat();
            Some(Self { git_dir, prefix, info_exclude: Patterns::default(), tracked: None })
        })
    }

    /// Whether `path` is tracked, or is a directory that holds something tracked.
    pub fn tracks(&mut self, path: &[u8], roots: &Roots) -> Result<bool, TreeError> {
        let tracked = match &mut self.tracked {
            Some(tracked) => tracked,
            unread => unread.insert(Tracked::read(&self.git_dir, roots)?),
        };
        Ok(tracked.contains(&[&self.prefix, path].concat()))
    }
}

fn git_dir(work_tree: &Path, roots: &Roots) -> Option<PathBuf> {
    let dot_git = work_tree.join(".git");
    match pointer(&dot_git, roots) {
        Some(text) => Some(join(work_tree, text.strip_prefix(b"gitdir:")?.trim_ascii())),
        None => matches!(roots.resolve(&dot_git.join("HEAD")), Ok(Some(_))).then_some(dot_git),
    }
}

/// One of the small files in which git names other directories.
fn pointer(path: &Path, roots: &Roots) -> Option<Vec<u8>> {
    roots.read(path, MAX_POINTER_BYTES).ok().flatten()
}

/// Whether the `.git` at `path` needs data that the copy will not have: it belongs to a linked
/// worktree, to a submodule without its parent, or to a shared clone.
pub(super) fn depends_on_outside(tree: &Tree, path: &[u8]) -> bool {
    let dot_git = join(&tree.real_path, path);
    let depth = path.iter().filter(|&&byte| byte == b'/').count();
    if let Ok(target) = dot_git.read_link() {
        return leaves_tree(depth, target.as_os_str().as_bytes());
    }
    if let Some(text) = pointer(&dot_git, &tree.roots) {
        return text.strip_prefix(b"gitdir:").is_some_and(|to| leaves_tree(depth, to.trim_ascii()));
    }
    let alternates = pointer(&dot_git.join("objects/info/alternates"), &tree.roots);
    let alternates = alternates.unwrap_or_default();
    alternates.split(|&byte| byte == b'\n').any(|line| leaves_tree(depth + 2, line))
}

/// An absolute path counts as leaving, since the tree lies elsewhere in the container.
fn leaves_tree(depth: usize, target: &[u8]) -> bool {
    target.starts_with(b"/") || climb(depth, target) > 0
}
