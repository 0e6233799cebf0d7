//! The rules for the steps of an upload.

use super::{Checked, MAX_PATH_BYTES, is_word, require};
use crate::{Call, Piece, UploadStep, text};

/// The most that a step may add to the verdict, as JSON.
const MAX_NOTE_BYTES: usize = 128 << 10;

pub(super) fn id(field: &str, id: &str) -> Checked {
    require(
        is_word(id, 64, "_.:-"),
        field,
        "expected up to 64 letters, digits, `_`, `.`, `:` and `-`",
    )
}

pub(super) fn call(call: &Call) -> Checked {
    let (Some(step), Some(_)) = (&call.upload, &call.job_id) else {
        return require(false, "upload", "expected this and `job_id`");
    };
    id("upload.id", &step.id)?;
    require(step.path.len() <= MAX_PATH_BYTES, "upload.path", "longer than 4095 bytes")?;
    require(
        step.offer.len().max(step.pieces.len()) <= UploadStep::MAX_PIECES,
        "upload",
        "expected at most 1,024 pieces in `offer` and in `pieces`",
    )?;
    let listed = step.tree.iter().flat_map(|tree| tree.listing.iter().chain(&tree.contents));
    require(
        step.offer.iter().chain(&step.pieces).chain(listed).all(is_piece),
        "upload",
        "a piece is 64 lower-case hexadecimal digits, and a size from 1 byte to 1 MiB",
    )?;
    let bytes: usize = step.pieces.iter().map(|piece| piece.1 as usize).sum();
    require(
        bytes <= UploadStep::MAX_BYTES && (call.zstd || call.data.len() == bytes),
        "upload.pieces",
        "expected the sizes of the raw bytes, and at most 1 MiB in all",
    )?;
    let notes =
        step.tree.as_ref().map(|it| (&it.commit, &it.sha256, &it.skipped_paths, &it.warnings));
    require(
        text::to_json(&(notes, &step.error)).len() <= MAX_NOTE_BYTES,
        "upload",
        "what it says for the verdict has more than 128 KiB",
    )
}

fn is_piece(Piece(sha256, size): &Piece) -> bool {
    sha256.len() == 64
        && sha256.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
        && (1..=UploadStep::MAX_BYTES).contains(&(*size as usize))
}
