//! Copies the sources of one attempt: checks them all, deletes what earlier attempts have left, and
//! then plans and sends each.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use longshore_messages::{Owner, Route, SourceReport, Transport, Warning, WarningCode};

use super::{JobError, Lifecycle, Surveyed, holding::Resource, job::Run};
use crate::{
    engine::{Container, State},
    fill::{
        plan::{self, Input, Plan, PlanError, Probe},
        rootfs::NoAccess,
        transport::{
            Arrived, EntryList, Facts, Journal, Obstacle, Transfer, TransportError, Written,
        },
    },
    printable,
    progress::Progress,
    sandbox::Access,
    source::tree::Limits,
};

/// The container that a job's sources go into.
pub(super) struct Target {
    /// The container as the attempt found it, or as it was after the attempt started it.
    pub container: Container,
    pub access: Access,
    pub owner: Owner,
    pub inputs: Arc<[Input]>,
}

/// The state of an attempt between its sources.
pub(super) struct Copying<'r, 'a> {
    pub run: &'r mut Run<'a>,
    pub target: Target,
    progress: &'r Arc<Progress>,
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
    pub fn new(run: &'r mut Run<'a>, target: Target, progress: &'r Arc<Progress>) -> Self {
        let limits = run.lifecycle.settings.limits;
        Self { run, target, progress, limits }
    }

    /// Comes before the first copy. A later source must not be refused after an earlier one has
    /// been written, nor have its leftovers deleted where that one has just put a file.
    pub async fn prepare(&mut self, sources: &[&Surveyed<'_>]) -> Result<Vec<Warning>, JobError> {
        let (lifecycle, requested) = (self.run.lifecycle, self.run.job.transport);
        for each in sources.iter().skip(1) {
            lifecycle.probe(&self.target, each, requested).check_overlap().await?;
        }
        let mut warnings = Vec::new();
        if !self.run.record.has_written() {
            return Ok(warnings);
        }
        let mut has_list = false;
        for each in sources {
            let Some(list) = self.run.list_of_written(each).filter(|path| path.exists()) else {
                continue;
            };
            has_list = true;
            let list = EntryList::at(&list).map_err(TransportError::List)?;
            let (facts, _) = self.plan(each, requested).await?;
            if self.held(&facts).is_some() {
                self.delete_leftovers(each, &facts, &list).await?;
            }
        }
        if let Some(each) = sources.iter().find(|each| !has_list && !each.source.replace) {
            let message = "an attempt of an earlier version broke off here; a file that has left the source since then may remain, perhaps cut short";
            warnings.push(Warning::new(
                WarningCode::Leftovers,
                message,
                printable::path(&each.dest),
            ));
        }
        Ok(warnings)
    }

    /// If a transport that `auto` chose for speed fails, the source is sent again without it.
    pub async fn copy(
        &mut self,
        each: &Surveyed<'_>,
    ) -> Result<(SourceReport, Vec<Warning>), JobError> {
        let (sent_before, mut requested) = (self.progress.sent_so_far(), self.run.job.transport);
        let mut tries = Tries::default();
        let (arrived, route) = loop {
            let (error, fallback) = match self.plan(each, requested).await {
                Ok((facts, plan)) => {
                    let fallback = plan.fallback.clone();
                    match self.send(each, facts, plan, &mut tries).await {
                        Ok(sent) => break sent,
                        Err(JobError::Transport(error)) => (error, fallback),
                        Err(other) => return Err(other),
                    }
                }
                Err(JobError::Transport(error)) => (error, None),
                Err(other) => return Err(other),
            };
            let reason = printable::text(error.to_string());
            if let Some((route, plain)) = fallback
                && !error.is_on_our_side()
            {
                tracing::warn!(reason, "falling back to `{route}`");
                self.wait_for_execs().await?;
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
            self.progress.rewind(sent_before);
        };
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
    ) -> Result<(Facts, Plan), JobError> {
        let (lifecycle, job) = (self.run.lifecycle, self.run.job);
        match lifecycle.probe(&self.target, each, requested).plan().await {
            Err(PlanError::Refused(refusal))
                if refusal.involves(&Obstacle::Stopped) && job.starts() =>
            {
                let Target { container, access, .. } = &mut self.target;
                *container = lifecycle.sandboxes.start(job, &container.reference()).await?;
                *access = lifecycle.sandboxes.access(container, requested).await?;
                Ok(lifecycle.probe(&self.target, each, requested).plan().await?)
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
    ) -> Result<(Arrived, Route), JobError> {
        let top_mode = each.opened.tree.top()?.mode;
        let dest = &mut facts.dest;
        if each.is_overlay()
            && dest.mount.local_volume.is_some()
            && !dest.mount.may_be_shared()
            && dest.is_mount_point()
        {
            dest.note_in_place_of_overlay(top_mode);
        }
        tries.has_made_dest |= facts.dest.is_new() || self.held(&facts) == Some(true);
        if tries.has_made_dest {
            facts.dest.note_made(top_mode);
        }
        if let Some(emptying) = plan.emptying {
            let (transfer, run) = self.transfer(each, &facts, Written::default());
            transfer.empty_dest(emptying, run).await?;
            facts.note_replaced();
            plan = plan::decide(&facts)?;
        } else if let Some(list) = &tries.written.0 {
            self.delete_leftovers(each, &facts, list).await?;
        }
        // Over what is there already, a copy may need no room at all.
        if let Some(directory) = self.private_storage(&facts)
            && (facts.dest.is_new() || self.run.job.create.is_some())
        {
            self.run.lifecycle.make_room_for(each, directory).await?;
        }
        tracing::debug!(dest = printable::path(&facts.dest.path), %plan, "planned");

        // A `create` job's next attempt gets a fresh container, and finds leftovers only in a shared mount.
        let can_outlast_attempt = self.run.job.create.is_none() || facts.dest.may_be_shared();
        let kept_at = self.run.list_of_written(each).filter(|_| can_outlast_attempt);
        let path = facts.dest.path.to_string_lossy().into_owned();
        let directory = kept_at.is_some().then_some((path, tries.has_made_dest));
        if tries.written.0.is_none() {
            let list = match kept_at {
                Some(path) => Some(EntryList::at(&path)),
                None => plan.fallback.as_ref().map(|_| EntryList::temporary()),
            };
            tries.written = Written(list.transpose().map_err(TransportError::List)?.map(Arc::new));
        }
        let is_running = self.target.container.state != State::Stopped;
        self.run.apply(|record| record.begin_writing(directory, is_running)).await;

        let (transfer, run) = self.transfer(each, &facts, tries.written.clone());
        let arrived = transfer.execute(&plan.layout, run).await?;
        if facts.dest.has_repository {
            transfer.delete_outdated_git_files(run).await?;
        }
        Ok((arrived, plan.route))
    }

    /// The directory on the engine's own disk that takes the whole copy, if there is one.
    fn private_storage<'f>(&'f self, facts: &'f Facts) -> Option<&'f Path> {
        let dest = &facts.dest;
        if dest.may_be_shared() || facts.is_dest_hidden() || dest.reached_mounts().next().is_some()
        {
            return None;
        }
        dest.mount.host_path.as_deref().or(self.target.container.upper_directory.as_deref())
    }

    /// `None` unless an attempt has begun to write this destination. Otherwise whether it made it.
    fn held(&self, facts: &Facts) -> Option<bool> {
        self.run.record.holdings.iter().find_map(|holding| match &holding.resource {
            Resource::Directory { path, is_new } if facts.dest.path == Path::new(path) => {
                Some(*is_new)
            }
            _ => None,
        })
    }

    /// Deletes what the job has written, and what has left the source since. The rest is written anew.
    async fn delete_leftovers(
        &mut self,
        each: &Surveyed<'_>,
        facts: &Facts,
        written: &EntryList,
    ) -> Result<(), TransportError> {
        if facts.dest.is_new() || facts.replaces {
            return Ok(());
        }
        let (transfer, run) = self.transfer(each, facts, Written::default());
        transfer.delete_unless_in_tree(written, run).await
    }

    fn transfer<'t>(
        &'t mut self,
        each: &'t Surveyed<'_>,
        facts: &'t Facts,
        written: Written,
    ) -> (Transfer<'t>, &'t mut Run<'a>) {
        let lifecycle = self.run.lifecycle;
        let transfer = Transfer {
            engine: lifecycle.engine(),
            container_id: &self.target.container.id,
            container_lock: self.run.container_lock.clone().unwrap_or_default(),
            rootfs: self.target.access.as_ref().ok(),
            tree: &each.opened.tree,
            facts,
            limits: self.limits,
            progress: self.progress,
            spare_streams: &lifecycle.spare_streams,
            written,
        };
        (transfer, self.run)
    }

    async fn wait_for_execs(&self) -> Result<(), JobError> {
        for holding in &self.run.record.holdings {
            if let Resource::Exec { id, .. } = &holding.resource {
                self.run.lifecycle.engine().exit_code(id).await?;
            }
        }
        Ok(())
    }
}

impl Run<'_> {
    /// The file that lists what the job's attempts have written of a directory.
    fn list_of_written(&self, each: &Surveyed<'_>) -> Option<PathBuf> {
        let path = self.lifecycle.store.list_of_written(&self.job.id, each.index);
        path.filter(|_| each.opened.tree.is_directory())
    }
}

impl Journal for Run<'_> {
    async fn will_exec(&mut self, exec_ids: &[String]) {
        self.apply(|record| record.begin_execs(exec_ids)).await;
    }
}

impl Lifecycle {
    pub(super) fn probe<'a>(
        &'a self,
        target: &'a Target,
        each: &'a Surveyed<'_>,
        requested: Transport,
    ) -> Probe<'a> {
        Probe {
            sandboxes: &self.sandboxes,
            container: &target.container,
            access: &target.access,
            wanted: each.wanted(),
            inputs: &target.inputs,
            tree: &each.opened.tree,
            tally: &each.tally,
            owner: target.owner,
            requested,
            may_write_to_host: self.settings.grants.host_writes,
        }
    }
}
