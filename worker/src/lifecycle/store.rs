//! What a life cycle remembers: a ledger on a thread of its own, or for `import` next to nothing.
//!
//! Without a ledger no other job is known, so every lock is free and every question about other
//! jobs gets the default answer.

use std::{
    io,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc},
};

use longshore_messages::ContainerRef;
use tokio::sync::oneshot;

use super::{Ledger, LedgerError, Record, Stage, ledger::Backlog};
use crate::{
    backoff::Backoff,
    file_lock::{Guard, Lock},
};

type Call = Box<dyn FnOnce(&Ledger) + Send>;

#[derive(Default)]
pub struct Store {
    /// The way to the ledger's thread, if there is a ledger.
    calls: Option<mpsc::Sender<Call>>,
    /// The directory for the lists of what unfinished jobs have written.
    lists: Option<PathBuf>,
    /// Without a ledger, this holds the one job that is under way.
    unfinished: Mutex<Option<Record>>,
    /// Each clone is a call that has failed, and is being repeated.
    failing_calls: Arc<()>,
}

impl Store {
    /// Moves the ledger to a new thread, which ends with the store.
    pub fn durable(ledger: Ledger) -> io::Result<Self> {
        let (calls, received) = mpsc::channel::<Call>();
        let lists = Some(ledger.lists_directory());
        let serve = move || received.into_iter().for_each(|call| call(&ledger));
        std::thread::Builder::new().name("ledger".to_owned()).spawn(serve)?;
        Ok(Self { calls: Some(calls), lists, ..Self::default() })
    }

    pub(super) fn is_durable(&self) -> bool {
        self.calls.is_some()
    }

    /// Whether something is waiting for the ledger to work again.
    pub fn is_failing(&self) -> bool {
        Arc::strong_count(&self.failing_calls) > 1
    }

    async fn try_call<T: Default + Send + 'static>(
        &self,
        call: impl FnOnce(&Ledger) -> Result<T, LedgerError> + Send + 'static,
    ) -> Result<T, LedgerError> {
        let Some(calls) = &self.calls else { return Ok(T::default()) };
        let (answer, answered) = oneshot::channel();
        let _ = calls.send(Box::new(move |ledger| drop(answer.send(call(ledger)))));
        answered.await.unwrap_or(Err(LedgerError::ThreadEnded))
    }

    /// Repeats a call until it works. While the disk is full a job waits here, unacknowledged, and
    /// loses nothing.
    pub(super) async fn call<T: Default + Send + 'static>(
        &self,
        call: impl Fn(&Ledger) -> Result<T, LedgerError> + Send + Sync + 'static,
    ) -> T {
        let (call, mut failing) = (Arc::new(call), None);
        loop {
            let call = Arc::clone(&call);
            match self.try_call(move |ledger| call(ledger)).await {
                Ok(answer) => return answer,
                Err(error) => tracing::error!(%error, "waiting for the ledger"),
            }
            let (backoff, _) =
                failing.get_or_insert_with(|| (Backoff::new(), Arc::clone(&self.failing_calls)));
            backoff.pause().await;
        }
    }

    /// Like [`Self::call`], for a call that takes one id or name.
    pub(super) async fn call_on<T: Default + Send + 'static>(
        &self,
        key: &str,
        call: fn(&Ledger, &str) -> Result<T, LedgerError>,
    ) -> T {
        let key = key.to_owned();
        self.call(move |ledger| call(ledger, &key)).await
    }

    fn unfinished(&self) -> MutexGuard<'_, Option<Record>> {
        self.unfinished.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) async fn load(&self, job_id: &str) -> Option<Record> {
        if !self.is_durable() {
            return self.unfinished().take().filter(|record| record.job_id == job_id);
        }
        self.call_on(job_id, Ledger::record).await
    }

    pub(super) async fn save(&self, record: &Record, job_lock: &Guard) {
        let record = record.clone();
        if !self.is_durable() {
            *self.unfinished() =
                Some(record).filter(|record| !matches!(record.stage, Stage::Sealed(_)));
            return;
        }
        // The write goes ahead even if this future is dropped, so it keeps the lock until it is done.
        let job_lock = job_lock.clone();
        self.call(move |ledger| {
            let _held = &job_lock;
            ledger.save(&record)
        })
        .await;
    }

    /// Like [`Self::save`], for a record that has taken a place. Says whether there was one.
    pub(super) async fn save_if_room(
        &self,
        record: &Record,
        job_lock: &Guard,
        limit: u32,
        must_queue: bool,
    ) -> bool {
        let (record, job_lock) = (record.clone(), job_lock.clone());
        self.call(move |ledger| {
            let _held = &job_lock;
            ledger.save_if_room(&record, limit, must_queue)
        })
        .await
    }

    /// `None` if someone else holds it.
    pub(super) async fn lock_job(&self, job_id: &str) -> Option<Guard> {
        self.guard(self.call_on(job_id, Ledger::lock_job).await)
    }

    /// `None` if someone else holds it. Take the job's lock first.
    pub(super) async fn lock_container(&self, container_id: &str) -> Option<Guard> {
        self.guard(self.call_on(container_id, Ledger::lock_container).await)
    }

    /// `None` if someone else holds it.
    pub(super) async fn lock_pull(&self, image: &str) -> Option<Guard> {
        self.guard(self.call_on(image, Ledger::lock_pull).await)
    }

    fn guard(&self, lock: Option<Lock>) -> Option<Guard> {
        (lock.is_some() || !self.is_durable()).then(|| lock.into())
    }

    pub async fn cancel(&self, job_id: &str) {
        self.call_on(job_id, Ledger::cancel).await;
    }

    pub(super) async fn is_cancelled(&self, job_id: &str) -> bool {
        self.call_on(job_id, Ledger::is_cancelled).await
    }

    pub(super) async fn is_released(&self, job_id: &str) -> bool {
        self.call_on(job_id, Ledger::is_released).await
    }

    pub(super) async fn busy_container(&self, name_or_id: &str) -> Option<ContainerRef> {
        self.call_on(name_or_id, Ledger::busy_container).await
    }

    pub(super) async fn who_owes_removal(&self, container_id: &str) -> Option<String> {
        self.call_on(container_id, Ledger::who_owes_removal).await
    }

    pub(super) async fn execs_in(&self, container_id: &str) -> Vec<String> {
        self.call_on(container_id, Ledger::execs_in).await
    }

    pub(super) async fn is_reserved(&self, name: &str, job_id: &str) -> bool {
        let (name, job_id) = (name.to_owned(), job_id.to_owned());
        self.call(move |ledger| ledger.is_reserved(&name, &job_id)).await
    }

    /// The file for the list of what a job has written of one source. `None` without a ledger.
    pub(super) fn list_of_written(&self, job_id: &str, source_index: usize) -> Option<PathBuf> {
        self.lists.as_ref().map(|directory| directory.join(format!("{job_id}.{source_index}")))
    }

    /// This is tried once only, since a scrape must not wait for a ledger that is failing.
    pub async fn backlog(&self) -> Result<Backlog, LedgerError> {
        self.try_call(Ledger::backlog).await
    }
}
