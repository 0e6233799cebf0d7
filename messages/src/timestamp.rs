//! A point in time, written as RFC 3339.

use std::{borrow::Cow, fmt, str::FromStr, time::SystemTime};

use chrono::{DateTime, Datelike, SecondsFormat, Utc};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A point in time, written as RFC 3339 in UTC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(DateTime<Utc>);

/// The text is not an RFC 3339 time.
#[derive(Debug, thiserror::Error)]
#[error("expected an RFC 3339 time with its zone, such as 2030-01-31T12:00:00Z")]
#[non_exhaustive]
pub struct InvalidTimestamp;

impl Timestamp {
    /// The present moment.
    pub fn now() -> Self {
        Self(Utc::now())
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        Self(time.into())
    }
}

impl From<Timestamp> for SystemTime {
    fn from(time: Timestamp) -> Self {
        time.0.into()
    }
}

impl FromStr for Timestamp {
    type Err = InvalidTimestamp;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // `date` and Python's `strftime` write the zone without its colon.
        let without_colon = |_| DateTime::parse_from_str(text, "%Y-%m-%dT%H:%M:%S%.f%z");
        let time = DateTime::parse_from_rfc3339(text)
            .or_else(without_colon)
            .map_err(|_| InvalidTimestamp)?
            .to_utc();
        // The zone can push the year out of what RFC 3339 can write.
        (0..=9999).contains(&time.year()).then_some(Self(time)).ok_or(InvalidTimestamp)
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.to_rfc3339_opts(SecondsFormat::Millis, true))
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

impl JsonSchema for Timestamp {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Timestamp".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "format": "date-time"})
    }
}
