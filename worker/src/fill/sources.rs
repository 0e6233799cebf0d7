//! Makes a local tree of each source of a job, and checks the limits before anything is written.

use std::{
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use hashlink::LruCache;
use longshore_messages::{Method, Source};

use super::{FillError, Loader, Note, Order, attempt::Attempt, plan::Wanted};
use crate::{
    source::{
        cache::Key,
        origin::{Fetch, Opened, Patience, STDIN},
        tree::{Limits, Tally, TreeError, TreeErrorKind},
    },
    telemetry::Phase,
};

const MAX_KEPT_SURVEYS: usize = 256;

/// What need not, or cannot, be done twice.
pub(super) struct Memo {
    /// The surveys of fetched trees, which never change.
    surveys: Mutex<LruCache<Key, Tally>>,
    /// What standard input held, for a job that has had to wait since it read that.
    stdin: Mutex<Option<Arc<Opened>>>,
}

impl Default for Memo {
    fn default() -> Self {
        Self { surveys: Mutex::new(LruCache::new(MAX_KEPT_SURVEYS)), stdin: Mutex::default() }
    }
}

impl Memo {
    pub fn forget_stdin(&self) {
        lock(&self.stdin).take();
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A source as a local tree.
pub struct Surveyed<'a> {
    /// Its position among the job's sources.
    pub index: usize,
    pub source: &'a Source,
    /// Its path in the container.
    pub dest: String,
    pub opened: Arc<Opened>,
    /// It is empty for a mount, unless the job prepares a snapshot.
    pub tally: Tally,
}

impl<'a> Surveyed<'a> {
    /// It is not counted yet.
    pub fn new(index: usize, source: &'a Source, opened: Arc<Opened>) -> Self {
        let name =
            Path::new(opened.tree.label()).file_name().filter(|_| !opened.tree.is_directory());
        let dest = match name {
            Some(name) if source.dest.ends_with('/') => {
                format!("{}{}", source.dest, name.display())
            }
            _ => source.dest.trim_end_matches('/').to_owned(),
        };
        Self { index, source, dest, opened, tally: Tally::default() }
    }

    pub(super) fn wanted(&self) -> Wanted<'_> {
        let Source { dest, into_directory, replace, .. } = self.source;
        let into_directory = *into_directory && !dest.ends_with('/');
        Wanted { dest: &self.dest, into_directory, replace: *replace }
    }

    /// A name for its content. For a `path`, that takes a survey with a fingerprint.
    pub(super) fn version(&self) -> String {
        let selection = self.opened.selection(self.source);
        selection.map_or_else(|| self.tally.fingerprint.to_string(), |key| key.to_string())
    }

    /// What is to be known by its version must hold just what the survey saw.
    pub(super) fn check_unchanged(&self, arrived: &Tally) -> Result<(), TreeError> {
        let changed = || TreeError::new(self.opened.tree.label(), TreeErrorKind::Changed);
        (arrived.fingerprint == self.tally.fingerprint).then_some(()).ok_or_else(changed)
    }

    pub(super) fn is_overlay(&self) -> bool {
        self.source.method == Method::Overlay
    }
}

pub(super) async fn open<'a>(attempt: &mut Attempt<'a>) -> Result<Vec<Surveyed<'a>>, FillError> {
    let Attempt { loader, order, .. } = *attempt;
    let (Order { job, progress, timings, .. }, settings) = (order, &loader.settings);
    let mut fetch = Fetch {
        origins: &loader.origins.for_one_job(),
        limits: settings.limits,
        progress,
        patience: Patience::new(
            settings.rules.stall_timeout,
            order.time_limit,
            order.first_attempt_at,
        ),
        wanted_since: order.wanted_since,
        takes_fingerprints: job.prepares(),
    };
    let mut surveyed = Vec::new();
    for (index, source) in job.sources.iter().enumerate() {
        let (is_path, opening) =
            (source.origin.path().is_some(), open_one(attempt, &fetch, index, source));
        // A path has nothing to fetch, and would only hide the time of those that do.
        let opened = if is_path && source.upload.is_none() {
            opening.await?
        } else {
            timings.time(Phase::Fetch, opening).await?
        };
        let tally = match source.method {
            Method::Overlay if !opened.tree.is_directory() => {
                return Err(TreeError::new(opened.tree.label(), TreeErrorKind::NotDirectory).into());
            }
            Method::Mount if !job.prepares() => Tally::default(),
            _ => timings.time(Phase::Survey, survey(loader, source, &opened, fetch.limits)).await?,
        };
        // A history counts even if it stays out of the tree.
        fetch.limits = fetch.limits.after(&tally);
        let unfetched = settings.limits.bytes.saturating_sub(progress.fetched_so_far());
        fetch.limits.bytes = fetch.limits.bytes.min(unfetched.max(1));
        if is_path && !opened.tree.is_directory() {
            attempt.journal.note(Note::NamedFile).await;
        }
        surveyed.push(Surveyed { tally, ..Surveyed::new(index, source, opened) });
    }
    Ok(surveyed)
}

async fn open_one(
    attempt: &mut Attempt<'_>,
    fetch: &Fetch<'_>,
    source_index: usize,
    source: &Source,
) -> Result<Arc<Opened>, FillError> {
    let (uploads, order) = (&attempt.loader.uploads, attempt.order);
    if uploads.needs(source) {
        let sent = Box::pin(uploads.open(&order.job.id, source, order.progress)).await?;
        return Ok(Arc::new(Box::pin(fetch.unpack(source, sent)).await?));
    }
    let is_stdin = source.origin.local_path() == Some(STDIN);
    let stdin = Some(&attempt.loader.memo.stdin).filter(|_| is_stdin);
    if let Some(opened) = stdin.and_then(|stdin| lock(stdin).clone()) {
        return Ok(opened);
    }
    if !attempt.journal.pins().contains_key(&source_index)
        && let Some(pin) = fetch.resolve(source).await?
    {
        attempt.journal.note(Note::Resolved { source_index, pin }).await;
    }
    let opened = Arc::new(fetch.open(source, attempt.journal.pins().get(&source_index)).await?);
    if let Some(stdin) = stdin {
        *lock(stdin) = Some(Arc::clone(&opened));
    }
    Ok(opened)
}

async fn survey(
    loader: &Loader,
    source: &Source,
    opened: &Opened,
    limits: Limits,
) -> Result<Tally, TreeError> {
    // The length of `dest` decides whether the tree's paths are too long.
    let key = opened.selection(source).map(|key| Key::of(&[&key, &source.dest.len()]));
    if let Some(tally) = key.as_ref().and_then(|key| lock(&loader.memo.surveys).get(key).cloned()) {
        return tally.check(limits, &opened.tree).map(|()| tally);
    }
    let tally = opened.tree.survey(limits, &loader.spare_streams).await?;
    if let Some(key) = key {
        lock(&loader.memo.surveys).insert(key, tally.clone());
    }
    Ok(tally)
}
