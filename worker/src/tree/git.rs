//! Git repositories in a tree: where their data lies, and whether it travels with them.

use std::{
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use super::{
    Roots, Tree, TreeError, climb,
    git_config::Config,
    git_index::Tracked,
    join,
    patterns::{Case, Patterns},
};

pub(super) const MAX_RULES_BYTES: u64 = 1 << 20;
const MAX_POINTER_BYTES: u64 = 64 << 10;

pub(super) struct Repository {
    git_dir: PathBuf,
    pub case: Case,
    pub is_sparse: bool,
    /// The rules of `core.excludesFile`, and then those of `info/exclude`, which win over them.
    pub excludes: Patterns,
    /// A file with rules or settings that could not be applied.
    pub unread: Option<PathBuf>,
    /// The index is read when the first entry is ignored, which in many trees is never.
    tracked: Option<Tracked>,
}

impl Repository {
    /// The repository whose work tree begins at `directory`.
    pub fn at(directory: &Path, roots: &Roots) -> Result<Option<Self>, TreeError> {
        let git_dir = match git_dir(directory, roots) {
            Some(git_dir) => git_dir,
            // Of a repository outside the roots we learn only that it is there.
            None if roots.exclude(&directory.join(".git")) && directory.join(".git").exists() => {
                directory.join(".git")
            }
            None => return Ok(None),
        };
        // A linked worktree shares its config and `info` with its main repository.
        let common = pointer(&git_dir.join("commondir"), roots).unwrap_or_default();
        let common_dir = join(&git_dir, common.trim_ascii());
        let config = Config::read(&git_dir, &common_dir, roots)?;
        let (mut rules, mut unread) = (Vec::new(), config.unread);
        let excludes_file = config.excludes_file.map(|file| directory.join(file));
        for file in excludes_file.into_iter().chain([common_dir.join("info/exclude")]) {
            if roots.exclude(&file) && file != Path::new("/dev/null") {
                unread.get_or_insert_with(|| file.clone());
            }
            rules.push(Patterns::parse(&roots.read(&file, MAX_RULES_BYTES)?.unwrap_or_default()));
        }
        let case = if config.ignores_case { Case::Fold } else { Case::Sensitive };
        Ok(Some(Self {
            git_dir,
            case,
            is_sparse: config.is_sparse,
            excludes: Patterns::concat(rules),
            unread,
            tracked: None,
        }))
    }

    /// Whether `path` is tracked, or is a directory that holds something tracked.
    pub fn tracks(&mut self, path: &[u8], roots: &Roots) -> Result<bool, TreeError> {
        let tracked = match &mut self.tracked {
            Some(tracked) => tracked,
            unread => unread.insert(Tracked::read(&self.git_dir, roots, self.case == Case::Fold)?),
        };
        Ok(tracked.contains(path))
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
