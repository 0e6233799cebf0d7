//! The name of a zip entry, as a path on Unix.

use std::ops::RangeInclusive;

use oem_cp::{code_table::DECODING_TABLE_CP437, decode_string_complete_table};
use rawzip::{ZipFileHeaderRecord, extra_fields::ExtraFieldId};
use rustix::fs::FileType;

use super::{EntryProblem, Fault, is_from_unix, unix_type};

/// The bytes that begin a character of two bytes. The second can be that of a backslash.
const LEAD_BYTES: [&[RangeInclusive<u8>]; 2] = [
    // Shift JIS.
    &[0x81..=0x9f, 0xe0..=0xfc],
    // GBK and Big5.
    &[0x81..=0xfe],
];
/// In code page 437 this is `é`, and Shift JIS has no character of it and a backslash.
const E_ACUTE: u8 = 0x82;

pub(super) fn of(record: &ZipFileHeaderRecord<'_>) -> Result<Vec<u8>, Fault> {
    let path = record.file_path();
    let stored: &[u8] = path.as_ref();
    let mut name = unicode_name(record, stored).unwrap_or(stored).to_vec();
    // On Unix a name is any bytes, and a backslash is one of them.
    if unix_type(record) != FileType::Unknown {
        return Ok(name);
    }
    let is_utf_8 = str::from_utf8(&name).is_ok();
    // A program that writes slashes does not mean a backslash as one.
    if !name.contains(&b'/') {
        let halves = if is_utf_8 { Vec::new() } else { second_halves(&name) };
        for (at, byte) in name.iter_mut().enumerate() {
            if *byte == b'\\' && halves.get(at) != Some(&true) {
                *byte = b'/';
            }
        }
    }
    if !is_utf_8 && !is_from_unix(record) {
        name = decode_string_complete_table(&name, &DECODING_TABLE_CP437).into_bytes();
    }
    match name.as_slice() {
        [drive, b':', b'/', ..] if drive.is_ascii_alphabetic() => {
            Err(EntryProblem::LeavesTree.of(&name))
        }
        _ => Ok(name),
    }
}

/// For each byte, whether it may be the second of a character. A zip does not name its encoding.
fn second_halves(name: &[u8]) -> Vec<bool> {
    let mut halves = vec![false; name.len()];
    for leads in LEAD_BYTES {
        let mut bytes = name.iter().enumerate();
        while let Some((_, first)) = bytes.next() {
            if leads.iter().any(|range| range.contains(first))
                && let Some((at, _)) = bytes.next()
            {
                halves[at] |= *first != E_ACUTE;
            }
        }
    }
    halves
}

/// Info-ZIP adds the name in UTF-8, with the checksum of the name that it stands for.
fn unicode_name<'r>(record: &'r ZipFileHeaderRecord<'_>, stored: &[u8]) -> Option<&'r [u8]> {
    let mut fields = record.extra_fields();
    let (_, field) = fields.find(|(id, _)| *id == ExtraFieldId::INFO_ZIP_UNICODE_PATH)?;
    let name = field.strip_prefix(&[1])?.strip_prefix(&rawzip::crc32(stored).to_le_bytes())?;
    (!name.is_empty()).then_some(name)
}
