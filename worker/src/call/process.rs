//! A job's own command in a guest, as a [`Process`]. It does not outlive its link, or its handle.

use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{
    GuestError,
    link::Link,
    protocol::{self, CHUNK_BYTES, Data, End, Piece, Reply, Request, Start},
};
use crate::engine::{Command, EngineError, Handle, Input, Output, Process};

const SIGKILL: u8 = 9;
/// This keeps the link from being closed as idle.
const WAIT_MS: u64 = 60_000;

struct Running {
    link: Arc<Link>,
    command_id: String,
    end: OnceLock<End>,
}

pub(super) fn start(command: Command) -> Request {
    let Command { words, workdir, env, reads_input, .. } = command;
    Request {
        command_id: uuid::Uuid::new_v4().to_string(),
        start: Some(Start {
            words,
            env,
            cwd: workdir.unwrap_or_default(),
            is_attached: true,
            ..Start::default()
        }),
        input: Some(protocol::Input { is_last: !reads_input, ..protocol::Input::default() }),
        ..Request::default()
    }
}

pub(super) fn attach(link: Arc<Link>, command_id: String) -> Process {
    let running = Arc::new(Running { link, command_id, end: OnceLock::new() });
    let replies = stream::try_unfold((Arc::clone(&running), 0), async |(running, offset)| {
        if running.end.get().is_some() {
            return Ok::<_, EngineError>(None);
        }
        let reply =
            running.ask(Request { output_offset: Some(offset), ..running.request() }).await?;
        reply.end.into_iter().for_each(|end| _ = running.end.set(end));
        let offset =
            offset + reply.output.iter().map(|piece| piece.bytes.0.len() as u64).sum::<u64>();
        let frame = |Piece { is_stderr, bytes }| {
            Ok(if is_stderr {
                Output::Stderr(bytes.0.into())
            } else {
                Output::Stdout(bytes.0.into())
            })
        };
        Ok(Some((stream::iter(reply.output.into_iter().map(frame)), (running, offset))))
    });
    Process {
        input: Box::new(Stdin { running: Arc::clone(&running), offset: 0 }),
        output: replies.try_flatten().boxed(),
        handle: Box::new(running),
    }
}

impl Running {
    fn request(&self) -> Request {
        Request { command_id: self.command_id.clone(), wait_ms: WAIT_MS, ..Request::default() }
    }

    async fn ask(&self, request: Request) -> Result<Reply, GuestError> {
        Some(self.link.ask(request).await?.0)
            .filter(|reply| reply.is_known)
            .ok_or(GuestError::HungUp)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let signal = self.end.get().is_none().then_some(SIGKILL);
        self.link.tell(&Request {
            signal,
            forget: vec![self.command_id.clone()],
            ..self.request()
        });
    }
}

#[async_trait]
impl Handle for Arc<Running> {
    async fn wait(&self) -> Result<Option<i64>, EngineError> {
        Ok(self.end.get().and_then(|end| end.exit_code).map(i64::from))
    }

    fn ran_out_of_memory(&self) -> bool {
        self.end.get().is_some_and(|end| end.out_of_memory)
    }
}

struct Stdin {
    running: Arc<Running>,
    offset: u64,
}

impl Stdin {
    async fn send(&self, bytes: &[u8], is_last: bool) -> Option<Reply> {
        let input = protocol::Input { offset: self.offset, bytes: Data(bytes.to_vec()), is_last };
        self.running.ask(Request { input: Some(input), ..self.running.request() }).await.ok()
    }
}

#[async_trait]
impl Input for Stdin {
    async fn write(&mut self, mut bytes: &[u8]) -> bool {
        while !bytes.is_empty() {
            let chunk = &bytes[..bytes.len().min(CHUNK_BYTES)];
            let Some(reply) = self.send(chunk, false).await.filter(|reply| !reply.is_input_closed)
            else {
                return false;
            };
            if reply.input_offset > self.offset {
                self.offset += chunk.len() as u64;
                bytes = &bytes[chunk.len()..];
            }
        }
        true
    }

    async fn close(&mut self) {
        self.send(b"", true).await;
    }
}
