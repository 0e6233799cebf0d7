//! Blocking work that ends when nobody waits for it any more.

use tokio_util::sync::CancellationToken;

/// Runs `work` on a thread of its own. Its token is cancelled when the future is dropped.
pub async fn run<T: Send + 'static>(
    work: impl FnOnce(&CancellationToken) -> T + Send + 'static,
) -> T {
    let stop = CancellationToken::new();
    let _stop_on_drop = stop.clone().drop_guard();
    match tokio::task::spawn_blocking(move || work(&stop)).await.map_err(|e| e.try_into_panic()) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // Only a runtime that shuts down cancels a blocking task, and it drops this future too.
        Err(Err(_)) => std::future::pending().await,
    }
}
