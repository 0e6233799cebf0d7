//! Tells whether two answers are parts of the same file.

use std::time::Duration;

use reqwest::{
    Response, StatusCode,
    header::{ACCEPT_RANGES, CONTENT_RANGE, DATE, ETAG, HeaderValue, LAST_MODIFIED},
};

use super::{coding::Codings, header};
use crate::source::url::RemoteUrl;

/// What the first answer said about the file.
pub(super) struct Version {
    /// The address that answered.
    pub url: RemoteUrl,
    pub etag: Option<String>,
    pub modified: Option<String>,
    /// What `If-Range` may name this version by.
    pub validator: Option<HeaderValue>,
    pub length: Option<u64>,
    pub offers_ranges: bool,
    pub codings: Codings,
    pub is_coding_its_format: bool,
}

impl Version {
    pub fn of(asked: &RemoteUrl, url: RemoteUrl, response: &Response) -> Self {
        let (etag, modified) = (header(response, ETAG), header(response, LAST_MODIFIED));
        let time = |name| httpdate::parse_http_date(header(response, name)?).ok();
        // A file can change twice within the second that its date names.
        let is_settled = time(LAST_MODIFIED)
            .zip(time(DATE))
            .is_some_and(|(modified, now)| modified + Duration::from_secs(1) <= now);
        let validator = match etag {
            Some(etag) => Some(etag).filter(|etag| !etag.starts_with("W/")),
            None => modified.filter(|_| is_settled),
        };
        let codings = Codings::of(response);
        Self {
            is_coding_its_format: codings.is_format_of_file([asked, &url], response),
            url,
            etag: etag.map(str::to_owned),
            modified: modified.map(str::to_owned),
            validator: validator.and_then(|name| name.parse().ok()),
            length: response.content_length(),
            offers_ranges: header(response, ACCEPT_RANGES) == Some("bytes"),
            codings,
        }
    }

    /// The answer's range, if that is what follows `bytes` of this very version.
    /// Some servers ignore `If-Range`.
    pub fn continued_by(&self, bytes: u64, response: &Response) -> Option<ContentRange> {
        let Self { etag, modified, length: known, codings, .. } = self;
        let agrees = |name, own: &Option<String>| {
            header(response, name).zip(own.as_deref()).is_none_or(|(now, own)| now == own)
        };
        let (start, length) = content_range(response)?;
        let fits = match start {
            Some(start) => start == bytes && Codings::of(response) == *codings,
            None => length == Some(bytes),
        };
        let is_same = agrees(ETAG, etag)
            && agrees(LAST_MODIFIED, modified)
            && length.zip(*known).is_none_or(|(now, known)| now == known);
        (fits && is_same).then_some((start, length))
    }
}

/// Where a range starts, if there is one, and the length of the whole file, if that is known.
type ContentRange = (Option<u64>, Option<u64>);

/// Reads `bytes START-END/LENGTH`, where either side of the `/` may be `*`.
pub(super) fn content_range(response: &Response) -> Option<ContentRange> {
    let (range, length) =
        header(response, CONTENT_RANGE)?.strip_prefix("bytes ")?.split_once('/')?;
    let start = range.split_once('-').and_then(|(start, _)| start.parse().ok());
    let has_bytes = response.status() == StatusCode::PARTIAL_CONTENT;
    (start.is_some() == has_bytes).then(|| (start, length.parse().ok()))
}
