//! Requests over HTTP. Redirects are followed here, so that each one passes the grant, and a
//! login goes only to the server that it is for.

use std::{
    error::Error,
    fs::File,
    io,
    path::Path,
    time::{Duration, SystemTime},
};

use reqwest::{
    Client, Method, Response, StatusCode,
    header::{
        ACCEPT_ENCODING, AUTHORIZATION, ETAG, HeaderMap, HeaderName, HeaderValue, IF_NONE_MATCH,
        LOCATION, RETRY_AFTER,
    },
};

use super::{Fault, Fetch, Origins, spool::Spool, trust};
use crate::{
    blocking,
    cache::{Etag, Key},
    printable,
    remote_url::RemoteUrl,
    tree::Limit,
};

const MAX_REDIRECTS: usize = 10;

#[derive(Clone)]
pub(super) struct Request<'a> {
    url: &'a RemoteUrl,
    /// These go only to the server of `url`.
    headers: HeaderMap,
    /// With a body, the request is a POST.
    body: Option<Vec<u8>>,
    /// If the server has this version, its answer needs no body.
    etag: Option<HeaderValue>,
}

pub(super) struct Saved {
    pub sha256: String,
    pub etag: Option<Etag>,
}

impl<'a> Request<'a> {
    pub fn get(url: &'a RemoteUrl) -> Self {
        Self { url, headers: HeaderMap::new(), body: None, etag: None }
    }

    pub fn post(url: &'a RemoteUrl, body: Vec<u8>) -> Self {
        Self { body: Some(body), ..Self::get(url) }
    }

    /// Headers that HTTP cannot carry are left out.
    pub fn headers(
        mut self,
        pairs: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    ) -> Self {
        for (name, value) in pairs {
            if let (Ok(name), Ok(value)) =
                (name.as_ref().parse::<HeaderName>(), value.as_ref().parse())
            {
                self.headers.insert(name, value);
            }
        }
        self
    }

    /// Downloads the body into a file.
    pub async fn save(
        &self,
        fetch: &Fetch<'_>,
        path: &Path,
        max_bytes: u64,
    ) -> Result<Saved, Fault> {
        fetch.retry(|| self.save_once(fetch, path, max_bytes)).await
    }

    async fn save_once(
        &self,
        fetch: &Fetch<'_>,
        path: &Path,
        max_bytes: u64,
    ) -> Result<Saved, Fault> {
        let (url, mut response) = self.send(fetch).await?;
        if response.content_length() > Some(max_bytes) {
            return Err(Limit::Bytes.into());
        }
        let etag = header(&response, ETAG)
            .map(|value| Etag { value: value.to_owned(), url: key_of(&url) });
        let mut spool = Spool::new(Some(File::create(path)?), max_bytes);
        while let Some(chunk) = fetch.unless_stalled(response.chunk()).await?.map_err(broken)? {
            fetch.note_download(chunk.len() as u64);
            spool = blocking::run(move |_| spool.write(&chunk).map(|()| spool)).await?;
        }
        Ok(Saved { sha256: spool.sha256(), etag })
    }

    /// Reads a small body into memory.
    pub async fn read(&self, fetch: &Fetch<'_>, max_bytes: usize) -> Result<Vec<u8>, Fault> {
        fetch.retry(|| self.read_once(fetch, max_bytes)).await
    }

    async fn read_once(&self, fetch: &Fetch<'_>, max_bytes: usize) -> Result<Vec<u8>, Fault> {
        let ((_, mut response), mut body) = (self.send(fetch).await?, Vec::new());
        while let Some(chunk) = fetch.unless_stalled(response.chunk()).await?.map_err(broken)? {
            body.extend_from_slice(&chunk);
            if body.len() > max_bytes {
                return Err(Fault::Failed(format!("its answer has more than {max_bytes} bytes")));
            }
        }
        Ok(body)
    }

    /// Whether the server still serves the version with this ETag. No body is read.
    pub async fn still_has(mut self, fetch: &Fetch<'_>, etag: &Etag) -> Result<bool, Fault> {
        self.etag = etag.value.parse().ok();
        let (url, response) = fetch.retry(|| self.send(fetch)).await?;
        let is_unchanged = response.status() == StatusCode::NOT_MODIFIED
            || header(&response, ETAG) == Some(&etag.value);
        Ok(is_unchanged && key_of(&url) == etag.url)
    }

    /// Makes one try. Gives the URL that answered in the end, and its answer.
    pub async fn send(&self, fetch: &Fetch<'_>) -> Result<(RemoteUrl, Response), Fault> {
        let mut url = self.url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let answered = self.send_to(fetch, &url).await;
            let response = answered.map_err(|fault| match url == *self.url {
                true => fault,
                false => fault.behind(format!("redirects to {url}")),
            })?;
            let Some(link) = redirect(&response) else { return Ok((url, response)) };
            let next = url.follow(link).filter(|next| !next.is_ssh());
            url =
                next.ok_or_else(|| Fault::UnusableUrl.behind("redirects elsewhere".to_owned()))?;
        }
        Err(Fault::Failed(format!("it redirects more than {MAX_REDIRECTS} times")))
    }

    async fn send_to(&self, fetch: &Fetch<'_>, url: &RemoteUrl) -> Result<Response, Fault> {
        fetch.origins.allow(url)?;
        let mut headers =
            if url.is_on_server_of(self.url) { self.headers.clone() } else { HeaderMap::new() };
        if !headers.contains_key(AUTHORIZATION)
            && let Some(login) = fetch.origins.credentials.authorization(url)?
        {
            headers.extend(login.parse().ok().map(|value| (AUTHORIZATION, value)));
        }
        headers.extend(self.etag.clone().map(|etag| (IF_NONE_MATCH, etag)));
        // The checksum is that of the file, so the server must not compress it on the way.
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let method = if self.body.is_some() { Method::POST } else { Method::GET };
        let mut request = fetch.origins.client()?.request(method, url.without_login());
        if let Some(body) = &self.body {
            request = request.body(body.clone());
        }
        let response =
            fetch.unless_stalled(request.headers(headers).send()).await?.map_err(broken)?;
        let status = response.status();
        let is_unchanged = status == StatusCode::NOT_MODIFIED && self.etag.is_some();
        if status == StatusCode::OK || is_unchanged || redirect(&response).is_some() {
            return Ok(response);
        }
        let reason = format!("the server answered {status}");
        Err(fault_of_status(status.as_u16(), reason, retry_after(&response)))
    }
}

impl Origins {
    /// The client takes its proxies from the environment.
    fn client(&self) -> Result<&Client, Fault> {
        let build = || {
            Client::builder()
                .user_agent(concat!("longshore/", env!("CARGO_PKG_VERSION")))
                .redirect(reqwest::redirect::Policy::none())
                .pool_max_idle_per_host(4)
                .tls_backend_preconfigured(trust::tls_config().map_err(|error| describe(&error))?)
                .build()
                .map_err(|error| describe(&error))
        };
        let built = self.client.get_or_init(build).as_ref();
        built.map_err(|reason| Fault::Failed(format!("{reason}; check the proxy and CA settings")))
    }
}

/// What an HTTP status means for a job, whether we met it or git did.
pub(super) fn fault_of_status(status: u16, reason: String, retry_after: Option<Duration>) -> Fault {
    match status {
        // Some servers answer 403 to a client that has used up its requests.
        403 if retry_after.is_some() => Fault::Unavailable { reason, retry_after },
        401 | 403 | 407 => Fault::LoginRefused(reason),
        404 | 410 => Fault::NotFound(reason),
        408 | 425 | 429 | 500 | 502..=504 | 506.. => Fault::Unavailable { reason, retry_after },
        _ => Fault::Failed(format!("{reason}; check the URL")),
    }
}

/// The query is left out, since a server may sign its redirect anew each time.
fn key_of(url: &RemoteUrl) -> Key {
    Key::of(&[url])
}

fn header(response: &Response, name: HeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

fn redirect(response: &Response) -> Option<&str> {
    let is_redirect = matches!(response.status().as_u16(), 301..=303 | 307 | 308);
    let link = response.headers().get(LOCATION).filter(|_| is_redirect)?;
    str::from_utf8(link.as_bytes()).ok()
}

fn retry_after(response: &Response) -> Option<Duration> {
    let text = header(response, RETRY_AFTER)?.trim();
    let until = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().ok().map(Duration::from_secs).or_else(until)
}

/// An error and its causes. An I/O error does not count what it wraps among its causes.
fn chain<'e>(error: &'e (dyn Error + 'static)) -> impl Iterator<Item = &'e (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(error) => error.get_ref().map(|inner| inner as _),
        None => error.source(),
    })
}

/// The innermost cause says the most. The outermost would quote the URL.
fn describe(error: &(dyn Error + 'static)) -> String {
    printable::without_url_secrets(&chain(error).last().unwrap_or(error).to_string())
}

fn broken(error: reqwest::Error) -> Fault {
    let error = error.without_url();
    let is_certificate = |cause: &(dyn Error + 'static)| {
        matches!(cause.downcast_ref(), Some(rustls::Error::InvalidCertificate(_)))
    };
    if chain(&error).any(is_certificate) {
        return Fault::Failed(format!("{}; {}", describe(&error), trust::ADVICE));
    }
    Fault::unavailable(describe(&error))
}
