//! A tree as a stream of tar, which is never whole in memory or on disk.
//!
//! It is not compressed. `gzip -1` packs source code to 29% at 90 MB/s, which pays only below 700 Mbit/s.

mod existing;
mod pack;
mod stream;
mod writer;

use std::sync::Arc;

pub use self::writer::directories;
pub(super) use self::{
    existing::{Existing, ExistingEntry},
    pack::{Packed, Packing, Placement, Unpacker},
    stream::TarStream,
    writer::{BLOCK_BYTES, file_then_directory, link_to_itself},
};
use super::{Transfer, TransportError};
use crate::{
    blocking,
    source::tree::{Share, Walk},
};

/// Packs a share of the tree on a thread of its own, while `unpack` consumes the stream.
pub(super) async fn pipe<T, F: Future<Output = Result<T, TransportError>>>(
    transfer: &Transfer<'_>,
    packing: Packing,
    share: Share,
    existing: Existing,
    unpack: impl FnOnce(TarStream) -> F,
) -> Result<(Packed, T), TransportError> {
    let (writer, stream) = stream::channel();
    let (tree, progress) = (Arc::clone(transfer.tree), Arc::clone(transfer.progress));
    let (limits, written) = (transfer.limits, transfer.written.clone());
    let pack = blocking::run(move |stop| {
        let walk = Walk { tree: &tree, limits, opens_files: true, share, stop };
        // When one side fails, so does the other, and we want the first cause. A fault on this
        // side ends the transfer at once. An unpacker that hung up gets to give its own reason.
        match packing.write(&walk, existing, writer, &progress, &written) {
            Err(TransportError::HungUp) => Ok(None),
            packed => packed.map(Some),
        }
    });
    let (packed, unpacked) = tokio::try_join!(pack, async { Ok(unpack(stream).await) })?;
    let unpacked = unpacked?;
    Ok((packed.ok_or(TransportError::Incomplete)?, unpacked))
}
