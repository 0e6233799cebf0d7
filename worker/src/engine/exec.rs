//! Running a command in a container.

use std::{pin::Pin, time::Duration};

use bollard::{
    container::LogOutput,
    exec::{StartExecOptions, StartExecResults},
    models::ExecConfig,
};
use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use tokio::io::AsyncWrite;

use super::{Engine, EngineError, Reason, error::unless_missing};

/// How long a command may run on after its connection has ended.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Command {
    pub words: Vec<String>,
    /// `None` for the container's own user.
    pub user: Option<String>,
    /// `None` for the container's own working directory.
    pub workdir: Option<String>,
    /// Entries as `NAME=VALUE`.
    pub env: Vec<String>,
    pub reads_input: bool,
}

/// A running command. Dropping this closes its input, but does not kill it.
pub struct Exec {
    pub input: Pin<Box<dyn AsyncWrite + Send>>,
    pub output: BoxStream<'static, Result<Output, EngineError>>,
}

pub enum Output {
    Stdout(Bytes),
    Stderr(Bytes),
}

pub enum ExecState {
    /// It is running, or has not begun.
    Unfinished,
    Exited(i64),
    /// The engine forgets a container's commands when that stops.
    Forgotten,
}

impl Engine {
    /// Gives the id for [`Self::start_exec`].
    pub async fn create_exec(
        &self,
        container_id: &str,
        command: Command,
    ) -> Result<String, EngineError> {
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
        Ok(self.client().await?.create_exec(container_id, config).await?.id)
    }

    /// Docker starts even a program that is missing, and says so in the output. Podman refuses.
    pub async fn start_exec(&self, exec_id: &str) -> Result<Exec, EngineError> {
        let started = self.client().await?.start_exec(exec_id, None::<StartExecOptions>).await;
        let started = started.map_err(|error| EngineError::read_with(error, Reason::of_exec))?;
        let StartExecResults::Attached { input, output } = started else {
            return Err(EngineError::Broken(
                "the command was started without its streams".to_owned(),
            ));
        };
        let output = output.map(|frame| match frame? {
            LogOutput::StdErr { message } => Ok(Output::Stderr(message)),
            other => Ok(Output::Stdout(other.into_bytes())),
        });
        Ok(Exec { input, output: output.boxed() })
    }

    /// The words of a command that is still running. `None` if it has ended, or never began.
    pub async fn running_command(&self, exec_id: &str) -> Result<Option<Vec<String>>, EngineError> {
        let found = unless_missing(self.client().await?.inspect_exec(exec_id).await)?;
        Ok(found.filter(|exec| exec.running == Some(true)).map(|exec| {
            let process = exec.process_config.unwrap_or_default();
            process.entrypoint.into_iter().chain(process.arguments.unwrap_or_default()).collect()
        }))
    }

    pub async fn exec_state(&self, exec_id: &str) -> Result<ExecState, EngineError> {
        let found = unless_missing(self.client().await?.inspect_exec(exec_id).await)?;
        Ok(found.map_or(ExecState::Forgotten, |exec| {
            let exit_code = exec.exit_code.filter(|_| exec.running != Some(true));
            exit_code.map_or(ExecState::Unfinished, ExecState::Exited)
        }))
    }

    /// Waits for a command to end. `None` if it never began, or the engine has forgotten it.
    pub async fn exit_code(&self, exec_id: &str) -> Result<Option<i64>, EngineError> {
        let mut waited = Duration::ZERO;
        while waited < EXIT_TIMEOUT {
            match unless_missing(self.client().await?.inspect_exec(exec_id).await)? {
                Some(exec) if exec.running == Some(true) => {}
                ended => return Ok(ended.and_then(|exec| exec.exit_code)),
            }
            let pause = waited.clamp(Duration::from_millis(1), Duration::from_millis(200));
            tokio::time::sleep(pause).await;
            waited += pause;
        }
        Err(EngineError::Broken(
            "a command is still running in the container after its input ended".to_owned(),
        ))
    }
}
