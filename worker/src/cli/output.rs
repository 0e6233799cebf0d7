//! Writing lines. `println!` would panic on a closed pipe.

use std::{
    fmt::Display,
    io::{self, Write},
};

use super::exit::CliError;
use crate::printable;

/// A result, on stdout.
pub(super) fn line(text: impl Display) -> Result<(), CliError> {
    writeln!(io::stdout(), "{text}").map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => CliError::ClosedPipe,
        _ => CliError::Unavailable(format!("cannot write to standard output: {error}")),
    })
}

/// Anything else, on stderr.
pub(super) fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// `json` with `--json`, else `text`.
pub(super) fn either(
    as_json: bool,
    json: &serde_json::Value,
    text: impl Display,
) -> Result<(), CliError> {
    if as_json { line(printable::json(json.to_string())) } else { line(text) }
}
