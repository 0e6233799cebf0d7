//! A tree's entries, from the host or from a container, in a form that can be compared.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs::{self, File},
    hash::{DefaultHasher, Hasher},
    io::Read,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use tar::EntryType;

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Directory,
    /// `first_name` is the least of the file's names, so hard links show.
    File {
        content_hash: u64,
        first_name: PathBuf,
    },
    Symlink(std::ffi::OsString),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub kind: Kind,
    pub mode: u32,
    pub mtime: i64,
    pub owner: (u64, u64),
}

/// The top directory's path is empty.
#[derive(Clone, Debug, Default)]
pub struct Listing(pub BTreeMap<PathBuf, Entry>);

fn hash(mut content: impl Read) -> u64 {
    let (mut hasher, mut buffer) = (DefaultHasher::new(), [0; 16 << 10]);
    while let read @ 1.. = content.read(&mut buffer).unwrap() {
        hasher.write(&buffer[..read]);
    }
    hasher.finish()
}

impl Listing {
    /// What should arrive of a directory on the host, for this owner.
    pub fn expected(top: &Path, owner: (u64, u64)) -> Self {
        let (mut listing, mut pending) = (Self::default(), vec![PathBuf::new()]);
        while let Some(path) = pending.pop() {
            let on_host = top.join(&path);
            let metadata = on_host.symlink_metadata().unwrap();
            let (kind, mode) = if metadata.is_dir() {
                pending.extend(
                    fs::read_dir(&on_host)
                        .unwrap()
                        .map(|entry| path.join(entry.unwrap().file_name())),
                );
                (Kind::Directory, metadata.mode() & 0o7777)
            } else if metadata.is_symlink() {
                (Kind::Symlink(on_host.read_link().unwrap().into()), 0o777)
            } else if metadata.is_file() {
                let (content_hash, first_name) =
                    (hash(File::open(&on_host).unwrap()), metadata.ino().to_string().into());
                (Kind::File { content_hash, first_name }, metadata.mode() & 0o1777)
            } else {
                continue;
            };
            listing.0.insert(
                path,
                Entry { kind, mode, mtime: metadata.mtime().clamp(0, 0o77_777_777_777), owner },
            );
        }
        listing.with_least_names()
    }

    /// The archive's entries all lie below its first.
    pub fn of_archive(archive: impl Read) -> Self {
        let mut listing = Self::default();
        let relative = |path: &Path| path.components().skip(1).collect::<PathBuf>();
        for entry in tar::Archive::new(archive).entries().unwrap() {
            let mut entry = entry.unwrap();
            let (path, header) = (relative(&entry.path().unwrap()), entry.header().clone());
            let target = entry.link_name().unwrap().unwrap_or_default().into_owned();
            let kind = match header.entry_type() {
                EntryType::Directory => Kind::Directory,
                EntryType::Symlink => Kind::Symlink(target.into()),
                EntryType::Link => listing.0[&relative(&target)].kind.clone(),
                EntryType::Regular => {
                    Kind::File { content_hash: hash(&mut entry), first_name: path.clone() }
                }
                other => panic!("{} arrived as {other:?}", path.display()),
            };
            let (mode, mtime) =
                (header.mode().unwrap() & 0o7777, header.mtime().unwrap().cast_signed());
            listing.0.insert(
                path,
                Entry { kind, mode, mtime, owner: (header.uid().unwrap(), header.gid().unwrap()) },
            );
        }
        listing.with_least_names()
    }

    fn with_least_names(mut self) -> Self {
        let mut least = HashMap::new();
        for (path, entry) in &mut self.0 {
            if let Kind::File { first_name, .. } = &mut entry.kind {
                *first_name = least.entry(first_name.clone()).or_insert(path).to_path_buf();
            }
        }
        self
    }

    pub fn changed(mut self, change: impl Fn(&mut Entry)) -> Self {
        self.0.values_mut().for_each(change);
        self
    }

    /// Everything that is not a directory.
    pub fn file_names(&self) -> BTreeSet<String> {
        let files = self.0.iter().filter(|(_, entry)| entry.kind != Kind::Directory);
        files.map(|(path, _)| path.to_string_lossy().into_owned()).collect()
    }

    pub fn differences(&self, expected: &Self) -> Vec<String> {
        let paths: BTreeSet<_> = self.0.keys().chain(expected.0.keys()).collect();
        let differing = paths.into_iter().filter(|path| self.0.get(*path) != expected.0.get(*path));
        differing
            .map(|path| {
                format!(
                    "{path:?}:\n  found    {:?}\n  expected {:?}",
                    self.0.get(path),
                    expected.0.get(path)
                )
            })
            .collect()
    }

    #[track_caller]
    pub fn assert_is(&self, expected: &Self) {
        let differences = self.differences(expected);
        assert!(
            differences.is_empty(),
            "{} differ:\n{}",
            differences.len(),
            differences[..differences.len().min(8)].join("\n")
        );
    }
}
