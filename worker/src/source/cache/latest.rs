//! Which entry last answered a request whose key does not tell the content. A download without a
//! checksum finds its entry through this, and so does a git checkout, whose tags may vary.

use std::{fs, io, time::SystemTime};

use serde::{Deserialize, Serialize};

use super::{Cache, Key, LATEST, disk};

#[derive(Serialize, Deserialize)]
pub struct Latest {
    pub entry: Key,
    pub etag: Option<Etag>,
    pub arrived_at: SystemTime,
}

/// A server's name for some content, with which it can confirm that nothing has changed.
#[derive(Serialize, Deserialize)]
pub struct Etag {
    pub value: String,
    /// The whole URL that answered, after any redirects. The name means nothing for another.
    pub url: Key,
}

impl Cache {
    pub fn latest(&self, url: &Key) -> io::Result<Option<Latest>> {
        disk::read_json(&self.path(LATEST, url))
    }

    pub fn note_latest(&self, url: &Key, latest: &Latest) -> io::Result<()> {
        disk::write_json(&self.path(LATEST, url), latest)
    }

    /// Deletes the notes whose entries are gone.
    pub(super) fn forget_evicted(&self) -> io::Result<()> {
        for url in self.keys(LATEST)? {
            if self.latest(&url)?.is_none_or(|latest| !self.has(&latest.entry)) {
                let _ = fs::remove_file(self.path(LATEST, &url));
            }
        }
        Ok(())
    }
}
