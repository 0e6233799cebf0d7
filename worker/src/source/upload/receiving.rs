//! Answers one step of an upload.

use std::{io, time::SystemTime};

use longshore_messages::{
    Answer, Call, CallError, CallErrorCode, ErrorCode, ErrorInfo, Piece, UploadStep,
};
use sha2::{Digest, Sha256};

use super::{Record, State, Uploads};
use crate::{
    retry::{Retry, Retryable},
    source::{
        cache::{Cache, Meter, NoRoom, Space},
        tree::Limit,
    },
};

const BLOCK_BYTES: u64 = 4096;
/// Beside the content, an upload may store this much for each file that the pool allows.
const LISTING_BYTES: u64 = 8 << 10;

enum Refusal {
    /// The job fails with this code, and these words after the source's path.
    Job(ErrorCode, String),
    /// The producer sends the step again.
    ForNow(String),
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self::ForNow(error.to_string())
    }
}

impl From<Limit> for Refusal {
    fn from(limit: Limit) -> Self {
        Self::Job(ErrorCode::LimitExceeded, limit.to_string())
    }
}

impl From<NoRoom> for Refusal {
    fn from(refusal: NoRoom) -> Self {
        match refusal.retry() {
            Retry::Permanent => Self::Job(ErrorCode::NoSpace, refusal.to_string()),
            _ => Self::ForNow(refusal.to_string()),
        }
    }
}

impl Uploads {
    /// This blocks.
    pub fn receive(&self, call: &Call) -> Result<Answer, CallError> {
        let unavailable = |reason: &dyn std::fmt::Display| {
            CallError::new(
                CallErrorCode::Unavailable,
                format!("the worker cannot keep the upload: {reason}"),
            )
        };
        let mut answer = Answer::default();
        let (Some(job_id), Some(step)) = (&call.job_id, &call.upload) else { return Ok(answer) };
        if self.has_in_place(&step.path, step.place.as_deref()) {
            return Ok(answer);
        }
        let cache = self.cache.for_one_job();
        let record = Record::find_or_begin(&cache, self.tag(job_id, &step.id), &step.path);
        let record = record.map_err(|error| unavailable(&error))?;
        if !step.offer.is_empty() {
            answer.lacking = self.lacking(&step.offer).map_err(|error| unavailable(&error))?;
        }
        let checked = self.check_totals(step).and_then(|()| content_of(call, step));
        let taking = record.change(|state| {
            if state.end.is_some() {
                return Ok(false);
            }
            let taken =
                checked.and_then(|content| self.store(&cache, &record, state, step, &content));
            state.heard_at = SystemTime::now();
            state.end = match taken {
                Ok(()) => step.error.clone().map(Err).or(step.tree.clone().map(Ok)),
                Err(Refusal::ForNow(reason)) => return Err(unavailable(&reason)),
                Err(Refusal::Job(code, words)) => {
                    let mut error = ErrorInfo::new(code, format!("{} {words}", step.path));
                    error.path = Some(step.path.clone());
                    Some(Err(error))
                }
            };
            Ok(state.end.is_none())
        });
        answer.wanted = taking.map_err(|error| unavailable(&error))??;
        Ok(answer)
    }

    /// A piece that is offered twice is asked for once.
    fn lacking(&self, offer: &[Piece]) -> io::Result<Vec<usize>> {
        let (mut pieces, mut lacking) = (self.pieces(), Vec::new());
        for (index, piece) in offer.iter().enumerate() {
            if !pieces.hold(piece)? && !offer[..index].contains(piece) {
                lacking.push(index);
            }
        }
        Ok(lacking)
    }

    fn check_totals(&self, step: &UploadStep) -> Result<(), Refusal> {
        if step.files > self.limits.files {
            Err(Limit::Files.into())
        } else if step.bytes > self.limits.bytes {
            Err(Limit::Bytes.into())
        } else {
            Ok(())
        }
    }

    fn store(
        &self,
        cache: &Cache,
        record: &Record,
        state: &mut State,
        step: &UploadStep,
        content: &[u8],
    ) -> Result<(), Refusal> {
        let (mut pieces, mut new, mut space) = (self.pieces(), Vec::new(), Space::default());
        for (piece, bytes) in split(step, content) {
            if !pieces.hold(piece)? {
                space = space
                    + Space { bytes: u64::from(piece.1).next_multiple_of(BLOCK_BYTES), inodes: 2 };
                new.push((pieces.name_of(piece), bytes));
            }
        }
        if !new.is_empty() {
            Meter::new(cache).take(space)?;
            // Whatever totals a producer gives, it cannot fill the cache past the limits.
            let most = self
                .limits
                .files
                .saturating_add(64)
                .saturating_mul(LISTING_BYTES)
                .min(self.limits.bytes.max(1 << 30));
            if cache.grow(&record.entry, space)?.bytes > self.limits.bytes.saturating_add(most) {
                return Err(Limit::Bytes.into());
            }
        }
        for (name, bytes) in new {
            cache.add_piece((&record.tag, &record.entry), &name, bytes)?;
        }
        state.bytes += content.len() as u64;
        Ok(())
    }
}

/// The step's pieces, one after another, if each has its digest.
fn content_of(call: &Call, step: &UploadStep) -> Result<Vec<u8>, Refusal> {
    let size = step.pieces.iter().map(|piece| piece.1 as usize).sum();
    let content = match call.zstd && size > 0 {
        true => zstd::bulk::decompress(&call.data, size).unwrap_or_default(),
        false => call.data.clone(),
    };
    let is_intact = |(piece, bytes): (&Piece, &[u8])| hex::encode(Sha256::digest(bytes)) == piece.0;
    if content.len() == size && split(step, &content).all(is_intact) {
        return Ok(content);
    }
    let words = "has a piece that arrived with another SHA-256 than its producer gave; check the producer, and its way to the broker";
    Err(Refusal::Job(ErrorCode::ChecksumMismatch, words.to_owned()))
}

fn split<'a>(
    step: &'a UploadStep,
    mut content: &'a [u8],
) -> impl Iterator<Item = (&'a Piece, &'a [u8])> {
    step.pieces.iter().map_while(move |piece| Some((piece, content.split_off(..piece.1 as usize)?)))
}
