//! How a command ends.

use std::{fmt::Display, process::ExitCode};

use longshore_messages::{CallError, CallErrorCode, Event, EventKind, InvalidJob};

use super::output;
use crate::{engine::EngineError, ledger::LedgerError, printable, serve::broker::BrokerError};

/// The exit status. Of several jobs, the highest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Exit {
    Done,
    Failed,
    Usage,
    NoVerdict,
    /// `exec` ends as its command has.
    With(u8),
}

impl Exit {
    pub fn status(self) -> u8 {
        match self {
            Self::Done => 0,
            Self::Failed => 1,
            Self::Usage => 2,
            Self::NoVerdict => 3,
            Self::With(status) => status,
        }
    }

    pub fn of(terminal: &Event) -> Self {
        match terminal.kind() {
            EventKind::Succeeded => Self::Done,
            EventKind::Rejected => Self::Usage,
            _ => Self::Failed,
        }
    }
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(exit.status())
    }
}

pub(super) type CommandResult = Result<Exit, CliError>;

#[derive(Debug, thiserror::Error)]
pub(super) enum CliError {
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Unavailable(String),
    /// Whoever read our output has seen enough.
    #[error("standard output was closed")]
    ClosedPipe,
}

impl CliError {
    pub fn usage(cause: impl Display) -> Self {
        Self::Usage(cause.to_string())
    }

    pub fn unavailable(cause: impl Display) -> Self {
        Self::Unavailable(cause.to_string())
    }

    /// For a question that neither a ledger nor a worker could answer.
    pub fn after(missing: &LedgerError, asking: &Self) -> Self {
        Self::Unavailable(format!("{missing}. Asking through the broker failed too: {asking}"))
    }

    pub fn report(self) -> Exit {
        let exit = match self {
            Self::ClosedPipe => return Exit::Done,
            Self::Usage(_) => Exit::Usage,
            Self::Unavailable(_) => Exit::NoVerdict,
        };
        output::note(format_args!("error: {self}"));
        exit
    }
}

impl From<InvalidJob> for CliError {
    fn from(invalid: InvalidJob) -> Self {
        Self::Usage(format!("invalid job: {invalid}"))
    }
}

impl From<BrokerError> for CliError {
    fn from(error: BrokerError) -> Self {
        match error {
            BrokerError::InvalidUrl
            | BrokerError::TlsWithoutAmqps
            | BrokerError::UnreadableFile { .. } => Self::usage(error),
            _ => Self::unavailable(error),
        }
    }
}

impl From<EngineError> for CliError {
    fn from(error: EngineError) -> Self {
        Self::unavailable(error)
    }
}

impl From<LedgerError> for CliError {
    fn from(error: LedgerError) -> Self {
        Self::unavailable(error)
    }
}

impl From<CallError> for CliError {
    fn from(error: CallError) -> Self {
        let message = printable::text(error.message);
        if error.code == CallErrorCode::InvalidCall {
            Self::Usage(message)
        } else {
            Self::Unavailable(message)
        }
    }
}
