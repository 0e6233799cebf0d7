//! The time, as the ledger stores it. The clock is passed in, so that a test can run it faster.

use std::{
    ops::{Add, Sub},
    sync::Arc,
    time::{Duration, SystemTime},
};

use longshore_messages::Timestamp;
use serde::{Deserialize, Serialize};

/// Milliseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub i64);

pub type Clock = Arc<dyn Fn() -> Time + Send + Sync>;

pub fn system() -> Clock {
    Arc::new(|| SystemTime::now().into())
}

impl Time {
    /// It is zero if `earlier` is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0).max(0).unsigned_abs())
    }
}

fn milliseconds(span: Duration) -> i64 {
    span.as_millis().try_into().unwrap_or(i64::MAX)
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(milliseconds(span)))
    }
}

impl Sub<Duration> for Time {
    type Output = Self;

    fn sub(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(milliseconds(span)))
    }
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Self {
        Self(milliseconds(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()))
    }
}

impl From<Time> for SystemTime {
    fn from(time: Time) -> Self {
        Self::UNIX_EPOCH + time.since(Time(0))
    }
}

impl From<Timestamp> for Time {
    fn from(time: Timestamp) -> Self {
        SystemTime::from(time).into()
    }
}

impl From<Time> for Timestamp {
    fn from(time: Time) -> Self {
        SystemTime::from(time).into()
    }
}
