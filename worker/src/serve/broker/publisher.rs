//! A worker's publishing: a pool of confirm channels on a connection of its own, because the
//! broker ignores the acks of a connection that it has blocked for publishing.

use std::{
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use deadpool::managed::{self, Metrics, PoolError, RecycleError, RecycleResult};
use lapin::{Channel, Connection, types::AMQPValue};
use longshore_messages::{ErrorInfo, Event, Pool};

use super::{
    Address, BrokerError, Delay, Delivery, Sender,
    address::{self, CALL_TIMEOUT, with_timeout},
    dead,
    delivery::REPEATED,
    outgoing::{Outgoing, confirming_channel, event_properties},
    topology,
};
use crate::backoff::Backoff;

struct Connector {
    address: Address,
    name: String,
    connecting: tokio::sync::Mutex<()>,
    connection: Mutex<Option<Arc<Connection>>>,
}

impl Connector {
    fn current(&self) -> Option<Arc<Connection>> {
        let connection = self.connection.lock().unwrap_or_else(PoisonError::into_inner);
        connection.clone().filter(|connection| connection.status().connected())
    }

    async fn connect(&self) -> Result<Arc<Connection>, BrokerError> {
        let _alone = self.connecting.lock().await;
        if let Some(connection) = self.current() {
            return Ok(connection);
        }
        let connection = Arc::new(self.address.connect(&self.name).await?);
        *self.connection.lock().unwrap_or_else(PoisonError::into_inner) =
            Some(Arc::clone(&connection));
        Ok(connection)
    }
}

struct Pooled {
    channel: Channel,
    /// This stays set if a publish was abandoned. Its answer could be taken for the next one's.
    awaits_confirm: bool,
}

impl managed::Manager for Connector {
    type Type = Pooled;
    type Error = BrokerError;

    async fn create(&self) -> Result<Pooled, BrokerError> {
        Ok(Pooled {
            channel: confirming_channel(&*self.connect().await?).await?,
            awaits_confirm: false,
        })
    }

    async fn recycle(&self, pooled: &mut Pooled, _: &Metrics) -> RecycleResult<BrokerError> {
        let is_usable = pooled.channel.status().connected() && !pooled.awaits_confirm;
        if is_usable { Ok(()) } else { Err(RecycleError::message("closed or in doubt")) }
    }
}

pub struct Publisher {
    pool: Pool,
    channels: managed::Pool<Connector>,
    /// How many messages that must go out have failed to so far.
    stuck: AtomicUsize,
}

impl Publisher {
    /// Connects when it is first used. Each of the `slots` publishes two messages at a time.
    pub fn new(
        address: Address,
        pool: Pool,
        worker: &str,
        slots: usize,
    ) -> Result<Self, managed::BuildError> {
        let name = format!("{worker} publisher");
        let connector = Connector {
            address,
            name,
            connecting: tokio::sync::Mutex::default(),
            connection: Mutex::default(),
        };
        let channels = managed::Pool::builder(connector).max_size(2 * slots).build()?;
        Ok(Self { pool, channels, stuck: AtomicUsize::new(0) })
    }

    /// Connects ahead of need, so that the first job does not wait for it.
    pub async fn warm_up(&self) {
        let _ = tokio::time::timeout(CALL_TIMEOUT, self.channels.get()).await;
    }

    /// Whether the broker has an alarm, or keeps refusing something that must go out.
    pub fn is_stuck(&self) -> bool {
        self.is_blocked() || self.stuck.load(Relaxed) > 0
    }

    fn is_blocked(&self) -> bool {
        self.channels.manager().current().is_some_and(|connection| connection.status().blocked())
    }

    /// Publishes an event that is not terminal. It may be lost.
    pub async fn publish_notice(&self, event: &Event) {
        if !self.is_blocked() {
            self.send_best_effort(&Outgoing::to_subscribers(event, &event.to_json())).await;
        }
    }

    /// Returns once the results queue holds the terminal event, whose bytes are `body`.
    pub async fn publish_terminal(
        &self,
        sender: &Sender,
        event: &Event,
        body: &[u8],
        is_repeated: bool,
    ) {
        self.send_until_confirmed(&Outgoing::to_queue(
            &self.pool.results_queue(),
            body,
            event_properties(event),
        ))
        .await;
        let for_subscribers = Outgoing::to_subscribers(event, body);
        let reply = self.reply(sender, event, body, is_repeated);
        tokio::join!(reply, self.send_best_effort(&for_subscribers));
    }

    /// Publishes an event to its sender's own queue, if there is one. It may be lost.
    pub async fn reply(&self, sender: &Sender, event: &Event, body: &[u8], is_repeated: bool) {
        let Some(queue) = &sender.reply_to else { return };
        let properties =
            sender.correlation_id.iter().fold(event_properties(event), |properties, id| {
                properties.with_correlation_id(id.as_str().into())
            });
        let repeated = is_repeated.then_some((REPEATED, AMQPValue::Boolean(true)));
        let properties = properties.with_headers(topology::table(repeated));
        self.send_best_effort(&Outgoing::reply(queue, body, properties)).await;
    }

    /// Returns once the dead-letter queue holds a copy.
    pub async fn dead_letter(&self, delivery: &Delivery, job_id: &str, error: &ErrorInfo) {
        let properties = delivery.properties_for_copy(dead::headers(job_id, error));
        self.send_until_confirmed(&Outgoing::to_queue(
            &self.pool.dead_queue(),
            delivery.body(),
            properties,
        ))
        .await;
    }

    /// Returns once a delay queue holds a copy.
    pub async fn postpone(&self, delivery: &Delivery, delay: Delay) {
        self.copy(delivery, &delay.queue(&self.pool)).await;
    }

    /// Returns once the queue of jobs that wait for a place holds a copy.
    pub async fn park(&self, delivery: &Delivery) {
        self.copy(delivery, &topology::parking_queue(&self.pool)).await;
    }

    async fn copy(&self, delivery: &Delivery, queue: &str) {
        let properties = delivery.properties_for_copy(Vec::new());
        self.send_until_confirmed(&Outgoing::to_queue(queue, delivery.body(), properties)).await;
    }

    pub async fn close(&self) {
        if let Some(connection) = self.channels.manager().current() {
            // Everything that matters here has been confirmed, so this need not wait long.
            let _ = tokio::time::timeout(Duration::from_secs(1), address::close(&connection)).await;
        }
    }

    async fn send_until_confirmed(&self, outgoing: &Outgoing<'_>) {
        let Err(mut error) = self.send(outgoing).await else { return };
        self.stuck.fetch_add(1, Relaxed);
        let mut backoff = Backoff::new();
        loop {
            tracing::warn!(%error, "cannot publish; trying again");
            self.redeclare_after(&error).await;
            backoff.pause().await;
            match self.send(outgoing).await {
                Ok(()) => break,
                Err(again) => error = again,
            }
        }
        self.stuck.fetch_sub(1, Relaxed);
    }

    /// A subscriber's full or unreachable queue must not hold up the pool, so this tries again
    /// only after a fault of our own connection.
    async fn send_best_effort(&self, outgoing: &Outgoing<'_>) {
        let mut sent = self.send(outgoing).await;
        if let Err(error @ BrokerError::Protocol(_)) = &sent {
            self.redeclare_after(error).await;
            sent = self.send(outgoing).await;
        }
        if let Err(error) = sent {
            tracing::debug!(%error, "an event did not reach every subscriber");
        }
    }

    /// Declares again what someone may have deleted.
    async fn redeclare_after(&self, error: &BrokerError) {
        if matches!(error, BrokerError::NoQueue(_) | BrokerError::Protocol(_))
            && let Some(connection) = self.channels.manager().current()
            && let Err(error) = with_timeout(async {
                topology::declare(&connection.create_channel().await?, &self.pool).await
            })
            .await
        {
            tracing::warn!(%error, "cannot declare the pool's queues");
        }
    }

    async fn send(&self, outgoing: &Outgoing<'_>) -> Result<(), BrokerError> {
        let sending = async {
            let mut pooled = self.channels.get().await.map_err(|error| match error {
                PoolError::Backend(error) => error,
                _ => BrokerError::TimedOut,
            })?;
            pooled.awaits_confirm = true;
            let sent = outgoing.send(&pooled.channel).await;
            pooled.awaits_confirm = false;
            sent
        };
        // During an alarm the message is merely waiting; sending it again would only repeat it.
        let silence = async {
            let mut quiet_seconds = 0;
            while quiet_seconds < CALL_TIMEOUT.as_secs() {
                tokio::time::sleep(Duration::from_secs(1)).await;
                quiet_seconds = if self.is_blocked() { 0 } else { quiet_seconds + 1 };
            }
        };
        tokio::select! {
            sent = sending => sent,
            () = silence => Err(BrokerError::TimedOut),
        }
    }
}
