//! A relay in front of the real engine or broker, which holds, cuts or refuses what passes.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tempfile::TempDir;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy, split},
    net::{TcpListener, TcpStream, UnixListener, UnixStream},
    task::{AbortHandle, JoinHandle},
};

use crate::{Engine, amqp::RUNTIME, wait_until};

/// Matches an upload to the archive endpoint.
pub const UPLOAD: &str = "PUT ";
/// Where the word `ustar` stands in a tar header.
const MAGIC_OFFSET: usize = 257;

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// Pass this many bytes, then nothing until [`Proxy::mend`].
    HoldAfter(usize),
    /// Pass this many bytes, then close both sides.
    CutAfter(usize),
    /// Pass this many bytes of the tar in the request, then end its input cleanly and pass on the answer.
    EndTarAfter(usize),
    /// Answer 500 in the engine's place.
    Refuse,
    /// Answer 204 in the engine's place, and do nothing.
    Pretend,
    /// Answer 200 and this JSON in the engine's place.
    Answer(&'static str),
    /// Pass the request, and drop its answer.
    LoseAnswer,
}

/// Says whether these bytes from the client are to be held back.
type Gate = Arc<dyn Fn(&[u8]) -> bool + Send + Sync>;

#[derive(Default)]
struct State {
    /// What a request's first line must contain, and what then befalls it.
    fault: Option<(String, Fault)>,
    gate: Option<Gate>,
    held: usize,
    /// Each request's first line, and the last bytes that were sent with it.
    requests: Vec<(String, Vec<u8>)>,
    connections: Vec<AbortHandle>,
}

type Shared = Arc<Mutex<State>>;

pub struct Proxy {
    /// For `DOCKER_HOST`, or the broker's URL.
    pub address: String,
    state: Shared,
    listener: JoinHandle<()>,
    _socket: Option<TempDir>,
}

impl Proxy {
    /// The product opens a connection for each request, so a connection's first line names it.
    pub fn to_engine(engine: &Engine) -> Self {
        let upstream = engine
            .host()
            .strip_prefix("unix://")
            .expect("the tests need an engine on a Unix socket")
            .to_owned();
        let (directory, state) = (TempDir::new().unwrap(), Shared::default());
        let (socket, shared) = (directory.path().join("sock"), Arc::clone(&state));
        let listener = RUNTIME.block_on(async { UnixListener::bind(&socket).unwrap() });
        let listener = RUNTIME.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                if let Ok(server) = UnixStream::connect(&upstream).await {
                    track(&shared, client, server);
                }
            }
        });
        Self {
            address: format!("unix://{}", socket.display()),
            state,
            listener,
            _socket: Some(directory),
        }
    }

    pub fn to_broker(url: &str) -> Self {
        let upstream =
            url.split(['@', '/']).find(|part| part.starts_with("127.")).unwrap().to_owned();
        let (listener, state) =
            (RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap(), Shared::default());
        let (address, shared) = (
            url.replace(&upstream, &listener.local_addr().unwrap().to_string()),
            Arc::clone(&state),
        );
        let listener = RUNTIME.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                if let Ok(server) = TcpStream::connect(&upstream).await {
                    let _ = (client.set_nodelay(true), server.set_nodelay(true));
                    track(&shared, client, server);
                }
            }
        });
        Self { address, state, listener, _socket: None }
    }

    pub fn inject(&self, request: &str, fault: Fault) {
        self.state.lock().unwrap().fault = Some((request.to_owned(), fault));
    }

    /// From now on, bytes for which `is_closed` says so never get through.
    pub fn gate(&self, is_closed: impl Fn(&[u8]) -> bool + Send + Sync + 'static) {
        self.state.lock().unwrap().gate = Some(Arc::new(is_closed));
    }

    /// Stops the fault, and lets go of what it holds.
    pub fn mend(&self) {
        self.state.lock().unwrap().fault = None;
    }

    pub fn cut_all(&self) {
        self.state.lock().unwrap().connections.drain(..).for_each(|connection| connection.abort());
    }

    /// Until [`Self::mend`], nothing gets through.
    pub fn go_down(&self) {
        self.inject("", Fault::CutAfter(0));
        self.cut_all();
    }

    pub fn held(&self) -> usize {
        self.state.lock().unwrap().held
    }

    #[track_caller]
    pub fn wait_until_holding(&self, count: usize) {
        wait_until(&format!("{count} held requests"), || self.held() == count);
    }

    /// The last bytes of each request that matches.
    pub fn requests(&self, request: &str) -> Vec<Vec<u8>> {
        let state = self.state.lock().unwrap();
        state
            .requests
            .iter()
            .filter(|(line, _)| line.contains(request))
            .map(|(_, end)| end.clone())
            .collect()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.listener.abort();
        self.cut_all();
    }
}

fn track<S: AsyncRead + AsyncWrite + Send + 'static>(state: &Shared, client: S, server: S) {
    let relaying = tokio::spawn(relay(Arc::clone(state), client, server));
    let connections = &mut state.lock().unwrap().connections;
    connections.retain(|connection| !connection.is_finished());
    connections.push(relaying.abort_handle());
}

async fn relay<S: AsyncRead + AsyncWrite>(state: Shared, client: S, server: S) {
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (split(client), split(server));
    let mut buffer = vec![0; 64 << 10];
    let mut read = from_client.read(&mut buffer).await.unwrap_or(0);
    let line =
        String::from_utf8_lossy(&buffer[..read]).lines().next().unwrap_or_default().to_owned();
    let index = {
        let requests = &mut state.lock().unwrap().requests;
        requests.push((line.clone(), Vec::new()));
        requests.len() - 1
    };
    let fault = || {
        let fault = state.lock().unwrap().fault.clone();
        fault.filter(|(request, _)| line.contains(request)).map(|(_, fault)| fault)
    };
    let made_up_answer = match fault() {
        Some(Fault::Refuse) => Some(("500 Error", "injected fault")),
        Some(Fault::Pretend) => Some(("204 No Content", "")),
        Some(Fault::Answer(json)) => Some(("200 OK", json)),
        _ => None,
    };
    if let Some((status, body)) = made_up_answer {
        let head = format!("Content-Length: {}\r\nConnection: close", body.len());
        let answer = format!("HTTP/1.1 {status}\r\n{head}\r\n\r\n{body}");
        let _ = to_client.write_all(answer.as_bytes()).await;
        let _ = copy(&mut from_client, &mut tokio::io::sink()).await;
        return;
    }
    let loses_answer = fault() == Some(Fault::LoseAnswer);

    let forward = async {
        let (mut passed, mut tar_starts) = (0, None);
        while read > 0 {
            let gate = state.lock().unwrap().gate.clone();
            if gate.is_some_and(|is_closed| is_closed(&buffer[..read])) {
                let _holding = Holding::new(&state);
                std::future::pending::<()>().await;
            }
            passed += read;
            match fault() {
                Some(Fault::CutAfter(limit)) if passed > limit => return,
                Some(Fault::HoldAfter(limit)) if passed > limit => {
                    let _holding = Holding::new(&state);
                    while fault().is_some() {
                        tokio::time::sleep(Duration::from_millis(10)).await;
                    }
                }
                Some(Fault::EndTarAfter(limit)) => {
                    let magic = buffer[..read].windows(5).position(|bytes| bytes == b"ustar");
                    tar_starts = tar_starts.or(magic.map(|at| passed - read + at - MAGIC_OFFSET));
                    if let Some(end) =
                        tar_starts.map(|start| start + limit).filter(|end| passed > *end)
                    {
                        let _ = to_server.write_all(&buffer[..read - (passed - end)]).await;
                        break;
                    }
                }
                _ => {}
            }
            state.lock().unwrap().requests[index].1 = buffer[read.saturating_sub(8)..read].to_vec();
            if to_server.write_all(&buffer[..read]).await.is_err() {
                break;
            }
            read = from_client.read(&mut buffer).await.unwrap_or(0);
        }
        let _ = to_server.shutdown().await;
        let _ = copy(&mut from_client, &mut tokio::io::sink()).await;
        std::future::pending().await
    };
    // While a request is held nothing is read from it, so only a write can tell that its sender
    // has hung up. A write of no bytes does, and changes nothing.
    let backward = async {
        let mut answer = vec![0; 64 << 10];
        loop {
            let sent = match tokio::time::timeout(
                Duration::from_millis(50),
                from_server.read(&mut answer),
            )
            .await
            {
                Ok(Ok(1..)) if loses_answer => Ok(()),
                Ok(Ok(read @ 1..)) => to_client.write_all(&answer[..read]).await,
                Ok(_) => return,
                Err(_) => to_client.write(&[]).await.map(drop),
            };
            if sent.is_err() {
                return;
            }
        }
    };
    tokio::select! {
        () = forward => {}
        () = backward => {}
    }
}

struct Holding<'a>(&'a Shared);

impl<'a> Holding<'a> {
    fn new(state: &'a Shared) -> Self {
        state.lock().unwrap().held += 1;
        Self(state)
    }
}

impl Drop for Holding<'_> {
    fn drop(&mut self) {
        self.0.lock().unwrap().held -= 1;
    }
}
