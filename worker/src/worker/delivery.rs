//! Answers one delivery. It is acknowledged only after the broker has confirmed whatever takes
//! its place: a terminal event, or a copy in a queue where it waits.

use std::{sync::Arc, time::Duration};

use longshore_messages::{ErrorCode, ErrorInfo, Event, EventKind, Job, Metadata};
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{Worker, waiting::Spot};
use crate::{
    lifecycle::{Observer, Outcome, Wait},
    serve::broker::{Delay, Delivery, Publisher},
    telemetry::{Phase, Timings, metrics},
};

/// How long a job waits for an event that should not arrive after its next one.
const NOTIFY_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a job waits for a slot here, where another worker may have one free.
pub(super) const SLOT_WAIT: Duration = Duration::from_secs(1);

impl Observer for Publisher {
    const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

    async fn notify(&self, event: &Event) {
        let _ = tokio::time::timeout(NOTIFY_TIMEOUT, self.publish_notice(event)).await;
    }
}

/// A delivery that has no slot when `session_over` is cancelled goes back to the broker.
pub(super) async fn handle(
    worker: Arc<Worker>,
    delivery: Arc<Delivery>,
    session_over: CancellationToken,
    slot: Option<OwnedSemaphorePermit>,
) {
    let handler = Handler { worker: &worker, delivery: &delivery, session_over: &session_over };
    let parsed = Job::parse(delivery.body());
    if slot.is_none()
        && worker.slots.available_permits() == 0
        && let Ok(job) = &parsed
    {
        // The broker has gone on to later jobs, which may be for the container that this one creates.
        session_over.run_until_cancelled(worker.lifecycle.reserve_name(job)).await;
    }
    let slot = if slot.is_some() { slot } else { handler.take_slot().await };
    let Some(slot) = slot else { return delivery.requeue().await };
    match parsed {
        Ok(job) => {
            let span = tracing::error_span!("job", job_id = job.id);
            handler.carry_out(&job, slot).instrument(span).await;
        }
        Err(invalid) => {
            let error = ErrorInfo::new(ErrorCode::InvalidJob, invalid.to_string());
            handler.reject(invalid.job_id().unwrap_or("_"), invalid.metadata(), error).await;
        }
    }
}

struct Handler<'a> {
    worker: &'a Worker,
    delivery: &'a Delivery,
    session_over: &'a CancellationToken,
}

impl Handler<'_> {
    /// `None` if the delivery should go back to the broker. That includes one that finds the slots
    /// taken by jobs that were parked, of which the broker's prefetch knows nothing.
    async fn take_slot(&self) -> Option<OwnedSemaphorePermit> {
        let crowded_out = async {
            loop {
                tokio::time::sleep(SLOT_WAIT).await;
                if self.worker.waiting_room.has_unparked() {
                    return;
                }
            }
        };
        tokio::select! {
            biased;
            () = self.session_over.cancelled() => None,
            slot = Arc::clone(&self.worker.slots).acquire_owned() => slot.ok(),
            () = crowded_out => None,
        }
    }

    async fn carry_out(&self, job: &Job, mut slot: OwnedSemaphorePermit) {
        let (worker, delivery, mut spot) = (self.worker, self.delivery, None);
        loop {
            let outcome = worker.lifecycle.run(job, delivery.age(), &worker.publisher).await;
            let Outcome::Waiting(wait) = outcome else {
                spot.into_iter().for_each(Spot::leave_served);
                return self.answer(job, outcome).await;
            };
            let line = format!("{} {}", job.container, wait.as_str());
            spot = spot.or_else(|| worker.waiting_room.enter(line, delivery.body().len()));
            // These waits are not over in a moment.
            spot.take_if(|spot| {
                matches!(wait, Wait::Engine | Wait::Resources | Wait::Capacity) || !spot.may_stay()
            });
            let Some(spot) = &mut spot else { return self.answer(job, outcome).await };
            drop(slot);
            self.session_over.run_until_cancelled(spot.wait()).await;
            let Some(next_slot) = self.take_slot().await else { return delivery.requeue().await };
            slot = next_slot;
        }
    }

    async fn answer(&self, job: &Job, outcome: Outcome) {
        let conflict = |message: String| {
            self.reject(
                &job.id,
                job.metadata.as_ref(),
                ErrorInfo::new(ErrorCode::IdConflict, message),
            )
        };
        match outcome {
            Outcome::Verdict { event: body, is_repeated } => match Event::parse(&body) {
                Ok(event) => {
                    let sender = self.delivery.sender();
                    let publishing =
                        self.worker.publisher.publish_terminal(&sender, &event, &body, is_repeated);
                    Timings::default().time(Phase::Publish, publishing).await;
                    self.delivery.ack().await;
                }
                Err(error) => {
                    conflict(format!(
                        "the ledger's verdict for this id is damaged ({error}); use a new id"
                    ))
                    .await;
                }
            },
            Outcome::IdConflict => {
                conflict(
                    "a different job has used this id in this pool; give this one a new id".into(),
                )
                .await;
            }
            Outcome::Waiting(Wait::Capacity) => self.park(job).await,
            Outcome::Waiting(_) | Outcome::Retry { attempts: ..=1 } => {
                self.postpone(Delay::Short).await
            }
            Outcome::Retry { .. } => self.postpone(Delay::Long).await,
            Outcome::Stopped => {
                tracing::info!("aborted and requeued");
                self.delivery.requeue().await;
            }
        }
    }

    async fn postpone(&self, delay: Delay) {
        // A delivery that the broker has taken back comes again by itself.
        if self.delivery.is_ours() {
            self.worker.publisher.postpone(self.delivery, delay).await;
            self.delivery.ack().await;
        }
    }

    async fn park(&self, job: &Job) {
        if self.delivery.is_ours() {
            let sender = self.delivery.sender().to_text();
            self.worker.lifecycle.park(job, sender, &self.worker.publisher).await;
            self.worker.publisher.park(self.delivery).await;
            self.delivery.ack().await;
        }
    }

    async fn reject(&self, job_id: &str, metadata: Option<&Metadata>, error: ErrorInfo) {
        let (worker, delivery) = (self.worker, self.delivery);
        tracing::warn!(job_id, code = %error.code, reason = error.message, "rejected");
        worker.publisher.dead_letter(delivery, job_id, &error).await;
        let mut data = worker.lifecycle.author.about(job_id, metadata, 0);
        data.error = Some(error);
        let event = Event::new(&EventKind::Rejected, data);
        metrics::concluded(&event.kind(), &event.data);
        worker
            .publisher
            .publish_terminal(&delivery.sender(), &event, &event.to_json(), false)
            .await;
        delivery.ack().await;
    }
}
