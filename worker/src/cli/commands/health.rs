//! `longshore health`: a health check for images that have no HTTP client.

use std::{
    error::Error,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use serde_json::json;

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
    let asking = get(address, if args.live { "/healthz" } else { "/readyz" });
    let (is_well, detail) = asking.await.unwrap_or_else(|error| {
        let cause = std::iter::successors(Some(&error as &dyn Error), |&it| it.source())
            .last()
            .unwrap_or(&error);
        (false, format!("no worker answers at {address}: {cause}; start one, or give its --listen"))
    });
    output::either(args.json, &json!({"ok": is_well, "detail": detail}), &detail)?;
    Ok(if is_well { Exit::Done } else { Exit::Failed })
}

/// Whether the status was 200, and the body.
async fn get(address: SocketAddr, route: &str) -> reqwest::Result<(bool, String)> {
    // An image may have no certificates, and plain HTTP needs none.
    let client =
        reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(TIMEOUT).build()?;
    let mut response = client.get(format!("http://{address}{route}")).send().await?;
    let start = response.chunk().await?.unwrap_or_default();
    Ok((response.status().is_success(), printable::text(start.trim_ascii())))
}
