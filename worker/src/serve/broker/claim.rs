//! Keeps a pool to one state directory.
//!
//! Every worker consumes from a queue that never holds a message, and whose arguments name its
//! state directory. The broker refuses to declare it with other arguments, so the check is atomic,
//! and it works during an alarm because nothing is published.

use std::time::Duration;

use lapin::{
    Channel, Connection, Consumer,
    options::{BasicConsumeOptions, QueueDeleteOptions},
    protocol::AMQPSoftError,
    types::FieldTable,
};
use longshore_messages::Pool;

use super::{
    BrokerError, error,
    topology::{declare_quorum_queue, depth, text},
};

/// The time that the broker gets to notice a worker that has just ended, or one that is just starting.
const SETTLE: Duration = Duration::from_millis(500);
const TRIES: usize = 4;

/// The claim holds for as long as the consumer lives.
pub(super) async fn acquire(
    connection: &Connection,
    pool: &Pool,
    identity: &str,
) -> Result<Consumer, BrokerError> {
    let queue = queue_name(pool);
    for _ in 0..TRIES {
        if let Some(channel) = declare(connection, &queue, identity).await? {
            let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
            return Ok(channel
                .basic_consume(queue.into(), "".into(), options, FieldTable::default())
                .await?);
        }
        tokio::time::sleep(SETTLE).await;
        // Should a worker slip in before the delete, its consumer ends and it claims again.
        if depth(&connection.create_channel().await?, &queue).await?.consumers == 0 {
            let channel = connection.create_channel().await?;
            channel.queue_delete(queue.as_str().into(), QueueDeleteOptions::default()).await?;
        }
    }
    Err(BrokerError::PoolTaken(pool.to_string()))
}

/// Fails if a worker with this state directory would find the pool taken. It changes nothing.
pub(super) async fn check(
    connection: &Connection,
    pool: &Pool,
    identity: &str,
) -> Result<(), BrokerError> {
    let queue = queue_name(pool);
    let has_workers = match depth(&connection.create_channel().await?, &queue).await {
        Err(BrokerError::NoQueue(_)) => false,
        found => found?.consumers > 0,
    };
    if has_workers && declare(connection, &queue, identity).await?.is_none() {
        return Err(BrokerError::PoolTaken(pool.to_string()));
    }
    Ok(())
}

fn queue_name(pool: &Pool) -> String {
    format!("longshore.claim.{pool}")
}

/// Gives the channel that declared the queue. `None` if the queue names another state directory.
async fn declare(
    connection: &Connection,
    queue: &str,
    identity: &str,
) -> Result<Option<Channel>, BrokerError> {
    let channel = connection.create_channel().await?;
    // The routing key is merely an argument that the broker compares.
    let arguments =
        vec![text("x-dead-letter-exchange", ""), text("x-dead-letter-routing-key", identity)];
    match declare_quorum_queue(&channel, queue, arguments).await {
        Ok(()) => Ok(Some(channel)),
        Err(error) if error::is(&error, &AMQPSoftError::PRECONDITIONFAILED) => Ok(None),
        Err(error) => Err(error.into()),
    }
}
