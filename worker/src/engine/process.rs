//! A command in a container: its input, its output and its end.

use std::pin::Pin;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::io::AsyncWrite;

use super::EngineError;

/// What a shell answers for a program that it cannot run, and for one that it cannot find.
pub const NOT_RUNNABLE: i64 = 126;
pub const NOT_FOUND: i64 = 127;

#[derive(Default)]
pub struct Command {
    pub words: Vec<String>,
    /// `None` for the container's own user.
    pub user: Option<String>,
    /// `None` for the container's own working directory.
    pub workdir: Option<String>,
    /// Entries as `NAME=VALUE`.
    pub env: Vec<String>,
    pub reads_input: bool,
    /// Whether [`Handle::ran_out_of_memory`] is going to be asked. That costs a connection.
    pub watches_memory: bool,
}

/// A command that has been started. Dropping this closes its input, but does not kill it.
pub struct Process {
    pub input: Pin<Box<dyn AsyncWrite + Send>>,
    /// A daemon that the command leaves behind may keep this open.
    pub output: BoxStream<'static, Result<Output, EngineError>>,
    pub handle: Box<dyn Handle>,
}

#[derive(Debug, PartialEq)]
pub enum Output {
    Stdout(Bytes),
    Stderr(Bytes),
}

#[async_trait]
pub trait Handle: Send + Sync {
    /// Gives the exit code. `None` if the container has stopped, and the engine has forgotten that.
    async fn wait(&self) -> Result<Option<i64>, EngineError>;

    /// Whether the kernel has killed in the container for want of memory, since the command began.
    async fn ran_out_of_memory(&mut self) -> bool {
        false
    }
}

impl Process {
    /// One that has printed this, and ended.
    pub fn ended(output: Output, exit_code: i64) -> Self {
        let (input, handle) = (Box::pin(tokio::io::sink()), Box::new(Ended(exit_code)));
        Self { input, output: stream::iter([Ok(output)]).boxed(), handle }
    }
}

struct Ended(i64);

#[async_trait]
impl Handle for Ended {
    async fn wait(&self) -> Result<Option<i64>, EngineError> {
        Ok(Some(self.0))
    }
}
