//! What a verdict, a renewal and a release do to a container's lease.
//!
//! A request has two steps. It is noted in the ledger at once, in the order of arrival. Its answer
//! may then have to wait for a job or for the engine.

use std::time::Duration;

use longshore_messages::{
    Compensation, Event, EventData, EventKind, ReleaseReason, Renew, Warning, WarningCode,
};
use tokio::time::{Instant, sleep, timeout};

use super::{Ledger, Lifecycle, Observer, Record, job::Run, ledger::Lease};

/// How long a release waits for the job that it has cancelled to end.
const JOB_WAIT: Duration = Duration::from_secs(10);
/// How long a release waits for another job to finish writing to the container.
const WRITER_WAIT: Duration = Duration::from_secs(2);
/// After this long a release is answered as `pending`, and the removal is left to the expiry loop.
const RELEASE_TIME: Duration = Duration::from_secs(30);
/// A container that takes longer to inspect is taking an upload, and so exists.
const INSPECT_TIME: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(25);

/// A renewal that is noted, and not yet answered.
pub struct Renewal {
    job_id: String,
    lease: Option<Lease>,
}

impl Run<'_> {
    /// Hands a container that outlives the verdict on to the pool, and says when it ends.
    pub async fn grant_lease(&self, data: &mut EventData) {
        let ttl = self.job.ttl_secs.map(Duration::from_secs);
        let (record, terms) = (self.record.clone(), self.lifecycle.settings.terms);
        let granting = move |ledger: &Ledger| ledger.grant(&record, ttl, terms);
        match data.compensation {
            None | Some(Compensation::Kept) => {
                let lease = self.lifecycle.store.call(granting).await;
                lease.into_iter().for_each(|lease| describe(lease, data));
            }
            // It takes up its place until it is gone.
            Some(Compensation::Pending) if self.record.creates() => {
                self.lifecycle.store.call(granting).await;
            }
            _ => {}
        }
    }
}

fn describe(lease: Lease, data: &mut EventData) {
    data.expires_at = Some(lease.expires_at.into());
    if lease.is_shortened {
        let message =
            "the lease was cut down to the longest that this pool gives; renew it before it ends";
        let warning = Warning::new(WarningCode::TtlShortened, message, "/");
        data.warnings.get_or_insert_default().push(warning);
    }
}

impl Lifecycle {
    /// A message that `is_repeated` may be older than a renewal that has been noted since, so it
    /// only ever lengthens the lease.
    pub async fn note_renewal(&self, request: &Renew, is_repeated: bool) -> Renewal {
        let (job_id, ttl, terms) =
            (request.job_id().to_owned(), request.ttl(), self.settings.terms);
        let renewing = move |ledger: &Ledger| ledger.renew(&job_id, ttl, !is_repeated, terms);
        Renewal { job_id: request.job_id().to_owned(), lease: self.store.call(renewing).await }
    }

    /// Gives `renewed`, or `released` if the container is gone.
    pub async fn answer_renewal(&self, renewal: Renewal, observer: &impl Observer) -> Event {
        let Renewal { job_id, mut lease } = renewal;
        let record = self.store.load(&job_id).await;
        // A job that is not sealed may be between two containers.
        let finished = record.as_ref().filter(|record| record.verdict().is_some());
        if let Some(container) = finished.and_then(|record| record.container())
            && lease.is_some()
            && let Ok(Ok(None)) = timeout(INSPECT_TIME, self.engine().inspect(&container.id)).await
        {
            self.note_missing(&container.id, Some(&job_id), observer).await;
            lease = None;
        }
        let Some(lease) = lease else {
            return self.released(&job_id, ReleaseReason::Gone).await;
        };
        let mut data = self.about(&job_id, record.as_ref());
        describe(lease, &mut data);
        Event::new(&EventKind::Renewed, data)
    }

    /// From here on the job cannot succeed, and its container will go whoever dies.
    pub async fn note_release(&self, job_id: &str) {
        self.store.call_on(job_id, Ledger::release).await;
    }

    /// Removes the container if that can be done soon, and gives `released`.
    pub async fn answer_release(&self, job_id: &str, observer: &impl Observer) -> Event {
        let began = Instant::now();
        let is_running = |ledger: &Ledger, job_id: &str| Ok(ledger.is_running(job_id));
        while self.store.call_on(job_id, is_running).await && began.elapsed() < JOB_WAIT {
            sleep(POLL).await;
        }
        let record = self.store.load(job_id).await;
        if let Some(container) = record.as_ref().and_then(|record| record.container()) {
            let removing = async {
                let began = Instant::now();
                while !self.end(&container.id, Some(job_id), observer).await
                    && began.elapsed() < WRITER_WAIT
                {
                    sleep(4 * POLL).await;
                }
            };
            let _ = timeout(RELEASE_TIME, removing).await;
        }
        self.released(job_id, ReleaseReason::Requested).await
    }

    /// The event that says what has become of a job's container.
    pub(super) async fn released(&self, job_id: &str, reason: ReleaseReason) -> Event {
        let record = self.store.load(job_id).await;
        let mut data = self.about(job_id, record.as_ref());
        let compensation = match record.as_ref().zip(data.container.as_ref()) {
            None => Compensation::Absent,
            Some((record, container)) => {
                let sandbox = self.store.call_on(&container.id, Ledger::sandbox).await;
                // The job may have removed the container itself, as it failed.
                match (sandbox.and_then(|sandbox| sandbox.outcome), record.has_given_up_container())
                {
                    (Some(outcome), false) => outcome,
                    (Some(_), true) => Compensation::Removed,
                    (None, true) if !record.owes_removal() => Compensation::Removed,
                    (None, _) => Compensation::Pending,
                }
            }
        };
        (data.reason, data.compensation) = (Some(reason), Some(compensation));
        Event::new(&EventKind::Released, data)
    }

    fn about(&self, job_id: &str, record: Option<&Record>) -> EventData {
        let metadata = record.and_then(|record| record.verdict()?.data.metadata);
        let attempts = record.map_or(0, |record| record.attempts);
        let mut data = self.author.about(job_id, metadata.as_ref(), attempts);
        data.container = record.and_then(|record| record.container()).cloned();
        data
    }
}
