//! Copies the sources of one attempt: checks them all, deletes what earlier attempts have left, and
//! then plans and sends each.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use longshore_messages::{Owner, Route, SourceReport, Transport, Warning};

use super::{
    FillError, Filler, Loader, Note, Surveyed,
    access::Access,
    attempt::Attempt,
    plan::{self, Input, Plan, PlanError, Probe},
    rootfs::NoAccess,
    snapshot,
    transport::{
        Arrived, EntryList, Facts, GuestFiles, Obstacle, Transfer, TransportError, Written,
    },
};
use crate::{
    engine::{Container, State},
    printable,
    source::tree::Limits,
};

/// How often a fallback looks whether the tars of the failed try have ended.
const TAR_POLL: Duration = Duration::from_millis(25);

/// The container that a job's sources go into.
pub(super) struct Target {
    /// The container as the attempt found it, or as it was after the attempt started it.
    pub container: Container,
    pub access: Access,
    pub owner: Owner,
    pub inputs: Arc<[Input]>,
}

impl Target {
    fn guest(&self, loader: &Loader) -> Option<GuestFiles> {
        GuestFiles::of(&loader.guests, &self.container, self.owner)
    }

    pub fn probe<'a>(
        &'a self,
        loader: &'a Loader,
        each: &'a Surveyed<'_>,
        requested: Transport,
    ) -> Probe<'a> {
        Probe {
            engine: &loader.engine,
            accounts: &loader.accounts,
            container: &self.container,
            access: &self.access,
            guest: self.guest(loader),
            wanted: each.wanted(),
            inputs: &self.inputs,
            tree: &each.opened.tree,
            tally: &each.tally,
            owner: self.owner,
            requested,
            may_write_to_host: loader.settings.grants.host_writes,
        }
    }
}

/// The state of an attempt between its sources.
pub(super) struct Copying<'r, 'a> {
    attempt: &'r mut Attempt<'a>,
    target: Target,
    /// What the earlier sources have left of the limits.
    limits: Limits,
}

/// What the tries at one source have done in this attempt.
#[derive(Default)]
struct Tries {
    written: Written,
    has_made_dest: bool,
}

impl<'r, 'a> Copying<'r, 'a> {
    pub fn new(attempt: &'r mut Attempt<'a>, target: Target) -> Self {
        let limits = attempt.loader.settings.limits;
        Self { attempt, target, limits }
    }

    pub fn container(&self) -> &Container {
        &self.target.container
    }

    /// Comes before the first copy. A later source must not be refused after an earlier one has
    /// been written, nor have its leftovers deleted where that one has just put a file.
    pub async fn prepare(&mut self, sources: &[&Surveyed<'_>]) -> Result<(), FillError> {
        let (loader, requested) = (self.attempt.loader, self.attempt.order.job.transport);
        for each in sources.iter().skip(1) {
            self.target.probe(loader, each, requested).check_overlap().await?;
        }
        for each in sources {
            let Some(list) = self.list_of_written(each).filter(|path| path.exists()) else {
                continue;
            };
            let list = EntryList::at(&list).map_err(TransportError::List)?;
            let (facts, _) = self.plan(each, requested).await?;
            if self.has_made(&facts).is_some() {
                self.delete_leftovers(each, &facts, &list).await?;
            }
        }
        Ok(())
    }

    /// If a transport that `auto` chose for speed fails, the source is sent again without it.
    pub async fn copy(
        &mut self,
        each: &Surveyed<'_>,
    ) -> Result<(SourceReport, Vec<Warning>), FillError> {
        let (sent_before, mut requested) =
            (self.attempt.order.progress.sent_so_far(), self.attempt.order.job.transport);
        let mut tries = Tries::default();
        let (arrived, route) = loop {
            let (error, fallback) = match self.plan(each, requested).await {
                Ok((facts, plan)) => {
                    let fallback = plan.fallback.clone();
                    match self.send(each, facts, plan, &mut tries).await {
                        Ok(sent) => break sent,
                        Err(FillError::Transport(error)) => (error, fallback),
                        Err(other) => return Err(other),
                    }
                }
                Err(FillError::Transport(error)) => (error, None),
                Err(other) => return Err(other),
            };
            let reason = printable::text(error.to_string());
            if let Some((route, plain)) = fallback
                && !error.is_on_our_side()
            {
                tracing::warn!(reason, "falling back to `{route}`");
                while self
                    .attempt
                    .loader
                    .is_being_written(&self.target.container.reference())
                    .await?
                {
                    tokio::time::sleep(TAR_POLL).await;
                }
                requested = plain;
            } else if requested == Transport::Auto
                && self.target.access.is_ok()
                && error.rules_out_direct()
            {
                tracing::warn!(reason, "going on without `direct`");
                self.target.access = Err(NoAccess::HasFailed);
            } else {
                return Err(error.into());
            }
            self.attempt.order.progress.rewind(sent_before);
        };
        if self.attempt.order.job.prepares() {
            each.check_unchanged(&arrived.tally)?;
        }
        self.limits = self.limits.after(&arrived.tally);
        let tree = &each.opened.tree;
        let warnings = arrived.tally.warnings(tree).into_iter().chain(arrived.warnings).collect();
        Ok((arrived.tally.report(tree, &each.dest, route), warnings))
    }

    /// Starts the container early if the job would start it anyway, and nothing else will do.
    async fn plan(
        &mut self,
        each: &Surveyed<'_>,
        requested: Transport,
    ) -> Result<(Facts, Plan), FillError> {
        let (loader, job) = (self.attempt.loader, self.attempt.order.job);
        match self.target.probe(loader, each, requested).plan().await {
            Err(PlanError::Refused(refusal))
                if refusal.involves(&Obstacle::Stopped) && job.starts() =>
            {
                let Target { container, access, .. } = &mut self.target;
                *container = loader.containers.start(job, &container.reference()).await?;
                *access = loader.access(container, requested).await?;
                Ok(self.target.probe(loader, each, requested).plan().await?)
            }
            planned => Ok(planned?),
        }
    }

    async fn send(
        &mut self,
        each: &Surveyed<'_>,
        mut facts: Facts,
        mut plan: Plan,
        tries: &mut Tries,
    ) -> Result<(Arrived, Route), FillError> {
        let top_mode = each.opened.tree.top()?.mode;
        let dest = &mut facts.dest;
        if each.is_overlay()
            && dest.is_mount_point()
            && dest.mount.local_volume.is_some()
            && !dest.mount.may_be_shared()
        {
            dest.note_in_place_of_overlay(top_mode);
        }
        tries.has_made_dest |= facts.dest.is_new() || self.has_made(&facts) == Some(true);
        if tries.has_made_dest {
            facts.dest.note_made(top_mode);
        }
        if let Some(emptying) = plan.emptying {
            self.transfer(each, &facts, Written::default()).empty_dest(emptying).await?;
            facts.note_replaced();
            plan = plan::decide(&facts)?;
        } else if let Some(list) = &tries.written.0 {
            self.delete_leftovers(each, &facts, list).await?;
        }
        if let Some(directory) = self.storage_to_check(&facts) {
            self.attempt
                .loader
                .make_room_for(each.opened.tree.label(), each.tally.disk_bytes(), directory)
                .await?;
        }
        tracing::debug!(dest = printable::path(&facts.dest.path), %plan, "planned");
        self.note_writing(each, &facts, &plan, tries).await?;

        let transfer = self.transfer(each, &facts, tries.written.clone());
        let arrived = transfer.execute(&plan.layout).await?;
        if facts.dest.has_repository {
            transfer.delete_outdated_git_files().await?;
        }
        Ok((arrived, plan.route))
    }

    /// Leaves what the next try or the next attempt needs to clean up after this one.
    async fn note_writing(
        &mut self,
        each: &Surveyed<'_>,
        facts: &Facts,
        plan: &Plan,
        tries: &mut Tries,
    ) -> Result<(), TransportError> {
        // A `create` job's next attempt gets a fresh container, and finds leftovers only in a shared mount.
        let kept_at = self
            .list_of_written(each)
            .filter(|_| !self.is_creating() || facts.dest.may_be_shared());
        let directory = kept_at
            .as_ref()
            .map(|_| (facts.dest.path.to_string_lossy().into_owned(), tries.has_made_dest));
        if tries.written.0.is_none() {
            let list = match kept_at {
                Some(path) => Some(EntryList::at(&path)),
                None => plan.fallback.as_ref().map(|_| EntryList::temporary()),
            };
            tries.written = Written(list.transpose().map_err(TransportError::List)?.map(Arc::new));
        }
        let is_running = self.target.container.state != State::Stopped;
        let unkept_mount = snapshot::unkept_mount(&self.attempt.loader.engine, &facts.dest).await?;
        self.attempt.journal.note(Note::Writing { directory, is_running, unkept_mount }).await;
        Ok(())
    }

    fn is_creating(&self) -> bool {
        self.attempt.order.job.create.is_some()
    }

    /// The directory on the engine's own disk that takes the whole copy, if there is one. Over what
    /// is there already, a copy may need no room at all.
    fn storage_to_check<'f>(&'f self, facts: &'f Facts) -> Option<&'f Path> {
        let dest = Some(&facts.dest).filter(|dest| dest.is_new() || self.is_creating())?;
        if dest.may_be_shared() || facts.is_dest_hidden() || dest.reached_mounts().next().is_some()
        {
            return None;
        }
        dest.mount.host_path.as_deref().or(self.target.container.upper_directory.as_deref())
    }

    fn has_made(&self, facts: &Facts) -> Option<bool> {
        self.attempt.journal.has_made(&facts.dest.path.to_string_lossy())
    }

    /// The file that lists what the job's attempts have written of a directory.
    fn list_of_written(&self, each: &Surveyed<'_>) -> Option<PathBuf> {
        let path = self.attempt.loader.lists.path(&self.attempt.order.job.id, each.index);
        path.filter(|_| each.opened.tree.is_directory())
    }

    /// Deletes what the job has written, and what has left the source since. The rest is written anew.
    async fn delete_leftovers(
        &self,
        each: &Surveyed<'_>,
        facts: &Facts,
        written: &EntryList,
    ) -> Result<(), TransportError> {
        if facts.dest.is_new() || facts.replaces {
            return Ok(());
        }
        self.transfer(each, facts, Written::default()).delete_unless_in_tree(written).await
    }

    fn transfer<'t>(
        &'t self,
        each: &'t Surveyed<'_>,
        facts: &'t Facts,
        written: Written,
    ) -> Transfer<'t> {
        let Attempt { loader, order, journal } = &*self.attempt;
        Transfer {
            engine: &loader.engine,
            container_id: &self.target.container.id,
            container_lock: journal.container_lock(),
            rootfs: self.target.access.as_ref().ok(),
            guest: self.target.guest(loader),
            tree: &each.opened.tree,
            facts,
            limits: self.limits,
            progress: order.progress,
            spare_streams: &loader.spare_streams,
            written,
        }
    }
}
