//! Tar entries in the GNU format, which every engine, GNU tar and busybox read.

use std::io::{self, Write};

use bytes::Bytes;
use longshore_messages::Owner;
use tar::{Builder, EntryType, Header};

use super::stream::ChunkWriter;
use crate::snapshot::Top;

pub const BLOCK_BYTES: u64 = 512;
const NAME_FIELD_BYTES: usize = 100;

pub(super) struct Entry<'a> {
    pub name: &'a [u8],
    pub kind: EntryType,
    pub mode: u32,
    pub mtime: i64,
    pub size: u64,
    pub link_target: &'a [u8],
    pub owner: Owner,
}

pub(super) struct TarWriter {
    builder: Builder<ChunkWriter>,
}

impl TarWriter {
    pub fn new(out: ChunkWriter) -> Self {
        Self { builder: Builder::new(out) }
    }

    /// Writes the entry's header. A file's content follows through [`Self::out`] and [`Self::pad`].
    pub fn begin(&mut self, entry: &Entry<'_>) -> io::Result<()> {
        write_header(&mut self.builder, entry)
    }

    pub fn out(&mut self) -> &mut ChunkWriter {
        self.builder.get_mut()
    }

    pub fn pad(&mut self, size: u64) -> io::Result<()> {
        let padding = (size.wrapping_neg() % BLOCK_BYTES) as usize;
        self.out().write_all(&[0; BLOCK_BYTES as usize][..padding])
    }

    /// Ends the archive, and gives the number of bytes before the end-of-archive blocks.
    pub fn finish(mut self) -> io::Result<u64> {
        self.builder.finish()?;
        Ok(self.out().complete()? - 2 * BLOCK_BYTES)
    }
}

/// A whole archive of two entries with one name: an empty file, and then a directory.
pub fn file_then_directory(name: &str, owner: Owner) -> Bytes {
    let kinds = [EntryType::Regular, EntryType::Directory];
    of_empty_entries(kinds.into_iter().map(|kind| (name, kind, 0o700, 0, owner)))
}

/// A whole archive of one hard link, whose target is its own name.
pub fn link_to_itself(name: &str, owner: Owner) -> Bytes {
    of_empty_entries([(name, EntryType::Link, 0o600, 0, owner)].into_iter())
}

/// A whole archive of empty directories, each with its name.
pub fn directories(directories: &[(String, Top)]) -> Bytes {
    let entries = directories
        .iter()
        .map(|(name, top)| (name.as_str(), EntryType::Directory, top.mode, top.mtime, top.owner));
    of_empty_entries(entries)
}

fn of_empty_entries<'a>(
    entries: impl Iterator<Item = (&'a str, EntryType, u32, i64, Owner)>,
) -> Bytes {
    let mut builder = Builder::new(Vec::new());
    for (name, kind, mode, mtime, owner) in entries {
        let name = name.as_bytes();
        let link_target = if kind == EntryType::Link { name } else { b"" };
        let entry = Entry { name, kind, mode, mtime, size: 0, link_target, owner };
        // Writing to a vector cannot fail.
        let _ = write_header(&mut builder, &entry);
    }
    builder.into_inner().unwrap_or_default().into()
}

fn write_header(builder: &mut Builder<impl Write>, entry: &Entry<'_>) -> io::Result<()> {
    // The crate's own setters would tidy names and link targets; ours must keep every byte.
    for (kind, text) in
        [(EntryType::GNULongLink, entry.link_target), (EntryType::GNULongName, entry.name)]
    {
        if text.len() > NAME_FIELD_BYTES {
            let text = [text, b"\0"].concat();
            let size = text.len() as u64;
            let long = Entry {
                name: b"././@LongLink",
                kind,
                mode: 0o644,
                mtime: 0,
                size,
                link_target: b"",
                owner: entry.owner,
            };
            builder.append(&header(&long), text.as_slice())?;
        }
    }
    builder.get_mut().write_all(header(entry).as_bytes())
}

fn header(entry: &Entry<'_>) -> Header {
    let mut header = Header::new_gnu();
    let fields = header.as_old_mut();
    for (field, text) in [(&mut fields.name, entry.name), (&mut fields.linkname, entry.link_target)]
    {
        let length = text.len().min(NAME_FIELD_BYTES);
        field[..length].copy_from_slice(&text[..length]);
    }
    header.set_entry_type(entry.kind);
    header.set_mode(entry.mode);
    header.set_uid(entry.owner.uid.into());
    header.set_gid(entry.owner.gid.into());
    header.set_mtime(entry.mtime.unsigned_abs());
    header.set_size(entry.size);
    header.set_cksum();
    header
}

/// A dropped `Builder` writes the end-of-archive blocks, which would make half a tree look whole.
impl Drop for TarWriter {
    fn drop(&mut self) {
        self.out().close();
    }
}
