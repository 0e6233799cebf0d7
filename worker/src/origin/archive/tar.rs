//! Reads a tar. The tar crate decodes each header, but the stream is followed here: the crate
//! reads long names without a bound, and takes a stream that was cut between entries for a whole one.

use std::io::{self, Read};

use tar::Header;

use super::{
    ArchiveError, Fault,
    error::{EntryProblem, damaged, unreadable},
    pax::Overrides,
    sparse,
    unpacker::{Member, MemberKind, Unpacker},
};

pub(super) const BLOCK_BYTES: usize = 512;
/// Extended attributes are the largest thing that real tools put into an extended header.
const MAX_EXTENSION_BYTES: u64 = 1 << 20;
const MAX_EXTENSIONS_IN_A_ROW: usize = 16;
const CHECKSUM_FIELD: std::ops::Range<usize> = 148..156;

/// An archive with no entries begins with its end.
pub(super) fn begins_with(start: &[u8]) -> bool {
    start.len() == BLOCK_BYTES && (is_zero(start) || is_header(Header::from_byte_slice(start)))
}

pub(super) fn read(mut stream: impl Read, unpacker: &mut Unpacker<'_>) -> Result<(), Fault> {
    let (mut overrides, mut extensions, mut is_empty) = (Overrides::default(), 0, true);
    while let Some(header) = next_header(&mut stream)? {
        is_empty = false;
        // GNU tar leaves the size of a label blank.
        let is_blank = is_zero(&header.as_old().size);
        let size = if is_blank { 0 } else { header.entry_size().map_err(unreadable)? };
        match header.entry_type().as_byte() {
            b'L' => overrides.name = Some(until_nul(extension(&mut stream, size)?)),
            b'K' => overrides.link_target = Some(until_nul(extension(&mut stream, size)?)),
            b'x' | b'X' => overrides.add_pax(&extension(&mut stream, size)?)?,
            // A global header, as `git archive` writes it, and a volume's label describe no entry.
            b'g' | b'V' => drop(extension(&mut stream, size)?),
            _ => {
                entry(&header, size, std::mem::take(&mut overrides), &mut stream, unpacker)?;
                extensions = 0;
                continue;
            }
        }
        extensions += 1;
        if extensions > MAX_EXTENSIONS_IN_A_ROW {
            return Err(damaged("it has too many extended headers in a row"));
        }
    }
    if overrides.name.is_some() {
        return Err(ArchiveError::Cut.into());
    }
    check_rest(stream, is_empty, unpacker)
}

/// `None` at the block of zeros that ends an archive.
fn next_header(stream: &mut impl Read) -> Result<Option<Header>, Fault> {
    let mut header = Header::new_old();
    stream.read_exact(header.as_mut_bytes()).map_err(unreadable)?;
    match is_zero(header.as_bytes()) {
        true => Ok(None),
        false if is_header(&header) => Ok(Some(header)),
        false => Err(damaged("a header has a wrong checksum")),
    }
}

fn is_zero(block: &[u8]) -> bool {
    block.iter().all(|&byte| byte == 0)
}

/// Some old tars add the bytes up as signed numbers.
fn is_header(header: &Header) -> bool {
    let bytes = header.as_bytes().iter().enumerate();
    let bytes = bytes.map(|(at, &byte)| if CHECKSUM_FIELD.contains(&at) { b' ' } else { byte });
    let sums = [bytes.clone().map(i64::from).sum(), bytes.map(|byte| i64::from(byte as i8)).sum()];
    header.cksum().is_ok_and(|stated| sums.contains(&i64::from(stated)))
}

fn extension(stream: &mut impl Read, size: u64) -> Result<Vec<u8>, Fault> {
    if size > MAX_EXTENSION_BYTES {
        return Err(damaged("an extended header is larger than 1 MiB"));
    }
    let mut content = vec![0; (size as usize).next_multiple_of(BLOCK_BYTES)];
    stream.read_exact(&mut content).map_err(unreadable)?;
    content.truncate(size as usize);
    Ok(content)
}

fn until_nul(mut text: Vec<u8>) -> Vec<u8> {
    text.truncate(text.iter().position(|&byte| byte == 0).unwrap_or(text.len()));
    text
}

fn entry(
    header: &Header,
    size: u64,
    overrides: Overrides,
    stream: &mut impl Read,
    unpacker: &mut Unpacker<'_>,
) -> Result<(), Fault> {
    let Overrides { name, link_target, size: real_size, mtime, sparse } = overrides;
    let name = sparse.name.clone().or(name).unwrap_or_else(|| header.path_bytes().into_owned());
    let target = link_target.or_else(|| header.link_name_bytes().map(Vec::from));
    let type_flag = header.entry_type().as_byte();
    // Links, devices and directories have no content, whatever their header says.
    let size = if (b'1'..=b'6').contains(&type_flag) { 0 } else { real_size.unwrap_or(size) };
    let old_map = (type_flag == b'S').then(|| sparse::read_old(header, stream)).transpose()?;
    let mut content = stream.by_ref().take(size);
    let kind = match type_flag {
        b'5' | b'D' => MemberKind::Directory,
        b'0' | b'7' | b'S' if name.ends_with(b"/") => MemberKind::Directory,
        b'0' | b'7' | b'S' => MemberKind::File(match old_map {
            Some(map) => map,
            None => sparse.into_layout(&mut content)?,
        }),
        b'1' => MemberKind::HardLink(target.unwrap_or_default()),
        b'2' => MemberKind::Symlink(target.unwrap_or_default()),
        b'3' | b'4' | b'6' => MemberKind::Special,
        other => {
            let what = format!("the entry type `{}`", other.escape_ascii());
            return Err(EntryProblem::Unsupported(what).of(&name));
        }
    };
    // A time before 1970 is stored in two's complement.
    let mtime = mtime.unwrap_or_else(|| header.mtime().unwrap_or(0).cast_signed());
    let mode = header.mode().map_err(unreadable)?;
    unpacker.add(Member { name, kind, mode, mtime }, &mut content)?;
    if content.limit() > 0 {
        return Err(ArchiveError::Cut.into());
    }
    let padding = (size.wrapping_neg() % BLOCK_BYTES as u64) as usize;
    stream.read_exact(&mut [0; BLOCK_BYTES][..padding]).map_err(unreadable)
}

/// Reads to the very end, where a decompressor checks its checksum.
fn check_rest(
    mut stream: impl Read,
    is_empty: bool,
    unpacker: &mut Unpacker<'_>,
) -> Result<(), Fault> {
    /// Tars pad an archive to a whole record. More than this counts against the limit on bytes.
    const FREE_BLOCKS: u64 = 8192;
    let mut block = Vec::with_capacity(BLOCK_BYTES);
    for count in 0.. {
        block.clear();
        io::copy(&mut stream.by_ref().take(BLOCK_BYTES as u64), &mut block).map_err(unreadable)?;
        // Two blocks of zeros end an archive. Old tars leave rubbish after them, but one alone is a
        // header that was lost, and a file that merely begins with zeros is no tar at all.
        if !is_zero(&block) && is_empty {
            return Err(ArchiveError::unrecognised(&[0]).into());
        } else if !is_zero(&block) && count == 0 {
            return Err(damaged("a header is all zeros"));
        } else if block.len() < BLOCK_BYTES {
            break;
        } else if !is_zero(&block) && is_header(Header::from_byte_slice(&block)) {
            return Err(damaged("more entries follow its end, as when archives are joined"));
        }
        unpacker.count_bytes(if count < FREE_BLOCKS { 0 } else { BLOCK_BYTES as u64 })?;
    }
    Ok(())
}
