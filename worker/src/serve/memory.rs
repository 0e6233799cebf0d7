//! An intake that needs no broker: queues in memory, which behave as the broker's do.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use longshore_messages::ErrorInfo;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};
use tokio_util::sync::CancellationToken;

use crate::{
    outlet::Sender,
    sandbox::Hearing,
    schedule::{Core, Delivery, Demand, Intake, Parking, Settlement},
};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize, serde::Serialize,
)]
#[serde(rename_all = "snake_case")]
pub enum Queue {
    Jobs,
    Control,
    #[serde(skip)]
    Parked,
    Calls,
}

#[derive(Clone, Default)]
pub struct Queues(watch::Sender<State>);

#[derive(Default)]
struct State {
    /// A message keeps its position while a connection holds it.
    messages: BTreeMap<(Queue, u64), Message>,
    /// The last number that a message or a connection was given.
    counter: u64,
    /// The one connection that reads the control messages.
    reader: Option<u64>,
}

#[derive(Clone)]
struct Message {
    body: Arc<[u8]>,
    sender: Sender,
    ready_at: Instant,
    holder: Option<u64>,
    deliveries: u32,
}

/// One core's way to the queues.
#[derive(Clone)]
pub struct Connection {
    queues: Queues,
    number: u64,
}

impl Queues {
    pub fn send(&self, queue: Queue, body: &[u8], sender: Sender) {
        self.send_after(Duration::ZERO, queue, body.into(), sender);
    }

    pub fn connect(&self) -> Connection {
        Connection { queues: self.clone(), number: self.next_number() }
    }

    fn send_after(&self, delay: Duration, queue: Queue, body: Arc<[u8]>, sender: Sender) {
        let message =
            Message { body, sender, ready_at: Instant::now() + delay, holder: None, deliveries: 0 };
        let key = (queue, self.next_number());
        self.0.send_modify(|state| drop(state.messages.insert(key, message)));
    }

    fn next_number(&self) -> u64 {
        self.quietly(|state| {
            state.counter += 1;
            state.counter
        })
    }

    /// Makes a change that gives no connection anything new to take.
    fn quietly<T: Default>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut result = T::default();
        self.0.send_if_modified(|state| {
            result = change(state);
            false
        });
        result
    }
}

impl Connection {
    fn take(&self, queue: Queue) -> Option<Box<dyn Delivery>> {
        self.queues.quietly(|state| {
            let mut messages = state.messages.range_mut((queue, 0)..=(queue, u64::MAX));
            let (&key, message) =
                messages.find(|(_, it)| it.holder.is_none() && it.ready_at <= Instant::now())?;
            (message.holder, message.deliveries) = (Some(self.number), message.deliveries + 1);
            Some(Box::new(Held { connection: self.clone(), key, message: message.clone() }) as _)
        })
    }

    /// How many jobs it holds, and when the next postponed one is ready.
    fn jobs(&self) -> (usize, Option<Instant>) {
        let (state, now) = (self.queues.0.borrow(), Instant::now());
        let jobs = state.messages.range(..=(Queue::Jobs, u64::MAX)).map(|(_, job)| job);
        let held = jobs.clone().filter(|job| job.holder == Some(self.number)).count();
        (held, jobs.map(|job| job.ready_at).filter(|time| *time > now).min())
    }
}

#[async_trait]
impl Intake for Connection {
    async fn feed(&self, core: &Arc<Core>, is_done: &CancellationToken) -> Result<(), String> {
        let mut changes = self.queues.0.subscribe();
        loop {
            let asked_at = core.now();
            if self.queues.quietly(|state| *state.reader.get_or_insert(self.number) == self.number)
            {
                while let Some(delivery) = self.take(Queue::Control) {
                    core.take_control(delivery).await;
                }
                core.hear(Hearing::Until(asked_at));
            } else {
                core.hear(Hearing::Elsewhere);
            }
            while let Some(delivery) = self.take(Queue::Calls) {
                core.take_call(delivery).await;
            }
            let (demand, (held, ready_at)) = (core.demand(), self.jobs());
            let has_room = demand == Demand::Usual && held < core.context().rules.slots.into();
            if let Some(job) =
                (has_room || demand == Demand::More).then(|| self.take(Queue::Jobs)).flatten()
            {
                core.take_job(job);
                continue;
            }
            tokio::select! {
                biased;
                () = is_done.cancelled() => return Ok(()),
                _ = changes.changed() => {}
                () = core.wants_hearing() => {}
                () = core.demand_other_than(demand) => {}
                () = sleep_until(ready_at.unwrap_or_else(Instant::now)), if ready_at.is_some() => {}
            }
        }
    }

    async fn first_parked(&self) -> Parking {
        self.take(Queue::Parked).map_or(Parking::Empty, Parking::First)
    }
}

struct Held {
    connection: Connection,
    key: (Queue, u64),
    message: Message,
}

#[async_trait]
impl Delivery for Held {
    fn body(&self) -> &[u8] {
        &self.message.body
    }

    fn sender(&self) -> Sender {
        self.message.sender.clone()
    }

    fn age(&self) -> Option<Duration> {
        None
    }

    fn is_redelivered(&self) -> bool {
        self.message.deliveries > 1
    }

    fn is_ours(&self) -> bool {
        let state = self.connection.queues.0.borrow();
        state.messages.get(&self.key).is_some_and(|it| it.holder == Some(self.connection.number))
    }

    /// Its sender is this process, and still has it.
    async fn keep_as_dead(&self, _: &str, _: &ErrorInfo) {}

    async fn settle(&self, settlement: Settlement) {
        let (queues, Message { body, sender, .. }) =
            (&self.connection.queues, self.message.clone());
        match settlement {
            Settlement::Postpone(delay) => {
                queues.send_after(delay.duration(), Queue::Jobs, body, sender)
            }
            Settlement::Park => queues.send_after(Duration::ZERO, Queue::Parked, body, sender),
            Settlement::Done | Settlement::Requeue => {}
        }
        if self.is_ours() {
            queues.0.send_modify(|state| match settlement {
                Settlement::Requeue => {
                    _ = state.messages.entry(self.key).and_modify(|it| it.holder = None)
                }
                _ => _ = state.messages.remove(&self.key),
            });
        }
    }
}

#[cfg(test)]
impl Queues {
    pub fn count(&self) -> usize {
        self.0.borrow().messages.len()
    }

    /// Drops the jobs that nobody holds.
    pub fn purge_jobs(&self) {
        self.0.send_modify(|state| {
            state.messages.retain(|key, it| key.0 == Queue::Control || it.holder.is_some())
        });
    }
}

#[cfg(test)]
impl Connection {
    /// Gives back all that it holds, as when a connection is lost.
    pub fn close(&self) {
        self.queues.0.send_modify(|state| {
            state.reader.take_if(|reader| *reader == self.number);
            state
                .messages
                .values_mut()
                .for_each(|it| _ = it.holder.take_if(|holder| *holder == self.number));
        });
    }
}
