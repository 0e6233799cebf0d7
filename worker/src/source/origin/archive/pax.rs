//! The extended headers of a tar, which replace fields of the next entry.

use super::{Fault, error::damaged, header::until_nul, sparse::SparseRecords};

#[derive(Default)]
pub(super) struct Overrides {
    pub name: Option<Vec<u8>>,
    pub link_target: Option<Vec<u8>>,
    /// GNU's own extensions give these two. They yield to the two above.
    pub long_name: Option<Vec<u8>>,
    pub long_link_target: Option<Vec<u8>>,
    pub size: Option<u64>,
    pub mtime: Option<i64>,
    pub sparse: SparseRecords,
}

impl Overrides {
    /// Each record is `LENGTH KEY=VALUE\n`. A value may hold any byte, so only the length ends it.
    pub fn add_pax(&mut self, mut records: &[u8]) -> Result<(), Fault> {
        while records.first().is_some_and(|&byte| byte != 0) {
            let (key, value, rest) =
                split_record(records).ok_or_else(|| damaged("an extended header is malformed"))?;
            records = rest;
            // An empty value takes the override back.
            let text = (!value.is_empty()).then_some(value);
            match key {
                b"path" => self.name = text.map(until_nul).map(Vec::from),
                b"linkpath" => self.link_target = text.map(until_nul).map(Vec::from),
                b"size" => self.size = text.map(number).transpose()?,
                b"mtime" => self.mtime = text.and_then(whole_seconds),
                _ => self.sparse.add(key, value)?,
            }
        }
        Ok(())
    }
}

fn split_record(records: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let digits = records.iter().position(|&byte| byte == b' ')?;
    let length = usize::try_from(number(&records[..digits]).ok()?).ok()?;
    let (record, rest) = records.split_at_checked(length)?;
    let pair = record.get(digits + 1..)?.strip_suffix(b"\n")?;
    let equals = pair.iter().position(|&byte| byte == b'=')?;
    Some((&pair[..equals], &pair[equals + 1..], rest))
}

pub(super) fn number(digits: &[u8]) -> Result<u64, Fault> {
    let parsed = str::from_utf8(digits).ok().and_then(|digits| digits.parse().ok());
    parsed.ok_or_else(|| damaged("an extended header has a malformed number"))
}

fn whole_seconds(time: &[u8]) -> Option<i64> {
    str::from_utf8(time).ok()?.split('.').next()?.parse().ok()
}
