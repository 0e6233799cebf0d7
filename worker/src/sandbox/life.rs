//! A sandbox's life. Nothing here does any I/O.
//!
//! ```text
//! Reserved <-> Placed <-> Requested -> Preparing -> Live -> Ending -> Gone
//!                                                             |  ^
//!                                                             v  |
//!                                                            Awaited
//! ```
//!
//! Its job takes it as far as `Live`. A lease or a release may end it at any point. From there on
//! [`Sandbox::next`] says what happens, and the reconciler does that.

use std::time::Duration;

use longshore_messages::{Compensation, ContainerRef, Create, ReleaseReason};
use serde::{Deserialize, Serialize};

use crate::{clock::Time, ledger::Use, snapshot::Refusal};

/// A name costs nothing, so it outlasts a long wait in the queue.
const NAME_TIME: Duration = Duration::from_secs(3600);
/// How long after its request the engine may still make a container.
const LATE_CREATION: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sandbox {
    /// It is 0 until the ledger has it.
    #[serde(skip)]
    row: i64,
    name: String,
    /// Only this id is ever written to or removed.
    container_id: Option<String>,
    /// Its owner: the job that creates it, or else the first to lease or end it.
    job_id: String,
    /// Whether that job creates it.
    is_own: bool,
    state: State,
    since: Time,
    /// While it is `Live`, this is the end of its lease. Before that, it is given up then unless its
    /// job is running. While it is `Awaited`, the waiting ends then.
    deadline: Option<Time>,
    /// The job that last set the end of its lease.
    leased_by: Option<String>,
    /// The job that failed, or through which it was released.
    ended_by: Option<String>,
    cause: Option<Cause>,
    /// What its removal found.
    outcome: Option<Compensation>,
    /// How its container has stopped, if that is so now.
    exit_code: Option<i64>,
    /// In the pool of `longshore local`: the program that has made or leased it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    program: Option<String>,
    /// Whether it is no program's, and is left to its lease.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_detached: bool,
    /// The snapshot that it is created from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    snapshot: Option<String>,
    /// What the children of its own snapshots inherit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    create: Option<Create>,
    /// A mount that a source was copied into, and that no snapshot keeps.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    unkept_mount: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Its job has claimed the name, so other jobs for that name wait.
    Reserved,
    /// It has one of the pool's places.
    Placed,
    /// The engine has been asked for its container.
    Requested,
    /// Its container exists, and its job has no verdict yet.
    Preparing,
    /// Nothing can save it any more.
    Ending,
    /// It has ended, but its container may yet appear, since the request was never answered.
    Awaited,
    Gone,
    /// Its job has a verdict. A state that this version does not know is left to its lease too.
    #[serde(other)]
    Live,
}

/// Why a sandbox ends.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Requested,
    Ttl,
    Failed,
    /// A job that found it `Live` has failed.
    LaterJobFailed,
    /// Its job makes another attempt, in a new container.
    Replaced,
    /// Its job has the snapshot that it was to prepare.
    Prepared,
    /// Its job has not come back, or has frozen.
    Abandoned,
    /// Someone else has removed its container.
    #[serde(other)]
    Gone,
}

/// All that decides a sandbox's next step, apart from its row.
#[derive(Clone, Debug)]
pub(super) struct Seen {
    pub shown: Shown,
    /// Whether a job has it in hand: its own job while it is unfinished, and any job later.
    pub user: Use,
    /// Whether its job's message waits for a place.
    pub is_parked: bool,
    /// Every renewal that was sent before this time is in the ledger.
    pub heard_until: Time,
    pub now: Time,
}

/// What the engine shows of its container.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Shown {
    NoNews,
    /// Something has befallen it.
    Changed,
    Missing,
    /// We have just removed it.
    Removed,
    /// `is_ours` says whether its labels name the sandbox's pool and job.
    Present {
        id: String,
        exit_code: Option<i64>,
        is_ours: bool,
    },
}

#[derive(Debug, PartialEq)]
pub(super) enum Action {
    /// Nothing, until its deadline or the next news.
    Rest,
    /// Wait until a job has let go of it.
    AwaitJob,
    /// Wait until the control messages are read as far as its deadline.
    AwaitRenewals,
    /// Ask the engine about it.
    Look,
    Remove(String),
    Become(Box<Sandbox>),
}

impl Sandbox {
    /// What is to happen to it now.
    pub(super) fn next(&self, seen: &Seen) -> Action {
        use {Action::*, Shown::*, State::*};
        let Seen { shown, user, now, .. } = seen;
        let change = |change: &dyn Fn(&mut Self)| {
            let mut next = self.clone();
            change(&mut next);
            Become(Box::new(next))
        };
        let is_past_deadline = self.deadline.is_some_and(|deadline| deadline <= *now);
        match (self.state, &self.container_id, shown) {
            (Gone, ..) => Rest,

            // An unfinished sandbox is its job's concern, for as long as that job is at work.
            (Reserved | Placed | Requested | Preparing, ..) => match user {
                Use::Working if is_past_deadline || *shown == Changed => AwaitJob,
                _ if !is_past_deadline => Rest,
                _ if seen.is_parked && self.state == Reserved => {
                    change(&|next| next.deadline = Some(*now + NAME_TIME))
                }
                _ => change(&|next| next.end(Cause::Abandoned, None)),
            },

            (Live, _, Changed) => Look,
            (Live, _, NoNews) if self.is_of_no_concern() => Look,
            (Live, _, Present { is_ours: true, .. }) if !self.is_own => {
                change(&|next| next.is_own = true)
            }
            (Live, ..) if self.is_of_no_concern() => change(&|next| next.state = Gone),
            (Live, _, Missing | Removed) => change(&|next| {
                next.end(Cause::Gone, None);
                next.close(Compensation::Absent);
            }),
            (Live, _, Present { exit_code, .. }) if *exit_code != self.exit_code => {
                change(&|next| next.exit_code = *exit_code)
            }
            (Live, ..) if !is_past_deadline => Rest,
            (Live, ..) if self.deadline > Some(seen.heard_until) => AwaitRenewals,
            // That job's verdict may lengthen the lease.
            (Live, ..) if *user == Use::Working => AwaitJob,
            (Live, ..) => change(&|next| next.end(Cause::Ttl, None)),

            (Ending | Awaited, Some(_), Removed) => {
                change(&|next| next.close(Compensation::Removed))
            }
            (Ending | Awaited, Some(_), Missing) => {
                change(&|next| next.close(Compensation::Absent))
            }
            (Ending | Awaited, Some(_), _) if *user == Use::Working => AwaitJob,
            (Ending | Awaited, Some(id), _) => Remove(id.clone()),

            // The engine never said whether it made the container.
            (Ending | Awaited, None, Present { id, is_ours: true, .. }) => {
                change(&|next| next.note_created(id, *now))
            }
            (Awaited, None, NoNews) if !is_past_deadline => Rest,
            (Ending | Awaited, None, NoNews | Changed) => Look,
            (Ending, None, _) => change(&|next| {
                (next.state, next.deadline) = (Awaited, Some(*now + LATE_CREATION));
            }),
            (Awaited, None, _) if !is_past_deadline => Rest,
            (Awaited, None, _) => change(&|next| next.close(Compensation::Absent)),
        }
    }

    /// When the reconciler has to look at it, even with no news.
    pub fn due_at(&self) -> Option<Time> {
        match self.state {
            State::Gone => None,
            State::Ending => Some(Time::default()),
            State::Live if self.is_of_no_concern() => Some(Time::default()),
            _ => self.deadline,
        }
    }

    /// The pool has neither a lease on it, nor any sign yet that it has made it.
    fn is_of_no_concern(&self) -> bool {
        !self.is_own && self.deadline.is_none()
    }

    /// One that a job is going to create.
    pub fn reserve(job_id: &str, name: &str, now: Time) -> Self {
        Self {
            row: 0,
            name: name.to_owned(),
            container_id: None,
            job_id: job_id.to_owned(),
            is_own: true,
            state: State::Reserved,
            since: now,
            deadline: Some(now + NAME_TIME),
            leased_by: None,
            ended_by: None,
            cause: None,
            outcome: None,
            exit_code: None,
            program: None,
            is_detached: false,
            snapshot: None,
            create: None,
            unkept_mount: None,
        }
    }

    /// One for a container that a job has found, and now leases or ends.
    pub fn found(job_id: &str, container: &ContainerRef, now: Time) -> Self {
        let container_id = Some(container.id.clone());
        let reserved = Self::reserve(job_id, &container.name, now);
        Self { container_id, is_own: false, state: State::Live, deadline: None, ..reserved }
    }

    pub fn child_of(self, snapshot: Option<String>) -> Self {
        Self { snapshot, ..self }
    }

    pub fn note_copy_into(&mut self, unkept_mount: &str) {
        self.unkept_mount.get_or_insert_with(|| unkept_mount.to_owned());
    }

    pub fn take_place(&mut self) {
        self.step(State::Reserved, State::Placed);
    }

    pub fn give_up_place(&mut self) {
        self.step(State::Placed, State::Reserved);
    }

    /// Says whether the engine may be asked for its container.
    pub fn request(&mut self, create: &Create) -> bool {
        let heritable = self.create.insert(create.clone());
        (heritable.env, heritable.labels, heritable.snapshot) = Default::default();
        self.step(State::Placed, State::Requested)
    }

    /// The engine has answered that it made no container.
    pub fn note_refused(&mut self) {
        self.step(State::Requested, State::Placed);
    }

    /// A container that comes after the sandbox's end has to go.
    pub fn note_created(&mut self, container_id: &str, now: Time) {
        if self.container_id.is_none() {
            (self.container_id, self.since) = (Some(container_id.to_owned()), now);
            let is_wanted = self.state == State::Requested;
            self.state = if is_wanted { State::Preparing } else { State::Ending };
        }
    }

    /// Its job has shown life. It is given up if the job is not at work at `until`.
    pub fn hold(&mut self, until: Time, now: Time) {
        if self.is_unfinished() {
            self.deadline =
                Some(if self.state == State::Reserved { now + NAME_TIME } else { until });
        }
    }

    /// Ends it, and gives the one that inherits its name and its place.
    pub fn replace(&mut self) -> Self {
        let mut successor =
            Self::reserve(&self.job_id, &self.name, self.since).child_of(self.snapshot.clone());
        (successor.state, successor.deadline) = (State::Placed, self.deadline);
        self.end(Cause::Replaced, None);
        successor
    }

    /// Its job, which has created it, has a verdict that lets it stay.
    pub fn go_live(&mut self) {
        self.is_own = true;
        if self.step(State::Preparing, State::Live) {
            self.deadline = None;
        }
    }

    pub fn set_lease(&mut self, end: Time, job_id: &str) {
        if self.state == State::Live {
            (self.deadline, self.leased_by) = (Some(end), Some(job_id.to_owned()));
        }
    }

    /// The first cause stays.
    pub fn end(&mut self, cause: Cause, by_job: Option<&str>) {
        match self.state {
            State::Gone | State::Awaited => return,
            State::Ending if cause != Cause::Requested => return,
            State::Reserved | State::Placed => self.close(Compensation::Absent),
            _ => self.state = State::Ending,
        }
        self.cause.get_or_insert(cause);
        self.ended_by = by_job.map(str::to_owned);
    }

    /// One that is being made, or has a lease, belongs to the first program that writes it.
    pub fn held_by(mut self, program: Option<&str>) -> Self {
        let is_free = self.program.is_none() && !self.is_detached;
        if is_free && (self.is_unfinished() || self.lease_end().is_some()) {
            self.program = program.map(str::to_owned);
        }
        self
    }

    pub fn detached(mut self) -> Self {
        if self.state == State::Live {
            (self.program, self.is_detached) = (None, true);
        }
        self
    }

    /// Its program has ended. Without a lease it stays, and is nobody's.
    pub fn end_with_program(&mut self) {
        match self.state {
            State::Live if self.lease_end().is_none() => self.program = None,
            State::Live => self.end(Cause::Ttl, None),
            _ => self.end(Cause::Abandoned, None),
        }
    }

    fn close(&mut self, outcome: Compensation) {
        (self.state, self.outcome, self.create) = (State::Gone, Some(outcome), None);
    }

    fn step(&mut self, from: State, to: State) -> bool {
        let is_there = self.state == from;
        if is_there {
            self.state = to;
        }
        is_there
    }

    pub fn in_row(self, row: i64) -> Self {
        Self { row, ..self }
    }

    pub fn row(&self) -> i64 {
        self.row
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn job_id(&self) -> &str {
        &self.job_id
    }

    pub fn is_own(&self) -> bool {
        self.is_own
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn since(&self) -> Time {
        self.since
    }

    pub fn cause(&self) -> Option<Cause> {
        self.cause
    }

    pub fn ended_by(&self) -> Option<&str> {
        self.ended_by.as_deref()
    }

    pub fn exit_code(&self) -> Option<i64> {
        self.exit_code
    }

    pub fn snapshot(&self) -> Option<&str> {
        self.snapshot.as_deref()
    }

    /// What a snapshot of it passes on.
    pub fn heritage(&self) -> Result<&Create, Refusal> {
        let create = self.create.as_ref().ok_or(Refusal::NotOwn)?;
        self.unkept_mount.clone().map_or(Ok(create), |path| Err(Refusal::Unkept(path)))
    }

    pub fn container(&self) -> Option<ContainerRef> {
        self.container_id.as_ref().map(|id| ContainerRef::new(id, &self.name))
    }

    pub fn is_unfinished(&self) -> bool {
        use State::*;
        matches!(self.state, Reserved | Placed | Requested | Preparing)
    }

    /// Whether it counts against `--max-sandboxes`.
    pub fn has_place(&self) -> bool {
        self.is_own && !matches!(self.state, State::Reserved | State::Awaited | State::Gone)
    }

    pub fn lease_end(&self) -> Option<Time> {
        self.deadline.filter(|_| self.leased_by.is_some())
    }

    /// The jobs whose producers hear what befalls it.
    pub(super) fn audience(&self) -> Vec<&str> {
        let releaser =
            self.ended_by().filter(|_| self.release_reason() != Some(ReleaseReason::Gone));
        let mut jobs = Vec::from_iter(
            [Some(self.job_id()), self.leased_by.as_deref(), releaser].into_iter().flatten(),
        );
        jobs.sort_unstable();
        jobs.dedup();
        jobs
    }

    pub fn was_announced_to(&self, job_id: &str) -> bool {
        let is_news = self.container_id.is_some() && self.release_reason().is_some();
        self.state == State::Gone && is_news && self.audience().contains(&job_id)
    }

    /// `None` if its end is no news to anyone, or the verdict of its own job tells of it.
    pub fn release_reason(&self) -> Option<ReleaseReason> {
        match self.cause? {
            Cause::Requested => Some(ReleaseReason::Requested),
            Cause::Ttl => Some(ReleaseReason::Ttl),
            Cause::Gone | Cause::LaterJobFailed => Some(ReleaseReason::Gone),
            Cause::Failed | Cause::Replaced | Cause::Prepared | Cause::Abandoned => None,
        }
    }

    /// Whether it is to be removed for a job's failure, and not for its lease or a release.
    pub fn is_pending_removal(&self) -> bool {
        self.state == State::Ending && !matches!(self.cause, Some(Cause::Requested | Cause::Ttl))
    }

    /// Whether it is past its lease or released, and still there.
    pub fn is_overdue(&self, now: Time) -> bool {
        match self.state {
            State::Live => self.lease_end().is_some_and(|end| end < now),
            state => state == State::Ending && !self.is_pending_removal(),
        }
    }

    /// What has become of its container, once it has ended.
    pub fn compensation(&self) -> Compensation {
        match self.state {
            State::Ending => Compensation::Pending,
            _ => self.outcome.clone().unwrap_or(Compensation::Absent),
        }
    }
}
