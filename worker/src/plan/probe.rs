//! Gathers the facts for a plan. It changes nothing in the container.

use std::sync::Arc;

use longshore_messages::{Owner, Source, Transport};

use super::{
    Plan, PlanError, decide, emptiness,
    locator::{Locator, Sight},
};
use crate::{
    engine::{Container, State},
    sandbox::{Access, Sandboxes},
    transport::{ContainerFacts, Emptying, Facts, ImageTar, Obstacle, TarProbe, TreeFacts},
    tree::{Tally, Tree},
};

/// What a container must have left of its limits before tars are started in it for speed. Each
/// start briefly takes some threads and about 10 MiB, and written pages count until they are flushed.
const SPARE_MEMORY_BYTES: u64 = 256 << 20;
const SPARE_PROCESSES: u64 = 128;
const SPARE_CORES: f64 = 1.;

/// One source, and the container that it is to go into.
pub struct Probe<'a> {
    pub sandboxes: &'a Sandboxes,
    pub container: &'a Container,
    pub access: &'a Access,
    pub source: &'a Source,
    pub tree: &'a Arc<Tree>,
    pub tally: &'a Tally,
    pub owner: Owner,
    pub requested: Transport,
    pub may_write_to_host: bool,
}

impl Probe<'_> {
    /// Gathers facts until they settle the plan. The image's tar is asked only if a transport that
    /// needs it would otherwise be chosen.
    pub async fn plan(&self) -> Result<(Facts, Plan), PlanError> {
        let mut facts = self.cheap_facts().await?;
        let needs_look = facts.replaces && !facts.dest.is_new() && !facts.is_dest_hidden();
        if needs_look && !facts.goes_direct() && !Emptying::can_engine_replace(&facts) {
            let (engine, id) = (&self.sandboxes.engine, &self.container.id);
            facts.dest.is_known_empty = emptiness::is_known_empty(engine, id, &facts.dest).await?;
        }
        let needs_tar =
            |plan: &Plan| plan.passed_over.iter().any(|(_, why)| *why == Obstacle::TarNotAsked);
        facts.tar = match decide(&facts) {
            // The tar is wanted for speed alone, so a failed probe only rules it out.
            Ok(plan) if needs_tar(&plan) => {
                self.tar().await.unwrap_or_else(|error| TarProbe::Unusable(error.to_string()))
            }
            Err(refusal) if refusal.involves(&Obstacle::TarNotAsked) => self.tar().await?,
            decided => return Ok((facts, decided?)),
        };
        if let (TarProbe::Found(tar), true) = (&facts.tar, facts.is_dest_hidden()) {
            let tar = ImageTar::new(&self.sandboxes.engine, &self.container.id, *tar, self.owner);
            let locator =
                self.locator(Sight::EngineAndTar(tar), facts.container.has_own_kernel).await?;
            facts.dest = locator.locate(self.source, self.tree, self.tally).await?;
        }
        let plan = decide(&facts)?;
        Ok((facts, plan))
    }

    async fn cheap_facts(&self) -> Result<Facts, PlanError> {
        let tally = self.tally;
        let tree = TreeFacts {
            is_directory: self.tree.is_directory(),
            entries: tally.files + tally.directories,
            has_symlinks: tally.symlinks > 0,
            has_hard_links: tally.has_hard_links,
            has_read_only_directories: tally.has_read_only_directories,
            links_climb: tally.links_climb,
        };
        let state = self.container.state;
        let has_own_kernel = self.sandboxes.engine.has_own_kernel(self.container).await?;
        let sight = self.access.clone().map_or(Sight::Engine, Sight::Host);
        let locator = self.locator(sight, has_own_kernel).await?;
        let dest = locator.locate(self.source, self.tree, self.tally).await?;
        let direct = match self.access.clone() {
            Ok(rootfs) => {
                locator.writable_mounts(rootfs, &dest, self.tree, self.may_write_to_host).await
            }
            Err(why) => Err(why),
        };
        let has_headroom = direct.is_err()
            && tree.is_large()
            && state == State::Running
            && self.has_headroom().await;
        Ok(Facts {
            requested: self.requested,
            replaces: self.source.replace && tree.is_directory,
            may_write_to_host: self.may_write_to_host,
            owner: self.owner,
            tree,
            container: ContainerFacts {
                state,
                privilege: self.container.privilege(),
                has_own_kernel,
                do_uploads_cross_mounts: self.container.do_uploads_cross_mounts(),
                has_headroom,
            },
            dest,
            direct,
            tar: TarProbe::NotAsked,
        })
    }

    async fn has_headroom(&self) -> bool {
        self.sandboxes.engine.headroom(self.container).await.is_ok_and(|left| {
            left.memory_bytes.is_none_or(|bytes| bytes >= SPARE_MEMORY_BYTES)
                && left.processes.is_none_or(|count| count >= SPARE_PROCESSES)
                && left.cores.is_none_or(|cores| cores >= SPARE_CORES)
        })
    }

    async fn locator(&self, sight: Sight, has_own_kernel: bool) -> Result<Locator, PlanError> {
        Locator::new(&self.sandboxes.engine, self.container, sight, has_own_kernel).await
    }

    async fn tar(&self) -> Result<TarProbe, PlanError> {
        let user = self
            .sandboxes
            .look_up(self.container, &self.container.user, self.access.into())
            .await?;
        Ok(ImageTar::probe(&self.sandboxes.engine, self.container, user, self.owner).await?)
    }
}
