//! Reads a tar. The tar crate's own reader will not do: it reads long names without a bound, and
//! takes a stream that was cut between entries for a whole one.

use std::io::{Read, Take};

use tar::Header;

use super::{
    ArchiveError, Fault,
    error::{EntryProblem, damaged, unreadable},
    header,
    pax::Overrides,
    sparse,
    unpacker::{Member, MemberKind, Unpacker},
};

pub(super) const BLOCK_BYTES: usize = 512;
/// Extended attributes are the largest thing that real tools put into an extended header.
const MAX_EXTENSION_BYTES: u64 = 1 << 20;
const MAX_EXTENSIONS_IN_A_ROW: usize = 16;

/// How a tar ends, after its last whole entry.
pub enum Ending {
    /// With a block of zeros.
    Marked,
    Unmarked,
}

/// An archive with no entries begins with its end.
pub(super) fn begins_with(start: &[u8]) -> bool {
    start.len() == BLOCK_BYTES && is_zero(start) || header::is_valid(start)
}

pub(super) fn read(mut stream: impl Read, unpacker: &mut Unpacker<'_>) -> Result<Ending, Fault> {
    let (ending, is_empty) =
        each_entry(&mut stream, |member, _, content| unpacker.add(member, content))?;
    check_rest(stream, is_empty, unpacker).map(|()| ending)
}

/// `visit` must read each entry's content to its end. The flag says that there was no header at all.
pub fn each_entry<R: Read, E: From<Fault>>(
    stream: &mut R,
    mut visit: impl FnMut(Member, &Header, &mut Take<&mut R>) -> Result<(), E>,
) -> Result<(Ending, bool), E> {
    let (mut overrides, mut extensions, mut is_empty) = (Overrides::default(), 0, true);
    let mut block = Vec::with_capacity(BLOCK_BYTES);
    while !is_zero(read_block(stream, &mut block)?) {
        if block.len() < BLOCK_BYTES {
            return Err(Fault::from(ArchiveError::Cut).into());
        } else if !header::is_valid(&block) {
            return Err(damaged("a header has a wrong checksum").into());
        }
        is_empty = false;
        let header = Header::from_byte_slice(&block);
        let mut content = || extension(stream, header::size(header)?);
        match header.entry_type().as_byte() {
            b'L' => overrides.long_name = Some(header::until_nul(&content()?).to_vec()),
            b'K' => overrides.long_link_target = Some(header::until_nul(&content()?).to_vec()),
            b'x' | b'X' => overrides.add_pax(&content()?)?,
            // A global header, as `git archive` writes it, and a volume's label describe no entry.
            b'g' | b'V' => drop(content()?),
            _ => {
                entry(header, std::mem::take(&mut overrides), stream, &mut visit)?;
                extensions = 0;
                continue;
            }
        }
        extensions += 1;
        if extensions > MAX_EXTENSIONS_IN_A_ROW {
            return Err(damaged("it has too many extended headers in a row").into());
        }
    }
    let is_marked = block.len() == BLOCK_BYTES;
    let lacks_entry = overrides.name.is_some() || overrides.long_name.is_some();
    if lacks_entry || !is_marked && extensions > 0 {
        return Err(Fault::from(ArchiveError::Cut).into());
    }
    Ok((if is_marked { Ending::Marked } else { Ending::Unmarked }, is_empty))
}

/// The block is short at the end of the stream.
fn read_block<'b>(stream: &mut impl Read, block: &'b mut Vec<u8>) -> Result<&'b [u8], Fault> {
    block.clear();
    stream.take(BLOCK_BYTES as u64).read_to_end(block).map_err(unreadable)?;
    Ok(block)
}

fn is_zero(block: &[u8]) -> bool {
    block.iter().all(|&byte| byte == 0)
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

fn entry<R: Read, E: From<Fault>>(
    header: &Header,
    overrides: Overrides,
    stream: &mut R,
    visit: impl FnOnce(Member, &Header, &mut Take<&mut R>) -> Result<(), E>,
) -> Result<(), E> {
    let Overrides { name, link_target, long_name, long_link_target, size, mtime, sparse } =
        overrides;
    let name = sparse.name.clone().or(name).or(long_name).unwrap_or_else(|| header::name(header));
    let target = link_target.or(long_link_target).or(header.link_name_bytes().map(Vec::from));
    let type_flag = header.entry_type().as_byte();
    let size = match (type_flag, size) {
        // Links, devices and directories have no content, whatever their header says.
        (b'1'..=b'6', _) => 0,
        (_, Some(size)) => size,
        (_, None) => header::size(header)?,
    };
    let old_map = (type_flag == b'S').then(|| sparse::read_old(header, stream)).transpose()?;
    let mut content = stream.by_ref().take(size);
    let kind = match type_flag {
        b'5' | b'D' => MemberKind::Directory,
        b'1' => MemberKind::HardLink(target.unwrap_or_default()),
        b'2' => MemberKind::Symlink(target.unwrap_or_default()),
        b'3' | b'4' | b'6' => MemberKind::Special,
        // These are no files of their own: part of one from another volume, or notes on others.
        b'A' | b'E' | b'I' | b'M' | b'N' => {
            let what = format!("the entry type `{}`", type_flag.escape_ascii());
            return Err(EntryProblem::Unsupported(what).of(&name).into());
        }
        _ if name.ends_with(b"/") => MemberKind::Directory,
        // POSIX has a reader take a type that it does not know for a file.
        _ => MemberKind::File(match old_map {
            Some(map) => map,
            None => sparse.into_layout(&mut content)?,
        }),
    };
    let (mode, mtime) = (header::mode(header)?, mtime.unwrap_or(header::mtime(header)));
    visit(Member { name, kind, mode, mtime }, header, &mut content)?;
    if content.limit() > 0 {
        return Err(Fault::from(ArchiveError::Cut).into());
    }
    let padding = (size.wrapping_neg() % BLOCK_BYTES as u64) as usize;
    Ok(stream.read_exact(&mut [0; BLOCK_BYTES][..padding]).map_err(unreadable)?)
}

/// Reads to the very end, where a decompressor checks its checksum.
fn check_rest(
    mut stream: impl Read,
    is_empty: bool,
    unpacker: &mut Unpacker<'_>,
) -> Result<(), Fault> {
    /// Tars pad an archive to a whole record. More than this counts against the limit on bytes.
    const FREE_BLOCKS: u64 = 8192;
    let (mut block, mut is_end_single) = (Vec::with_capacity(BLOCK_BYTES), false);
    for count in 0.. {
        let has_data = !is_zero(read_block(&mut stream, &mut block)?);
        is_end_single |= has_data && count == 0;
        if has_data && is_empty {
            // A file that merely begins with zeros is no tar at all.
            return Err(ArchiveError::unrecognised(&[0]).into());
        } else if block.len() < BLOCK_BYTES {
            break;
        }
        // Old tars leave rubbish after the end. But if the archive goes on after a single block
        // of zeros, that block is a header that was lost.
        let is_header = has_data && header::is_valid(&block);
        if is_end_single && (is_header || !has_data) {
            return Err(damaged("a header is all zeros"));
        } else if is_header {
            return Err(damaged("more entries follow its end, as when archives are joined"));
        }
        unpacker.count_bytes(if count < FREE_BLOCKS { 0 } else { BLOCK_BYTES as u64 })?;
    }
    Ok(())
}
