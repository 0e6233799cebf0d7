//! `longshore release` and `longshore renew`

use std::time::Duration;

use longshore_messages::{Control, Event, EventKind, Release, Renew};
use serde_json::json;

use crate::{
    cli::{
        args::{BrokerArgs, time_limit, ttl},
        exit::{CliError, CommandResult, Exit},
        output, summary,
    },
    printable,
    serve::broker::Client,
};

#[derive(clap::Args)]
pub struct ReleaseArgs {
    /// The job whose container is to go
    job_id: String,
    #[command(flatten)]
    args: Args,
}

#[derive(clap::Args)]
struct Args {
    /// End once the broker has the request
    #[arg(long)]
    no_wait: bool,
    /// Stop waiting for the answer after this long; the request stays queued
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = time_limit)]
    wait_timeout: Duration,
    /// Print the answer as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    broker: BrokerArgs,
}

#[derive(clap::Args)]
pub struct RenewArgs {
    /// The job whose container is meant
    job_id: String,
    /// How long it is to live from now, such as 900 or 15m
    #[arg(value_parser = ttl)]
    ttl: Duration,
    #[command(flatten)]
    args: Args,
}

pub async fn release(ReleaseArgs { job_id, args }: ReleaseArgs) -> CommandResult {
    let request = Release::new(job_id).map_err(CliError::usage)?;
    send(&Control::Release(request), &EventKind::Released, &args).await
}

pub async fn renew(RenewArgs { job_id, ttl, args }: RenewArgs) -> CommandResult {
    let request = Renew::new(job_id, ttl).map_err(CliError::usage)?;
    send(&Control::Renew(request), &EventKind::Renewed, &args).await
}

/// It fails unless the answer is of the `wanted` kind.
async fn send(request: &Control, wanted: &EventKind, args: &Args) -> CommandResult {
    let client = args.broker.connect("lease").await?;
    let outcome = exchange(&client, request, wanted, args).await;
    client.close().await;
    outcome
}

async fn exchange(
    client: &Client,
    request: &Control,
    wanted: &EventKind,
    args: &Args,
) -> CommandResult {
    let (id, pool) = (request.job_id(), args.broker.pool.as_str());
    if args.no_wait {
        client.control(request, None).await?;
        let queued = json!({"job_id": id, "pool": pool, "requested": true});
        output::either(args.json, &queued, format_args!("{id}: the request is queued"))?;
        return Ok(Exit::Done);
    }
    let mut inbox = client.inbox().await?;
    client.control(request, Some(&inbox)).await?;
    if client.depth(&args.broker.pool.control_queue()).await.is_ok_and(|depth| depth.consumers == 0)
    {
        output::note(format_args!(
            "warning: pool `{pool}` has no worker; the request waits for one"
        ));
    }
    let answer = tokio::time::timeout(args.wait_timeout, inbox.next()).await.map_err(|_| {
        CliError::unavailable(
            "no answer within --wait-timeout; the request stays queued, and it is safe to send it again",
        )
    })??;
    let event = Event::parse(answer.body()).map_err(CliError::unavailable)?;
    let exit = if event.kind() == *wanted { Exit::Done } else { Exit::Failed };
    match (args.json, exit) {
        (true, _) => output::line(printable::json(answer.body()))?,
        (false, Exit::Done) => output::line(summary::one_line(&event))?,
        (false, _) => output::note(summary::one_line(&event)),
    }
    event.data.warnings.iter().flatten().map(summary::warning).for_each(output::note);
    Ok(exit)
}
