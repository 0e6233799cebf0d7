//! Locks on jobs, containers and sandboxes, and who holds them. The kernel frees those of a process
//! that dies. One that is frozen keeps them, but stops giving its sign of life.

use std::{
    collections::BTreeMap,
    fmt, fs, io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use crate::{
    clock::Time,
    file_lock::{self, Guard, Lock},
    printable,
};

pub(super) const DIRECTORY: &str = "locks";
/// A worker that has given no sign of life for this long counts as frozen.
const SILENCE: Duration = Duration::from_secs(5);

/// Take them in this order.
#[derive(Clone, Copy)]
pub enum Key<'a> {
    /// Its holder serves this program, or cleans up after it.
    Program(&'a str),
    /// Its holder runs the job. Valid job ids are safe as file names.
    Job(&'a str),
    /// Its holder reconciles the sandbox in this row.
    Sandbox(i64),
    /// Its holder reconciles the snapshot with this id.
    Snapshot(&'a str),
    /// Its holder writes to the container with this id, or removes it. All pools share it.
    Container(&'a str),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Use {
    Free,
    Working,
    /// Its holder is frozen, and must not be waited for.
    Frozen,
}

#[derive(Debug, serde::Serialize, serde::Deserialize)]
pub struct Holder {
    /// Its host's name and its number, as in events.
    pub process: String,
    pub locks: Vec<String>,
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (host, pid) = self.process.rsplit_once('-').unwrap_or(("", &self.process));
        f.write_str(&printable::text(format!("process {pid} on {host}")))
    }
}

pub struct Locks {
    home: Arc<dyn Home>,
    pool: String,
    /// The name of the lock that stands for this process. Each other lock that it holds bears that.
    own: String,
}

/// Where locks are kept. Each has a name, a note, and the time at which it was last touched.
trait Home: Send + Sync {
    fn take(&self, name: &str, note: &str) -> io::Result<Option<Guard>>;
    /// `None` if nobody holds it.
    fn look(&self, name: &str) -> Option<(String, Time)>;
    fn touch(&self, name: &str, now: Time);
    fn names(&self) -> Vec<String>;
}

impl Locks {
    pub(super) fn in_directory(directory: &Path, pool: &str, process: &str) -> Self {
        Self::new(Arc::new(Files(directory.join(DIRECTORY))), pool, process)
    }

    pub(super) fn in_memory(pool: &str, process: &str) -> Self {
        Self::new(Arc::new(Memory::default()), pool, process)
    }

    #[cfg(test)]
    pub(super) fn for_process(&self, process: &str) -> Self {
        Self::new(Arc::clone(&self.home), &self.pool, process)
    }

    fn new(home: Arc<dyn Home>, pool: &str, process: &str) -> Self {
        // Processes in different containers may have one name.
        let own = format!("worker.{pool}.{}~{}", process.replace('/', "_"), uuid::Uuid::new_v4());
        Self { home, pool: pool.to_owned(), own }
    }

    pub(super) fn try_take(&self, key: Key<'_>) -> io::Result<Option<Guard>> {
        self.home.take(&self.name_of(key), &self.own)
    }

    pub fn use_of(&self, key: Key<'_>, now: Time) -> Use {
        match self.home.look(&self.name_of(key)) {
            None => Use::Free,
            Some((worker, _)) if self.is_frozen(&worker, now) => Use::Frozen,
            Some(_) => Use::Working,
        }
    }

    /// Lists this worker and its grants for as long as the guard is held.
    pub fn register(&self, grants: &str, now: Time) -> io::Result<Option<Guard>> {
        // What killed workers have left is deleted by locking it and letting go.
        self.workers().for_each(|stale| drop(self.home.take(&stale, "")));
        self.home.take(&self.own, grants).inspect(|_| self.show_life(now))
    }

    /// A worker must call this every second or so.
    pub fn show_life(&self, now: Time) {
        self.home.touch(&self.own, now);
    }

    /// The different sets of grants that the pool's live workers have.
    pub fn grants_in_use(&self) -> Vec<String> {
        let notes = self.workers().filter_map(|worker| Some(self.home.look(&worker)?.0));
        let mut grants: Vec<_> = notes.filter(|grants| !grants.is_empty()).collect();
        grants.sort_unstable();
        grants.dedup();
        grants
    }

    pub(super) fn frozen_workers(&self, now: Time) -> Vec<Holder> {
        let holder = |worker: String| {
            let is_its =
                |name: &String| self.home.look(name).is_some_and(|(note, _)| note == worker);
            let locks = self.home.names().into_iter().filter(is_its).collect();
            let process = worker.splitn(3, '.').last().and_then(|rest| rest.split('~').next());
            Holder { process: process.unwrap_or_default().to_owned(), locks }
        };
        self.workers().filter(|worker| self.is_frozen(worker, now)).map(holder).collect()
    }

    fn is_frozen(&self, worker: &str, now: Time) -> bool {
        // This process may just have thawed itself.
        worker != self.own && self.home.look(worker).is_some_and(|(_, at)| now.since(at) > SILENCE)
    }

    fn workers(&self) -> impl Iterator<Item = String> {
        let prefix = format!("worker.{}.", self.pool);
        self.home.names().into_iter().filter(move |name| name.starts_with(&prefix))
    }

    fn name_of(&self, key: Key<'_>) -> String {
        match key {
            Key::Program(id) => format!("program.{id}"),
            Key::Job(id) => format!("job.{}.{id}", self.pool),
            Key::Sandbox(row) => format!("sandbox.{row}"),
            Key::Snapshot(id) => format!("snapshot.{id}"),
            Key::Container(id) => format!("container.{id}"),
        }
    }
}

struct Files(PathBuf);

impl Home for Files {
    fn take(&self, name: &str, note: &str) -> io::Result<Option<Guard>> {
        let Some(mut lock) = Lock::try_take(self.0.join(name))? else { return Ok(None) };
        // On a full disk the lock serves without its note.
        let _ = lock.write(note);
        Ok(Some(Guard::of(lock)))
    }

    fn look(&self, name: &str) -> Option<(String, Time)> {
        let path =
            Some(self.0.join(name)).filter(|path| path.is_file() && file_lock::is_locked(path))?;
        let touched_at = path.metadata().and_then(|found| found.modified()).ok()?;
        Some((fs::read_to_string(path).unwrap_or_default(), touched_at.into()))
    }

    fn touch(&self, name: &str, now: Time) {
        let _ = fs::File::open(self.0.join(name)).and_then(|file| file.set_modified(now.into()));
    }

    fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    }
}

#[derive(Clone, Default)]
struct Memory(Arc<Mutex<BTreeMap<String, (String, Time)>>>);

struct Held(Memory, String);

impl Drop for Held {
    fn drop(&mut self) {
        self.0.held().remove(&self.1);
    }
}

impl Memory {
    fn held(&self) -> MutexGuard<'_, BTreeMap<String, (String, Time)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Home for Memory {
    fn take(&self, name: &str, note: &str) -> io::Result<Option<Guard>> {
        let mut held = self.held();
        if held.contains_key(name) {
            return Ok(None);
        }
        held.insert(name.to_owned(), (note.to_owned(), Time::default()));
        Ok(Some(Guard::of(Held(self.clone(), name.to_owned()))))
    }

    fn look(&self, name: &str) -> Option<(String, Time)> {
        self.held().get(name).cloned()
    }

    fn touch(&self, name: &str, now: Time) {
        self.held().entry(name.to_owned()).and_modify(|(_, at)| *at = now);
    }

    fn names(&self) -> Vec<String> {
        self.held().keys().cloned().collect()
    }
}
