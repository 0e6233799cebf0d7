//! A web server on loopback that serves a directory: its files, its repositories through git's own
//! `http-backend`, and the files in `lfs/` by the LFS protocol. A test can make it misbehave.

use std::{
    collections::BTreeMap,
    fs,
    hash::{BuildHasher, RandomState},
    io::{self, BufRead, BufReader, Read, Write},
    net::TcpListener,
    path::PathBuf,
    process::{Command, Stdio},
    sync::{Arc, Mutex, MutexGuard, Weak},
    time::Duration,
};

use rustls::{
    ServerConfig, ServerConnection, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use crate::{Certificates, Tree, Value, json, wait_until};

/// What the server does in place of its usual answer.
#[derive(Clone)]
pub enum Answer {
    /// This status, with these lines in its head.
    Status(u16, &'static str),
    /// This status, with this text as the `message` of a JSON body.
    Message(u16, &'static str),
    /// The usual answer, with these lines added to its head.
    With(&'static str),
    /// A redirect to the same address, with this in place of the part that was matched.
    Redirect(String),
    /// It sends half of the body, and hangs up.
    Cut,
    /// It hangs up after this many bytes of the body.
    CutAt(usize),
    /// It sends half of the body, and the rest once it is mended.
    Hold,
    /// It sends zeros, and never ends.
    Endless,
}

#[derive(Default)]
pub struct Settings {
    /// The `Authorization` header that every request must have.
    pub login: Option<String>,
    pub has_etags: bool,
    /// It serves parts of files.
    pub has_ranges: bool,
    /// A whole file ends with its connection, and has no `Content-Length`.
    pub hides_lengths: bool,
    /// It speaks only version 0 of git's protocol, as ssh servers do by default.
    pub is_old: bool,
    /// It serves repositories as plain files.
    pub is_dumb: bool,
    /// Where it says that files in LFS are. By default, on itself.
    pub lfs_url: Option<String>,
    /// The headers that it names with each link to a file in LFS.
    pub lfs_headers: Value,
    /// The links of one LFS answer expire after this many requests.
    pub lfs_link_uses: Option<usize>,
}

#[derive(Default)]
struct State {
    settings: Settings,
    /// Each is what a request's target must hold, how many more times it applies, and the answer.
    faults: Vec<(String, usize, Answer)>,
    /// The heads of all requests.
    requests: Vec<String>,
    sent_bytes: usize,
    /// The requests for files in LFS since the last links were given.
    lfs_uses: usize,
    held: usize,
    times_mended: usize,
    hasher: RandomState,
}

pub struct WebServer {
    pub url: String,
    pub root: Tree,
    state: Arc<Mutex<State>>,
}

struct Request {
    method: String,
    path: String,
    query: String,
    headers: BTreeMap<String, String>,
    body: Vec<u8>,
}

/// A status, lines for the head, and a body.
type Response = (u16, String, Vec<u8>);

/// What a connection's thread knows. It ends with the server.
#[derive(Clone)]
struct Site {
    url: String,
    root: PathBuf,
    state: Weak<Mutex<State>>,
}

impl WebServer {
    pub fn start() -> Self {
        Self::listen(None)
    }

    pub fn with_tls(certificates: &Certificates) -> Self {
        let chain = vec![CertificateDer::from_pem_file(certificates.file("server.pem")).unwrap()];
        let key = PrivateKeyDer::from_pem_file(certificates.file("server-key.pem")).unwrap();
        #[allow(deprecated, reason = "ring is the one provider that this workspace builds")]
        let builder =
            ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        Self::listen(Some(builder.with_single_cert(chain, key).unwrap().into()))
    }

    fn listen(tls: Option<Arc<ServerConfig>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let url = format!("{scheme}://{}", listener.local_addr().unwrap());
        let server = Self { url: url.clone(), root: Tree::empty(), state: Arc::default() };
        let site =
            Site { url, root: server.root.path().into(), state: Arc::downgrade(&server.state) };
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (site, tls) = (site.clone(), tls.clone());
                std::thread::spawn(move || match tls {
                    Some(config) => {
                        site.serve(StreamOwned::new(ServerConnection::new(config).unwrap(), stream))
                    }
                    None => site.serve(stream),
                });
            }
        });
        server
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn at(&self, path: &str) -> String {
        format!("{}/{path}", self.url)
    }

    pub fn set(&self, settings: Settings) {
        self.state().settings = settings;
    }

    /// Gives this answer to the next `times` requests whose target holds `part`.
    pub fn inject(&self, part: &str, times: usize, answer: Answer) {
        self.state().faults.push((part.to_owned(), times, answer));
    }

    pub fn mend(&self) {
        let mut state = self.state();
        (state.faults, state.times_mended) = (Vec::new(), state.times_mended + 1);
    }

    #[track_caller]
    pub fn wait_until_holding(&self, count: usize) {
        wait_until("the server to hold its answers", || self.state().held >= count);
    }

    /// The heads of the requests since the last call, and the bytes of the bodies that answered them.
    pub fn take_traffic(&self) -> (Vec<String>, usize) {
        let mut state = self.state();
        (std::mem::take(&mut state.requests), std::mem::take(&mut state.sent_bytes))
    }
}

impl Site {
    fn with<T>(&self, look: impl FnOnce(&mut State) -> T) -> io::Result<T> {
        let state = self.state.upgrade().ok_or(io::ErrorKind::NotConnected)?;
        Ok(look(&mut state.lock().unwrap()))
    }

    fn serve(&self, stream: impl Read + Write) -> io::Result<()> {
        let mut stream = BufReader::new(stream);
        let (request, target) = self.read_request(&mut stream)?;
        let fault = self.with(|state| {
            let mut faults = state.faults.iter_mut();
            let (part, times, answer) =
                faults.find(|(part, times, _)| *times > 0 && target.contains(part))?;
            *times -= 1;
            Some((part.clone(), answer.clone()))
        })?;
        let (status, head, body) = match &fault {
            Some((_, Answer::Status(status, head))) => (*status, (*head).to_owned(), Vec::new()),
            Some((_, Answer::Message(status, text))) => {
                (*status, String::new(), json!({"message": text}).to_string().into_bytes())
            }
            Some((_, Answer::With(lines))) => {
                self.respond(&request).map(|(status, head, body)| (status, head + lines, body))?
            }
            Some((part, Answer::Redirect(to))) => {
                (302, format!("Location: {}\r\n", target.replacen(part, to, 1)), Vec::new())
            }
            Some((_, Answer::Endless)) => {
                stream.get_mut().write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
                return io::copy(&mut io::repeat(0), stream.get_mut()).map(drop);
            }
            _ => self.respond(&request)?,
        };
        let (first, rest) = body.split_at(match fault {
            Some((_, Answer::CutAt(bytes))) => bytes.min(body.len()),
            _ => body.len() / 2,
        });
        let is_cut = matches!(fault, Some((_, Answer::Cut | Answer::CutAt(_))));
        self.with(|state| state.sent_bytes += if is_cut { first.len() } else { body.len() })?;

        let length = match self.with(|state| state.settings.hides_lengths)? && status == 200 {
            true => String::new(),
            false => format!("Content-Length: {}\r\n", body.len()),
        };
        let head = format!("HTTP/1.1 {status} -\r\nConnection: close\r\n{length}{head}\r\n");
        let stream = stream.get_mut();
        stream.write_all(&[head.as_bytes(), first].concat()).and_then(|()| stream.flush())?;
        match fault {
            _ if is_cut => return Ok(()),
            Some((_, Answer::Hold)) => {
                let before = self.with(|state| (state.held += 1, state.times_mended).1)?;
                while self.with(|state| state.times_mended == before)? {
                    std::thread::sleep(Duration::from_millis(10));
                }
                self.with(|state| state.held -= 1)?;
            }
            _ => {}
        }
        stream.write_all(rest).and_then(|()| stream.flush())
    }

    /// Gives the request's target too. One that is meant for a proxy is served like any other.
    fn read_request(&self, stream: &mut impl BufRead) -> io::Result<(Request, String)> {
        let mut head = String::new();
        while stream.read_line(&mut head)? > 2 {}
        self.with(|state| state.requests.push(head.clone()))?;
        let [method, target, ..] = head.split(' ').collect::<Vec<_>>()[..] else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        let local =
            target.strip_prefix("http://").map_or(target, |rest| &rest[rest.find('/').unwrap()..]);
        let (path, query) = local.split_once('?').unwrap_or((local, ""));
        let fields = head.lines().skip(1).filter_map(|line| line.split_once(": "));
        let headers: BTreeMap<_, _> =
            fields.map(|(name, value)| (name.to_lowercase(), value.to_owned())).collect();
        let mut body =
            vec![0; headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
        stream.read_exact(&mut body)?;
        let (method, path, query) = (method.to_owned(), path.to_owned(), query.to_owned());
        Ok((Request { method, path, query, headers, body }, target.to_owned()))
    }

    fn respond(&self, request: &Request) -> io::Result<Response> {
        let (login, is_old, is_dumb) = self.with(|state| {
            (state.settings.login.clone(), state.settings.is_old, state.settings.is_dumb)
        })?;
        if login.is_some() && login.as_ref() != request.headers.get("authorization") {
            return Ok((401, "WWW-Authenticate: Basic realm=\"test\"\r\n".to_owned(), Vec::new()));
        } else if request.path.ends_with("/objects/batch") {
            return self.lfs_batch(request);
        } else if !is_dumb
            && format!("{}{}", request.path, request.query).contains("git-upload-pack")
        {
            return self.git_backend(request, is_old);
        }
        let has_expired = self.with(|state| {
            state.lfs_uses += usize::from(request.path.starts_with("/lfs/"));
            state.settings.lfs_link_uses.is_some_and(|uses| state.lfs_uses > uses)
        })?;
        if has_expired { Ok((403, String::new(), Vec::new())) } else { self.file(request) }
    }

    fn file(&self, request: &Request) -> io::Result<Response> {
        let Ok(mut body) = fs::read(self.root.join(&request.path[1..])) else {
            return Ok((404, String::new(), Vec::new()));
        };
        let etag = self.with(|state| {
            state.settings.has_etags.then(|| format!("\"{}\"", state.hasher.hash_one(&body)))
        })?;
        let header = |name: &str| request.headers.get(name);
        if etag.is_some() && header("if-none-match") == etag.as_ref() {
            return Ok((304, String::new(), Vec::new()));
        }
        let mut head = etag.iter().map(|etag| format!("ETag: {etag}\r\n")).collect::<String>();
        if !self.with(|state| state.settings.has_ranges)? {
            return Ok((200, head, body));
        }
        head += "Accept-Ranges: bytes\r\n";
        let is_current = header("if-range").is_none_or(|name| Some(name) == etag.as_ref());
        let start = header("range")
            .and_then(|range| range.strip_prefix("bytes=")?.strip_suffix('-')?.parse().ok());
        let length = body.len();
        Ok(match start.filter(|_| is_current) {
            None => (200, head, body),
            Some(start) if start >= length => {
                (416, format!("Content-Range: bytes */{length}\r\n"), Vec::new())
            }
            Some(start) => {
                head += &format!("Content-Range: bytes {start}-{}/{length}\r\n", length - 1);
                (206, head, body.split_off(start))
            }
        })
    }

    fn lfs_batch(&self, request: &Request) -> io::Result<Response> {
        let (url, headers) = self.with(|state| {
            state.lfs_uses = 0;
            (state.settings.lfs_url.clone(), state.settings.lfs_headers.clone())
        })?;
        let url = url.unwrap_or(self.url.clone());
        let mut batch: Value = serde_json::from_slice(&request.body)?;
        for object in batch["objects"].as_array_mut().unwrap() {
            let href = format!("{url}/lfs/{}?signature=s3cret", object["oid"].as_str().unwrap());
            object["actions"] = json!({"download": {"href": href, "header": headers}});
        }
        Ok((200, String::new(), batch.to_string().into_bytes()))
    }

    fn git_backend(&self, request: &Request, is_old: bool) -> io::Result<Response> {
        let header = |name: &str| request.headers.get(name).cloned().unwrap_or_default();
        let mut backend = Command::new("git")
            .arg("http-backend")
            .env("GIT_PROJECT_ROOT", &self.root)
            .envs([("GIT_HTTP_EXPORT_ALL", "1"), ("GIT_CONFIG_GLOBAL", "/dev/null")])
            .envs([
                ("REQUEST_METHOD", &request.method),
                ("PATH_INFO", &request.path),
                ("QUERY_STRING", &request.query),
            ])
            .envs([
                ("CONTENT_TYPE", header("content-type")),
                ("HTTP_CONTENT_ENCODING", header("content-encoding")),
            ])
            .env("GIT_PROTOCOL", if is_old { String::new() } else { header("git-protocol") })
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        let written = backend.stdin.take().unwrap().write_all(&request.body);
        let mut output = backend.wait_with_output()?.stdout;
        written?;
        let end = output.windows(4).position(|bytes| bytes == b"\r\n\r\n").unwrap();
        let body = output.split_off(end + 4);
        let head = String::from_utf8_lossy(&output[..end + 2]).into_owned();
        let status =
            head.split_once("Status: ").map_or(200, |(_, rest)| rest[..3].parse().unwrap());
        Ok((status, head, body))
    }
}
