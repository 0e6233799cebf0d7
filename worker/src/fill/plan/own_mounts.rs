//! The mounts that a container has made itself. The engine knows nothing of them, and would write
//! beneath them, where no process sees the files.

use std::path::Path;

use futures_util::TryStreamExt;

use super::{Locator, locator::text};
use crate::{
    blocking,
    engine::{Command, Container, Engine, EngineError, Mount, MountKind, Output},
    fill::rootfs::MountTable,
};

const MAX_TABLE_BYTES: usize = 4 << 20;

/// What a running container has mounted. `None` if it can be neither seen from here nor asked.
pub(super) async fn mounts_of(
    engine: &Engine,
    container: &Container,
) -> Result<Option<MountTable>, EngineError> {
    let seen = container.clone();
    if let Some(table) = blocking::run(move |_| MountTable::of_container(&seen)).await {
        return Ok(Some(table));
    }
    match ask(engine, container).await {
        Err(EngineError::Refused(_)) => Ok(None),
        answer => answer,
    }
}

async fn ask(engine: &Engine, container: &Container) -> Result<Option<MountTable>, EngineError> {
    let command = Command {
        words: vec!["cat".to_owned(), "/proc/self/mountinfo".to_owned()],
        user: None,
        workdir: Some("/".to_owned()),
        env: Vec::new(),
        reads_input: false,
    };
    let exec_id = engine.create_exec(&container.id, command).await?;
    let (mut output, mut table) = (engine.start_exec(&exec_id).await?.output, Vec::new());
    while let Some(frame) = output.try_next().await? {
        if let Output::Stdout(bytes) = frame {
            table.extend_from_slice(&bytes);
        }
        if table.len() > MAX_TABLE_BYTES {
            return Ok(None);
        }
    }
    let has_worked = engine.exit_code(&exec_id).await? == Some(0);
    Ok(Some(MountTable::parse(&table)).filter(|table| has_worked && !table.0.is_empty()))
}

impl Locator {
    /// Where the container sees something else than the engine does, the place counts as a tmpfs.
    pub(super) fn add_own_mounts(&mut self, table: &MountTable, may_write_to_host: bool) {
        let hidden = |path: &str, is_writable| Mount::new(path, MountKind::Tmpfs, is_writable);
        let mut unseen: Vec<_> = self.mounts.iter().map(|mount| mount.path.clone()).collect();
        for live in &table.0 {
            let point = text(&live.point);
            // The first mount at a place that the engine lists is the engine's.
            if let Some(index) = unseen.iter().position(|path| *path == point) {
                unseen.swap_remove(index);
                continue;
            }
            let is_refused_anyway = match self.mount_of(&live.point).kind {
                MountKind::Provided => true,
                MountKind::Bind => !may_write_to_host,
                MountKind::Storage | MountKind::Tmpfs => point == "/",
            };
            if !is_refused_anyway {
                let is_covered = |mount: &Mount| Path::new(&mount.path).starts_with(&point);
                self.mounts.retain(|mount| !is_covered(mount) || unseen.contains(&mount.path));
                self.mounts.push(hidden(&point, live.is_writable));
            }
        }
        // The container has unmounted these.
        for mount in self.mounts.iter_mut().skip(1) {
            if mount.kind == MountKind::Storage && unseen.contains(&mount.path) {
                *mount = hidden(&mount.path, true);
            }
        }
    }
}
