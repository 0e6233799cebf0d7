//! The data of an import's events.

use std::time::Duration;

use longshore_messages::{Compensation, ErrorCode, Event, EventData, EventKind, Metadata};

use super::Filled;
use crate::failure::Failure;

/// Who reports.
pub struct Author {
    pub pool: String,
    pub worker: String,
}

impl Author {
    /// This process, by its host and its pid.
    pub fn this_process(pool: impl Into<String>) -> Self {
        let system = rustix::system::uname();
        let worker = format!("{}-{}", system.nodename().to_string_lossy(), std::process::id());
        Self { pool: pool.into(), worker }
    }

    /// The fields that every event has.
    pub fn about(&self, job_id: &str, metadata: Option<&Metadata>, attempt: u32) -> EventData {
        let mut data = EventData::default();
        data.job_id = job_id.to_owned();
        data.pool.clone_from(&self.pool);
        data.worker.clone_from(&self.worker);
        data.attempt = attempt;
        data.metadata = metadata.cloned();
        data
    }
}

/// Adds the fields of a verdict, all but `compensation`.
pub fn verdict(mut data: EventData, outcome: Result<Filled, Failure>, took: Duration) -> EventData {
    data.duration_ms = Some(took.as_millis() as u64);
    data.warnings = Some(Vec::new());
    match outcome {
        Ok(filled) => (data.sources, data.warnings) = (Some(filled.sources), Some(filled.warnings)),
        Err(failure) => data.error = Some(failure.into()),
    }
    data
}

pub fn verdict_event(data: EventData) -> Event {
    Event::new(if data.error.is_some() { &EventKind::Failed } else { &EventKind::Succeeded }, data)
}

/// The compensation of a failed job that removes nothing.
pub fn without_removal(data: &EventData) -> Compensation {
    match data.error.as_ref().map(|error| &error.code) {
        Some(ErrorCode::ContainerNotFound) => Compensation::Absent,
        // After an engine error we cannot know that there was none.
        Some(
            ErrorCode::ContainerNotManaged | ErrorCode::ContainerExists | ErrorCode::EngineError,
        ) => Compensation::Kept,
        _ if data.container.is_some() => Compensation::Kept,
        _ => Compensation::Absent,
    }
}
