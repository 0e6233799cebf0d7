//! Reads a zip. Its index is read entry by entry, so memory does not grow with it.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Cursor, Read},
};

use liblzma::{bufread::XzDecoder, stream::Stream};
use oem_cp::{code_table::DECODING_TABLE_CP437, decode_string_complete_table};
use rawzip::{
    CompressionMethod, CreatorSystem, ZipArchive, ZipFileHeaderRecord, extra_fields::ExtraFieldId,
    time::UtcDateTime,
};
use rustix::fs::FileType;

use super::{
    ArchiveError, Fault,
    decompress::{Compression, Decompressed, MAX_DECODER_BYTES},
    error::{EntryProblem, damaged, unreadable},
    sparse::Layout,
    unpacker::{Member, MemberKind, Unpacker},
};
use crate::tree::MAX_PATH_BYTES;

const DOS_DIRECTORY: u32 = 0x10;

pub(super) fn begins_with(start: &[u8]) -> bool {
    matches!(start, [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..])
}

pub(super) fn read(file: &File, unpacker: &mut Unpacker<'_>) -> Result<(), Fault> {
    let mut buffer = vec![0; rawzip::MAX_CENTRAL_DIRECTORY_RECORD_SIZE];
    let archive = ZipArchive::from_file(file.try_clone()?, &mut buffer).map_err(fault_of)?;
    let (mut records, mut count, mut first_offset) = (archive.entries(&mut buffer), 0, u64::MAX);
    while let Some(record) = records.next_entry().map_err(fault_of)? {
        let (name, entry) = (name_of(&record)?, archive.get_entry(record.wayfinder()));
        if record.flags().is_encrypted() {
            return Err(EntryProblem::Encrypted.of(&name));
        }
        let (entry, method) = (entry.map_err(fault_of)?, record.compression_method());
        let plain = decoder(&record, BufReader::new(entry.reader())).map_err(unreadable)?;
        let unsupported = || EntryProblem::Unsupported(format!("the method {method}")).of(&name);
        let mut content = entry.verifying_reader(plain.ok_or_else(unsupported)?);
        let (kind, mode) = kind_and_mode(&record, &name, &mut content)?;
        unpacker.add(Member { name, kind, mode, mtime: mtime_of(&record) }, &mut content)?;
        (count, first_offset) = (count + 1, first_offset.min(record.local_header_offset()));
    }
    // If a zip is cut, the index that is found may be that of another zip inside it.
    if first_offset.min(archive.directory_offset()) != 0 {
        return Err(ArchiveError::Cut.into());
    }
    // Old tools let the count wrap around.
    match count % (1 << 16) == archive.entries_hint() % (1 << 16) {
        true => Ok(()),
        false => Err(damaged("its index lacks entries")),
    }
}

fn fault_of(error: rawzip::Error) -> Fault {
    match error.into_kind() {
        rawzip::ErrorKind::IO(error) => unreadable(error),
        rawzip::ErrorKind::MissingEndOfCentralDirectory | rawzip::ErrorKind::Eof => {
            ArchiveError::Cut.into()
        }
        other => damaged(other.to_string()),
    }
}

/// `None` if the method is unknown.
fn decoder<'r>(
    record: &ZipFileHeaderRecord<'_>,
    mut packed: impl BufRead + 'r,
) -> io::Result<Option<Box<dyn Read + 'r>>> {
    Ok(Some(match record.compression_method() {
        // Some tools name a method for an empty file or a directory, and then store nothing.
        _ if record.compressed_size_hint() == 0 => Box::new(io::empty()),
        CompressionMethod::STORE => Box::new(packed),
        CompressionMethod::DEFLATE => Box::new(flate2::bufread::DeflateDecoder::new(packed)),
        CompressionMethod::DEFLATE64 => Box::new(deflate64::Deflate64Decoder::with_buffer(packed)),
        CompressionMethod::BZIP2 => Box::new(Decompressed::new(Compression::Bzip2, packed)?),
        CompressionMethod::ZSTD => Box::new(Decompressed::new(Compression::Zstd, packed)?),
        CompressionMethod::XZ => Box::new(Decompressed::new(Compression::Xz, packed)?),
        CompressionMethod::LZMA => {
            // Four bytes of zip's own come before the five that a `.lzma` file begins with.
            let mut start = [0; 9];
            packed.read_exact(&mut start)?;
            let has_end_marker = record.flags().bits() & 2 != 0;
            let size = if has_end_marker { u64::MAX } else { record.uncompressed_size_hint() };
            let file = Cursor::new([&start[4..], &size.to_le_bytes()].concat()).chain(packed);
            Box::new(XzDecoder::new_stream(file, Stream::new_lzma_decoder(MAX_DECODER_BYTES)?))
        }
        _ => return Ok(None),
    }))
}

/// The mode, with the bits that give the entry's type, if a Unix system has recorded one.
fn unix_mode(record: &ZipFileHeaderRecord<'_>) -> Option<u32> {
    let creator = record.version_made_by().creator_system();
    let is_unix = matches!(creator, CreatorSystem::UNIX | CreatorSystem::MACOS);
    Some(record.external_attributes() >> 16).filter(|mode| is_unix && *mode != 0)
}

fn name_of(record: &ZipFileHeaderRecord<'_>) -> Result<Vec<u8>, Fault> {
    let path = record.file_path();
    let stored: &[u8] = path.as_ref();
    let mut name = unicode_name(record, stored).unwrap_or(stored).to_vec();
    // On Unix a name is any bytes, and a backslash is one of them.
    if unix_mode(record).is_some_and(|mode| mode > 0o7777) {
        return Ok(name);
    }
    if str::from_utf8(&name).is_err() {
        name = decode_string_complete_table(&name, &DECODING_TABLE_CP437).into_bytes();
    }
    name.iter_mut().filter(|byte| **byte == b'\\').for_each(|byte| *byte = b'/');
    match name.as_slice() {
        [drive, b':', b'/', ..] if drive.is_ascii_alphabetic() => {
            Err(EntryProblem::LeavesTree.of(&name))
        }
        _ => Ok(name),
    }
}

/// Info-ZIP adds the name in UTF-8, with the checksum of the name that it stands for.
fn unicode_name<'r>(record: &'r ZipFileHeaderRecord<'_>, stored: &[u8]) -> Option<&'r [u8]> {
    let mut fields = record.extra_fields();
    let (_, field) = fields.find(|(id, _)| *id == ExtraFieldId::INFO_ZIP_UNICODE_PATH)?;
    let name = field.strip_prefix(&[1])?.strip_prefix(&rawzip::crc32(stored).to_le_bytes())?;
    (!name.is_empty()).then_some(name)
}

fn kind_and_mode(
    record: &ZipFileHeaderRecord<'_>,
    name: &[u8],
    content: &mut impl Read,
) -> Result<(MemberKind, u32), Fault> {
    let mode = unix_mode(record);
    let has_type = mode.is_some_and(|mode| mode > 0o7777);
    let is_directory = name.ends_with(b"/") || record.external_attributes() & DOS_DIRECTORY != 0;
    let file = || MemberKind::File(Layout::dense(record.uncompressed_size_hint()));
    let kind = match FileType::from_raw_mode(mode.unwrap_or(0) as _) {
        _ if is_directory && !has_type => return Ok((MemberKind::Directory, 0o755)),
        _ if is_directory => MemberKind::Directory,
        FileType::Directory => MemberKind::Directory,
        FileType::Symlink => {
            let mut target = Vec::new();
            content.take(MAX_PATH_BYTES as u64 + 1).read_to_end(&mut target).map_err(unreadable)?;
            MemberKind::Symlink(target)
        }
        // Info-ZIP gives what it has read from a pipe the pipe's type.
        _ if record.uncompressed_size_hint() > 0 => file(),
        FileType::RegularFile | FileType::Unknown => file(),
        _ => MemberKind::Special,
    };
    Ok((kind, mode.unwrap_or(0o644)))
}

/// A time without a zone is taken as UTC.
fn mtime_of(record: &ZipFileHeaderRecord<'_>) -> i64 {
    let time = record.last_modified();
    let (year, month, day) = (time.year(), time.month(), time.day());
    UtcDateTime::from_components(year, month, day, time.hour(), time.minute(), time.second(), 0)
        .map_or(0, |time| time.to_unix())
}
