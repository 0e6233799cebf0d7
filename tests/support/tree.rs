//! Source trees in temporary directories.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;

use crate::{Listing, Run};

pub struct Tree(TempDir);

impl Tree {
    pub fn empty() -> Self {
        Self::within(&std::env::temp_dir())
    }

    pub fn within(parent: &Path) -> Self {
        let tree = Self(tempfile::Builder::new().prefix("longshore-").tempdir_in(parent).unwrap());
        tree.chmod("", 0o755);
        tree
    }

    pub fn small() -> Self {
        let tree = Self::empty();
        tree.file("README.md", "hello\n")
            .file("src/main.rs", "fn main() {}\n")
            .file(".hidden", "dot\n");
        tree
    }

    /// Far more than the buffers between a worker and the engine hold.
    pub fn bulky() -> Self {
        let tree = Self::small();
        tree.hole("bulk", 32 << 20);
        tree
    }

    /// Enough files for `auto` to take `exec`.
    pub fn large() -> Self {
        let tree = Self::empty();
        for index in 0..4000 {
            tree.file(format!("{}/{index}", index % 40), "");
        }
        tree
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// A path in the tree, whose parents exist.
    pub fn place(&self, name: impl AsRef<Path>) -> PathBuf {
        let path = self.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    pub fn file(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) -> &Self {
        fs::write(self.place(name), content).unwrap();
        self
    }

    /// A file that is one hole.
    pub fn hole(&self, name: impl AsRef<Path>, size: u64) -> &Self {
        File::create(self.place(name)).unwrap().set_len(size).unwrap();
        self
    }

    pub fn directory(&self, name: impl AsRef<Path>) -> &Self {
        fs::create_dir_all(self.place(name)).unwrap();
        self
    }

    pub fn symlink(&self, name: impl AsRef<Path>, target: impl AsRef<Path>) -> &Self {
        symlink(target, self.place(name)).unwrap();
        self
    }

    pub fn hard_link(&self, name: impl AsRef<Path>, original: impl AsRef<Path>) -> &Self {
        fs::hard_link(self.path().join(original), self.place(name)).unwrap();
        self
    }

    pub fn chmod(&self, name: impl AsRef<Path>, mode: u32) -> &Self {
        fs::set_permissions(self.path().join(name), Permissions::from_mode(mode)).unwrap();
        self
    }

    /// Runs a script in the tree, with git set apart from the user's settings.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let git = "git() { command git -c user.name=test -c user.email=test@example.invalid -c protocol.file.allow=always -c core.excludesFile= \"$@\"; }";
        let mut shell = Command::new("sh");
        shell
            .args(["-ec", &format!("{git}\n{script}")])
            .current_dir(self.path())
            .env("GIT_CONFIG_GLOBAL", "/dev/null");
        shell.run().ok().to_owned()
    }

    #[track_caller]
    pub fn sha256(&self, name: &str) -> String {
        self.sh(&format!("sha256sum '{name}'"))[..64].to_owned()
    }

    pub fn expected(&self, uid: u64, gid: u64) -> Listing {
        Listing::expected(self.path(), (uid, gid))
    }
}

impl AsRef<Path> for Tree {
    fn as_ref(&self) -> &Path {
        self.path()
    }
}

/// Only root could delete what a test has made unreadable.
impl Drop for Tree {
    fn drop(&mut self) {
        if !rustix::process::geteuid().is_root() {
            Command::new("chmod").args(["-R", "u+rwx"]).arg(self.path()).run();
        }
    }
}
