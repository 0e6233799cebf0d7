//! What the walk needs to know about an entry.

use std::{fs::File, io, time::Duration};

use rustix::fs::FileType;

/// This is in the year 2242. It is the last time that fits tar's octal field, which all unpackers agree on.
const LATEST_MTIME: i64 = 0o77_777_777_777;

#[derive(Clone, Copy, Debug)]
pub struct Stat {
    pub kind: FileType,
    /// Permission bits, with set-uid, set-gid and sticky.
    pub mode: u32,
    pub size: u64,
    pub mtime: i64,
    pub has_other_names: bool,
    /// This differs between two files, and between two states of one file if its ctime is sound.
    pub version: Version,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version([u64; 7]);

impl Version {
    pub(super) fn device(self) -> u64 {
        self.0[0]
    }

    pub(super) fn ctime(self) -> Duration {
        let [.., seconds, nanoseconds] = self.0;
        Duration::from_secs(seconds.cast_signed().max(0).unsigned_abs())
            + Duration::from_nanos(nanoseconds)
    }

    pub fn to_bytes(self) -> Vec<u8> {
        self.0.iter().flat_map(|part| part.to_be_bytes()).collect()
    }
}

impl Stat {
    pub fn of(file: &File) -> io::Result<Self> {
        Ok(rustix::fs::fstat(file)?.into())
    }

    /// What a listing says of an entry. Files with the same `link` are one.
    pub(super) fn listed(
        kind: FileType,
        (mode, mtime): (u32, i64),
        size: u64,
        link: Option<u64>,
    ) -> Self {
        let version =
            Version([0, link.unwrap_or(0), size, mtime.cast_unsigned(), mode.into(), 0, 0]);
        Self { kind, mode: mode & 0o7777, size, mtime, has_other_names: link.is_some(), version }
    }

    /// The mtime that a copy gets, whichever way it travels.
    pub fn kept_mtime(self) -> i64 {
        self.mtime.clamp(0, LATEST_MTIME)
    }

    /// The mode that a copy of a file gets, which is never set-uid or set-gid.
    pub fn kept_file_mode(self) -> u32 {
        self.mode & !0o6000
    }
}

impl From<rustix::fs::Stat> for Stat {
    #[allow(clippy::unnecessary_cast, reason = "the fields' types differ between platforms")]
    fn from(stat: rustix::fs::Stat) -> Self {
        Self {
            kind: FileType::from_raw_mode(stat.st_mode),
            mode: stat.st_mode as u32 & 0o7777,
            size: stat.st_size as u64,
            mtime: stat.st_mtime as i64,
            has_other_names: stat.st_nlink > 1,
            // The ctime changes even if a writer puts the old mtime back.
            version: Version([
                stat.st_dev as u64,
                stat.st_ino as u64,
                stat.st_size as u64,
                stat.st_mtime as u64,
                stat.st_mtime_nsec as u64,
                stat.st_ctime as u64,
                stat.st_ctime_nsec as u64,
            ]),
        }
    }
}
