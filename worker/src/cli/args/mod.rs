//! Flags that several commands share.

mod broker;
mod global_ignore;
mod job;
mod source;
mod worker;

use std::time::Duration;

use longshore_messages::Renew;

pub(super) use self::{
    broker::BrokerArgs,
    job::JobArgs,
    worker::{CacheArgs, ImportLimitArgs, ListenArgs, LocalArgs, StateArgs, WorkerArgs, size},
};

/// Seconds, or a time with units.
pub(super) fn duration(text: &str) -> Result<Duration, &'static str> {
    let parsed = text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text));
    parsed.map_err(|_| "expected seconds, or a time such as 90s, 25m or 1h30m")
}

/// The length of a lease.
pub(super) fn ttl(text: &str) -> Result<Duration, &'static str> {
    let is_valid = |ttl: &Duration| ttl.subsec_nanos() == 0 && Renew::new("any", *ttl).is_ok();
    Some(duration(text)?)
        .filter(is_valid)
        .ok_or("expected whole seconds, from 1 second to 10 years")
}

pub(super) fn time_limit(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?).filter(|limit| !limit.is_zero()).ok_or("must be more than zero")
}
