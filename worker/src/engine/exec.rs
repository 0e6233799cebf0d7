//! Running a command through the engine's exec.

use std::time::Duration;

use async_trait::async_trait;
use bollard::{
    container::LogOutput,
    exec::{StartExecOptions, StartExecResults},
    models::ExecConfig,
};
use futures_util::StreamExt;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{
    ChangeKind, Command, Docker, EngineError, NOT_FOUND, NOT_RUNNABLE, Output, Process, Reason,
    State, error::unless_missing, process::Handle,
};

/// No call waits for an exec, so the engine is asked, at least this often.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// The event that tells of a lack of memory may come after the end that it caused.
const EVENT_LAG: Duration = Duration::from_millis(500);

struct Exec {
    engine: Docker,
    id: String,
    /// This gives `true` once the container has run out of memory.
    out_of_memory: Option<AbortOnDropHandle<bool>>,
}

impl Docker {
    pub(super) async fn exec(&self, id: &str, command: Command) -> Result<Process, EngineError> {
        let out_of_memory = match command.watches_memory {
            true => {
                let events = self.events(Some(id)).await;
                let told = events.any(async |change| change.kind == ChangeKind::OutOfMemory);
                Some(AbortOnDropHandle::new(tokio::spawn(told)))
            }
            false => None,
        };
        let config = ExecConfig {
            cmd: Some(command.words),
            user: command.user,
            env: Some(command.env),
            working_dir: command.workdir,
            attach_stdin: Some(command.reads_input),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            ..ExecConfig::default()
        };
        let client = self.client().await?;
        let exec_id = match client.create_exec(id, config).await.map_err(EngineError::from) {
            // Podman answers 500 for a container that has stopped.
            Err(EngineError::Refused(mut refusal)) if refusal.status >= 500 => {
                if self.find(id).await?.is_none_or(|now| now.state != State::Running) {
                    refusal.reason = Reason::Conflict;
                }
                return Err(EngineError::Refused(refusal));
            }
            Err(error) => return never_begun(error),
            Ok(created) => created.id,
        };
        let (input, output) = match client.start_exec(&exec_id, None::<StartExecOptions>).await {
            Ok(StartExecResults::Attached { input, output }) => (input, output),
            Ok(_) => return Err(EngineError::Broken("a command came without its streams".into())),
            Err(error) => return never_begun(EngineError::read_with(error, Reason::of_exec)),
        };
        let output = output.map(|frame| match frame? {
            LogOutput::StdErr { message } => Ok(Output::Stderr(message)),
            other => Ok(Output::Stdout(other.into_bytes())),
        });
        let handle = Box::new(Exec { engine: self.clone(), id: exec_id, out_of_memory });
        Ok(Process { input, output: output.boxed(), handle })
    }

    /// The words of each command that runs in the container now.
    pub async fn running_commands(&self, id: &str) -> Result<Vec<Vec<String>>, EngineError> {
        let mut commands = Vec::new();
        for exec_id in self.find(id).await?.map(|found| found.exec_ids).unwrap_or_default() {
            let found = unless_missing(self.client().await?.inspect_exec(&exec_id).await)?;
            let running = found.filter(|exec| exec.running == Some(true));
            commands.extend(running.and_then(|exec| exec.process_config).map(|process| {
                process
                    .entrypoint
                    .into_iter()
                    .chain(process.arguments.unwrap_or_default())
                    .collect()
            }));
        }
        Ok(commands)
    }
}

/// Some engines refuse a command for which Docker 20.10 would give an exit code and output.
fn never_begun(error: EngineError) -> Result<Process, EngineError> {
    let EngineError::Refused(refusal) = error else { return Err(error) };
    let exit_code = match refusal.reason {
        Reason::Conflict | Reason::NotFound | Reason::Forbidden => {
            return Err(EngineError::Refused(refusal));
        }
        Reason::NoSuchProgram => NOT_FOUND,
        _ => NOT_RUNNABLE,
    };
    Ok(Process::ended(Output::Stderr(refusal.message.into()), exit_code))
}

#[async_trait]
impl Handle for Exec {
    async fn wait(&self) -> Result<Option<i64>, EngineError> {
        let mut pause = Duration::from_millis(1);
        loop {
            match unless_missing(self.engine.client().await?.inspect_exec(&self.id).await)? {
                Some(exec) if exec.running == Some(true) || exec.exit_code.is_none() => {}
                ended => return Ok(ended.and_then(|exec| exec.exit_code)),
            }
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    async fn ran_out_of_memory(&mut self) -> bool {
        let Some(told) = self.out_of_memory.take() else { return false };
        let was_killed = matches!(self.wait().await, Ok(Some(137)));
        let lag = if was_killed { EVENT_LAG } else { Duration::ZERO };
        matches!(timeout(lag, told).await, Ok(Ok(true)))
    }
}
