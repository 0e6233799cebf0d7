//! What a command has printed, within bounds, and how it ended.

use std::time::Duration;

use futures_util::StreamExt;
use tokio::time::timeout;

use crate::engine::{EngineError, Output, Process};

/// How long a command may run on after its output has ended.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

/// Which bytes of a long stream are kept.
#[derive(Clone, Copy)]
pub enum Keep {
    First(usize),
    Last(usize),
}

pub struct Transcript {
    pub stdout: Printed,
    pub stderr: Printed,
    /// `None` until the command has ended, and for good if the engine has lost track of it.
    pub exit_code: Option<i64>,
    /// Whether the output broke off. That also happens if a command ends before it has read its input.
    pub is_broken: bool,
}

/// One of a command's two streams.
pub struct Printed {
    keep: Keep,
    pub kept: Vec<u8>,
    /// These count the whole stream.
    pub bytes: u64,
    pub lines: u64,
}

impl Printed {
    pub fn push(&mut self, bytes: &[u8]) {
        self.bytes += bytes.len() as u64;
        self.lines += bytes.iter().filter(|&&byte| byte == b'\n').count() as u64;
        self.kept.extend_from_slice(bytes);
        match self.keep {
            Keep::First(limit) => self.kept.truncate(limit),
            Keep::Last(limit) => drop(self.kept.drain(..self.kept.len().saturating_sub(limit))),
        }
    }

    pub fn is_cut(&self) -> bool {
        self.bytes > self.kept.len() as u64
    }

    pub fn text(&self) -> String {
        // The cut may have gone through a character.
        let is_rest = |byte: &&u8| self.is_cut() && **byte & 0xC0 == 0x80;
        let rest = self.kept.iter().take(3).take_while(is_rest).count();
        String::from_utf8_lossy(&self.kept[rest..]).into_owned()
    }
}

impl Transcript {
    pub fn new(keep: Keep) -> Self {
        let empty = || Printed { keep, kept: Vec::new(), bytes: 0, lines: 0 };
        Self { stdout: empty(), stderr: empty(), exit_code: None, is_broken: false }
    }

    pub fn add(&mut self, frame: &Output) {
        match frame {
            Output::Stdout(bytes) => self.stdout.push(bytes),
            Output::Stderr(bytes) => self.stderr.push(bytes),
        }
    }

    /// Follows a command to its end, or until `may_go_on` says no.
    pub async fn follow(
        &mut self,
        process: &mut Process,
        may_go_on: impl Fn(&Self) -> bool,
    ) -> Result<(), EngineError> {
        while let Some(frame) = process.output.next().await {
            let Ok(frame) = frame else {
                self.is_broken = true;
                break;
            };
            self.add(&frame);
            if !may_go_on(self) {
                return Ok(());
            }
        }
        let still_running = "a command is still running in the container after its output ended";
        let ended = timeout(EXIT_TIMEOUT, process.handle.wait()).await;
        self.exit_code = ended.map_err(|_| EngineError::Broken(still_running.to_owned()))??;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_bytes_begin_at_a_character() {
        let mut printed = Transcript::new(Keep::Last(10)).stdout;
        printed.push(b"a\xff");
        assert_eq!((printed.text().as_str(), printed.is_cut()), ("a\u{fffd}", false));
        printed.push("€".repeat(10).as_bytes());
        assert_eq!((printed.text(), printed.is_cut()), ("€".repeat(3), true));
    }
}
