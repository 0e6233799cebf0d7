//! `longshore health`: a health check for images that have no HTTP client.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{
    cli::{
        args::ListenArgs,
        exit::{CommandResult, Exit},
        output,
    },
    printable,
};

const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    /// Ask only whether it is alive
    #[arg(long)]
    live: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    listen: ListenArgs,
}

pub async fn run(args: Args) -> CommandResult {
    let mut address = args.listen.address;
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let asking =
        tokio::time::timeout(TIMEOUT, get(address, if args.live { "/healthz" } else { "/readyz" }));
    let (is_well, detail) =
        asking.await.unwrap_or_else(|elapsed| Err(elapsed.into())).unwrap_or_else(|error| {
            (
                false,
                format!("no worker answers at {address}: {error}; start one, or give its --listen"),
            )
        });
    output::either(args.json, &json!({"ok": is_well, "detail": detail}), &detail)?;
    Ok(if is_well { Exit::Done } else { Exit::Failed })
}

/// Whether the status was 200, and the body.
async fn get(address: SocketAddr, route: &str) -> io::Result<(bool, String)> {
    let mut stream = TcpStream::connect(address).await?;
    stream.write_all(format!("GET {route} HTTP/1.0\r\n\r\n").as_bytes()).await?;
    let mut response = String::new();
    stream.take(4096).read_to_string(&mut response).await?;
    let (head, body) = response.split_once("\r\n\r\n").ok_or(io::ErrorKind::InvalidData)?;
    Ok((head.split(' ').nth(1) == Some("200"), printable::text(body.trim())))
}
