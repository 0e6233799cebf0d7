//! How a call to the engine fails.

use std::{error::Error, io};

use super::reason::Reason;
use crate::{
    printable,
    retry::{self, Retry, Retryable},
    write_fault::WriteFault,
};

const MAX_MESSAGE_CHARACTERS: usize = 2000;

#[derive(Clone, Debug, thiserror::Error)]
pub enum EngineError {
    #[error("cannot tell which engine to use: {0}")]
    Misconfigured(String),
    #[error(
        "cannot reach the container engine at {address}: {cause}; start it, give this user access to it, or set DOCKER_HOST"
    )]
    Unreachable { address: String, cause: String },
    #[error("the engine answered {}: {}", .0.status, .0.message)]
    Refused(Refusal),
    #[error("the connection to the engine failed: {0}; check the engine's log")]
    Broken(String),
    /// It could not run a command for a job.
    #[error("{0}")]
    Guest(String),
    #[error("cannot open a connection to the engine: {0}; raise the worker's limits")]
    Shortage(String),
}

/// An answer with an error status.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub status: u16,
    /// The engine's own words, for people. Code decides by `reason`.
    pub message: String,
    pub reason: Reason,
}

impl Refusal {
    pub(super) fn new(status: u16, text: &str, reason: Reason) -> Self {
        let start: String = text.trim().chars().take(MAX_MESSAGE_CHARACTERS).collect();
        Self { status, message: printable::text(start), reason }
    }
}

impl EngineError {
    /// Converts bollard's error, with `read` to find the reason for a refusal.
    pub(super) fn read_with(
        error: bollard::errors::Error,
        read: impl FnOnce(u16, &str) -> Reason,
    ) -> Self {
        use bollard::errors::Error::{DockerResponseServerError, DockerStreamError, IOError};
        let (status, text) = match error {
            DockerResponseServerError { status_code, message } => (status_code, message),
            // A pull that has answered 200 reports its failure in the body.
            DockerStreamError { error } => (500, error),
            IOError { err } => return err.into(),
            other => return Self::of_connection(&other),
        };
        Self::Refused(Refusal::new(status, &text, read(status, text.trim())))
    }

    fn of_connection(error: &(dyn Error + 'static)) -> Self {
        let chain = || std::iter::successors(Some(error), |&error| error.source());
        let cause = printable::text(chain().last().unwrap_or(error).to_string());
        if chain().filter_map(|error| error.downcast_ref()).any(retry::is_shortage) {
            Self::Shortage(cause)
        } else {
            Self::Broken(cause)
        }
    }

    /// For the error of a ping. A worker that is out of descriptors learns nothing of the engine.
    pub fn is_outage(&self) -> bool {
        !matches!(self, Self::Shortage(_))
    }

    pub fn is_out_of_space(&self) -> bool {
        matches!(self.reason(), Some(Reason::Write(WriteFault::NoSpace, _)))
    }

    /// Why the engine refused, if that is what happened.
    pub fn reason(&self) -> Option<&Reason> {
        match self {
            Self::Refused(refusal) => Some(&refusal.reason),
            _ => None,
        }
    }
}

impl Retryable for EngineError {
    fn retry(&self) -> Retry {
        match self {
            Self::Misconfigured(_) => Retry::Permanent,
            Self::Shortage(_) => Retry::Shortage,
            _ if self.is_out_of_space() => Retry::Permanent,
            // A caller that knows a refusal to be final turns it into an error of its own.
            Self::Unreachable { .. } | Self::Refused(_) | Self::Broken(_) | Self::Guest(_) => {
                Retry::Transient
            }
        }
    }
}

impl From<bollard::errors::Error> for EngineError {
    fn from(error: bollard::errors::Error) -> Self {
        Self::read_with(error, Reason::of_call)
    }
}

impl From<io::Error> for EngineError {
    fn from(error: io::Error) -> Self {
        Self::of_connection(&error)
    }
}

/// Turns the engine's 404 into `None`.
pub(super) fn unless_missing<T>(
    answer: Result<T, bollard::errors::Error>,
) -> Result<Option<T>, EngineError> {
    match answer.map_err(EngineError::from) {
        Err(error) if error.reason() == Some(&Reason::NotFound) => Ok(None),
        other => other.map(Some),
    }
}
