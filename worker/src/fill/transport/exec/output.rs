//! What a command in the container printed, within bounds.

use std::path::Path;

use futures_util::{Stream, StreamExt};

use super::{Flavor, diagnostics};
use crate::{
    engine::{EngineError, Output},
    fill::transport::TransportError,
    printable,
    source::tree,
};

const MAX_BYTES: usize = 64 << 10;
const EXCERPT_BYTES: usize = 2 << 10;

#[derive(Default)]
pub(super) struct Transcript {
    /// Only the start of stdout is kept, since it may be a long list of names.
    pub stdout_start: Vec<u8>,
    pub stdout_bytes: u64,
    pub stdout_lines: u64,
    pub stderr: Vec<u8>,
    is_too_long: bool,
}

impl Transcript {
    /// Reads until the output ends, breaks, or grows too long. Its stdout may exceed the usual
    /// bound by `allowance`.
    pub async fn record(
        mut output: impl Stream<Item = Result<Output, EngineError>> + Unpin,
        allowance: impl Fn() -> u64,
    ) -> Self {
        let mut transcript = Self::default();
        while !transcript.is_too_long
            && let Some(Ok(frame)) = output.next().await
        {
            transcript.add(&frame);
            transcript.is_too_long |= transcript.stdout_bytes > MAX_BYTES as u64 + allowance();
        }
        transcript
    }

    /// What a program that the engine could not find would have said, and its exit code.
    pub fn of_missing_program(message: &str) -> (Self, Option<i64>) {
        let mut transcript = Self::default();
        transcript.add_stderr(message.as_bytes());
        (transcript, Some(diagnostics::NOT_FOUND_STATUS))
    }

    pub fn add(&mut self, frame: &Output) {
        match frame {
            Output::Stderr(bytes) => self.add_stderr(bytes),
            Output::Stdout(bytes) => {
                append_up_to(EXCERPT_BYTES, &mut self.stdout_start, bytes);
                self.stdout_bytes += bytes.len() as u64;
                self.stdout_lines += bytes.iter().filter(|&&byte| byte == b'\n').count() as u64;
            }
        }
    }

    pub fn add_stderr(&mut self, bytes: &[u8]) {
        self.is_too_long |= self.stderr.len() + bytes.len() > MAX_BYTES;
        append_up_to(MAX_BYTES, &mut self.stderr, bytes);
    }

    /// The start of its stderr, or failing that of its stdout, on one line.
    pub fn excerpt(&self) -> String {
        let text = if self.stderr.is_empty() { &self.stdout_start } else { &self.stderr };
        let lines = text[..text.len().min(EXCERPT_BYTES)]
            .split(|&byte| byte == b'\n')
            .map(<[u8]>::trim_ascii)
            .filter(|line| !line.is_empty());
        lines.take(5).map(printable::text).collect::<Vec<_>>().join(" | ")
    }

    pub fn check_size(&self) -> Result<(), TransportError> {
        if self.is_too_long { Err(TransportError::TarTooVerbose(self.excerpt())) } else { Ok(()) }
    }

    /// The error of a tar that did not finish its work in `directory`. `how` says how it ended.
    pub fn error(&self, flavor: Flavor, directory: &str, how: &str) -> TransportError {
        let said = self.excerpt();
        match (diagnostics::write_fault(flavor, &self.stderr), self.check_size()) {
            (Some((fault, name)), _) => {
                let path = tree::join(Path::new(directory), &name).components().collect();
                TransportError::Write { unpacker: "tar", path, fault, said }
            }
            (None, Err(too_long)) => too_long,
            (None, Ok(())) => TransportError::TarFailed { how: how.to_owned(), said },
        }
    }
}

fn append_up_to(limit: usize, kept: &mut Vec<u8>, bytes: &[u8]) {
    kept.extend(bytes.iter().take(limit.saturating_sub(kept.len())));
}
