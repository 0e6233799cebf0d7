//! The sources of `submit` that lie on this machine. A small archive or file travels inside its job.
//! Anything else is uploaded, unless a worker finds the very same under a source root.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, Read},
    path::Path,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt, stream};
use longshore_messages::{
    Activity, ArchiveOrigin, CallError, ErrorInfo, EventData, FileOrigin, Job, Origin, Source,
    Upload, UploadedTree,
};
use tokio::sync::{Semaphore, mpsc};

use super::{exit::CliError, temporary_cache::TemporaryCache};
use crate::{
    blocking,
    call::{Line, Uploader},
    fill::FillError,
    grants::Grants,
    job::JobError,
    printable,
    progress::Progress,
    source::{
        cache::Cache,
        origin::{Authority, Credentials, Origins, STDIN},
        tree::{Limits, TreeError, TreeErrorKind},
        upload::{self, Part},
    },
};

/// The rest of a job needs some room too.
const SPARE_BYTES: usize = 1024;
/// The pool's own setting is not known here.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// A tree that changes while it is read gets this many more tries, as on a worker.
const PAUSES: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(1)];
const READERS: usize = 2;

pub(super) struct OwnSources {
    pub origins: Origins,
    temporary: TemporaryCache,
    /// For what can be read only once: the source as it lies in a temporary file, by its upload's id.
    spooled: HashMap<String, Source>,
    readers: Semaphore,
    /// Of the tree whose reading began last.
    progress: Mutex<Option<(String, Arc<Progress>)>>,
}

impl OwnSources {
    pub fn new() -> Self {
        let temporary = TemporaryCache::new();
        let cache = Cache::new(temporary.directory(), 0);
        let origins =
            Origins::new(Grants::unrestricted(), Authority::Caller, Credentials::default(), cache);
        Self {
            origins,
            temporary,
            spooled: HashMap::new(),
            readers: Semaphore::new(READERS),
            progress: Mutex::default(),
        }
    }

    /// Decides how each source travels that exists here.
    pub fn adopt(&mut self, job: &mut Job) -> Result<(), CliError> {
        let sources = job.sources.iter_mut();
        for (path, upload) in
            sources.filter_map(|it| Some((it.origin.local_path()?, &mut it.upload)))
        {
            // One that cannot be looked at may exist, and then the worker's must not stand in for it.
            let is_missing = fs::symlink_metadata(path)
                .is_err_and(|error| crate::source::tree::is_missing(&error));
            *upload = (!is_missing).then(|| Upload::new(upload::place_of(path.as_ref())));
        }
        for index in 0..job.sources.len() {
            // Base64 takes a third more room.
            let room = Job::MAX_BYTES.saturating_sub(job.to_json()?.len() + SPARE_BYTES) / 4 * 3;
            let source = &mut job.sources[index];
            if let (Some(_), Origin::Archive(_) | Origin::File(_)) =
                (&source.upload, &source.origin)
            {
                let path = source.origin.local_path().unwrap_or_default().to_owned();
                self.inline_or_spool(source, &path, room).map_err(|error| {
                    CliError::Usage(format!("cannot read {}: {error}", printable::path(&path)))
                })?;
            }
        }
        Ok(())
    }

    fn inline_or_spool(&mut self, source: &mut Source, path: &str, room: usize) -> io::Result<()> {
        let is_stream = path == STDIN || !Path::new(path).is_file();
        let mut reader: Box<dyn Read> = match File::open(path) {
            _ if path == STDIN => Box::new(io::stdin()),
            Ok(file) => Box::new(file),
            // A worker may be allowed to read it.
            Err(_) if !is_stream => return Ok(()),
            Err(error) => return Err(error),
        };
        let mut bytes = Vec::new();
        reader.by_ref().take(room as u64 + 1).read_to_end(&mut bytes)?;
        if bytes.len() <= room {
            source.upload = None;
            match &mut source.origin {
                Origin::Archive(it) => {
                    (it.path, it.base64) = (None, ArchiveOrigin::bytes(bytes).base64)
                }
                Origin::File(it) => (it.path, it.base64) = (None, FileOrigin::bytes(bytes).base64),
                _ => {}
            }
        } else if is_stream {
            let upload = source.upload.insert(Upload::new(None)).clone();
            let spool = self.temporary.directory().join(&upload.id);
            self.origins.cache.prepare()?;
            io::copy(&mut bytes.as_slice().chain(reader), &mut File::create(&spool)?)?;
            let (mut copy, spool) = (source.clone(), Some(spool.to_string_lossy().into_owned()));
            match &mut copy.origin {
                Origin::Archive(it) => it.path = spool,
                Origin::File(it) => it.path = spool,
                _ => {}
            }
            self.spooled.insert(upload.id, copy);
        }
        Ok(())
    }

    /// Sends what the pool wants of the job's sources.
    pub async fn upload(&self, uploader: &Uploader<impl Line>, job: &Job) -> Result<(), CallError> {
        let sources =
            job.sources.iter().filter_map(|source| Some((source, source.upload.as_ref()?)));
        let sending =
            stream::iter(sources).map(Ok).try_for_each_concurrent(None, |(source, upload)| {
                let (parts, mut arriving) = mpsc::channel(1);
                let reading = async move {
                    let end = self
                        .read(&job.id, self.spooled.get(&upload.id).unwrap_or(source), &parts)
                        .await;
                    let _ = parts.send(Part::End(end)).await;
                    None
                };
                let reading = stream::once(reading).filter_map(std::future::ready);
                uploader.send(
                    &job.id,
                    source,
                    stream::select(reading, stream::poll_fn(move |task| arriving.poll_recv(task))),
                )
            });
        let sent = sending.await;
        self.progress
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take_if(|(id, _)| *id == job.id);
        sent
    }

    async fn read(
        &self,
        job_id: &str,
        source: &Source,
        parts: &mpsc::Sender<Part>,
    ) -> Result<UploadedTree, ErrorInfo> {
        let (_turn, mut pauses) = (self.readers.acquire().await, PAUSES.into_iter());
        loop {
            match (self.read_once(job_id, source, parts.clone()).await, pauses.next()) {
                (
                    Err(FillError::Tree(TreeError { kind: TreeErrorKind::Changed, .. })),
                    Some(pause),
                ) => tokio::time::sleep(pause).await,
                (read, _) => return read.map_err(|error| JobError::Fill(error).to_wire()),
            }
        }
    }

    async fn read_once(
        &self,
        job_id: &str,
        source: &Source,
        parts: mpsc::Sender<Part>,
    ) -> Result<UploadedTree, FillError> {
        let opened = self.origins.open(source, Limits::NONE, STALL_TIMEOUT).await?;
        let progress = Arc::<Progress>::default();
        progress.begin(Activity::Uploading);
        *self.progress.lock().unwrap_or_else(PoisonError::into_inner) =
            Some((job_id.to_owned(), progress.clone()));
        let cutting = blocking::run(move |stop| {
            let give = |part| {
                if let Part::Totals { files, bytes } = part {
                    progress.counted(files, bytes);
                }
                let _ = parts.blocking_send(part);
            };
            upload::cut(&opened, stop, give, |files, bytes| progress.sent(files, bytes))
        });
        Ok(cutting.await?)
    }

    /// As in a `progress` event, while a tree is being read.
    pub fn progress(&self) -> Option<EventData> {
        let (job_id, progress) =
            self.progress.lock().unwrap_or_else(PoisonError::into_inner).clone()?;
        let mut data = progress.describe(EventData::default());
        data.job_id = job_id;
        Some(data)
    }
}
