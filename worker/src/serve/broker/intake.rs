//! The broker as the core's intake. It stays connected, and takes jobs as the core demands them.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use longshore_messages::ErrorInfo;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};
use tokio_util::sync::CancellationToken;

use super::{
    Address, BrokerError, Message, Publisher, calls,
    control::ControlReader,
    dead,
    session::{self, Queue, Session},
    topology,
};
use crate::{
    backoff::Backoff,
    outlet::Sender,
    sandbox::Hearing,
    schedule::{Core, Delivery, Demand, Intake, Parking, Settlement},
};

/// While waiting jobs use up the prefetch, an empty queue is asked again after this long.
const FETCH_PAUSE: Duration = Duration::from_millis(50);

pub struct Broker {
    address: Address,
    pub(super) publisher: Arc<Publisher>,
    worker: String,
    /// That of the state directory, for which the pool is claimed.
    identity: String,
    /// It is there while the worker is connected.
    parking: watch::Sender<Option<Queue>>,
    is_consuming: AtomicBool,
}

impl Broker {
    pub fn new(
        address: Address,
        publisher: Arc<Publisher>,
        worker: String,
        identity: String,
    ) -> Self {
        Self {
            address,
            publisher,
            worker,
            identity,
            parking: watch::Sender::default(),
            is_consuming: false.into(),
        }
    }

    pub fn is_connected(&self) -> bool {
        self.parking.borrow().is_some()
    }

    pub fn is_consuming(&self) -> bool {
        self.is_consuming.load(Relaxed)
    }

    pub fn is_stuck(&self) -> bool {
        self.publisher.is_stuck()
    }

    pub(super) fn deliver(&self, message: Message) -> Box<dyn Delivery> {
        Box::new(Held { message, publisher: Arc::clone(&self.publisher) })
    }

    async fn serve(&self, core: &Arc<Core>, session: &Session) -> Result<Infallible, BrokerError> {
        tracing::info!("connected to the broker");
        let (mut parking, pool) = (self.parking.subscribe(), &self.publisher.pool);
        self.parking.send_replace(Some(session.queue(topology::parking_queue(pool), 1).await?));
        self.publisher.warm_up().await;
        let caught_up = CancellationToken::new();
        let reading_jobs = async {
            // Cancels come first, or a job could finish before we see the one that waited beside it.
            caught_up.cancelled().await;
            self.read_jobs(
                core,
                session.queue(pool.jobs_queue(), core.context().rules.slots).await?,
            )
            .await
        };
        tokio::select! {
            ended = ControlReader::new(self, core, &caught_up).run(session) => ended,
            ended = reading_jobs => ended,
            ended = calls::read(self, core, session) => ended,
            error = session.lost() => Err(error),
            _ = parking.wait_for(Option::is_none) => Err(BrokerError::Unsubscribed),
        }
    }

    async fn read_jobs(&self, core: &Arc<Core>, queue: Queue) -> Result<Infallible, BrokerError> {
        loop {
            core.demand_other_than(Demand::None).await;
            let (mut consumer, mut fetch_at) = (queue.subscribe().await?, Instant::now());
            self.is_consuming.store(true, Relaxed);
            while let demand @ (Demand::Usual | Demand::More) = core.demand() {
                let message = tokio::select! {
                    biased;
                    () = core.demand_other_than(demand) => continue,
                    message = session::next(&mut consumer) => Some(message?),
                    () = sleep_until(fetch_at), if demand == Demand::More => queue.get().await?,
                };
                match message {
                    Some(message) => core.take_job(self.deliver(message)),
                    None => fetch_at = Instant::now() + FETCH_PAUSE,
                }
            }
            self.is_consuming.store(false, Relaxed);
            queue.unsubscribe(consumer).await?;
        }
    }
}

#[async_trait]
impl Intake for Broker {
    /// Fails only if the first connection finds that another host has the pool.
    async fn feed(&self, core: &Arc<Core>, is_done: &CancellationToken) -> Result<(), String> {
        let (mut backoff, mut has_worked) = (Backoff::new(), false);
        loop {
            let opening =
                Session::open(&self.address, &self.publisher.pool, &self.worker, &self.identity);
            match is_done.run_until_cancelled(opening).await {
                None => return Ok(()),
                Some(Err(error @ BrokerError::PoolTaken(_))) if !has_worked => {
                    return Err(error.to_string());
                }
                Some(Err(error)) => tracing::error!(%error, "waiting for the broker"),
                Some(Ok(session)) => {
                    (backoff, has_worked) = (Backoff::new(), true);
                    let ended = is_done.run_until_cancelled(self.serve(core, &session)).await;
                    self.parking.send_replace(None);
                    self.is_consuming.store(false, Relaxed);
                    session.close().await;
                    if let Some(Err(error)) = ended {
                        tracing::warn!(%error, "connecting to the broker again");
                    }
                }
            }
            core.hear(Hearing::AwaySince(core.now()));
            is_done.run_until_cancelled(backoff.pause()).await;
        }
    }

    async fn first_parked(&self) -> Parking {
        let Some(queue) = self.parking.borrow().clone() else { return Parking::OutOfReach };
        match queue.get().await {
            Ok(first) => {
                first.map_or(Parking::Empty, |message| Parking::First(self.deliver(message)))
            }
            Err(error) => {
                // The next session declares the queue again, and gives back a message that came too late.
                tracing::warn!(%error, "cannot read the jobs that wait for a place");
                self.parking.send_replace(None);
                Parking::OutOfReach
            }
        }
    }
}

struct Held {
    message: Message,
    publisher: Arc<Publisher>,
}

#[async_trait]
impl Delivery for Held {
    fn body(&self) -> &[u8] {
        self.message.body()
    }

    fn sender(&self) -> Sender {
        self.message.sender()
    }

    fn age(&self) -> Option<Duration> {
        self.message.age()
    }

    fn is_redelivered(&self) -> bool {
        self.message.is_redelivered()
    }

    fn is_ours(&self) -> bool {
        self.message.is_ours()
    }

    async fn keep_as_dead(&self, job_id: &str, error: &ErrorInfo) {
        self.publisher
            .copy(&self.message, &self.publisher.pool.dead_queue(), dead::headers(job_id, error))
            .await;
    }

    async fn settle(&self, settlement: Settlement) {
        let Self { message, publisher } = self;
        let queue = match settlement {
            Settlement::Done => return message.ack().await,
            Settlement::Requeue => return message.requeue().await,
            Settlement::Postpone(delay) => topology::delay_queue(&publisher.pool, delay),
            Settlement::Park => topology::parking_queue(&publisher.pool),
        };
        publisher.copy(message, &queue, Vec::new()).await;
        message.ack().await;
    }
}
