//! A worker's publishing: a pool of confirm channels on a connection of its own, because the
//! broker ignores the acks of a connection that it has blocked for publishing.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use async_trait::async_trait;
use deadpool::managed::{self, Metrics, PoolError, RecycleError, RecycleResult};
use lapin::{BasicProperties, Channel, Connection, types::AMQPValue};
use longshore_messages::{Event, Pool};

use super::{
    Address, BrokerError, Message,
    address::{self, CALL_TIMEOUT, with_timeout},
    message::REPEATED,
    outgoing::{Outgoing, confirming_channel, event_properties, send_lightly},
    topology::{self, Argument},
};
use crate::{
    backoff::Backoff,
    outlet::{Novelty, Outlet, Sender},
};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);
/// The broker says within this time that it has blocked a publisher.
const PROBE_TIMEOUT: Duration = Duration::from_millis(500);
/// By then the caller has asked again.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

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
    pub(super) pool: Pool,
    channels: managed::Pool<Connector>,
    /// All answers to calls share this one.
    for_answers: tokio::sync::Mutex<Option<Channel>>,
    /// Each clone is a message that must go out, and has failed to so far.
    stuck: Arc<()>,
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
        Ok(Self { pool, channels, for_answers: Default::default(), stuck: Arc::default() })
    }

    /// Connects ahead of need, so that the first job does not wait for it.
    pub async fn warm_up(&self) {
        let _ = tokio::time::timeout(CALL_TIMEOUT, self.channels.get()).await;
    }

    /// Whether the broker has an alarm, or keeps refusing something that must go out.
    pub fn is_stuck(&self) -> bool {
        self.is_blocked() || Arc::strong_count(&self.stuck) > 1
    }

    fn is_blocked(&self) -> bool {
        self.channels.manager().current().is_some_and(|connection| connection.status().blocked())
    }

    /// Whether the broker keeps producers from publishing. It tells only a connection that has tried.
    pub(super) async fn meets_alarm(&self) -> bool {
        if !self.is_blocked() {
            let _ = tokio::time::timeout(PROBE_TIMEOUT, self.send(&Outgoing::to_nowhere())).await;
        }
        self.is_blocked()
    }

    /// Returns once the queue holds a copy.
    pub(super) async fn copy(&self, message: &Message, queue: &str, headers: Vec<Argument>) {
        let outgoing =
            Outgoing::to_queue(queue, message.body(), message.properties_for_copy(headers));
        self.insist(&outgoing, |_, _| true).await;
    }

    pub async fn close(&self) {
        if let Some(connection) = self.channels.manager().current() {
            // Everything that matters here has been confirmed, so this need not wait long.
            let _ = tokio::time::timeout(Duration::from_secs(1), address::close(&connection)).await;
        }
    }

    async fn channel_for_answers(&self) -> Result<Channel, BrokerError> {
        let mut known = self.for_answers.lock().await;
        match known.as_ref().filter(|channel| channel.status().connected()) {
            Some(channel) => Ok(channel.clone()),
            None => Ok(known
                .insert(self.channels.manager().connect().await?.create_channel().await?)
                .clone()),
        }
    }

    /// Sends again for as long as `goes_on` says so, given the error and the number of tries so far.
    async fn insist(&self, outgoing: &Outgoing<'_>, goes_on: fn(&BrokerError, u32) -> bool) {
        let (mut backoff, mut stuck) = (Backoff::new(), None);
        for tries in 1.. {
            match self.send(outgoing).await {
                Ok(()) => return,
                Err(error) if !goes_on(&error, tries) => {
                    return tracing::debug!(%error, "an event did not reach every subscriber");
                }
                Err(error) => {
                    stuck.get_or_insert_with(|| Arc::clone(&self.stuck));
                    tracing::warn!(%error, "cannot publish; trying again");
                    self.redeclare_after(&error).await;
                }
            }
            backoff.pause().await;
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

#[async_trait]
impl Outlet for Publisher {
    fn progress_interval(&self) -> Duration {
        PROGRESS_INTERVAL
    }

    async fn announce(&self, event: &Event, body: &[u8]) {
        if event.kind().is_terminal() || !self.is_blocked() {
            self.insist(&Outgoing::to_subscribers(event, body), is_our_own_fault).await;
        }
    }

    async fn reply(&self, sender: &Sender, event: &Event, body: &[u8], novelty: Novelty) {
        let Some(queue) = &sender.reply_to else { return };
        let properties =
            sender.correlation_id.iter().fold(event_properties(event), |properties, id| {
                properties.with_correlation_id(id.as_str().into())
            });
        let repeated =
            (novelty == Novelty::Repeated).then_some((REPEATED, AMQPValue::Boolean(true)));
        let properties = properties.with_headers(topology::table(repeated));
        self.insist(&Outgoing::reply(queue, body, properties), is_our_own_fault).await;
    }

    async fn answer(&self, sender: &Sender, body: &[u8]) {
        let Some(queue) = sender.reply_to.as_ref().filter(|_| !self.is_blocked()) else { return };
        let properties = BasicProperties::default()
            .with_correlation_id(sender.correlation_id.as_deref().unwrap_or_default().into());
        let sending = async {
            send_lightly(&self.channel_for_answers().await?, queue, body, properties).await
        };
        let _ = tokio::time::timeout(ANSWER_TIMEOUT, sending).await;
    }

    async fn store(&self, event: &Event, body: &[u8]) {
        let outgoing =
            Outgoing::to_queue(&self.pool.results_queue(), body, event_properties(event));
        self.insist(&outgoing, |_, _| true).await;
    }
}

/// A subscriber's full or unreachable queue must not hold up the pool.
fn is_our_own_fault(error: &BrokerError, tries: u32) -> bool {
    matches!((error, tries), (BrokerError::Unreachable { .. }, _) | (BrokerError::Protocol(_), 1))
}
