//! `longshore events`

use clap::builder::PossibleValuesParser;
use longshore_messages::{Cancel, Event, EventKind};

use crate::{
    cli::{
        args::BrokerArgs,
        exit::{CliError, CommandResult, Exit},
        output, signals, summary,
    },
    printable,
};

pub const EXAMPLES: &str = "\
Examples:
  longshore events
  longshore events --kind failed --kind rejected --all-pools
  longshore events --job scan-42 --json";

#[derive(clap::Args)]
pub struct Args {
    /// Only events of this kind; repeatable
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(EventKind::KNOWN.iter().map(EventKind::as_str)))]
    kind: Vec<String>,
    /// Only this job's events
    #[arg(long, value_name = "JOB_ID")]
    job: Option<String>,
    /// The events of every pool, not only of --pool
    #[arg(long)]
    all_pools: bool,
    /// Print each event as a line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    broker: BrokerArgs,
}

pub async fn run(args: Args) -> CommandResult {
    let pool = if args.all_pools { "*" } else { args.broker.pool.as_str() };
    // A valid id holds none of the exchange's wildcards.
    let job = args.job.as_deref().map(Cancel::new).transpose().map_err(CliError::usage)?;
    let job = job.as_ref().map_or("#", Cancel::job_id);
    let kinds = if args.kind.is_empty() { &["*".to_owned()] } else { args.kind.as_slice() };

    let client = args.broker.connect("events").await?;
    let mut inbox = client.inbox().await?;
    for kind in kinds {
        client.subscribe(&inbox, &format!("{pool}.{kind}.{job}")).await?;
    }
    let interrupted = signals::interruption()?;
    output::note("following events; Ctrl-C ends it");
    while let Some(delivery) = interrupted.run_until_cancelled(inbox.next()).await {
        let delivery = delivery?;
        match Event::parse(delivery.body()) {
            Ok(_) if args.json => output::line(printable::json(delivery.body()))?,
            Ok(event) => output::line(format_args!(
                "{} {} {}",
                event.time,
                printable::text(&event.data.pool),
                summary::one_line(&event)
            ))?,
            Err(_) => output::note("warning: passed over a message that is not an event"),
        }
    }
    client.close().await;
    Ok(Exit::Done)
}
