//! One file's way from a server to the disk, over as many connections as it takes.
//!
//! It resumes if the server has ranges, and the file an `ETag`, a date or a `sha256`. A try that gets further does
//! not count. A silence of `--stall-timeout` is a stall, or of a third of a short time limit, but at least 5 s.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use reqwest::{
    Response, StatusCode,
    header::{IF_RANGE, RANGE, TRANSFER_ENCODING},
};
use tokio_util::sync::CancellationToken;

use super::{
    Request,
    coding::{self, Codings},
    key_of, next_chunk,
    version::{Version, content_range},
};
use crate::{
    blocking,
    retry::{Retry, Retryable},
    source::{
        cache::{Cache, Etag, Meter, Space},
        origin::{
            Fault, Fetch,
            spool::{Spool, check_sha256},
        },
        tree::{Limit, TreeErrorKind},
        url::RemoteUrl,
    },
};

/// Compressing a file can make it larger, by less than a hundredth and this much.
const CODING_OVERHEAD_BYTES: u64 = 1 << 10;

pub struct Download {
    cache: Cache,
    path: PathBuf,
    max_bytes: u64,
    sha256: Option<String>,
    /// What has arrived so far, if the server may be asked for the rest.
    part: Option<Part>,
    /// The most bytes that such a part has had.
    furthest: u64,
    /// The hash of the last answer, if that may have been cut.
    doubted: Option<String>,
}

pub struct Saved {
    pub sha256: String,
    pub etag: Option<Etag>,
    /// An answer without a length ends with its connection, and so looks the same if it was cut.
    pub is_known_whole: bool,
}

/// The start of one version of the file.
struct Part {
    version: Version,
    spool: Spool,
    bytes: u64,
}

impl Download {
    /// `path` is on the disk of the cache.
    pub fn new(cache: &Cache, path: PathBuf, max_bytes: u64, sha256: Option<&str>) -> Self {
        let sha256 = sha256.map(str::to_owned);
        Self {
            cache: cache.clone(),
            path,
            max_bytes,
            sha256,
            part: None,
            furthest: 0,
            doubted: None,
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// This grows only while the download gets somewhere.
    pub fn furthest(&self) -> u64 {
        self.furthest
    }

    /// Writes the file, and checks its checksum. If there is one, a call that has failed may be
    /// followed by another with a new link, which goes on where that stopped.
    pub async fn save(&mut self, fetch: &Fetch<'_>, request: &Request<'_>) -> Result<Saved, Fault> {
        let mut tries = fetch.tries();
        loop {
            let fault = match self.try_once(fetch, request).await {
                Ok(saved) => return Ok(saved),
                Err(fault) => fault,
            };
            if let Some(part) = self.part.as_ref().filter(|part| part.bytes > self.furthest) {
                (self.furthest, tries) = (part.bytes, fetch.tries());
            }
            tries.pause_after(fault).await?;
        }
    }

    async fn try_once(&mut self, fetch: &Fetch<'_>, request: &Request<'_>) -> Result<Saved, Fault> {
        loop {
            let (mut part, response) = self.open(fetch, request).await?;
            let Some(mut response) = response else { return self.finish(part, true).await };
            let is_framed = response.status() == StatusCode::OK
                && response.headers().contains_key(TRANSFER_ENCODING);
            let bytes_before = part.bytes;
            let ended = loop {
                let chunk = match next_chunk(fetch, &mut response).await {
                    Ok(Some(chunk)) => chunk,
                    other => break other.map(drop),
                };
                fetch.note_download(chunk.len() as u64);
                part.bytes += chunk.len() as u64;
                part = blocking::run(move |_| part.spool.write(&chunk).map(|()| part)).await?;
            };
            let is_whole = part.version.length.map(|length| length == part.bytes);
            let may_resume = part.version.validator.is_some() || self.sha256.is_some();
            let has_grown = part.bytes > bytes_before;
            let fault = match (ended, is_whole) {
                (_, Some(true)) => return self.finish(part, true).await,
                (Err(fault), _) => fault,
                // A server may send less of a range than it was asked for.
                (Ok(()), Some(false)) if may_resume && has_grown && bytes_before > 0 => {
                    self.part = Some(part);
                    continue;
                }
                (Ok(()), Some(false)) => Fault::unavailable("its answer ends too early"),
                // Asking for the rest tells whether there is any.
                (Ok(()), None)
                    if !is_framed && may_resume && has_grown && part.version.offers_ranges =>
                {
                    return self.confirm(fetch, request, part).await;
                }
                (Ok(()), None) => return self.finish(part, is_framed).await,
            };
            self.part = (may_resume && part.bytes > 0).then_some(part);
            return Err(fault);
        }
    }

    /// For an answer that may have been cut.
    async fn confirm(
        &mut self,
        fetch: &Fetch<'_>,
        request: &Request<'_>,
        part: Part,
    ) -> Result<Saved, Fault> {
        let answer = self.ask_for_rest(fetch, request, &part).await.ok().map(|(_, answer)| answer);
        let has_more = answer.as_ref().map(Response::status) == Some(StatusCode::PARTIAL_CONTENT);
        let length = answer.and_then(|response| match response.status() {
            StatusCode::OK => response.content_length(),
            _ => content_range(&response)?.1,
        });
        if !has_more && length.is_none_or(|length| length == part.bytes) {
            return self.finish(part, length.is_some()).await;
        }
        self.part = Some(part);
        Err(Fault::unavailable("its answer ends too early"))
    }

    /// Gives what there is of the file, and the answer that has the rest, if any is missing.
    async fn open(
        &mut self,
        fetch: &Fetch<'_>,
        request: &Request<'_>,
    ) -> Result<(Part, Option<Response>), Fault> {
        if let Some(mut part) = self.part.take() {
            match self.ask_for_rest(fetch, request, &part).await {
                Ok((url, response)) if response.status() == StatusCode::OK => {
                    return self.begin(request, url, response).await;
                }
                Ok((url, response)) if self.sha256.is_some() || url == part.version.url => {
                    match part.version.continued_by(part.bytes, &response) {
                        Some((Some(_), length)) => {
                            part.version.length = length.or(part.version.length);
                            return Ok((part, Some(response)));
                        }
                        Some((None, _)) => return Ok((part, None)),
                        None => {}
                    }
                }
                Err(fault) if self.sha256.is_some() || fault.retry() != Retry::Permanent => {
                    self.part = Some(part);
                    return Err(fault);
                }
                // The address that a redirect gave may have expired.
                _ => {}
            }
        }
        let (url, response) = request.send(fetch).await?;
        self.begin(request, url, response).await
    }

    async fn ask_for_rest(
        &self,
        fetch: &Fetch<'_>,
        request: &Request<'_>,
        part: &Part,
    ) -> Result<(RemoteUrl, Response), Fault> {
        let mut rest = request.clone();
        // A validator means something only at the address that gave it. A checksum does anywhere.
        if self.sha256.is_none() {
            rest = Request::get(&part.version.url);
        }
        let range = format!("bytes={}-", part.bytes).parse().ok();
        rest.headers.extend(range.map(|range| (RANGE, range)));
        rest.headers.extend(part.version.validator.clone().map(|name| (IF_RANGE, name)));
        rest.send(fetch).await
    }

    async fn begin(
        &self,
        request: &Request<'_>,
        url: RemoteUrl,
        response: Response,
    ) -> Result<(Part, Option<Response>), Fault> {
        let version = Version::of(request.url, url, &response);
        let mut max_bytes = self.max_bytes;
        if !version.codings.is_empty() {
            max_bytes = max_bytes.saturating_add(max_bytes / 100 + CODING_OVERHEAD_BYTES);
        }
        if version.length > Some(max_bytes) {
            return Err(Limit::Bytes.into());
        }
        let spool = Spool::new(Some(File::create(&self.path)?), max_bytes).within(&self.cache);
        let (meter, coming) = (Meter::new(&self.cache), version.length.unwrap_or_default());
        blocking::run(move |_| meter.expect(Space::of_bytes(coming))).await?;
        Ok((Part { version, spool, bytes: 0 }, Some(response)))
    }

    async fn finish(
        &mut self,
        Part { version, spool, bytes }: Part,
        is_whole: bool,
    ) -> Result<Saved, Fault> {
        let etag = version.etag.clone().map(|value| Etag { value, url: key_of(&version.url) });
        let (sent, expected) = (spool.sha256(), self.sha256.as_deref());
        let (mut sha256, is_repeatable) = (sent.clone(), version.validator.is_some());
        // A checksum may be that of the bytes as they were sent.
        if !version.codings.is_empty() && expected != Some(&sent) {
            let (path, max_bytes, wanted) =
                (self.path.clone(), self.max_bytes, self.sha256.clone());
            let (sent, cache) = (sent.clone(), self.cache.clone());
            sha256 = blocking::run(move |stop| {
                let is_merely_labelled = version.is_coding_its_format
                    && !version.codings.is_applied_twice(File::open(&path)?);
                let decoded = || decode(&cache, &path, &version.codings, max_bytes, stop);
                match wanted {
                    _ if !is_merely_labelled => decoded(),
                    Some(wanted) if decoded().is_ok_and(|found| found == wanted) => Ok(wanted),
                    _ => Ok(sent),
                }
            })
            .await?;
        }
        if sha256 == sent && bytes > self.max_bytes {
            return Err(Limit::Bytes.into());
        }
        let checked = check_sha256(expected, &sha256);
        // A connection seldom breaks twice at the same byte, so a doubt is worth another download.
        let is_in_doubt = checked.is_err() || (expected.is_none() && is_repeatable);
        if !is_whole && is_in_doubt && self.doubted.as_ref() != Some(&sha256) {
            self.doubted = Some(sha256);
            return Err(Fault::unavailable("its answer has no length, and may be cut"));
        }
        checked?;
        Ok(Saved { sha256, etag, is_known_whole: is_whole || expected.is_some() })
    }
}

/// Replaces the file with what it decodes to, and gives the hash of that.
fn decode(
    cache: &Cache,
    path: &Path,
    codings: &Codings,
    max_bytes: u64,
    stop: &CancellationToken,
) -> Result<String, Fault> {
    let sent = File::open(path)?;
    fs::remove_file(path)?;
    let plain = codings.decode(sent).map_err(coding::undecodable)?;
    let spool = Spool::new(Some(File::create(path)?), max_bytes).within(cache);
    spool.drain(plain, stop).map_err(|fault| match fault {
        Fault::Tree(TreeErrorKind::Io(error)) => coding::undecodable(error),
        other => other,
    })
}
