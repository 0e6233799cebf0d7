//! How a call to the engine fails.

use longshore_messages::ErrorCode;

use crate::{failure::Failure, printable};

const MAX_MESSAGE_CHARACTERS: usize = 2000;

#[derive(Debug, thiserror::Error)]
pub enum EngineError {
    #[error("cannot tell which engine to use: {0}")]
    Misconfigured(String),
    #[error(
        "cannot reach the container engine at {address}: {cause}; start it, give this user access to it, or set DOCKER_HOST"
    )]
    Unreachable { address: String, cause: String },
    #[error("the engine answered {status}: {message}")]
    Refused { status: u16, message: String },
    #[error("the connection to the engine failed: {0}; check the engine's log")]
    Broken(String),
}

impl From<bollard::errors::Error> for EngineError {
    fn from(error: bollard::errors::Error) -> Self {
        use bollard::errors::Error::{DockerResponseServerError, DockerStreamError};
        let (status, message) = match error {
            DockerResponseServerError { status_code, message } => (status_code, message),
            // A pull that has answered 200 reports its failure in the body.
            DockerStreamError { error } => (500, error),
            other => return Self::Broken(root_cause(&other)),
        };
        let message: String = message.trim().chars().take(MAX_MESSAGE_CHARACTERS).collect();
        Self::Refused { status, message: printable::text(message) }
    }
}

impl From<std::io::Error> for EngineError {
    fn from(error: std::io::Error) -> Self {
        Self::Broken(root_cause(&error))
    }
}

impl From<EngineError> for Failure {
    fn from(error: EngineError) -> Self {
        Self::new(ErrorCode::EngineError, error.to_string())
    }
}

pub(super) fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    printable::text(error.to_string())
}

/// Turns the engine's 404 into `None`.
pub(super) fn unless_missing<T>(
    answer: Result<T, bollard::errors::Error>,
) -> Result<Option<T>, EngineError> {
    match answer.map_err(EngineError::from) {
        Err(EngineError::Refused { status: 404, .. }) => Ok(None),
        other => other.map(Some),
    }
}
