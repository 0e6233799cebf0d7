//! The commands that a daemon knows, and the requests that wait for them. Nothing here does any I/O,
//! so the worker's simulation runs this same code. Times are milliseconds.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    hash::{DefaultHasher, Hash, Hasher},
};

use super::protocol::{CHUNK_BYTES, Data, End, Input, MAX_PIECES, Piece, Reply, Request};

/// A command that has printed this much more than has arrived must wait, unless its reader takes large replies.
const OUTPUT_BYTES: usize = 4 * CHUNK_BYTES;
/// Output waits this long for the command's end, so that a short command takes one reply.
const LINGER: u64 = 3;
/// How long the end of a command is kept for a caller who has gone quiet.
const RETENTION: u64 = 15 * 60 * 1000;
/// So many forgotten ids are remembered, so that a late copy of a start runs nothing.
const FORGOTTEN_IDS: usize = 1 << 16;

#[derive(Default)]
pub struct Table {
    entries: BTreeMap<String, Entry>,
    waiting: Vec<Waiter>,
    forgotten: BTreeSet<u64>,
    forgotten_in_order: VecDeque<u64>,
}

#[derive(Default)]
pub struct Entry {
    output: VecDeque<Piece>,
    /// The offset of the first byte in `output`, and how many it has.
    output_offset: u64,
    output_bytes: usize,
    /// The most that its reader has asked for at a time.
    largest_reply: usize,
    /// When the oldest of those was printed.
    printed_at: u64,
    /// What has been taken, and is still to be written to the command.
    pub input: VecDeque<u8>,
    input_offset: u64,
    pub is_input_closed: bool,
    end: Option<End>,
    last_news_at: u64,
}

struct Waiter {
    connection: u64,
    request: Request,
    until: u64,
}

fn digest(id: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    id.hash(&mut hasher);
    hasher.finish()
}

impl Table {
    pub fn is_new(&self, id: &str) -> bool {
        !self.entries.contains_key(id) && !self.forgotten.contains(&digest(id))
    }

    /// Says whether the request's command is to be started now.
    pub fn take(&mut self, connection: u64, request: Request, now: u64) -> bool {
        request.forget.iter().for_each(|id| self.forget(id));
        let (id, is_new) = (&request.command_id, self.is_new(&request.command_id));
        let starts = is_new && request.start.is_some();
        if starts {
            let is_old =
                |entry: &Entry| entry.end.is_some() && now > entry.last_news_at + RETENTION;
            let old: Vec<_> =
                self.entries.iter().filter(|it| is_old(it.1)).map(|it| it.0.clone()).collect();
            old.iter().for_each(|id| self.forget(id));
            self.entries.insert(id.clone(), Entry::default());
        } else if is_new && request.signal.is_some() {
            // The kill has overtaken the start.
            self.forget(id);
        }
        if let Some(entry) = self.entries.get_mut(id) {
            entry.last_news_at = now;
            entry.largest_reply = entry.largest_reply.max(request.most_output());
            entry.acknowledge(request.output_offset.unwrap_or(0));
        }
        let until = now.saturating_add(request.wait_ms);
        self.waiting.push(Waiter {
            connection,
            request: Request { start: None, ..request },
            until,
        });
        starts
    }

    fn forget(&mut self, id: &str) {
        self.entries.remove(id);
        if self.forgotten.insert(digest(id)) {
            self.forgotten_in_order.push_back(digest(id));
        }
        if self.forgotten.len() > FORGOTTEN_IDS {
            self.forgotten.remove(&self.forgotten_in_order.pop_front().unwrap_or(0));
        }
    }

    pub fn entry(&mut self, id: &str) -> Option<&mut Entry> {
        self.entries.get_mut(id)
    }

    pub fn hang_up(&mut self, connection: u64) {
        self.waiting.retain(|waiter| waiter.connection != connection);
    }

    /// The oldest reply that is due on this connection, or else when one will be.
    pub fn reply(&mut self, connection: u64, now: u64) -> Result<Reply, u64> {
        let mut next = u64::MAX;
        for index in 0..self.waiting.len() {
            let waiter = &mut self.waiting[index];
            if waiter.connection != connection {
                continue;
            }
            let mut entry = self.entries.get_mut(&waiter.request.command_id);
            let due_at =
                entry.as_mut().map_or(0, |entry| entry.serve(&waiter.request).min(waiter.until));
            if due_at <= now {
                let request = self.waiting.remove(index).request;
                return Ok(Reply {
                    tag: request.tag,
                    ..entry.map(|it| it.report(&request)).unwrap_or_default()
                });
            }
            next = next.min(due_at);
        }
        Err(next)
    }
}

impl Entry {
    pub fn has_room(&self) -> bool {
        self.output_bytes < OUTPUT_BYTES.max(2 * self.largest_reply)
            && self.output.len() < MAX_PIECES
    }

    pub fn print(&mut self, is_stderr: bool, bytes: &[u8], now: u64) {
        if self.output.is_empty() {
            self.printed_at = now;
        }
        self.output_bytes += bytes.len();
        match self.output.back_mut() {
            Some(last) if last.is_stderr == is_stderr && last.bytes.0.len() < CHUNK_BYTES => {
                last.bytes.0.extend_from_slice(bytes);
            }
            _ => self.output.push_back(Piece { is_stderr, bytes: Data(bytes.to_vec()) }),
        }
    }

    /// This comes after all of its output.
    pub fn finish(&mut self, end: End, now: u64) {
        (self.end, self.last_news_at) = (Some(end), now);
        self.refuse_input();
    }

    pub fn refuse_input(&mut self) {
        (self.input, self.is_input_closed) = (VecDeque::new(), true);
    }

    fn acknowledge(&mut self, offset: u64) {
        while let Some(first) = self.output.front_mut().filter(|_| self.output_offset < offset) {
            let count = (offset - self.output_offset).min(first.bytes.0.len() as u64) as usize;
            first.bytes.0.drain(..count);
            self.output.pop_front_if(|first| first.bytes.0.is_empty());
            self.output_offset += count as u64;
            self.output_bytes -= count;
        }
    }

    /// Takes the request's input if there is room, and says when its reply has news.
    fn serve(&mut self, request: &Request) -> u64 {
        let is_taken = request.input.as_ref().is_none_or(|input| self.take_input(input));
        let has_more_input = request.input.is_some() && !self.is_input_closed;
        match request.output_offset {
            _ if self.end.is_some() || (is_taken && has_more_input) => 0,
            None if is_taken => 0,
            // A later request has overtaken this one.
            Some(offset) if offset != self.output_offset => 0,
            Some(_) if self.output_bytes >= request.most_output() => 0,
            Some(_) if self.output_bytes > 0 => self.printed_at + LINGER,
            _ => u64::MAX,
        }
    }

    fn take_input(&mut self, Input { offset, bytes, is_last }: &Input) -> bool {
        let known = self.input_offset.checked_sub(*offset);
        let Some(new) = known.and_then(|known| bytes.0.get(known as usize..)) else { return true };
        if self.is_input_closed {
            return true;
        } else if !new.is_empty() && self.input.len() >= CHUNK_BYTES {
            return false;
        }
        self.input.extend(new);
        self.input_offset += new.len() as u64;
        self.is_input_closed = *is_last;
        true
    }

    fn report(&self, request: &Request) -> Reply {
        let Self { input_offset, is_input_closed, .. } = *self;
        let mut reply = Reply { is_known: true, input_offset, is_input_closed, ..Reply::default() };
        if request.output_offset != Some(self.output_offset) {
            return reply;
        }
        let mut sent = 0;
        for Piece { is_stderr, bytes } in self.output.iter().take(MAX_PIECES) {
            let bytes = &bytes.0[..bytes.0.len().min(request.most_output() - sent)];
            if !bytes.is_empty() {
                sent += bytes.len();
                reply.output.push(Piece { is_stderr: *is_stderr, bytes: Data(bytes.to_vec()) });
            }
        }
        reply.end = self.end.clone().filter(|_| sent == self.output_bytes);
        reply
    }
}
