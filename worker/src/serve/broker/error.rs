//! How talking to the broker fails. No message here holds the URL's password.

use std::path::PathBuf;

use lapin::{
    ErrorKind,
    protocol::{AMQPErrorKind, AMQPSoftError},
};

use crate::printable;

#[derive(Debug, thiserror::Error)]
pub enum BrokerError {
    #[error(
        "the broker's URL is not valid; write amqp://USER:PASSWORD@HOST:PORT/VHOST or amqps://..., and percent-encode characters such as `/`, `#` and `@` in the password"
    )]
    InvalidUrl,
    #[error(
        "certificates were given, but the broker's URL does not begin with amqps://; change it, or leave them out"
    )]
    TlsWithoutAmqps,
    #[error("cannot read {}: {cause}", printable::path(.file))]
    UnreadableFile { file: PathBuf, cause: std::io::Error },
    #[error(
        "cannot connect to the broker at {address}: {cause}; check that it runs, and the URL, credentials and certificates"
    )]
    Unreachable { address: String, cause: String },
    #[error("the broker said: {}", printable::text(.0.to_string()))]
    Protocol(#[from] lapin::Error),
    #[error(
        "the broker did not answer in time; it may have a memory or disk alarm, or a queue without a leader"
    )]
    TimedOut,
    #[error(
        "the queue {0} does not exist; check --pool, then start a worker or run `longshore declare`"
    )]
    NoQueue(String),
    #[error("the broker refused a message for {0}; check the queue's limits and policies")]
    Refused(String),
    #[error(
        "the broker ended a subscription: a job outlasted its consumer timeout, the queue was deleted, or the connection closed"
    )]
    Unsubscribed,
    #[error(
        "pool `{0}` has live workers on another state directory, probably on another host, and the two would take each other's jobs; give this worker its own --pool, or their --state-dir"
    )]
    PoolTaken(String),
}

impl BrokerError {
    /// Whether the user lacks a permission for what was asked.
    pub fn is_access_refused(&self) -> bool {
        matches!(self, Self::Protocol(error) if is(error, &AMQPSoftError::ACCESSREFUSED))
    }
}

pub(super) fn is(error: &lapin::Error, code: &AMQPSoftError) -> bool {
    matches!(error.kind(), ErrorKind::ProtocolError(error) if matches!(error.kind(), AMQPErrorKind::Soft(found) if found == code))
}
