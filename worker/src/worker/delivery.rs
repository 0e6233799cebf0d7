//! Answers one delivery. It is acknowledged only after the broker has confirmed whatever takes
//! its place: a terminal event, or a copy in a queue where it waits.

use std::{sync::Arc, time::Duration};

use longshore_messages::{ErrorCode, ErrorInfo, Event, EventKind, Job, Metadata};
use tokio::sync::SemaphorePermit;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{Worker, waiting::Place};
use crate::{
    broker::{Delay, Delivery, Publisher},
    lifecycle::{Observer, Outcome, Wait},
    telemetry::{Phase, Timings, metrics},
};

/// How long a job waits for an event that should not arrive after its next one.
const NOTIFY_TIMEOUT: Duration = Duration::from_secs(1);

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
) {
    let handler = Handler { worker: &worker, delivery: &delivery, session_over: &session_over };
    let parsed = Job::parse(delivery.body());
    if worker.slots.available_permits() == 0
        && let Ok(job) = &parsed
    {
        // The broker has gone on to later jobs, which may be for the container that this one creates.
        session_over.run_until_cancelled(worker.lifecycle.reserve_name(job)).await;
    }
    let Some(slot) = handler.take_slot().await else { return delivery.requeue().await };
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

impl<'a> Handler<'a> {
    async fn take_slot(&self) -> Option<SemaphorePermit<'a>> {
        self.session_over.run_until_cancelled(self.worker.slots.acquire()).await?.ok()
    }

    async fn carry_out(&self, job: &Job, mut slot: SemaphorePermit<'a>) {
        let (worker, delivery, mut place) = (self.worker, self.delivery, None);
        loop {
            let outcome = worker.lifecycle.run(job, delivery.age(), &worker.publisher).await;
            let Outcome::Waiting(wait) = outcome else {
                place.into_iter().for_each(Place::leave_served);
                return self.answer(job, outcome).await;
            };
            let line = format!("{} {}", job.container, wait.as_str());
            place = place.or_else(|| worker.waiting_room.enter(line, delivery.body().len()));
            // These waits are not over in a moment.
            place.take_if(|place| {
                matches!(wait, Wait::Engine | Wait::Resources | Wait::Capacity) || !place.may_stay()
            });
            let Some(place) = &mut place else { return self.answer(job, outcome).await };
            drop(slot);
            self.session_over.run_until_cancelled(place.wait()).await;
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
            self.worker.lifecycle.park(job, self.delivery.sender().to_text()).await;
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
