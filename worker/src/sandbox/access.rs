//! Whether a job may reach its container's files from the host, and can.

use std::sync::Arc;

use longshore_messages::Transport;

use super::Sandboxes;
use crate::{
    blocking,
    engine::{Container, Engine, EngineError, State},
    fill::rootfs::{self, NoAccess, Rootfs},
};

pub type Access = Result<Arc<Rootfs>, NoAccess>;

impl Sandboxes {
    /// Fails unless a job with this `transport` may write from the host, and this process could.
    pub fn check_direct(&self, requested: Transport) -> Result<(), NoAccess> {
        match requested {
            Transport::Auto | Transport::Direct if self.grants.direct => {
                rootfs::check_this_process()
            }
            Transport::Auto | Transport::Direct => Err(NoAccess::NotGranted),
            _ => Err(NoAccess::NotAsked),
        }
    }

    pub async fn access(
        &self,
        container: &Container,
        requested: Transport,
    ) -> Result<Access, EngineError> {
        match self.check_direct(requested) {
            Ok(()) => reach(&self.engine, container).await,
            Err(why) => Ok(Err(why)),
        }
    }
}

/// Opens a container's file system. This checks no grant.
pub async fn reach(engine: &Engine, container: &Container) -> Result<Access, EngineError> {
    if container.state == State::Stopped {
        return Ok(Err(NoAccess::Stopped));
    }
    if engine.has_own_kernel(container).await? {
        return Ok(Err(NoAccess::OwnKernel));
    }
    let container = container.clone();
    Ok(match blocking::run(move |_| Rootfs::of_container(&container)).await {
        Err(NoAccess::Ended) if !engine.is_local() || !rootfs::is_in_hosts_pid_namespace() => {
            Err(NoAccess::NotVisible)
        }
        opened => opened.map(Arc::new),
    })
}
