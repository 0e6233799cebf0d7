//! A snapshot's life. Nothing here does any I/O.
//!
//! ```text
//! Making -> Ready -> Ending -> (Awaited) -> Gone
//! ```
//!
//! Its row is on the disk before the engine hears of it, and it becomes `Ready` in the transaction of
//! its job's verdict. It may end at any point. [`Snapshot::next`] says what happens then.

use std::time::Duration;

use longshore_messages::SnapshotInfo;
use serde::{Deserialize, Serialize};

use super::{Content, total_bytes};
use crate::{clock::Time, ledger::Use, source::cache::BOOT_ID};

/// The container that keeps a snapshot's parts in the engine has this name, and then the id.
pub const KEEPER_PREFIX: &str = "longshore-snapshot-";
/// Nothing flushes a snapshot. By this age, the kernel has.
const WRITEBACK_TIME: Duration = Duration::from_secs(120);
/// How long after its request the engine may still make a part.
const LATE_CREATION: Duration = Duration::from_secs(3600);
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    id: String,
    job_id: String,
    /// If it is prepared: a keyed hash of all that decides its content.
    key: Option<String>,
    state: State,
    /// When it began, became `Ready`, or became `Awaited`.
    since: Time,
    used_at: Time,
    ttl: Duration,
    /// While it is `Awaited`: when its parts are removed again.
    next_try: Time,
    /// The container that may be paused for it.
    paused: Option<String>,
    /// The boot of this host in which it was made, until it is sure to be on the disk.
    boot: Option<String>,
    /// It is there before the engine is asked for any part.
    content: Option<Content>,
    cause: Option<Cause>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Its job is at work. Other jobs with its key wait.
    Making,
    Ready,
    /// No new sandbox can use it.
    Ending,
    /// A part of it may yet appear, or could not be removed.
    Awaited,
    /// Its row is deleted.
    Gone,
}

/// Why a snapshot ends. These names appear in a metric.
#[derive(
    Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::EnumIter, strum::IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
    Expired,
    Removed,
    Evicted,
    /// Someone has pruned a part of it, or the host went down just after it was made.
    Lost,
    /// It never became `Ready`.
    Abandoned,
}

/// All that decides a snapshot's next step, apart from its row.
pub(super) struct Seen {
    pub shown: Shown,
    /// Whether its job is at work.
    pub job: Use,
    /// Whether a sandbox that is not gone has been, or is to be, created from it.
    pub is_used: bool,
    pub now: Time,
}

/// What the last call to the engine has shown.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Shown {
    NoNews,
    /// Something may have befallen its parts.
    Changed,
    Whole,
    Broken,
    Resumed,
    Removed,
    StillThere,
}

pub(super) enum Action {
    /// Nothing, until it is due or there is news.
    Rest,
    AwaitJob,
    Look,
    Resume(String),
    Remove,
    Become(Box<Snapshot>),
}

impl Snapshot {
    /// What is to happen to it now.
    pub(super) fn next(&self, seen: &Seen) -> Action {
        use {Action::*, Shown::*, State::*};
        let &Seen { shown, job, is_used, now } = seen;
        let change = |change: &dyn Fn(&mut Self)| {
            let mut next = self.clone();
            change(&mut next);
            Become(Box::new(next))
        };
        match (self.state, &self.paused, shown) {
            (Gone, ..) => Rest,

            (Making, ..) if job == Use::Working => AwaitJob,
            (Making, ..) => change(&|next| next.end(Cause::Abandoned)),

            (Ready, _, Changed) => Look,
            (Ready, ..) if shown == Broken || !self.is_ready() => {
                change(&|next| next.end(Cause::Lost))
            }
            (Ready, ..) if self.boot.is_some() && self.since + WRITEBACK_TIME <= now => {
                change(&|next| next.boot = None)
            }
            (Ready, ..) if is_used || now < self.lease_end() => Rest,
            (Ready, ..) => change(&|next| next.end(Cause::Expired)),

            (_, Some(_), Resumed) => change(&Self::note_resumed),
            (_, Some(container_id), _) => Resume(container_id.clone()),
            _ if is_used => Rest,
            (Awaited, ..) if now < self.next_try => Rest,
            (_, _, Removed) if !self.may_yet_grow(now) => change(&|next| next.state = Gone),
            (_, _, Removed | StillThere) => change(&|next| next.await_parts(now)),
            _ => Remove,
        }
    }

    /// When the reconciler has to look at it, even with no news.
    pub fn due_at(&self) -> Time {
        match self.state {
            State::Ready if self.boot.is_some() => {
                self.lease_end().min(self.since + WRITEBACK_TIME)
            }
            State::Ready => self.lease_end(),
            State::Awaited => self.next_try,
            _ => Time::default(),
        }
    }

    /// Whether a request of its job's may still reach the engine.
    fn may_yet_grow(&self, now: Time) -> bool {
        let is_recent = self.state == State::Ending || now < self.since + LATE_CREATION;
        self.cause == Some(Cause::Abandoned) && self.content.is_some() && is_recent
    }

    /// Each pause is as long as all before it.
    fn await_parts(&mut self, now: Time) {
        if self.state != State::Awaited {
            (self.state, self.since) = (State::Awaited, now);
        }
        self.next_try = now + now.since(self.since).clamp(SHORTEST_PAUSE, LATE_CREATION);
    }

    /// One that a job is going to make.
    pub fn begin(id: String, job_id: &str, key: Option<String>, now: Time) -> Self {
        Self {
            id,
            job_id: job_id.to_owned(),
            key,
            state: State::Making,
            since: now,
            used_at: now,
            ttl: Duration::ZERO,
            next_try: now,
            paused: None,
            boot: Some(BOOT_ID.clone()),
            content: None,
            cause: None,
        }
    }

    pub fn note_pausing(&mut self, container_id: &str) {
        self.paused = Some(container_id.to_owned());
    }

    pub fn note_resumed(&mut self) {
        self.paused = None;
    }

    pub fn note_content(&mut self, content: Content) {
        self.content = Some(content);
    }

    /// Its parts are made.
    pub fn make_ready(&mut self, now: Time) {
        if self.state == State::Making {
            (self.state, self.since) = (State::Ready, now);
        }
    }

    /// Its lease begins anew, and is no shorter than `ttl` from here on.
    pub fn renew(&mut self, ttl: Duration, now: Time) {
        (self.used_at, self.ttl) = (self.used_at.max(now), self.ttl.max(ttl));
    }

    /// The first cause stays.
    pub fn end(&mut self, cause: Cause) {
        if matches!(self.state, State::Making | State::Ready) {
            (self.state, self.cause, self.boot) = (State::Ending, Some(cause), None);
        }
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn job_id(&self) -> &str {
        &self.job_id
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn cause(&self) -> Option<Cause> {
        self.cause
    }

    pub fn content(&self) -> Option<&Content> {
        self.content.as_ref()
    }

    pub fn used_at(&self) -> Time {
        self.used_at
    }

    pub fn lease_end(&self) -> Time {
        self.used_at + self.ttl
    }

    pub fn is_prepared(&self) -> bool {
        self.key.is_some()
    }

    /// Whether a sandbox may be created from it. After a power cut, a young one may lack content.
    pub fn is_ready(&self) -> bool {
        self.state == State::Ready && self.boot.as_ref().is_none_or(|boot| *boot == *BOOT_ID)
    }

    pub fn keeper_name(&self) -> String {
        format!("{KEEPER_PREFIX}{}", self.id)
    }

    /// `None` unless producers have heard of it, and it is not removed yet.
    pub fn describe(&self, sandboxes: u32) -> Option<SnapshotInfo> {
        let is_known = self.cause != Some(Cause::Abandoned);
        let is_shown = matches!(self.state, State::Ready | State::Ending) && is_known;
        let content = self.content().filter(|_| is_shown)?;
        let mut info = SnapshotInfo::new(&self.id, self.since.into(), self.lease_end().into());
        info.job_id.clone_from(&self.job_id);
        info.image = content.create.image.clone().unwrap_or_default();
        info.prepared = self.is_prepared();
        info.bytes = total_bytes([content]);
        info.sandboxes = sandboxes;
        info.left_out.clone_from(&content.left_out);
        if !self.is_ready() {
            info.state = "removing".to_owned();
        }
        Some(info)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reboot_costs_only_a_snapshot_that_may_not_have_reached_the_disk() {
        let step = |snapshot: &Snapshot, now| match snapshot.next(&Seen {
            shown: Shown::NoNews,
            job: Use::Free,
            is_used: false,
            now,
        }) {
            Action::Become(next) => *next,
            _ => snapshot.clone(),
        };
        let mut young = Snapshot::begin("id".into(), "job", None, Time(0));
        young.make_ready(Time(0));
        young.renew(Duration::from_secs(3600), Time(0));
        let (later, old) = (young.due_at(), step(&young, young.due_at()));
        for (mut snapshot, cause) in [(young, Some(Cause::Lost)), (old, None)] {
            snapshot.boot.iter_mut().for_each(|boot| boot.push_str("earlier"));
            assert_eq!(snapshot.is_ready(), cause.is_none());
            assert_eq!(step(&snapshot, later).cause, cause);
        }
    }
}
