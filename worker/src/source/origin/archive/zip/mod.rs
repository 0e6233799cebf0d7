//! Reads a zip. Its index is read entry by entry, so memory does not grow with it.

mod index;
mod name;

use std::io::{self, BufRead, BufReader, Cursor, Read};

use liblzma::{bufread::XzDecoder, stream::Stream};
use rawzip::{CompressionMethod, CreatorSystem, ZipFileHeaderRecord, time::UtcDateTime};
use rustix::fs::FileType;

pub(super) use self::index::Zip;
use super::{
    ArchiveError, Fault,
    decompress::{Compression, Decompressed, MAX_DECODER_BYTES},
    error::{EntryProblem, damaged, unreadable},
    sparse::Layout,
    unpacker::{Member, MemberKind, Unpacker},
};
use crate::source::tree::MAX_PATH_BYTES;

const DOS_READ_ONLY: u32 = 0x01;
const DOS_DIRECTORY: u32 = 0x10;

impl Zip {
    pub fn read(mut self, unpacker: &mut Unpacker<'_>) -> Result<(), Fault> {
        unpacker.expect(self.count, self.plain_bytes)?;
        let mut records = self.archive.entries(&mut self.buffer);
        while let Some(record) = records.next_entry().map_err(fault_of)? {
            let name = name::of(&record)?;
            let mtime = mtime_of(&record);
            if name.ends_with(b"/") {
                // A directory has no content, whatever its record says.
                let (kind, mode) =
                    (MemberKind::Directory, mode_of(&record, &MemberKind::Directory));
                unpacker.add(Member { name, kind, mode, mtime }, &mut io::empty())?;
                continue;
            } else if record.flags().is_encrypted() {
                return Err(EntryProblem::Encrypted.of(&name));
            }
            let entry = self.archive.get_entry(record.wayfinder()).map_err(fault_of)?;
            let Some(plain) =
                decoder(&record, BufReader::new(entry.reader())).map_err(unreadable)?
            else {
                let method = format!("the method {}", record.compression_method());
                return Err(EntryProblem::Unsupported(method).of(&name));
            };
            let mut content = entry.verifying_reader(plain);
            let kind = kind_of(&record, &mut content)?;
            let mode = mode_of(&record, &kind);
            unpacker.add(Member { name, kind, mode, mtime }, &mut content)?;
        }
        Ok(())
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

fn is_from_unix(record: &ZipFileHeaderRecord<'_>) -> bool {
    record.version_made_by().creator_system() == CreatorSystem::UNIX
}

/// The mode with the bits of the entry's type, or zero if no Unix system has recorded one.
fn unix_mode(record: &ZipFileHeaderRecord<'_>) -> u32 {
    if is_from_unix(record) { record.external_attributes() >> 16 } else { 0 }
}

fn unix_type(record: &ZipFileHeaderRecord<'_>) -> FileType {
    FileType::from_raw_mode(unix_mode(record) as _)
}

fn kind_of(record: &ZipFileHeaderRecord<'_>, content: &mut impl Read) -> Result<MemberKind, Fault> {
    let size = record.uncompressed_size_hint();
    Ok(match unix_type(record) {
        FileType::Symlink => {
            let mut target = Vec::new();
            content.take(MAX_PATH_BYTES as u64 + 1).read_to_end(&mut target).map_err(unreadable)?;
            MemberKind::Symlink(target)
        }
        _ if size > 0 => MemberKind::File(Layout::dense(size)),
        FileType::Directory => MemberKind::Directory,
        FileType::Unknown if record.external_attributes() & DOS_DIRECTORY != 0 => {
            MemberKind::Directory
        }
        // Info-ZIP gives what it has read from a pipe the pipe's type.
        FileType::RegularFile | FileType::Fifo | FileType::Unknown => {
            MemberKind::File(Layout::dense(0))
        }
        _ => MemberKind::Special,
    })
}

fn mode_of(record: &ZipFileHeaderRecord<'_>, kind: &MemberKind) -> u32 {
    let usual = if matches!(kind, MemberKind::Directory) { 0o755 } else { 0o644 };
    match unix_mode(record) {
        0 if record.external_attributes() & DOS_READ_ONLY != 0 => usual & !0o200,
        0 => usual,
        mode => mode,
    }
}

/// A time without a zone is taken as UTC.
fn mtime_of(record: &ZipFileHeaderRecord<'_>) -> i64 {
    let time = record.last_modified();
    let (year, month, day) = (time.year(), time.month(), time.day());
    UtcDateTime::from_components(year, month, day, time.hour(), time.minute(), time.second(), 0)
        .map_or(0, |time| time.to_unix())
}
