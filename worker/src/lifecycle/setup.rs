//! A job's set-up commands, one after another.

use std::time::Duration;

use longshore_messages::{SetupCommand, SetupReport};

use super::{JobError, holding::Resource, job::Run};
use crate::{
    engine::{Container, EngineError},
    printable,
    sandbox::{SandboxError, Transcript},
    telemetry::Phase,
};

/// How much of a program's name an error shows.
const SHOWN_CHARACTERS: usize = 100;

impl Run<'_> {
    /// Gives the container as the last command left it.
    pub async fn set_up(&mut self, mut container: Container) -> Result<Container, JobError> {
        let (job, timings) = (self.job, self.timings);
        let running = async {
            for setup in &job.setup {
                container = self.run_command(&container, setup).await?;
            }
            Ok(container)
        };
        timings.time(Phase::Setup, running).await
    }

    async fn run_command(
        &mut self,
        container: &Container,
        setup: &SetupCommand,
    ) -> Result<Container, JobError> {
        let sandboxes = &self.lifecycle.sandboxes;
        let command = describe(self.transcripts.len(), setup);
        let transcript = self.transcripts.push_mut(Transcript::default());
        if let Some(exec_id) = sandboxes.prepare_setup(container, setup, transcript).await? {
            self.apply(|record| record.begin_execs(std::slice::from_ref(&exec_id))).await;
            if let Some(transcript) = self.transcripts.last_mut()
                && !sandboxes.run_setup((container, &exec_id), setup, transcript).await?
            {
                let limit = Duration::from_secs(setup.timeout_secs.unwrap_or_default());
                return Err(SandboxError::SetupTimedOut { command, limit }.into());
            }
        }
        let exit_code = self.transcripts.last().and_then(Transcript::exit_code);
        let now = sandboxes.inspect_after_setup(container, exit_code).await?;
        let has_stopped = now.exit_code.is_some() || now.has_changed_since(container);
        let ran_out_of_memory = self.transcripts.last().is_some_and(|it| it.ran_out_of_memory);
        match exit_code {
            _ if has_stopped => Err(SandboxError::StoppedInSetup {
                command,
                stop: sandboxes.stop_of(self.job, &now).await,
            }),
            Some(exit_code) if exit_code != 0 && setup.check && ran_out_of_memory => {
                Err(SandboxError::SetupOutOfMemory { command, exit_code })
            }
            Some(exit_code) if exit_code != 0 && setup.check => {
                let program_has_spaces =
                    setup.command.first().is_some_and(|program| program.contains(' '));
                Err(SandboxError::SetupExited { command, exit_code, program_has_spaces })
            }
            Some(_) => Ok(now),
            None => Err(EngineError::Broken(format!("it lost track of {command}")).into()),
        }
        .map_err(JobError::from)
    }

    /// What the verdict says of the commands. `None` for a job that has none.
    pub fn setup_reports(&self) -> Option<Vec<SetupReport>> {
        let reports = self.transcripts.iter().filter_map(Transcript::report);
        (!self.job.setup.is_empty()).then(|| reports.collect())
    }

    /// Names the command that was running when the job's time ran out, if one was.
    pub fn blame_setup(&self, error: JobError) -> JobError {
        match (error, self.job.setup.iter().take(self.transcripts.len()).enumerate().next_back()) {
            (JobError::TimedOut(limit), Some((index, setup))) => {
                JobError::TimedOutInSetup { command: describe(index, setup), limit }
            }
            (error, _) => error,
        }
    }

    /// Ends a command that still runs in the container of a failed job. An engine cannot kill one
    /// command, so this stops the container, whose files stay.
    pub async fn end_setup(&self) {
        let engine = self.lifecycle.engine();
        for holding in self.record.holdings.iter().filter(|_| !self.job.setup.is_empty()) {
            let Resource::Exec { id, container_id } = &holding.resource else { continue };
            let ending = async {
                match engine.running_command(id).await? {
                    Some(_) => engine.kill(container_id).await,
                    None => Ok(()),
                }
            };
            if let Err(error) = ending.await {
                tracing::warn!(%error, "cannot end the set-up command");
            }
        }
    }
}

/// The arguments are left out, since people put secrets there and errors are logged.
fn describe(index: usize, setup: &SetupCommand) -> String {
    let first = setup.command.first().and_then(|word| word.split_whitespace().next());
    let program: String = first.unwrap_or_default().chars().take(SHOWN_CHARACTERS).collect();
    format!("setup[{index}] (`{}`)", printable::text(program))
}
