//! A repository under a source root. It is as untrusted as any tree, so git never runs in it.
//! Git reads it through a view: a repository of ours that borrows its objects and its refs.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use super::{
    Fault,
    layout::{self, Config},
};
use crate::{
    printable,
    source::{
        origin::path,
        tree::{self, Roots, TreeError},
    },
};

const MAX_FILE_BYTES: u64 = 1 << 20;
/// Git follows alternates five levels deep. This bounds them in all, since they can branch.
const MAX_OBJECT_DIRECTORIES: usize = 32;

pub(super) struct LocalRepository<'a> {
    roots: &'a Roots,
    /// This holds `HEAD`. A linked worktree has one of its own.
    git_dir: PathBuf,
    /// This holds the objects and the other refs.
    pub common_dir: PathBuf,
}

impl<'a> LocalRepository<'a> {
    /// `path` is the top of a work tree, or a bare repository.
    pub fn find(roots: &'a Roots, path: &Path) -> Result<Self, Fault> {
        let top = path::resolve(roots, path)?;
        let dot_git = top.join(".git");
        let git_dir = match roots.read(&dot_git, MAX_FILE_BYTES)? {
            Some(text) => {
                let target = text.strip_prefix(b"gitdir:").ok_or(Fault::NotRepository)?;
                follow(roots, &tree::join(&top, target.trim_ascii()))?
            }
            None if dot_git.symlink_metadata().is_ok() => follow(roots, &dot_git)?,
            None => top,
        };
        let common_dir = match roots.read(&git_dir.join("commondir"), MAX_FILE_BYTES)? {
            Some(target) => follow(roots, &tree::join(&git_dir, target.trim_ascii()))?,
            None => git_dir.clone(),
        };
        Ok(Self { roots, git_dir, common_dir })
    }

    /// Makes the view at `view`. It is laid out as a linked worktree, which suits every kind.
    pub fn make_view(&self, view: &Path) -> Result<(), Fault> {
        let head = self.roots.read(&self.git_dir.join("HEAD"), MAX_FILE_BYTES)?;
        let (Some(head), true) = (head, self.common_dir.join("objects").exists()) else {
            return Err(Fault::NotRepository);
        };
        let common = view.with_file_name("common");
        layout::init(&common, &self.config()?, Some(&self.objects()?))?;
        fs::remove_dir_all(common.join("refs"))?;
        for name in ["refs", "packed-refs", "reftable", "shallow"] {
            self.lend(&self.common_dir.join(name), &common.join(name))?;
        }
        fs::create_dir_all(common.join("refs"))?;
        fs::write(common.join("HEAD"), &head)?;
        fs::create_dir(view)?;
        fs::write(view.join("HEAD"), head)?;
        fs::write(view.join("commondir"), "../common\n")?;
        self.lend(&self.git_dir.join("reftable"), &view.join("reftable"))
    }

    /// Of its config, only the two settings that say how to read its files are taken.
    fn config(&self) -> Result<Config, Fault> {
        let mut extensions = Vec::new();
        for (key, value) in [("objectFormat", "sha256"), ("refStorage", "reftable")] {
            let found = self.setting(&format!("extensions.{key}"))?;
            extensions.extend(found.filter(|found| found == value).map(|_| (key, value)));
        }
        Ok(Config::with_extensions(extensions))
    }

    /// A setting of its own config file, whose includes are not followed.
    pub fn setting(&self, key: &str) -> Result<Option<String>, Fault> {
        let text = self.roots.read(&self.common_dir.join("config"), MAX_FILE_BYTES)?;
        let (text, metadata) = (text.unwrap_or_default(), gix_config::file::Metadata::api());
        let file = gix_config::File::from_bytes_no_includes(&text, metadata, Default::default());
        Ok(file.ok().and_then(|file| Some(file.string(key)?.to_string())))
    }

    /// Its object directory, once that and all its alternates are known to lie within the roots.
    fn objects(&self) -> Result<PathBuf, Fault> {
        let mut directories = vec![self.checked(&self.common_dir.join("objects"))?];
        let mut next = 0;
        while let Some(directory) = directories.get(next).cloned() {
            let listed = self.roots.read(&directory.join("info/alternates"), MAX_FILE_BYTES)?;
            let listed = listed.unwrap_or_default();
            for line in listed.split(|&byte| byte == b'\n') {
                if line.is_empty() || line.starts_with(b"#") {
                    continue;
                }
                // Git unquotes such a line, and would then read somewhere that we have not checked.
                if line.starts_with(b"\"") || directories.len() >= MAX_OBJECT_DIRECTORIES {
                    return Err(Fault::Failed(
                        "its alternates are quoted or too many; repack it".into(),
                    ));
                }
                let path = tree::join(&directory, line);
                // Some versions of git resolve `..` before they resolve symlinks.
                let spellings = [self.checked(&without_dots(&path))?, self.checked(&path)?];
                for found in spellings {
                    directories.extend((!directories.contains(&found)).then_some(found));
                }
            }
            next += 1;
        }
        Ok(directories.swap_remove(0))
    }

    fn lend(&self, own: &Path, in_view: &Path) -> Result<(), Fault> {
        if own.symlink_metadata().is_ok() {
            symlink(self.checked(own)?, in_view)?;
        }
        Ok(())
    }

    /// The real path, if it lies within the roots, and so does all that symlinks below it lead to.
    fn checked(&self, path: &Path) -> Result<PathBuf, Fault> {
        let real_path = follow(self.roots, path)?;
        let (mut pending, mut linked) = (vec![real_path.clone()], Vec::new());
        while let Some(directory) = pending.pop() {
            let unreadable = |error| TreeError::unreadable(&directory, error);
            let listing = match fs::read_dir(&directory) {
                Err(error) if tree::is_missing(&error) => continue,
                listing => listing.map_err(unreadable)?,
            };
            for entry in listing {
                let entry = entry.map_err(unreadable)?;
                match entry.file_type() {
                    Ok(kind) if kind.is_dir() => pending.push(entry.path()),
                    Ok(kind) if kind.is_symlink() => {
                        let target = follow(self.roots, &entry.path())?;
                        if !linked.contains(&target) {
                            linked.push(target.clone());
                            pending.push(target);
                        }
                    }
                    _ => {}
                }
            }
        }
        Ok(real_path)
    }
}

/// Resolves a path that the repository has named.
fn follow(roots: &Roots, path: &Path) -> Result<PathBuf, Fault> {
    let link = || format!("keeps data in {}", printable::path(path));
    match path::resolve(roots, path).map_err(|fault| fault.behind(link()))? {
        // Git reads its alternates line by line, and would take the rest for a path of its own.
        real_path if real_path.as_os_str().as_encoded_bytes().contains(&b'\n') => {
            Err(Fault::Failed("its real path has a line break; rename it".to_owned()))
        }
        real_path => Ok(real_path),
    }
}

/// Resolves `.` and `..` by the names alone.
pub(super) fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        match part {
            std::path::Component::ParentDir => _ = plain.pop(),
            name => plain.push(name),
        }
    }
    plain
}
