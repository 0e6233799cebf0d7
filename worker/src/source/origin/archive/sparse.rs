//! Files with holes, in the four forms that GNU tar and bsdtar write.

use std::io::{Read, Take};

use tar::{GnuExtSparseHeader, GnuSparseHeader, Header};

use super::{
    Fault,
    error::{damaged, unreadable},
    pax::number,
    tar::BLOCK_BYTES,
};

/// This keeps a map within 4 MiB of memory.
const MAX_EXTENTS: usize = 1 << 18;
const MAX_DIGITS: usize = 20;

/// Where a file's content goes. What lies between the extents is a hole.
pub struct Layout {
    pub size: u64,
    /// Each is an offset and a length.
    pub extents: Vec<(u64, u64)>,
}

impl Layout {
    pub fn dense(size: u64) -> Self {
        Self { size, extents: vec![(0, size)] }
    }

    fn checked(size: Option<u64>, numbers: &[u64]) -> Result<Self, Fault> {
        let (pairs, odd) = numbers.as_chunks::<2>();
        let end = pairs.iter().try_fold(0, |end, &[offset, length]| {
            offset.checked_add(length).filter(|_| offset >= end)
        });
        match (size, end, odd) {
            (Some(size), Some(end), []) if end <= size => {
                Ok(Self { size, extents: pairs.iter().map(|&pair| pair.into()).collect() })
            }
            _ => Err(malformed()),
        }
    }
}

fn malformed() -> Fault {
    damaged("the map of a sparse file is malformed or too long")
}

fn push(numbers: &mut Vec<u64>, next: u64) -> Result<(), Fault> {
    numbers.push(next);
    if numbers.len() > 2 * MAX_EXTENTS { Err(malformed()) } else { Ok(()) }
}

/// The `GNU.sparse` records of an extended header.
#[derive(Default)]
pub(super) struct SparseRecords {
    /// The entry's own name is a stand-in.
    pub name: Option<Vec<u8>>,
    size: Option<u64>,
    /// Offsets and lengths by turns.
    numbers: Vec<u64>,
    /// From version 1.0 on, the map comes at the start of the content.
    is_map_in_content: bool,
}

impl SparseRecords {
    pub fn add(&mut self, key: &[u8], value: &[u8]) -> Result<(), Fault> {
        match key.strip_prefix(b"GNU.sparse.").unwrap_or_default() {
            b"name" => self.name = Some(value.to_vec()),
            b"size" | b"realsize" => self.size = Some(number(value)?),
            b"major" => self.is_map_in_content = value != b"0",
            b"offset" | b"numbytes" | b"map" => {
                for digits in value.split(|&byte| byte == b',') {
                    push(&mut self.numbers, number(digits)?)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    pub fn into_layout(mut self, content: &mut Take<impl Read>) -> Result<Layout, Fault> {
        if self.is_map_in_content {
            let stored = content.limit();
            for _ in 0..read_line(content)?.saturating_mul(2) {
                push(&mut self.numbers, read_line(content)?)?;
            }
            let padding = ((stored - content.limit()).wrapping_neg() % BLOCK_BYTES as u64) as usize;
            content.read_exact(&mut [0; BLOCK_BYTES][..padding]).map_err(unreadable)?;
        } else if self.size.is_none() && self.numbers.is_empty() {
            return Ok(Layout::dense(content.limit()));
        }
        Layout::checked(self.size, &self.numbers)
    }
}

fn read_line(content: &mut impl Read) -> Result<u64, Fault> {
    let (mut digits, mut byte) = (Vec::new(), [0]);
    while digits.len() <= MAX_DIGITS {
        content.read_exact(&mut byte).map_err(unreadable)?;
        match byte {
            [b'\n'] => return number(&digits),
            [digit] => digits.push(digit),
        }
    }
    Err(malformed())
}

/// GNU's old form has the map in the header, and in any number of blocks after it.
pub(super) fn read_old(header: &Header, stream: &mut impl Read) -> Result<Layout, Fault> {
    let (gnu, mut numbers) = (header.as_gnu().ok_or_else(malformed)?, Vec::new());
    let mut add = |extents: &[GnuSparseHeader]| {
        let mut used = extents.iter().take_while(|extent| !extent.is_empty()).peekable();
        // Blocks with nothing in them must not go on for ever.
        let has_any = used.peek().is_some();
        for extent in used {
            push(&mut numbers, extent.offset().map_err(unreadable)?)?;
            push(&mut numbers, extent.length().map_err(unreadable)?)?;
        }
        Ok::<_, Fault>(has_any)
    };
    let mut has_more = add(&gnu.sparse)? && gnu.is_extended();
    while has_more {
        let mut block = GnuExtSparseHeader::new();
        stream.read_exact(block.as_mut_bytes()).map_err(unreadable)?;
        has_more = add(block.sparse())? && block.is_extended();
    }
    Layout::checked(gnu.real_size().ok(), &numbers)
}
