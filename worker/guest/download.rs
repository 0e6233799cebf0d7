//! Prints a tree as [`Record`]s, with the user's own rights.
//!
//! What cannot be read gets a record too, since only the caller knows whether it is excluded.

use std::{
    ffi::OsStr,
    fs::{self, File, Metadata},
    io::{self, BufWriter, ErrorKind, Read, Write},
    os::{
        fd::AsFd,
        unix::{
            ffi::OsStrExt,
            fs::{MetadataExt, OpenOptionsExt},
        },
    },
    path::Path,
};

use crate::{
    EIO,
    protocol::{self, CHUNK_BYTES, Data, Record},
    sys::{O_NOFOLLOW, O_NONBLOCK},
};

/// It passes over the entries with one of the `unwanted` names. One that ends in a slash is a directory's.
pub fn run(path: &Path, unwanted: &[&str]) -> io::Result<()> {
    let top = path.canonicalize()?;
    let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut printer = Printer {
        output: BufWriter::with_capacity(CHUNK_BYTES, stdout),
        buffer: vec![0; CHUNK_BYTES],
    };
    printer.entry(&top, OsStr::new(""), top.metadata()?.file_type(), unwanted)?;
    printer.output.flush()
}

struct Printer {
    output: BufWriter<File>,
    buffer: Vec<u8>,
}

impl Printer {
    fn entry(
        &mut self,
        path: &Path,
        name: &OsStr,
        kind: fs::FileType,
        unwanted: &[&str],
    ) -> io::Result<()> {
        // The outer error is this entry's, and the inner one is the output's.
        let printed = if kind.is_dir() {
            self.directory(path, name, if name == ".git" { &[] } else { unwanted })
        } else if kind.is_file() {
            let opened =
                File::options().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(path);
            opened.and_then(|file| Ok(self.file(name, &file.metadata()?, &file)))
        } else if kind.is_symlink() {
            path.symlink_metadata()
                .and_then(|found| Ok(self.symlink(name, &found, &path.read_link()?)))
        } else {
            Ok(self.print(&bare(Record::SPECIAL, name)))
        };
        printed.unwrap_or_else(|error| {
            if error.kind() == ErrorKind::NotFound && !name.is_empty() {
                return Ok(());
            }
            let kind =
                if kind.is_dir() { Record::UNREADABLE_DIRECTORY } else { Record::UNREADABLE_FILE };
            let errno = error.raw_os_error().unwrap_or(EIO.into());
            self.print(&Record { mode: errno as u32, ..bare(kind, name) })
        })
    }

    fn directory(
        &mut self,
        path: &Path,
        name: &OsStr,
        unwanted: &[&str],
    ) -> io::Result<io::Result<()>> {
        let (found, mut entries) = (path.symlink_metadata()?, Vec::new());
        for entry in fs::read_dir(path)? {
            let entry = entry?;
            let (name, kind) = (entry.file_name(), entry.file_type()?);
            let is_unwanted =
                |it: &&str| name == *it || (kind.is_dir() && it.strip_suffix('/') == name.to_str());
            if name.to_str().is_none() || !unwanted.iter().any(is_unwanted) {
                entries.push((name, kind));
            }
        }
        let mut print = || {
            self.print(&described(Record::ENTER, name, &found))?;
            for (name, kind) in &entries {
                self.entry(&path.join(name), name, *kind, unwanted)?;
            }
            self.print(&bare(Record::LEAVE, OsStr::new("")))
        };
        Ok(print())
    }

    fn file(&mut self, name: &OsStr, found: &Metadata, mut file: &File) -> io::Result<()> {
        self.print(&Record { size: found.len(), ..described(Record::FILE, name, found) })?;
        let (mut left, mut is_sound) = (found.len(), found.is_file());
        while left > 0 {
            let piece = &mut self.buffer[..left.min(CHUNK_BYTES as u64) as usize];
            // The size has been promised, so a file that has shrunk is padded.
            is_sound = is_sound && file.read_exact(piece).is_ok();
            self.output.write_all(piece)?;
            left -= piece.len() as u64;
        }
        let version =
            |it: &Metadata| (it.len(), it.mtime(), it.mtime_nsec(), it.ctime(), it.ctime_nsec());
        let has_changed = !file.metadata().is_ok_and(|now| version(&now) == version(found));
        self.output.write_all(&[if is_sound { 2 * u8::from(has_changed) } else { 1 }])
    }

    fn symlink(&mut self, name: &OsStr, found: &Metadata, target: &Path) -> io::Result<()> {
        let target = target.as_os_str().as_bytes();
        self.print(&Record {
            size: target.len() as u64,
            ..described(Record::SYMLINK, name, found)
        })?;
        self.output.write_all(target)
    }

    fn print(&mut self, record: &Record) -> io::Result<()> {
        self.output.write_all(&protocol::frame(record))
    }
}

fn bare(kind: u8, name: &OsStr) -> Record {
    Record { kind, name: Data(name.as_bytes().to_vec()), ..Record::default() }
}

fn described(kind: u8, name: &OsStr, found: &Metadata) -> Record {
    let mtime = found.mtime().saturating_mul(1_000_000_000).saturating_add(found.mtime_nsec());
    Record { mode: found.mode() & 0o7777, mtime: mtime.cast_unsigned(), ..bare(kind, name) }
}
