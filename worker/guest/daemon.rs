//! The daemon of one user: one thread, which never blocks, so no command holds up another.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    hash::{BuildHasher, RandomState},
    io::{self, ErrorKind, Read, Write},
    os::unix::{fs::MetadataExt, net::UnixStream},
    path::PathBuf,
    time::Instant,
};

use crate::{
    child::Child,
    protocol::{self, CHUNK_BYTES, End, Greeting, MAGIC, Reply, Request},
    socket,
    sys::{self, READABLE, WRITABLE, Watch},
    table::Table,
};

/// So many connections may still have to show who they are. The oldest makes way.
const MAX_STRANGERS: usize = 32;

struct Daemon {
    greeting: Greeting,
    workdir: PathBuf,
    began: Instant,
    table: Table,
    connections: BTreeMap<u64, Connection>,
    children: BTreeMap<String, Child>,
    /// The output of processes that commands have left behind. It is read, so that they can write.
    leftovers: Vec<File>,
    buffer: Vec<u8>,
}

struct Connection {
    stream: UnixStream,
    is_trusted: bool,
    /// The engine looked its user up in these.
    accounts: Accounts,
    received: Vec<u8>,
    unsent: Vec<u8>,
}

type Accounts = [Option<(u64, u64, i64, i64)>; 2];

fn accounts() -> Accounts {
    let version = |file: fs::Metadata| (file.ino(), file.len(), file.mtime(), file.mtime_nsec());
    ["/etc/passwd", "/etc/group"].map(|path| fs::metadata(path).ok().map(version))
}

pub fn run(address: &str, workdir: PathBuf) -> io::Result<()> {
    sys::leave_session();
    let address = address.parse().map_err(io::Error::other)?;
    let listener = socket::listen(address)?;
    listener.set_nonblocking(true)?;
    io::stdout().write_all(b"\n")?;
    let mut daemon = Daemon {
        greeting: Greeting { address, instance: RandomState::new().hash_one(()) },
        workdir,
        began: Instant::now(),
        table: Table::default(),
        connections: BTreeMap::new(),
        children: BTreeMap::new(),
        leftovers: Vec::new(),
        buffer: vec![0; 2 * CHUNK_BYTES],
    };
    for round in 0.. {
        let wake_at = daemon.send_replies();
        let happened = daemon.wait(Watch::of(&listener, READABLE), wake_at);
        if happened && let Ok((stream, _)) = listener.accept() {
            daemon.admit(round, stream);
        }
    }
    Ok(())
}

impl Daemon {
    fn now(&self) -> u64 {
        self.began.elapsed().as_millis() as u64
    }

    /// Waits for anything to happen, and sees to it. Says whether `listener` has something.
    fn wait(&mut self, listener: Watch, mut wake_at: u64) -> bool {
        let mut watches = vec![listener];
        watches.extend(self.leftovers.iter().map(|pipe| Watch::of(pipe, READABLE)));
        for (id, child) in &self.children {
            watches.extend(child.watches(self.table.entry(id).as_deref()));
            wake_at = wake_at.min(child.deadline());
        }
        for Connection { stream, unsent, .. } in self.connections.values() {
            watches
                .push(Watch::of(stream, READABLE | if unsent.is_empty() { 0 } else { WRITABLE }));
        }
        sys::wait_for_any(&mut watches, wake_at.saturating_sub(self.now()));

        let (now, mut happened) = (self.now(), watches.iter().map(|watch| watch.happened));
        let mut next = || happened.next().unwrap_or(0);
        let has_visitor = next() != 0;
        let Self { leftovers, children, table, buffer, .. } = self;
        leftovers.retain_mut(|pipe| next() == 0 || transfer(pipe.read(buffer)).is_some());
        for (id, mut child) in std::mem::take(children) {
            match child.advance(
                [next() != 0, next() != 0, next() != 0, next() != 0],
                table.entry(&id),
                buffer,
                now,
            ) {
                true => leftovers.extend(child.into_output()),
                false => drop(children.insert(id, child)),
            }
        }
        while sys::reap(false).is_some() {}
        for number in
            Vec::from_iter(self.connections.keys().copied().filter(|_| next() & !WRITABLE != 0))
        {
            if self.receive(number).is_none() {
                self.hang_up(number);
            }
        }
        has_visitor
    }

    fn admit(&mut self, number: u64, stream: UnixStream) {
        let strangers =
            Vec::from_iter(self.connections.iter().filter(|it| !it.1.is_trusted).map(|it| *it.0));
        if strangers.len() >= MAX_STRANGERS {
            self.hang_up(strangers[0]);
        }
        if stream.set_nonblocking(true).and_then(|()| socket::introduce(&stream)).is_ok() {
            let (received, unsent) = Default::default();
            let connection =
                Connection { stream, is_trusted: false, accounts: accounts(), received, unsent };
            self.connections.insert(number, connection);
        }
    }

    fn hang_up(&mut self, number: u64) {
        let now = self.now();
        self.connections.remove(&number);
        self.table.hang_up(number);
        for child in self.children.values_mut().filter(|child| child.attached_to == Some(number)) {
            child.signal(sys::SIGKILL, now);
        }
    }

    /// `None` if the connection is over.
    fn receive(&mut self, number: u64) -> Option<()> {
        let connection = self.connections.get_mut(&number)?;
        if !connection.is_trusted {
            connection.is_trusted =
                socket::is_from_own_user(&connection.stream, socket::Peer::Relay)
                    .then_some(true)?;
            connection.unsent = [MAGIC, &protocol::frame(&self.greeting)].concat();
            return Some(());
        }
        let count = transfer(connection.stream.read(&mut self.buffer))?;
        let mut received = std::mem::take(&mut connection.received);
        received.extend_from_slice(&self.buffer[..count]);
        let mut rest = &received[..];
        while let Some((length, after)) = rest.split_first_chunk()
            && let Some((fields, after)) =
                after.split_at_checked(u32::from_be_bytes(*length) as usize)
        {
            self.serve(number, protocol::parse(fields)?)?;
            rest = after;
        }
        received.drain(..received.len() - rest.len());
        self.connections.get_mut(&number)?.received = received;
        Some(())
    }

    fn serve(&mut self, number: u64, request: Request) -> Option<()> {
        let (now, id, start) = (self.now(), request.command_id.clone(), request.start.clone());
        let connection = self.connections.get_mut(&number)?;
        if start.is_some() && self.table.is_new(&id) && connection.accounts != accounts() {
            let reply = Reply { tag: request.tag, is_outdated: true, ..Reply::default() };
            connection.unsent.extend(protocol::frame(&reply));
            return Some(());
        }
        if let Some(child) = self.children.get_mut(&id) {
            request.size.iter().for_each(|size| child.resize(size));
            request.signal.iter().for_each(|signal| child.signal((*signal).into(), now));
        }
        if self.table.take(number, request, now) {
            let start = start?;
            match Child::spawn(&start, &self.workdir, now) {
                Ok(mut child) => {
                    child.attached_to = start.is_attached.then_some(number);
                    self.children.insert(id, child);
                }
                Err((exit_code, reason)) => {
                    let entry = self.table.entry(&id)?;
                    entry.print(true, format!("{reason}\n").as_bytes(), now);
                    entry.finish(End { exit_code: Some(exit_code), ..End::default() }, now);
                }
            }
        }
        Some(())
    }

    /// Gives the time at which the next is due. A connection gets one at a time, so a slow reader
    /// costs no memory.
    fn send_replies(&mut self) -> u64 {
        let (now, mut wake_at) = (self.now(), u64::MAX);
        for (number, Connection { stream, unsent, .. }) in &mut self.connections {
            loop {
                if unsent.is_empty() {
                    match self.table.reply(*number, now) {
                        Ok(reply) => *unsent = protocol::frame(&reply),
                        Err(due_at) => break wake_at = wake_at.min(due_at),
                    }
                }
                let Ok(count @ 1..) = stream.write(unsent) else { break };
                unsent.drain(..count);
            }
        }
        wake_at
    }
}

/// How many bytes a read or a write that does not block has moved. `None` if the stream is over.
pub fn transfer(result: io::Result<usize>) -> Option<usize> {
    match result {
        Ok(count) => Some(count).filter(|count| *count > 0),
        Err(error) => {
            matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted).then_some(0)
        }
    }
}
