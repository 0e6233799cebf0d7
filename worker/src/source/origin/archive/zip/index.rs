//! Finds the index at the end of a zip, and makes sure that it is this file's own.
//!
//! Anything may come before a zip, such as a script that runs it. But if an archive is cut, the
//! index that is found may be that of a zip which is stored inside it.

use std::{fs::File, os::unix::fs::FileExt};

use rawzip::{FileReader, ZipArchive, ZipLocator};

use super::{ArchiveError, Fault, damaged, fault_of, unreadable};
use crate::source::origin::archive::{BUFFER_BYTES, header, tar::BLOCK_BYTES};

/// Where in a zip's last record the offset of its index lies.
const INDEX_OFFSET_FIELD: u64 = 16;

pub(in crate::source::origin::archive) struct Zip {
    pub(super) archive: ZipArchive<FileReader>,
    pub(super) buffer: Vec<u8>,
    pub(super) count: u64,
    /// The sizes that its entries declare, added up.
    pub(super) plain_bytes: u64,
}

impl Zip {
    /// `None` if the file, which begins with `start`, is no zip.
    pub fn find(file: &File, start: &[u8]) -> Result<Option<Self>, Fault> {
        let begins_as_zip = matches!(start, [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..]);
        match Self::open(file) {
            Err(Fault::Archive(_)) if !begins_as_zip => Ok(None),
            Ok((zip, _)) if zip.counts_from_start_of(file)? => Ok(Some(zip)),
            Ok((_, first_entry)) if has_entry_before(file, first_entry)? => {
                Err(ArchiveError::Cut.into())
            }
            // If it lies as a file in a tar does, this is rather a tar that is damaged.
            Ok((zip, first_entry)) => {
                let after = file.metadata()?.len().saturating_sub(zip.archive.end_offset());
                let is_in_tar = after >= BLOCK_BYTES as u64
                    && (first_entry % BLOCK_BYTES as u64 == 0 || header::has_magic(start));
                Ok((!is_in_tar).then_some(zip))
            }
            Err(fault) => Err(fault),
        }
    }

    /// Also gives the offset of the first entry.
    fn open(file: &File) -> Result<(Self, u64), Fault> {
        let mut buffer = vec![0; rawzip::MAX_CENTRAL_DIRECTORY_RECORD_SIZE];
        let archive = locate(file, &mut buffer)?;
        let (mut count, mut plain_bytes) = (0, 0_u64);
        let mut first_entry = archive.directory_offset();
        let mut records = archive.entries(&mut buffer);
        while let Some(record) = records.next_entry().map_err(fault_of)? {
            count += 1;
            plain_bytes = plain_bytes.saturating_add(record.uncompressed_size_hint());
            first_entry = first_entry.min(record.local_header_offset());
        }
        // Old tools let the count wrap around.
        if count % (1 << 16) != archive.entries_hint() % (1 << 16) {
            return Err(damaged("its index lacks entries"));
        }
        Ok((Self { archive, buffer, count, plain_bytes }, first_entry))
    }

    /// Whether its offsets are those in the file. A stored zip counts from its own start.
    fn counts_from_start_of(&self, file: &File) -> Result<bool, Fault> {
        let mut field = [0; 4];
        let at = self.archive.eocd_offset() + INDEX_OFFSET_FIELD;
        file.read_exact_at(&mut field, at).map_err(unreadable)?;
        // The largest number stands for one in a zip64 record, which is found by its offset.
        let stated = u32::from_le_bytes(field);
        Ok(stated == u32::MAX || u64::from(stated) == self.archive.directory_offset())
    }
}

/// The search goes backwards, so it meets a signature in the zip's comment first. A zip further
/// back counts only if its comment reaches past that signature.
fn locate(file: &File, buffer: &mut [u8]) -> Result<ZipArchive<FileReader>, Fault> {
    let (locator, reader) = (ZipLocator::new(), FileReader::from(file.try_clone()?));
    let (reader, error) = match locator.locate_in_reader(reader, buffer, file.metadata()?.len()) {
        Ok(archive) => return Ok(archive),
        Err(failed) => failed,
    };
    let earlier = error.eocd_offset().and_then(|signature| {
        let archive = locator.locate_in_reader(reader, buffer, signature).ok()?;
        (archive.end_offset() > signature).then_some(archive)
    });
    earlier.ok_or_else(|| fault_of(error))
}

/// Whether the header of an entry begins before `end`. A program that unpacks zips has the
/// signature too, but not a known method and a name's length after it.
fn has_entry_before(file: &File, end: u64) -> Result<bool, Fault> {
    const HEADER_BYTES: usize = 30;
    let is_header = |bytes: &[u8]| {
        matches!(bytes, [b'P', b'K', 3, 4, _, _, _, _, 0..100, 0, .., 0..16, _, _])
            && bytes[26..28] != [0, 0]
    };
    let mut buffer = vec![0; BUFFER_BYTES + HEADER_BYTES];
    for at in (0..end).step_by(BUFFER_BYTES) {
        let length = (end - at).min(buffer.len() as u64) as usize;
        file.read_exact_at(&mut buffer[..length], at).map_err(unreadable)?;
        if buffer[..length].windows(HEADER_BYTES).any(is_header) {
            return Ok(true);
        }
    }
    Ok(false)
}
