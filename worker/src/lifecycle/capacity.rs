//! The pool's places. A `create` job that finds none is parked: its message waits in the broker,
//! and the ledger has a note of it.

use longshore_messages::{Activity, Compensation, Event, EventKind, Job};

use super::{
    JobError, Ledger, Lifecycle, Observer, Parked, Record, Stage, Wait, holding::Resource,
    identity, job::Run, report,
};
use crate::file_lock::Guard;
use crate::telemetry::{Timings, metrics};

impl Run<'_> {
    /// Says whether the job has a place now, or needs none.
    pub async fn take_place(&mut self) -> bool {
        let (lifecycle, job) = (self.lifecycle, self.job);
        let Some(create) = &job.create else { return true };
        if self.record.duty_for(&Resource::Place).is_some() {
            return true;
        }
        // A job that the pool will refuse need not wait for that.
        let is_refused = lifecycle.sandboxes.will_refuse(job, create)
            || job.sources.iter().any(|source| lifecycle.origins.check_url(source).is_err());
        if is_refused && self.record.container().is_none() {
            return true;
        }
        lifecycle.take_place(&mut self.record, &self.job_lock, true).await
    }
}

impl Lifecycle {
    async fn take_place(&self, record: &mut Record, job_lock: &Guard, must_queue: bool) -> bool {
        let mut placed = record.clone();
        placed.take_place();
        // A job that began before an upgrade may have its container already.
        let has_begun = record.holdings.iter().any(|holding| {
            matches!(holding.resource, Resource::Container(_) | Resource::Creation(_))
        });
        match self.settings.max_sandboxes.filter(|_| !has_begun) {
            None => self.store.save(&placed, job_lock).await,
            Some(limit) if self.store.save_if_room(&placed, job_lock, limit, must_queue).await => {}
            Some(_) => return false,
        }
        *record = placed;
        true
    }

    /// Notes a job whose message is about to be parked, and tells its producer why it will hear
    /// nothing for a while. `sender` says where its verdict is to go.
    pub async fn park(&self, job: &Job, sender: String, observer: &impl Observer) {
        let (job_id, metadata) = (job.id.clone(), job.metadata.clone());
        let parked = Parked { job_id, sender, metadata, deadline: job.deadline.map(Into::into) };
        self.store.call(move |ledger| ledger.park(&parked)).await;
        let mut data = self.author.about(&job.id, job.metadata.as_ref(), 0);
        (data.activity, data.files, data.bytes) = (Some(Activity::Waiting), Some(0), Some(0));
        observer.notify(&Event::new(&EventKind::Progress, data)).await;
    }

    /// Whether the pool has a free place. `None` if no job is parked.
    pub async fn has_room_for_parked(&self) -> Option<bool> {
        let limit = self.settings.max_sandboxes.unwrap_or(u32::MAX);
        self.store
            .call(move |ledger| {
                ledger.is_any_parked()?.then(|| Ok(ledger.places_taken()? < limit)).transpose()
            })
            .await
    }

    /// Gives the first of the parked jobs a place. Says whether it may run now, with or without one.
    pub async fn may_leave_parking(&self, job: &Job) -> bool {
        let job_lock = self.store.lock_job(&job.id).await;
        let waiting = self.store.load(&job.id).await.filter(|record| {
            record.waiting_for() == Some(Wait::Capacity)
                && identity::matches(job, &record.fingerprint)
        });
        match (waiting, job_lock) {
            (None, _) => true,
            (Some(_), None) => false,
            (Some(mut record), Some(job_lock)) => {
                self.why_unwanted(&job.id, job.deadline.map(Into::into)).await.is_some()
                    || self.take_place(&mut record, &job_lock, false).await
            }
        }
    }

    /// Forgets the note on a message that is in hand again. Says whether it has had its answer.
    pub async fn unpark(&self, job: &Job, sender: String) -> bool {
        let job_id = job.id.clone();
        self.store.call(move |ledger| ledger.unpark(&job_id, &sender)).await
    }

    /// Forgets the notes on parked messages, since the broker has none.
    pub async fn forget_parked(&self) {
        self.store.call(Ledger::forget_parked).await;
    }

    /// The parked messages that need not wait for a place to be answered.
    pub async fn due_parked(&self) -> Vec<Parked> {
        self.store.call(Ledger::take_due_parked).await
    }

    /// The verdict for a parked message, and whether it was reached before. It is reached now for a
    /// job that is no longer wanted, which has touched nothing. `None` if there is none yet.
    pub async fn conclude_parked(&self, parked: &Parked) -> Option<(Vec<u8>, bool)> {
        let job_lock = self.store.lock_job(&parked.job_id).await;
        let mut record = self.store.load(&parked.job_id).await?;
        if let Stage::Sealed(event) = &record.stage {
            return Some((event.clone(), true));
        }
        let job_lock = job_lock.filter(|_| record.waiting_for() == Some(Wait::Capacity))?;
        let error = match self.why_unwanted(&parked.job_id, parked.deadline).await? {
            _ if self.store.is_released(&parked.job_id).await => JobError::Released,
            JobError::Expired(deadline) => JobError::ExpiredWithoutPlace(deadline),
            error => error,
        };
        record.begin_attempt();
        let mut data = self.author.about(&parked.job_id, parked.metadata.as_ref(), record.attempts);
        (data.duration_ms, data.warnings) = (Some(0), Some(Vec::new()));
        (data.error, data.compensation) = (Some(error.to_wire()), Some(Compensation::Absent));
        record.decide(data.clone(), true);
        let event = Event::new(&EventKind::Failed, data);
        record.seal(&event);
        self.store.save(&record, &job_lock).await;
        metrics::concluded(&EventKind::Failed, &event.data);
        report::log_verdict(&event.data, None, &Timings::default());
        Some((event.to_json(), false))
    }

    pub async fn note_answered(&self, parked: Parked) {
        self.store.call(move |ledger| ledger.note_answered(&parked.job_id, &parked.sender)).await;
    }
}
