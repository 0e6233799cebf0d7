//! Stays connected to the broker, and hands each message to a task of its own.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use longshore_messages::Cancel;
use tokio_util::sync::CancellationToken;

use super::{Worker, delivery};
use crate::{
    backoff::Backoff,
    broker::{Address, BrokerError, Incoming, Message, Session},
};

/// Runs until `idle`, or until the first connection finds the pool in other hands.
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
            &worker.author.worker,
            identity,
            worker.concurrency,
        );
        match idle.run_until_cancelled(opening).await {
            None => return Ok(()),
            Some(Err(error @ BrokerError::PoolTaken(_))) if !has_worked => return Err(error),
            Some(Err(error)) => tracing::error!(%error, "waiting for the broker"),
            Some(Ok(mut session)) => {
                (backoff, has_worked) = (Backoff::new(), true);
                tracing::info!("connected to the broker");
                worker.health.broker_up.store(true, Relaxed);
                let ended = idle.run_until_cancelled(receive(worker, &mut session)).await;
                worker.health.broker_up.store(false, Relaxed);
                worker.health.consuming.store(false, Relaxed);
                session.close().await;
                if let Some(Err(error)) = ended {
                    tracing::warn!(%error, "connecting to the broker again");
                }
            }
        }
        idle.run_until_cancelled(backoff.pause()).await;
    }
}

async fn receive(
    worker: &Arc<Worker>,
    session: &mut Session,
) -> Result<std::convert::Infallible, BrokerError> {
    // Messages that still wait for a slot when the session ends are the broker's again.
    let session_over = worker.shutdown.drain.child_token();
    let _end_session = session_over.clone().drop_guard();
    let mut engine_up = worker.health.engine_up.subscribe();
    worker.publisher.warm_up().await;
    // First, or a job could finish before we see the cancel that has been waiting beside it.
    while let Some(message) = session.control_backlog().await? {
        note_cancel(Arc::clone(worker), message).await;
    }
    loop {
        let is_draining = worker.shutdown.drain.is_cancelled();
        let wants_jobs = *engine_up.borrow_and_update() == Some(true) && !is_draining;
        session.take_jobs(wants_jobs).await?;
        worker.health.consuming.store(wants_jobs, Relaxed);
        let incoming = tokio::select! {
            incoming = session.next() => incoming?,
            _ = engine_up.changed() => continue,
            () = worker.shutdown.drain.cancelled(), if !is_draining => continue,
        };
        let (tasks, worker) = (&worker.deliveries, Arc::clone(worker));
        match incoming {
            Incoming::Job(message) => tasks.spawn(take_slot(worker, message, session_over.clone())),
            Incoming::Control(message) => tasks.spawn(note_cancel(worker, message)),
        };
    }
}

async fn take_slot(worker: Arc<Worker>, message: Message, session_over: CancellationToken) {
    let Some(Ok(_slot)) = session_over.run_until_cancelled(worker.slots.acquire()).await else {
        return message.requeue().await;
    };
    // On a task of its own, so that even a bug cannot leave the message unanswered.
    let message = Arc::new(message);
    if let Err(error) =
        tokio::spawn(delivery::handle(Arc::clone(&worker), Arc::clone(&message))).await
    {
        tracing::error!(%error, "a delivery ended abnormally; please report this as a bug");
        message.requeue().await;
    }
}

/// The flag goes into the ledger, where the job's runner looks for it, whichever worker that is.
async fn note_cancel(worker: Arc<Worker>, message: Message) {
    match Cancel::parse(message.body()) {
        Ok(request) => {
            worker.patiently(|ledger| ledger.cancel(request.job_id())).await;
            tracing::info!(job_id = request.job_id(), "cancel noted");
        }
        Err(error) => tracing::warn!(%error, "dropped a control message"),
    }
    message.ack().await;
}
