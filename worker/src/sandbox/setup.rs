//! Runs one set-up command, and keeps the end of its output.

use std::{
    collections::VecDeque,
    pin::pin,
    time::{Duration, Instant},
};

use futures_util::{Stream, StreamExt, future::maybe_done};
use longshore_messages::{SetupCommand, SetupReport};
use tokio::time::{sleep, timeout};

use super::{SandboxError, Sandboxes};
use crate::engine::{
    Command, Container, EngineError, Exec, ExecState, NotBegun, Output, Reason, State,
    why_not_begun,
};

/// How much is kept of each of a command's two streams.
const TAIL_BYTES: usize = 32 << 10;
/// How often to ask whether a command has ended, while its output is still open.
const POLL: Duration = Duration::from_millis(250);
/// How long to read on after a command has ended. A daemon that it left may never close the output.
const DRAIN: Duration = Duration::from_secs(2);
/// A container that stops kills its commands, and the engine may report their end before its own.
pub(super) const KILLED: i64 = 137;
const STOP_SETTLE: Duration = Duration::from_millis(500);
/// What a shell answers for a program that it cannot run, and for one that it cannot find.
pub(super) const NOT_RUNNABLE: i64 = 126;
pub(super) const NOT_FOUND: i64 = 127;

/// What a command has done so far. It outlives a run that is cut off, so that the verdict can
/// still show the output.
#[derive(Default)]
pub struct Transcript {
    exit_code: Option<i64>,
    pub ran_out_of_memory: bool,
    began: Option<Instant>,
    duration: Option<Duration>,
    stdout: Tail,
    stderr: Tail,
}

#[derive(Default)]
struct Tail {
    bytes: VecDeque<u8>,
    is_truncated: bool,
}

impl Tail {
    fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend(bytes);
        let excess = self.bytes.len().saturating_sub(TAIL_BYTES);
        self.bytes.drain(..excess);
        self.is_truncated |= excess > 0;
    }

    fn text(&self) -> String {
        // The cut may have gone through a character.
        let is_rest = |byte: &&u8| self.is_truncated && **byte & 0xC0 == 0x80;
        let rest = self.bytes.iter().take(3).take_while(is_rest).count();
        String::from_utf8_lossy(&self.bytes.range(rest..).copied().collect::<Vec<_>>()).into_owned()
    }
}

impl Transcript {
    /// `None` if the command never began.
    pub fn report(&self) -> Option<SetupReport> {
        let mut report = SetupReport::default();
        report.exit_code = self.exit_code;
        report.out_of_memory = self.ran_out_of_memory;
        report.duration_ms = self.duration.unwrap_or(self.began?.elapsed()).as_millis() as u64;
        (report.stdout, report.stderr) = (self.stdout.text(), self.stderr.text());
        report.truncated = self.stdout.is_truncated || self.stderr.is_truncated;
        Some(report)
    }

    pub fn exit_code(&self) -> Option<i64> {
        self.exit_code
    }

    async fn read(
        &mut self,
        output: &mut (impl Stream<Item = Result<Output, EngineError>> + Unpin),
    ) -> Result<(), EngineError> {
        while let Some(frame) = output.next().await {
            match frame? {
                Output::Stdout(bytes) => self.stdout.push(&bytes),
                Output::Stderr(bytes) => self.stderr.push(&bytes),
            }
        }
        Ok(())
    }

    fn end(&mut self, exit_code: Option<i64>) {
        (self.exit_code, self.duration) = (exit_code, self.began.map(|began| began.elapsed()));
    }

    /// Gives a command that never began the exit code that a shell would, with the reason in `stderr`.
    fn note_if_not_begun(&mut self, program: &str) {
        let output = self.stdout.text() + &self.stderr.text();
        let Some(why) = self.exit_code.and_then(|code| why_not_begun(program, code, &output))
        else {
            return;
        };
        self.exit_code = Some(if why == NotBegun::Missing { NOT_FOUND } else { NOT_RUNNABLE });
        let said = std::mem::take(&mut self.stdout);
        self.stderr.bytes.extend(said.bytes);
    }

    /// Some engines refuse a command for which Docker 20.10 would give an exit code and output.
    fn refused(&mut self, error: EngineError) -> Result<(), EngineError> {
        match error {
            // The container has stopped or gone, which the caller finds next.
            error if matches!(error.reason(), Some(Reason::Conflict | Reason::NotFound)) => {
                self.began = None;
            }
            EngineError::Refused(refusal) => {
                self.began.get_or_insert_with(Instant::now);
                self.stderr.push(refusal.message.as_bytes());
                let is_missing = refusal.reason == Reason::NoSuchProgram;
                self.end(Some(if is_missing { NOT_FOUND } else { NOT_RUNNABLE }));
            }
            error => return Err(error),
        }
        Ok(())
    }
}

impl Sandboxes {
    /// Gives the id for [`Self::run_setup`]. `None` if the engine will not run the command.
    pub async fn prepare_setup(
        &self,
        container: &Container,
        setup: &SetupCommand,
        transcript: &mut Transcript,
    ) -> Result<Option<String>, EngineError> {
        let command = Command {
            words: setup.command.clone(),
            user: setup.user.clone(),
            workdir: setup.workdir.clone(),
            env: setup.env.iter().map(|(name, value)| format!("{name}={value}")).collect(),
            reads_input: false,
        };
        match self.engine.create_exec(&container.id, command).await {
            Ok(exec_id) => Ok(Some(exec_id)),
            Err(EngineError::Refused(refusal)) if refusal.status >= 500 => {
                // Podman answers 500 for a container that has stopped.
                let now = self.engine.inspect(&container.id).await?;
                let is_running = now.is_some_and(|now| now.state == State::Running);
                if is_running { Err(EngineError::Refused(refusal)) } else { Ok(None) }
            }
            Err(error) => transcript.refused(error).map(|()| None),
        }
    }

    /// Says whether the command's own process ended within `limit`. Neither that limit nor dropping
    /// the future ends it.
    pub async fn run_setup(
        &self,
        (container, exec_id): (&Container, &str),
        setup: &SetupCommand,
        transcript: &mut Transcript,
    ) -> Result<bool, EngineError> {
        let limit = setup.timeout_secs.map_or(Duration::MAX, Duration::from_secs);
        let mut out_of_memory = pin!(maybe_done(async {
            if container.has_memory_limit() {
                self.engine.out_of_memory(&container.id).await;
            } else {
                std::future::pending::<()>().await;
            }
        }));
        let has_ended = {
            let mut running = pin!(self.run_command(exec_id, limit, transcript));
            tokio::select! {
                biased;
                () = &mut out_of_memory => running.await?,
                has_ended = &mut running => has_ended?,
            }
        };
        transcript.note_if_not_begun(setup.command.first().map_or("", String::as_str));
        // The event may come after the end that it caused.
        let lag = if transcript.exit_code == Some(KILLED) { STOP_SETTLE } else { Duration::ZERO };
        transcript.ran_out_of_memory =
            container.has_memory_limit() && timeout(lag, out_of_memory).await.is_ok();
        Ok(has_ended)
    }

    async fn run_command(
        &self,
        exec_id: &str,
        limit: Duration,
        transcript: &mut Transcript,
    ) -> Result<bool, EngineError> {
        transcript.began = Some(Instant::now());
        let Exec { input: _open, output } = match self.engine.start_exec(exec_id).await {
            Ok(exec) => exec,
            Err(error) => return transcript.refused(error).map(|()| true),
        };
        let mut output = output.fuse();
        let exit_code = tokio::select! {
            exit_code = async {
                transcript.read(&mut output).await?;
                self.wait_for_exit(exec_id, Duration::ZERO).await
            } => exit_code?,
            exit_code = self.wait_for_exit(exec_id, POLL) => exit_code?,
            // Docker tells of a command's end only once it has closed the output that a daemon holds.
            () = sleep(limit) => match timeout(DRAIN + POLL, self.engine.exec_state(exec_id)).await {
                Ok(Ok(ExecState::Exited(code))) => Some(code),
                _ => return Ok(false),
            },
        };
        transcript.end(exit_code);
        timeout(DRAIN, transcript.read(&mut output)).await.unwrap_or(Ok(())).map(|()| true)
    }

    async fn wait_for_exit(
        &self,
        exec_id: &str,
        mut pause: Duration,
    ) -> Result<Option<i64>, EngineError> {
        loop {
            sleep(pause).await;
            match self.engine.exec_state(exec_id).await? {
                ExecState::Unfinished => pause = (2 * pause).clamp(Duration::from_millis(1), POLL),
                ExecState::Exited(code) => return Ok(Some(code)),
                ExecState::Forgotten => return Ok(None),
            }
        }
    }

    /// The container as it is after a command that ended with `exit_code`.
    pub async fn inspect_after_setup(
        &self,
        container: &Container,
        exit_code: Option<i64>,
    ) -> Result<Container, SandboxError> {
        let now = self.inspect(&container.reference()).await?;
        if now.exit_code.is_some() || exit_code.is_some_and(|code| code != KILLED) {
            return Ok(now);
        }
        sleep(STOP_SETTLE).await;
        self.inspect(&container.reference()).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tail_keeps_the_last_bytes_and_begins_at_a_character() {
        let mut tail = Tail::default();
        tail.push(b"a\xff");
        assert_eq!((tail.text().as_str(), tail.is_truncated), ("a\u{fffd}", false));
        tail.push("€".repeat(TAIL_BYTES).as_bytes());
        assert_eq!((tail.text(), tail.is_truncated), ("€".repeat(TAIL_BYTES / 3), true));
    }
}
