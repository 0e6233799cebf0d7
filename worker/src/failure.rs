//! Why an import failed, in the terms of the `failed` event.

use std::path::Path;

use longshore_messages::{ErrorCode, ErrorInfo};

use crate::printable;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{code}: {message}")]
pub struct Failure {
    pub code: ErrorCode,
    pub message: String,
    pub path: Option<String>,
}

impl Failure {
    /// `message` gives the cause, then what to do.
    pub fn new(code: ErrorCode, message: impl AsRef<str>) -> Self {
        Self { code, message: printable::text(message.as_ref()), path: None }
    }

    /// A failure whose message goes on from the path to blame: "PATH does not exist".
    pub fn at(code: ErrorCode, path: impl AsRef<Path>, rest: impl AsRef<str>) -> Self {
        Self::new(code, format!("{} {}", printable::path(&path), rest.as_ref())).blaming(path)
    }

    pub fn blaming(self, path: impl AsRef<Path>) -> Self {
        Self { path: Some(printable::path(path)), ..self }
    }

    /// Whether another attempt could go differently.
    pub fn is_passing(&self) -> bool {
        matches!(self.code, ErrorCode::EngineError | ErrorCode::SourceChanged)
    }
}

impl From<Failure> for ErrorInfo {
    fn from(failure: Failure) -> Self {
        let mut info = Self::new(failure.code, failure.message);
        info.path = failure.path;
        info
    }
}

impl From<tokio::task::JoinError> for Failure {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::new(ErrorCode::WorkerLost, format!("{error}; please report this as a bug"))
    }
}
