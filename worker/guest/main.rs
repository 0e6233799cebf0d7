//! The guest: a small static program that runs commands inside a sandbox, for the pool's workers.
//!
//! ```text
//! worker -- an exec that stays open --> relay -- a socket --> daemon --> keeper --> command
//! ```
//!
//! The engine starts a relay as the user whom it is to serve. The daemon outlives its relays, so a
//! command outlives a worker. The build script compiles this without Cargo, so it has no crates.

mod capture;
mod changes;
mod child;
mod daemon;
mod download;
mod files;
mod forward;
mod layer;
mod pax;
mod processes;
mod protocol;
mod socket;
mod sys;
mod table;
mod unpack;

use std::{env, io, path::Path, process::ExitCode};

/// This is what an error with no number of its own counts as.
const EIO: u8 = 5;

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let done = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["idle"] => idle(),
        ["relay", container, workdir] => socket::relay(container, workdir, None),
        ["relay", container, workdir, address] => socket::relay(container, workdir, Some(address)),
        ["daemon", address, workdir] => daemon::run(address, workdir.into()),
        ["read", path, limit] => files::read(Path::new(path), limit.parse().unwrap_or(0)),
        ["write", path, mode] => files::write(Path::new(path), mode.parse().ok()),
        ["download", path, ref unwanted @ ..] => download::run(Path::new(path), unwanted),
        ["connect", port] => forward::run(port.parse().unwrap_or(0)),
        ["look", path] => files::look(Path::new(path)),
        ["unpack", directory] => unpack::run(Path::new(directory)),
        ["capture", ref words @ ..] => capture::run(words),
        _ => Err(io::Error::other("this program is Longshore's, and is not for use by hand")),
    };
    match done {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            error.raw_os_error().and_then(|errno| errno.try_into().ok()).unwrap_or(EIO).into()
        }
    }
}

/// The first process of an idle sandbox. It reaps orphans, and ends only when the engine says so.
fn idle() -> io::Result<()> {
    sys::block_signals(true);
    loop {
        let (signal, is_from_outside) = sys::next_signal();
        if is_from_outside && [sys::SIGTERM, sys::SIGINT].contains(&signal) {
            return Ok(());
        }
        while sys::reap(false).is_some() {}
    }
}
