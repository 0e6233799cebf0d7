//! Cuts a tree of this machine into pieces, for `submit`. The Python client cuts in the same places,
//! so the two share what the pool has.

use std::collections::HashMap;

use longshore_messages::{ErrorInfo, ListedEntry, Piece, Route, SourceReport, UploadedTree};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use sha2::{Digest, Sha256};
use tokio_util::sync::CancellationToken;

use crate::source::{
    origin::Opened,
    tree::{Content, Flow, Limits, Omission, Step, TreeError, Walk},
};

/// Small things share a piece of about this size, which ends where their names say. So a change moves no other cut.
const USUAL_BYTES: u64 = 64 << 10;
const LARGEST_BYTES: usize = 512 << 10;
const BATCH_BYTES: usize = 4 << 20;
const BATCH_PIECES: usize = 256;
const ENCODED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'_').remove(b'.').remove(b'-').remove(b'~').remove(b'/');

/// What a producer has to say, in this order.
pub enum Part {
    Totals { files: u64, bytes: u64 },
    Pieces(Vec<(Piece, Vec<u8>)>),
    End(Result<UploadedTree, ErrorInfo>),
}

#[derive(Clone, Copy)]
enum Stream {
    Content,
    Contents,
    Listing,
}

struct Cutter<F> {
    give: F,
    /// For each stream, what is in no piece yet.
    open: [Vec<u8>; 3],
    batch: Vec<(Piece, Vec<u8>)>,
    tree: UploadedTree,
}

/// Gives all parts but the end. `count` gets the files and bytes as they are read.
pub fn cut(
    opened: &Opened,
    stop: &CancellationToken,
    mut give: impl FnMut(Part),
    count: impl Fn(u64, u64),
) -> Result<UploadedTree, TreeError> {
    let walk = Walk::counting(&opened.tree, Limits::NONE, stop);
    let totals = walk.run::<TreeError>(|_, _| Ok(Flow::Continue))?;
    give(Part::Totals { files: totals.files, bytes: totals.bytes });

    let mut cutter =
        Cutter { give, open: Default::default(), batch: Vec::new(), tree: UploadedTree::default() };
    let mut links = HashMap::new();
    let tally = Walk { opens_files: true, ..walk }.run_in_order::<TreeError>(|path, step| {
        let own_name = path.rsplit(|byte| *byte == b'/').next().unwrap_or(path);
        let name = percent_encode(own_name, ENCODED).to_string();
        let entry = match step {
            Step::Enter(stat) => ListedEntry::Enter { name, mode: stat.mode, mtime: stat.mtime },
            Step::Leave(_) => ListedEntry::Leave,
            Step::File(stat, content) => {
                content.map(|content| cutter.file(own_name, content, &count, stop)).transpose()?;
                let next = links.len() as u64;
                let link = stat
                    .has_other_names
                    .then(|| *links.entry(stat.version.to_bytes()).or_insert(next));
                ListedEntry::File {
                    name,
                    mode: stat.mode,
                    mtime: stat.mtime,
                    size: stat.size,
                    link,
                }
            }
            Step::Symlink(stat, target) => ListedEntry::Symlink {
                name,
                mtime: stat.mtime,
                target: percent_encode(target, ENCODED).to_string(),
            },
            Step::LeftOut(Omission::Skipped(reason)) => ListedEntry::Skipped { name, reason },
            Step::LeftOut(_) => return Ok(Flow::Continue),
        };
        cutter.add_line(Stream::Listing, &entry);
        Ok(Flow::Continue)
    })?;
    [Stream::Content, Stream::Contents, Stream::Listing]
        .into_iter()
        .for_each(|stream| cutter.close(stream));
    (cutter.give)(Part::Pieces(cutter.batch));

    let (mut tree, found) =
        (cutter.tree, opened.complete(SourceReport::new("", "", Route::Archive)));
    (tree.excluded, tree.warnings) = (tally.excluded, opened.warnings.clone());
    (tree.commit, tree.sha256) = (found.commit, found.sha256);
    (tree.skipped, tree.skipped_paths) = (found.skipped, found.skipped_paths);
    Ok(tree)
}

impl<F: FnMut(Part)> Cutter<F> {
    fn file(
        &mut self,
        name: &[u8],
        mut content: Content<'_>,
        count: impl Fn(u64, u64),
        stop: &CancellationToken,
    ) -> Result<(), TreeError> {
        let size = content.remaining();
        if size >= USUAL_BYTES {
            self.close(Stream::Content);
        }
        while content.remaining() > 0 && !stop.is_cancelled() {
            let open = &mut self.open[Stream::Content as usize];
            let start = open.len();
            open.resize(start + content.remaining().min(LARGEST_BYTES as u64) as usize, 0);
            let read = content.read(&mut open[start..])?;
            open.truncate(start + read);
            count(0, read as u64);
            self.close_if_due(Stream::Content, name, size);
        }
        count(1, 0);
        Ok(())
    }

    fn add_line(&mut self, stream: Stream, value: &impl serde::Serialize) {
        let mut line = serde_json::to_vec(value).unwrap_or_default();
        line.push(b'\n');
        self.open[stream as usize].extend_from_slice(&line);
        self.close_if_due(stream, &line, line.len() as u64);
    }

    fn close_if_due(&mut self, stream: Stream, name: &[u8], size: u64) {
        let mut crc = flate2::Crc::new();
        crc.update(name);
        if u64::from(crc.sum()) % USUAL_BYTES < size
            || self.open[stream as usize].len() >= LARGEST_BYTES
        {
            self.close(stream);
        }
    }

    fn close(&mut self, stream: Stream) {
        let bytes = std::mem::take(&mut self.open[stream as usize]);
        if bytes.is_empty() {
            return;
        }
        let piece = Piece(hex::encode(Sha256::digest(&bytes)), bytes.len() as u32);
        self.batch.push((piece.clone(), bytes));
        if self.batch.len() >= BATCH_PIECES
            || self.batch.iter().map(|it| it.1.len()).sum::<usize>() >= BATCH_BYTES
        {
            (self.give)(Part::Pieces(std::mem::take(&mut self.batch)));
        }
        match stream {
            Stream::Content => self.add_line(Stream::Contents, &piece),
            Stream::Contents => self.tree.contents.push(piece),
            Stream::Listing => self.tree.listing.push(piece),
        }
    }
}
