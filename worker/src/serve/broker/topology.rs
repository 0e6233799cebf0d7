//! A pool's queues and the exchange.
//!
//! The broker refuses to declare a queue again with other arguments, so **these can never
//! change**. A queue with other arguments needs another name.

use lapin::{
    Channel, ExchangeKind,
    options::{ExchangeDeclareOptions, QueueDeclareOptions},
    protocol::AMQPSoftError,
    types::{AMQPValue, FieldTable},
};
use longshore_messages::{EVENTS_EXCHANGE, Pool};

use super::{BrokerError, Depth, error};
use crate::schedule::Delay;

/// RabbitMQ 4 would give up on a message after 20 deliveries, and 3.10 takes -1 for 0. The ledger
/// counts attempts, not the broker.
const DELIVERY_LIMIT: i64 = 1_000_000_000;
const RESULTS_TTL_MS: i64 = 24 * 3600 * 1000;
const CALL_TTL_MS: i64 = 5000;
const DEAD_LETTERS: i64 = 10_000;
const DEAD_BYTES: i64 = 512 << 20;

/// Where a job waits before it is back in the job queue.
pub(super) fn delay_queue(pool: &Pool, delay: Delay) -> String {
    format!("longshore.delay.{pool}.{}s", delay.duration().as_secs())
}

/// Where `create` jobs wait for a place. It is named like the delay queues, so that the broker
/// permissions that workers have been given cover it.
pub(super) fn parking_queue(pool: &Pool) -> String {
    format!("longshore.delay.{pool}.capacity")
}

pub(super) type Argument = (&'static str, AMQPValue);

pub(super) fn text(name: &'static str, value: &str) -> Argument {
    (name, AMQPValue::LongString(value.into()))
}

pub(super) fn number(name: &'static str, value: i64) -> Argument {
    (name, AMQPValue::LongLongInt(value))
}

pub(super) fn table(arguments: impl IntoIterator<Item = Argument>) -> FieldTable {
    let mut table = FieldTable::default();
    for (name, value) in arguments {
        table.insert(name.into(), value);
    }
    table
}

/// Without `reject-publish` the broker falls back, in silence, to a way that can lose messages.
fn expiring_into(queue: &str) -> Vec<Argument> {
    vec![
        text("x-dead-letter-exchange", ""),
        text("x-dead-letter-routing-key", queue),
        text("x-dead-letter-strategy", "at-least-once"),
        text("x-overflow", "reject-publish"),
    ]
}

pub(super) async fn declare(channel: &Channel, pool: &Pool) -> Result<(), BrokerError> {
    let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
    channel
        .exchange_declare(
            EVENTS_EXCHANGE.into(),
            ExchangeKind::Topic,
            durable,
            FieldTable::default(),
        )
        .await?;
    for (name, arguments) in queues(pool) {
        declare_quorum_queue(channel, &name, arguments).await?;
    }
    Ok(())
}

pub fn queue_names(pool: &Pool) -> Vec<String> {
    queues(pool).into_iter().rev().map(|(name, _)| name).collect()
}

fn queues(pool: &Pool) -> Vec<(String, Vec<Argument>)> {
    let mut queues = vec![
        (
            pool.dead_queue(),
            vec![number("x-max-length", DEAD_LETTERS), number("x-max-length-bytes", DEAD_BYTES)],
        ),
        (pool.results_queue(), vec![number("x-message-ttl", RESULTS_TTL_MS)]),
        (pool.control_queue(), Vec::new()),
        (parking_queue(pool), Vec::new()),
    ];
    for delay in Delay::ALL {
        let ttl = number("x-message-ttl", delay.duration().as_millis() as i64);
        queues.push((
            delay_queue(pool, delay),
            [expiring_into(&pool.jobs_queue()), vec![ttl]].concat(),
        ));
    }
    // This one comes last, since producers take this queue for the sign that the pool exists.
    queues.push((pool.jobs_queue(), expiring_into(&pool.dead_queue())));
    queues
}

pub(super) async fn declare_quorum_queue(
    channel: &Channel,
    name: &str,
    arguments: Vec<Argument>,
) -> lapin::Result<()> {
    let always = [text("x-queue-type", "quorum"), number("x-delivery-limit", DELIVERY_LIMIT)];
    let durable = QueueDeclareOptions { durable: true, ..Default::default() };
    channel
        .queue_declare(name.into(), durable, table(always.into_iter().chain(arguments)))
        .await
        .map(drop)
}

/// A classic queue, which answers twice as fast. It goes with its last reader, and a call that waits
/// in it expires long before its caller gives up.
pub(super) async fn declare_calls_queue(channel: &Channel, name: &str) -> Result<(), BrokerError> {
    // RabbitMQ 4.3 has no shared queue that is not durable.
    let options = QueueDeclareOptions { durable: true, auto_delete: true, ..Default::default() };
    let arguments = [text("x-queue-type", "classic"), number("x-message-ttl", CALL_TTL_MS)];
    Ok(channel.queue_declare(name.into(), options, table(arguments)).await.map(drop)?)
}

/// The broker closes the channel if the queue is missing.
pub(super) async fn depth(channel: &Channel, queue: &str) -> Result<Depth, BrokerError> {
    let passive = QueueDeclareOptions { passive: true, ..Default::default() };
    match channel.queue_declare(queue.into(), passive, FieldTable::default()).await {
        Ok(found) => {
            Ok(Depth { messages: found.message_count(), consumers: found.consumer_count() })
        }
        Err(error) if error::is(&error, &AMQPSoftError::NOTFOUND) => {
            Err(BrokerError::NoQueue(queue.to_owned()))
        }
        Err(error) => Err(error.into()),
    }
}
