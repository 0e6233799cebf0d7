//! The one stage where a source becomes a local tree. Nothing after it knows where a tree came from.
//!
//! `path`, `git`, `archive` and `file` are the origins. The other modules are what they share.

mod archive;
mod content;
mod credentials;
mod error;
mod fetch;
mod file;
mod git;
mod http;
mod path;
mod spool;
mod trust;

use std::{
    fmt::Display,
    sync::{Arc, OnceLock},
    time::{Duration, SystemTime},
};

use longshore_messages::{Origin, Source, SourceReport, UploadedTree, Warning};

pub use self::{
    archive::{MemberKind, STDIN, each_tar_entry},
    credentials::{Credentials, CredentialsError},
    error::{Fault, OriginError},
    fetch::{Fetch, Patience},
    git::{GitCause, Pin, git_version},
};
use crate::{
    blocking,
    grants::Grants,
    source::{
        cache::{Cache, InUse, Key, Meter, Skipped, Space},
        tree::{Limits, Tree},
        url::RemoteUrl,
    },
};

/// What events call content that came inside the job.
const INLINE: &str = "inline";
/// A report names this many of the entries that were skipped.
const SKIPPED_SAMPLE: usize = 20;
const BUSY_POLL: Duration = Duration::from_millis(100);

/// Whose settings git and ssh run with.
#[derive(Clone, Copy, PartialEq)]
pub enum Authority {
    /// None but the worker's flags, since a job is not trusted.
    Operator,
    /// Those of the person who runs the command.
    Caller,
}

/// What all the fetches of a process share.
#[derive(Clone)]
pub struct Origins {
    grants: Grants,
    authority: Authority,
    credentials: Credentials,
    pub cache: Cache,
    /// It is made on first use, since reading the CAs takes a moment.
    client: Arc<OnceLock<Result<reqwest::Client, String>>>,
}

/// A source as a local tree.
pub struct Opened {
    pub tree: Arc<Tree>,
    /// For a fetched tree, a name that no other content has.
    identity: Option<Key>,
    commit: Option<String>,
    sha256: Option<String>,
    cached: Option<bool>,
    uploaded_bytes: Option<u64>,
    pub warnings: Vec<Warning>,
    skipped: Skipped,
    /// This keeps a fetched tree from being deleted.
    _in_use: Option<InUse>,
}

impl Opened {
    fn new(tree: Tree, in_use: Option<InUse>) -> Self {
        let (tree, warnings) = (Arc::new(tree), Vec::new());
        Self {
            tree,
            identity: None,
            commit: None,
            sha256: None,
            cached: None,
            uploaded_bytes: None,
            warnings,
            skipped: Skipped::default(),
            _in_use: in_use,
        }
    }

    /// `bytes` of it had to be sent.
    pub fn uploaded(tree: Tree, listed: UploadedTree, bytes: u64) -> Self {
        let pieces = serde_json::json!([listed.listing, listed.contents, listed.excluded]);
        Self {
            identity: Some(Key::of(&[&"upload", &pieces])),
            commit: listed.commit,
            sha256: listed.sha256,
            uploaded_bytes: Some(bytes),
            warnings: listed.warnings,
            skipped: Skipped {
                count: listed.skipped.min(u32::MAX.into()),
                sample: listed.skipped_paths,
            },
            ..Self::new(tree, None)
        }
    }

    pub fn is_uploaded(&self) -> bool {
        self.uploaded_bytes.is_some()
    }

    /// For a fetched tree, a name for all that the source selects of it.
    pub fn selection(&self, source: &Source) -> Option<Key> {
        self.identity.as_ref().map(|identity| selection_of(source, identity))
    }

    pub fn sha256(&self) -> Option<&str> {
        self.sha256.as_deref()
    }

    /// Adds to a report what the origin knows.
    pub fn complete(&self, mut report: SourceReport) -> SourceReport {
        (report.commit, report.sha256) = (self.commit.clone(), self.sha256.clone());
        (report.cached, report.uploaded_bytes) = (self.cached, self.uploaded_bytes);
        report.skipped += self.skipped.count;
        let places = SKIPPED_SAMPLE.saturating_sub(report.skipped_paths.len());
        report.skipped_paths.extend(self.skipped.sample.iter().take(places).cloned());
        report
    }
}

impl Origins {
    pub fn new(
        grants: Grants,
        authority: Authority,
        credentials: Credentials,
        cache: Cache,
    ) -> Self {
        Self { grants, authority, credentials, cache, client: Arc::default() }
    }

    /// What is fetched through the result counts as one job's when the disk is short.
    pub fn for_one_job(&self) -> Self {
        Self { cache: self.cache.for_one_job(), ..self.clone() }
    }

    /// Refuses a URL that is not allowed. It asks no server, so a job can be refused whole
    /// before any of it is fetched.
    pub fn check_url(&self, source: &Source) -> Result<(), OriginError> {
        let checked = url_of(source).map(|url| self.allowed_url(url)).transpose();
        checked.map(drop).map_err(|fault| fault.about(label(source)))
    }

    /// Whether another job is fetching what this source needs. It asks no server.
    pub fn is_being_fetched(&self, source: &Source, pin: Option<&Pin>) -> bool {
        match &source.origin {
            Origin::Git(git) => git::is_being_fetched(self, git, pin),
            Origin::Archive(archive) => archive::is_being_fetched(self, archive),
            Origin::File(file) => file::is_being_fetched(self, file),
            _ => false,
        }
    }

    /// For a command that reads a source by itself, outside any job.
    pub async fn open(
        &self,
        source: &Source,
        limits: Limits,
        stall_timeout: Duration,
    ) -> Result<Opened, OriginError> {
        let (now, progress) = (SystemTime::now(), &Arc::default());
        let patience = Patience::new(stall_timeout, Duration::MAX, now);
        let fetch = Fetch {
            origins: self,
            limits,
            progress,
            patience,
            wanted_since: now,
            takes_fingerprints: false,
        };
        let pin = fetch.resolve(source).await?;
        loop {
            match fetch.open(source, pin.as_ref()).await {
                Err(OriginError { fault: Fault::Busy, .. }) => tokio::time::sleep(BUSY_POLL).await,
                opened => return opened,
            }
        }
    }

    fn allowed_url(&self, text: &str) -> Result<RemoteUrl, Fault> {
        let url = RemoteUrl::parse(text).ok_or(Fault::UnusableUrl)?;
        self.allow(&url).map(|()| url)
    }

    fn allow(&self, url: &RemoteUrl) -> Result<(), Fault> {
        self.grants.urls.allow(url).then_some(()).ok_or(Fault::UrlNotAllowed)
    }

    /// This is part of every key in the cache. A fetch passes the grants for its redirects, its
    /// submodules and its LFS files too, so only a process with the same grants may reuse it.
    fn cache_scope(&self) -> String {
        format!("{} {}", Vec::from_iter(self.grants.urls.listed()).join(" "), self.credentials)
    }
}

impl Fetch<'_> {
    /// Asks which commit a git source's ref names now. `None` if the source has no ref to resolve.
    pub async fn resolve(&self, source: &Source) -> Result<Option<Pin>, OriginError> {
        let git = match &source.origin {
            Origin::Git(git) if Pin::written_in(git).is_none() => git,
            _ => return Ok(None),
        };
        let origins = self.origins.for_one_job();
        let fetch = &Fetch { origins: &origins, ..*self };
        let pin = guarded(&origins.cache, Box::pin(git::resolve(fetch, git))).await;
        pin.map(Some).map_err(|fault| fault.about(label(source)))
    }

    /// Gives the source's tree, if the grants allow it. Without a `pin`, a ref is resolved anew.
    pub async fn open(&self, source: &Source, pin: Option<&Pin>) -> Result<Opened, OriginError> {
        let opened = match &source.origin {
            Origin::Path(path) => path::open(self, source, path).await,
            // The futures are large, and most jobs need none of them.
            _ => Box::pin(self.open_in_cache(source, pin)).await,
        };
        opened.map_err(|fault| fault.about(label(source)))
    }

    /// A producer may upload an archive as its members, or as the file that it is.
    pub async fn unpack(&self, source: &Source, sent: Opened) -> Result<Opened, OriginError> {
        let (Origin::Archive(archive), Some(bytes)) = (&source.origin, sent.tree.uploaded_file())
        else {
            return Ok(sent);
        };
        let origins = self.origins.for_one_job();
        let fetch = &Fetch { origins: &origins, ..*self };
        let unpacked = guarded(&origins.cache, archive::open_bytes(fetch, source, archive, bytes));
        let unpacked = unpacked.await.map_err(|fault| fault.about(label(source)))?;
        Ok(Opened { uploaded_bytes: sent.uploaded_bytes, ..unpacked })
    }

    /// Refuses what is known to come before any of it is written, if it cannot fit.
    async fn make_room(&self, coming: Space) -> Result<(), Fault> {
        let meter = Meter::new(&self.origins.cache);
        Ok(blocking::run(move |_| meter.expect(coming)).await?)
    }

    async fn open_in_cache(&self, source: &Source, pin: Option<&Pin>) -> Result<Opened, Fault> {
        let origins = self.origins.for_one_job();
        let fetch = &Fetch { origins: &origins, ..*self };
        let opening = async {
            match &source.origin {
                Origin::Git(git) => Box::pin(git::open(fetch, source, git, pin)).await,
                Origin::Archive(archive) => Box::pin(archive::open(fetch, source, archive)).await,
                Origin::File(file) => Box::pin(file::open(fetch, source, file)).await,
                _ => Err(Fault::NoSuchPath),
            }
        };
        guarded(&origins.cache, opening).await
    }
}

/// All that writes to the cache's disk runs in here.
async fn guarded<T>(
    cache: &Cache,
    work: impl Future<Output = Result<T, Fault>>,
) -> Result<T, Fault> {
    let room_before = cache.room();
    let refusal = match cache.guard(work).await {
        Err(refusal) => Some(refusal),
        Ok(Err(fault)) => match fault.cause() {
            Fault::NoRoom(refusal) => Some(*refusal),
            // Git does not always say why it could not write.
            Fault::Git(error) if !error.is_about_the_server() && cache.is_full() => None,
            _ if fault.is_full_disk() => None,
            _ => return Err(fault),
        },
        Ok(done) => return done,
    };
    let cache = cache.clone();
    let judge = move |_: &_| match refusal {
        Some(refusal) => cache.reconsider(refusal),
        None => cache.after_failed_write(room_before),
    };
    Err(blocking::run(judge).await.into())
}

/// A name for what a source selects of its origin in one `version`.
pub fn selection_of(source: &Source, version: &dyn Display) -> Key {
    let Source { exclude, gitignore, global_ignore, symlinks, unreadable, .. } = source;
    let rules = serde_json::json!([exclude, gitignore, global_ignore, symlinks, unreadable]);
    Key::of(&[&label(source), version, &rules])
}

fn url_of(source: &Source) -> Option<&str> {
    match &source.origin {
        Origin::Git(git) if !git.url.starts_with('/') => Some(&git.url),
        Origin::Archive(archive) => archive.url.as_deref(),
        Origin::File(file) => file.url.as_deref(),
        _ => None,
    }
}

/// What events and errors call a source. It holds no secret.
pub fn label(source: &Source) -> String {
    if let Some(url) = url_of(source) {
        return RemoteUrl::parse(url).map_or_else(|| "the URL".to_owned(), |url| url.to_string());
    }
    source.origin.local_path().filter(|path| *path != STDIN).unwrap_or(INLINE).to_owned()
}
