//! Unpacks the tar that a worker makes: GNU format, each directory before its content.
//!
//! It may run as root while another user moves things about. So it follows no symlink, goes on from
//! open directories, and writes only to files that it has just made.

use std::{
    ffi::OsStr,
    fs::{self, DirBuilder, File, Permissions},
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    os::{
        fd::AsRawFd,
        unix::{
            self,
            ffi::OsStrExt,
            fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt},
        },
    },
    path::{Component, Path, PathBuf},
    time::{Duration, SystemTime},
};

use crate::{
    protocol::{CHUNK_BYTES, UNMAPPED_OWNER},
    sys::{self, O_DIRECTORY, O_NOFOLLOW, O_PATH},
};

const BLOCK_BYTES: usize = 512;
const OWNER_ACCESS: u32 = 0o700;

struct Entry {
    path: PathBuf,
    kind: u8,
    mode: u32,
    owner: (u32, u32),
    size: u64,
    mtime: u64,
    target: PathBuf,
}

/// A directory on the way to the present entry.
struct Level {
    handle: File,
    /// What it gets once it is filled.
    entry: Option<Entry>,
    name: PathBuf,
}

/// The first line of its output is the number of entries, or `failed`. Then comes a path: where it
/// failed, or else a directory that was there already and that this user cannot take over.
pub fn run(directory: &Path) -> io::Result<()> {
    sys::umask(0);
    let mut unpacker = Unpacker { levels: Vec::new(), at: PathBuf::new(), kept: None };
    let done = unpacker.unpack(directory, &mut BufReader::with_capacity(CHUNK_BYTES, io::stdin()));
    let (line, path) = match &done {
        Ok(count) => (count.to_string(), unpacker.kept),
        Err(_) => ("failed".to_owned(), Some(unpacker.at)),
    };
    let path = path.map(|path| directory.join(path)).unwrap_or_default();
    io::stdout().write_all(&[line.as_bytes(), b"\n", path.as_os_str().as_bytes()].concat())?;
    io::stdout().flush().and(done.map(drop))
}

struct Unpacker {
    levels: Vec<Level>,
    at: PathBuf,
    kept: Option<PathBuf>,
}

fn within(directory: &File, name: impl AsRef<Path>) -> PathBuf {
    Path::new("/proc/self/fd").join(directory.as_raw_fd().to_string()).join(name)
}

fn open_directory(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(O_PATH | O_DIRECTORY | O_NOFOLLOW).open(path)
}

fn names(path: &Path) -> impl Iterator<Item = &OsStr> {
    path.components()
        .filter_map(|part| matches!(part, Component::Normal(_)).then_some(part.as_os_str()))
}

fn descend(from: &File, path: &Path) -> io::Result<File> {
    names(path).try_fold(from.try_clone()?, |above, name| open_directory(&within(&above, name)))
}

impl Unpacker {
    fn unpack(&mut self, directory: &Path, input: &mut impl BufRead) -> io::Result<u64> {
        let handle = descend(&open_directory(Path::new("/"))?, directory)?;
        self.levels.push(Level { handle, entry: None, name: PathBuf::new() });
        let mut count = 0;
        while let Some(entry) = next_entry(input)? {
            let is_directory = entry.kind == b'5';
            let parent =
                if names(&entry.path).next().is_some() { entry.path.parent() } else { None };
            self.go_to(parent.unwrap_or(Path::new("")))?;
            self.at.clone_from(&entry.path);
            if is_directory { self.enter(entry) } else { self.create(&entry, input) }?;
            count += 1;
        }
        self.leave(0).map(|()| count)
    }

    fn go_to(&mut self, directory: &Path) -> io::Result<()> {
        let shared = names(directory)
            .zip(&self.levels[1..])
            .take_while(|(name, level)| *name == level.name)
            .count();
        self.leave(1 + shared)?;
        self.at = directory.to_owned();
        for name in names(directory).skip(shared) {
            let handle = open_directory(&self.here(name))?;
            self.levels.push(Level { handle, entry: None, name: name.into() });
        }
        Ok(())
    }

    fn here(&self, name: &OsStr) -> PathBuf {
        within(&self.levels[self.levels.len() - 1].handle, name)
    }

    /// Finishes directories until this many are open.
    fn leave(&mut self, depth: usize) -> io::Result<()> {
        for Level { handle, entry, .. } in self.levels.split_off(depth).into_iter().rev() {
            if let Some(entry) = entry {
                self.at.clone_from(&entry.path);
                finish(&File::open(within(&handle, "."))?, &entry)?;
            }
        }
        Ok(())
    }

    fn enter(&mut self, entry: Entry) -> io::Result<()> {
        if let Some(name) = names(&entry.path).last() {
            let path = self.here(name);
            match DirBuilder::new().mode(OWNER_ACCESS).create(&path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                made => made?,
            }
            self.levels.push(Level {
                handle: open_directory(&path)?,
                entry: None,
                name: name.into(),
            });
        }
        let Some(level) = self.levels.last_mut() else { return Ok(()) };
        let (path, found) = (within(&level.handle, ""), level.handle.metadata()?);
        if (found.uid(), found.gid()) != entry.owner {
            match unix::fs::chown(&path, Some(entry.owner.0), Some(entry.owner.1)) {
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    self.kept.get_or_insert(entry.path);
                    return Ok(());
                }
                changed => changed.map_err(of_chown)?,
            }
        }
        if found.mode() & OWNER_ACCESS != OWNER_ACCESS {
            fs::set_permissions(path, Permissions::from_mode(found.mode() | OWNER_ACCESS))?;
        }
        level.entry = Some(entry);
        Ok(())
    }

    fn create(&self, entry: &Entry, input: &mut impl BufRead) -> io::Result<()> {
        let path = self.here(entry.path.file_name().ok_or(ErrorKind::InvalidData)?);
        let (uid, gid) = (Some(entry.owner.0), Some(entry.owner.1));
        match entry.kind {
            b'1' => {
                let directory = descend(
                    &self.levels[0].handle,
                    entry.target.parent().unwrap_or(Path::new("")),
                )?;
                let first = within(&directory, entry.target.file_name().unwrap_or_default());
                replacing(&path, || fs::hard_link(&first, &path))
            }
            b'2' => {
                replacing(&path, || unix::fs::symlink(&entry.target, &path))?;
                unix::fs::lchown(&path, uid, gid).map_err(of_chown)?;
                sys::set_symlink_mtime(&path, entry.mtime)
            }
            _ => {
                let mut file = replacing(&path, || {
                    File::options().write(true).create_new(true).mode(0o600).open(&path)
                })?;
                copy_content(input, entry.size, &mut file)?;
                unix::fs::fchown(&file, uid, gid).map_err(of_chown)?;
                finish(&file, entry)
            }
        }
    }
}

/// From another call, the same error would say that the destination is at fault.
fn of_chown(error: io::Error) -> io::Error {
    match error.kind() {
        ErrorKind::InvalidInput => io::Error::from_raw_os_error(UNMAPPED_OWNER),
        _ => error,
    }
}

/// What has the name goes first, unless it is a directory.
fn replacing<T>(path: &Path, make: impl Fn() -> io::Result<T>) -> io::Result<T> {
    match make() {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            fs::remove_file(path).and_then(|()| make())
        }
        made => made,
    }
}

fn finish(file: &File, entry: &Entry) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(entry.mode))?;
    file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(entry.mtime))
}

fn copy_content(input: &mut impl BufRead, size: u64, output: &mut impl Write) -> io::Result<()> {
    let mut content = input.take(size);
    while content.limit() > 0 {
        let piece = Some(content.fill_buf()?)
            .filter(|piece| !piece.is_empty())
            .ok_or(ErrorKind::UnexpectedEof)?;
        let count = output.write(piece)?;
        content.consume(count);
    }
    input.read_exact(&mut [0; BLOCK_BYTES][..size.wrapping_neg() as usize % BLOCK_BYTES])
}

/// `None` only at the blocks that end an archive.
fn next_entry(input: &mut impl BufRead) -> io::Result<Option<Entry>> {
    let text = |field: &[u8]| {
        PathBuf::from(OsStr::from_bytes(field.split(|byte| *byte == 0).next().unwrap_or(field)))
    };
    let (mut block, mut long_name, mut long_target) = ([0; BLOCK_BYTES], None, None);
    loop {
        input.read_exact(&mut block)?;
        let (kind, size) = (block[156], number(&block[124..136]));
        let long = match kind {
            0 => return input.read_exact(&mut block).map(|()| None),
            b'L' => &mut long_name,
            b'K' => &mut long_target,
            _ => {
                return Ok(Some(Entry {
                    path: long_name.unwrap_or_else(|| text(&block[..100])),
                    kind,
                    mode: number(&block[100..108]) as u32,
                    owner: (number(&block[108..116]) as u32, number(&block[116..124]) as u32),
                    size,
                    mtime: number(&block[136..148]),
                    target: long_target.unwrap_or_else(|| text(&block[157..257])),
                }));
            }
        };
        let mut bytes = Vec::new();
        copy_content(input, size, &mut bytes)?;
        *long = Some(text(&bytes));
    }
}

/// Octal digits, or base 256 after a high bit.
fn number(field: &[u8]) -> u64 {
    match field {
        [0x80, digits @ ..] => digits.iter().fold(0, |value, digit| value << 8 | u64::from(*digit)),
        _ => field
            .iter()
            .take_while(|it| it.is_ascii_digit())
            .fold(0, |value, digit| value << 3 | u64::from(digit - b'0')),
    }
}
