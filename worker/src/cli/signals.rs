//! SIGINT and SIGTERM, which mean the same here.

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::exit::{CliError, Exit};

/// Cancels one token for each signal, in order. One more signal ends the process.
pub(super) fn cancel_in_turn(tokens: Vec<CancellationToken>) -> Result<(), CliError> {
    let mut interrupt = signal(SignalKind::interrupt()).map_err(CliError::unavailable)?;
    let mut terminate = signal(SignalKind::terminate()).map_err(CliError::unavailable)?;
    tokio::spawn(async move {
        let mut tokens = tokens.into_iter();
        loop {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
            match tokens.next() {
                Some(token) => token.cancel(),
                None => std::process::exit(Exit::NoVerdict.status().into()),
            }
        }
    });
    Ok(())
}

/// Cancelled by the first signal.
pub(super) fn interruption() -> Result<CancellationToken, CliError> {
    let token = CancellationToken::new();
    cancel_in_turn(vec![token.clone()])?;
    Ok(token)
}
