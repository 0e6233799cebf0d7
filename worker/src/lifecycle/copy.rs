//! Copies one source: probe, plan, deal with what an earlier attempt left, and execute.

use std::{path::PathBuf, sync::Arc};

use longshore_messages::{Owner, Route, SourceReport, Transport, Warning, WarningCode};

use super::{JobError, Lifecycle, Surveyed, holding::Resource, job::Run};
use crate::{
    engine::{Container, State},
    plan::{self, Plan, PlanError, Probe},
    printable,
    progress::Progress,
    rootfs::NoAccess,
    sandbox::Access,
    transport::{Arrived, Emptying, Facts, Journal, Obstacle, Transfer, TransportError},
    tree::{self, Limits},
};

/// The state of an attempt between its sources.
pub(super) struct Copying<'r, 'a> {
    pub run: &'r mut Run<'a>,
    /// The container as the attempt found it, or as it was after the attempt started it.
    pub container: Container,
    access: Access,
    owner: Owner,
    progress: &'r Arc<Progress>,
    /// What the earlier sources have left of the limits.
    limits: Limits,
    /// The destinations that the earlier sources have filled, and whether each was new.
    filled: Vec<(PathBuf, bool)>,
    /// Whether a transfer of the present source has made its destination, and so may clear it.
    has_made_dest: bool,
}

/// A source that is ready to be sent.
struct Prepared {
    facts: Facts,
    plan: Plan,
    warnings: Vec<Warning>,
}

impl<'r, 'a> Copying<'r, 'a> {
    pub fn new(
        run: &'r mut Run<'a>,
        container: Container,
        access: Access,
        owner: Owner,
        progress: &'r Arc<Progress>,
    ) -> Self {
        let limits = run.lifecycle.settings.limits;
        Self {
            run,
            container,
            access,
            owner,
            progress,
            limits,
            filled: Vec::new(),
            has_made_dest: false,
        }
    }

    /// If a transport that `auto` chose for speed fails, the source is sent again without it.
    pub async fn copy(
        &mut self,
        each: &Surveyed<'_>,
    ) -> Result<(SourceReport, Vec<Warning>), JobError> {
        let (sent_before, mut requested) = (self.progress.sent_so_far(), self.run.job.transport);
        self.has_made_dest = false;
        let (arrived, Prepared { facts, plan, warnings }) = loop {
            let (error, fallback) = match self.prepare(each, requested).await {
                Ok(prepared) => match self.execute(each, &prepared).await {
                    Ok(arrived) => break (arrived, prepared),
                    Err(error) => (error, prepared.plan.fallback),
                },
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
                && self.access.is_ok()
                && error.rules_out_direct()
            {
                tracing::warn!(reason, "going on without `direct`");
                self.access = Err(NoAccess::HasFailed);
            } else {
                return Err(error.into());
            }
            self.progress.rewind(sent_before);
        };
        self.limits = self.limits.after(&arrived.tally);
        self.filled.push((facts.dest.path.clone(), facts.dest.is_new()));
        Ok(describe(each, &facts, plan.route, arrived, warnings))
    }

    async fn prepare(
        &mut self,
        each: &Surveyed<'_>,
        requested: Transport,
    ) -> Result<Prepared, JobError> {
        let (mut facts, mut plan) = self.plan(each, requested).await?;
        let was_just_made = self.has_made_dest;
        if each.is_overlay()
            && facts.dest.mount.local_volume.is_some()
            && !facts.dest.mount.may_be_shared()
            && facts.dest.is_mount_point()
        {
            facts.dest.note_in_place_of_overlay(each.opened.tree.top()?.mode);
        }
        let (mut warnings, path) = (Vec::new(), facts.dest.path.to_string_lossy().into_owned());
        let is_in_new_directory =
            self.filled.iter().any(|(other, is_new)| *is_new && facts.dest.path.starts_with(other));
        // A `create` job's next attempt gets a fresh container, and finds leftovers only in a shared mount.
        let can_outlast_attempt = self.run.job.create.is_none() || facts.dest.mount.may_be_shared();
        let is_tracked = facts.tree.is_directory && can_outlast_attempt && !is_in_new_directory;
        let holds = |path: &str, is_new| {
            let directory = Resource::Directory { path: path.to_owned(), is_new };
            is_tracked && self.run.record.duty_for(&directory).is_some()
        };
        let (was_made, was_merged_into) =
            (holds(&path, true), holds(&path, false) || holds("", false));
        if let Some(emptying) = plan.emptying {
            self.empty(each, &facts, emptying).await?;
            facts.note_replaced();
            plan = plan::decide(&facts)?;
        } else if !facts.replaces
            && !facts.dest.is_new()
            && (was_just_made || was_made || was_merged_into)
        {
            let may_clear = was_just_made || (was_made && self.holds_only_leftovers(&facts).await);
            if may_clear && self.clear_leftovers(each, &facts).await? {
                facts.dest.forget_content();
                plan = plan::decide(&facts)?;
            } else {
                let message = "an earlier attempt broke off here; a file that has left the source since then may remain, perhaps cut short";
                warnings.push(Warning::new(
                    WarningCode::Leftovers,
                    message,
                    printable::path(&path),
                ));
            }
        }
        tracing::debug!(dest = printable::path(&path), %plan, "planned");
        let directory = is_tracked.then(|| (path, facts.dest.is_new()));
        self.has_made_dest = facts.dest.is_new();
        let is_running = self.container.state != State::Stopped;
        self.run.apply(|record| record.begin_writing(directory, is_running)).await;
        Ok(Prepared { facts, plan, warnings })
    }

    /// Starts the container early if the job would start it anyway, and nothing else will do.
    async fn plan(
        &mut self,
        each: &Surveyed<'_>,
        requested: Transport,
    ) -> Result<(Facts, Plan), JobError> {
        let (lifecycle, job) = (self.run.lifecycle, self.run.job);
        match lifecycle
            .probe(&self.container, &self.access, each, self.owner, requested)
            .plan()
            .await
        {
            Err(PlanError::Refused(refusal))
                if refusal.involves(&Obstacle::Stopped) && job.starts() =>
            {
                self.container =
                    lifecycle.sandboxes.start(job, &self.container.reference()).await?;
                self.access = lifecycle.sandboxes.access(&self.container, requested).await?;
                Ok(lifecycle
                    .probe(&self.container, &self.access, each, self.owner, requested)
                    .plan()
                    .await?)
            }
            planned => Ok(planned?),
        }
    }

    /// Whether a destination that an earlier attempt made can be emptied without undoing the work
    /// of an earlier source, or of another job.
    async fn holds_only_leftovers(&self, facts: &Facts) -> bool {
        let (path, store) = (&facts.dest.path, &self.run.lifecycle.store);
        let container_id =
            (!facts.dest.mount.may_be_shared()).then_some(self.container.id.as_str());
        !self.filled.iter().any(|(other, _)| other.starts_with(path) || path.starts_with(other))
            && !store.has_other_writer(&self.run.job.id, container_id).await
    }

    /// Says whether it could.
    async fn clear_leftovers(
        &mut self,
        each: &Surveyed<'_>,
        facts: &Facts,
    ) -> Result<bool, TransportError> {
        let Some(emptying) = Emptying::of_leftovers(facts) else { return Ok(false) };
        match self.empty(each, facts, emptying).await {
            Err(TransportError::NotEmptied { .. } | TransportError::TooDeepToEmpty(_)) => Ok(false),
            emptied => emptied.map(|()| true),
        }
    }

    async fn empty(
        &mut self,
        each: &Surveyed<'_>,
        facts: &Facts,
        emptying: Emptying,
    ) -> Result<(), TransportError> {
        let (transfer, run) = self.transfer(each, facts);
        transfer.empty_dest(emptying, run).await
    }

    async fn execute(
        &mut self,
        each: &Surveyed<'_>,
        prepared: &Prepared,
    ) -> Result<Arrived, TransportError> {
        let (transfer, run) = self.transfer(each, &prepared.facts);
        transfer.execute(&prepared.plan.layout, run).await
    }

    fn transfer<'t>(
        &'t mut self,
        each: &'t Surveyed<'_>,
        facts: &'t Facts,
    ) -> (Transfer<'t>, &'t mut Run<'a>) {
        let lifecycle = self.run.lifecycle;
        let transfer = Transfer {
            engine: lifecycle.engine(),
            container_id: &self.container.id,
            container_lock: self.run.container_lock.clone().unwrap_or_default(),
            rootfs: self.access.as_ref().ok(),
            tree: &each.opened.tree,
            facts,
            limits: self.limits,
            progress: self.progress,
            spare_streams: &lifecycle.spare_streams,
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

impl Journal for Run<'_> {
    async fn will_exec(&mut self, exec_ids: &[String]) {
        self.apply(|record| record.begin_execs(exec_ids)).await;
    }
}

impl Lifecycle {
    pub(super) fn probe<'a>(
        &'a self,
        container: &'a Container,
        access: &'a Access,
        each: &'a Surveyed<'_>,
        owner: Owner,
        requested: Transport,
    ) -> Probe<'a> {
        Probe {
            sandboxes: &self.sandboxes,
            container,
            access,
            source: each.source,
            tree: &each.opened.tree,
            tally: &each.tally,
            owner,
            requested,
            may_write_to_host: self.settings.grants.host_writes,
        }
    }
}

/// What the verdict says about a source that has arrived.
fn describe(
    Surveyed { source, opened, .. }: &Surveyed<'_>,
    facts: &Facts,
    route: Route,
    arrived: Arrived,
    mut warnings: Vec<Warning>,
) -> (SourceReport, Vec<Warning>) {
    let (tree, dest) = (&opened.tree, &facts.dest);
    warnings.splice(0..0, arrived.tally.warnings(tree).into_iter().chain(arrived.warnings));
    if let Some(repository) = &dest.existing_repository {
        let message = "a repository was here already and the two are now mixed, so git may show the old state; set `replace`, or choose a new dest";
        let path = printable::path(tree::join(&dest.path, repository));
        warnings.push(Warning::new(WarningCode::GitMerged, message, path));
    }
    (arrived.tally.report(tree, &source.dest, route), warnings)
}
