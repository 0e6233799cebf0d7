//! The fields of a tar header, read as leniently as GNU tar and bsdtar both read them. The tar
//! crate refuses blank numbers, and drops the prefix of a name if the version is not `00`.

use std::ops::Range;

use tar::Header;

use super::{Fault, error::damaged, tar::BLOCK_BYTES};

const CHECKSUM: Range<usize> = 148..156;
const MAGIC: Range<usize> = 257..263;
const PREFIX: Range<usize> = 345..500;

/// Whether a block is a header. Some old tars add the bytes up as signed numbers.
pub(super) fn is_valid(block: &[u8]) -> bool {
    if block.len() != BLOCK_BYTES {
        return false;
    }
    let bytes = block.iter().enumerate();
    let bytes = bytes.map(|(at, &byte)| if CHECKSUM.contains(&at) { b' ' } else { byte });
    let sums = [bytes.clone().map(i64::from).sum(), bytes.map(|byte| i64::from(byte as i8)).sum()];
    number(&block[CHECKSUM]).is_some_and(|stated| stated > 0 && sums.contains(&stated))
}

/// Whether a block says that it is a header, valid or not. The oldest tars do not say so.
pub(super) fn has_magic(block: &[u8]) -> bool {
    block.get(MAGIC).is_some_and(|magic| magic.starts_with(b"ustar"))
}

pub(super) fn name(header: &Header) -> Vec<u8> {
    let (block, name) = (header.as_bytes(), until_nul(&header.as_old().name));
    match until_nul(&block[PREFIX]) {
        prefix @ [_, ..] if block[MAGIC] == *b"ustar\0" => [prefix, name].join(&b'/'),
        _ => name.to_vec(),
    }
}

pub(super) fn size(header: &Header) -> Result<u64, Fault> {
    let size = number(&header.as_old().size).and_then(|size| size.try_into().ok());
    size.ok_or_else(|| damaged("a header has a malformed size"))
}

pub(super) fn mode(header: &Header) -> Result<u32, Fault> {
    let mode = number(&header.as_old().mode).map(|mode| (mode & 0o7777) as u32);
    mode.ok_or_else(|| damaged("a header has a malformed mode"))
}

pub(super) fn mtime(header: &Header) -> i64 {
    number(&header.as_old().mtime).unwrap_or(0)
}

pub(super) fn until_nul(text: &[u8]) -> &[u8] {
    text.split(|&byte| byte == 0).next().unwrap_or(text)
}

/// A field is octal text, which may be blank. If its first bit is set, the other bits are a
/// number in two's complement.
fn number(field: &[u8]) -> Option<i64> {
    if let [first @ 0x80..=0xff, rest @ ..] = field {
        let start = i64::from((first << 1).cast_signed() >> 1);
        return rest
            .iter()
            .try_fold(start, |sum, &byte| sum.checked_mul(256)?.checked_add(byte.into()));
    }
    let mut digits = until_nul(field).trim_ascii_start().iter().take_while(|&&byte| byte != b' ');
    digits.try_fold(0, |sum, &digit| Some(sum * 8 + i64::from(char::from(digit).to_digit(8)?)))
}
