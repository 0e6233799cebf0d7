//! Blocking work that ends when nobody waits for it any more.

use tokio_util::sync::CancellationToken;

use crate::failure::Failure;

/// Runs `work` on a thread of its own. Its token is cancelled when the future is dropped.
pub(super) async fn run<T: Send + 'static>(
    work: impl FnOnce(&CancellationToken) -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let stop = CancellationToken::new();
    let _stop_on_drop = stop.clone().drop_guard();
    tokio::task::spawn_blocking(move || work(&stop)).await?
}
