//! Gathers the facts for a plan. It changes nothing in the container.

use std::sync::Arc;

use longshore_messages::{Owner, Transport};

use super::{
    Cause, Input, Plan, PlanError, Refusal, decide, emptiness,
    locator::{Locator, Sight},
    own_mounts,
};
use crate::{
    engine::{Container, Docker, State},
    fill::{
        access::Access,
        accounts::Accounts,
        rootfs::MountTable,
        transport::{
            ContainerFacts, Destination, Emptying, Facts, GuestFiles, ImageTar, Obstacle, TarProbe,
            TreeFacts,
        },
    },
    source::tree::{Tally, Tree},
};

/// What a container must have left of its limits before tars are started in it for speed. Each
/// start briefly takes some threads and about 10 MiB, and written pages count until they are flushed.
const SPARE_MEMORY_BYTES: u64 = 256 << 20;
const SPARE_PROCESSES: u64 = 128;
const SPARE_CORES: f64 = 1.;

/// Where a source is to go, as its job puts it.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub dest: &'a str,
    pub into_directory: bool,
    pub replace: bool,
}

/// One source, and the container that it is to go into.
pub struct Probe<'a> {
    pub engine: &'a Docker,
    pub accounts: &'a Accounts,
    pub container: &'a Container,
    pub access: &'a Access,
    pub guest: Option<GuestFiles>,
    pub wanted: Wanted<'a>,
    /// All that the job reads on this host.
    pub inputs: &'a Arc<[Input]>,
    pub tree: &'a Arc<Tree>,
    pub tally: &'a Tally,
    pub owner: Owner,
    pub requested: Transport,
    pub may_write_to_host: bool,
}

/// Whether the container's processes see the files that the engine sees.
enum View {
    Engines,
    /// They do, except on the mounts that they have made themselves.
    OwnMounts(MountTable),
    /// The container has a kernel of its own, or may have mounts that we cannot learn.
    Hidden,
}

impl Probe<'_> {
    /// Gathers facts until they settle the plan. The image's tar is asked only if a transport that
    /// needs it would otherwise be chosen.
    pub async fn plan(&self) -> Result<(Facts, Plan), PlanError> {
        let view = self.view().await?;
        let mut facts = self.cheap_facts(&view).await?;
        let needs_look = facts.replaces && !facts.dest.is_new() && !facts.is_dest_hidden();
        if needs_look && !facts.goes_direct() && !Emptying::can_engine_replace(&facts) {
            let (engine, id) = (self.engine, &self.container.id);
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
            let tar = ImageTar::new(self.engine, &self.container.id, *tar, self.owner);
            facts.dest = self.locate(Sight::EngineAndTar(tar), &view).await?.1;
        }
        let plan = decide(&facts)?;
        Ok((facts, plan))
    }

    /// Fails only if the copy would harm what the job reads. Any other obstacle may be gone once
    /// the job's earlier sources are in.
    pub async fn check_overlap(&self) -> Result<(), PlanError> {
        match self.locate(self.sight(), &self.view().await?).await {
            Err(PlanError::Refused(Refusal { cause, .. }))
                if !matches!(cause, Cause::OverlapsSource(_)) =>
            {
                Ok(())
            }
            located => located.map(drop),
        }
    }

    async fn view(&self) -> Result<View, PlanError> {
        let (engine, container) = (self.engine, self.container);
        Ok(if engine.has_own_kernel(container).await? {
            View::Hidden
        } else if container.can_mount && container.state != State::Stopped {
            own_mounts::mounts_of(engine, container).await?.map_or(View::Hidden, View::OwnMounts)
        } else {
            View::Engines
        })
    }

    fn sight(&self) -> Sight {
        match (self.access.clone(), self.guest.clone()) {
            (Ok(rootfs), _) => Sight::Host(rootfs),
            (_, Some(guest)) if self.requested != Transport::Archive => {
                Sight::EngineAndGuest(guest)
            }
            _ => Sight::Engine,
        }
    }

    async fn locate(&self, sight: Sight, view: &View) -> Result<(Locator, Destination), PlanError> {
        let (engine, is_hidden) = (self.engine, matches!(view, View::Hidden));
        let mut locator = Locator::new(engine, self.container, sight, is_hidden).await?;
        if let View::OwnMounts(table) = view {
            locator.add_own_mounts(table, self.may_write_to_host);
        }
        let dest = locator.locate(self.wanted, self.tree, self.tally).await?;
        let replaces = self.wanted.replace && self.tree.is_directory();
        locator.check_overlap(self.container, self.inputs, (self.tree, &dest), replaces).await?;
        Ok((locator, dest))
    }

    async fn cheap_facts(&self, view: &View) -> Result<Facts, PlanError> {
        let tally = self.tally;
        let tree = TreeFacts {
            is_directory: self.tree.is_directory(),
            entries: tally.files + tally.directories,
            bytes: tally.bytes,
            has_symlinks: tally.symlinks > 0,
            has_hard_links: tally.has_hard_links,
            has_read_only_directories: tally.has_read_only_directories,
            links_climb: tally.links_climb,
        };
        let state = self.container.state;
        let (locator, dest) = self.locate(self.sight(), view).await?;
        let direct = match self.access.clone() {
            Ok(rootfs) => locator.writable_mounts(rootfs, &dest, self.may_write_to_host).await,
            Err(why) => Err(why),
        };
        let has_headroom = direct.is_err()
            && (tree.is_large() || (tree.is_heavy() && self.guest.is_some()))
            && state == State::Running
            && self.has_headroom().await;
        Ok(Facts {
            requested: self.requested,
            replaces: self.wanted.replace && tree.is_directory,
            may_write_to_host: self.may_write_to_host,
            owner: self.owner,
            tree,
            container: ContainerFacts {
                state,
                privilege: self.container.privilege(),
                is_hidden: matches!(view, View::Hidden),
                do_uploads_cross_mounts: self.container.do_uploads_cross_mounts(),
                has_headroom,
                has_guest: self.container.guest_volume.is_some(),
            },
            dest,
            direct,
            tar: TarProbe::NotAsked,
        })
    }

    async fn has_headroom(&self) -> bool {
        self.engine.headroom(self.container).await.is_ok_and(|left| {
            left.memory_bytes.is_none_or(|bytes| bytes >= SPARE_MEMORY_BYTES)
                && left.processes.is_none_or(|count| count >= SPARE_PROCESSES)
                && left.cores.is_none_or(|cores| cores >= SPARE_CORES)
        })
    }

    async fn tar(&self) -> Result<TarProbe, PlanError> {
        let user =
            self.accounts.look_up(self.container, &self.container.user, self.access.into()).await?;
        Ok(ImageTar::probe(self.engine, self.container, user, self.owner).await?)
    }
}
