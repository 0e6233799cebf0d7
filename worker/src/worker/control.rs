//! Messages on the pool's control queue. Each goes into the ledger, where any worker finds it.

use std::{sync::Arc, time::Duration};

use longshore_messages::{Control, ErrorCode, ErrorInfo, Event, EventKind};

use super::Worker;
use crate::{
    lifecycle::{Observer, Renewal},
    serve::broker::Delivery,
};

/// A broker that has an alarm takes no reply, and the message must still be acknowledged.
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

enum Noted {
    Cancel,
    Release(String),
    Renewal(Renewal),
    Invalid(Box<Event>),
}

/// Returns once the message is in the ledger, so that messages take effect in their order. What
/// takes longer goes on in a task.
pub(super) async fn handle(worker: &Arc<Worker>, delivery: Delivery) {
    let noted = note(worker, &delivery).await;
    let answerer = Arc::clone(worker);
    worker.deliveries.spawn(async move {
        answer(&answerer, noted, &delivery).await;
        delivery.ack().await;
    });
}

async fn note(worker: &Worker, delivery: &Delivery) -> Noted {
    let lifecycle = &worker.lifecycle;
    match Control::parse(delivery.body()) {
        Ok(Control::Release(request)) => {
            lifecycle.note_release(request.job_id()).await;
            tracing::info!(job_id = request.job_id(), "release noted");
            Noted::Release(request.job_id().to_owned())
        }
        Ok(Control::Renew(request)) => {
            let renewal = lifecycle.note_renewal(&request, delivery.is_redelivered()).await;
            tracing::debug!(job_id = request.job_id(), ttl = ?request.ttl(), "renewal noted");
            Noted::Renewal(renewal)
        }
        Ok(Control::Cancel(request)) => {
            lifecycle.store.cancel(request.job_id()).await;
            tracing::info!(job_id = request.job_id(), "cancel noted");
            Noted::Cancel
        }
        Ok(other) => invalid(worker, other.job_id(), "this worker does not know the request"),
        Err(error) => invalid(worker, error.job_id().unwrap_or("_"), &error.to_string()),
    }
}

fn invalid(worker: &Worker, job_id: &str, error: &str) -> Noted {
    tracing::warn!(error, "dropped a control message");
    let mut data = worker.lifecycle.author.about(job_id, None, 0);
    data.error = Some(ErrorInfo::new(ErrorCode::InvalidJob, error));
    Noted::Invalid(Box::new(Event::new(&EventKind::Rejected, data)))
}

async fn answer(worker: &Worker, noted: Noted, delivery: &Delivery) {
    let (lifecycle, publisher) = (&worker.lifecycle, &worker.publisher);
    let event = match noted {
        Noted::Cancel => return,
        Noted::Release(job_id) => lifecycle.answer_release(&job_id, publisher).await,
        Noted::Renewal(renewal) => lifecycle.answer_renewal(renewal, publisher).await,
        Noted::Invalid(rejection) => *rejection,
    };
    // A subscriber would take a rejection for the end of the job.
    if event.kind() != EventKind::Rejected {
        publisher.notify(&event).await;
    }
    let (sender, body) = (delivery.sender(), event.to_json());
    let _ =
        tokio::time::timeout(REPLY_TIMEOUT, publisher.reply(&sender, &event, &body, false)).await;
}
