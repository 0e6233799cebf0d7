//! Joins a command's input and output to a TCP port inside the sandbox.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream},
    thread,
};

use crate::protocol::CHUNK_BYTES;

/// It ends when the server has closed its side.
pub fn run(port: u16) -> io::Result<()> {
    let connect = |address: SocketAddr| TcpStream::connect(address);
    let server = connect((Ipv4Addr::LOCALHOST, port).into())
        .or_else(|refused| connect((Ipv6Addr::LOCALHOST, port).into()).map_err(|_| refused))?;
    server.set_nodelay(true)?;
    let sending = server.try_clone()?;
    thread::Builder::new()
        .spawn(move || pass(io::stdin(), &sending).and(sending.shutdown(Shutdown::Write)))?;
    pass(&server, io::stdout())
}

/// `io::copy` would splice, which keeps a pipe locked while it waits for the socket.
fn pass(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK_BYTES];
    while let count @ 1.. = from.read(&mut buffer)? {
        to.write_all(&buffer[..count])?;
        to.flush()?;
    }
    Ok(())
}
