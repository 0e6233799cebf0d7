//! One open exec to a guest, which carries any number of requests at a time.
//!
//! The guest is inside the sandbox, so nothing that it sends is trusted: a frame has a limit, and
//! the next is not read while too many replies are still on their way out.

use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot},
    time::timeout,
};
use tokio_util::{
    io::StreamReader,
    sync::{CancellationToken, DropGuard},
};

use super::{
    GuestError,
    protocol::{self, CHUNK_BYTES, Field, Greeting, MAGIC, MAX_PIECES, Reply, Request},
};
use crate::{
    engine::{Input, Output, Process},
    supervisor::Supervisor,
    telemetry::metrics,
};

/// What a frame may have beside its output.
const FRAMING_BYTES: usize = 8 * MAX_PIECES;
const QUEUED_REQUESTS: usize = 16;
const REPLIES_UNDER_WAY: usize = 1;
/// The next call then pays for an exec again.
const IDLE_TIME: Duration = Duration::from_secs(600);
const SHOWN_BYTES: u64 = 500;

pub struct Link {
    pub greeting: Greeting,
    requests: mpsc::Sender<Vec<u8>>,
    pending: Arc<Mutex<Pending>>,
    _close_on_drop: DropGuard,
}

/// The link reads no further reply while this is held.
pub type Turn = OwnedSemaphorePermit;

#[derive(Default)]
struct Pending {
    last_tag: u64,
    askers: BTreeMap<u64, Asker>,
}

struct Asker {
    reply: oneshot::Sender<(Reply, Turn)>,
    most_output: usize,
}

impl Pending {
    /// A large reply is read only while someone waits for one, and so has the memory for it.
    fn most_output(&self) -> usize {
        let waiting = self.askers.values().filter(|asker| !asker.reply.is_closed());
        waiting.map(|asker| asker.most_output).fold(CHUNK_BYTES, usize::max)
    }
}

type Reader = StreamReader<BoxStream<'static, io::Result<Bytes>>, Bytes>;

fn lock(pending: &Mutex<Pending>) -> MutexGuard<'_, Pending> {
    pending.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Link {
    /// If `relay` does not greet, the error is the start of what it said instead.
    pub async fn open(relay: Process, supervisor: &Supervisor) -> Result<Self, Vec<u8>> {
        let bytes = relay.output.map(|frame| match frame {
            Ok(Output::Stdout(bytes) | Output::Stderr(bytes)) => Ok(bytes),
            Err(error) => Err(io::Error::other(error)),
        });
        let (mut reader, mut said) = (StreamReader::new(bytes.boxed()), Vec::new());
        let _ = (&mut reader).take(MAGIC.len() as u64).read_to_end(&mut said).await;
        if said != MAGIC {
            let _ = reader.take(SHOWN_BYTES).read_to_end(&mut said).await;
            return Err(said);
        }
        let greeting = read_frame(&mut reader, || 0).await.ok_or(said)?;
        let (requests, queue) = mpsc::channel(QUEUED_REQUESTS);
        let (pending, closing) = (Arc::<Mutex<Pending>>::default(), CancellationToken::new());
        let link = Self {
            greeting,
            requests,
            pending: pending.clone(),
            _close_on_drop: closing.clone().drop_guard(),
        };
        supervisor.spawn("link", async move {
            metrics::guest_links(1.);
            tokio::select! {
                biased;
                () = write_requests(relay.input, queue) => {}
                () = closing.cancelled() => {}
                _ = read_replies(reader, &pending) => {}
            }
            lock(&pending).askers.clear();
            metrics::guest_links(-1.);
        });
        Ok(link)
    }

    pub fn is_open(&self) -> bool {
        !self.requests.is_closed()
    }

    /// Whether the guest has stopped taking requests, for now.
    pub fn is_full(&self) -> bool {
        self.requests.capacity() == 0
    }

    /// Waits for as long as the guest likes.
    pub async fn ask(&self, mut request: Request) -> Result<(Reply, Turn), GuestError> {
        let room = self.requests.reserve().await.map_err(|_| GuestError::HungUp)?;
        let (asker, reply) = oneshot::channel();
        {
            let mut pending = lock(&self.pending);
            pending.askers.retain(|_, asker| !asker.reply.is_closed());
            pending.last_tag += 1;
            request.tag = pending.last_tag;
            pending
                .askers
                .insert(request.tag, Asker { reply: asker, most_output: request.most_output() });
        }
        room.send(protocol::frame(&request));
        drop(request);
        tokio::select! {
            biased;
            reply = reply => reply.map_err(|_| GuestError::HungUp),
            () = self.requests.closed() => Err(GuestError::HungUp),
        }
    }

    /// Sends a request whose reply does not matter, if there is room for it.
    pub fn tell(&self, request: &Request) {
        let _ = self.requests.try_send(protocol::frame(request));
    }
}

async fn write_requests(mut input: Box<dyn Input>, mut queue: mpsc::Receiver<Vec<u8>>) {
    while let Ok(Some(frame)) = timeout(IDLE_TIME, queue.recv()).await
        && input.write(&frame).await
    {}
}

/// Ends at the first thing that is no reply.
async fn read_replies(mut reader: Reader, pending: &Mutex<Pending>) -> Option<()> {
    let turns = Arc::new(Semaphore::new(REPLIES_UNDER_WAY));
    loop {
        let turn = Arc::clone(&turns).acquire_owned().await.ok()?;
        let reply: Reply = read_frame(&mut reader, || lock(pending).most_output()).await?;
        if let Some(asker) = lock(pending).askers.remove(&reply.tag) {
            is_within_limits(&reply, asker.most_output).then_some(())?;
            let _ = asker.reply.send((reply, turn));
        }
    }
}

fn is_within_limits(reply: &Reply, most_output: usize) -> bool {
    reply.output.len() <= MAX_PIECES
        && reply.output.iter().map(|piece| piece.bytes.0.len()).sum::<usize>() <= most_output
}

async fn read_frame<T: Field>(
    reader: &mut (impl AsyncRead + Unpin),
    most_output: impl FnOnce() -> usize,
) -> Option<T> {
    let length = reader.read_u32().await.ok().map(|length| length as usize);
    let mut fields = vec![0; length.filter(|length| *length <= most_output() + FRAMING_BYTES)?];
    reader.read_exact(&mut fields).await.ok()?;
    protocol::parse(&fields)
}

#[cfg(test)]
mod tests {
    use futures_util::stream;
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::{
        protocol::{Data, End, Piece},
        *,
    };

    fn reply() -> impl Strategy<Value = Reply> {
        let piece = (any::<bool>(), vec(any::<u8>(), 0..40))
            .prop_map(|(is_stderr, bytes)| Piece { is_stderr, bytes: Data(bytes) });
        (0..3u64, vec(piece, 0..5), any::<Option<Option<u8>>>()).prop_map(|(tag, output, end)| {
            Reply {
                tag,
                output,
                end: end.map(|exit_code| End { exit_code, ..End::default() }),
                ..Reply::default()
            }
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn whatever_a_guest_sends_gives_a_reply_that_it_sent_or_an_error(
            replies in vec(reply(), 0..4),
            damage in vec(any::<(prop::sample::Index, u8)>(), 0..4),
            piece_bytes in 1..50usize,
        ) {
            let mut bytes = [MAGIC, &protocol::frame(&Greeting::default())].concat();
            bytes.extend(replies.iter().flat_map(protocol::frame));
            damage.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
            let pieces = Vec::from_iter(bytes.chunks(piece_bytes).map(|piece| Ok(Output::Stdout(piece.to_vec().into()))));
            let relay = Process { input: Box::new(Sink), output: stream::iter(pieces).boxed(), ..Process::ended(Output::Stdout(Bytes::new()), 0) };
            let answer = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
                let link = Link::open(relay, &Supervisor::default()).await.ok()?;
                link.ask(Request::default()).await.ok().map(|(reply, _)| reply)
            });
            if damage.is_empty() {
                prop_assert_eq!(answer.as_ref(), replies.iter().find(|reply| reply.tag == 1));
            }
            if let Some(frame) = answer.as_ref().map(protocol::frame) {
                prop_assert!(bytes.windows(frame.len()).any(|sent| sent == frame));
            }
        }
    }

    struct Sink;

    #[async_trait::async_trait]
    impl Input for Sink {
        async fn write(&mut self, _: &[u8]) -> bool {
            true
        }

        async fn close(&mut self) {}
    }
}
