//! `longshore declare`

use longshore_messages::EVENTS_EXCHANGE;
use serde_json::json;

use crate::{
    cli::{
        args::BrokerArgs,
        exit::{CommandResult, Exit},
        output,
    },
    serve::broker,
};

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    broker: BrokerArgs,
}

pub async fn run(args: Args) -> CommandResult {
    let client = args.broker.connect("declare").await?;
    client.declare().await?;
    client.close().await;
    let queues = broker::queue_names(&args.broker.pool);
    let json =
        json!({"pool": args.broker.pool.as_str(), "exchange": EVENTS_EXCHANGE, "queues": queues});
    output::either(
        args.json,
        &json,
        format_args!("declared {EVENTS_EXCHANGE}, {}", queues.join(", ")),
    )?;
    Ok(Exit::Done)
}
