//! `longshore cancel`

use longshore_messages::{Cancel, Control};
use serde_json::json;

use crate::cli::{
    args::BrokerArgs,
    exit::{CliError, CommandResult, Exit},
    output,
};

#[derive(clap::Args)]
pub struct Args {
    /// The job; it is too late once its container is filled and set up
    job_id: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    broker: BrokerArgs,
}

pub async fn run(args: Args) -> CommandResult {
    let request = Control::Cancel(Cancel::new(&args.job_id).map_err(CliError::usage)?);
    let client = args.broker.connect("cancel").await?;
    client.control(&request, None).await?;
    client.close().await;
    let (id, pool) = (request.job_id(), args.broker.pool.as_str());
    let text = format!(
        "asked pool `{pool}` to cancel {id}; its verdict will tell whether that came in time"
    );
    output::either(args.json, &json!({"job_id": id, "pool": pool, "requested": true}), text)?;
    Ok(Exit::Done)
}
