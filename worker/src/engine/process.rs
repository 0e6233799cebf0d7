//! A command in a container: its input, its output and its end. The engine's exec gives one, and
//! so does the guest.

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};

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
}

/// A command that has been started. If this is dropped, a guest kills it. The engine only closes its input.
pub struct Process {
    pub input: Box<dyn Input>,
    pub output: BoxStream<'static, Result<Output, EngineError>>,
    pub handle: Box<dyn Handle>,
}

#[derive(Debug, PartialEq)]
pub enum Output {
    Stdout(Bytes),
    Stderr(Bytes),
}

#[async_trait]
pub trait Input: Send {
    /// Says whether the command still reads.
    async fn write(&mut self, bytes: &[u8]) -> bool;

    async fn close(&mut self);
}

#[async_trait]
pub trait Handle: Send + Sync {
    /// Gives the exit code, once the output has ended. `None` if that has been lost with the container.
    async fn wait(&self) -> Result<Option<i64>, EngineError>;

    /// Whether the kernel killed in the container for want of memory, while the command ran.
    fn ran_out_of_memory(&self) -> bool {
        false
    }
}

impl Process {
    /// One that has printed this, and ended.
    pub fn ended(output: Output, exit_code: i64) -> Self {
        let (input, handle) = (Box::new(Ended(exit_code)), Box::new(Ended(exit_code)));
        Self { input, output: stream::iter([Ok(output)]).boxed(), handle }
    }

    /// Gives a future that writes `chunks` to the command, and may run while its output is read. A
    /// command that stops reading says why in its output.
    pub fn feed<S, E>(&mut self, mut chunks: S) -> impl Future<Output = Result<(), E>> + use<S, E>
    where
        S: futures_util::Stream<Item = Result<Bytes, E>> + Unpin,
    {
        let mut input = std::mem::replace(&mut self.input, Box::new(Ended(0)));
        async move {
            while let Some(chunk) = chunks.next().await.transpose()?
                && input.write(&chunk).await
            {}
            input.close().await;
            Ok(())
        }
    }
}

struct Ended(i64);

#[async_trait]
impl Input for Ended {
    async fn write(&mut self, _: &[u8]) -> bool {
        false
    }

    async fn close(&mut self) {}
}

#[async_trait]
impl Handle for Ended {
    async fn wait(&self) -> Result<Option<i64>, EngineError> {
        Ok(Some(self.0))
    }
}
