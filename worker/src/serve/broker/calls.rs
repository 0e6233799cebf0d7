//! Reads the calls queue. Nothing in it is worth keeping, since a caller asks again.

use std::{convert::Infallible, sync::Arc};

use super::{
    Broker, BrokerError,
    session::{self, Queue, Session},
};
use crate::{backoff::Backoff, schedule::Core};

/// This bounds the memory of calls that have not been looked at.
const PREFETCH: u16 = 32;

/// Jobs go on even if calls cannot, as when the worker's user may not read their queue.
pub(super) async fn read(
    broker: &Broker,
    core: &Arc<Core>,
    session: &Session,
) -> Result<Infallible, BrokerError> {
    let (mut backoff, mut last_error) = (Backoff::new(), String::new());
    loop {
        let queue = session.queue(broker.publisher.pool.calls_queue(), PREFETCH).await?;
        let Err(error) = consume(broker, core, &queue).await;
        if std::mem::replace(&mut last_error, error.to_string()) != last_error {
            tracing::warn!(%error, "cannot take calls; check that the worker's user may read {}", broker.publisher.pool.calls_queue());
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
        let delivery = broker.deliver(session::next(&mut consumer).await?);
        core.take_call(&*delivery);
        delivery.settle(crate::schedule::Settlement::Done).await;
    }
}
