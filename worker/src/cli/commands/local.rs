//! `longshore local`

use std::io::{self, IsTerminal};

use crate::{
    cli::{
        args::LocalArgs,
        exit::{CliError, CommandResult, Exit},
        signals,
    },
    engine::{Docker, Engine},
    serve::local::{self, Local},
    source::cache::Key,
    telemetry::logs,
};

pub async fn run(args: LocalArgs) -> CommandResult {
    if io::stdin().is_terminal() {
        return Err(CliError::usage(
            "a program starts this command, as `longshore.local()` does in Python; in a shell, use `longshore import`",
        ));
    }
    let engine = Docker::from_environment()?;
    // The core would wait for an engine that is down.
    engine.ping().await?;
    let shared = local::directory(&args.state.directory()).map_err(|error| {
        CliError::Unavailable(format!(
            "there is no place for the ledger and the cache: {error}; set LONGSHORE_STATE_DIR"
        ))
    })?;
    // To another engine's ledger, all of this one's containers would seem gone.
    let state_dir =
        shared.join(format!("engine-{:.12}", Key::of(&[&engine.address()]).to_string()));
    let settings = args.settings(&shared, &state_dir);
    settings.profiles.check().map_err(CliError::usage)?;
    settings.credentials.check().map_err(CliError::usage)?;

    logs::install(logs::Format::Text, args.log_level);
    let program = args.program.unwrap_or_else(uuid::Uuid::new_v4).simple().to_string();
    let serving = Local { engine, settings, state_dir, program }.run(signals::interruption()?);
    serving.await.map(|()| Exit::Done).map_err(CliError::unavailable)
}
