//! Reads the control queue, and tells the core how far it has got.
//!
//! One worker of a pool reads it, and the others stand by. So the messages take effect in their
//! order, and when the reader finds the queue empty, no renewal lies unread in another's hands.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::{
    Broker, BrokerError,
    session::{self, Queue, Session},
};
use crate::{backoff::Backoff, sandbox::Hearing, schedule::Core};

/// Releases are acknowledged only after their removals, and must not hold up a renewal.
const PREFETCH: u16 = 1000;
const STANDBY_POLL: Duration = Duration::from_millis(250);
const RIVAL_POLL: Duration = Duration::from_secs(2);
/// The time that a message gets to travel from the queue to our channel, inside the broker.
const IN_TRANSIT: Duration = Duration::from_millis(20);
/// After an outage or an alarm, producers get this long to come back and renew. A worker that
/// begins to read cannot know whether there has just been one.
const RETURN_TIME: Duration = Duration::from_secs(5);

pub(super) struct ControlReader<'a> {
    broker: &'a Broker,
    core: &'a Arc<Core>,
    /// This is set off once the messages that were queued beforehand are read.
    caught_up: &'a CancellationToken,
    producers_back_at: Instant,
}

impl<'a> ControlReader<'a> {
    pub fn new(broker: &'a Broker, core: &'a Arc<Core>, caught_up: &'a CancellationToken) -> Self {
        Self { broker, core, caught_up, producers_back_at: Instant::now() }
    }

    pub async fn run(mut self, session: &Session) -> Result<Infallible, BrokerError> {
        let mut backoff = Backoff::new();
        loop {
            self.core.hear(Hearing::Elsewhere);
            let queue = session.queue(self.broker.publisher.pool.control_queue(), PREFETCH).await?;
            self.stand_by(&queue).await?;
            self.read(&queue).await?;
            queue.close().await?;
            backoff.pause().await;
        }
    }

    /// Returns once the queue has no reader.
    async fn stand_by(&self, queue: &Queue) -> Result<(), BrokerError> {
        loop {
            let depth = queue.depth().await?;
            if depth.consumers == 0 {
                return Ok(());
            } else if depth.messages == 0 {
                self.caught_up.cancel();
            }
            sleep(STANDBY_POLL).await;
        }
    }

    /// Returns if another worker reads too.
    async fn read(&mut self, queue: &Queue) -> Result<(), BrokerError> {
        let (broker, core) = (self.broker, self.core);
        let (mut consumer, mut look_at) = (queue.subscribe().await?, Instant::now());
        self.producers_back_at = Instant::now() + RETURN_TIME;
        loop {
            let is_lease_due = tokio::select! {
                biased;
                () = sleep_until(look_at) => false,
                () = core.wants_hearing() => true,
                message = session::next(&mut consumer) => {
                    core.take_control(broker.deliver(message?)).await;
                    continue;
                }
            };
            let (asked_at, mut depth) = (core.now(), queue.depth().await?);
            let wants_all = depth.messages == 0 && (is_lease_due || !self.caught_up.is_cancelled());
            if wants_all {
                sleep(IN_TRANSIT).await;
                depth = queue.depth().await?;
            }
            if depth.consumers > 1 {
                return Ok(());
            }
            // The answer has come behind every message that the broker had sent by then.
            let arrived: Vec<_> =
                (0..PREFETCH).map_while(|_| session::next(&mut consumer).now_or_never()).collect();
            for message in arrived {
                core.take_control(broker.deliver(message?)).await;
            }
            if wants_all && depth.messages == 0 {
                self.caught_up.cancel();
                if is_lease_due && self.could_producers_publish().await {
                    core.hear(Hearing::Until(asked_at));
                }
            }
            look_at = Instant::now()
                + if self.caught_up.is_cancelled() { RIVAL_POLL } else { IN_TRANSIT };
        }
    }

    async fn could_producers_publish(&mut self) -> bool {
        if self.broker.publisher.meets_alarm().await {
            self.core.hear(Hearing::AwaySince(self.core.now()));
            self.producers_back_at = Instant::now() + RETURN_TIME;
        }
        Instant::now() >= self.producers_back_at
    }
}
