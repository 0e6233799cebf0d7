//! A job's set-up commands, one after another.

use std::time::Duration;

use longshore_messages::{Job, SetupCommand, SetupReport};
use tokio::time::{Instant, sleep, timeout};

use super::{GuestError, Guests, Keep, Transcript};
use crate::{
    engine::{Command, Container, EngineError, NOT_FOUND, NOT_RUNNABLE},
    printable,
    sandbox::{Containers, SandboxError, Stop},
};

/// How much is kept of each of a command's two streams.
const KEEP: Keep = Keep::Last(32 << 10);
const KILLED: i64 = 137;
/// A container that stops kills its guest, and the engine reports that before its own end.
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
        (containers, guests): (&Containers, &Guests),
        mut container: Container,
    ) -> Result<Container, SetupError> {
        for (index, setup) in self.job.setup.iter().enumerate() {
            let command = describe(index, setup);
            let limit = setup.timeout_secs.map_or(Duration::MAX, Duration::from_secs);
            let begun = self.begun.push_mut(Begun::now());
            let Ok(followed) = timeout(limit, begun.follow(guests, &container, setup)).await else {
                return Err(SetupError::TimedOut { command, limit });
            };
            let (exit_code, ran_out_of_memory) =
                (begun.transcript.exit_code, begun.ran_out_of_memory);
            let mut now = containers.inspect(&container.reference()).await?;
            if now.exit_code.is_none() && exit_code.is_none_or(|code| code == KILLED) {
                sleep(STOP_LAG).await;
                now = containers.inspect(&container.reference()).await?;
            }
            if now.exit_code.is_some() || now.has_changed_since(&container) {
                let stop = containers.stop_of(self.job, &now).await;
                return Err(SetupError::Stopped { command, stop });
            }
            let lost = || {
                EngineError::Guest(format!(
                    "something in the container killed the process that waited for {command}"
                ))
            };
            match followed.and_then(|()| exit_code.ok_or_else(lost)).map_err(SandboxError::from)? {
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

    /// What errors call the command that has begun and not ended, if there is one.
    pub fn unfinished(&self) -> Option<String> {
        let (index, (begun, setup)) =
            self.begun.iter().zip(&self.job.setup).enumerate().next_back()?;
        begun.took.is_none().then(|| describe(index, setup))
    }
}

impl Begun {
    fn now() -> Self {
        let transcript = Transcript::new(KEEP);
        Self { at: Instant::now(), took: None, transcript, ran_out_of_memory: false }
    }

    /// Dropping the future kills the command.
    async fn follow(
        &mut self,
        guests: &Guests,
        container: &Container,
        setup: &SetupCommand,
    ) -> Result<(), EngineError> {
        let command = Command {
            words: setup.command.clone(),
            user: setup.user.clone(),
            workdir: setup.workdir.clone(),
            env: setup.env.iter().map(|(name, value)| format!("{name}={value}")).collect(),
            reads_input: false,
        };
        let mut process = guests.spawn(container, command).await?;
        self.transcript.follow(&mut process, |_| true).await?;
        (self.took, self.ran_out_of_memory) =
            (Some(self.at.elapsed()), process.handle.ran_out_of_memory());
        if self.transcript.is_broken { Err(GuestError::HungUp.into()) } else { Ok(()) }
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
