//! `longshore worker`

use crate::{
    cli::{
        args::WorkerArgs,
        exit::{CliError, CommandResult, Exit},
        signals,
    },
    engine::Docker,
    schedule::Shutdown,
    serve::worker::Worker,
    telemetry::logs,
};

pub const EXAMPLES: &str = "\
Examples:
  longshore worker --source-root /srv/repos
  longshore worker --allow-url https://git.example/acme --credentials /etc/longshore/logins.json
  longshore worker --source-root /srv/repos --allow-image 'sandbox/*' --profiles ./profiles
  longshore worker --allow-image 'sandbox/*' --max-sandboxes 50 --default-ttl 1h";

pub async fn run(args: WorkerArgs) -> CommandResult {
    let settings = args.settings().map_err(CliError::usage)?;
    args.check_terms().map_err(CliError::usage)?;
    settings.profiles.check().map_err(CliError::usage)?;
    settings.credentials.check().map_err(CliError::usage)?;
    let worker = Worker {
        broker: args.broker.address()?,
        engine: Docker::from_environment()?,
        pool: args.broker.pool,
        settings,
        state_dir: args.state.directory(),
        listen: args.listen.address,
    };
    logs::install(args.log_format, args.log_level);
    let shutdown = Shutdown::default();
    signals::cancel_in_turn(vec![shutdown.drain.clone(), shutdown.abort.clone()])?;
    worker.run(shutdown).await.map_err(CliError::unavailable)?;
    Ok(Exit::Done)
}
