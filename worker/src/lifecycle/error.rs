//! Every way in which a job can fail, and the one place where those become a code and a message.

use std::time::Duration;

use humantime::format_duration;
use indicatif::HumanBytes;
use longshore_messages::{ErrorCode, ErrorInfo, Timestamp};

use super::Wait;
use crate::{
    engine::EngineError,
    fill::{
        overlay::{OverlayError, Unavailable},
        plan::{Cause, PlanError, Refusal},
        transport::TransportError,
    },
    printable,
    retry::{Retry, Retryable},
    sandbox::{ProfileError, SandboxError},
    source::{
        origin::{Fault, GitCause, OriginError},
        tree::{TreeError, TreeErrorKind},
    },
    write_fault::WriteFault,
};

#[derive(Debug, thiserror::Error)]
pub enum JobError {
    #[error(transparent)]
    Origin(#[from] OriginError),
    #[error(transparent)]
    Tree(#[from] TreeError),
    #[error(transparent)]
    Plan(#[from] Refusal),
    #[error(transparent)]
    Transport(#[from] TransportError),
    #[error(transparent)]
    Sandbox(#[from] SandboxError),
    #[error(transparent)]
    Overlay(#[from] OverlayError),
    #[error("{label} needs {}, but the engine's disk has {} to spare; import less, or free some of that disk", HumanBytes(*.wanted), HumanBytes(*.room))]
    NoRoom { label: String, wanted: u64, room: u64 },
    #[error("the import took longer than {}; import less, or raise `timeout_secs`", format_duration(*.0))]
    TimedOut(Duration),
    #[error("the job ran out of its {} during {command}; see the output in `setup`, or raise the job's `timeout_secs`", format_duration(*.limit))]
    TimedOutInSetup { command: String, limit: Duration },
    #[error("the upload stalled: nothing moved for {}; check the engine, and the source's disk", format_duration(*.0))]
    Stalled(Duration),
    #[error("an earlier import's tar was still running in the container after {}; unpause or restart the container", format_duration(*.0))]
    StillBeingWritten(Duration),
    #[error(
        "the deadline {0} has passed; if the job is still wanted, send it with a new id and deadline"
    )]
    Expired(Timestamp),
    #[error(
        "the deadline {0} passed while the pool had no free place; release sandboxes that are done with, and send the job with a new id and deadline"
    )]
    ExpiredWithoutPlace(Timestamp),
    #[error("the job was cancelled; to run it after all, send it with a new id")]
    Cancelled,
    #[error("the job was released before its verdict; to run it after all, send it with a new id")]
    Released,
    #[error("interrupted; what was copied or set up so far is incomplete")]
    Interrupted,
    #[error(
        "{deaths} of the job's {attempts} attempts ended with the death of their worker; check the workers' logs and memory limits"
    )]
    WorkerLost { deaths: u32, attempts: u32 },
    /// This never becomes a verdict: the job goes back to the queue.
    #[error("the worker is shutting down")]
    Shutdown,
}

impl From<EngineError> for JobError {
    fn from(error: EngineError) -> Self {
        Self::Sandbox(error.into())
    }
}

impl From<Unavailable> for JobError {
    fn from(why: Unavailable) -> Self {
        Self::Overlay(why.into())
    }
}

impl From<PlanError> for JobError {
    fn from(error: PlanError) -> Self {
        match error {
            PlanError::Refused(error) => error.into(),
            PlanError::Engine(error) => error.into(),
            PlanError::Tree(error) => error.into(),
            PlanError::Sandbox(error) => error.into(),
            PlanError::Transport(error) => error.into(),
        }
    }
}

impl Retryable for JobError {
    fn retry(&self) -> Retry {
        match self {
            Self::Origin(error) => error.retry(),
            Self::Tree(error) => error.retry(),
            Self::Plan(error) => error.retry(),
            Self::Transport(error) => error.retry(),
            Self::Sandbox(error) => error.retry(),
            Self::Overlay(error) => error.retry(),
            _ => Retry::Permanent,
        }
    }
}

impl JobError {
    /// Such an error is no failure: the job waits for that work, and then uses its result.
    pub fn other_jobs_work(&self) -> Option<Wait> {
        match self {
            Self::Origin(OriginError { fault: Fault::Busy, .. }) => Some(Wait::Fetch),
            Self::Sandbox(SandboxError::BeingPulled) => Some(Wait::Pull),
            Self::Overlay(OverlayError::Busy) => Some(Wait::Snapshot),
            _ => None,
        }
    }

    /// The error as an event reports it.
    pub fn to_wire(&self) -> ErrorInfo {
        let (code, path) = match self {
            Self::Origin(error) => (origin_code(&error.fault), Some(error.label.as_ref())),
            Self::Tree(error) => (tree_code(&error.kind), Some(error.path.as_path())),
            Self::Plan(refusal) => (plan_code(&refusal.cause), Some(refusal.path.as_path())),
            Self::Transport(error) => (transport_code(error), error.path()),
            Self::Sandbox(error) => (sandbox_code(error), error.path()),
            Self::Overlay(_) => (ErrorCode::EngineError, None),
            Self::NoRoom { label, .. } => (ErrorCode::NoSpace, Some(label.as_ref())),
            Self::TimedOut(_)
            | Self::TimedOutInSetup { .. }
            | Self::Stalled(_)
            | Self::StillBeingWritten(_) => (ErrorCode::Timeout, None),
            Self::Expired(_) | Self::ExpiredWithoutPlace(_) => (ErrorCode::Expired, None),
            Self::Cancelled | Self::Released | Self::Interrupted => (ErrorCode::Cancelled, None),
            Self::WorkerLost { .. } | Self::Shutdown => (ErrorCode::WorkerLost, None),
        };
        let mut info = ErrorInfo::new(code, printable::text(self.to_string()));
        info.path = path.map(printable::path);
        if let Self::Sandbox(error) = self {
            info.exit_code = error.exit_code();
        }
        info
    }
}

fn origin_code(fault: &Fault) -> ErrorCode {
    use Fault::*;
    match fault {
        Behind { fault, .. } | OutOfTime(fault) => origin_code(fault),
        NoSuchPath | NotFound(_) | NotRepository | NoCommits | NoSuchRef(_) => {
            ErrorCode::SourceNotFound
        }
        Git(error) if error.cause == GitCause::UnknownRef => ErrorCode::SourceNotFound,
        OutsideRoots | UrlNotAllowed | UnusableUrl => ErrorCode::SourceNotAllowed,
        LoginRefused(_) => ErrorCode::SourceUnreadable,
        ChecksumMismatch { .. } => ErrorCode::ChecksumMismatch,
        Archive(_) => ErrorCode::BadArchive,
        TooLarge(_) => ErrorCode::LimitExceeded,
        NoRoom { .. } => ErrorCode::NoSpace,
        Tree(kind) => tree_code(kind),
        Unavailable { .. }
        | Stalled(_)
        | Failed(_)
        | Git(_)
        | Credentials(_)
        | Storage(_)
        | Busy => ErrorCode::FetchFailed,
    }
}

fn tree_code(kind: &TreeErrorKind) -> ErrorCode {
    use TreeErrorKind::*;
    match kind {
        EntryForbidden(_) | Forbidden(_) | Io(_) | SpecialFile | NotDirectory | DamagedIndex(_)
        | RulesOutOfReach(..) => ErrorCode::SourceUnreadable,
        Changed => ErrorCode::SourceChanged,
        Limit(_) => ErrorCode::LimitExceeded,
        Stopped => ErrorCode::Cancelled,
    }
}

fn plan_code(cause: &Cause) -> ErrorCode {
    use Cause::*;
    match cause {
        SymlinkLoop | IsDirectory | NotDirectory => ErrorCode::DestConflict,
        BindMount | SystemDirectory | OverlapsSource(_) => ErrorCode::NotAllowed,
        Root | Provided | ReadOnly | MountedFile | CannotEmpty(_) | NoTransport(_) => {
            ErrorCode::DestNotWritable
        }
    }
}

fn transport_code(error: &TransportError) -> ErrorCode {
    use TransportError::*;
    match error {
        Tree(error) => tree_code(&error.kind),
        Write { fault, .. } => write_code(*fault),
        System { errno, .. } => WriteFault::of(*errno).map_or(ErrorCode::EngineError, write_code),
        Conflict(_) | Disturbed(_) => ErrorCode::DestConflict,
        NotEmptied { .. } | NotDeleted(..) | ForbiddenMount(_) => ErrorCode::DestNotWritable,
        ReachedMount(_) => ErrorCode::SourceChanged,
        OwnerNotSet(..) => ErrorCode::OwnerNotFound,
        Spill(_) | List(_) | DestTooFull(_) | TooDeepToEmpty(_) | TarTooVerbose(_) => {
            ErrorCode::LimitExceeded
        }
        Engine(error) if error.is_out_of_space() => ErrorCode::NoSpace,
        Engine(_) | ProcessEnded | HungUp | Incomplete | TarFailed { .. } => ErrorCode::EngineError,
    }
}

fn write_code(fault: WriteFault) -> ErrorCode {
    match fault {
        WriteFault::NoSpace => ErrorCode::NoSpace,
        WriteFault::Conflict => ErrorCode::DestConflict,
        WriteFault::NotWritable => ErrorCode::DestNotWritable,
        WriteFault::NameTooLong => ErrorCode::LimitExceeded,
        WriteFault::UnmappedOwner => ErrorCode::OwnerNotFound,
    }
}

fn sandbox_code(error: &SandboxError) -> ErrorCode {
    use SandboxError::*;
    match error {
        Engine(error) if error.is_out_of_space() => ErrorCode::NoSpace,
        Engine(_) | Restarted(_) | AccountFileChanged(_) | AccountFileUnreadable(..) => {
            ErrorCode::EngineError
        }
        NotFound(_) | BeingRemoved { .. } | Ended(_) => ErrorCode::ContainerNotFound,
        NotManaged { .. } => ErrorCode::ContainerNotManaged,
        NameTaken(_) => ErrorCode::ContainerExists,
        ImageNotAllowed(_)
        | DirectNotAllowed(_)
        | WritableMountNotAllowed(_)
        | Profile(ProfileError::Missing(_)) => ErrorCode::NotAllowed,
        Profile(_)
        | MountNotUtf8(_)
        | MountMisread(_)
        | MountNotReadOnly(_)
        | CreateRefused(_)
        | ImageMissing(_)
        | BeingPulled
        | PullRefused { .. }
        | NoLogin { .. }
        | RegistryFailed(_) => ErrorCode::CreateFailed,
        SetupExited { .. } | SetupOutOfMemory { .. } | StoppedInSetup { .. } => {
            ErrorCode::SetupFailed
        }
        SetupTimedOut { .. } => ErrorCode::Timeout,
        StartRefused(_) | Exited(_) | ExitedBeforeFilled(_) => ErrorCode::StartFailed,
        NoSuchAccount { .. } => ErrorCode::OwnerNotFound,
        AccountFileTooLarge(_) => ErrorCode::LimitExceeded,
    }
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    use super::*;

    #[test]
    fn errors_with_one_code_may_differ_in_whether_they_are_retried() {
        use ErrorCode::{CreateFailed, SourceUnreadable};
        let reading = |errno: Errno| JobError::from(TreeError::unreadable("/a", errno.into()));
        let cases = [
            (reading(Errno::ACCESS), SourceUnreadable, Retry::Permanent),
            (reading(Errno::IO), SourceUnreadable, Retry::Transient),
            (reading(Errno::MFILE), SourceUnreadable, Retry::Shortage),
            (SandboxError::CreateRefused(String::new()).into(), CreateFailed, Retry::Permanent),
            (SandboxError::RegistryFailed(String::new()).into(), CreateFailed, Retry::Transient),
        ];
        for (error, code, retry) in cases {
            assert_eq!((error.to_wire().code, error.retry()), (code, retry), "{error}");
        }
    }

    #[test]
    fn a_name_reaches_an_event_as_plain_text() {
        let info = JobError::from(TreeError::new("/a\n\u{1b}", TreeErrorKind::Changed)).to_wire();
        assert_eq!(info.path.as_deref(), Some(r"/a\n\u{1b}"));
        assert!(info.message.starts_with(r"/a\n\u{1b} changed"), "{info}");
    }
}
