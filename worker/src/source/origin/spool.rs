//! Writes bytes to a file as they arrive, and hashes and counts them on the way.

use std::{
    fs::File,
    io::{self, Read, Write},
};

use sha2::{Digest, Sha256};
use tokio_util::sync::CancellationToken;

use super::Fault;
use crate::source::{
    cache::{Cache, Meter, Space},
    tree::{Limit, TreeErrorKind},
};

const BUFFER_BYTES: usize = 256 << 10;

pub(super) struct Spool {
    /// Without a file, the bytes are only hashed.
    file: Option<File>,
    hasher: Sha256,
    bytes_left: u64,
    meter: Option<Meter>,
}

impl Spool {
    pub fn new(file: Option<File>, max_bytes: u64) -> Self {
        Self { file, hasher: Sha256::new(), bytes_left: max_bytes, meter: None }
    }

    /// For a file in the cache: makes room before each write.
    pub fn within(self, cache: &Cache) -> Self {
        Self { meter: Some(Meter::new(cache)), ..self }
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        self.bytes_left = self.bytes_left.checked_sub(bytes.len() as u64).ok_or(Limit::Bytes)?;
        if let Some(meter) = &mut self.meter {
            meter.take(Space::of_bytes(bytes.len() as u64))?;
        }
        self.hasher.update(bytes);
        Ok(self.file.iter_mut().try_for_each(|file| file.write_all(bytes))?)
    }

    /// Takes all that `reader` has, and gives the hash.
    pub fn drain(
        mut self,
        mut reader: impl Read,
        stop: &CancellationToken,
    ) -> Result<String, Fault> {
        let mut buffer = vec![0; BUFFER_BYTES];
        while !stop.is_cancelled() {
            match reader.read(&mut buffer) {
                Ok(0) => return Ok(self.sha256()),
                Ok(read) => self.write(&buffer[..read])?,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(TreeErrorKind::Io(error).into()),
            }
        }
        Err(TreeErrorKind::Stopped.into())
    }

    pub fn sha256(self) -> String {
        hex::encode(self.hasher.finalize())
    }
}

pub(super) fn check_sha256(expected: Option<&str>, found: &str) -> Result<(), Fault> {
    match expected.filter(|expected| *expected != found) {
        None => Ok(()),
        Some(expected) => {
            Err(Fault::ChecksumMismatch { expected: expected.to_owned(), found: found.to_owned() })
        }
    }
}
