//! Answers one job's message. It is settled only once whatever takes its place is safe: a verdict,
//! or a copy in a queue where it waits.

use std::{panic::AssertUnwindSafe, sync::Arc};

use futures_util::FutureExt;
use longshore_messages::{Activity, ErrorCode, ErrorInfo, Event, EventKind, Job, Metadata};
use sha2::{Digest, Sha256};
use tracing::Instrument;

use super::{Core, Delay, Delivery, Settlement, slots::Slot, wait_list::Spot};
use crate::{
    job::{self, Outcome, Request, WaitReason},
    ledger::{Durability, Parked},
    outlet::{Novelty, Sender},
    telemetry::{Phase, Timings, metrics},
};

/// A job that was parked brings its `slot` along.
pub(super) fn spawn(core: &Arc<Core>, delivery: Box<dyn Delivery>, slot: Option<Slot>) {
    let (own, counted) = (Arc::clone(core), core.slots.count_held());
    core.spawn(async move {
        let dispatch = Dispatch { core: &own, delivery: &*delivery };
        // Even a bug must not leave the message unanswered.
        if AssertUnwindSafe(dispatch.answer(slot)).catch_unwind().await.is_err() {
            tracing::error!("a job ended abnormally; please report this as a bug");
            delivery.settle(Settlement::Requeue).await;
        }
        drop(counted);
    });
}

pub(super) fn request<'a>(job: &'a Job, delivery: &dyn Delivery) -> Request<'a> {
    Request {
        job,
        digest: hex::encode(Sha256::digest(delivery.body())),
        sender: delivery.sender(),
        age: delivery.age(),
    }
}

struct Dispatch<'a> {
    core: &'a Core,
    delivery: &'a dyn Delivery,
}

impl Dispatch<'_> {
    async fn answer(&self, slot: Option<Slot>) {
        let job = match Job::parse(self.delivery.body()) {
            Ok(job) => job,
            Err(invalid) => {
                let error = ErrorInfo::new(ErrorCode::InvalidJob, invalid.to_string());
                return self
                    .reject(invalid.job_id().unwrap_or("_"), invalid.metadata(), error)
                    .await;
            }
        };
        let answering = async {
            let request = request(&job, self.delivery);
            // The slot is held until the verdict is out, so that a stuck outlet stops the worker.
            match self.run(&request, slot).await {
                Some((outcome, _slot)) => self.settle(&job, outcome).await,
                None => self.delivery.settle(Settlement::Requeue).await,
            }
            self.core.note_run(&job);
        };
        answering.instrument(tracing::error_span!("job", job_id = job.id)).await;
    }

    /// Runs the job until it has more than a short wait before it. `None` if it gets no slot.
    async fn run(&self, request: &Request<'_>, slot: Option<Slot>) -> Option<(Outcome, Slot)> {
        let Core { context, slots, wait_list, drain, .. } = self.core;
        let mut slot = match slot.or_else(|| slots.try_take()) {
            Some(slot) => slot,
            None => {
                // The intake has gone on to later jobs, which may be for the container that this one creates.
                job::reserve_name(context, request).await;
                drain.run_until_cancelled(slots.take()).await??
            }
        };
        let mut spot: Option<Spot<'_>> = None;
        while self.delivery.is_ours() && !drain.is_cancelled() {
            let on_turn = || spot.iter_mut().for_each(Spot::note_turn);
            let outcome = job::run(context, request, slots.company(&slot), on_turn).await;
            let wait = match &outcome {
                // These are not over in a moment.
                Outcome::Waiting(wait)
                    if !matches!(
                        wait.reason,
                        WaitReason::Engine | WaitReason::Resources | WaitReason::Capacity
                    ) =>
                {
                    wait
                }
                _ => return Some((outcome, slot)),
            };
            if wait.reason == WaitReason::Isolation {
                drop((slot, spot.take()));
                slot = drain.run_until_cancelled(self.isolate(request.job)).await??;
                continue;
            }
            spot = spot
                .filter(|spot| spot.is_for(wait))
                .or_else(|| wait_list.join(wait, self.delivery.body().len()));
            spot.take_if(|spot| !spot.may_stay());
            let Some(spot) = &mut spot else { return Some((outcome, slot)) };
            drop(slot);
            let waiting = slots.count_waiting();
            drain.run_until_cancelled(spot.wait()).await?;
            drop(waiting);
            slot = drain.run_until_cancelled(slots.take()).await??;
        }
        None
    }

    async fn isolate(&self, job: &Job) -> Option<Slot> {
        let Core { context, slots, .. } = self.core;
        tokio::select! {
            biased;
            all = slots.take_all() => return all,
            () = job::until_unwanted(context, job) => {}
        }
        slots.take().await
    }

    async fn settle(&self, job: &Job, outcome: Outcome) {
        let conflict = |message: String| {
            self.reject(
                &job.id,
                job.metadata.as_ref(),
                ErrorInfo::new(ErrorCode::IdConflict, message),
            )
        };
        let settlement = match outcome {
            Outcome::Verdict(body, novelty) => {
                let (sender, wants_result) =
                    (self.delivery.sender(), job.results_queue != Some(false));
                match self.core.publish_verdict(&body, novelty, &sender, wants_result).await {
                    Ok(()) => Settlement::Done,
                    Err(error) => {
                        return conflict(format!(
                            "the ledger's verdict for this id is damaged ({error}); use a new id"
                        ))
                        .await;
                    }
                }
            }
            Outcome::IdConflict => {
                return conflict(
                    "a different job has used this id in this pool; give this one a new id".into(),
                )
                .await;
            }
            // It comes again by itself.
            _ if !self.delivery.is_ours() => return,
            Outcome::Waiting(wait) if wait.reason == WaitReason::Capacity => {
                self.note_parking(job).await
            }
            Outcome::Waiting(_) => Settlement::Postpone(Delay::Short),
            Outcome::Retry { attempts } => Settlement::Postpone(Delay::after(attempts)),
            Outcome::Aborted => {
                tracing::info!("aborted and requeued");
                Settlement::Requeue
            }
        };
        self.delivery.settle(settlement).await;
    }

    /// Also tells the job's producer why it will hear nothing for a while.
    async fn note_parking(&self, job: &Job) -> Settlement {
        let job::Context { ledger, reporter, .. } = &self.core.context;
        let parked = Parked {
            job_id: job.id.clone(),
            sender: self.delivery.sender(),
            metadata: job.metadata.clone(),
            deadline: job.deadline.map(Into::into),
            wants_result: job.results_queue != Some(false),
        };
        ledger.write(Durability::Cached, |tables| tables.park(&parked)).await;
        let mut data = reporter.about(&job.id, job.metadata.as_ref(), 0);
        (data.activity, data.files, data.bytes) = (Some(Activity::Waiting), Some(0), Some(0));
        reporter.announce(&reporter.event(&EventKind::Progress, data)).await;
        Settlement::Park
    }

    async fn reject(&self, job_id: &str, metadata: Option<&Metadata>, error: ErrorInfo) {
        let reporter = &self.core.context.reporter;
        tracing::warn!(job_id, code = %error.code, reason = error.message, "rejected");
        self.delivery.keep_as_dead(job_id, &error).await;
        let mut data = reporter.about(job_id, metadata, 0);
        data.error = Some(error);
        let event = reporter.event(&EventKind::Rejected, data);
        metrics::concluded(&event.kind(), &event.data);
        let (body, sender, outlet) = (event.to_json(), self.delivery.sender(), &reporter.outlet);
        outlet.store(&event, &body).await;
        tokio::join!(
            outlet.reply(&sender, &event, &body, Novelty::New),
            outlet.announce(&event, &body)
        );
        self.delivery.settle(Settlement::Done).await;
    }
}

impl Core {
    /// Gives a verdict to the results, its sender, the subscribers, and those who have asked for it.
    pub(super) async fn publish_verdict(
        &self,
        body: &[u8],
        novelty: Novelty,
        sender: &Sender,
        wants_result: bool,
    ) -> Result<(), longshore_messages::InvalidEvent> {
        let (event, outlet) = (Event::parse(body)?, &self.context.reporter.outlet);
        let publishing = async {
            if wants_result {
                outlet.store(&event, body).await;
            }
            tokio::join!(
                outlet.reply(sender, &event, body, novelty),
                outlet.announce(&event, body)
            );
        };
        Timings::default().time(Phase::Publish, publishing).await;
        super::control::answer_listeners(&self.context, &event, body).await;
        Ok(())
    }

    /// Wakes those to whom a run may have left something.
    fn note_run(&self, job: &Job) {
        let is_child = job.create.as_ref().is_some_and(|create| create.snapshot.is_some());
        if is_child
            || job.sources.iter().any(|source| source.method != longshore_messages::Method::Copy)
        {
            self.rounds.tidy_soon();
        }
        if job.create.is_some() && self.context.rules.max_sandboxes.is_some() {
            self.capacity_news.notify_one();
        }
    }
}
