//! A delivery's dealings with the broker. It is acknowledged only after the broker has confirmed
//! whatever takes its place: a terminal event, or a copy in a delay queue.

use std::sync::Arc;

use longshore_messages::{ErrorCode, ErrorInfo, Event, EventKind, Job, Metadata};
use tracing::Instrument;

use super::{
    Worker, faults,
    run::{self, Ending},
};
use crate::{
    broker::Message,
    ledger,
    telemetry::metrics::{self, Stage, timed},
};

pub(super) async fn handle(worker: Arc<Worker>, message: Arc<Message>) {
    let parsed = Job::parse(message.body()).and_then(|job| Ok((ledger::fingerprint(&job)?, job)));
    match parsed {
        Ok((fingerprint, job)) => {
            let span = tracing::error_span!("job", job_id = job.id);
            carry_out(&worker, &message, &job, fingerprint).instrument(span).await;
        }
        Err(invalid) => {
            let error = ErrorInfo::new(ErrorCode::InvalidJob, invalid.to_string());
            reject(&worker, &message, invalid.job_id().unwrap_or("_"), invalid.metadata(), error)
                .await;
        }
    }
}

async fn carry_out(worker: &Worker, message: &Message, job: &Job, fingerprint: Vec<u8>) {
    match run::resume(worker, job, fingerprint, message.age()).await {
        Ending::Verdict(body) => match Event::parse(&body) {
            Ok(event) => {
                timed(Stage::Publish, worker.publisher.conclude(message, &event, &body)).await;
                faults::crash_at("published", &job.id);
                message.ack().await;
            }
            Err(error) => {
                let message_for_people =
                    format!("the ledger's verdict for this id is damaged ({error}); use a new id");
                let error = ErrorInfo::new(ErrorCode::IdConflict, message_for_people);
                reject(worker, message, &job.id, job.metadata.as_ref(), error).await;
            }
        },
        Ending::IdConflict => {
            let error = ErrorInfo::new(
                ErrorCode::IdConflict,
                "a different job has used this id in this pool; give this one a new id",
            );
            reject(worker, message, &job.id, job.metadata.as_ref(), error).await;
        }
        // A message that the broker has taken back comes again by itself.
        Ending::Later(_) if !message.is_ours() => {}
        Ending::Later(delay) => {
            worker.publisher.postpone(message, delay).await;
            faults::crash_at("postponed", &job.id);
            message.ack().await;
        }
        Ending::Interrupted => {
            tracing::info!("aborted and requeued");
            message.requeue().await;
        }
    }
}

async fn reject(
    worker: &Worker,
    message: &Message,
    job_id: &str,
    metadata: Option<&Metadata>,
    error: ErrorInfo,
) {
    tracing::warn!(job_id, code = %error.code, reason = error.message, "rejected");
    worker.publisher.bury(message, job_id, &error).await;
    let mut data = worker.author.about(job_id, metadata, 0);
    data.error = Some(error);
    let event = Event::new(&EventKind::Rejected, data);
    metrics::concluded(&event.kind(), &event.data);
    worker.publisher.conclude(message, &event, &event.to_json()).await;
    message.ack().await;
}
