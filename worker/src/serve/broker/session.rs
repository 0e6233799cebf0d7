//! A worker's consuming connection. Whatever goes wrong ends it, and the worker opens another:
//! lapin's own recovery does not revive a channel that the broker has closed.

use std::time::Duration;

use futures_util::StreamExt;
use lapin::{
    Channel, Connection, Consumer,
    options::{BasicCancelOptions, BasicConsumeOptions, BasicGetOptions, BasicQosOptions},
    types::FieldTable,
};
use longshore_messages::Pool;

use super::{
    Address, BrokerError, Depth, Message,
    address::{self, with_timeout},
    claim, topology,
};

/// Declaring quorum queues on a busy cluster takes a while.
const OPENING_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Session {
    connection: Connection,
    claim: Consumer,
}

/// A queue, and the channel on which it is read.
#[derive(Clone)]
pub(super) struct Queue {
    name: String,
    channel: Channel,
}

impl Session {
    /// Declares the pool and claims it for the state directory `identity`.
    pub async fn open(
        address: &Address,
        pool: &Pool,
        worker: &str,
        identity: &str,
    ) -> Result<Self, BrokerError> {
        let connection = address.connect(&format!("{worker} consumer")).await?;
        let opening = async move {
            let claim = claim::acquire(&connection, pool, identity).await?;
            topology::declare(&connection.create_channel().await?, pool).await?;
            Ok(Self { connection, claim })
        };
        tokio::time::timeout(OPENING_TIMEOUT, opening).await.unwrap_or(Err(BrokerError::TimedOut))
    }

    pub async fn queue(&self, name: String, prefetch: u16) -> Result<Queue, BrokerError> {
        with_timeout(async {
            let channel = self.connection.create_channel().await?;
            channel.basic_qos(prefetch, BasicQosOptions::default()).await?;
            Ok(Queue { name, channel })
        })
        .await
    }

    /// Returns once the connection or the claim is lost.
    pub async fn lost(&self) -> BrokerError {
        next(&mut self.claim.clone()).await.err().unwrap_or(BrokerError::Unsubscribed)
    }

    /// The broker takes back whatever is not acknowledged.
    pub async fn close(self) {
        address::close(&self.connection).await;
    }
}

impl Queue {
    /// The first message, whatever the prefetch allows. If it is requeued, it is the first again.
    pub async fn get(&self) -> Result<Option<Message>, BrokerError> {
        let getting = self.channel.basic_get(self.name.as_str().into(), BasicGetOptions::default());
        with_timeout(async { Ok(getting.await?.map(|got| Message(got.delivery))) }).await
    }

    pub async fn declare_for_calls(&self) -> Result<(), BrokerError> {
        with_timeout(topology::declare_calls_queue(&self.channel, &self.name)).await
    }

    pub async fn depth(&self) -> Result<Depth, BrokerError> {
        with_timeout(topology::depth(&self.channel, &self.name)).await
    }

    pub async fn subscribe(&self) -> Result<Consumer, BrokerError> {
        let (name, options) = (self.name.as_str().into(), BasicConsumeOptions::default());
        with_timeout(async {
            Ok(self.channel.basic_consume(name, "".into(), options, FieldTable::default()).await?)
        })
        .await
    }

    /// The messages that are in hand can still be acknowledged.
    pub async fn unsubscribe(&self, mut consumer: Consumer) -> Result<(), BrokerError> {
        with_timeout(async {
            self.channel.basic_cancel(consumer.tag(), BasicCancelOptions::default()).await?;
            while let Some(on_its_way) = consumer.next().await {
                Message(on_its_way?).requeue().await;
            }
            Ok(())
        })
        .await
    }

    /// Ends the subscription and gives back all that is in hand, as one step.
    pub async fn close(self) -> Result<(), BrokerError> {
        with_timeout(async { Ok(self.channel.close(200, "done".into()).await?) }).await
    }
}

/// When the broker cancels a consumer, its stream ends without an error.
pub(super) async fn next(consumer: &mut Consumer) -> Result<Message, BrokerError> {
    Ok(Message(consumer.next().await.ok_or(BrokerError::Unsubscribed)??))
}
