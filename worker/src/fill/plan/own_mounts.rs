//! The mounts that a container has made itself. The engine knows nothing of them, and would write
//! beneath them, where no process sees the files.

use std::path::Path;

use super::{Locator, locator::text};
use crate::{
    blocking,
    call::{Keep, Transcript},
    engine::{Command, Container, Docker, Engine, EngineError, Mount, MountKind},
    fill::rootfs::MountTable,
};

const MAX_TABLE_BYTES: usize = 4 << 20;

/// What a running container has mounted. `None` if it can be neither seen from here nor asked.
pub(super) async fn mounts_of(
    engine: &Docker,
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

async fn ask(engine: &Docker, container: &Container) -> Result<Option<MountTable>, EngineError> {
    let words = vec!["cat".to_owned(), "/proc/self/mountinfo".to_owned()];
    let command = Command { words, workdir: Some("/".to_owned()), ..Command::default() };
    let mut cat = engine.spawn(&container.id, command).await?;
    let mut said = Transcript::new(Keep::First(MAX_TABLE_BYTES));
    said.follow(&mut cat, |said| !said.stdout.is_cut() && !said.stderr.is_cut()).await?;
    let table = MountTable::parse(&said.stdout.kept);
    Ok(Some(table)
        .filter(|table| said.exit_code == Some(0) && !said.is_broken && !table.0.is_empty()))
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
