//! Starts the core's tasks, and notices one that dies.

use std::{convert::Infallible, panic::AssertUnwindSafe, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

/// It is passed in, so that a test can freeze or kill all of a worker's tasks.
pub type Spawn = Arc<dyn Fn(BoxFuture<'static, ()>) + Send + Sync>;

#[derive(Clone)]
pub struct Supervisor {
    spawn: Spawn,
    /// The name of the first task that has died.
    dead: watch::Sender<Option<&'static str>>,
}

impl Default for Supervisor {
    fn default() -> Self {
        Self::new(Arc::new(|task| drop(tokio::spawn(task))))
    }
}

impl Supervisor {
    pub fn new(spawn: Spawn) -> Self {
        Self { spawn, dead: watch::Sender::default() }
    }

    /// Its tasks end when the guard is dropped.
    pub fn scoped() -> (Self, DropGuard) {
        let end = CancellationToken::new();
        let guard = end.clone().drop_guard();
        (
            Self::new(Arc::new(move |task| {
                drop(tokio::spawn(end.clone().run_until_cancelled_owned(task)))
            })),
            guard,
        )
    }

    /// A task dies only by a bug, which leaves its work undone for good.
    pub fn spawn(&self, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        let dead = self.dead.clone();
        (self.spawn)(Box::pin(async move {
            if AssertUnwindSafe(task).catch_unwind().await.is_err() {
                tracing::error!(
                    task = name,
                    "a task has died; restart the worker, and please report this as a bug"
                );
                dead.send_modify(|first| _ = first.get_or_insert(name));
            }
        }));
    }

    pub fn keep_running(
        &self,
        name: &'static str,
        task: impl Future<Output = Infallible> + Send + 'static,
    ) {
        self.spawn(name, task.map(drop));
    }

    pub fn dead_task(&self) -> Option<&'static str> {
        *self.dead.borrow()
    }

    /// Returns once a task has died, with its name.
    pub async fn death(&self) -> &'static str {
        let _ = self.dead.subscribe().wait_for(Option::is_some).await;
        self.dead_task().unwrap_or_default()
    }
}
