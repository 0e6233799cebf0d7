//! Reads the queues for calls. Nothing in them is worth keeping, since a caller asks again.

use std::{convert::Infallible, sync::Arc};

use super::{
    Broker, BrokerError,
    session::{self, Queue, Session},
};
use crate::{backoff::Backoff, schedule::Core};

/// These bound the memory of calls that have not been looked at, and of pieces that are being stored.
const CALLS_AHEAD: u16 = 32;
const UPLOADS_AHEAD: u16 = 4;

pub(super) async fn read(
    broker: &Broker,
    core: &Arc<Core>,
    session: &Session,
) -> Result<Infallible, BrokerError> {
    let pool = &broker.publisher.pool;
    tokio::select! {
        ended = keep_reading(broker, core, session, (pool.calls_queue(), CALLS_AHEAD)) => ended,
        ended = keep_reading(broker, core, session, (pool.uploads_queue(), UPLOADS_AHEAD)) => ended,
    }
}

/// Jobs go on even if calls cannot, as when the worker's user may not read their queue.
async fn keep_reading(
    broker: &Broker,
    core: &Arc<Core>,
    session: &Session,
    (name, prefetch): (String, u16),
) -> Result<Infallible, BrokerError> {
    let (mut backoff, mut last_error) = (Backoff::new(), String::new());
    loop {
        let queue = session.queue(name.clone(), prefetch).await?;
        let Err(error) = consume(broker, core, &queue).await;
        if std::mem::replace(&mut last_error, error.to_string()) != last_error {
            tracing::warn!(%error, "cannot take calls; check that the worker's user may read {name}");
        }
        let _ = queue.close().await;
        backoff.pause().await;
    }
}

async fn consume(
    broker: &Broker,
    core: &Arc<Core>,
    queue: &Queue,
) -> Result<Infallible, BrokerError> {
    queue.declare_for_calls().await?;
    let mut consumer = queue.subscribe().await?;
    loop {
        core.take_call(broker.deliver(session::next(&mut consumer).await?)).await;
    }
}
