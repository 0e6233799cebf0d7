//! The names of the changes to a job's record. The crash tests include this file, so that they
//! kill a worker on both sides of every one.

#[derive(
    Clone, Copy, Debug, PartialEq, strum::EnumIter, strum::EnumString, strum::IntoStaticStr,
)]
#[strum(serialize_all = "snake_case")]
pub enum Transition {
    /// A `create` job has claimed its container's name, so other jobs for that name wait.
    Reserved,
    /// The job has found its container. From now on it uses only that id.
    Identified,
    /// A `create` job has taken one of the pool's places.
    Placed,
    /// The job cannot begin yet.
    Waiting,
    /// An attempt is counted and about to begin.
    Attempting,
    /// The container that an earlier attempt created is gone.
    Discarded,
    /// The commit that a ref names is known, and every attempt will load that one.
    Resolved,
    /// The engine is about to be asked for a container.
    Creating,
    /// The engine has made the container.
    Created,
    /// A source is about to be written to its destination.
    Writing,
    /// Commands are about to be started in the container.
    Executing,
    /// The attempt ended through no fault of the job's, and does not count.
    Refunded,
    /// The attempt met a transient fault, and another will follow.
    Retrying,
    /// Every source is in the container, which is still to be started.
    Filled,
    /// The verdict is fixed, and with it any duty to remove the container.
    Decided,
    /// A failed job has found a container that it had asked for but never heard of.
    Adopted,
    /// A failed job's container is gone.
    Removed,
    /// The verdict's event is fixed, byte for byte.
    Sealed,
    /// The sweep has found that something needs less care than before, or none.
    Swept,
}
