//! A message that the broker has delivered and that is not yet acknowledged.

use std::time::{Duration, SystemTime};

use lapin::{
    BasicProperties,
    options::{BasicAckOptions, BasicNackOptions},
    types::{AMQPValue, ShortString},
};

use super::topology::{Argument, number, table};
use crate::outlet::Sender;

/// The header that RabbitMQ's own timestamp interceptor sets. The AMQP property has only seconds.
pub(super) const PUBLISHED_MS: &str = "timestamp_in_ms";
/// The header on a reply whose verdict was reached for an earlier message.
pub(super) const REPEATED: &str = "x-longshore-repeated";
/// No job was published before this, the start of 2020.
const EARLIEST: Duration = Duration::from_secs(1_577_836_800);

pub struct Message(pub(super) lapin::message::Delivery);

impl Message {
    pub fn body(&self) -> &[u8] {
        &self.0.data
    }

    /// If the ack is lost, the broker delivers the message again, which is safe.
    pub async fn ack(&self) {
        if !matches!(self.0.acker.ack(BasicAckOptions::default()).await, Ok(true)) {
            tracing::warn!("the delivery's channel is gone; the broker will deliver it again");
        }
    }

    pub async fn requeue(&self) {
        let _ = self.0.acker.nack(BasicNackOptions { requeue: true, ..Default::default() }).await;
    }

    /// False once its channel is gone, and the broker has taken it back.
    pub fn is_ours(&self) -> bool {
        self.0.acker.usable()
    }

    pub fn correlation_id(&self) -> Option<&str> {
        self.0.properties.correlation_id().as_ref().map(ShortString::as_str)
    }

    /// Whether the broker has handed it out before.
    pub fn is_redelivered(&self) -> bool {
        self.0.redelivered
    }

    /// How long ago it was published, if it says.
    pub fn age(&self) -> Option<Duration> {
        let exact = self.published_ms().and_then(|ms| ms.try_into().ok());
        age_of(exact.or(*self.0.properties.timestamp())?, SystemTime::UNIX_EPOCH.elapsed().ok()?)
    }

    pub fn is_repeated_verdict(&self) -> bool {
        self.header(REPEATED).is_some()
    }

    fn published_ms(&self) -> Option<i64> {
        self.header(PUBLISHED_MS)?.as_long_long_int()
    }

    pub(super) fn header(&self, name: &str) -> Option<&AMQPValue> {
        self.0.properties.headers().as_ref()?.inner().get(name)
    }

    pub fn sender(&self) -> Sender {
        // A worker must not be turned into a producer of jobs or cancels, in its pool or another.
        let is_usable = |queue: &String| !queue.is_empty() && !queue.starts_with("longshore.");
        Sender {
            reply_to: self
                .0
                .properties
                .reply_to()
                .as_ref()
                .map(ToString::to_string)
                .filter(is_usable),
            correlation_id: self.correlation_id().map(str::to_owned),
        }
    }

    /// The properties for publishing it again. The others could close the channel (`user_id`),
    /// drop the copy (`expiration`) or route it elsewhere (`CC`).
    pub(super) fn properties_for_copy(&self, mut headers: Vec<Argument>) -> BasicProperties {
        let own = &self.0.properties;
        headers.extend(self.published_ms().map(|ms| number(PUBLISHED_MS, ms)));
        let copy = BasicProperties::default().with_headers(table(headers));
        let copy = own.reply_to().iter().cloned().fold(copy, BasicProperties::with_reply_to);
        let copy =
            own.correlation_id().iter().cloned().fold(copy, BasicProperties::with_correlation_id);
        let copy = own.message_id().iter().cloned().fold(copy, BasicProperties::with_message_id);
        let copy =
            own.content_type().iter().cloned().fold(copy, BasicProperties::with_content_type);
        own.timestamp().iter().copied().fold(copy, BasicProperties::with_timestamp)
    }
}

/// Clients write timestamps in any unit from seconds to nanoseconds, and 0 for none. At most one
/// unit gives a time between `EARLIEST` and `now`.
fn age_of(timestamp: u64, now: Duration) -> Option<Duration> {
    let units =
        [Duration::from_secs, Duration::from_millis, Duration::from_micros, Duration::from_nanos];
    let published =
        units.into_iter().map(|unit| unit(timestamp)).find(|time| (EARLIEST..=now).contains(time));
    Some(now - published?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timestamp_counts_in_any_unit_but_only_if_it_is_plausible() {
        let age = |timestamp| {
            age_of(timestamp, Duration::from_secs(1_800_000_007)).map(|age| age.as_secs())
        };
        for scale in [1, 1000, 1_000_000, 1_000_000_000] {
            assert_eq!(age(1_800_000_000 * scale), Some(7));
        }
        assert_eq!([0, 5, 1_900_000_000, u64::MAX].map(age), [None; 4]);
    }
}
