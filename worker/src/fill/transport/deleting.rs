//! Deleting single entries under a destination, and nothing else.

use std::{io, sync::Arc};

use longshore_messages::Transport as Requested;

use super::{EntryList, Transfer, TransportError, archive, direct, entries::Kind, exec};
use crate::{
    blocking,
    engine::{MountKind, State},
    source::tree::{self, Flow, Limits, Walk},
    spill_map::SpillMap,
};

/// So many of the longest paths still fit on a command line.
const BATCH: usize = 200;
/// The engine takes a call or more for each path, so past this number a command is quicker.
const FEW: usize = 20;

type Paths = Box<dyn Iterator<Item = Result<Vec<u8>, TransportError>> + Send>;

impl Transfer<'_> {
    /// Deletes the listed entries that the tree does not have. A directory goes only if that
    /// leaves it empty.
    pub async fn delete_unless_in_tree(&self, list: &EntryList) -> Result<(), TransportError> {
        for kind in [Kind::Other, Kind::Directory] {
            let mut paths = self
                .missing_from_tree(list.paths(kind).map_err(TransportError::List)?, kind)
                .await?;
            loop {
                let batch: Result<Vec<_>, _>;
                (batch, paths) =
                    blocking::run(move |_| (paths.by_ref().take(BATCH).collect(), paths)).await;
                let mut batch = batch?;
                if batch.is_empty() {
                    break;
                }
                batch.retain(|path| !self.facts.dest.leads_to_mount(path));
                self.delete(&batch, kind).await?;
            }
        }
        Ok(())
    }

    /// A directory is followed by those above it that are missing too, so that each is tried once
    /// more after its last subdirectory.
    async fn missing_from_tree(
        &self,
        listed: impl Iterator<Item = io::Result<Vec<u8>>> + Send + 'static,
        kind: Kind,
    ) -> Result<Paths, TransportError> {
        let tree = Arc::clone(self.tree);
        let present = blocking::run(move |stop| {
            let mut present = SpillMap::default();
            Walk::counting(&tree, Limits::NONE, stop).run::<TransportError>(|path, step| {
                if Kind::of(&step) == Some(kind) {
                    present.insert(path, b"")?;
                }
                Ok(Flow::Continue)
            })?;
            Ok::<_, TransportError>(present)
        });
        let present = present.await?;
        let with_parents = move |path: io::Result<Vec<u8>>| {
            let (mut path, mut missing) = (path.map_err(TransportError::List)?, Vec::new());
            while !path.is_empty() && present.get(&path)?.is_none() {
                missing.push(path.clone());
                let parent = path.iter().rposition(|&byte| byte == b'/');
                path.truncate(parent.filter(|_| kind == Kind::Directory).unwrap_or(0));
            }
            Ok(missing)
        };
        Ok(Box::new(listed.map(with_parents).flat_map(|found| match found {
            Ok(paths) => paths.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        })))
    }

    async fn delete(&self, relative: &[Vec<u8>], kind: Kind) -> Result<(), TransportError> {
        let (facts, dest) = (self.facts, &self.facts.dest);
        let paths: Vec<_> = relative.iter().map(|path| tree::join(&dest.path, path)).collect();
        if facts.goes_direct() {
            return direct::delete(self, paths, kind).await;
        }
        let not_utf8 = |path: std::path::PathBuf| {
            TransportError::NotDeleted(
                path,
                "only `direct` can name a path that is not UTF-8".into(),
            )
        };
        let text = |path: std::path::PathBuf| {
            path.to_str().map(str::to_owned).ok_or_else(|| not_utf8(path))
        };
        let paths = paths.into_iter().map(text).collect::<Result<Vec<_>, _>>()?;
        let has_tmpfs = dest.reached_mounts().any(|below| below.mount.kind == MountKind::Tmpfs);
        if facts.is_dest_hidden() || has_tmpfs {
            return exec::delete(self, &paths, kind).await;
        }
        let may_exec =
            facts.container.state == State::Running && facts.requested != Requested::Archive;
        if may_exec && paths.len() > FEW && exec::delete(self, &paths, kind).await.is_ok() {
            return Ok(());
        }
        archive::delete(self, &paths, kind).await
    }
}
