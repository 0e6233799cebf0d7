//! Stays connected to the broker, and hands each delivery to a task of its own.

use std::{
    convert::Infallible,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, sleep_until},
};
use tokio_util::sync::CancellationToken;

use super::{Worker, control, delivery, parking};
use crate::{
    backoff::Backoff,
    serve::broker::{Address, BrokerError, Delivery, Incoming, Session},
};

/// While waiting jobs use up the prefetch, an empty queue is asked again after this long.
const FETCH_PAUSE: Duration = Duration::from_millis(50);

/// Runs until `idle`, or until the first connection finds that another host has the pool.
pub(super) async fn run(
    worker: &Arc<Worker>,
    broker: &Address,
    identity: &str,
    idle: &CancellationToken,
) -> Result<(), BrokerError> {
    let (mut backoff, mut has_worked) = (Backoff::new(), false);
    loop {
        let opening = Session::open(
            broker,
            &worker.pool,
            &worker.lifecycle.author.worker,
            identity,
            worker.concurrency,
        );
        match idle.run_until_cancelled(opening).await {
            None => return Ok(()),
            Some(Err(error @ BrokerError::PoolTaken(_))) if !has_worked => return Err(error),
            Some(Err(error)) => {
                tracing::error!(%error, "waiting for the broker");
                worker.caught_up.cancel();
            }
            Some(Ok(mut session)) => {
                (backoff, has_worked) = (Backoff::new(), true);
                tracing::info!("connected to the broker");
                worker.broker_health.is_connected.store(true, Relaxed);
                let ended = idle.run_until_cancelled(serve(worker, &mut session)).await;
                worker.broker_health.is_connected.store(false, Relaxed);
                worker.broker_health.is_consuming.store(false, Relaxed);
                session.close().await;
                if let Some(Err(error)) = ended {
                    tracing::warn!(%error, "connecting to the broker again");
                }
            }
        }
        idle.run_until_cancelled(backoff.pause()).await;
    }
}

async fn serve(worker: &Arc<Worker>, session: &mut Session) -> Result<Infallible, BrokerError> {
    let session_over = worker.shutdown.drain.child_token();
    let _end_session = session_over.clone().drop_guard();
    worker.publisher.warm_up().await;
    // Cancels come first, or a job could finish before we see the one that waited beside it.
    while let Some(delivery) = session.control_backlog().await? {
        control::handle(worker, delivery).await;
    }
    worker.caught_up.cancel();
    let parked = session.parking_queue();
    tokio::select! {
        ended = receive(worker, session, &session_over) => ended,
        ended = parking::keep_unparking(worker, parked, &session_over) => ended,
    }
}

async fn receive(
    worker: &Arc<Worker>,
    session: &mut Session,
    session_over: &CancellationToken,
) -> Result<Infallible, BrokerError> {
    let mut engine = worker.lifecycle.engine().watch_health();
    let (mut load, mut fetch_at) = (worker.waiting_room.watch_load(), Instant::now());
    loop {
        let is_draining = worker.shutdown.drain.is_cancelled();
        let wants_jobs = engine.borrow_and_update().is_up && !is_draining;
        session.take_jobs(wants_jobs).await?;
        worker.broker_health.is_consuming.store(wants_jobs, Relaxed);
        let is_starved = load.borrow_and_update().starves(worker.concurrency.into());
        let incoming = tokio::select! {
            biased;
            () = worker.shutdown.drain.cancelled(), if !is_draining => continue,
            _ = engine.changed() => continue,
            incoming = session.next() => incoming?,
            _ = load.changed() => continue,
            () = sleep_until(fetch_at), if is_starved && wants_jobs => match session.fetch_job().await? {
                Some(delivery) => Incoming::Job(delivery),
                None => {
                    fetch_at = Instant::now() + FETCH_PAUSE;
                    continue;
                }
            },
        };
        match incoming {
            Incoming::Job(delivery) => spawn_job(worker, delivery, session_over.clone(), None),
            Incoming::Control(delivery) => control::handle(worker, delivery).await,
        }
    }
}

/// A delivery that was parked brings its `slot` along.
pub(super) fn spawn_job(
    worker: &Arc<Worker>,
    delivery: Delivery,
    session_over: CancellationToken,
    slot: Option<OwnedSemaphorePermit>,
) {
    let unparked = slot.is_some().then(|| worker.waiting_room.count_unparked());
    let (counted, delivery) = (worker.waiting_room.count_delivery(), Arc::new(delivery));
    let job = tokio::spawn(delivery::handle(
        Arc::clone(worker),
        Arc::clone(&delivery),
        session_over,
        slot,
    ));
    // A second task watches the first, so that even a bug cannot leave the delivery unanswered.
    worker.deliveries.spawn(async move {
        if let Err(error) = job.await {
            tracing::error!(%error, "a delivery ended abnormally; please report this as a bug");
            delivery.requeue().await;
        }
        drop((counted, unparked));
    });
}
