//! When each base was last used. A volume's labels cannot change, so this is the mtime of an
//! empty file. It decides only the order of eviction, so a failure here is no error.

use std::{
    fs::{self, File},
    os::unix::fs::DirBuilderExt,
    path::PathBuf,
    time::SystemTime,
};

pub(super) struct LastUse {
    directory: PathBuf,
}

impl LastUse {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory }
    }

    pub fn note(&self, marker: &str) {
        let _ = fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.directory);
        let file = File::create(self.directory.join(marker));
        let _ = file.and_then(|file| file.set_modified(SystemTime::now()));
    }

    pub fn of(&self, marker: &str) -> Option<SystemTime> {
        fs::metadata(self.directory.join(marker)).and_then(|file| file.modified()).ok()
    }

    pub fn markers(&self) -> Vec<String> {
        let files = fs::read_dir(&self.directory).into_iter().flatten().flatten();
        files.map(|file| file.file_name().to_string_lossy().into_owned()).collect()
    }

    pub fn forget(&self, marker: &str) {
        let _ = fs::remove_file(self.directory.join(marker));
    }
}
