//! A worker's consuming connection. Whatever goes wrong ends it, and the worker opens another:
//! lapin's own recovery does not revive a channel that the broker has closed.

use std::{future::pending, time::Duration};

use futures_util::StreamExt;
use lapin::{
    Channel, Connection, Consumer,
    options::{BasicCancelOptions, BasicConsumeOptions, BasicGetOptions, BasicQosOptions},
    types::FieldTable,
};
use longshore_messages::Pool;

use super::{
    Address, BrokerError, Delivery,
    address::{self, with_timeout},
    claim, topology,
};

/// Declaring quorum queues on a busy cluster takes a while.
const OPENING_TIMEOUT: Duration = Duration::from_secs(60);
/// Releases are acknowledged only after their removals, and must not hold up a renewal.
const CONTROL_PREFETCH: u16 = 1000;

pub struct Session {
    connection: Connection,
    jobs_queue: String,
    jobs_channel: Channel,
    jobs: Option<Consumer>,
    control_queue: String,
    control_channel: Channel,
    control: Option<Consumer>,
    claim: Consumer,
    parking: ParkingQueue,
}

/// The jobs that wait for a place. No worker subscribes to them: each is asked for.
#[derive(Clone)]
pub struct ParkingQueue {
    name: String,
    channel: Channel,
}

impl ParkingQueue {
    /// The one that has waited longest. If it is requeued, it is the first again.
    pub async fn first(&self) -> Result<Option<Delivery>, BrokerError> {
        with_timeout(get(&self.channel, &self.name)).await
    }
}

pub enum Incoming {
    Job(Delivery),
    Control(Delivery),
}

impl Session {
    /// Declares the pool and claims it for the state directory `identity`. Takes no jobs yet.
    pub async fn open(
        address: &Address,
        pool: &Pool,
        worker: &str,
        identity: &str,
        prefetch: u16,
    ) -> Result<Self, BrokerError> {
        let connection = address.connect(&format!("{worker} consumer")).await?;
        let opening = async move {
            let claim = claim::acquire(&connection, pool, identity).await?;
            let jobs_channel = channel(&connection, prefetch).await?;
            topology::declare(&jobs_channel, pool).await?;
            let control_channel = channel(&connection, CONTROL_PREFETCH).await?;
            let (jobs_queue, control_queue) = (pool.jobs_queue(), pool.control_queue());
            let channel = connection.create_channel().await?;
            let parking = ParkingQueue { name: topology::parking_queue(pool), channel };
            Ok(Self {
                connection,
                jobs_queue,
                jobs_channel,
                jobs: None,
                control_queue,
                control_channel,
                control: None,
                claim,
                parking,
            })
        };
        tokio::time::timeout(OPENING_TIMEOUT, opening).await.unwrap_or(Err(BrokerError::TimedOut))
    }

    /// The next control message that was waiting. After the last, new ones come from [`Self::next`].
    pub async fn control_backlog(&mut self) -> Result<Option<Delivery>, BrokerError> {
        with_timeout(async {
            let waiting = get(&self.control_channel, &self.control_queue).await?;
            if waiting.is_none() {
                // The broker prefers the consumer with the highest priority. So one worker gets all
                // control messages for as long as it lives, and notes them in their order.
                let priority = uuid::Uuid::new_v4().as_fields().0 >> 1;
                let arguments = topology::table([topology::number("x-priority", priority.into())]);
                self.control =
                    Some(consume(&self.control_channel, &self.control_queue, arguments).await?);
            }
            Ok(waiting)
        })
        .await
    }

    pub fn parking_queue(&self) -> ParkingQueue {
        self.parking.clone()
    }

    /// Begins or stops taking jobs. Those already taken can still be acknowledged.
    pub async fn take_jobs(&mut self, wanted: bool) -> Result<(), BrokerError> {
        if wanted && self.jobs.is_none() {
            let consuming = consume(&self.jobs_channel, &self.jobs_queue, FieldTable::default());
            self.jobs = Some(with_timeout(consuming).await?);
        } else if !wanted && let Some(mut jobs) = self.jobs.take() {
            with_timeout(async {
                self.jobs_channel.basic_cancel(jobs.tag(), BasicCancelOptions::default()).await?;
                while let Some(on_its_way) = jobs.next().await {
                    Delivery(on_its_way?).requeue().await;
                }
                Ok(())
            })
            .await?;
        }
        Ok(())
    }

    /// Takes one job, whatever the prefetch allows. `None` if the queue is empty.
    pub async fn fetch_job(&self) -> Result<Option<Delivery>, BrokerError> {
        with_timeout(get(&self.jobs_channel, &self.jobs_queue)).await
    }

    pub async fn next(&mut self) -> Result<Incoming, BrokerError> {
        let next_if_taken = async |consumer: &mut Option<Consumer>| match consumer {
            Some(consumer) => next(consumer).await,
            None => pending().await,
        };
        tokio::select! {
            job = next_if_taken(&mut self.jobs) => job.map(Incoming::Job),
            control = next_if_taken(&mut self.control) => control.map(Incoming::Control),
            claim = next(&mut self.claim) => Err(claim.err().unwrap_or(BrokerError::Unsubscribed)),
        }
    }

    /// The broker takes back whatever is not acknowledged.
    pub async fn close(self) {
        address::close(&self.connection).await;
    }
}

async fn channel(connection: &Connection, prefetch: u16) -> Result<Channel, BrokerError> {
    let channel = connection.create_channel().await?;
    channel.basic_qos(prefetch, BasicQosOptions::default()).await?;
    Ok(channel)
}

async fn get(channel: &Channel, queue: &str) -> Result<Option<Delivery>, BrokerError> {
    let got = channel.basic_get(queue.into(), BasicGetOptions::default()).await?;
    Ok(got.map(|got| Delivery(got.delivery)))
}

async fn consume(
    channel: &Channel,
    queue: &str,
    arguments: FieldTable,
) -> Result<Consumer, BrokerError> {
    Ok(channel
        .basic_consume(queue.into(), "".into(), BasicConsumeOptions::default(), arguments)
        .await?)
}

/// When the broker cancels a consumer, its stream ends without an error.
pub(super) async fn next(consumer: &mut Consumer) -> Result<Delivery, BrokerError> {
    Ok(Delivery(consumer.next().await.ok_or(BrokerError::Unsubscribed)??))
}
