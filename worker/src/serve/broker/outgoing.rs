//! A message to publish: persistent and confirmed, unless it belongs to a call.

use lapin::{
    BasicProperties, Channel, Confirmation, Connection,
    options::{BasicPublishOptions, ConfirmSelectOptions},
    types::ShortString,
};
use longshore_messages::{EVENTS_EXCHANGE, Event};

use super::BrokerError;

const PERSISTENT: u8 = 2;

/// Keys are built from valid pools and job ids, or came from the broker, so they fit in the 255
/// bytes past which lapin panics.
pub(super) struct Outgoing<'a> {
    exchange: &'static str,
    key: ShortString,
    /// Whether it is an error if no queue takes the message.
    is_mandatory: bool,
    body: &'a [u8],
    properties: BasicProperties,
}

pub(super) async fn confirming_channel(connection: &Connection) -> Result<Channel, BrokerError> {
    let channel = connection.create_channel().await?;
    channel.confirm_select(ConfirmSelectOptions::default()).await?;
    Ok(channel)
}

pub(super) fn event_properties(event: &Event) -> BasicProperties {
    BasicProperties::default()
        .with_content_type(Event::CONTENT_TYPE.into())
        .with_message_id(event.id.as_str().into())
}

impl<'a> Outgoing<'a> {
    pub fn to_queue(queue: &str, body: &'a [u8], properties: BasicProperties) -> Self {
        Self { exchange: "", key: queue.into(), is_mandatory: true, body, properties }
    }

    /// A reply is not mandatory, because for direct reply-to the broker's returns mean nothing.
    pub fn reply(queue: &str, body: &'a [u8], properties: BasicProperties) -> Self {
        Self { is_mandatory: false, ..Self::to_queue(queue, body, properties) }
    }

    /// It reaches no queue, but an alarm or a lack of permission stops it all the same.
    pub fn to_nowhere() -> Self {
        Self::reply("longshore.nowhere", b"{}", BasicProperties::default())
    }

    pub fn to_subscribers(event: &Event, body: &'a [u8]) -> Self {
        let (key, properties) = (event.routing_key().into(), event_properties(event));
        Self { exchange: EVENTS_EXCHANGE, key, is_mandatory: false, body, properties }
    }

    /// The channel must have no other publish in flight: lapin pins a returned message on
    /// whichever confirm comes next.
    pub async fn send(&self, channel: &Channel) -> Result<(), BrokerError> {
        let options = BasicPublishOptions { mandatory: self.is_mandatory, ..Default::default() };
        let properties = self.properties.clone().with_delivery_mode(PERSISTENT);
        match channel
            .basic_publish(self.exchange.into(), self.key.clone(), options, self.body, properties)
            .await?
            .await?
        {
            Confirmation::Ack(None) => Ok(()),
            Confirmation::Ack(Some(_)) => Err(BrokerError::NoQueue(self.key.to_string())),
            Confirmation::Nack(_) | Confirmation::NotRequested => {
                Err(BrokerError::Refused(self.key.to_string()))
            }
        }
    }
}

/// Sends a call or an answer. It is neither stored nor confirmed, since a caller asks again.
pub(super) async fn send_lightly(
    channel: &Channel,
    queue: &str,
    body: &[u8],
    properties: BasicProperties,
) -> Result<(), BrokerError> {
    Ok(channel
        .basic_publish("".into(), queue.into(), BasicPublishOptions::default(), body, properties)
        .await
        .map(drop)?)
}
