//! The broker as a caller's way to a pool. It connects again when it has to.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
};

use async_trait::async_trait;
use lapin::BasicProperties;
use longshore_messages::{Answer, Call, Pool};
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use super::{Address, BrokerError, Client, outgoing::send_lightly};
use crate::call::Line;

type Askers = Arc<Mutex<HashMap<String, oneshot::Sender<Answer>>>>;

pub struct Calling {
    address: Address,
    pool: Pool,
    connected: tokio::sync::Mutex<Connected>,
    askers: Askers,
}

struct Connected {
    client: Client,
    /// Without confirms.
    channel: lapin::Channel,
    properties: BasicProperties,
    reading: AbortOnDropHandle<()>,
}

impl Calling {
    /// Fails if the broker cannot be reached now, or has no such pool.
    pub async fn connect(address: Address, pool: &Pool) -> Result<Self, BrokerError> {
        let askers = Askers::default();
        let connected = Connected::to(&address, pool, askers.clone()).await?;
        if let Err(missing @ BrokerError::NoQueue(_)) =
            connected.client.depth(&pool.jobs_queue()).await
        {
            return Err(missing);
        }
        Ok(Self { address, pool: pool.clone(), connected: connected.into(), askers })
    }

    /// It is false if this user may not look.
    pub async fn lacks_workers(&self) -> bool {
        let depth = self.connected.lock().await.client.depth(&self.pool.calls_queue()).await;
        matches!(depth, Err(BrokerError::NoQueue(_)))
    }

    pub async fn close(self) {
        self.connected.into_inner().client.close().await;
    }

    async fn publish(&self, call: &Call, correlation_id: &str) -> Result<(), BrokerError> {
        let mut connected = self.connected.lock().await;
        if connected.reading.is_finished() || !connected.channel.status().connected() {
            *connected = Connected::to(&self.address, &self.pool, self.askers.clone()).await?;
        }
        let properties = connected.properties.clone().with_correlation_id(correlation_id.into());
        let queue =
            if call.upload.is_some() { self.pool.uploads_queue() } else { self.pool.calls_queue() };
        send_lightly(&connected.channel, &queue, &call.to_bytes(), properties).await
    }
}

impl Connected {
    async fn to(address: &Address, pool: &Pool, askers: Askers) -> Result<Self, BrokerError> {
        let client = Client::connect(address, pool, "calls").await?;
        let (mut inbox, channel) =
            (client.inbox().await?, client.connection.create_channel().await?);
        let properties = BasicProperties::default().with_reply_to(inbox.queue.clone());
        let reading = tokio::spawn(async move {
            while let Ok(message) = inbox.next().await {
                let asker = message.correlation_id().and_then(|id| {
                    askers.lock().unwrap_or_else(PoisonError::into_inner).remove(id)
                });
                if let (Some(asker), Ok(answer)) = (asker, Answer::parse(message.body())) {
                    let _ = asker.send(answer);
                }
            }
        });
        Ok(Self { client, channel, properties, reading: AbortOnDropHandle::new(reading) })
    }
}

#[async_trait]
impl Line for Calling {
    async fn send(&self, call: &Call) -> Answer {
        let (id, (asker, answer)) = (uuid::Uuid::new_v4().to_string(), oneshot::channel());
        {
            let mut askers = self.askers.lock().unwrap_or_else(PoisonError::into_inner);
            askers.retain(|_, asker| !asker.is_closed());
            askers.insert(id.clone(), asker);
        }
        let _ = self.publish(call, &id).await;
        let Ok(answer) = answer.await else { return std::future::pending().await };
        answer
    }
}
