//! Writes what a guest prints of a tree. Nothing that it says is trusted.
//!
//! Every entry is made from its parent's descriptor, and no symlink is followed. In a directory that
//! was there before, an entry has a temporary name until it is whole.

use std::{
    ffi::{OsStr, OsString},
    fs::{self, File},
    io::{self, Read},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self as unix, AtFlags, FileType, Mode, OFlags, Timespec, Timestamps},
    io::Errno,
};

use super::protocol::{self, Record};
use crate::{
    printable,
    source::{
        cache::remove_tree,
        tree::{self, Excludes, Limits, MAX_DEPTH, MAX_PATH_BYTES},
    },
};

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
const NEW_FILE: OFlags =
    OFlags::WRONLY.union(OFlags::CREATE).union(OFlags::EXCL).union(OFlags::CLOEXEC);
const MAX_RECORD_BYTES: u64 = 512;
const MAX_PLAIN_NAMES: usize = 100;

/// `path` in a sandbox, which `local` is to become a copy of.
pub struct Download {
    pub path: PathBuf,
    pub local: PathBuf,
    pub exclude: Vec<String>,
    pub limits: Limits,
}

#[derive(Debug, Default, serde::Serialize)]
pub struct Downloaded {
    pub files: u64,
    pub bytes: u64,
    /// Sockets, FIFOs and devices.
    pub skipped: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum DownloadError {
    #[error("cannot read {} in the sandbox: {}{}", printable::path(.0), .1, if .1.kind() == io::ErrorKind::PermissionDenied { "; try --user root, or --exclude it" } else { "" })]
    Unreadable(PathBuf, io::Error),
    #[error("{} changed while it was read; stop what writes to it, or --exclude it", printable::path(.0))]
    Changed(PathBuf),
    #[error("cannot write {}: {}", printable::path(.0), .1)]
    Unwritable(PathBuf, io::Error),
    #[error("{} is a symlink, which a download never follows; name the directory that it leads to", printable::path(.0))]
    Symlink(PathBuf),
    #[error("{} is neither a directory nor a regular file", printable::path(.0))]
    Special(PathBuf),
    #[error("the download is past {0}; raise that, or exclude some of it")]
    TooLarge(&'static str),
    #[error("the sandbox has sent something that is no whole tree")]
    Malformed,
}

/// The patterns that a guest can apply by comparing names. With a `!`, a later one may undo any.
pub(super) fn plain_names(mut exclude: Vec<String>) -> Vec<String> {
    let has_exception = exclude.iter().any(|pattern| pattern.starts_with('!'));
    exclude.retain(|pattern| {
        let name = pattern.strip_suffix('/').unwrap_or(pattern);
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        !has_exception && name.len() <= 255 && name.bytes().all(is_plain)
    });
    exclude.truncate(MAX_PLAIN_NAMES);
    exclude
}

struct Writer<'a, R> {
    download: &'a Download,
    excludes: Excludes,
    input: R,
    entries: u64,
    done: Downloaded,
}

/// A directory that is being filled.
struct Parent {
    handle: OwnedFd,
    /// Where it is for now.
    path: PathBuf,
    is_new: bool,
}

impl Download {
    pub fn write(&self, input: impl Read) -> Result<Downloaded, DownloadError> {
        let mut writer = Writer {
            download: self,
            excludes: Excludes::new(&self.exclude),
            input,
            entries: 0,
            done: Downloaded::default(),
        };
        let record = writer.record()?;
        let mut local = self.local.clone();
        match record.kind {
            Record::ENTER if local.components().collect::<PathBuf>().is_symlink() => {
                return Err(DownloadError::Symlink(local));
            }
            Record::FILE
                if local.symlink_metadata().is_ok_and(|it| it.is_dir())
                    || local.as_os_str().as_bytes().ends_with(b"/") =>
            {
                local.extend(self.path.file_name())
            }
            Record::SPECIAL => return Err(DownloadError::Special(self.path.clone())),
            Record::SYMLINK => return Err(DownloadError::Malformed),
            _ => {}
        }
        let opening = || {
            let local = std::path::absolute(&local)?;
            let (path, name) = match local.parent().zip(local.file_name()) {
                Some((path, name)) if record.kind != Record::ENTER || !local.is_dir() => {
                    (path.to_owned(), name.to_owned())
                }
                _ => (local, ".".into()),
            };
            fs::create_dir_all(&path)?;
            Ok((Parent { handle: File::open(&path)?.into(), path, is_new: false }, name))
        };
        let (parent, name) =
            opening().map_err(|error| DownloadError::Unwritable(local.clone(), error))?;
        writer.entry(&record, b"", Some((&parent, &name)))?;
        Ok(writer.done)
    }
}

impl<R: Read> Writer<'_, R> {
    fn record(&mut self) -> Result<Record, DownloadError> {
        let length = self.bytes(4)?.try_into().map_or(u32::MAX, u32::from_be_bytes);
        let length = Some(length.into()).filter(|length| *length <= MAX_RECORD_BYTES);
        protocol::parse(&self.bytes(length.ok_or(DownloadError::Malformed)?)?)
            .ok_or(DownloadError::Malformed)
    }

    fn bytes(&mut self, count: u64) -> Result<Vec<u8>, DownloadError> {
        let mut bytes = vec![0; count as usize];
        self.input.read_exact(&mut bytes).map_or(Err(DownloadError::Malformed), |()| Ok(bytes))
    }

    /// Without a `place`, the entry is only read. `relative` is its path from the top.
    fn entry(
        &mut self,
        record: &Record,
        relative: &[u8],
        place: Option<(&Parent, &OsStr)>,
    ) -> Result<(), DownloadError> {
        let unwritable = self.unwritable(relative);
        match (record.kind, place) {
            (Record::ENTER, None) => self.content_of(relative, None),
            (Record::ENTER, Some((parent, name))) => self.directory(record, relative, parent, name),
            (Record::FILE, None) => {
                self.copy(record.size.saturating_add(1), &mut io::sink()).map_err(unwritable)?
            }
            (Record::FILE, Some((parent, name))) => {
                self.done.files += 1;
                self.done.bytes = self.done.bytes.saturating_add(record.size);
                if self.done.bytes > self.download.limits.bytes {
                    return Err(DownloadError::TooLarge("--max-bytes"));
                }
                parent.make(name, &unwritable, |name| {
                    let created =
                        unix::openat(&parent.handle, name, NEW_FILE, Mode::RUSR | Mode::WUSR);
                    let mut file = File::from(created.map_err(|error| unwritable(error.into()))?);
                    self.copy(record.size, &mut file).map_err(&unwritable)??;
                    if self.bytes(1)? != [0] {
                        return Err(DownloadError::Changed(tree::join(
                            &self.download.path,
                            relative,
                        )));
                    }
                    stamp(&file, record, true).map_err(&unwritable)
                })
            }
            (Record::SYMLINK, _) if record.size <= MAX_PATH_BYTES as u64 => {
                let target = self.bytes(record.size)?;
                let Some((parent, name)) = place else { return Ok(()) };
                parent.make(name, &unwritable, |name| {
                    unix::symlinkat(target, &parent.handle, name)
                        .and_then(|()| {
                            unix::utimensat(
                                &parent.handle,
                                name,
                                &times(record),
                                AtFlags::SYMLINK_NOFOLLOW,
                            )
                        })
                        .map_err(|error| unwritable(error.into()))
                })
            }
            (Record::SPECIAL, _) => {
                self.done.skipped += u64::from(place.is_some());
                Ok(())
            }
            (Record::UNREADABLE_FILE | Record::UNREADABLE_DIRECTORY, None) => Ok(()),
            (Record::UNREADABLE_FILE | Record::UNREADABLE_DIRECTORY, _) => {
                Err(DownloadError::Unreadable(
                    tree::join(&self.download.path, relative),
                    io::Error::from_raw_os_error(record.mode.cast_signed()),
                ))
            }
            _ => Err(DownloadError::Malformed),
        }
    }

    fn directory(
        &mut self,
        record: &Record,
        relative: &[u8],
        parent: &Parent,
        name: &OsStr,
    ) -> Result<(), DownloadError> {
        let unwritable = self.unwritable(relative);
        let failed = |error: Errno| unwritable(error.into());
        let mut fill = |name: &OsStr, is_new| {
            let handle =
                unix::openat(&parent.handle, name, DIRECTORY, Mode::empty()).map_err(failed)?;
            let directory = Parent { handle, path: parent.path.join(name), is_new };
            self.content_of(relative, Some(&directory))?;
            // The caller's own directory keeps its mode.
            match stamp(&directory.handle, record, is_new || !relative.is_empty()) {
                Err(error) if !is_new && error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
                stamped => stamped.map_err(&unwritable),
            }
        };
        match parent.kind_of(name) {
            Some((FileType::Directory, mode)) => {
                if !relative.is_empty() && !mode.contains(Mode::RWXU) {
                    unix::chmodat(&parent.handle, name, mode | Mode::RWXU, AtFlags::empty())
                        .map_err(failed)?;
                }
                fill(name, false)
            }
            Some(_) if relative.is_empty() => Err(failed(Errno::NOTDIR)),
            _ => parent.make(name, &unwritable, |name| {
                unix::mkdirat(&parent.handle, name, Mode::RWXU).map_err(failed)?;
                fill(name, true)
            }),
        }
    }

    fn content_of(
        &mut self,
        relative: &[u8],
        directory: Option<&Parent>,
    ) -> Result<(), DownloadError> {
        loop {
            let record = self.record()?;
            let name = &record.name.0[..];
            self.entries += u64::from(record.kind != Record::LEAVE);
            if record.kind == Record::LEAVE {
                return Ok(());
            } else if !tree::is_name(name) {
                return Err(DownloadError::Malformed);
            } else if self.entries > self.download.limits.files {
                return Err(DownloadError::TooLarge("--max-files"));
            }
            let path =
                if relative.is_empty() { name.to_vec() } else { [relative, b"/", name].concat() };
            if path.iter().filter(|byte| **byte == b'/').count() >= MAX_DEPTH {
                return Err(DownloadError::Unwritable(
                    tree::join(&self.download.local, &path),
                    Errno::NAMETOOLONG.into(),
                ));
            }
            let is_directory = [Record::ENTER, Record::UNREADABLE_DIRECTORY].contains(&record.kind);
            let directory = directory.filter(|_| !self.excludes.matches(&path, is_directory));
            self.entry(&record, &path, directory.zip(Some(OsStr::from_bytes(name))))?;
        }
    }

    /// The outer error is the output's.
    fn copy(
        &mut self,
        size: u64,
        output: &mut impl io::Write,
    ) -> io::Result<Result<(), DownloadError>> {
        let copied = io::copy(&mut (&mut self.input).take(size), output)?;
        Ok(if copied == size { Ok(()) } else { Err(DownloadError::Malformed) })
    }

    fn unwritable(&self, relative: &[u8]) -> impl Fn(io::Error) -> DownloadError + use<R> {
        let path = tree::join(&self.download.local, relative);
        move |error| DownloadError::Unwritable(path.clone(), error)
    }
}

impl Parent {
    fn kind_of(&self, name: &OsStr) -> Option<(FileType, Mode)> {
        let found = unix::statat(&self.handle, name, AtFlags::SYMLINK_NOFOLLOW).ok()?;
        Some((FileType::from_raw_mode(found.st_mode), Mode::from_raw_mode(found.st_mode)))
    }

    /// The entry that `create` makes replaces anything but a directory that has content.
    fn make(
        &self,
        name: &OsStr,
        unwritable: impl Fn(io::Error) -> DownloadError,
        create: impl FnOnce(&OsStr) -> Result<(), DownloadError>,
    ) -> Result<(), DownloadError> {
        if self.is_new {
            return create(name);
        }
        let partial = OsString::from(format!(".longshore-{}.part", uuid::Uuid::new_v4().simple()));
        let rename = || unix::renameat(&self.handle, &partial, &self.handle, name);
        let replace = |flags| unix::unlinkat(&self.handle, name, flags).and_then(|()| rename());
        let made = create(&partial).and_then(|()| {
            match rename() {
                Err(Errno::NOTDIR) => replace(AtFlags::empty()),
                Err(Errno::ISDIR) => replace(AtFlags::REMOVEDIR),
                renamed => renamed,
            }
            .map_err(|error| unwritable(error.into()))
        });
        if made.is_err() && unix::unlinkat(&self.handle, &partial, AtFlags::empty()).is_err() {
            let _ = remove_tree(&self.path.join(Path::new(&partial)));
        }
        made
    }
}

fn times(record: &Record) -> Timestamps {
    let nanoseconds = record.mtime.cast_signed();
    let time = Timespec {
        tv_sec: nanoseconds.div_euclid(1_000_000_000),
        tv_nsec: nanoseconds.rem_euclid(1_000_000_000) as _,
    };
    Timestamps { last_access: time, last_modification: time }
}

fn stamp(entry: &impl std::os::fd::AsFd, record: &Record, sets_mode: bool) -> io::Result<()> {
    if sets_mode {
        unix::fchmod(entry, Mode::from_raw_mode((record.mode & 0o1777) as _))?;
    }
    Ok(unix::futimens(entry, &times(record))?)
}
