//! A plain, blocking AMQP client.

use std::sync::LazyLock;

use lapin::{
    BasicProperties, Channel, Connection, ConnectionProperties,
    message::Delivery,
    options::{BasicGetOptions, QueueDeclareOptions},
    types::FieldTable,
};
use tokio::runtime::Runtime;

pub(crate) static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

pub struct Amqp {
    connection: Connection,
    channel: Channel,
}

impl Amqp {
    pub fn connect(url: &str) -> lapin::Result<Self> {
        RUNTIME.block_on(async {
            let connection = Connection::connect(url, ConnectionProperties::default()).await?;
            let channel = connection.create_channel().await?;
            channel.confirm_select(Default::default()).await?;
            Ok(Self { connection, channel })
        })
    }

    /// Whether the broker confirmed it.
    pub fn publish(&self, queue: &str, body: &[u8], properties: BasicProperties) -> bool {
        RUNTIME.block_on(async {
            let properties = properties.with_delivery_mode(2);
            let sent = self
                .channel
                .basic_publish("".into(), queue.into(), Default::default(), body, properties)
                .await;
            let Ok(confirm) = sent else { return false };
            confirm.await.is_ok_and(|confirmation| confirmation.is_ack())
        })
    }

    /// Publishes without waiting for each confirm.
    pub fn flood(&self, queue: &str, bodies: impl Iterator<Item = String>) {
        RUNTIME.block_on(async {
            for body in bodies {
                self.channel
                    .basic_publish(
                        "".into(),
                        queue.into(),
                        Default::default(),
                        body.as_bytes(),
                        Default::default(),
                    )
                    .await
                    .unwrap();
            }
            self.channel.wait_for_confirms().await.unwrap();
        });
    }

    /// Leaves it unacknowledged, for as long as this connection lasts.
    pub fn borrow(&self, queue: &str) -> lapin::Result<Option<Delivery>> {
        let got =
            RUNTIME.block_on(self.channel.basic_get(queue.into(), BasicGetOptions::default()))?;
        Ok(got.map(|got| got.delivery))
    }

    pub fn take(&self, queue: &str) -> Option<Delivery> {
        let got = RUNTIME
            .block_on(self.channel.basic_get(queue.into(), BasicGetOptions { no_ack: true }));
        got.unwrap().map(|got| got.delivery)
    }

    /// Its waiting messages and its consumers; `None` if there is no such queue.
    pub fn depth(&self, queue: &str) -> Option<(u32, u32)> {
        RUNTIME.block_on(async {
            let passive = QueueDeclareOptions { passive: true, ..Default::default() };
            let found = self
                .connection
                .create_channel()
                .await
                .ok()?
                .queue_declare(queue.into(), passive, FieldTable::default())
                .await
                .ok()?;
            Some((found.message_count(), found.consumer_count()))
        })
    }

    /// A queue that lasts as long as this connection, with the events that match `pattern`.
    pub fn private_queue(&self, pattern: Option<&str>, arguments: FieldTable) -> String {
        RUNTIME.block_on(async {
            let private = QueueDeclareOptions { exclusive: true, ..Default::default() };
            let queue = self
                .channel
                .queue_declare("".into(), private, arguments)
                .await
                .unwrap()
                .name()
                .clone();
            if let Some(pattern) = pattern {
                let binding = self.channel.queue_bind(
                    queue.clone(),
                    "longshore.events".into(),
                    pattern.into(),
                    Default::default(),
                    FieldTable::default(),
                );
                binding.await.unwrap();
            }
            queue.to_string()
        })
    }

    pub fn delete(&self, queue: &str) {
        let _ = RUNTIME.block_on(self.channel.queue_delete(queue.into(), Default::default()));
    }
}
