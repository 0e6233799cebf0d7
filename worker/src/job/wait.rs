//! What keeps a job from its turn.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq)]
pub struct Wait {
    pub reason: WaitReason,
    /// The job, container, source or image that it waits for.
    pub resource: String,
}

/// What a job can wait for. These names appear in `status`, the log and a metric.
#[derive(
    Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::EnumIter, strum::IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum WaitReason {
    /// Another delivery of the same job is being run. This is never recorded.
    Duplicate,
    /// Another job is using the container, or its lease is about to be renewed or to end.
    ContainerBusy,
    /// Another job is creating the container.
    ContainerBeingCreated,
    /// There is no such container, but a job that creates it may be just behind.
    ContainerMissing,
    /// A tar of an earlier attempt or job is still running in the container.
    EarlierTransfer,
    /// Its producer has yet to send a source.
    Upload,
    /// Another job is fetching a source that this one needs too.
    Fetch,
    /// Another job is pulling the image.
    Pull,
    /// Another job is making the base of an overlay that this one needs too.
    #[serde(rename = "snapshot")]
    #[strum(serialize = "snapshot")]
    Base,
    /// Another job is preparing the snapshot that this one would.
    Preparation,
    /// The pool has as many containers as it may.
    Capacity,
    /// The job is suspected of killing its workers, and waits to have this one to itself.
    Isolation,
    /// The engine was down.
    Engine,
    /// The worker lacked descriptors, memory or temporary space.
    Resources,
}

impl WaitReason {
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// The word for messages. The label of `Base` would be taken for a sandbox's snapshot.
    pub fn work(self) -> &'static str {
        if self == Self::Base { "base" } else { self.as_str() }
    }

    pub fn on(self, resource: &str) -> Wait {
        Wait { reason: self, resource: resource.to_owned() }
    }

    /// Whether another job does work that this one would have to do itself. That counts against its time limit.
    pub fn is_for_shared_work(self) -> bool {
        matches!(self, Self::Fetch | Self::Pull | Self::Base | Self::Preparation)
    }
}
