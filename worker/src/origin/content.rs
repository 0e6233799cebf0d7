//! The bytes of an archive or a file: get them, check them, and keep the result in the cache.

use std::{
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
    time::SystemTime,
};

use longshore_messages::Warning;
use tokio_util::sync::CancellationToken;

use super::{
    Fault, Fetch, INLINE, Opened, Origins, archive,
    http::Request,
    spool::{Spool, check_sha256},
};
use crate::{
    blocking,
    cache::{Entry, InUse, Key, Kind, Latest, Manifest},
    remote_url::RemoteUrl,
    telemetry::metrics,
    tree::{Limits, Stat, Tree, TreeErrorKind},
};

/// The name of the bytes in a scratch directory, until they have their form.
const SPOOLED: &str = "spooled";

/// What is made of the bytes.
#[derive(Clone, Copy, Debug)]
pub(super) enum Form {
    File,
    Unpacked { strip_components: u32 },
}

#[derive(Clone, Copy)]
pub(super) struct Wanted<'a> {
    pub form: Form,
    pub sha256: Option<&'a str>,
}

/// A file or an unpacked tree on this host.
pub(super) struct Content {
    in_use: InUse,
    sha256: Option<String>,
    warnings: Vec<Warning>,
    was_cached: bool,
}

impl Content {
    fn of(Entry { in_use, manifest }: Entry, was_cached: bool) -> Self {
        metrics::looked_in_cache(was_cached);
        Self { in_use, sha256: manifest.version, warnings: manifest.warnings, was_cached }
    }

    pub fn path(&self) -> PathBuf {
        self.in_use.content()
    }

    pub fn opened_as(self, tree: Tree) -> Opened {
        let Self { in_use, sha256, warnings, was_cached } = self;
        Opened { sha256, warnings, cached: Some(was_cached), ..Opened::new(tree, Some(in_use)) }
    }
}

impl Wanted<'_> {
    /// Takes bytes that belong to this job alone, so they do not stay in the cache.
    pub async fn read(
        self,
        fetch: &Fetch<'_>,
        reader: impl Read + Send + 'static,
    ) -> Result<Content, Fault> {
        let (in_use, limits) = (fetch.origins.cache.scratch()?, fetch.limits);
        let (form, expected) = (self.form, self.sha256.map(str::to_owned));
        blocking::run(move |stop| {
            let file = File::create(in_use.path().join(SPOOLED))?;
            let sha256 = Spool::new(Some(file), limits.bytes).drain(reader, stop)?;
            check_sha256(expected.as_deref(), &sha256)?;
            let warnings = form.make_of_spooled(&in_use, INLINE, limits, stop)?;
            Ok(Content { in_use, sha256: Some(sha256), warnings, was_cached: false })
        })
        .await
    }

    /// Unpacks an archive of this host. It is hashed for every job, and unpacked once.
    pub async fn unpack_local(
        self,
        fetch: &Fetch<'_>,
        path: &str,
        open: impl FnOnce(&Path) -> Result<(File, Stat), Fault> + Send + 'static,
    ) -> Result<Content, Fault> {
        let (cache, limits, lock_key) =
            (fetch.origins.cache.clone(), fetch.limits, self.local_key(path));
        let (form, expected, path) = (self.form, self.sha256.map(str::to_owned), path.to_owned());
        blocking::run(move |stop| {
            let (file, opened_as) = open(path.as_ref())?;
            let sha256 = Spool::new(None, limits.bytes).drain(&file, stop)?;
            let unless_changed = |result| match Stat::of(&file).map_err(TreeErrorKind::Io)? {
                now if now.version == opened_as.version => result,
                _ => Err(Fault::from(TreeErrorKind::Changed)),
            };
            unless_changed(check_sha256(expected.as_deref(), &sha256).map(|()| Vec::new()))?;
            let key = Key::of(&[&lock_key, &sha256]);
            let lock = cache.try_lock(&lock_key)?;
            if let Some(entry) = cache.get(&key)? {
                return Ok(Content::of(entry, true));
            }
            let (_lock, in_use) = (lock.ok_or(Fault::Busy)?, cache.scratch()?);
            let warnings = unless_changed(form.unpack(&file, &in_use, &path, limits, stop))?;
            let manifest = Manifest::new(Kind::Archive, &path, Some(&sha256), warnings);
            Ok(Content::of(cache.insert(&key, in_use, manifest)?, false))
        })
        .await
    }

    pub async fn download(self, fetch: &Fetch<'_>, url: &RemoteUrl) -> Result<Content, Fault> {
        let (cache, lock_key) = (&fetch.origins.cache, self.lock_key(fetch.origins, url));
        let lock = match self.find(fetch, url, true).await? {
            Some(entry) => return Ok(Content::of(entry, true)),
            None => cache.try_lock(&lock_key)?.ok_or(Fault::Busy)?,
        };
        // Another job may have finished between that look and the lock.
        if let Some(entry) = self.find(fetch, url, false).await? {
            return Ok(Content::of(entry, true));
        }

        let in_use = cache.scratch()?;
        let spooled = in_use.path().join(SPOOLED);
        let saved = Request::get(url).save(fetch, &spooled, fetch.limits.bytes).await?;
        check_sha256(self.sha256, &saved.sha256)?;
        let key = self.entry_key(fetch.origins, url, &saved.sha256);
        let (cache, limits, label) = (cache.clone(), fetch.limits, url.to_string());
        let (form, has_checksum) = (self.form, self.sha256.is_some());
        blocking::run(move |stop| {
            let _lock = lock;
            let entry = match cache.get(&key)? {
                Some(unchanged) => unchanged,
                None => {
                    let warnings = form.make_of_spooled(&in_use, &label, limits, stop)?;
                    let manifest =
                        Manifest::new(form.kind(), &label, Some(&saved.sha256), warnings);
                    cache.insert(&key, in_use, manifest)?
                }
            };
            if !has_checksum {
                let latest = Latest { entry: key, etag: saved.etag, arrived_at: SystemTime::now() };
                cache.note_latest(&lock_key, &latest)?;
            }
            Ok(Content::of(entry, false))
        })
        .await
    }

    /// The entry that has what the URL serves. Without a checksum only the server can tell which
    /// that is. If the server has no ETags, a job takes only a download that it has waited for.
    async fn find(
        self,
        fetch: &Fetch<'_>,
        url: &RemoteUrl,
        may_ask: bool,
    ) -> Result<Option<Entry>, Fault> {
        let (cache, key) = (&fetch.origins.cache, self.lock_key(fetch.origins, url));
        if self.sha256.is_some() {
            return Ok(cache.get(&key)?);
        }
        let Some(latest) = cache.latest(&key)? else { return Ok(None) };
        let Some(entry) = cache.get(&latest.entry)? else { return Ok(None) };
        let is_current = match &latest.etag {
            Some(etag) => may_ask && Request::get(url).still_has(fetch, etag).await?,
            None => latest.arrived_at >= fetch.wanted_since,
        };
        Ok(is_current.then_some(entry))
    }

    pub fn is_being_downloaded(self, origins: &Origins, url: &str) -> bool {
        let key = origins.allowed_url(url).map(|url| self.lock_key(origins, &url));
        key.is_ok_and(|key| origins.cache.is_locked(&key) && !origins.cache.has(&key))
    }

    pub fn is_being_unpacked(self, origins: &Origins, path: &str) -> bool {
        origins.cache.is_locked(&self.local_key(path))
    }

    fn local_key(self, path: &str) -> Key {
        Key::of(&[&self.form.name(), &path])
    }

    /// With a checksum this is the entry's key too.
    fn lock_key(self, origins: &Origins, url: &RemoteUrl) -> Key {
        match self.sha256 {
            Some(sha256) => self.entry_key(origins, url, sha256),
            None => Key::of(&[&origins.cache_scope(), &self.form.name(), &url.with_secrets()]),
        }
    }

    /// The query is left out, so that a link may be signed again.
    fn entry_key(self, origins: &Origins, url: &RemoteUrl, sha256: &str) -> Key {
        let url = url.without_query().with_secrets();
        Key::of(&[&origins.cache_scope(), &self.form.name(), &url, &sha256])
    }
}

impl Form {
    fn name(self) -> String {
        match self {
            Self::File => "file".to_owned(),
            Self::Unpacked { strip_components } => format!("archive {strip_components}"),
        }
    }

    fn kind(self) -> Kind {
        match self {
            Self::File => Kind::File,
            Self::Unpacked { .. } => Kind::Archive,
        }
    }

    /// Turns the spooled bytes into the directory's content.
    fn make_of_spooled(
        self,
        in_use: &InUse,
        label: &str,
        limits: Limits,
        stop: &CancellationToken,
    ) -> Result<Vec<Warning>, Fault> {
        let spooled = in_use.path().join(SPOOLED);
        if let Self::File = self {
            fs::rename(spooled, in_use.content())?;
            return Ok(Vec::new());
        }
        let file = File::open(&spooled)?;
        fs::remove_file(spooled)?;
        self.unpack(&file, in_use, label, limits, stop)
    }

    fn unpack(
        self,
        file: &File,
        in_use: &InUse,
        label: &str,
        limits: Limits,
        stop: &CancellationToken,
    ) -> Result<Vec<Warning>, Fault> {
        let strip =
            if let Self::Unpacked { strip_components } = self { strip_components } else { 0 };
        archive::unpack(file, &in_use.content(), label, strip, limits, stop)
    }
}
