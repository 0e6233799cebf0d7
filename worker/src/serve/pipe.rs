//! A program's messages over standard input and output, in place of a broker.
//!
//! Each is a line of JSON that says where it goes and how many bytes it has, and then those bytes.

use std::{
    fs::File,
    io,
    os::fd::{AsFd, OwnedFd},
    path::Path,
    process::Stdio,
    time::Duration,
};

use async_trait::async_trait;
use longshore_messages::{Call, Event, EventKind};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::unix::pipe,
    process::Command,
    sync::mpsc,
    time::timeout,
};

use super::memory::{Queue, Queues};
use crate::outlet::{Novelty, Outlet, Sender};

const MAX_LINE_BYTES: u64 = 1024;
const QUEUED_MESSAGES: usize = 16;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Deserialize, Serialize)]
struct Incoming {
    queue: Queue,
    correlation_id: String,
    bytes: usize,
}

/// A reply has a `correlation_id`, and news of a running job has a `topic`.
#[derive(Default, Deserialize, Serialize)]
struct Outgoing<'a> {
    correlation_id: Option<&'a str>,
    topic: Option<String>,
    repeated: bool,
    bytes: usize,
}

pub(super) struct Pipe {
    input: pipe::Receiver,
    output: pipe::Sender,
    unsent: mpsc::Receiver<Vec<u8>>,
}

pub(super) struct Replies(mpsc::Sender<Vec<u8>>);

impl Pipe {
    /// Takes the two streams for itself, so that no job and no child can read or write them.
    pub fn of_this_process() -> io::Result<(Self, Replies)> {
        let own = |stream: &dyn AsFd| -> io::Result<OwnedFd> {
            let copy = stream.as_fd().try_clone_to_owned()?;
            Ok(rustix::io::ioctl_fionbio(&copy, true).map(|()| copy)?)
        };
        let input = pipe::Receiver::from_owned_fd_unchecked(own(&io::stdin())?)?;
        let output = pipe::Sender::from_owned_fd_unchecked(own(&io::stdout())?)?;
        let nothing = File::options().read(true).write(true).open("/dev/null")?;
        rustix::stdio::dup2_stdin(&nothing)?;
        rustix::stdio::dup2_stdout(&nothing)?;
        let (replies, unsent) = mpsc::channel(QUEUED_MESSAGES);
        Ok((Self { input, output, unsent }, Replies(replies)))
    }

    /// The first future ends with the input. The second writes for as long as anyone reads.
    pub fn serve(self, queues: Queues) -> (impl Future<Output = ()>, impl Future<Output = ()>) {
        let Self { input, mut output, mut unsent } = self;
        let reading = async move {
            if let Err(error) = read(BufReader::new(input), &queues).await
                && error.kind() == io::ErrorKind::InvalidData
            {
                tracing::error!(%error, "the program has sent something that is no message");
            }
        };
        let writing = async move {
            // This empty message says that the pool is ready.
            let mut next = Some(frame(Outgoing::default(), b""));
            while let Some(message) = next
                && output.write_all(&message).await.is_ok()
            {
                next = unsent.recv().await;
            }
        };
        (reading, writing)
    }
}

async fn read(mut input: BufReader<pipe::Receiver>, queues: &Queues) -> io::Result<()> {
    loop {
        let mut line = Vec::new();
        (&mut input).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await?;
        let Incoming { queue, correlation_id, bytes } = serde_json::from_slice(&line)?;
        let mut body = vec![
            0;
            Some(bytes)
                .filter(|bytes| *bytes <= Call::MAX_BYTES)
                .ok_or(io::ErrorKind::InvalidData)?
        ];
        input.read_exact(&mut body).await?;
        queues.send(
            queue,
            &body,
            Sender { reply_to: Some("pipe".to_owned()), correlation_id: Some(correlation_id) },
        );
    }
}

/// The program's side, for a command: starts `longshore local`, and gives its reply to one message.
pub async fn ask_once(state_dir: &Path, queue: Queue, body: &[u8]) -> io::Result<Vec<u8>> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("local").arg("--state-dir").arg(state_dir);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let (mut input, output) =
        child.stdin.take().zip(child.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
    let header = Incoming { queue, correlation_id: "only".to_owned(), bytes: body.len() };
    input.write_all(&[&serde_json::to_vec(&header)?[..], b"\n", body].concat()).await?;
    let mut output = BufReader::new(output);
    loop {
        let mut line = Vec::new();
        output.read_until(b'\n', &mut line).await?;
        let header: Outgoing<'_> =
            serde_json::from_slice(&line).map_err(|_| io::ErrorKind::UnexpectedEof)?;
        let mut reply = vec![0; header.bytes];
        output.read_exact(&mut reply).await?;
        if header.correlation_id.is_some() {
            drop(input);
            return child.wait().await.map(|_| reply);
        }
    }
}

fn frame(header: Outgoing<'_>, body: &[u8]) -> Vec<u8> {
    let line = serde_json::to_vec(&Outgoing { bytes: body.len(), ..header }).unwrap_or_default();
    [&line[..], b"\n", body].concat()
}

#[async_trait]
impl Outlet for Replies {
    fn progress_interval(&self) -> Duration {
        PROGRESS_INTERVAL
    }

    async fn announce(&self, event: &Event, body: &[u8]) {
        if matches!(event.kind(), EventKind::Started | EventKind::Progress | EventKind::Retrying) {
            let _ = self.0.try_send(frame(
                Outgoing { topic: Some(event.routing_key()), ..Outgoing::default() },
                body,
            ));
        }
    }

    async fn reply(&self, sender: &Sender, _: &Event, body: &[u8], novelty: Novelty) {
        let (correlation_id, repeated) =
            (sender.correlation_id.as_deref(), novelty == Novelty::Repeated);
        let _ = self
            .0
            .send(frame(Outgoing { correlation_id, repeated, ..Outgoing::default() }, body))
            .await;
    }

    async fn answer(&self, sender: &Sender, body: &[u8]) {
        let header =
            Outgoing { correlation_id: sender.correlation_id.as_deref(), ..Outgoing::default() };
        let _ = timeout(ANSWER_TIMEOUT, self.0.send(frame(header, body))).await;
    }

    /// The program has its reply, and nobody else reads results.
    async fn store(&self, _: &Event, _: &[u8]) {}
}
