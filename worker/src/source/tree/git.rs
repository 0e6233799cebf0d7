//! Git repositories in a tree: where their data lies, and whether it travels with them.

use std::{
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use super::{
    Roots, Tree, TreeError, climb,
    git_config::Config,
    git_index::Tracked,
    is_missing, join,
    patterns::{Case, Patterns},
};

pub(super) const MAX_RULES_BYTES: u64 = 1 << 20;
pub(super) const MAX_POINTER_BYTES: u64 = 64 << 10;
const ALTERNATES: &[u8] = b"/objects/info/alternates";

/// A file's rules, or why they are not known. That fails a job only where they would decide.
pub(super) type RuleFile = Result<Patterns, TreeError>;

pub(super) struct Repository {
    /// Where its files may be read.
    pub reach: Roots,
    pub case: Case,
    pub info_exclude: Patterns,
    /// Its own `core.excludesFile`, which takes the place of the global one.
    pub excludes_file: Option<RuleFile>,
    pub tracked: Tracked,
}

impl Repository {
    /// The repository whose work tree begins at `work_tree`, which is in the tree or above it.
    pub fn at(work_tree: &Path, tree: &Tree) -> Result<Option<Self>, TreeError> {
        // A repository that holds a root was not chosen by any job, so its own files are read too.
        let mut reach = tree.roots.and(work_tree.to_owned());
        let Some(git_dir) = git_dir(work_tree, &reach)? else { return Ok(None) };
        if !tree.stands_alone
            && reach.exclude(&git_dir)
            && let Some(data) = data_that_belongs_to(work_tree, &git_dir)
        {
            reach = reach.and(data);
        }
        // A linked worktree shares its config and `info` with its main repository.
        let common = reach.read(&git_dir.join("commondir"), MAX_POINTER_BYTES)?;
        let common_dir = join(&git_dir, common.unwrap_or_default().trim_ascii());
        let info_exclude = read_rules(&common_dir.join("info/exclude"), &reach)?;
        let (config, excludes_file) = match Config::read(&git_dir, &common_dir, &reach) {
            Ok(config) => {
                let file = config.excludes_file.as_ref().map(|file| work_tree.join(file));
                (config, file.map(|file| read_rules(&file, &reach)))
            }
            Err(error) => (Config::default(), Some(Err(error))),
        };
        Ok(Some(Self {
            tracked: Tracked::read(&git_dir, &reach, config.ignores_case)?,
            reach,
            case: if config.ignores_case { Case::Fold } else { Case::Sensitive },
            info_exclude,
            excludes_file,
        }))
    }
}

pub(super) fn read_rules(file: &Path, reach: &Roots) -> RuleFile {
    Ok(Patterns::parse(&reach.read_rules(file, MAX_RULES_BYTES)?.unwrap_or_default()))
}

fn git_dir(work_tree: &Path, reach: &Roots) -> Result<Option<PathBuf>, TreeError> {
    let dot_git = work_tree.join(".git");
    if let Some(text) = reach.read(&dot_git, MAX_POINTER_BYTES)? {
        return Ok(text.strip_prefix(b"gitdir:").map(|path| join(work_tree, path.trim_ascii())));
    }
    let has_no_head = reach.resolve(&dot_git.join("HEAD")).is_err_and(|error| is_missing(&error));
    Ok((!has_no_head).then_some(dot_git))
}

/// A tree is not trusted, and its `.git` may point anywhere. So it is followed out of the roots
/// only to the data of a submodule in a repository above, or to a repository that lists this worktree.
fn data_that_belongs_to(work_tree: &Path, git_dir: &Path) -> Option<PathBuf> {
    let git_dir = git_dir.canonicalize().ok()?;
    if work_tree.ancestors().skip(1).any(|above| git_dir.starts_with(above.join(".git/modules"))) {
        return Some(git_dir);
    }
    let common_dir = git_dir.parent().filter(|parent| parent.ends_with("worktrees"))?.parent()?;
    let way_back = pointer(&git_dir.join("gitdir"), &Roots::only(git_dir.clone()))?;
    let listed = join(&git_dir, way_back.trim_ascii()).canonicalize().ok()?;
    (listed == work_tree.join(".git")).then(|| common_dir.to_owned())
}

/// One of the small files in which git names other directories.
fn pointer(path: &Path, roots: &Roots) -> Option<Vec<u8>> {
    roots.read(path, MAX_POINTER_BYTES).ok().flatten()
}

/// Whether the `.git` at `path` needs data that the copy will not have: it belongs to a linked
/// worktree, to a submodule without its parent, or to a shared clone.
pub(super) fn depends_on_outside(tree: &Tree, path: &[u8]) -> bool {
    if let Ok(target) = join(&tree.real_path, path).read_link() {
        return leaves_tree(depth_of(path), target.as_os_str().as_bytes());
    }
    [path, &[path, ALTERNATES].concat()].into_iter().any(|path| {
        pointer(&join(&tree.real_path, path), &tree.roots)
            .is_some_and(|text| points_outside(path, &text))
    })
}

pub(super) fn is_dot_git(path: &[u8]) -> bool {
    path == b".git" || path.ends_with(b"/.git")
}

/// If the file at `path` names other directories for a repository, that repository's `.git`.
pub(super) fn dot_git_of_pointer(path: &[u8]) -> Option<&[u8]> {
    Some(path.strip_suffix(ALTERNATES).unwrap_or(path)).filter(|path| is_dot_git(path))
}

/// For such a file, which has this `text`.
pub(super) fn points_outside(path: &[u8], text: &[u8]) -> bool {
    if is_dot_git(path) {
        return text
            .strip_prefix(b"gitdir:")
            .is_some_and(|to| leaves_tree(depth_of(path), to.trim_ascii()));
    }
    // An alternate begins at `objects`.
    text.split(|&byte| byte == b'\n').any(|line| leaves_tree(depth_of(path) - 1, line))
}

fn depth_of(path: &[u8]) -> usize {
    path.iter().filter(|&&byte| byte == b'/').count()
}

/// An absolute path counts as leaving, since the tree lies elsewhere in the container.
pub(super) fn leaves_tree(depth: usize, target: &[u8]) -> bool {
    target.starts_with(b"/") || climb(depth, target) > 0
}
