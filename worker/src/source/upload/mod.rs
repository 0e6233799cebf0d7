//! Trees that come from their producer's machine. docs/calls.md has the protocol.
//!
//! Any worker may get any step of an upload, so all that is known of one lies in the cache. The job
//! waits until its tree is there, and then reads the pieces where they lie.

mod cutting;
mod pieces;
mod receiving;
mod state;

use std::{
    io,
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, SystemTime},
};

use longshore_messages::{Activity, ErrorInfo, Source};

use self::state::{Record, State};
pub use self::{
    cutting::{Part, cut},
    pieces::{Pieces, Stream},
};
use super::{
    cache::{BOOT_ID, Cache, Tag},
    origin::{self, Opened},
    tree::{Limits, Roots, Rules, Tree, TreeError},
};
use crate::{
    blocking,
    progress::Progress,
    retry::{self, Retry, Retryable},
};

/// A producer shows life every second. After this long without, its job gives up its slot.
pub const SILENCE: Duration = Duration::from_secs(4);
const POLL: Duration = Duration::from_millis(10);

/// The uploads of one pool.
#[derive(Clone)]
pub struct Uploads {
    cache: Cache,
    pool: String,
    roots: Roots,
    limits: Limits,
}

#[derive(Debug, thiserror::Error)]
pub enum UploadError {
    /// This never becomes a verdict: the job waits, and asks its producer.
    #[error("the producer has yet to send a source")]
    Awaited,
    #[error("{}", .0.message)]
    Failed(ErrorInfo),
    #[error(transparent)]
    Tree(#[from] TreeError),
    #[error("cannot keep an upload: {0}; give --cache-dir a writable disk")]
    Storage(#[from] io::Error),
}

impl Retryable for UploadError {
    fn retry(&self) -> Retry {
        match self {
            Self::Failed(_) => Retry::Permanent,
            Self::Tree(error) => error.retry(),
            Self::Storage(error) if retry::is_shortage(error) => Retry::Shortage,
            Self::Storage(_) | Self::Awaited => Retry::Transient,
        }
    }
}

/// Tells a directory or a file from every other on any machine. `None` if it is missing.
pub fn place_of(path: &Path) -> Option<String> {
    let (found, boot) = (path.metadata().ok()?, Some(BOOT_ID.trim()).filter(|id| !id.is_empty())?);
    Some(format!("{boot}:{}:{}", found.dev(), found.ino()))
}

impl Uploads {
    pub fn new(cache: Cache, pool: &str, roots: Roots, limits: Limits) -> Self {
        Self { cache, pool: pool.to_owned(), roots, limits }
    }

    /// Whether the source's producer has to send it.
    pub fn needs(&self, source: &Source) -> bool {
        let path = source.origin.local_path().unwrap_or_default();
        source
            .upload
            .as_ref()
            .is_some_and(|upload| !self.has_in_place(path, upload.place.as_deref()))
    }

    fn has_in_place(&self, path: &str, place: Option<&str>) -> bool {
        let here = || place_of(&self.roots.resolve(path.as_ref()).ok()??);
        place.is_some() && place == here().as_deref()
    }

    /// Whether the source is needed, and its producer is neither done nor at work.
    pub fn awaits(&self, job_id: &str, source: &Source) -> bool {
        self.needs(source)
            && State::peek(&self.cache, &self.tag_of(job_id, source))
                .is_none_or(|state| state.is_awaited())
    }

    /// Gives the source's tree once all of it is here.
    pub async fn open(
        &self,
        job_id: &str,
        source: &Source,
        progress: &Progress,
    ) -> Result<Opened, UploadError> {
        let record =
            Record::find(&self.cache, self.tag_of(job_id, source))?.ok_or(UploadError::Awaited)?;
        let mut counted = 0;
        progress.begin(Activity::Uploading);
        let (listed, bytes) = loop {
            let state = record.state()?;
            progress
                .uploaded(state.bytes.saturating_sub(std::mem::replace(&mut counted, state.bytes)));
            match state.end {
                Some(end) => break (end.map_err(UploadError::Failed)?, state.bytes),
                None if state.is_awaited() => return Err(UploadError::Awaited),
                None => tokio::time::sleep(POLL).await,
            }
        };
        progress.begin(Activity::Preparing);

        let (mut pieces, label, rules) = (self.pieces(), origin::label(source), Rules::of(source));
        blocking::run(move |stop| {
            if !pieces
                .hold_all(&listed, stop)
                .map_err(|error| TreeError::of_upload(&label, error))?
            {
                // Some have been evicted since the producer was told that they are here.
                record
                    .change(|state| (state.end, state.heard_at) = (None, SystemTime::UNIX_EPOCH))?;
                return Err(UploadError::Awaited);
            }
            let tree = Tree::uploaded(label, record.directory(), (pieces, listed.clone()), rules)?;
            Ok(Opened::uploaded(tree, listed, bytes))
        })
        .await
    }

    /// For a job that has its verdict. An entry that has pieces stays for later jobs.
    pub fn forget(&self, job_id: &str, source: &Source) {
        let tag = self.tag_of(job_id, source);
        if source.upload.is_some()
            && State::peek(&self.cache, &tag).is_some_and(|state| state.bytes == 0)
        {
            self.cache.evict(&tag.key());
        }
    }

    fn tag_of(&self, job_id: &str, source: &Source) -> Tag {
        self.tag(job_id, source.upload.as_ref().map_or("", |upload| &upload.id))
    }

    fn tag(&self, job_id: &str, upload_id: &str) -> Tag {
        Tag::of(&[&"upload", &self.pool, &job_id, &upload_id])
    }

    fn pieces(&self) -> Pieces {
        Pieces::new(self.cache.clone(), &self.pool)
    }
}
