//! Makes a local tree of each source of a job, and checks the limits before anything is written.

use std::{
    collections::HashMap,
    path::Path,
    sync::{Arc, Mutex, PoisonError},
    time::SystemTime,
};

use longshore_messages::{Method, Source};

use super::{
    JobError, Lifecycle, Wait,
    identity::{self, Detail},
    job::Run,
    watchdog::Watchdog,
};
use crate::{
    fill::plan::Wanted,
    progress::Progress,
    source::{
        cache::Key,
        origin::{Fetch, Opened, Patience},
        tree::{Limits, Tally, TreeError, TreeErrorKind},
    },
    telemetry::Phase,
};

const MAX_KEPT_SURVEYS: usize = 256;

/// The surveys of fetched trees, which never change.
pub(super) type Surveys = Mutex<HashMap<Key, Tally>>;

/// A source as a local tree.
pub struct Surveyed<'a> {
    /// Its position among the job's sources.
    pub index: usize,
    pub source: &'a Source,
    /// Its path in the container.
    pub dest: String,
    pub opened: Opened,
    /// It is empty for a mount.
    pub tally: Tally,
}

impl<'a> Surveyed<'a> {
    /// It is not counted yet.
    pub fn new(index: usize, source: &'a Source, opened: Opened) -> Self {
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

    pub(super) fn is_overlay(&self) -> bool {
        self.source.method == Method::Overlay
    }
}

impl Lifecycle {
    async fn survey(
        &self,
        source: &Source,
        opened: &Opened,
        limits: Limits,
    ) -> Result<Tally, TreeError> {
        let surveys = || self.surveys.lock().unwrap_or_else(PoisonError::into_inner);
        // The length of `dest` decides whether the tree's paths are too long.
        let key = opened.selection(source).map(|key| Key::of(&[&key, &source.dest.len()]));
        if let Some(tally) = key.as_ref().and_then(|key| surveys().get(key).cloned()) {
            return tally.check(limits, &opened.tree).map(|()| tally);
        }
        let tally = opened.tree.survey(limits, &self.spare_streams).await?;
        let mut surveys = surveys();
        if surveys.len() >= MAX_KEPT_SURVEYS {
            surveys.clear();
        }
        surveys.extend(key.map(|key| (key, tally.clone())));
        Ok(tally)
    }
}

impl<'a> Run<'a> {
    pub async fn open_sources(
        &mut self,
        progress: &Arc<Progress>,
    ) -> Result<Vec<Surveyed<'a>>, JobError> {
        let (lifecycle, job, timings, now) =
            (self.lifecycle, self.job, self.timings, SystemTime::now());
        let (origins, settings) = (&lifecycle.origins.for_one_job(), &lifecycle.settings);
        job.sources.iter().try_for_each(|source| origins.check_url(source))?;
        let time_limit = Watchdog::start(lifecycle, job).time_limit();
        let first_attempt_at = self.record.first_attempt_at.unwrap_or(now);
        let mut fetch = Fetch {
            origins,
            limits: settings.limits,
            progress,
            patience: Patience::new(settings.stall_timeout, time_limit, first_attempt_at),
            wanted_since: self.record.began_waiting_for(Wait::Fetch).unwrap_or(now),
        };

        let mut surveyed = Vec::new();
        for (index, source) in job.sources.iter().enumerate() {
            let opening = async {
                if !self.record.pins.contains_key(&index)
                    && let Some(pin) = fetch.resolve(source).await?
                {
                    self.apply(|record| record.resolve(index, pin)).await;
                }
                fetch.open(source, self.record.pins.get(&index)).await
            };
            // A path has nothing to fetch, and would only hide the time of those that do.
            let opened = match source.path.is_empty() {
                true => timings.time(Phase::Fetch, opening).await?,
                false => opening.await?,
            };
            let tally = match source.method {
                Method::Overlay if !opened.tree.is_directory() => {
                    return Err(
                        TreeError::new(opened.tree.label(), TreeErrorKind::NotDirectory).into()
                    );
                }
                Method::Mount => Tally::default(),
                _ => {
                    timings
                        .time(Phase::Survey, lifecycle.survey(source, &opened, fetch.limits))
                        .await?
                }
            };
            // A history counts even if it stays out of the tree.
            fetch.limits = fetch.limits.after(&tally);
            let unfetched = settings.limits.bytes.saturating_sub(progress.fetched_so_far());
            fetch.limits.bytes = fetch.limits.bytes.min(unfetched.max(1));
            if !opened.tree.is_directory() && !source.path.is_empty() {
                self.record.extend_fingerprint(identity::fingerprint(job, Detail::Slashes));
            }
            surveyed.push(Surveyed { tally, ..Surveyed::new(index, source, opened) });
        }
        Ok(surveyed)
    }

    /// Whether another job is fetching one of this job's sources.
    pub fn is_being_fetched(&self) -> bool {
        let (origins, pins) = (&self.lifecycle.origins, &self.record.pins);
        let mut sources = self.job.sources.iter().enumerate();
        sources.any(|(index, source)| origins.is_being_fetched(source, pins.get(&index)))
    }
}
