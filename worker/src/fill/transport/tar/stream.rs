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

enum Piece {
    Chunk(Bytes),
    Complete,
}

pub(super) fn channel() -> (ChunkWriter, TarStream) {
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
    sender: Option<mpsc::Sender<Piece>>,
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
        let _ = self.send(Piece::Complete);
        Ok(self.written)
    }

    /// Ends the stream, as broken unless it is complete. Nothing written later is sent.
    pub(super) fn close(&mut self) {
        self.sender = None;
    }

    fn send_buffer(&mut self) -> io::Result<()> {
        let (buffer, filled) = (std::mem::take(&mut self.buffer), std::mem::take(&mut self.filled));
        let lent = LentBuffer { buffer, filled, give_back: self.give_back.clone() };
        self.send(Piece::Chunk(Bytes::from_owner(lent)))
    }

    fn send(&self, piece: Piece) -> io::Result<()> {
        let sender = self.sender.as_ref().ok_or(io::ErrorKind::BrokenPipe)?;
        let is_sent = match sender.try_send(piece) {
            Err(TrySendError::Full(piece)) => {
                let began = Instant::now();
                let sent = sender.blocking_send(piece);
                metrics::blocked_by_backpressure(began.elapsed());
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

/// A buffer that goes back to the writer once the upload is done with it.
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
    receiver: mpsc::Receiver<Piece>,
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
            Some(Piece::Chunk(chunk)) => {
                self.taken.fetch_add(chunk.len() as u64, Relaxed);
                Some(Ok(chunk))
            }
            Some(Piece::Complete) => {
                self.is_complete = true;
                None
            }
            None => Some(Err(io::Error::other("the archive was abandoned"))),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use futures_util::TryStreamExt;

    use super::*;

    async fn read_after(ending: fn(&mut ChunkWriter)) -> io::Result<usize> {
        let (mut writer, stream) = channel();
        std::thread::spawn(move || {
            writer.write_all(&vec![1; CHUNK_BYTES * (CHUNKS_AHEAD + 2) + 5]).unwrap();
            ending(&mut writer);
        });
        stream.try_fold(0, async |sum, chunk| Ok(sum + chunk.len())).await
    }

    #[tokio::test]
    async fn the_stream_ends_cleanly_only_if_it_was_completed() {
        let whole = read_after(|writer| drop(writer.complete())).await;
        assert_eq!(whole.unwrap(), CHUNK_BYTES * (CHUNKS_AHEAD + 2) + 5);
        assert!(read_after(ChunkWriter::close).await.is_err());
        assert!(read_after(|_| {}).await.is_err());
    }
}
