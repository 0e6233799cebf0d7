//! The names of a pool's queues and of the exchange.

use std::{fmt, str::FromStr};

/// The topic exchange that carries every event, with the routing key `POOL.KIND.JOB_ID`.
pub const EVENTS_EXCHANGE: &str = "longshore.events";

/// The name of a pool: the workers on one host that share an engine and a state directory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pool(String);

/// The text cannot name a pool.
#[derive(Debug, thiserror::Error)]
#[error("a pool's name is 1 to 64 lower-case letters, digits, `_` and `-`")]
#[non_exhaustive]
pub struct InvalidPool;

impl Pool {
    /// The name itself.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Where producers publish jobs.
    pub fn jobs_queue(&self) -> String {
        format!("longshore.jobs.{self}")
    }

    /// Where terminal events wait, for a day, for one reader.
    pub fn results_queue(&self) -> String {
        format!("longshore.results.{self}")
    }

    /// Where rejected messages are kept.
    pub fn dead_queue(&self) -> String {
        format!("longshore.dead.{self}")
    }

    /// Where producers publish a [`Control`](crate::Control) message.
    pub fn control_queue(&self) -> String {
        format!("longshore.control.{self}")
    }

    /// Where producers publish a [`Call`](crate::Call). It exists only while a worker reads it.
    pub fn calls_queue(&self) -> String {
        format!("longshore.calls.{self}")
    }

    /// The same for the steps of uploads, which would hold up other calls.
    pub fn uploads_queue(&self) -> String {
        format!("longshore.calls.{self}.uploads")
    }
}

impl Default for Pool {
    fn default() -> Self {
        Self("default".to_owned())
    }
}

impl FromStr for Pool {
    type Err = InvalidPool;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-');
        let valid = (1..=64).contains(&name.len()) && name.bytes().all(allowed);
        valid.then(|| Self(name.to_owned())).ok_or(InvalidPool)
    }
}

impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
