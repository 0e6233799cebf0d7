//! Jobs that wait for one of the pool's places.
//!
//! Their messages stand in a queue of their own, which no worker subscribes to. So any number of
//! them cost nothing, and they leave in the order in which they came.

use std::{
    convert::Infallible,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use longshore_messages::{Event, Job};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{Worker, delivery::SLOT_WAIT, intake};
use crate::{
    lifecycle::Parked,
    serve::broker::{BrokerError, Delivery, ParkingQueue, Sender},
};

/// How often to look in the ledger for a free place while jobs are parked, and otherwise.
const TICK: Duration = Duration::from_millis(100);
const IDLE_TICK: Duration = Duration::from_millis(500);
/// The first message is looked at this often even without a free place. It may have one already,
/// and be back because its worker died.
const PEEK_INTERVAL: Duration = Duration::from_secs(2);
/// A worker without a limit parks nothing, and finds only what others have parked.
const UNLIMITED_PEEK_INTERVAL: Duration = Duration::from_secs(30);
/// The queue also looks empty for a moment while another worker examines its only message.
const SURELY_EMPTY: Duration = Duration::from_secs(10);
const ANSWERS_AT_ONCE: usize = 8;

/// Runs the parked jobs as places come free, for as long as the session lasts.
pub(super) async fn keep_unparking(
    worker: &Arc<Worker>,
    queue: ParkingQueue,
    session_over: &CancellationToken,
) -> Result<Infallible, BrokerError> {
    let lifecycle = &worker.lifecycle;
    let interval = if worker.has_sandbox_limit { PEEK_INTERVAL } else { UNLIMITED_PEEK_INTERVAL };
    let (mut peek_at, mut empty_since) = (Instant::now(), None);
    loop {
        let has_room = lifecycle.has_room_for_parked().await;
        // A worker whose slots are full leaves the job, and the place, to another.
        if (has_room == Some(true) || Instant::now() >= peek_at)
            && let Ok(Ok(slot)) =
                timeout(SLOT_WAIT, Arc::clone(&worker.slots).acquire_owned()).await
            && worker.broker_health.is_consuming.load(Relaxed)
        {
            let Some(delivery) = queue.first().await? else {
                drop(slot);
                if empty_since.get_or_insert_with(Instant::now).elapsed() >= SURELY_EMPTY {
                    lifecycle.forget_parked().await;
                }
                peek_at = Instant::now() + interval;
                sleep(TICK).await;
                continue;
            };
            empty_since = None;
            match examine(worker, &delivery).await {
                First::Waits => {
                    delivery.requeue().await;
                    peek_at = Instant::now() + interval;
                }
                First::IsAnswered => {
                    delivery.ack().await;
                    continue;
                }
                First::Runs => {
                    intake::spawn_job(worker, delivery, session_over.clone(), Some(slot));
                    continue;
                }
            }
        }
        sleep(if has_room.is_some() { TICK } else { IDLE_TICK }).await;
    }
}

/// What becomes of the first parked message.
enum First {
    Waits,
    IsAnswered,
    Runs,
}

async fn examine(worker: &Worker, delivery: &Delivery) -> First {
    // A job that a newer worker has parked is rejected in the usual way.
    let Ok(job) = Job::parse(delivery.body()) else { return First::Runs };
    if !worker.lifecycle.may_leave_parking(&job).await {
        First::Waits
    } else if worker.lifecycle.unpark(&job, delivery.sender().to_text()).await {
        First::IsAnswered
    } else {
        First::Runs
    }
}

/// Answers parked jobs that are cancelled, past their deadline, or duplicates of a finished one,
/// wherever they stand in the queue. Their messages are dropped when they come to its front.
pub(super) async fn keep_answering(worker: Arc<Worker>) {
    loop {
        let due = worker.lifecycle.due_parked().await;
        if due.is_empty() {
            sleep(IDLE_TICK).await;
        }
        let answering = stream::iter(due).for_each_concurrent(ANSWERS_AT_ONCE, |parked| {
            let span = tracing::error_span!("job", job_id = parked.job_id);
            answer(&worker, parked).instrument(span)
        });
        answering.await;
    }
}

async fn answer(worker: &Worker, parked: Parked) {
    if let Some((body, is_repeated)) = worker.lifecycle.conclude_parked(&parked).await
        && let Ok(event) = Event::parse(&body)
    {
        let sender = Sender::from_text(&parked.sender);
        worker.publisher.publish_terminal(&sender, &event, &body, is_repeated).await;
        worker.lifecycle.note_answered(parked).await;
    }
}
