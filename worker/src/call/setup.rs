//! A job's set-up commands, one after another.

use std::time::Duration;

use futures_util::TryStreamExt;
use longshore_messages::{Job, SetupCommand, SetupReport};
use tokio::time::{Instant, sleep, timeout};

use super::{Keep, Transcript};
use crate::{
    engine::{
        Command, Container, EngineError, NOT_FOUND, NOT_RUNNABLE, NotBegun, Process, Reason,
        why_not_begun,
    },
    printable,
    sandbox::{Containers, SandboxError, Stop},
};

/// How much is kept of each of a command's two streams.
const KEEP: Keep = Keep::Last(32 << 10);
/// Most commands close their output sooner than this, and cost the engine one question.
const FIRST_LOOK: Duration = Duration::from_millis(250);
/// How long to read on after a command has ended. A daemon that it left may never close the output.
const DRAIN: Duration = Duration::from_secs(2);
/// A container that stops kills its commands, and the engine may report their end before its own.
const KILLED: i64 = 137;
const STOP_LAG: Duration = Duration::from_millis(500);
/// How much of a program's name an error shows.
const SHOWN_CHARACTERS: usize = 100;

#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error(transparent)]
    Sandbox(#[from] SandboxError),
    #[error("{command} exited with code {exit_code}; see its output in `setup`, {advice}")]
    Exited { command: String, exit_code: i64, advice: &'static str },
    #[error(
        "{command} ran out of memory, and exited with code {exit_code}; make it use less, or raise the limit in the container's profile"
    )]
    OutOfMemory { command: String, exit_code: i64 },
    #[error("the container stopped{} before {command} was done; {stop}", .stop.how())]
    Stopped { command: String, stop: Stop },
    #[error("{command} took longer than {}; see its output in `setup`, or raise its `timeout_secs`", humantime::format_duration(*.limit))]
    TimedOut { command: String, limit: Duration },
}

/// The set-up of one attempt. It outlives a run that is cut off, so that the verdict can still show the output.
pub struct Setup<'a> {
    job: &'a Job,
    begun: Vec<Begun>,
}

struct Begun {
    at: Instant,
    /// `None` until it has ended.
    took: Option<Duration>,
    transcript: Transcript,
    ran_out_of_memory: bool,
}

impl<'a> Setup<'a> {
    pub fn of(job: &'a Job) -> Self {
        Self { job, begun: Vec::new() }
    }

    /// Gives the container as the last command left it.
    pub async fn run(
        &mut self,
        containers: &Containers,
        mut container: Container,
    ) -> Result<Container, SetupError> {
        for (index, setup) in self.job.setup.iter().enumerate() {
            let command = describe(index, setup);
            let (exit_code, ran_out_of_memory) = match spawn(containers, &container, setup).await? {
                Some(process) => {
                    let begun = self.begun.push_mut(Begun::now());
                    if !begun.follow(process, setup).await.map_err(SandboxError::from)? {
                        let limit = Duration::from_secs(setup.timeout_secs.unwrap_or_default());
                        return Err(SetupError::TimedOut { command, limit });
                    }
                    (begun.transcript.exit_code, begun.ran_out_of_memory)
                }
                None => (None, false),
            };
            let mut now = containers.inspect(&container.reference()).await?;
            if now.exit_code.is_none() && exit_code.is_none_or(|code| code == KILLED) {
                sleep(STOP_LAG).await;
                now = containers.inspect(&container.reference()).await?;
            }
            if now.exit_code.is_some() || now.has_changed_since(&container) {
                let stop = containers.stop_of(self.job, &now).await;
                return Err(SetupError::Stopped { command, stop });
            }
            let lost = || EngineError::Broken(format!("it lost track of {command}"));
            match exit_code.ok_or_else(lost).map_err(SandboxError::from)? {
                exit_code if exit_code == 0 || !setup.check => container = now,
                exit_code if ran_out_of_memory => {
                    return Err(SetupError::OutOfMemory { command, exit_code });
                }
                exit_code => {
                    let advice = advice(exit_code, setup);
                    return Err(SetupError::Exited { command, exit_code, advice });
                }
            }
        }
        Ok(container)
    }

    /// What the verdict says of the commands. `None` for a job that has none.
    pub fn reports(&self) -> Option<Vec<SetupReport>> {
        (!self.job.setup.is_empty()).then(|| self.begun.iter().map(Begun::report).collect())
    }

    pub fn has_begun(&self) -> bool {
        !self.begun.is_empty()
    }

    /// What errors call the command that has begun and not ended, if there is one.
    pub fn unfinished(&self) -> Option<String> {
        let (index, (begun, setup)) =
            self.begun.iter().zip(&self.job.setup).enumerate().next_back()?;
        begun.took.is_none().then(|| describe(index, setup))
    }
}

/// `None` if the container has stopped or gone, which the caller finds next.
async fn spawn(
    containers: &Containers,
    container: &Container,
    setup: &SetupCommand,
) -> Result<Option<Process>, SandboxError> {
    let command = Command {
        words: setup.command.clone(),
        user: setup.user.clone(),
        workdir: setup.workdir.clone(),
        env: setup.env.iter().map(|(name, value)| format!("{name}={value}")).collect(),
        reads_input: false,
        watches_memory: container.has_memory_limit(),
    };
    match containers.engine().spawn(&container.id, command).await {
        Err(error) if matches!(error.reason(), Some(Reason::Conflict | Reason::NotFound)) => {
            Ok(None)
        }
        spawned => Ok(Some(spawned?)),
    }
}

impl Begun {
    fn now() -> Self {
        let transcript = Transcript::new(KEEP);
        Self { at: Instant::now(), took: None, transcript, ran_out_of_memory: false }
    }

    /// Says whether the command ended within its time limit. Nothing here ends it.
    async fn follow(
        &mut self,
        process: Process,
        setup: &SetupCommand,
    ) -> Result<bool, EngineError> {
        let Process { input: _open, mut output, mut handle } = process;
        let limit = setup.timeout_secs.map_or(Duration::MAX, Duration::from_secs);
        let mut is_open = true;
        let mut read = async |transcript: &mut Transcript| {
            while is_open && let Some(frame) = output.try_next().await? {
                transcript.add(&frame);
            }
            is_open = false;
            Ok::<_, EngineError>(())
        };
        let exit_code = tokio::select! {
            biased;
            exit_code = async { read(&mut self.transcript).await?; handle.wait().await } => exit_code?,
            exit_code = async { sleep(FIRST_LOOK).await; handle.wait().await } => exit_code?,
            // Docker tells of a command's end only once it has closed the output that a daemon holds.
            () = sleep(limit) => match timeout(DRAIN + FIRST_LOOK, handle.wait()).await {
                Ok(Ok(Some(code))) => Some(code),
                _ => return Ok(false),
            },
        };
        (self.transcript.exit_code, self.took) = (exit_code, Some(self.at.elapsed()));
        timeout(DRAIN, read(&mut self.transcript)).await.unwrap_or(Ok(()))?;
        self.note_if_never_run(setup.command.first().map_or("", String::as_str));
        self.ran_out_of_memory = handle.ran_out_of_memory().await;
        Ok(true)
    }

    /// Gives a command that the runtime could not run the exit code that a shell would.
    fn note_if_never_run(&mut self, program: &str) {
        let said = self.transcript.stdout.text() + &self.transcript.stderr.text();
        let code = self.transcript.exit_code;
        let Some(why) = code.and_then(|code| why_not_begun(program, code, &said)) else { return };
        self.transcript = Transcript::new(KEEP);
        self.transcript.stderr.push(said.as_bytes());
        self.transcript.exit_code =
            Some(if why == NotBegun::Missing { NOT_FOUND } else { NOT_RUNNABLE });
    }

    fn report(&self) -> SetupReport {
        let Transcript { stdout, stderr, exit_code, .. } = &self.transcript;
        let mut report = SetupReport::default();
        report.exit_code = *exit_code;
        report.out_of_memory = self.ran_out_of_memory;
        report.duration_ms = self.took.unwrap_or(self.at.elapsed()).as_millis() as u64;
        report.stdout = stdout.text();
        report.stderr = stderr.text();
        report.truncated = stdout.is_cut() || stderr.is_cut();
        report
    }
}

/// The arguments are left out, since people put secrets there and errors are logged.
fn describe(index: usize, setup: &SetupCommand) -> String {
    let first = setup.command.first().and_then(|word| word.split_whitespace().next());
    let program: String = first.unwrap_or_default().chars().take(SHOWN_CHARACTERS).collect();
    format!("setup[{index}] (`{}`)", printable::text(program))
}

fn advice(exit_code: i64, setup: &SetupCommand) -> &'static str {
    let program_has_spaces = setup.command.first().is_some_and(|program| program.contains(' '));
    match exit_code {
        NOT_RUNNABLE | NOT_FOUND if program_has_spaces => {
            r#"and give each argument as an item of its own, or use a shell, as in ["sh", "-c", "..."]"#
        }
        NOT_RUNNABLE | NOT_FOUND => {
            "and check that its program, `user` and `workdir` exist in the image, that a script's `#!` line names a program there and ends in no CR, and that no argument has more than 128 KiB"
        }
        KILLED => "and check the container's memory limit, since it was killed",
        _ => "or set `check` to false to go on after it",
    }
}
