//! Content from a URL, and when the cache may stand in for its server.

use std::time::SystemTime;

use super::{Content, SPOOLED, Wanted};
use crate::{
    blocking,
    source::{
        cache::{Entry, Key, Latest, Manifest},
        origin::{
            Fault, Fetch, Origins,
            archive::ArchiveError,
            http::{Download, Request},
        },
        url::RemoteUrl,
    },
    telemetry::metrics,
};

impl Wanted<'_> {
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
        let mut download =
            Download::new(cache, in_use.path().join(SPOOLED), fetch.limits.bytes, self.sha256);
        let saved = download.save(fetch, &Request::get(url)).await?;
        let key = self.entry_key(fetch.origins, url, &saved.sha256);
        let (cache, limits, label) = (cache.clone(), fetch.limits, url.to_string());
        let (form, has_checksum) = (self.form, self.sha256.is_some());
        blocking::run(move |stop| {
            let _lock = lock;
            if !saved.is_known_whole {
                // No other job gets what may have been cut.
                let made = form.make_of_spooled(&in_use, &label, limits, stop);
                let findings = made.map_err(blame_connection)?;
                metrics::looked_in_cache(false);
                let sha256 = Some(saved.sha256);
                return Ok(Content { in_use, sha256, findings, was_cached: false });
            }
            let entry = match cache.get(&key)? {
                Some(unchanged) => unchanged,
                None => {
                    let findings = form.make_of_spooled(&in_use, &label, limits, stop)?;
                    let manifest =
                        Manifest::new(form.kind(), &label, Some(&saved.sha256), findings);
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

/// For an answer without a length.
fn blame_connection(fault: Fault) -> Fault {
    match fault {
        Fault::Archive(ArchiveError::Cut) => {
            Fault::unavailable("its answer has no length, and ends before the archive does")
        }
        other => other,
    }
}
