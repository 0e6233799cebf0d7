//! The origin `git`. It takes three steps, and the git program does the work of each:
//!
//! 1. `refs` asks which commit a ref names.
//! 2. `store` fetches that commit into the objects that the cache has of its repository.
//! 3. `checkout` makes a repository of its own from those, with only what the commit reaches.

mod arrival;
mod checkout;
mod diagnostics;
mod layout;
mod lfs;
mod lfs_server;
mod local;
mod program;
mod receive;
mod refs;
mod remote;
mod store;
mod submodules;

use std::{fmt, path::PathBuf};

use longshore_messages::{GitOrigin, Source, WarningCode};

use self::{checkout::Checkout, remote::Remote, store::Store};
pub use self::{
    diagnostics::{GitCause, GitError},
    program::git_version,
    refs::Pin,
};
use super::{Fault, Fetch, Opened, Origins, label, path};
use crate::{
    blocking,
    cache::{Entry, Key, Kind, Manifest},
    remote_url::RemoteUrl,
    telemetry::metrics,
    tree::{Rules, Tree},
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

    /// The key of a checkout.
    fn key(self, store: &Key, pin: &Pin) -> Key {
        let Self { depth, has_git_dir, has_submodules, has_lfs } = self;
        let name = pin.name.as_deref().filter(|_| has_git_dir).unwrap_or_default();
        Key::of(&[store, &pin.commit, &name, &depth, &has_git_dir, &has_submodules, &has_lfs])
    }
}

pub(super) async fn resolve(fetch: &Fetch<'_>, git: &GitOrigin) -> Result<Pin, Fault> {
    let location = Location::parse(fetch.origins, &git.url)?;
    refs::resolve(&mut Remote::open(fetch, &location).await?, git.reference.as_deref()).await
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
    let (cache, key) =
        (fetch.origins.cache.clone(), options.key(&location.key(fetch.origins), pin));
    let lock = match cache.get(&key)? {
        Some(entry) => return Ok((entry, true)),
        None => cache.try_lock(&key)?.ok_or(Fault::Busy)?,
    };
    // Another job may have finished between that look and the lock.
    if let Some(entry) = cache.get(&key)? {
        return Ok((entry, true));
    }
    let store = Store::with_commit(fetch, location, pin, options.depth).await?;
    let (built, mut checkout) = (cache.scratch()?, Checkout::new(fetch, options, location));
    checkout.build(store, location, pin, &built).await?;
    let was_cached = !checkout.has_transferred;
    // The repository may have more history next time, so no later job is to find such a checkout.
    let is_short = checkout.warnings.iter().any(|each| each.code == WarningCode::HistoryIncomplete);
    let key = if is_short { Key::of(&[&uuid::Uuid::new_v4()]) } else { key };
    let manifest =
        Manifest::new(Kind::Checkout, &location.to_string(), Some(&pin.commit), checkout.warnings);
    blocking::run(move |_| {
        let _lock = lock;
        Ok((cache.insert(&key, built, manifest)?, was_cached))
    })
    .await
}

pub(super) fn is_being_fetched(origins: &Origins, git: &GitOrigin, pin: Option<&Pin>) -> bool {
    let pin = pin.cloned().or_else(|| Pin::written_in(git));
    let (Some(pin), Ok(location)) = (pin, Location::parse(origins, &git.url)) else { return false };
    let (cache, store) = (&origins.cache, location.key(origins));
    let checkout = Options::of(git).key(&store, &pin);
    !cache.has(&checkout)
        && (cache.is_locked(&checkout)
            || Store::is_busy(cache, &store, &pin, Options::of(git).depth))
}
