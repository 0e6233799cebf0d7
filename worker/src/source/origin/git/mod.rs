//! The origin `git`. It takes three steps, and the git program does the work of each:
//!
//! 1. `refs` asks which commit a ref names.
//! 2. `store` fetches that commit into the objects that the cache has of its repository, and
//!    `tags` adds the tags that its history reaches.
//! 3. `checkout` makes a repository of its own from those, with only what the commit reaches.
//!
//! Files get the mode 644 or 755, and the time of the checkout. LFS files are in `.git/lfs` too, so they count
//! twice, and git needs no git-lfs to restore them. Each submodule has a `.git` of its own and its parent's `depth`.
//! One with an ssh URL on its parent's server is fetched the parent's way, unless that URL is allowed.
//! A local repository's LFS files come from its own `.git/lfs`. A cached commit keeps the tags of its first fetch.
//! Git does not report `Retry-After`, so its fetches cannot obey that.

mod arrival;
mod checkout;
mod diagnostics;
mod dot_git;
mod layout;
mod lfs;
mod lfs_server;
mod listing;
mod local;
mod pointers;
mod program;
mod receive;
mod refs;
mod remote;
mod store;
mod submodules;
mod tags;
mod work_tree;

use std::{fmt, io, path::PathBuf, time::SystemTime};

use longshore_messages::{GitOrigin, Source};

use self::{checkout::Checkout, remote::Remote, store::Store, tags::Tags};
pub use self::{
    diagnostics::{GitCause, GitError},
    program::git_version,
    refs::Pin,
};
use super::{Fault, Fetch, Opened, Origins, label, path};
use crate::{
    blocking,
    source::{
        cache::{Cache, Entry, Key, Latest},
        tree::{Rules, Tree},
        url::RemoteUrl,
    },
    telemetry::metrics,
};

/// Where a repository is.
#[derive(Clone)]
enum Location {
    Remote(RemoteUrl),
    /// It is on this host, at this absolute path.
    Local(PathBuf),
}

impl Location {
    /// Checks the grant for a URL. That for a path is checked by [`Self::check_path`].
    fn parse(origins: &Origins, url: &str) -> Result<Self, Fault> {
        match url.starts_with('/') {
            true => Ok(Self::Local(url.into())),
            false => origins.allowed_url(url).map(Self::Remote),
        }
    }

    async fn check_path(&self, origins: &Origins) -> Result<(), Fault> {
        let Self::Local(path) = self else { return Ok(()) };
        let (path, roots) = (path.clone(), origins.grants.roots.clone());
        blocking::run(move |_| path::resolve(&roots, &path).map(drop)).await
    }

    /// What the sandbox's repository has as its `origin`.
    fn origin_url(&self) -> String {
        match self {
            Self::Remote(url) => url.without_login(),
            Self::Local(_) => self.to_string(),
        }
    }

    /// The key of the repository's store.
    fn key(&self, origins: &Origins) -> Key {
        let identity = match self {
            Self::Remote(url) => url.with_secrets(),
            // Its submodules and its alternates were checked against these roots.
            Self::Local(path) => format!("{path:?} {:?}", origins.grants.roots.directories()),
        };
        Key::of(&[&origins.cache_scope(), &"repository", &identity])
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Remote(url) => url.fmt(f),
            Self::Local(path) => path.display().fmt(f),
        }
    }
}

/// What a checkout is to have, besides its commit's files.
#[derive(Clone, Copy)]
struct Options {
    /// Commits of history; 0 is all of it.
    depth: u32,
    has_git_dir: bool,
    has_submodules: bool,
    has_lfs: bool,
}

impl Options {
    fn of(git: &GitOrigin) -> Self {
        let has_git_dir = git.git_dir.unwrap_or(true);
        let depth = git.depth.filter(|_| has_git_dir).unwrap_or(1);
        Self { depth, has_git_dir, has_submodules: git.submodules, has_lfs: git.lfs }
    }

    /// The key of a checkout, where `tags` is a hash of the tags that it has.
    fn key(self, store: &Key, pin: &Pin, tags: &str) -> Key {
        let Self { depth, has_git_dir, has_submodules, has_lfs } = self;
        let name = pin.name.as_deref().filter(|_| has_git_dir).unwrap_or_default();
        let is_default = has_git_dir && pin.is_default_branch;
        let options = Key::of(&[&depth, &has_git_dir, &has_submodules, &has_lfs]);
        Key::of(&[store, &pin.commit, &name, &is_default, &tags, &options])
    }

    /// The key of what a job asks for. A job knows only a hash of all the repository's tags, or
    /// none, so the cache notes which checkout answers it. A tag elsewhere leads to the same one.
    fn request(self, store: &Key, pin: &Pin) -> Key {
        Key::of(&[&"request", &self.key(store, pin, pin.tags.as_deref().unwrap_or_default())])
    }
}

pub(super) async fn resolve(fetch: &Fetch<'_>, git: &GitOrigin) -> Result<Pin, Fault> {
    let location = Location::parse(fetch.origins, &git.url)?;
    refs::resolve(&mut Remote::open(fetch, &location).await?, git).await
}

pub(super) async fn open(
    fetch: &Fetch<'_>,
    source: &Source,
    git: &GitOrigin,
    pin: Option<&Pin>,
) -> Result<Opened, Fault> {
    let location = Location::parse(fetch.origins, &git.url)?;
    location.check_path(fetch.origins).await?;
    let pin = match pin.cloned().or_else(|| Pin::written_in(git)) {
        Some(pin) => pin,
        None => resolve(fetch, git).await?,
    };
    let (Entry { in_use, manifest }, cached) =
        obtain(fetch, &location, &pin, Options::of(git)).await?;
    metrics::looked_in_cache(cached);
    // Git ignores no file that it tracks, and a checkout has no others.
    let rules = Rules::of(source).without_gitignore();
    let tree = Tree::fetched(label(source), &in_use.content(), rules)?;
    let (commit, cached, warnings) = (Some(pin.commit), Some(cached), manifest.warnings);
    let identity = Some(in_use.key());
    Ok(Opened { identity, commit, cached, warnings, ..Opened::new(tree, Some(in_use)) })
}

/// Gives the checkout's entry, and whether it was had without a transfer.
async fn obtain(
    fetch: &Fetch<'_>,
    location: &Location,
    pin: &Pin,
    options: Options,
) -> Result<(Entry, bool), Fault> {
    let (cache, store_key) = (&fetch.origins.cache, location.key(fetch.origins));
    let request = options.request(&store_key, pin);
    let _lock = match answer_to(cache, &request)? {
        Some(entry) => return Ok((entry, true)),
        None => cache.try_lock(&request)?.ok_or(Fault::Busy)?,
    };
    // Another job may have finished between that look and the lock.
    if let Some(entry) = answer_to(cache, &request)? {
        return Ok((entry, true));
    }

    let mut checkout = Checkout::new(fetch, options, location);
    let history = checkout.fetch_history(location, pin).await?;
    let (mut answered, mut tags) = (pin.clone(), String::new());
    if let Some(reached) = &history.tags {
        tags = reached.sha256().await?;
        // The repository's tags may have changed since the ref was resolved.
        answered.tags = answered.tags.and(reached.listed.clone());
    }
    let key = options.key(&store_key, pin, &tags);
    let entry = match cache.get(&key)? {
        Some(entry) => entry,
        None => checkout.build(history, location, pin, key.clone()).await?,
    };
    let latest = Latest { entry: key, etag: None, arrived_at: SystemTime::now() };
    cache.note_latest(&options.request(&store_key, &answered), &latest)?;
    Ok((entry, !checkout.has_transferred))
}

fn answer_to(cache: &Cache, request: &Key) -> io::Result<Option<Entry>> {
    cache.latest(request)?.map_or(Ok(None), |latest| cache.get(&latest.entry))
}

pub(super) fn is_being_fetched(origins: &Origins, git: &GitOrigin, pin: Option<&Pin>) -> bool {
    let pin = pin.cloned().or_else(|| Pin::written_in(git));
    let (Some(pin), Ok(location)) = (pin, Location::parse(origins, &git.url)) else { return false };
    let (cache, store) = (&origins.cache, location.key(origins));
    let request = Options::of(git).request(&store, &pin);
    let latest = cache.latest(&request).ok().flatten();
    !latest.is_some_and(|latest| cache.has(&latest.entry))
        && (cache.is_locked(&request)
            || Store::is_busy(cache, &store, &pin, Options::of(git).depth))
}
