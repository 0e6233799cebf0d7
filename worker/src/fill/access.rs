//! Whether a job may reach its container's files from the host, and can.

use std::sync::Arc;

use longshore_messages::Transport;

use super::rootfs::{self, NoAccess, Rootfs};
use crate::{
    blocking,
    engine::{Container, Docker, EngineError, State, is_in_hosts_pid_namespace},
    grants::Grants,
};

pub type Access = Result<Arc<Rootfs>, NoAccess>;

/// Fails unless a job with this `transport` may write from the host, and this process could.
pub(super) fn check(grants: &Grants, requested: Transport) -> Result<(), NoAccess> {
    match requested {
        Transport::Auto | Transport::Direct if grants.direct => rootfs::check_this_process(),
        Transport::Auto | Transport::Direct => Err(NoAccess::NotGranted),
        _ => Err(NoAccess::NotAsked),
    }
}

/// Opens a container's file system. This checks no grant.
pub async fn reach(engine: &Docker, container: &Container) -> Result<Access, EngineError> {
    if container.state == State::Stopped {
        return Ok(Err(NoAccess::Stopped));
    }
    if engine.has_own_kernel(container).await? {
        return Ok(Err(NoAccess::OwnKernel));
    }
    let container = container.clone();
    Ok(match blocking::run(move |_| Rootfs::of_container(&container)).await {
        Err(NoAccess::Ended) if !engine.is_local() || !is_in_hosts_pid_namespace() => {
            Err(NoAccess::NotVisible)
        }
        opened => opened.map(Arc::new),
    })
}
