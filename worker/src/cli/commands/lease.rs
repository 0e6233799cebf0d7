//! `longshore release` and `longshore renew`

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use longshore_messages::{Call, CallKind, Control, Event, EventKind, InvalidJob, Release, Renew};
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

const AT_ONCE: usize = 8;

#[derive(clap::Args)]
pub struct ReleaseArgs {
    /// The job whose container is to go
    #[arg(required_unless_present_any = ["container", "label"], conflicts_with_all = ["container", "label"])]
    job_id: Option<String>,
    /// Every sandbox of the pool that has this label; repeat it to require several
    #[arg(long, value_name = "KEY=VALUE", conflicts_with = "container", value_parser = label)]
    label: Vec<(String, String)>,
    #[command(flatten)]
    args: Args,
}

#[derive(clap::Args)]
struct Args {
    /// The container, in place of its job
    #[arg(long, value_name = "NAME")]
    container: Option<String>,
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
    #[arg(required_unless_present = "container", conflicts_with = "container")]
    job_id: Option<String>,
    /// How long it is to live from now, such as 900 or 15m
    #[arg(value_parser = ttl)]
    ttl: Duration,
    #[command(flatten)]
    args: Args,
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .ok_or("expected KEY=VALUE")
}

pub async fn release(ReleaseArgs { job_id, label, args }: ReleaseArgs) -> CommandResult {
    let requests = jobs(job_id, label, &args)
        .await?
        .into_iter()
        .map(|job_id| Release::new(job_id).map(Control::Release));
    send(requests, &EventKind::Released, &args).await
}

pub async fn renew(RenewArgs { job_id, ttl, args }: RenewArgs) -> CommandResult {
    let requests = jobs(job_id, Vec::new(), &args)
        .await?
        .into_iter()
        .map(|job_id| Renew::new(job_id, ttl).map(Control::Renew));
    send(requests, &EventKind::Renewed, &args).await
}

/// The pool is asked for the jobs of containers that are named in another way.
async fn jobs(
    job_id: Option<String>,
    labels: Vec<(String, String)>,
    args: &Args,
) -> Result<Vec<String>, CliError> {
    if let Some(job_id) = job_id {
        return Ok(vec![job_id]);
    }
    let mut call = Call::new(CallKind::Sandboxes);
    call.labels.extend(labels);
    let mut sandboxes = args.broker.ask(&call).await?.sandboxes;
    if let Some(name) = &args.container {
        sandboxes
            .retain(|it| it.container.as_ref().is_some_and(|container| container.name == *name));
        if sandboxes.is_empty() {
            let (pool, name) = (&args.broker.pool, printable::text(name));
            return Err(CliError::Usage(format!(
                "pool `{pool}` has no sandbox named `{name}`; `longshore sandboxes` lists those that it has"
            )));
        }
    } else if sandboxes.is_empty() {
        output::note("no sandbox has those labels");
    }
    Ok(sandboxes.into_iter().map(|sandbox| sandbox.job_id).collect())
}

/// It fails unless every answer is of the `wanted` kind.
async fn send(
    requests: impl Iterator<Item = Result<Control, InvalidJob>>,
    wanted: &EventKind,
    args: &Args,
) -> CommandResult {
    let requests: Vec<_> = requests.collect::<Result<_, _>>().map_err(CliError::usage)?;
    let client = args.broker.connect("lease").await?;
    let exchanges = stream::iter(&requests).map(|request| exchange(&client, request, wanted, args));
    let outcome = exchanges
        .buffered(AT_ONCE)
        .try_fold(Exit::Done, async |worst, exit| Ok(worst.max(exit)))
        .await;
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
