//! All that is remembered about a job. Nothing here does any I/O.

use std::{collections::BTreeMap, time::Duration};

use longshore_messages::{ContainerRef, Event, EventData, Warning};
use serde::{Deserialize, Serialize};

use super::WaitReason;
use crate::{clock::Time, source::origin::Pin};

/// The ledger stores it as JSON, apart from the fields that have a column.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    #[serde(skip)]
    pub job_id: String,
    /// This tells the job from another with the same id.
    #[serde(skip)]
    pub fingerprint: Vec<u8>,
    #[serde(skip)]
    pub stage: Stage,
    #[serde(skip)]
    pub updated_at: Time,
    /// The SHA-256 of its first message.
    pub digest: Option<String>,
    /// The only container that the job writes to or removes.
    pub container: Option<ContainerRef>,

    /// Whether that has nothing to do with Longshore, so that a failure spares it by default.
    pub(super) is_strangers: bool,
    /// The program whose job it is, in the pool of `longshore local`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) program: Option<String>,
    attempts: u32,
    /// The attempts that have not ended: one that is running, and those whose worker died.
    open_attempts: u32,
    /// Whether this process has counted an attempt that has not ended.
    #[serde(skip)]
    is_attempt_open: bool,
    /// The attempts that were refunded because the engine was down.
    outages: u32,
    /// When the first attempt that counts began.
    first_attempt_at: Option<Time>,
    /// What the job last waited for.
    wait: Option<Waited>,
    is_waiting: bool,
    /// What its waits for the work of others had taken before that.
    earlier_waits: Duration,

    /// How long its producer has not answered the requests for an upload.
    pub(super) silence: Duration,
    /// The commits that the job's refs named, by the index of each source.
    pub(super) pins: BTreeMap<usize, Pin>,
    /// The directories that attempts have begun to write, and whether they made each.
    pub(super) written: BTreeMap<String, bool>,
    /// Whether an attempt has written to the container while that was running.
    pub(super) saw_running: bool,
    /// The snapshot that this attempt makes, or has found.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) snapshot: Option<String>,
    /// The job that was preparing the same snapshot when this one last looked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) preparer: Option<String>,
    /// What a verdict of success has to say of earlier attempts.
    pub(super) warnings: Vec<Warning>,
    /// Whether the ledger held something else, which this version could not read.
    pub(super) is_unreadable: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Waited {
    reason: WaitReason,
    since: Time,
}

#[derive(Clone, Debug, Default)]
pub enum Stage {
    #[default]
    Attempting,
    /// Every source is in the container, which is still to be started.
    Filled(EventData),
    /// The verdict is fixed, and waits for the removal of the container.
    Decided(EventData),
    /// The verdict's event, byte for byte.
    Sealed(Vec<u8>),
}

impl Record {
    pub(super) fn new(job_id: &str, fingerprint: Vec<u8>, digest: &str) -> Self {
        let digest = Some(digest.to_owned());
        Self { job_id: job_id.to_owned(), fingerprint, digest, ..Self::default() }
    }

    pub fn unreadable() -> Self {
        Self { is_unreadable: true, ..Self::default() }
    }

    pub fn at(self, stage: Stage) -> Self {
        Self { stage, ..self }
    }

    /// The attempt is counted before it begins, so that one whose worker dies counts too.
    pub(super) fn begin_attempt(&mut self, now: Time) {
        if self.attempts == 0 {
            self.first_attempt_at = Some(now);
        }
        self.attempts += 1;
        self.open_attempts += 1;
        self.is_attempt_open = true;
        self.is_waiting = false;
        self.silence = Duration::ZERO;
        (self.snapshot, self.preparer) = (None, None);
    }

    /// Says whether there was an attempt to end.
    pub(super) fn end_attempt(&mut self) -> bool {
        let was_open = std::mem::take(&mut self.is_attempt_open);
        self.open_attempts -= u32::from(was_open);
        self.is_waiting = false;
        was_open
    }

    /// Takes back the attempt, if one is open. A shutdown leaves the job nothing to wait for.
    pub(super) fn wait(&mut self, reason: Option<WaitReason>, now: Time) {
        if self.is_waiting && self.waiting_for() != reason {
            self.earlier_waits = self.time_spent_on_others(now);
        }
        self.attempts -= u32::from(self.end_attempt());
        self.outages += u32::from(reason == Some(WaitReason::Engine));
        self.wait = reason
            .map(|reason| Waited { reason, since: self.began_waiting_for(reason).unwrap_or(now) });
        self.is_waiting = reason.is_some();
    }

    pub(super) fn retry(&mut self) {
        // A start is counted only when it fails, since a crash must not cost a filled container.
        self.attempts += u32::from(!self.end_attempt());
        (self.wait, self.earlier_waits) = (None, Duration::ZERO);
    }

    /// What was written stays noted, since it may lie on a volume that outlives the container.
    pub(super) fn forget_container(&mut self) {
        (self.container, self.saw_running) = (None, false);
    }

    pub fn attempts(&self) -> u32 {
        self.attempts
    }

    /// The attempts that have ended with the death of their worker, if none is running.
    pub(super) fn deaths(&self) -> u32 {
        self.open_attempts
    }

    pub(super) fn outages(&self) -> u32 {
        self.outages
    }

    pub(super) fn first_attempt_at(&self) -> Option<Time> {
        self.first_attempt_at
    }

    pub fn is_sealed(&self) -> bool {
        matches!(self.stage, Stage::Sealed(_))
    }

    /// The event of the verdict, once the job is sealed.
    pub fn verdict(&self) -> Option<Event> {
        let Stage::Sealed(body) = &self.stage else { return None };
        Event::parse(body).ok()
    }

    /// What the job is waiting for now.
    pub fn waiting_for(&self) -> Option<WaitReason> {
        self.wait.filter(|_| self.is_waiting).map(|wait| wait.reason)
    }

    /// `None` if it last waited for something else.
    pub(super) fn began_waiting_for(&self, reason: WaitReason) -> Option<Time> {
        self.wait.filter(|wait| wait.reason == reason).map(|wait| wait.since)
    }

    /// How long it has waited for the work of others, which counts against its time limit.
    pub(super) fn time_spent_on_others(&self, now: Time) -> Duration {
        let present = self.waiting_for().filter(|reason| reason.is_for_shared_work());
        self.earlier_waits
            .saturating_add(present.map_or(Duration::ZERO, |it| self.time_waiting_for(it, now)))
    }

    pub(super) fn time_waiting_for(&self, reason: WaitReason, now: Time) -> Duration {
        self.began_waiting_for(reason).map_or(Duration::ZERO, |since| now.since(since))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_death_leaves_an_attempt_open_and_only_a_wait_takes_one_back() {
        let (mut record, now) = (Record::default(), Time(1));
        record.begin_attempt(now);
        record = serde_json::from_value(serde_json::to_value(record).unwrap()).unwrap();
        record.begin_attempt(now);
        record.wait(Some(WaitReason::Engine), now);
        assert_eq!((record.attempts, record.deaths(), record.outages), (1, 1, 1));
        assert_eq!(record.waiting_for(), Some(WaitReason::Engine));
        record.begin_attempt(now);
        record.retry();
        assert_eq!((record.attempts, record.deaths(), record.waiting_for()), (2, 1, None));
    }

    #[test]
    fn a_wait_for_a_place_neither_counts_nor_forgives_the_wait_for_a_fetch() {
        let mut record = Record::default();
        record.wait(Some(WaitReason::Fetch), Time(0));
        record.wait(Some(WaitReason::Capacity), Time(9));
        record.wait(Some(WaitReason::Fetch), Time(100));
        assert_eq!(record.time_spent_on_others(Time(101)), Duration::from_millis(10));
    }

    #[test]
    fn a_start_costs_an_attempt_only_when_it_fails() {
        let mut record = Record::default();
        record.begin_attempt(Time(1));
        record.end_attempt();
        record.wait(None, Time(2));
        assert_eq!(record.attempts, 1);
        record.retry();
        assert_eq!(record.attempts, 2);
    }
}
