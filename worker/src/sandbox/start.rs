//! Starting a container, and saying why one has stopped.

use std::{fmt, time::Duration};

use longshore_messages::{ContainerRef, Job};
use tokio::time::{Instant, sleep};

use super::{SandboxError, Sandboxes};
use crate::{
    blocking,
    engine::{Container, EngineError, State},
    fill::rootfs,
    printable,
};

/// The engine learns about 10 ms after a start that the container's command has ended at once.
const SETTLE: Duration = Duration::from_millis(25);
/// On a busy host it takes longer. This bounds the wait for a container that shows signs of that.
const LONGEST_SETTLE: Duration = Duration::from_secs(2);
const LOG_INTRO: &str = ". Its log ends: ";

/// How a container has stopped.
#[derive(Debug)]
pub struct Stop {
    pub exit_code: Option<i64>,
    ran_out_of_memory: bool,
    /// The program of an entrypoint that the job did not choose.
    foreign_entrypoint: Option<String>,
    log: Vec<u8>,
}

impl Sandboxes {
    /// Gives the container as it is then. This is safe to repeat: a container that the job created
    /// is started once only.
    pub async fn start(
        &self,
        job: &Job,
        container: &ContainerRef,
    ) -> Result<Container, SandboxError> {
        let now = self.inspect(container).await?;
        if now.state != State::Stopped || (job.create.is_some() && !now.was_never_started) {
            return Ok(now);
        }
        self.engine.start(&now.id).await.map_err(|error| match error {
            error if error.is_out_of_space() => error.into(),
            EngineError::Refused(refusal) => SandboxError::StartRefused(refusal.message),
            other => other.into(),
        })?;
        let give_up_at = Instant::now() + LONGEST_SETTLE;
        loop {
            sleep(SETTLE).await;
            let now = self.inspect(container).await?;
            if now.exit_code.is_some()
                || Instant::now() > give_up_at
                || self.has_settled(&now).await?
            {
                return Ok(now);
            }
        }
    }

    async fn has_settled(&self, container: &Container) -> Result<bool, EngineError> {
        if self.engine.is_local() && !self.engine.has_own_kernel(container).await? {
            let seen = container.clone();
            if let Some(has_settled) = blocking::run(move |_| rootfs::has_settled(&seen)).await {
                return Ok(has_settled);
            }
        }
        // Without an init, the start itself fails for a program that is missing.
        if !container.has_init {
            return Ok(true);
        }
        for path in container.program_paths.iter().rev() {
            match self.engine.stat(&container.id, path).await {
                Ok(found)
                    if found.as_ref().is_none_or(|it| it.is_directory || it.mode & 0o111 == 0) => {}
                _ => return Ok(true),
            }
        }
        Ok(false)
    }

    /// Fails if a container that the job has started is of no use any more. A job may give a
    /// command that is meant to end.
    pub async fn check_running(
        &self,
        job: &Job,
        container: &Container,
    ) -> Result<(), SandboxError> {
        let create = job.create.as_ref();
        let is_own_command = create.is_some_and(|create| {
            create.command.is_some() || create.entrypoint.iter().any(|words| !words.is_empty())
        });
        match container.exit_code {
            None => Ok(()),
            Some(0) if is_own_command => Ok(()),
            Some(_) => Err(SandboxError::Exited(self.stop_of(job, container).await)),
        }
    }

    pub async fn stop_of(&self, job: &Job, container: &Container) -> Stop {
        let is_foreign = job.create.as_ref().is_some_and(|create| create.entrypoint.is_none());
        Stop {
            exit_code: container.exit_code,
            ran_out_of_memory: container.ran_out_of_memory,
            foreign_entrypoint: container.entrypoint.first().filter(|_| is_foreign).cloned(),
            log: self.engine.log_tail(&container.id).await,
        }
    }
}

impl Stop {
    pub(super) fn how(&self) -> String {
        self.exit_code.map(|code| format!(" with exit code {code}")).unwrap_or_default()
    }
}

/// The advice, and then the log.
impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.foreign_entrypoint {
            _ if self.ran_out_of_memory => {
                f.write_str("it ran out of memory, so raise the limit in its profile")
            }
            Some(program) => write!(
                f,
                "its entrypoint `{}` takes the command as its arguments, so set `create.entrypoint` to [] (--entrypoint \"\") to run the command itself",
                printable::text(program)
            ),
            None => f.write_str("give it a command that keeps running, such as `sleep infinity`"),
        }?;
        match self.log.trim_ascii() {
            [] => Ok(()),
            log => write!(f, "{LOG_INTRO}{}", printable::text(log)),
        }
    }
}

/// An error's message for the worker's own log. What a container prints may hold its secrets.
pub fn without_log(message: &str) -> &str {
    message.split(LOG_INTRO).next().unwrap_or(message)
}
