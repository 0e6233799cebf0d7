//! Messages on the pool's control queue.

use std::sync::Arc;

use longshore_messages::Cancel;

use super::Worker;
use crate::broker::Delivery;

/// A cancel goes into the ledger, where the job looks for it, whichever worker runs that.
pub(super) async fn handle(worker: Arc<Worker>, delivery: Delivery) {
    match Cancel::parse(delivery.body()) {
        Ok(request) => {
            worker.lifecycle.store.cancel(request.job_id()).await;
            tracing::info!(job_id = request.job_id(), "cancel noted");
        }
        Err(error) => tracing::warn!(%error, "dropped a control message"),
    }
    delivery.ack().await;
}
