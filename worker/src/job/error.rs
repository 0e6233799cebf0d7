//! Every way in which a job can fail, and the one place where those become a code and a message.

use std::{path::Path, time::Duration};

use humantime::format_duration;
use longshore_messages::{ErrorCode, ErrorInfo, SetupReport, Timestamp};

use super::WaitReason;
use crate::{
    call::SetupError,
    engine::EngineError,
    fill::{FillError, overlay::OverlayError, plan::Cause, transport::TransportError},
    printable,
    retry::{Retry, Retryable},
    sandbox::{ProfileError, SandboxError},
    snapshot::{Refusal, SnapshotError},
    source::{
        origin::{Fault, GitCause, OriginError},
        tree::TreeErrorKind,
        upload::UploadError,
    },
    write_fault::WriteFault,
};

#[derive(Debug, thiserror::Error)]
pub enum JobError {
    #[error(transparent)]
    Fill(#[from] FillError),
    #[error(transparent)]
    Setup(#[from] SetupError),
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
    #[error(
        "the job was cancelled, and what it had copied or set up is incomplete; to run it after all, send it with a new id"
    )]
    Cancelled,
    #[error("the job was released before its verdict; to run it after all, send it with a new id")]
    Released,
    #[error("the job's {} ran out while it waited for another job's {}; check what that one waits for, or raise `timeout_secs`", format_duration(*.1), .0.work())]
    WaitedTooLong(WaitReason, Duration),
    #[error("the job's producer has not sent the tree of a source from its own machine, and {}; send the job again with a new id, and keep its producer running until the verdict", .0.map_or("cannot be asked for it".to_owned(), |time| format!("has been silent for {}", format_duration(time))))]
    NotUploaded(Option<Duration>),
    #[error(
        "the ledger's record of this job holds something that this version cannot read; send the job with a new id"
    )]
    Unreadable,
    #[error(
        "{deaths} of the job's {attempts} attempts ended with the death of their worker; check the workers' logs and memory limits"
    )]
    WorkerLost { deaths: u32, attempts: u32 },
    /// The set-up has failed for the job whose snapshot this one waited for.
    #[error("{}", .error.message)]
    PreparerFailed { error: Box<ErrorInfo>, setup: Option<Vec<SetupReport>> },
    /// This never becomes a verdict: the job goes back to the queue.
    #[error("the worker is shutting down")]
    Aborted,
}

impl From<SandboxError> for JobError {
    fn from(error: SandboxError) -> Self {
        Self::Fill(error.into())
    }
}

impl From<EngineError> for JobError {
    fn from(error: EngineError) -> Self {
        Self::Fill(error.into())
    }
}

impl Retryable for JobError {
    fn retry(&self) -> Retry {
        match self {
            Self::Fill(error) => error.retry(),
            Self::Setup(SetupError::Sandbox(error)) => error.retry(),
            _ => Retry::Permanent,
        }
    }
}

impl JobError {
    /// Such an error is no failure: the job waits for that work, and then uses its result.
    pub(super) fn work_of_others(&self) -> Option<WaitReason> {
        match self {
            Self::Fill(FillError::Upload(UploadError::Awaited)) => Some(WaitReason::Upload),
            Self::Fill(FillError::Origin(OriginError { fault: Fault::Busy, .. })) => {
                Some(WaitReason::Fetch)
            }
            Self::Fill(FillError::Sandbox(SandboxError::BeingPulled)) => Some(WaitReason::Pull),
            Self::Fill(FillError::Overlay(OverlayError::Busy)) => Some(WaitReason::Base),
            Self::Fill(FillError::Snapshot(SnapshotError::BeingPrepared)) => {
                Some(WaitReason::Preparation)
            }
            Self::Fill(FillError::Snapshot(SnapshotError::NoPlace)) => Some(WaitReason::Capacity),
            _ => None,
        }
    }

    pub(super) fn about_sandbox(&self) -> Option<&SandboxError> {
        match self {
            Self::Fill(FillError::Sandbox(error)) | Self::Setup(SetupError::Sandbox(error)) => {
                Some(error)
            }
            _ => None,
        }
    }

    /// Whether a disk of the engine's may be full.
    pub(super) fn is_about_space(&self) -> bool {
        !matches!(
            self,
            Self::Fill(FillError::Origin(_) | FillError::Upload(_) | FillError::Snapshot(_))
        ) && self.code_and_path().0 == ErrorCode::NoSpace
    }

    /// How much of the engine's disk the job was refused.
    pub(super) fn wanted_bytes(&self) -> Option<u64> {
        let Self::Fill(FillError::NoRoom { wanted, .. }) = self else { return None };
        Some(*wanted)
    }

    /// The error as an event reports it.
    pub fn to_wire(&self) -> ErrorInfo {
        let (code, path) = self.code_and_path();
        let mut info = ErrorInfo::new(code, printable::text(self.to_string()));
        info.path = path.map(printable::path);
        info.exit_code = match self {
            Self::Setup(SetupError::Stopped { stop, .. }) => stop.exit_code,
            Self::PreparerFailed { error, .. } => error.exit_code,
            Self::Fill(FillError::Snapshot(SnapshotError::Refused(Refusal::Stopped(code)))) => {
                *code
            }
            _ => self.about_sandbox().and_then(SandboxError::exit_code),
        };
        info
    }

    fn code_and_path(&self) -> (ErrorCode, Option<&Path>) {
        use {FillError::*, JobError::*};
        match self {
            Fill(Origin(error)) => (origin_code(&error.fault), Some(error.label.as_ref())),
            Fill(Tree(error) | Upload(UploadError::Tree(error))) => {
                (tree_code(&error.kind), Some(&error.path))
            }
            Fill(Upload(UploadError::Failed(error))) => {
                (upload_code(&error.code), error.path.as_deref().map(Path::new))
            }
            Fill(Upload(_)) => (ErrorCode::FetchFailed, None),
            NotUploaded(_) => (ErrorCode::SourceNotFound, None),
            Fill(Plan(refusal)) => (plan_code(&refusal.cause), Some(&refusal.path)),
            Fill(Transport(error)) => (transport_code(error), error.path()),
            Fill(Sandbox(error)) | Setup(SetupError::Sandbox(error)) => {
                (sandbox_code(error), error.path())
            }
            Fill(Snapshot(error)) => (snapshot_code(error), None),
            Fill(Overlay(_)) => (ErrorCode::EngineError, None),
            Fill(NoRoom { label, .. }) => (ErrorCode::NoSpace, Some(label.as_ref())),
            TimedOut(_)
            | TimedOutInSetup { .. }
            | Setup(SetupError::TimedOut { .. })
            | Stalled(_)
            | StillBeingWritten(_)
            | WaitedTooLong(..) => (ErrorCode::Timeout, None),
            Setup(_) | PreparerFailed { .. } => (ErrorCode::SetupFailed, None),
            Expired(_) | ExpiredWithoutPlace(_) => (ErrorCode::Expired, None),
            Cancelled | Released => (ErrorCode::Cancelled, None),
            WorkerLost { .. } | Unreadable | Aborted => (ErrorCode::WorkerLost, None),
        }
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

/// A code is a metric's label, so a producer cannot make one up.
fn upload_code(code: &ErrorCode) -> ErrorCode {
    if let ErrorCode::Other(_) = code { ErrorCode::SourceUnreadable } else { code.clone() }
}

fn tree_code(kind: &TreeErrorKind) -> ErrorCode {
    use TreeErrorKind::*;
    match kind {
        EntryForbidden(_) | Forbidden(_) | Io(_) | SpecialFile | NotDirectory | NotFile
        | DamagedIndex(_) | RulesOutOfReach(..) => ErrorCode::SourceUnreadable,
        Changed => ErrorCode::SourceChanged,
        Malformed => ErrorCode::BadArchive,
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

fn snapshot_code(error: &SnapshotError) -> ErrorCode {
    use SnapshotError::*;
    match error {
        NotFound { .. } | Pruned(_) => ErrorCode::SnapshotNotFound,
        Refused(_) => ErrorCode::SnapshotRefused,
        NamedAsImage(_) | NoOverlay(_) => ErrorCode::NotAllowed,
        TooLarge(_) | Full { .. } | NoRoom(_) => ErrorCode::NoSpace,
        Spool(_) | Disturbed | BeingPrepared | NoPlace => ErrorCode::EngineError,
    }
}

fn sandbox_code(error: &SandboxError) -> ErrorCode {
    use SandboxError::*;
    match error {
        Engine(error) if error.is_out_of_space() => ErrorCode::NoSpace,
        Engine(_)
        | Restarted(_)
        | Abandoned(_)
        | AccountFileChanged(_)
        | AccountFileUnreadable(..) => ErrorCode::EngineError,
        NotFound(_) | BeingRemoved { .. } | Ended(_) => ErrorCode::ContainerNotFound,
        NotManaged { .. } | OfOtherPool { .. } => ErrorCode::ContainerNotManaged,
        NameTaken(_) => ErrorCode::ContainerExists,
        ImageNotAllowed(_)
        | LimitNotAllowed { .. }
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
        StartRefused(_) | Exited(_) | ExitedBeforeFilled(_) => ErrorCode::StartFailed,
        NoSuchAccount { .. } => ErrorCode::OwnerNotFound,
        AccountFileTooLarge(_) => ErrorCode::LimitExceeded,
    }
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    use super::*;
    use crate::source::tree::TreeError;

    #[test]
    fn errors_with_one_code_may_differ_in_whether_they_are_retried() {
        use ErrorCode::{CreateFailed, SourceUnreadable};
        let reading =
            |errno: Errno| JobError::Fill(TreeError::unreadable("/a", errno.into()).into());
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
        let info =
            JobError::Fill(TreeError::new("/a\n\u{1b}", TreeErrorKind::Changed).into()).to_wire();
        assert_eq!(info.path.as_deref(), Some(r"/a\n\u{1b}"));
        assert!(info.message.starts_with(r"/a\n\u{1b} changed"), "{info}");
    }
}
