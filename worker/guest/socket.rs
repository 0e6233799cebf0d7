//! How a relay finds its daemon, and how each makes sure of the other.
//!
//! The socket is abstract, since the root may be read-only. So anyone on the container's network can
//! reach it or take its name, and both sides check who is at the other end.

use std::{
    collections::BTreeSet,
    env, fs,
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, Read, Write},
    os::{
        fd::AsFd,
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    process::{Command, Stdio},
    time::Duration,
};

use crate::{
    protocol::CHUNK_BYTES,
    sys::{self, READABLE, Watch},
};

/// A daemon that takes longer has been stopped, and another takes its place.
const GREETING_TIME: Duration = Duration::from_secs(3);
const MAX_ADDRESSES: u64 = 64;

fn name(address: u64) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("longshore-{address}"))
}

pub fn listen(address: u64) -> io::Result<UnixListener> {
    let listener = UnixListener::bind_addr(&name(address)?)?;
    sys::ask_for_credentials(&listener).map(|()| listener)
}

/// A process's container and rights. A part that this kernel does not show is empty.
#[derive(Hash)]
struct Standing {
    /// Its ids, its capabilities and its cgroups.
    exact: Vec<String>,
    groups: BTreeSet<String>,
}

fn standing(process: &str) -> Standing {
    let read = |file| fs::read_to_string(format!("/proc/{process}/{file}")).unwrap_or_default();
    let status = read("status");
    let field = |key| status.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default();
    let exact = ["Uid:", "Gid:", "CapEff:"].map(|key| field(key).to_owned());
    Standing {
        exact: exact.into_iter().chain([read("cgroup")]).collect(),
        groups: field("Groups:").split_whitespace().map(str::to_owned).collect(),
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Peer {
    Relay,
    Daemon,
}

/// Both sides send one byte first, with which the kernel passes on who they are.
pub fn introduce(mut stream: &UnixStream) -> io::Result<()> {
    sys::ask_for_credentials(stream)?;
    stream.write_all(b"?")
}

/// Reads that byte. A process of another container has the number 0 here, or another cgroup.
pub fn is_from_own_user(stream: &UnixStream, peer: Peer) -> bool {
    sys::sender_of_next_byte(stream).is_some_and(|sender| {
        let (theirs, own) = (standing(&sender.pid.to_string()), standing("self"));
        // A user who has joined a group since may still reach the earlier daemon.
        (sender.uid, sender.gid) == (sys::getuid(), sys::getgid())
            && theirs.exact == own.exact
            && (peer == Peer::Daemon || theirs.groups.is_superset(&own.groups))
    })
}

fn connect(address: u64) -> io::Result<UnixStream> {
    let stream = UnixStream::connect_addr(&name(address)?)?;
    stream.set_read_timeout(Some(GREETING_TIME))?;
    introduce(&stream)?;
    if is_from_own_user(&stream, Peer::Daemon) {
        Ok(stream)
    } else {
        Err(io::ErrorKind::AddrInUse.into())
    }
}

/// Starts this user's daemon if there is none.
fn find_daemon(container: &str, workdir: &str) -> io::Result<UnixStream> {
    let mut hasher = DefaultHasher::new();
    (container, standing("self"), env::var_os("HOME")).hash(&mut hasher);
    let mut failure = io::ErrorKind::AddrInUse.into();
    for address in (0..MAX_ADDRESSES).map(|step| hasher.finish().wrapping_add(step)) {
        let mut connected = connect(address);
        if connected.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused) {
            let mut command = Command::new(env::args().next().unwrap_or_default());
            command.args(["daemon", &address.to_string(), workdir]);
            let daemon = command
                .stdin(Stdio::null())
                .stdout(Stdio::piped())
                .stderr(Stdio::null())
                .spawn()?;
            // It prints a byte once it listens, and ends if another was quicker.
            daemon.stdout.map(|mut output| output.read(&mut [0])).transpose()?;
            connected = connect(address);
        }
        match connected {
            Ok(stream) => return Ok(stream),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

/// Joins its own input and output to a daemon, until either ends.
pub fn relay(container: &str, workdir: &str, address: Option<&str>) -> io::Result<()> {
    sys::block_signals(true);
    let mut daemon = match address {
        Some(address) => connect(address.parse().map_err(io::Error::other)?)?,
        None => find_daemon(container, workdir)?,
    };
    // The standard library's own would buffer.
    let mut input = fs::File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut output = fs::File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut buffer = vec![0; 2 * CHUNK_BYTES];
    let mut pass = |from: &mut dyn Read, to: &mut dyn Write| {
        let count = from.read(&mut buffer)?;
        to.write_all(&buffer[..count]).map(|()| count > 0)
    };
    loop {
        let mut watches = [Watch::of(&input, READABLE), Watch::of(&daemon, READABLE)];
        sys::wait_for_any(&mut watches, u64::MAX);
        if (watches[0].happened != 0 && !pass(&mut input, &mut daemon)?)
            || (watches[1].happened != 0 && !pass(&mut daemon, &mut output)?)
        {
            return Ok(());
        }
    }
}
