//! Runs all tasks of a schedule inside one, in an order that the seed decides. So a worker can be
//! frozen or killed at any of its waits.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::poll_fn,
    sync::{Arc, Mutex},
    task::{Context, Poll, Wake, Waker},
};

use futures_util::{future::BoxFuture, task::AtomicWaker};

/// The process of the engine, which is never struck.
pub const OUTSIDE: u32 = 0;

/// A process, and a number.
type Id = (u32, u64);

#[derive(Default)]
pub struct Tasks {
    state: Mutex<State>,
    runner: AtomicWaker,
}

#[derive(Default)]
struct State {
    resting: BTreeMap<Id, BoxFuture<'static, ()>>,
    woken: BTreeSet<Id>,
    frozen: BTreeSet<u32>,
    counter: u64,
}

struct Alarm(Arc<Tasks>, Id);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        let id = self.1;
        self.0.change(|state| state.woken.insert(id));
    }
}

impl Tasks {
    pub fn spawn(&self, process: u32, task: impl Future<Output = ()> + Send + 'static) {
        self.change(|state| {
            state.counter += 1;
            state.resting.insert((process, state.counter), Box::pin(task));
            state.woken.insert((process, state.counter));
        });
    }

    pub fn set_frozen(&self, process: u32, is_frozen: bool) {
        self.change(|state| {
            if is_frozen { state.frozen.insert(process) } else { state.frozen.remove(&process) }
        });
    }

    /// Dropping its tasks frees its locks, as the kernel would.
    pub fn kill(&self, is_victim: impl Fn(u32) -> bool) {
        let victims: Vec<_> =
            self.change(|state| state.resting.extract_if(.., |id, _| is_victim(id.0)).collect());
        drop(victims);
    }

    pub fn is_outside_idle(&self) -> bool {
        self.state.lock().unwrap().resting.keys().all(|id| id.0 != OUTSIDE)
    }

    /// Never returns.
    pub async fn run(self: &Arc<Self>, mut rng: fastrand::Rng) {
        let running = poll_fn(|context| {
            while let Some((id, mut task)) = self.next(&mut rng) {
                let waker = Waker::from(Arc::new(Alarm(Arc::clone(self), id)));
                if task.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
                    self.state.lock().unwrap().resting.insert(id, task);
                }
            }
            self.runner.register(context.waker());
            Poll::Pending
        });
        tokio::task::unconstrained(running).await
    }

    fn next(&self, rng: &mut fastrand::Rng) -> Option<(Id, BoxFuture<'static, ()>)> {
        let State { resting, woken, frozen, .. } = &mut *self.state.lock().unwrap();
        woken.retain(|id| resting.contains_key(id));
        let id = *rng.choice(Vec::from_iter(woken.iter().filter(|id| !frozen.contains(&id.0))))?;
        woken.remove(&id);
        resting.remove_entry(&id)
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state.lock().unwrap());
        self.runner.wake();
        result
    }
}
