//! Requests over HTTP. Redirects are followed here, so that each one passes the grant, and a
//! login goes only to the server that it is for.

mod coding;
mod download;
mod failure;
pub(super) mod proxy;
mod version;

use std::io::Read;

use bytes::Bytes;
use reqwest::{
    Client, Method, Response, StatusCode,
    header::{
        ACCEPT, ACCEPT_ENCODING, AUTHORIZATION, CONTENT_TYPE, ETAG, HeaderMap, HeaderName,
        HeaderValue, IF_NONE_MATCH, LOCATION, RANGE,
    },
};

pub use self::failure::Refusal;
use self::{
    coding::Codings,
    failure::{broken, describe, retry_after},
};
pub(super) use self::{
    download::Download,
    failure::{fault_of_answer, fault_of_status},
};
use super::{Fault, Fetch, Origins, trust};
use crate::source::{
    cache::{Etag, Key},
    url::RemoteUrl,
};

pub(super) const MAX_REDIRECTS: usize = 10;
const MAX_ERROR_BYTES: usize = 64 << 10;

/// Headers that begin like this say where a request goes, what it does, or how it is framed. With
/// them, a request to an allowed URL could reach something else.
const STEERING_HEADERS: [&str; 17] = [
    "connection",
    "content-length",
    "expect",
    "forwarded",
    "host",
    "if-",
    "proxy-",
    "range",
    "transfer-encoding",
    "upgrade",
    "x-forwarded-",
    "x-host",
    "x-http-host",
    "x-http-method",
    "x-method",
    "x-original-",
    "x-rewrite-",
];

#[derive(Clone)]
pub(super) struct Request<'a> {
    url: &'a RemoteUrl,
    /// Our own headers. They hold no secret, and so follow every redirect.
    headers: HeaderMap,
    /// Headers that a server has told us to send. They go only to the server of `url`.
    dictated: HeaderMap,
    /// The address at which that server was asked.
    dictated_at: Option<&'a RemoteUrl>,
    /// With a body, the request is a POST.
    body: Option<Vec<u8>>,
    /// Whether the body of an error may be JSON with a `message`.
    has_messages: bool,
}

impl<'a> Request<'a> {
    pub fn get(url: &'a RemoteUrl) -> Self {
        let (headers, dictated) = (HeaderMap::new(), HeaderMap::new());
        Self { url, headers, dictated, dictated_at: None, body: None, has_messages: false }
    }

    /// The answer is to have the same media type as the body.
    pub fn post(url: &'a RemoteUrl, media_type: &'static str, body: Vec<u8>) -> Self {
        let headers =
            [ACCEPT, CONTENT_TYPE].map(|name| (name, HeaderValue::from_static(media_type)));
        Self { headers: HeaderMap::from_iter(headers), body: Some(body), ..Self::get(url) }
    }

    /// Makes it a request of the LFS protocol, with the headers that the server at `asked` wants.
    pub fn for_lfs<'h>(
        mut self,
        asked: &'a RemoteUrl,
        headers: impl IntoIterator<Item = (&'h String, &'h String)>,
    ) -> Self {
        for (name, value) in headers {
            if let (Ok(name), Ok(value)) = (name.parse::<HeaderName>(), value.parse()) {
                // Some servers read `_` as `-`.
                let plain = name.as_str().replace('_', "-");
                if !STEERING_HEADERS.iter().any(|start| plain.starts_with(start)) {
                    self.dictated.insert(name, value);
                }
            }
        }
        Self { dictated_at: Some(asked), has_messages: true, ..self }
    }

    /// Reads a small body into memory.
    pub async fn read(&self, fetch: &Fetch<'_>, max_bytes: usize) -> Result<Vec<u8>, Fault> {
        fetch.retry(|| async { body_of(fetch, self.send(fetch).await?.1, max_bytes).await }).await
    }

    /// Whether the server still serves the version with this ETag. No body is read.
    pub async fn still_has(mut self, fetch: &Fetch<'_>, etag: &Etag) -> Result<bool, Fault> {
        self.headers.extend(etag.value.parse().ok().map(|value| (IF_NONE_MATCH, value)));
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
            url = follow(&url, link)?;
            // A POST can change things, so no server gets to aim one at another kind of address.
            if self.body.is_some() && !ending(&url).eq(ending(self.url)) {
                return Err(Refusal::Login(format!("it redirects to the page {url}")).into());
            }
        }
        Err(too_many_redirects())
    }

    async fn send_to(&self, fetch: &Fetch<'_>, url: &RemoteUrl) -> Result<Response, Fault> {
        fetch.origins.allow(url)?;
        let method = if self.body.is_some() { Method::POST } else { Method::GET };
        let mut request = fetch.origins.client()?.request(method, url.without_login());
        if let Some(body) = &self.body {
            request = request.body(body.clone());
        }
        let request = request.headers(self.headers_for(fetch.origins, url)?);
        let response = fetch.unless_stalled(request.send()).await?.map_err(broken)?;
        let is_expected = match response.status() {
            StatusCode::OK => true,
            StatusCode::NOT_MODIFIED => self.headers.contains_key(IF_NONE_MATCH),
            StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE => {
                self.headers.contains_key(RANGE)
            }
            _ => redirect(&response).is_some(),
        };
        if is_expected {
            return Ok(response);
        }
        let (status, retry_after) = (response.status().as_u16(), retry_after(&response));
        let message = if self.has_messages { message_in(fetch, response).await } else { None };
        Err(fault_of_answer(status, message.as_deref(), retry_after))
    }

    fn headers_for(&self, origins: &Origins, url: &RemoteUrl) -> Result<HeaderMap, Fault> {
        let mut headers =
            if url.is_on_server_of(self.url) { self.dictated.clone() } else { HeaderMap::new() };
        if !headers.contains_key(AUTHORIZATION)
            && let Some(login) = origins.credentials.authorization(url)?
        {
            // A server has a say in a request with our login only if it has had that login itself.
            let had = self.dictated_at.map(|asked| origins.credentials.authorization(asked));
            if had.transpose()?.flatten().as_ref() != Some(&login) {
                headers.clear();
            }
            headers.extend(login.parse().ok().map(|value| (AUTHORIZATION, value)));
        }
        headers.extend(self.headers.clone());
        // What a server compresses on the way cannot be resumed.
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        Ok(headers)
    }
}

impl Origins {
    fn client(&self) -> Result<&Client, Fault> {
        let build = || {
            let proxied = proxy::all()?.into_iter();
            proxied
                .fold(Client::builder().no_proxy(), |builder, proxy| builder.proxy(proxy))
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

/// Where a redirect from `url` leads.
pub(super) fn follow(url: &RemoteUrl, link: &str) -> Result<RemoteUrl, Fault> {
    let next = url.follow(link).filter(|next| !next.is_ssh());
    next.ok_or_else(|| Fault::UnusableUrl.behind("redirects elsewhere".to_owned()))
}

pub(super) fn too_many_redirects() -> Fault {
    Fault::Failed(format!("it redirects more than {MAX_REDIRECTS} times"))
}

/// The last two names of a path, such as `objects/batch`.
fn ending(url: &RemoteUrl) -> impl Iterator<Item = &str> {
    url.path().trim_end_matches('/').rsplit('/').take(2)
}

/// The query counts, since it may be all that tells two files with one ETag apart.
fn key_of(url: &RemoteUrl) -> Key {
    Key::of(&[&url.with_secrets()])
}

fn header(response: &Response, name: HeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

fn redirect(response: &Response) -> Option<&str> {
    let is_redirect = matches!(response.status().as_u16(), 301..=303 | 307 | 308);
    let link = response.headers().get(LOCATION).filter(|_| is_redirect)?;
    str::from_utf8(link.as_bytes()).ok()
}

async fn next_chunk(fetch: &Fetch<'_>, response: &mut Response) -> Result<Option<Bytes>, Fault> {
    fetch.unless_stalled(response.chunk()).await?.map_err(broken)
}

async fn body_of(
    fetch: &Fetch<'_>,
    mut response: Response,
    max_bytes: usize,
) -> Result<Vec<u8>, Fault> {
    let too_long = || Fault::Failed(format!("its answer has more than {max_bytes} bytes"));
    let (mut sent, mut body) = (Vec::new(), Vec::new());
    while let Some(chunk) = next_chunk(fetch, &mut response).await? {
        sent.extend_from_slice(&chunk);
        if sent.len() > max_bytes {
            return Err(too_long());
        }
    }
    let decoded = Codings::of(&response).decode(&sent[..]);
    let read = decoded.and_then(|plain| plain.take(max_bytes as u64 + 1).read_to_end(&mut body));
    if read.map_err(coding::undecodable)? > max_bytes { Err(too_long()) } else { Ok(body) }
}

async fn message_in(fetch: &Fetch<'_>, response: Response) -> Option<String> {
    let body = body_of(fetch, response, MAX_ERROR_BYTES).await.ok()?;
    let error: serde_json::Value = serde_json::from_slice(&body).ok()?;
    error["message"].as_str().map(str::to_owned)
}
