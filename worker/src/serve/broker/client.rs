//! The broker as the commands use it: one connection, and no second tries.

use std::time::SystemTime;

use lapin::{
    BasicProperties, Channel, Connection, Consumer,
    options::{BasicConsumeOptions, QueueBindOptions, QueueDeclareOptions},
    types::{FieldTable, ShortString},
};
use longshore_messages::{Control, EVENTS_EXCHANGE, Pool};

use super::{
    Address, BrokerError, Message,
    address::{self, with_timeout},
    claim,
    message::PUBLISHED_MS,
    outgoing::{Outgoing, confirming_channel},
    session,
    topology::{self, number, table},
};

pub struct Client {
    pub(super) connection: Connection,
    pub(super) channel: Channel,
    pub(super) pool: Pool,
}

#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Depth {
    /// The messages that wait. Those in a consumer's hands do not count.
    pub messages: u32,
    pub consumers: u32,
}

/// A private queue that lasts as long as the connection.
pub struct Inbox {
    pub(super) queue: ShortString,
    consumer: Consumer,
}

impl Inbox {
    pub async fn next(&mut self) -> Result<Message, BrokerError> {
        session::next(&mut self.consumer).await
    }
}

impl Client {
    pub async fn connect(
        address: &Address,
        pool: &Pool,
        purpose: &str,
    ) -> Result<Self, BrokerError> {
        let connection = address.connect(purpose).await?;
        let channel = with_timeout(confirming_channel(&connection)).await?;
        Ok(Self { connection, channel, pool: pool.clone() })
    }

    pub async fn declare(&self) -> Result<(), BrokerError> {
        with_timeout(topology::declare(&self.channel, &self.pool)).await
    }

    pub async fn depth(&self, queue: &str) -> Result<Depth, BrokerError> {
        with_timeout(async {
            topology::depth(&self.connection.create_channel().await?, queue).await
        })
        .await
    }

    /// Fails if the pool has live workers on another state directory than `identity`.
    pub async fn check_claim(&self, identity: &str) -> Result<(), BrokerError> {
        with_timeout(claim::check(&self.connection, &self.pool, identity)).await
    }

    /// A reply goes to `reply_to`, with the job's id as its correlation id.
    pub async fn submit(
        &self,
        job_id: &str,
        body: &[u8],
        reply_to: Option<&Inbox>,
    ) -> Result<(), BrokerError> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let mut properties = json_properties()
            .with_timestamp(now.as_secs())
            .with_headers(table([number(PUBLISHED_MS, now.as_millis() as i64)]));
        if let Some(inbox) = reply_to {
            properties =
                properties.with_reply_to(inbox.queue.clone()).with_correlation_id(job_id.into());
        }
        with_timeout(
            Outgoing::to_queue(&self.pool.jobs_queue(), body, properties).send(&self.channel),
        )
        .await
    }

    pub async fn control(
        &self,
        request: &Control,
        reply_to: Option<&Inbox>,
    ) -> Result<(), BrokerError> {
        let (body, mut properties) = (request.to_json(), json_properties());
        if let Some(inbox) = reply_to {
            properties = properties
                .with_reply_to(inbox.queue.clone())
                .with_correlation_id(request.job_id().into());
        }
        with_timeout(
            Outgoing::to_queue(&self.pool.control_queue(), &body, properties).send(&self.channel),
        )
        .await
    }

    pub async fn probe_publishing(&self) -> Result<(), BrokerError> {
        with_timeout(Outgoing::to_nowhere().send(&self.channel)).await
    }

    pub async fn inbox(&self) -> Result<Inbox, BrokerError> {
        with_timeout(async {
            let private =
                QueueDeclareOptions { exclusive: true, auto_delete: true, ..Default::default() };
            let queue = self
                .channel
                .queue_declare("".into(), private, FieldTable::default())
                .await?
                .name()
                .clone();
            let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
            let consumer = self
                .channel
                .basic_consume(queue.clone(), "".into(), options, FieldTable::default())
                .await?;
            Ok(Inbox { queue, consumer })
        })
        .await
    }

    /// Also sends the events that match a routing key to `inbox`. A refusal leaves the client usable.
    pub async fn subscribe(&self, inbox: &Inbox, pattern: &str) -> Result<(), BrokerError> {
        with_timeout(async {
            let (channel, options) =
                (self.connection.create_channel().await?, QueueBindOptions::default());
            Ok(channel
                .queue_bind(
                    inbox.queue.clone(),
                    EVENTS_EXCHANGE.into(),
                    pattern.into(),
                    options,
                    FieldTable::default(),
                )
                .await?)
        })
        .await
    }

    pub async fn close(self) {
        address::close(&self.connection).await;
    }
}

fn json_properties() -> BasicProperties {
    BasicProperties::default().with_content_type("application/json".into())
}
