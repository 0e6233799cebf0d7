//! Running a command through the engine's exec.

use std::{pin::Pin, sync::PoisonError, time::Duration};

use async_trait::async_trait;
use bollard::{
    exec::{StartExecOptions, StartExecResults},
    models::ExecConfig,
};
use futures_util::StreamExt;
use tokio::{
    io::{AsyncWrite, AsyncWriteExt},
    time::{Instant, sleep},
};

use super::{
    Command, Docker, EngineError, Handle, Input, NOT_FOUND, NOT_RUNNABLE, Output, Process, Reason,
    State, error::unless_missing,
};

/// No call waits for an exec, so the engine is asked, at least this often.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// An exec that has not begun by then was most likely given up by whoever made it.
const LONGEST_START: Duration = Duration::from_secs(2);
const START_POLL: Duration = Duration::from_millis(10);

struct Exec {
    engine: Docker,
    id: String,
}

impl Docker {
    pub(super) async fn exec(&self, id: &str, command: Command) -> Result<Process, EngineError> {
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
        let output = output.map(|frame| Ok(Output::from(frame?)));
        let handle = Box::new(Exec { engine: self.clone(), id: exec_id });
        Ok(Process { input: Box::new(Stdin(input)), output: output.boxed(), handle })
    }

    /// Gives the commands that are being started in a container a moment to begin.
    pub(super) async fn await_starting_execs(&self, id: &str) -> Result<(), EngineError> {
        let give_up_at = Instant::now() + LONGEST_START;
        loop {
            let mut is_any_starting = false;
            for exec_id in self.find(id).await?.map(|found| found.exec_ids).unwrap_or_default() {
                let found = unless_missing(self.client().await?.inspect_exec(&exec_id).await)?;
                is_any_starting |=
                    found.is_some_and(|it| it.pid.unwrap_or(0) == 0 && it.exit_code.is_none());
            }
            if !is_any_starting || Instant::now() >= give_up_at {
                return Ok(());
            }
            sleep(START_POLL).await;
        }
    }

    /// Whether a command that `is_sought` runs in the container now. Always pass the same function.
    pub async fn runs_command(
        &self,
        id: &str,
        is_sought: fn(&[String]) -> bool,
    ) -> Result<bool, EngineError> {
        let others = || self.other_execs.lock().unwrap_or_else(PoisonError::into_inner);
        for exec_id in self.find(id).await?.map(|found| found.exec_ids).unwrap_or_default() {
            if others().get(&exec_id).is_some() {
                continue;
            }
            let found = unless_missing(self.client().await?.inspect_exec(&exec_id).await)?
                .unwrap_or_default();
            let process = found.process_config.unwrap_or_default();
            if !is_sought(&Vec::from_iter(
                process.entrypoint.into_iter().chain(process.arguments.into_iter().flatten()),
            )) {
                others().insert(exec_id, ());
            } else if found.running == Some(true) {
                return Ok(true);
            }
        }
        Ok(false)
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
}

struct Stdin(Pin<Box<dyn AsyncWrite + Send>>);

#[async_trait]
impl Input for Stdin {
    async fn write(&mut self, bytes: &[u8]) -> bool {
        self.0.write_all(bytes).await.is_ok() && self.0.flush().await.is_ok()
    }

    async fn close(&mut self) {
        let _ = self.0.shutdown().await;
    }
}
