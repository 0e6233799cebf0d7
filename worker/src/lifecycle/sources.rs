//! Makes a local tree of each source of a job, and checks the limits before anything is written.

use std::{sync::Arc, time::SystemTime};

use longshore_messages::{Method, Source};

use super::{JobError, Wait, job::Run, watchdog::Watchdog};
use crate::{
    origin::{Fetch, Opened, Patience},
    progress::Progress,
    telemetry::Phase,
    tree::Tally,
};

/// A source as a local tree.
pub struct Surveyed<'a> {
    pub source: &'a Source,
    pub opened: Opened,
    /// It is empty for a mount.
    pub tally: Tally,
}

impl<'a> Run<'a> {
    pub async fn open_sources(
        &mut self,
        progress: &Arc<Progress>,
    ) -> Result<Vec<Surveyed<'a>>, JobError> {
        let (lifecycle, job, timings, now) =
            (self.lifecycle, self.job, self.timings, SystemTime::now());
        let (origins, settings) = (&lifecycle.origins, &lifecycle.settings);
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
                Method::Mount => Tally::default(),
                _ => timings.time(Phase::Survey, opened.tree.survey(fetch.limits)).await?,
            };
            fetch.limits = fetch.limits.after(&tally);
            surveyed.push(Surveyed { source, opened, tally });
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
