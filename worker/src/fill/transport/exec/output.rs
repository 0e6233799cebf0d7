//! What the image's programs printed, as errors show it.

use std::path::Path;

use super::{Flavor, diagnostics};
use crate::{
    call::{Keep, Transcript},
    fill::transport::TransportError,
    printable,
    source::tree,
};

const MAX_BYTES: usize = 64 << 10;
const EXCERPT_BYTES: usize = 2 << 10;

pub(super) fn transcript() -> Transcript {
    Transcript::new(Keep::First(MAX_BYTES))
}

/// Fails if the program has printed too much. Its stdout may exceed the usual bound by `allowance`.
pub(super) fn check_size(said: &Transcript, allowance: u64) -> Result<(), TransportError> {
    match said.stderr.is_cut() || said.stdout.bytes > MAX_BYTES as u64 + allowance {
        true => Err(TransportError::TarTooVerbose(excerpt(said))),
        false => Ok(()),
    }
}

/// The start of its stderr, or failing that of its stdout, on one line.
pub(super) fn excerpt(said: &Transcript) -> String {
    let text = if said.stderr.kept.is_empty() { &said.stdout.kept } else { &said.stderr.kept };
    let lines = text[..text.len().min(EXCERPT_BYTES)]
        .split(|&byte| byte == b'\n')
        .map(<[u8]>::trim_ascii)
        .filter(|line| !line.is_empty());
    lines.take(5).map(printable::text).collect::<Vec<_>>().join(" | ")
}

/// The error of a tar in `directory`, if it names a file that it could not write.
pub(super) fn write_error(
    said: &Transcript,
    flavor: Flavor,
    directory: &str,
) -> Option<TransportError> {
    let (fault, name) = diagnostics::write_fault(flavor, &said.stderr.kept)?;
    let path = tree::join(Path::new(directory), &name).components().collect();
    Some(TransportError::Write { unpacker: "tar", path, fault, said: excerpt(said) })
}

/// The error of a tar that did not finish its work. `how` says how it ended.
pub(super) fn failure(
    said: &Transcript,
    flavor: Flavor,
    directory: &str,
    how: &str,
) -> TransportError {
    let other = || TransportError::TarFailed { how: how.to_owned(), said: excerpt(said) };
    write_error(said, flavor, directory).unwrap_or_else(other)
}
