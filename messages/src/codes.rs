//! The words that events use. Later versions may add to each set, and readers keep working.

use std::{borrow::Cow, fmt};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// An enum that travels as a string, and keeps strings that it does not know.
macro_rules! open_enum {
    (#[doc = $about:literal] $name:ident { $(#[doc = $doc:literal] $variant:ident = $word:literal,)+ }) => {
        #[doc = $about]
        #[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(from = "String", into = "String")]
        #[non_exhaustive]
        pub enum $name {
            $(#[doc = $doc] $variant,)+
            /// A word from a later version.
            Other(String),
        }

        impl $name {
            /// Every value that this version knows.
            pub const KNOWN: &[Self] = &[$(Self::$variant),+];

            /// The word as it is written in events.
            pub fn as_str(&self) -> &str {
                match self {
                    $(Self::$variant => $word,)+
                    Self::Other(word) => word,
                }
            }
        }

        impl From<String> for $name {
            fn from(word: String) -> Self {
                match word.as_str() {
                    $($word => Self::$variant,)+
                    _ => Self::Other(word),
                }
            }
        }

        impl From<$name> for String {
            fn from(value: $name) -> Self {
                value.as_str().to_owned()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!({"type": "string", "description": $about.trim(), "examples": [$($word),+]})
            }
        }
    };
}

open_enum! {
    /// What an event reports.
    EventKind {
        /// An attempt began.
        Started = "started",
        /// An attempt is under way.
        Progress = "progress",
        /// An attempt met a transient fault, and another will follow.
        Retrying = "retrying",
        /// The verdict: every selected entry is in the container.
        Succeeded = "succeeded",
        /// The verdict: the import failed.
        Failed = "failed",
        /// The message was invalid, or reused the id of a different job. Nothing was touched.
        Rejected = "rejected",
        /// A job's container has a new end. This is no verdict.
        Renewed = "renewed",
        /// A job's container is gone, or about to go. This is no verdict.
        Released = "released",
        /// A job's container has stopped. It stays until it is released. This is no verdict.
        Stopped = "stopped",
    }
}

impl EventKind {
    /// Whether this is the last event that a job's message gets.
    pub fn is_terminal(&self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Rejected)
    }
}

open_enum! {
    /// Why a job failed or a message was rejected.
    ErrorCode {
        /// The message is not a valid job.
        InvalidJob = "invalid_job",
        /// A different job has used this id.
        IdConflict = "id_conflict",
        /// A source's path, URL or ref does not exist, or its producer has not sent it.
        SourceNotFound = "source_not_found",
        /// A source's path is outside the source roots, or its URL is not allowed.
        SourceNotAllowed = "source_not_allowed",
        /// An entry of a source cannot be read, or its server refused the login.
        SourceUnreadable = "source_unreadable",
        /// An entry of a source changed while it was read.
        SourceChanged = "source_changed",
        /// The job is past one of the worker's limits.
        LimitExceeded = "limit_exceeded",
        /// There is no such container.
        ContainerNotFound = "container_not_found",
        /// The container lacks the label that lets workers touch it.
        ContainerNotManaged = "container_not_managed",
        /// The name for a new container is taken.
        ContainerExists = "container_exists",
        /// The job needs a grant that the operator did not give.
        NotAllowed = "not_allowed",
        /// The container has no such user or group.
        OwnerNotFound = "owner_not_found",
        /// The files cannot be written where the container would see them.
        DestNotWritable = "dest_not_writable",
        /// A directory would replace something else in the container, or the reverse.
        DestConflict = "dest_conflict",
        /// The container's storage is full, or a source or a snapshot does not fit.
        NoSpace = "no_space",
        /// The engine refused to create the container.
        CreateFailed = "create_failed",
        /// The engine refused to start the container, or it had stopped again by the verdict.
        StartFailed = "start_failed",
        /// The engine failed in some other way.
        EngineError = "engine_error",
        /// The import or a set-up command ran out of time, or the import stalled.
        Timeout = "timeout",
        /// The job's deadline passed.
        Expired = "expired",
        /// The job was cancelled.
        Cancelled = "cancelled",
        /// Workers kept dying while they ran this job.
        WorkerLost = "worker_lost",
        /// A repository or a URL could not be fetched.
        FetchFailed = "fetch_failed",
        /// An archive or a file does not have the SHA-256 that the job gave.
        ChecksumMismatch = "checksum_mismatch",
        /// An archive is damaged, is no archive, or has an entry that leaves its tree.
        BadArchive = "bad_archive",
        /// A set-up command exited with an error, or the container stopped under it.
        SetupFailed = "setup_failed",
        /// The pool has no such snapshot: its lease has ended, or it was removed, evicted or pruned.
        SnapshotNotFound = "snapshot_not_found",
        /// A snapshot of this container would not be right, so there is none.
        SnapshotRefused = "snapshot_refused",
    }
}

open_enum! {
    /// What became of a container whose job failed, or that was released.
    Compensation {
        /// It is gone.
        Removed = "removed",
        /// There was none.
        Absent = "absent",
        /// It stays: as the job asked, or because it was not this job's to remove.
        Kept = "kept",
        /// Its removal failed, and is tried again until it works.
        Pending = "pending",
    }
}

open_enum! {
    /// Why a container was released.
    ReleaseReason {
        /// A producer asked for it.
        Requested = "requested",
        /// Its lease ended.
        Ttl = "ttl",
        /// It was found to be gone already.
        Gone = "gone",
    }
}

open_enum! {
    /// What a job is doing.
    Activity {
        /// It has begun to wait for a free place in the pool.
        Waiting = "waiting",
        /// It is fetching and counting the sources, or creating the container.
        Preparing = "preparing",
        /// It is waiting for its producer to send a tree. As a reply, this asks for that.
        Uploading = "uploading",
        /// It is pulling the image.
        Pulling = "pulling",
        /// It is copying the sources.
        Copying = "copying",
        /// It is running the set-up commands.
        SettingUp = "setting_up",
        /// It is taking the snapshot.
        Snapshotting = "snapshotting",
    }
}

open_enum! {
    /// How a source got into the container.
    Route {
        /// Through the engine's archive endpoint.
        Archive = "archive",
        /// Through the image's own tar.
        Exec = "exec",
        /// As a bind mount.
        Mount = "mount",
        /// From the host into the running container's file system.
        Direct = "direct",
        /// As a private, writable view of a base.
        Overlay = "overlay",
        /// Through Longshore's own program in the container.
        Guest = "guest",
    }
}

open_enum! {
    /// Why an entry was left out, other than by a pattern.
    SkipReason {
        /// It is a socket, a FIFO or a device.
        SpecialFile = "special_file",
        /// It is a symbolic link, and the job skips those.
        Symlink = "symlink",
        /// The worker may not read it, and the job skips those.
        Unreadable = "unreadable",
        /// It lies so near the top of its archive that `strip_components` left it no name.
        Stripped = "stripped",
    }
}

open_enum! {
    /// What a warning is about.
    WarningCode {
        /// The source is empty, or all of it was left out.
        EmptySource = "empty_source",
        /// Entries that the worker may not read were left out.
        UnreadableSkipped = "unreadable_skipped",
        /// A repository's `.git` points outside the tree, so git will not work there.
        GitOutsideTree = "git_outside_tree",
        /// The modes of some entries could not be kept.
        ModeNotKept = "mode_not_kept",
        /// A directory that was already in the container could not be given to the owner.
        OwnerNotSet = "owner_not_set",
        /// An attempt from before an upgrade broke off in this directory, and may have left files behind.
        Leftovers = "leftovers",
        /// The container stopped during an earlier attempt, or the job's own command has ended with 0.
        ContainerExited = "container_exited",
        /// The commit has submodules that were not fetched, so their directories are empty.
        SubmodulesSkipped = "submodules_skipped",
        /// The commit has files in Git LFS that were not fetched, so they hold only pointers.
        LfsSkipped = "lfs_skipped",
        /// The repository is shallow itself, so less history arrived than the job asked for.
        HistoryIncomplete = "history_incomplete",
        /// The lease was cut down to the longest that the pool gives.
        TtlShortened = "ttl_shortened",
        /// An overlay could not be mounted, so the tree was copied.
        OverlayUnavailable = "overlay_unavailable",
    }
}

open_enum! {
    /// Why a call has no result.
    CallErrorCode {
        /// The message is not a valid call.
        InvalidCall = "invalid_call",
        /// The pool has not created such a sandbox, or its job has no verdict yet.
        NoSandbox = "no_sandbox",
        /// The container is gone or stopped.
        SandboxLost = "sandbox_lost",
        /// An earlier release created the container, so it has no guest.
        NoGuest = "no_guest",
        /// The container has no such user or group.
        NoSuchUser = "no_such_user",
        /// The guest that was named has gone, and this message has not reached it.
        GuestChanged = "guest_changed",
        /// The command's guest has gone, or no longer knows it. The command may have run.
        CommandLost = "command_lost",
        /// The sandbox is paused for a snapshot. Send the call again, for as long as that takes.
        Snapshotting = "snapshotting",
        /// The engine or the guest does not answer, or the worker is busy. Send the call again.
        Unavailable = "unavailable",
    }
}
