//! The entries of one layer of a snapshot. Its length as a tar is known before any file is read.

use std::{
    fs::File,
    io::{Read, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use crate::{
    layer::{Result, unreadable, unwritable},
    pax::{self, BLOCK_BYTES, Header, Packed},
    protocol::CHUNK_BYTES,
    sys::{O_NOFOLLOW, O_NONBLOCK},
};

const END: [u8; 2 * BLOCK_BYTES] = [0; _];

#[derive(Default)]
pub struct Changes(Vec<Entry>);

struct Entry {
    header: Packed,
    path: PathBuf,
    size: u64,
}

impl Changes {
    /// `path` has the content, if the header announces any.
    pub fn push(&mut self, header: &Header, path: &Path) {
        self.0.push(Entry { header: header.pack(), path: path.to_owned(), size: header.size });
    }

    /// With no entry there is no tar.
    pub fn length(&self) -> u64 {
        let of = |it: &Entry| it.header.length() + it.size.next_multiple_of(BLOCK_BYTES as u64);
        if self.0.is_empty() { 0 } else { self.0.iter().map(of).sum::<u64>() + END.len() as u64 }
    }

    pub fn print(&self, output: &mut impl Write) -> Result<()> {
        let mut buffer = vec![0; CHUNK_BYTES];
        for entry in &self.0 {
            output.write_all(&entry.header.to_bytes()).map_err(unwritable)?;
            if entry.size > 0 {
                entry.print_content(output, &mut buffer)?;
            }
        }
        if self.0.is_empty() { Ok(()) } else { output.write_all(&END).map_err(unwritable) }
    }
}

impl Entry {
    fn print_content(&self, output: &mut impl Write, buffer: &mut [u8]) -> Result<()> {
        let Self { ref path, size, .. } = *self;
        let opened = File::options().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(path);
        let (mut file, mut left) = (opened.map_err(unreadable(path))?, size);
        while left > 0 {
            let piece = &mut buffer[..left.min(CHUNK_BYTES as u64) as usize];
            file.read_exact(piece).map_err(unreadable(path))?;
            output.write_all(piece).map_err(unwritable)?;
            left -= piece.len() as u64;
        }
        output.write_all(pax::padding(size)).map_err(unwritable)
    }
}
