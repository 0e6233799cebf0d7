//! Writes tar headers. Whatever may not fit into a plain one stands in a pax header before it.

use std::{fs::Metadata, os::unix::fs::MetadataExt};

pub const BLOCK_BYTES: usize = 512;

pub const FILE: u8 = b'0';
pub const HARD_LINK: u8 = b'1';
pub const SYMLINK: u8 = b'2';
pub const CHARACTER_DEVICE: u8 = b'3';
pub const BLOCK_DEVICE: u8 = b'4';
pub const DIRECTORY: u8 = b'5';
pub const FIFO: u8 = b'6';
const EXTENSION: u8 = b'x';

#[derive(Default)]
pub struct Header<'a> {
    pub kind: u8,
    pub path: &'a [u8],
    pub link: &'a [u8],
    pub size: u64,
    /// Without it, the entry is root's, and its other numbers are 0.
    pub metadata: Option<&'a Metadata>,
    /// The names and values of its extended attributes.
    pub attributes: Vec<[Vec<u8>; 2]>,
}

/// A header without its padding, since one is kept for each change until all are known.
pub struct Packed {
    records: Vec<u8>,
    kind: u8,
    mode: u32,
    device: u64,
}

impl Header<'_> {
    pub fn pack(&self) -> Packed {
        let mut records = [record(b"path", self.path), number(b"size", self.size)].concat();
        if !self.link.is_empty() {
            records.extend(record(b"linkpath", self.link));
        }
        if let Some(it) = self.metadata {
            records.extend([number(b"uid", it.uid()), number(b"gid", it.gid())].concat());
            records.extend(number(b"mtime", format!("{}.{:09}", it.mtime(), it.mtime_nsec())));
        }
        for [name, value] in &self.attributes {
            records.extend(record(&[b"SCHILY.xattr.", &name[..]].concat(), value));
        }
        records.shrink_to_fit();
        let (mode, device) = self.metadata.map_or((0, 0), |it| (it.mode() & 0o7777, it.rdev()));
        Packed { records, kind: self.kind, mode, device }
    }
}

impl Packed {
    pub fn length(&self) -> u64 {
        (2 * BLOCK_BYTES + self.records.len().next_multiple_of(BLOCK_BYTES)) as u64
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let Self { ref records, kind, mode, device } = *self;
        let extension = block(EXTENSION, records.len(), 0, 0);
        [&extension, &records[..], padding(records.len() as u64), &block(kind, 0, mode, device)]
            .concat()
    }
}

/// What fills the last block of so many bytes.
pub fn padding(length: u64) -> &'static [u8] {
    &[0; BLOCK_BYTES][..(length.next_multiple_of(BLOCK_BYTES as u64) - length) as usize]
}

fn number(key: &[u8], value: impl ToString) -> Vec<u8> {
    record(key, value.to_string().as_bytes())
}

/// It begins with its own length, whose digits count too.
fn record(key: &[u8], value: &[u8]) -> Vec<u8> {
    let rest = [b" ", key, b"=", value, b"\n"].concat();
    let digits = |length: usize| length.to_string().len();
    let length = rest.len() + digits(rest.len() + digits(rest.len()));
    [length.to_string().into_bytes(), rest].concat()
}

fn block(kind: u8, size: usize, mode: u32, device: u64) -> [u8; BLOCK_BYTES] {
    let major = (device >> 8) & 0xfff;
    let minor = (device & 0xff) | ((device >> 12) & 0xfff00);
    let fields = [
        (0, "entry".to_owned()),
        (100, format!("{mode:07o}")),
        (124, format!("{size:011o}")),
        (148, " ".repeat(8)),
        (156, char::from(kind).to_string()),
        (257, "ustar\x0000".to_owned()),
        (329, format!("{major:07o}\0{minor:07o}")),
    ];
    let mut block = [0; BLOCK_BYTES];
    for (offset, text) in fields {
        block[offset..offset + text.len()].copy_from_slice(text.as_bytes());
    }
    let checksum: u32 = block.iter().copied().map(u32::from).sum();
    block[148..155].copy_from_slice(format!("{checksum:06o}\0").as_bytes());
    block
}
