//! The pieces that one pool has been sent, and the streams that they make up.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufRead, BufReader, ErrorKind, Read},
    iter,
    os::unix::fs::FileExt,
};

use longshore_messages::{Piece, UploadedTree};
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;

use crate::source::cache::{Cache, InUse, Key, Tag};

/// A name and a target, with every byte percent-encoded, still fit.
const MAX_LINE_BYTES: u64 = 16 << 10;

pub struct Pieces {
    finder: Finder,
    /// The entries that have the pieces which were asked for. `None` for one that is gone.
    held: HashMap<Tag, Option<InUse>>,
}

#[derive(Clone)]
struct Finder {
    cache: Cache,
    pool: String,
}

/// Pieces as one run of bytes. A piece is opened only once some of it is read.
pub struct Stream {
    finder: Finder,
    list: Box<dyn Iterator<Item = io::Result<Piece>> + Send>,
    current: Option<(Piece, Option<File>)>,
    /// Where the current piece begins, and where the next read does.
    start: u64,
    pub position: u64,
}

impl Finder {
    /// No other pool, and nothing that was fetched, has this name.
    fn name_of(&self, piece: &Piece) -> Key {
        Key::of(&[&"piece", &self.pool, &piece.0])
    }

    fn stream(&self, list: impl Iterator<Item = io::Result<Piece>> + Send + 'static) -> Stream {
        Stream { finder: self.clone(), list: Box::new(list), current: None, start: 0, position: 0 }
    }
}

impl Pieces {
    pub(super) fn new(cache: Cache, pool: &str) -> Self {
        Self { finder: Finder { cache, pool: pool.to_owned() }, held: HashMap::new() }
    }

    pub(super) fn name_of(&self, piece: &Piece) -> Key {
        self.finder.name_of(piece)
    }

    /// Says whether the pool has the piece. It is then not evicted while this lives.
    pub(super) fn hold(&mut self, piece: &Piece) -> io::Result<bool> {
        let cache = &self.finder.cache;
        let Some((tag, path)) = cache.find_piece(&self.name_of(piece)) else { return Ok(false) };
        if !self.held.contains_key(&tag) {
            self.held.insert(tag.clone(), cache.get(&tag.key())?.map(|entry| entry.in_use));
        }
        Ok(self.held[&tag].is_some()
            && path.metadata().is_ok_and(|found| found.len() == u64::from(piece.1)))
    }

    pub(super) fn hold_all(
        &mut self,
        tree: &UploadedTree,
        stop: &CancellationToken,
    ) -> io::Result<bool> {
        let named = tree.listing.iter().chain(&tree.contents).cloned().map(Ok);
        for piece in named.chain(self.lines(&tree.contents)) {
            if stop.is_cancelled() {
                return Err(ErrorKind::Interrupted.into());
            } else if !self.hold(&piece?)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The values on the lines of the stream that has these pieces.
    pub fn lines<T: DeserializeOwned>(
        &self,
        list: &[Piece],
    ) -> impl Iterator<Item = io::Result<T>> + use<T> {
        let stream = self.finder.stream(Vec::from(list).into_iter().map(Ok));
        let (mut reader, mut line) = (BufReader::with_capacity(64 << 10, stream), Vec::new());
        iter::from_fn(move || {
            line.clear();
            match reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line) {
                Ok(0) => None,
                Ok(_) => {
                    Some(serde_json::from_slice(&line).map_err(|_| ErrorKind::InvalidData.into()))
                }
                Err(error) => Some(Err(error)),
            }
        })
    }

    /// The content of all files.
    pub fn content(&self, tree: &UploadedTree) -> Stream {
        self.finder.stream(self.lines(&tree.contents))
    }
}

impl Stream {
    /// Goes on to the piece that has the byte at `position`. Says whether there is one.
    fn advance(&mut self) -> io::Result<bool> {
        loop {
            let end = self.start + self.current.as_ref().map_or(0, |(piece, _)| piece.1.into());
            if self.position < end {
                return Ok(true);
            }
            (self.start, self.current) =
                (end, self.list.next().transpose()?.map(|piece| (piece, None)));
            if self.current.is_none() {
                return Ok(false);
            }
        }
    }

    /// Whether it ends exactly at `position`.
    pub fn is_at_end(&mut self) -> io::Result<bool> {
        Ok(!self.advance()? && self.start == self.position)
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.advance()?;
        let Some((piece, file)) = &mut self.current else { return Ok(0) };
        let file = match file {
            Some(file) => file,
            None => {
                let found = self.finder.cache.find_piece(&self.finder.name_of(piece));
                file.insert(File::open(found.ok_or(ErrorKind::NotFound)?.1)?)
            }
        };
        let offset = self.position - self.start;
        let count = buffer.len().min((u64::from(piece.1) - offset) as usize);
        file.read_exact_at(&mut buffer[..count], offset)?;
        self.position += count as u64;
        Ok(count)
    }
}
