//! Reads what a helper prints about a paused sandbox: a report, the root's tar, and each overlay's.
//!
//! The root's goes straight to the engine. The others are spooled, since their volume comes after
//! the image, and the sandbox would stay paused until then.

use std::{
    fs::File,
    io::{self, Write},
    ops::Range,
    os::unix::fs::FileExt,
    sync::Arc,
};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use tokio::{runtime::Handle, sync::mpsc};

use crate::{
    blocking,
    call::protocol::{self, Captured, CapturedLayer, NotCaptured},
    engine::{EngineError, Output},
    fill::FillError,
    printable,
    snapshot::{Refusal, SnapshotError},
    source::cache::{Cache, Meter, Space},
};

const CHUNK_BYTES: u64 = 256 << 10;
/// A report is much shorter, so more than this is something else.
const MAX_REPORT_BYTES: usize = 1 << 20;

pub(super) struct Capture {
    output: BoxStream<'static, Result<Output, EngineError>>,
    unread: Bytes,
    complaint: Vec<u8>,
    /// The limit that the helper was given.
    most_bytes: u64,
}

/// One tar in the spool. That has no name, so it goes with its last tar, or with this process.
#[derive(Clone)]
pub(super) struct Tar {
    spool: Arc<File>,
    range: Range<u64>,
}

impl Capture {
    pub fn new(output: BoxStream<'static, Result<Output, EngineError>>, most_bytes: u64) -> Self {
        Self {
            output: output.fuse().boxed(),
            unread: Bytes::new(),
            complaint: Vec::new(),
            most_bytes,
        }
    }

    pub async fn report(&mut self) -> Result<Captured, FillError> {
        let length = self.gather(size_of::<u32>()).await?.try_into().map(u32::from_be_bytes);
        let length = length.ok().map(|it| it as usize).filter(|it| *it <= MAX_REPORT_BYTES);
        let report = self.gather(length.ok_or(SnapshotError::Disturbed)?).await?;
        Ok(protocol::parse(&report).ok_or(SnapshotError::Disturbed)?)
    }

    /// Reads on even if nobody receives, so that an error here is the helper's own.
    pub async fn pass_on(
        &mut self,
        layer: &CapturedLayer,
        sender: mpsc::Sender<Bytes>,
    ) -> Result<(), FillError> {
        let mut left = layer.length;
        while left > 0 {
            // The helper's output comes in small pieces, and each would wake several processes.
            let chunk = self.gather(left.min(CHUNK_BYTES) as usize).await?;
            left -= chunk.len() as u64;
            let _ = sender.send(chunk.into()).await;
        }
        Ok(())
    }

    /// Gives the remaining tars, once the helper has ended.
    pub async fn spool(
        mut self,
        layers: &[CapturedLayer],
        cache: &Cache,
    ) -> Result<Vec<Tar>, FillError> {
        let (cache, layers) = (cache.for_one_job(), layers.to_vec());
        blocking::run(move |stop| {
            let scratch = cache.scratch().map_err(SnapshotError::Spool)?;
            let spool = tempfile::tempfile_in(scratch.path()).map_err(SnapshotError::Spool)?;
            let (spool, mut meter) = (Arc::new(spool), Meter::new(&cache));
            let spooling = async {
                let (mut tars, mut end) = (Vec::new(), 0u64);
                for layer in layers {
                    let range = end..end.saturating_add(layer.length);
                    while end < range.end {
                        let bytes = self.next(range.end - end).await?;
                        let length = bytes.len() as u64;
                        meter.take(Space::of_bytes(length)).map_err(SnapshotError::NoRoom)?;
                        spool.as_ref().write_all(&bytes).map_err(SnapshotError::Spool)?;
                        end += length;
                    }
                    tars.push(Tar { spool: Arc::clone(&spool), range });
                }
                match self.has_more().await? {
                    true => Err(SnapshotError::Disturbed.into()),
                    false => Ok(tars),
                }
            };
            let spooled = Handle::current().block_on(stop.run_until_cancelled(spooling));
            spooled.ok_or(SnapshotError::Disturbed)?
        })
        .await
    }

    async fn gather(&mut self, length: usize) -> Result<Vec<u8>, FillError> {
        let mut bytes = Vec::with_capacity(length);
        while bytes.len() < length {
            bytes.extend_from_slice(&self.next((length - bytes.len()) as u64).await?);
        }
        Ok(bytes)
    }

    /// An end is an error, since the engine would take a tar that ends between two entries for whole.
    async fn next(&mut self, most: u64) -> Result<Bytes, FillError> {
        if !self.has_more().await? {
            return Err(SnapshotError::Disturbed.into());
        }
        Ok(self.unread.split_to(most.min(self.unread.len() as u64) as usize))
    }

    async fn has_more(&mut self) -> Result<bool, FillError> {
        while self.unread.is_empty() {
            match self.output.try_next().await? {
                Some(Output::Stdout(bytes)) => self.unread = bytes,
                Some(Output::Stderr(_)) if self.complaint.len() > MAX_REPORT_BYTES => {}
                Some(Output::Stderr(bytes)) => self.complaint.extend(bytes),
                None => return self.why_ended().map_or(Ok(false), |error| Err(error.into())),
            }
        }
        Ok(true)
    }

    fn why_ended(&self) -> Option<SnapshotError> {
        let NotCaptured { refusal } = protocol::parse(self.complaint.get(size_of::<u32>()..)?)?;
        Some(match refusal {
            Some(why) => Refusal::Files(printable::text(&why)).into(),
            None => SnapshotError::TooLarge(self.most_bytes),
        })
    }
}

impl Tar {
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// Each step blocks.
    pub fn chunks(&self) -> impl Iterator<Item = io::Result<Bytes>> + use<> {
        let Self { spool, range } = self.clone();
        range.clone().step_by(CHUNK_BYTES as usize).map(move |offset| {
            let mut chunk = vec![0; CHUNK_BYTES.min(range.end - offset) as usize];
            spool.read_exact_at(&mut chunk, offset).map(|()| chunk.into())
        })
    }
}
