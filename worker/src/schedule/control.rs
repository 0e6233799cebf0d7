//! Control messages. Each is noted in the ledger at once, in the order of arrival, where any worker
//! finds it. Its answer may then have to wait for a job or for the engine.

use std::{sync::Arc, time::Duration};

use longshore_messages::{
    Compensation, Control, ErrorCode, ErrorInfo, Event, EventKind, ReleaseReason, Renew,
};
use tokio::time::{Instant, sleep, timeout};

use super::{Core, Delivery, Settlement};
use crate::{
    job::{Context, Stage},
    ledger::{Durability, Key, Listener, Result, Tables, Use},
    outlet::{Novelty, Sender},
    sandbox::{
        Sandbox, State,
        leases::{self, Lease, Renewal},
    },
};

/// An outlet that has an alarm takes no reply, and the message must still be settled.
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a release waits for the job that it has cancelled to end.
const JOB_WAIT: Duration = Duration::from_secs(10);
/// How long a release waits for another job to finish writing to the container.
const WRITER_WAIT: Duration = Duration::from_secs(2);
/// After this long a release is answered as `pending`, and the removal goes on without it.
const REMOVAL_WAIT: Duration = Duration::from_secs(30);
/// A container that takes longer to inspect is taking an upload, and so exists.
const LOOK_WAIT: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(25);

/// What is left to do for a message that is noted.
enum Noted {
    Nothing,
    /// `is_ending` says whether the reconciler is going to announce the end.
    Release {
        job_id: String,
        is_ending: bool,
    },
    /// `is_first` says whether the pool has known nothing of the container so far.
    Renewal {
        job_id: String,
        lease: Option<Lease>,
        is_first: bool,
    },
    Reply(Vec<u8>, Novelty),
}

pub(super) async fn take(core: &Arc<Core>, delivery: Box<dyn Delivery>) {
    let (noted, own) = (note(&core.context, &*delivery).await, Arc::clone(core));
    core.spawn(async move {
        answer(&own.context, noted, &delivery.sender()).await;
        delivery.settle(Settlement::Done).await;
    });
}

async fn note(context: &Context, delivery: &dyn Delivery) -> Noted {
    let ledger = &context.ledger;
    let control = match Control::parse(delivery.body()) {
        Ok(control) => control,
        Err(error) => return reject(context, error.job_id().unwrap_or("_"), &error.to_string()),
    };
    let job_id = control.job_id();
    match &control {
        Control::Cancel(_) => {
            ledger.write(Durability::Flushed, |tables| leases::cancel(tables, job_id)).await;
            tracing::info!(job_id, "cancel noted");
            Noted::Nothing
        }
        Control::Release(_) => {
            let sandbox =
                ledger.write(Durability::Flushed, |tables| leases::release(tables, job_id)).await;
            tracing::info!(job_id, "release noted");
            let is_ending = sandbox.is_some_and(|sandbox| sandbox.state() == State::Ending);
            Noted::Release { job_id: job_id.to_owned(), is_ending }
        }
        Control::Renew(request) => note_renewal(context, request, delivery.is_redelivered()).await,
        Control::Verdict(request) => {
            let listener =
                Listener { sender: delivery.sender(), digest: request.sha256().map(str::to_owned) };
            ledger.write(Durability::Cached, |tables| listen(tables, job_id, &listener)).await
        }
        _ => reject(context, job_id, "this worker does not know the request"),
    }
}

async fn note_renewal(context: &Context, request: &Renew, is_redelivered: bool) -> Noted {
    let (job_id, renewal) =
        (request.job_id(), if is_redelivered { Renewal::AtLeast } else { Renewal::Exact });
    tracing::debug!(job_id, ttl = ?request.ttl(), "renewal noted");
    let renewing = context.ledger.write(Durability::Flushed, |tables| {
        let is_first =
            sandbox_of(tables, job_id)?.is_none_or(|sandbox| sandbox.state() == State::Gone);
        let lease = leases::renew(tables, job_id, (request.ttl(), renewal), context.rules.terms)?;
        if request.detaches()
            && let Some(sandbox) = sandbox_of(tables, job_id)?
        {
            tables.save_sandbox(&sandbox.detached())?;
        }
        Ok(Noted::Renewal { job_id: job_id.to_owned(), lease, is_first })
    });
    renewing.await
}

fn listen(tables: &Tables<'_>, job_id: &str, listener: &Listener) -> Result<Noted> {
    let record = tables.job(job_id)?;
    match record.map(|record| (record.digest, record.stage)) {
        Some((digest, Stage::Sealed(body))) if listener.wants(digest.as_deref()) => {
            Ok(Noted::Reply(body, Novelty::Repeated))
        }
        Some((_, Stage::Sealed(_))) => Ok(Noted::Nothing),
        _ => tables.add_listener(job_id, listener).map(|()| Noted::Nothing),
    }
}

/// It goes to its sender alone, since a subscriber would take it for the end of the job.
fn reject(context: &Context, job_id: &str, error: &str) -> Noted {
    tracing::warn!(error, "dropped a control message");
    let mut data = context.reporter.about(job_id, None, 0);
    data.error = Some(ErrorInfo::new(ErrorCode::InvalidJob, error));
    Noted::Reply(context.reporter.event(&EventKind::Rejected, data).to_json(), Novelty::New)
}

async fn answer(context: &Context, noted: Noted, sender: &Sender) {
    let (body, novelty) = match noted {
        Noted::Nothing => return,
        Noted::Release { job_id, is_ending } => {
            (released(context, &job_id, is_ending).await.to_json(), Novelty::New)
        }
        Noted::Renewal { job_id, lease, is_first } => {
            (renewed(context, &job_id, lease, is_first).await.to_json(), Novelty::New)
        }
        Noted::Reply(body, novelty) => (body, novelty),
    };
    if let Ok(event) = Event::parse(&body) {
        let _ =
            timeout(REPLY_TIMEOUT, context.reporter.outlet.reply(sender, &event, &body, novelty))
                .await;
    }
}

/// Has the container removed if that can be done soon.
async fn released(context: &Context, job_id: &str, is_ending: bool) -> Event {
    let Context { ledger, reconciler, .. } = context;
    let give_up_at = Instant::now() + JOB_WAIT;
    while ledger.locks().use_of(Key::Job(job_id), ledger.now()) == Use::Working
        && Instant::now() < give_up_at
    {
        sleep(POLL).await;
    }
    if let Some(sandbox) = ledger.read(|tables| sandbox_of(tables, job_id)).await {
        let _ = timeout(REMOVAL_WAIT, reconciler.settle(sandbox.row(), WRITER_WAIT)).await;
    }
    report_end(context, job_id, ReleaseReason::Requested, is_ending).await
}

/// Gives `renewed`, or `released` if the container is gone.
async fn renewed(context: &Context, job_id: &str, lease: Option<Lease>, is_first: bool) -> Event {
    let Context { ledger, reconciler, reporter, .. } = context;
    let Some(lease) = lease else {
        return report_end(context, job_id, ReleaseReason::Gone, false).await;
    };
    let sandbox = ledger.read(|tables| sandbox_of(tables, job_id)).await;
    if let Some(live) = sandbox.filter(|sandbox| sandbox.state() == State::Live) {
        // The engine's news of it may have come a moment ago.
        let _ = match is_first {
            true => timeout(LOOK_WAIT, reconciler.look_at(live.row())).await,
            false => timeout(LOOK_WAIT, reconciler.settle(live.row(), Duration::ZERO)).await,
        };
    }
    let (record, sandbox) =
        ledger.read(|tables| Ok((tables.job(job_id)?, sandbox_of(tables, job_id)?))).await;
    let is_sealed = record.as_ref().is_some_and(|record| record.is_sealed());
    let live = sandbox.filter(|sandbox| sandbox.state() == State::Live);
    if is_sealed && live.is_none() {
        return report_end(context, job_id, ReleaseReason::Gone, true).await;
    }
    let mut data = leases::describe(reporter, job_id, record.as_ref(), live.as_ref());
    lease.add_to(&mut data);
    let event = reporter.event(&EventKind::Renewed, data);
    reporter.announce(&event).await;
    event
}

/// Subscribers hear of it too, unless the reconciler has told them since the message was noted.
async fn report_end(
    context: &Context,
    job_id: &str,
    reason: ReleaseReason,
    was_alive: bool,
) -> Event {
    let Context { ledger, reporter, .. } = context;
    let (record, sandbox) =
        ledger.read(|tables| Ok((tables.job(job_id)?, sandbox_of(tables, job_id)?))).await;
    let mut data = leases::describe(reporter, job_id, record.as_ref(), sandbox.as_ref());
    data.reason = Some(reason);
    data.compensation.get_or_insert(Compensation::Absent);
    let event = reporter.event(&EventKind::Released, data);
    if !(was_alive && sandbox.is_some_and(|sandbox| sandbox.was_announced_to(job_id))) {
        reporter.announce(&event).await;
    }
    event
}

fn sandbox_of(tables: &Tables<'_>, job_id: &str) -> Result<Option<Sandbox>> {
    tables.job(job_id)?.map_or(Ok(None), |record| tables.sandbox_of(&record))
}

/// Sends a verdict to those who have asked for it before there was one.
pub(super) async fn answer_listeners(context: &Context, event: &Event, body: &[u8]) {
    let (ledger, job_id) = (&context.ledger, event.data.job_id.as_str());
    let listeners = ledger.read(|tables| tables.listeners(job_id)).await;
    if listeners.is_empty() {
        return;
    }
    let digest = ledger.read(|tables| tables.job(job_id)).await.and_then(|record| record.digest);
    for listener in listeners.iter().filter(|listener| listener.wants(digest.as_deref())) {
        context.reporter.outlet.reply(&listener.sender, event, body, Novelty::Repeated).await;
    }
    ledger.write(Durability::Cached, |tables| tables.forget_listeners(job_id)).await;
}
