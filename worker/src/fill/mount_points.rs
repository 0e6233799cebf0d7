//! Where a new container's overlays and mounts lie. The engine makes the directories above them for
//! root, so those go to the owner afterwards, as they would for a copy.

use std::path::{Path, PathBuf};

use futures_util::stream;
use longshore_messages::{Method, Owner};

use super::{FillError, Surveyed, attempt::Attempt};
use crate::{
    engine::{Container, Engine, OnConflict},
    fill::{
        overlay::OverlayError,
        plan::{self, Locator, PlanError, Sight},
        transport,
    },
    snapshot::Top,
};

#[derive(Default)]
pub(super) struct MountPoints {
    /// In the order of the sources.
    pub overlays: Vec<String>,
    pub binds: Vec<String>,
    /// The directories above them that the image lacks, once that has been looked at.
    missing_parents: Option<Vec<PathBuf>>,
}

impl MountPoints {
    pub fn of(sources: &[Surveyed<'_>]) -> Self {
        let dests = |method| {
            let mounted = sources.iter().filter(|each| each.source.method == method);
            mounted.map(|each| each.dest.clone()).collect()
        };
        Self {
            overlays: dests(Method::Overlay),
            binds: dests(Method::Mount),
            missing_parents: None,
        }
    }

    fn all(&self) -> impl Iterator<Item = &Path> {
        self.overlays.iter().chain(&self.binds).map(Path::new)
    }

    /// Whether one of them hides what is at this path.
    pub fn cover(&self, path: &str) -> bool {
        self.all().any(|point| Path::new(path).starts_with(point))
    }

    /// The locator must see the bare image: a look at the container itself would make them.
    pub async fn look_for_parents(&mut self, in_image: &Locator) -> Result<(), PlanError> {
        let mut missing = Vec::new();
        for point in self.all() {
            missing.extend(in_image.missing_parents(point).await?);
        }
        missing.sort();
        missing.dedup();
        self.missing_parents = Some(missing);
        Ok(())
    }

    pub async fn give_parents_to(
        mut self,
        owner: Owner,
        attempt: &Attempt<'_>,
        container: &Container,
        sources: &[Surveyed<'_>],
    ) -> Result<(), FillError> {
        let is_roots = |path: &Path| path.parent().is_none() || plan::is_made_for_root(path);
        let are_roots = self.all().flat_map(|point| point.ancestors().skip(1)).all(is_roots);
        if are_roots || owner == (Owner { uid: 0, gid: 0 }) {
            return Ok(());
        }
        if self.missing_parents.is_none() {
            self.look_in_image(attempt, container).await?;
        }
        let engine = &attempt.loader.engine;
        let locator = Locator::new(engine, container, Sight::Engine, false).await?;
        let trees = sources.iter().filter(|each| each.is_overlay()).map(|each| &each.opened.tree);
        let overlays: Vec<_> = self.overlays.iter().map(Path::new).zip(trees).collect();
        for path in self.missing_parents.iter().flatten() {
            let (Some(above), Some(name)) = (path.parent(), path.file_name()) else { continue };
            if !locator.was_made_by_engine(path, &overlays).await? {
                continue;
            }
            let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().cast_signed();
            let entry = [(format!("./{}", name.display()), Top { owner, mode: 0o755, mtime: now })];
            let archive = stream::iter([Ok(transport::tar_of_directories(&entry))]);
            engine
                .upload(&container.id, &above.to_string_lossy(), OnConflict::Refuse, archive)
                .await?;
        }
        Ok(())
    }

    async fn look_in_image(
        &mut self,
        attempt: &Attempt<'_>,
        container: &Container,
    ) -> Result<(), FillError> {
        let (engine, overlays) = (&attempt.loader.engine, &attempt.loader.overlays);
        let image = engine.image(&container.image_id).await?.ok_or(OverlayError::Removed)?;
        let helper = overlays.create_bare_helper(&attempt.order.job.id, &image).await?;
        let looked = async {
            let bare = engine.inspect(&helper.id).await?.ok_or(OverlayError::Removed)?;
            let locator = Locator::new(engine, &bare, Sight::Engine, false).await?;
            Ok(self.look_for_parents(&locator).await?)
        };
        let looked = looked.await;
        overlays.remove_helpers(vec![helper]).await;
        looked
    }
}
