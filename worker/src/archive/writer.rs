//! Tar entries in the GNU format, which every engine, GNU tar and busybox read.

use std::io::{self, Write};

use longshore_messages::Owner;
use tar::{Builder, EntryType, Header};

use super::stream::ChunkWriter;

const BLOCK_BYTES: u64 = 512;
const NAME_FIELD_BYTES: usize = 100;
/// In the year 2242: the last time that fits the octal field, which all unpackers agree on.
const LATEST_MTIME: i64 = 0o77_777_777_777;

pub(super) struct Entry<'a> {
    pub name: &'a [u8],
    pub kind: EntryType,
    pub mode: u32,
    pub mtime: i64,
    pub size: u64,
    pub link_target: &'a [u8],
}

pub(super) struct TarWriter {
    builder: Builder<ChunkWriter>,
    owner: Owner,
    entries: u64,
}

impl TarWriter {
    pub fn new(out: ChunkWriter, owner: Owner) -> Self {
        Self { builder: Builder::new(out), owner, entries: 0 }
    }

    /// Writes the entry's header. A file's content follows through [`Self::out`] and [`Self::pad`].
    pub fn begin(&mut self, entry: &Entry<'_>) -> io::Result<()> {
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
                };
                self.builder.append(&self.header(&long), text.as_slice())?;
            }
        }
        self.entries += 1;
        let header = self.header(entry);
        self.out().write_all(header.as_bytes())
    }

    pub fn out(&mut self) -> &mut ChunkWriter {
        self.builder.get_mut()
    }

    pub fn pad(&mut self, size: u64) -> io::Result<()> {
        let padding = (size.wrapping_neg() % BLOCK_BYTES) as usize;
        self.out().write_all(&[0; BLOCK_BYTES as usize][..padding])
    }

    /// Ends the archive. Gives the number of entries, and the bytes before the end-of-archive blocks.
    pub fn finish(mut self) -> io::Result<(u64, u64)> {
        self.builder.finish()?;
        Ok((self.entries, self.out().complete()? - 2 * BLOCK_BYTES))
    }

    fn header(&self, entry: &Entry<'_>) -> Header {
        let mut header = Header::new_gnu();
        let fields = header.as_old_mut();
        for (field, text) in
            [(&mut fields.name, entry.name), (&mut fields.linkname, entry.link_target)]
        {
            let length = text.len().min(NAME_FIELD_BYTES);
            field[..length].copy_from_slice(&text[..length]);
        }
        header.set_entry_type(entry.kind);
        header.set_mode(entry.mode);
        header.set_uid(self.owner.uid.into());
        header.set_gid(self.owner.gid.into());
        header.set_mtime(entry.mtime.clamp(0, LATEST_MTIME).unsigned_abs());
        header.set_size(entry.size);
        header.set_cksum();
        header
    }
}

/// A dropped `Builder` writes the end-of-archive blocks, which would make half a tree look whole.
impl Drop for TarWriter {
    fn drop(&mut self) {
        self.out().close();
    }
}
