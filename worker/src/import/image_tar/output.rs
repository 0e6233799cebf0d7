//! What a command in the container printed, within bounds.

use futures_util::{Stream, StreamExt};
use longshore_messages::ErrorCode;

use crate::{
    engine::{EngineError, Output},
    failure::Failure,
    import::complaint,
    printable,
};

const KEPT_BYTES: usize = 2 << 10;
const MAX_BYTES: u64 = 64 << 10;

#[derive(Default)]
pub(super) struct Transcript {
    stdout_start: Vec<u8>,
    stderr_start: Vec<u8>,
    stdout_bytes: u64,
    stderr_bytes: u64,
    pub stdout_lines: u64,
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
            match frame {
                Output::Stderr(bytes) => transcript.add_stderr(&bytes),
                Output::Stdout(bytes) => {
                    keep_start(&mut transcript.stdout_start, &bytes);
                    transcript.stdout_bytes += bytes.len() as u64;
                    transcript.stdout_lines +=
                        bytes.iter().filter(|&&byte| byte == b'\n').count() as u64;
                    transcript.is_too_long |= transcript.stdout_bytes > MAX_BYTES + allowance();
                }
            }
        }
        transcript
    }

    pub fn add_stderr(&mut self, bytes: &[u8]) {
        keep_start(&mut self.stderr_start, bytes);
        self.stderr_bytes += bytes.len() as u64;
        self.is_too_long |= self.stderr_bytes > MAX_BYTES;
    }

    /// The start of its stderr, or failing that of its stdout, on one line.
    pub fn words(&self) -> String {
        let start =
            if self.stderr_start.is_empty() { &self.stdout_start } else { &self.stderr_start };
        let lines = start
            .split(|&byte| byte == b'\n')
            .map(<[u8]>::trim_ascii)
            .filter(|line| !line.is_empty());
        lines.take(5).map(printable::text).collect::<Vec<_>>().join(" | ")
    }

    /// What follows `prefix` in its stderr.
    pub fn stderr_after(&self, prefix: &str) -> Option<String> {
        Some(String::from_utf8_lossy(&self.stderr_start).split_once(prefix)?.1.to_owned())
    }

    pub fn check_size(&self) -> Result<(), Failure> {
        if !self.is_too_long {
            return Ok(());
        }
        let message = format!(
            "the container's tar printed more than 64 KiB, beginning: {}; check the image's tar",
            self.words()
        );
        Err(Failure::new(ErrorCode::LimitExceeded, message))
    }

    /// The failure of a tar that did not finish its work on `dest`, and `ended` as told.
    pub fn failure(&self, dest: &str, ended: &str) -> Failure {
        let words = self.words();
        let known =
            complaint::recognise("tar", &words, dest).filter(|_| !self.stderr_start.is_empty());
        known.or_else(|| self.check_size().err()).unwrap_or_else(|| {
            let message = format!("the container's tar {ended}, saying: {words}; check the container, or set `transport` to `archive`");
            Failure::new(ErrorCode::EngineError, message)
        })
    }
}

fn keep_start(start: &mut Vec<u8>, bytes: &[u8]) {
    start.extend(bytes.iter().take(KEPT_BYTES.saturating_sub(start.len())));
}
