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
};

use longshore_messages::{Source, SourceReport, Warning};

pub use self::{
    archive::STDIN,
    credentials::{Credentials, CredentialsError},
    error::{Fault, OriginError},
    fetch::{Fetch, Patience},
    git::{GitCause, Pin, git_version},
};
use crate::{
    cache::{Cache, InUse, Key},
    grants::Grants,
    remote_url::RemoteUrl,
    tree::Tree,
};

/// What events call content that came inside the job.
const INLINE: &str = "inline";

/// Whose settings git and ssh run with.
#[derive(Clone, Copy, PartialEq)]
pub enum Authority {
    /// None but the worker's flags, since a job is not trusted.
    Operator,
    /// Those of the person who runs the command.
    Caller,
}

/// What all the fetches of a process share.
pub struct Origins {
    grants: Grants,
    authority: Authority,
    credentials: Credentials,
    pub cache: Cache,
    /// It is made on first use, since reading the CAs takes a moment.
    client: OnceLock<Result<reqwest::Client, String>>,
}

/// A source as a local tree.
pub struct Opened {
    pub tree: Arc<Tree>,
    /// For a fetched tree, a name that no other content has.
    identity: Option<Key>,
    commit: Option<String>,
    sha256: Option<String>,
    cached: Option<bool>,
    pub warnings: Vec<Warning>,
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
            warnings,
            _in_use: in_use,
        }
    }

    /// For a fetched tree, a name for all that the source selects of it.
    pub fn selection(&self, source: &Source) -> Option<Key> {
        self.identity.as_ref().map(|identity| selection_of(source, identity))
    }

    /// Adds to a report what the origin knows.
    pub fn complete(&self, mut report: SourceReport) -> SourceReport {
        (report.commit, report.sha256) = (self.commit.clone(), self.sha256.clone());
        report.cached = self.cached;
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
        Self { grants, authority, credentials, cache, client: OnceLock::new() }
    }

    /// Refuses a URL that is not allowed. It asks no server, so a job can be refused whole
    /// before any of it is fetched.
    pub fn check_url(&self, source: &Source) -> Result<(), OriginError> {
        let checked = url_of(source).map(|url| self.allowed_url(url)).transpose();
        checked.map(drop).map_err(|fault| fault.about(label(source)))
    }

    /// Whether another job is fetching what this source needs. It asks no server.
    pub fn is_being_fetched(&self, source: &Source, pin: Option<&Pin>) -> bool {
        match (&source.git, &source.archive, &source.file) {
            (Some(git), ..) => git::is_being_fetched(self, git, pin),
            (_, Some(archive), _) => archive::is_being_fetched(self, archive),
            (.., Some(file)) => file::is_being_fetched(self, file),
            _ => false,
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
        let Some(git) = source.git.as_ref().filter(|git| Pin::written_in(git).is_none()) else {
            return Ok(None);
        };
        Box::pin(git::resolve(self, git))
            .await
            .map(Some)
            .map_err(|fault| fault.about(label(source)))
    }

    /// Gives the source's tree, if the grants allow it. Without a `pin`, a ref is resolved anew.
    pub async fn open(&self, source: &Source, pin: Option<&Pin>) -> Result<Opened, OriginError> {
        // The futures are large, and most jobs need none of them.
        let opened = match (&source.git, &source.archive, &source.file) {
            (Some(git), ..) => Box::pin(git::open(self, source, git, pin)).await,
            (_, Some(archive), _) => Box::pin(archive::open(self, source, archive)).await,
            (.., Some(file)) => Box::pin(file::open(self, source, file)).await,
            _ => path::open(self, source).await,
        };
        opened.map_err(|fault| fault.about(label(source)))
    }
}

/// A name for what a source selects of its origin in one `version`.
pub fn selection_of(source: &Source, version: &dyn Display) -> Key {
    let Source { exclude, gitignore, symlinks, unreadable, .. } = source;
    let rules = serde_json::json!([exclude, gitignore, symlinks, unreadable]);
    Key::of(&[&label(source), version, &rules])
}

fn url_of(source: &Source) -> Option<&str> {
    let git = source.git.as_ref().map(|git| &git.url).filter(|url| !url.starts_with('/'));
    let archive = source.archive.as_ref().and_then(|archive| archive.url.as_ref());
    git.or(archive).or(source.file.as_ref().and_then(|file| file.url.as_ref())).map(String::as_str)
}

/// What events and errors call a source. It holds no secret.
fn label(source: &Source) -> String {
    if let Some(url) = url_of(source) {
        return RemoteUrl::parse(url).map_or_else(|| "the URL".to_owned(), |url| url.to_string());
    }
    let path = match (&source.git, &source.archive, &source.file) {
        (Some(git), ..) => Some(&git.url),
        (_, Some(archive), _) => archive.path.as_ref().filter(|path| *path != STDIN),
        (.., Some(_)) => None,
        _ => Some(&source.path),
    };
    path.map_or(INLINE, String::as_str).to_owned()
}
