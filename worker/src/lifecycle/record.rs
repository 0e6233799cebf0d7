//! All that is remembered about a job, and the only ways to change it. Each method that takes
//! `&mut self` is one [`Transition`]. Nothing here does any I/O.

use std::{
    collections::BTreeMap,
    ops::Deref,
    time::{Duration, SystemTime},
};

use longshore_messages::{Compensation, ContainerRef, Event, EventData};

use super::{
    Wait,
    holding::{Duty, Holding, Resource},
    transition::Transition,
};
use crate::source::origin::Pin;

/// A job's state, which can be read freely but changed only by a transition.
#[derive(Clone, Debug)]
pub struct Record {
    state: State,
    /// Whether this process has counted an attempt that has not ended. It is never stored.
    is_attempt_open: bool,
}

#[derive(Clone, Debug)]
pub struct State {
    pub job_id: String,
    /// This tells the job from another with the same id.
    pub fingerprint: Vec<u8>,
    pub stage: Stage,
    /// The latest transition. Ledgers of version 1 did not keep it.
    pub transition: Option<Transition>,
    pub attempts: u32,
    /// The attempts that have not ended: one that is running, and those whose worker died.
    pub open_attempts: u32,
    /// The attempts that were refunded because the engine was down.
    pub outages: u32,
    /// Whether an attempt has written to the container while it was running.
    pub saw_running: bool,
    /// What the job last waited for, and since when.
    pub last_wait: Option<(Wait, SystemTime)>,
    /// When the first attempt that counts began.
    pub first_attempt_at: Option<SystemTime>,
    /// The commits that the job's refs named, by the index of each source.
    pub pins: BTreeMap<usize, Pin>,
    pub holdings: Vec<Holding>,
    pub updated_at: SystemTime,
}

/// A job only ever moves forward through these.
#[derive(Clone, Debug)]
pub enum Stage {
    Attempting,
    /// Every source is in the container, which is still to be started.
    Filled(EventData),
    /// The verdict is fixed. It is a failure if it has an `error`.
    Decided(EventData),
    /// The verdict's event, byte for byte.
    Sealed(Vec<u8>),
}

impl Deref for Record {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl From<State> for Record {
    fn from(state: State) -> Self {
        Self { state, is_attempt_open: false }
    }
}

impl Record {
    pub(super) fn new(job_id: &str, fingerprint: Vec<u8>) -> Self {
        Self::from(State {
            job_id: job_id.to_owned(),
            fingerprint,
            stage: Stage::Attempting,
            transition: None,
            attempts: 0,
            open_attempts: 0,
            outages: 0,
            saw_running: false,
            last_wait: None,
            first_attempt_at: None,
            pins: BTreeMap::new(),
            holdings: Vec::new(),
            updated_at: SystemTime::now(),
        })
    }

    pub(super) fn reserve(&mut self, name: &str) {
        self.enter(Transition::Reserved).hold(Resource::Name(name.to_owned()));
    }

    /// This is no transition of its own, and is stored with the next.
    pub(super) fn extend_fingerprint(&mut self, fingerprint: Vec<u8>) {
        self.state.fingerprint = fingerprint;
    }

    pub(super) fn identify(&mut self, container: ContainerRef) {
        self.enter(Transition::Identified).hold(Resource::Container(container));
    }

    pub(super) fn take_place(&mut self) {
        self.enter(Transition::Placed).hold(Resource::Place);
    }

    pub(super) fn wait(&mut self, wait: Wait) {
        self.enter(Transition::Waiting).note_wait(Some(wait));
    }

    /// The attempt is counted before it begins, so that one whose worker dies counts too.
    pub(super) fn begin_attempt(&mut self) {
        let state = self.enter(Transition::Attempting);
        state.first_attempt_at =
            state.first_attempt_at.filter(|_| state.attempts > 0).or(Some(state.updated_at));
        state.attempts += 1;
        state.open_attempts += 1;
        self.is_attempt_open = true;
    }

    /// A directory stays held, since it may lie on a volume that outlives the container.
    pub(super) fn discard(&mut self) {
        let state = self.enter(Transition::Discarded);
        state.let_go(|resource| matches!(resource, Resource::Container(_) | Resource::Exec { .. }));
        state.saw_running = false;
    }

    pub(super) fn resolve(&mut self, source_index: usize, pin: Pin) {
        self.enter(Transition::Resolved).pins.insert(source_index, pin);
    }

    pub(super) fn request_creation(&mut self, name: &str) {
        self.enter(Transition::Creating).hold(Resource::Creation(name.to_owned()));
    }

    /// Unless this answers the job's only request, an earlier one may still land.
    pub(super) fn created(&mut self, container: ContainerRef, was_only_request: bool) {
        let state = self.enter(Transition::Created);
        state.let_go(|resource| was_only_request && matches!(resource, Resource::Creation(_)));
        state.hold(Resource::Container(container));
    }

    /// `directory` is the destination, if that is a directory, and whether it is new.
    pub(super) fn begin_writing(&mut self, directory: Option<(String, bool)>, is_running: bool) {
        let state = self.enter(Transition::Writing);
        state.saw_running |= is_running;
        if let Some((path, is_new)) = directory {
            state.let_go(
                |held| matches!(held, Resource::Directory { path: old, .. } if *old == path),
            );
            state.hold(Resource::Directory { path, is_new });
        }
    }

    /// The job's earlier execs must have ended.
    pub(super) fn begin_execs(&mut self, exec_ids: &[String]) {
        let container_id = self.container().map(|held| held.id.clone()).unwrap_or_default();
        let state = self.enter(Transition::Executing);
        state.let_go(|resource| matches!(resource, Resource::Exec { .. }));
        for id in exec_ids {
            state.hold(Resource::Exec { id: id.clone(), container_id: container_id.clone() });
        }
    }

    /// `wait` is what the job now waits for. A shutdown leaves it nothing to wait for.
    pub(super) fn refund(&mut self, wait: Option<Wait>) {
        let was_counted = self.end_attempt();
        let state = self.enter(Transition::Refunded);
        state.attempts -= u32::from(was_counted);
        state.outages += u32::from(wait == Some(Wait::Engine));
        state.note_wait(wait);
    }

    pub(super) fn retry(&mut self) {
        let was_counted = self.end_attempt();
        let state = self.enter(Transition::Retrying);
        // A start is counted only when it fails, since a crash must not cost a filled container.
        state.attempts += u32::from(!was_counted);
        state.note_wait(None);
    }

    pub(super) fn filled(&mut self, data: EventData) {
        self.end_attempt();
        self.enter(Transition::Filled).stage = Stage::Filled(data);
    }

    /// The verdict and the duty to remove the container are one transition, so that no crash can
    /// part them. A container that the job never heard of is of no use to anyone, and always goes.
    pub(super) fn decide(&mut self, data: EventData, removes_on_failure: bool) {
        self.end_attempt();
        let (has_failed, has_container) = (data.error.is_some(), self.container().is_some());
        let removes = has_failed && (removes_on_failure || !has_container);
        let state = self.enter(Transition::Decided);
        state.stage = Stage::Decided(data);
        state.reassign(|holding| match holding.resource {
            Resource::Container(_) if removes => Some(Duty::Owed),
            Resource::Container(_) | Resource::Place => Some(Duty::Held),
            Resource::Creation(_) if removes && !has_container => Some(Duty::Owed),
            Resource::Creation(_) if removes => Some(Duty::Watched),
            Resource::Exec { .. } if has_failed => Some(Duty::Watched),
            _ => None,
        });
    }

    pub(super) fn adopt(&mut self, container: ContainerRef) {
        let state = self.enter(Transition::Adopted);
        state.watch_creation();
        state.let_go(|resource| matches!(resource, Resource::Container(_)));
        state.holdings.push(Holding { resource: Resource::Container(container), duty: Duty::Owed });
    }

    pub(super) fn removed(&mut self) {
        self.enter(Transition::Removed).reassign(|holding| match holding.resource {
            Resource::Container(_) => Some(Duty::Held),
            Resource::Exec { .. } => None,
            _ => Some(holding.duty),
        });
    }

    pub(super) fn seal(&mut self, event: &Event) {
        let state = self.enter(Transition::Sealed);
        state.stage = Stage::Sealed(event.to_json());
        state.let_go(|resource| *resource == Resource::Place);
        if event.data.compensation != Some(Compensation::Pending) {
            state.watch_creation();
        }
    }

    /// The sweep has found nothing to do for this. If it was owed, it is now watched. If it was
    /// watched, it is forgotten.
    pub(super) fn lower_duty(&mut self, resource: &Resource) {
        self.enter(Transition::Swept).reassign(|holding| match holding.duty {
            duty if holding.resource != *resource => Some(duty),
            Duty::Owed => Some(Duty::Watched),
            _ => None,
        });
    }

    fn enter(&mut self, transition: Transition) -> &mut State {
        (self.state.transition, self.state.updated_at) = (Some(transition), SystemTime::now());
        &mut self.state
    }

    /// Says whether there was an attempt to end.
    fn end_attempt(&mut self) -> bool {
        let was_open = std::mem::take(&mut self.is_attempt_open);
        self.state.open_attempts -= u32::from(was_open);
        was_open
    }
}

impl State {
    pub fn container(&self) -> Option<&ContainerRef> {
        self.holdings.iter().find_map(|holding| match &holding.resource {
            Resource::Container(container) => Some(container),
            _ => None,
        })
    }

    pub fn duty_for(&self, resource: &Resource) -> Option<Duty> {
        self.holdings
            .iter()
            .find(|holding| holding.resource == *resource)
            .map(|holding| holding.duty)
    }

    /// Whether an attempt has begun to write a directory that outlasts it.
    pub fn has_written(&self) -> bool {
        self.holdings.iter().any(|holding| matches!(holding.resource, Resource::Directory { .. }))
    }

    pub fn owes_removal(&self) -> bool {
        self.holdings.iter().any(|holding| holding.duty == Duty::Owed)
    }

    /// Whether this is a `create` job. That is known only until it is sealed.
    pub fn creates(&self) -> bool {
        let mut resources = self.holdings.iter().map(|holding| &holding.resource);
        resources.any(|resource| matches!(resource, Resource::Name(_) | Resource::Place))
    }

    /// The event of the verdict, once the job is sealed.
    pub fn verdict(&self) -> Option<Event> {
        let Stage::Sealed(body) = &self.stage else { return None };
        Event::parse(body).ok()
    }

    /// Whether the job has failed, and its container has been removed for that, or is to be.
    pub fn has_given_up_container(&self) -> bool {
        let compensation = self.verdict().and_then(|event| event.data.compensation);
        self.owes_removal()
            || self.transition == Some(Transition::Removed)
            || matches!(compensation, Some(Compensation::Removed | Compensation::Pending))
    }

    /// What the job is waiting for now.
    pub fn waiting_for(&self) -> Option<Wait> {
        let is_waiting =
            matches!(self.transition, Some(Transition::Waiting | Transition::Refunded));
        self.last_wait.filter(|_| is_waiting).map(|(wait, _)| wait)
    }

    /// How long ago the job began to wait for this. It is zero if it last waited for something else.
    pub fn time_waiting_for(&self, wait: Wait) -> Duration {
        self.began_waiting_for(wait).and_then(|since| since.elapsed().ok()).unwrap_or_default()
    }

    pub fn began_waiting_for(&self, wait: Wait) -> Option<SystemTime> {
        self.last_wait.filter(|(last, _)| *last == wait).map(|(_, since)| since)
    }

    fn note_wait(&mut self, wait: Option<Wait>) {
        if self.last_wait.map(|(last, _)| last) != wait {
            self.last_wait = wait.map(|wait| (wait, self.updated_at));
        }
    }

    fn hold(&mut self, resource: Resource) {
        if self.duty_for(&resource).is_none() {
            self.holdings.push(Holding { resource, duty: Duty::Held });
        }
    }

    fn let_go(&mut self, is_done: impl Fn(&Resource) -> bool) {
        self.holdings.retain(|holding| !is_done(&holding.resource));
    }

    /// Gives each holding a new duty, or lets go of it.
    fn reassign(&mut self, duty_of: impl Fn(&Holding) -> Option<Duty>) {
        self.holdings
            .retain_mut(|holding| duty_of(holding).map(|duty| holding.duty = duty).is_some());
    }

    fn watch_creation(&mut self) {
        self.reassign(|holding| match holding.resource {
            Resource::Creation(_) => Some(Duty::Watched),
            _ => Some(holding.duty),
        });
    }
}

#[cfg(test)]
mod tests {
    use longshore_messages::{ErrorCode, ErrorInfo, EventKind};

    use super::*;

    fn failure() -> EventData {
        let mut data = EventData::default();
        data.error = Some(ErrorInfo::new(ErrorCode::Timeout, "slow"));
        data
    }

    fn duties(record: &Record) -> Vec<(&str, Duty)> {
        record.holdings.iter().map(|held| (held.resource.to_columns().0, held.duty)).collect()
    }

    fn in_mid_copy() -> Record {
        let mut record = Record::new("job", Vec::new());
        record.reserve("box");
        record.begin_attempt();
        record.request_creation("box");
        record.created(ContainerRef::new("id", "box"), true);
        record.begin_writing(Some(("/app".to_owned(), true)), true);
        record.begin_execs(&["exec".to_owned()]);
        record
    }

    #[test]
    fn a_verdict_settles_what_is_owed() {
        let cases = [
            (EventData::default(), true, vec![("container", Duty::Held)]),
            (failure(), true, vec![("container", Duty::Owed), ("exec", Duty::Watched)]),
            (failure(), false, vec![("container", Duty::Held), ("exec", Duty::Watched)]),
        ];
        for (data, removes_on_failure, expected) in cases {
            let mut record = in_mid_copy();
            record.decide(data, removes_on_failure);
            assert_eq!((duties(&record), record.attempts, record.open_attempts), (expected, 1, 0));
        }
    }

    #[test]
    fn an_unanswered_creation_is_owed_until_the_engine_has_been_asked() {
        for (compensation, duty) in
            [(Compensation::Pending, Duty::Owed), (Compensation::Absent, Duty::Watched)]
        {
            let (mut record, mut data) = (Record::new("job", Vec::new()), failure());
            record.request_creation("box");
            record.decide(failure(), true);
            data.compensation = Some(compensation);
            record.seal(&Event::new(&EventKind::Failed, data));
            assert_eq!(duties(&record), [("creation", duty)]);
        }
    }

    #[test]
    fn only_a_death_leaves_an_attempt_open_and_only_a_refund_takes_one_back() {
        let mut record = Record::from(State::clone(&in_mid_copy()));
        record.begin_attempt();
        record.refund(Some(Wait::Engine));
        assert_eq!((record.attempts, record.open_attempts, record.outages), (1, 1, 1));
        assert_eq!(record.waiting_for(), Some(Wait::Engine));
        record.begin_attempt();
        record.retry();
        assert_eq!((record.attempts, record.open_attempts, record.waiting_for()), (2, 1, None));
    }

    #[test]
    fn a_start_costs_an_attempt_only_when_it_fails() {
        let mut record = in_mid_copy();
        record.filled(EventData::default());
        record.refund(None);
        assert_eq!(record.attempts, 1);
        record.retry();
        assert_eq!(record.attempts, 2);
    }

    #[test]
    fn a_discarded_container_takes_its_execs_along() {
        let mut record = in_mid_copy();
        record.discard();
        assert_eq!(duties(&record), [("name", Duty::Held), ("directory", Duty::Held)]);
        assert!(!record.saw_running);
    }
}
