//! The bounded channel from the thread that packs to the task that uploads.
//!
//! Engines and tars take a stream that stops between two entries for a whole archive. So this
//! stream ends cleanly only after [`ChunkWriter::complete`]; any other end is an error, which
//! aborts the request.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc as blocking,
    },
    task::{Context, Poll, ready},
    time::Instant,
};

use bytes::Bytes;
use futures_util::Stream;
use tokio::sync::mpsc::{self, error::TrySendError};

use crate::telemetry::metrics;

const CHUNK_BYTES: usize = 256 << 10;
const CHUNKS_AHEAD: usize = 4;

enum Message {
    Chunk(Bytes),
    Complete,
}

pub fn channel() -> (ChunkWriter, TarStream) {
    let (sender, receiver) = mpsc::channel(CHUNKS_AHEAD);
    let (give_back, spare) = blocking::channel();
    let writer = ChunkWriter {
        sender: Some(sender),
        buffer: new_buffer(),
        filled: 0,
        written: 0,
        give_back,
        spare,
    };
    (writer, TarStream { receiver, is_complete: false, taken: Arc::default() })
}

fn new_buffer() -> Vec<u8> {
    vec![0; CHUNK_BYTES]
}

/// The packing end. Its writes block while the channel is full, which is the backpressure.
pub struct ChunkWriter {
    sender: Option<mpsc::Sender<Message>>,
    buffer: Vec<u8>,
    filled: usize,
    written: u64,
    give_back: blocking::Sender<Vec<u8>>,
    spare: blocking::Receiver<Vec<u8>>,
}

impl ChunkWriter {
    /// Room for at least one byte, to be read into without a copy. Follow with [`Self::advance`].
    pub(super) fn room(&mut self) -> io::Result<&mut [u8]> {
        if self.filled == self.buffer.len() {
            self.send_buffer()?;
            self.buffer = self.spare.try_recv().unwrap_or_else(|_| new_buffer());
        }
        Ok(&mut self.buffer[self.filled..])
    }

    pub(super) fn advance(&mut self, bytes: usize) {
        self.filled += bytes;
        self.written += bytes as u64;
    }

    /// Ends the stream as whole, and gives its length.
    pub(super) fn complete(&mut self) -> io::Result<u64> {
        self.send_buffer()?;
        // An unpacker may hang up as soon as it has seen the end-of-archive blocks.
        let _ = self.send(Message::Complete);
        Ok(self.written)
    }

    /// Ends the stream, as broken unless it is complete. Nothing written later is sent.
    pub(super) fn close(&mut self) {
        self.sender = None;
    }

    fn send_buffer(&mut self) -> io::Result<()> {
        let (buffer, filled) = (std::mem::take(&mut self.buffer), std::mem::take(&mut self.filled));
        let lent = LentBuffer { buffer, filled, give_back: self.give_back.clone() };
        self.send(Message::Chunk(Bytes::from_owner(lent)))
    }

    fn send(&self, message: Message) -> io::Result<()> {
        let sender = self.sender.as_ref().ok_or(io::ErrorKind::BrokenPipe)?;
        let is_sent = match sender.try_send(message) {
            Err(TrySendError::Full(message)) => {
                let began = Instant::now();
                let sent = sender.blocking_send(message);
                metrics::held_back(began.elapsed());
                sent.is_ok()
            }
            sent => sent.is_ok(),
        };
        if is_sent { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
    }
}

impl io::Write for ChunkWriter {
    fn write(&mut self, mut bytes: &[u8]) -> io::Result<usize> {
        let copied = io::Read::read(&mut bytes, self.room()?)?;
        self.advance(copied);
        Ok(copied)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Goes back to the writer once the upload is done with it.
struct LentBuffer {
    buffer: Vec<u8>,
    filled: usize,
    give_back: blocking::Sender<Vec<u8>>,
}

impl AsRef<[u8]> for LentBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.buffer[..self.filled]
    }
}

impl Drop for LentBuffer {
    fn drop(&mut self) {
        let _ = self.give_back.send(std::mem::take(&mut self.buffer));
    }
}

/// The uploading end.
pub struct TarStream {
    receiver: mpsc::Receiver<Message>,
    is_complete: bool,
    taken: Arc<AtomicU64>,
}

impl TarStream {
    /// Tells how many bytes have been taken from the stream, also after it is given away.
    pub fn meter(&self) -> impl Fn() -> u64 + Send + Sync + use<> {
        let taken = Arc::clone(&self.taken);
        move || taken.load(Relaxed)
    }
}

impl Stream for TarStream {
    type Item = io::Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.is_complete {
            return Poll::Ready(None);
        }
        Poll::Ready(match ready!(self.receiver.poll_recv(context)) {
            Some(Message::Chunk(chunk)) => {
                self.taken.fetch_add(chunk.len() as u64, Relaxed);
                Some(Ok(chunk))
            }
            Some(Message::Complete) => {
                self.is_complete = true;
                None
            }
            None => Some(Err(io::Error::other("the archive was abandoned"))),
        })
    }
}
