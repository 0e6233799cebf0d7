//! Brings the index of a checkout up to date with its copied files.
//!
//! An index knows a file by its inode and ctime, which no copy keeps. Most of git then compares
//! content, but `apply --index`, `apply --3way` and `diff-index` take the file for changed.

use futures_util::StreamExt;
use longshore_messages::{EventData, Job, Origin, Transport};

use crate::{
    call::{Guests, protocol::IDLERS},
    engine::{Command, Container, State},
};

/// Reading a larger tree would cost more than its overlay saves.
const MAX_BYTES: u64 = 256 << 20;

/// This does nothing in a container without git, and no failure matters.
pub(super) async fn refresh_indexes(
    guests: &Guests,
    job: &Job,
    container: &Container,
    data: &EventData,
) {
    // Any other main program may be using git already, and would trip over our lock.
    let is_idle = job.create.is_none()
        || container.is_idle()
        || IDLERS.iter().any(|name| container.runs(name));
    if container.state != State::Running || !is_idle || job.transport == Transport::Archive {
        return;
    }
    let checkouts =
        job.sources.iter().zip(data.sources.iter().flatten()).filter(|(source, report)| {
            matches!(&source.origin, Origin::Git(git) if git.git_dir != Some(false))
                && report.bytes <= MAX_BYTES
        });
    for top in Vec::from_iter(checkouts.map(|(_, report)| report.dest.clone())) {
        let command = Command {
            words: ["git", "update-index", "-q", "--refresh"].map(String::from).into(),
            user: data.owner.map(|owner| format!("{}:{}", owner.uid, owner.gid)),
            workdir: Some(top),
            ..Command::default()
        };
        match guests.spawn(container, command).await {
            Ok(process) => _ = process.output.count().await,
            Err(error) => tracing::debug!(%error, "cannot refresh the checkout's index"),
        }
    }
}
