//! Flags that several commands share.

mod broker;
mod job;
mod source;
mod worker;

use std::time::Duration;

pub(super) use self::{
    broker::BrokerArgs,
    job::{JobArgs, body_of},
    source::Reader,
    worker::{CacheArgs, ImportLimitArgs, ListenArgs, StateArgs, WorkerArgs, size},
};

/// Seconds, or a time with units.
pub(super) fn duration(text: &str) -> Result<Duration, &'static str> {
    let parsed = text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text));
    parsed.map_err(|_| "expected seconds, or a time such as 90s, 25m or 1h30m")
}

pub(super) fn time_limit(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?).filter(|limit| !limit.is_zero()).ok_or("must be more than zero")
}
