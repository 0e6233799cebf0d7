//! A job's way, from top to bottom. Its record moves through these stages:
//!
//! ```text
//! Attempting -> (Filled) -> (Decided) -> Sealed
//! ```
//!
//! Each step is safe to repeat, so a run may begin at any stage, wherever a crash left the job.

use std::{
    ops::ControlFlow::{self, Break, Continue},
    sync::Arc,
    time::Duration,
};

use longshore_messages::{Activity, EventData, EventKind, Job, Warning, WarningCode};
use tokio::time::timeout;

use super::{
    Company, Context, JobError, Outcome, Request, Stage, Wait, WaitReason,
    entry::{Entry, REMOVAL_PATIENCE, change_sandbox},
    policy::{self, Circumstances, Next},
    producer, report, snapshots, turn, verdict,
    watchdog::Watchdog,
};
use crate::{
    call::Setup,
    engine::{Container, EngineError, State},
    fill::{FillError, Journal, Order},
    ledger::Durability,
    outlet::{Novelty, Sender},
    progress::Progress,
    sandbox::{Sandbox, SandboxError},
    snapshot::{Content, SnapshotError},
    telemetry::{Phase, Timings, metrics},
};

/// A job that waits records that again at this interval, to show that its message is not lost.
const WAIT_REFRESH: Duration = Duration::from_secs(60);

/// A step either moves the record to another stage, or ends the run.
type Step = ControlFlow<Outcome>;

/// One pass over a job, which ends in a verdict, a wait or a retry.
struct Run<'a> {
    context: &'a Context,
    /// It has what it inherits from its snapshot.
    job: &'a Job,
    snapshot: Option<&'a Content>,
    sender: &'a Sender,
    entry: Entry<'a>,
    setup: Setup<'a>,
    timings: &'a Timings,
}

/// Takes the job as far as it can go now. `on_turn` is called when it has no more to wait for.
pub async fn run(
    context: &Context,
    request: &Request<'_>,
    company: Company,
    mut on_turn: impl FnMut() + Send,
) -> Outcome {
    let entry = match Entry::open(context, request).await {
        Ok(entry) => entry,
        Err(outcome) => return outcome,
    };
    if let Stage::Sealed(event) = &entry.record().stage {
        return Outcome::Verdict(event.clone(), Novelty::Repeated);
    }
    let content = snapshots::content_for(context, request.job).await;
    let child = content.as_ref().map(|content| {
        let mut child = request.job.clone();
        child.create = child.create.map(|own| content.inherited_by(&own));
        child
    });
    let (job, timings) = (child.as_ref().unwrap_or(request.job), &Timings::default());
    let (snapshot, sender) = (content.as_ref(), &request.sender);
    let mut run = Run { context, job, snapshot, sender, entry, setup: Setup::of(job), timings };
    loop {
        let step = match run.entry.record().stage.clone() {
            Stage::Attempting => {
                // An earlier attempt may have died, and this one may break off, with its sandbox paused.
                run.entry.abandon_snapshots().await;
                let step = run.attempt(request.age, company, &mut on_turn).await;
                run.entry.abandon_snapshots().await;
                step
            }
            Stage::Filled(data) => run.start(data).await,
            Stage::Decided(data) => run.remove_and_seal(data).await,
            Stage::Sealed(event) => {
                report::verdict(run.entry.record(), request.age, timings);
                context.filler.forget(job);
                Break(Outcome::Verdict(event, Novelty::New))
            }
        };
        if let Break(outcome) = step {
            return outcome;
        }
    }
}

impl Run<'_> {
    /// Waits for the job's turn, and then tries once to fill the container and set it up.
    async fn attempt(
        &mut self,
        age: Option<Duration>,
        company: Company,
        on_turn: impl FnOnce(),
    ) -> Step {
        let (context, job) = (self.context, self.job);
        let watchdog = Watchdog::start(context, job, self.entry.record());
        let taking = turn::take(context, job, &mut self.entry, watchdog, company);
        let turn = match self.timings.time(Phase::Identify, Box::pin(taking)).await {
            Ok(Some(wait)) => return self.wait(wait).await,
            Err(JobError::Aborted) => return Break(Outcome::Aborted),
            turn => turn.map(drop),
        };
        on_turn();
        let (attempts, deaths) = (self.entry.record().attempts(), self.entry.record().deaths());
        if attempts >= context.rules.max_attempts {
            return self
                .decide(self.describe(), Some(JobError::WorkerLost { deaths, attempts }), watchdog)
                .await;
        }
        if let (0, Some(age)) = (attempts, age) {
            metrics::waited_in_queue(age);
        }

        self.entry.update(|record, now| record.begin_attempt(now)).await;
        tracing::info!(attempt = attempts + 1, container = job.container, "started");
        let progress = Arc::new(Progress::default());
        let loaded = report::with_progress(&context.reporter, self.describe(), &progress, async {
            // An error in taking the turn is this attempt's, so that its retries are counted too.
            turn?;
            watchdog.guard(&progress, Box::pin(self.load(&progress))).await
        })
        .await;

        match loaded {
            Ok((data, None)) => self.decide(data, None, watchdog).await,
            Ok((mut data, Some(NeedsStart))) => {
                data.duration_ms = Some(watchdog.elapsed_ms());
                self.entry
                    .update(|record, _| {
                        record.end_attempt();
                        record.stage = Stage::Filled(data.clone());
                    })
                    .await;
                Continue(())
            }
            Err(error) => {
                let mut data = self.describe();
                data.owner = progress.owner();
                self.fail(data, error, progress.total_bytes(), watchdog).await
            }
        }
    }

    /// The work of one attempt. Dropping the future closes every connection to the container.
    async fn load(
        &mut self,
        progress: &Arc<Progress>,
    ) -> Result<(EventData, Option<NeedsStart>), JobError> {
        let (context, job, timings) = (self.context, self.job, self.timings);
        if job.create.is_some() {
            // Set-up commands run once in a container, so every attempt has a new one.
            timings.time(Phase::Compensate, self.entry.discard()).await?;
        }
        let (record, now) = (self.entry.record(), context.ledger.now());
        let order = Order {
            job,
            container: record.container.clone(),
            snapshot: self.snapshot,
            progress,
            timings,
            time_limit: context.time_limit(job),
            first_attempt_at: record.first_attempt_at().unwrap_or(now).into(),
            wanted_since: record.began_waiting_for(WaitReason::Fetch).unwrap_or(now).into(),
        };
        let saw_running = record.saw_running;
        let Some(filled) = context.filler.fill(&order, &mut self.entry).await? else {
            let mut data = self.describe();
            data.sources = Some(Vec::new());
            return Ok((data, None));
        };

        let mut data = self.describe();
        let mut warnings = [self.entry.record().warnings.clone(), filled.warnings].concat();
        if saw_running && filled.was_stopped {
            let message = "the container stopped during an earlier attempt of this job; check its log and its memory limit";
            warnings.push(Warning::new(WarningCode::ContainerExited, message, "/"));
        }
        (data.owner, data.sources, data.warnings) =
            (progress.owner(), Some(filled.sources), Some(warnings));
        let mut container = filled.container;
        if container.state == State::Stopped && job.starts() && !job.starts_first() {
            if job.setup.is_empty() && job.snapshot.is_none() {
                return Ok((data, Some(NeedsStart)));
            }
            container = timings
                .time(Phase::Start, context.containers.start(job, &container.reference()))
                .await?;
        }
        context.filler.finish(job, &container, &data).await;
        if !job.setup.is_empty() {
            progress.begin(Activity::SettingUp);
            container = timings
                .time(
                    Phase::Setup,
                    self.setup.run((&context.containers, &context.guests), container),
                )
                .await?;
        }
        if job.snapshot.is_some() {
            if job.starts() {
                context.containers.check_running(job, &container).await?;
            }
            progress.begin(Activity::Snapshotting);
            timings.time(Phase::Snapshot, self.take_snapshot(container)).await?;
        } else {
            self.note_readiness(&mut data, container).await?;
        }
        Ok((data, None))
    }

    /// Only the verdict makes the snapshot known.
    async fn take_snapshot(&mut self, container: Container) -> Result<(), FillError> {
        let (snapshot, parent) = self.entry.begin_snapshot(container).await?;
        self.context.filler.take_snapshot(&snapshot, parent, &mut self.entry).await
    }

    /// Starts the filled container. It is too late to cancel the job now.
    async fn start(&mut self, mut data: EventData) -> Step {
        let (context, job) = (self.context, self.job);
        let has_lost_sandbox = self.entry.has_lost_sandbox().await;
        let Some(container) = self.entry.record().container.clone().filter(|_| !has_lost_sandbox)
        else {
            self.entry.update(|record, _| record.stage = Stage::Attempting).await;
            return Continue(());
        };
        if !self.entry.lock_container().await {
            return self.wait(WaitReason::ContainerBusy.on(&job.container)).await;
        }
        let watchdog = Watchdog::start(context, job, self.entry.record());
        let starting = async {
            let started = context.containers.start(job, &container).await?;
            context.filler.finish(job, &started, &data).await;
            Ok(self.note_readiness(&mut data, started).await?)
        };
        match self.timings.time(Phase::Start, watchdog.limit(starting)).await {
            Ok(()) => self.decide(data, None, watchdog).await,
            Err(error) => self.fail(data, error, 0, watchdog).await,
        }
    }

    /// Says where the container can be reached, or that the job's own command has ended.
    async fn note_readiness(
        &self,
        data: &mut EventData,
        container: Container,
    ) -> Result<(), SandboxError> {
        if let Some(code) = container.exit_code.filter(|_| self.job.starts()) {
            self.context.containers.check_running(self.job, &container).await?;
            let message =
                "the job's command has ended with exit code 0, so the container is not running";
            let mut warning = Warning::new(WarningCode::ContainerExited, message, "/");
            warning.exit_code = Some(code);
            data.warnings.get_or_insert_default().push(warning);
        }
        if container.is_idle() && container.has_running_guest() && self.snapshot.is_none() {
            // No parent has shown that it works, and the first call then finds the link open.
            self.context.guests.greet(&container).await.map_err(EngineError::from)?;
        }
        data.endpoints = Some(container.endpoints);
        Ok(())
    }

    /// Ends the run if the job is to be tried again. Otherwise the error becomes its verdict.
    async fn fail(
        &mut self,
        data: EventData,
        error: JobError,
        bytes: u64,
        watchdog: Watchdog<'_>,
    ) -> Step {
        let (context, job) = (self.context, self.job);
        let error = match (error, self.setup.unfinished()) {
            (JobError::Aborted, _) => JobError::Aborted,
            // That explains whatever else went wrong.
            _ if self.entry.has_lost_sandbox().await => watchdog
                .check()
                .await
                .err()
                .unwrap_or(SandboxError::Abandoned(job.container.clone()).into()),
            (JobError::TimedOut(limit), Some(command)) => {
                JobError::TimedOutInSetup { command, limit }
            }
            (error, _) => error,
        };
        if let Some(reason) = error.work_of_others() {
            let wait = context.filler.work_under_way(job, &self.entry.record().pins);
            return self.wait(wait.unwrap_or(reason.on(&job.id))).await;
        }
        if let JobError::Fill(FillError::Snapshot(SnapshotError::Pruned(id))) = &error {
            self.entry.note_lost(id).await;
        }
        let circumstances = Circumstances {
            has_made_room: error.is_about_space()
                && self.make_room(error.wanted_bytes().unwrap_or(bytes)).await,
            engine_was_down: watchdog.engine_was_down(&error).await,
            max_attempts: context.rules.max_attempts,
            time_limit: context.time_limit(job),
            now: context.ledger.now(),
        };
        match policy::after(&error, self.entry.record(), &circumstances) {
            Next::Fail => self.decide(data, Some(error), watchdog).await,
            Next::Requeue => {
                self.entry.update(|record, now| record.wait(None, now)).await;
                Break(Outcome::Aborted)
            }
            Next::Wait(reason) => {
                self.entry.update(|record, now| record.wait(Some(reason), now)).await;
                report::refund(reason, &error);
                Break(Outcome::Waiting(reason.on(&job.container)))
            }
            Next::Retry => {
                let mut data = self.describe();
                let attempts = data.attempt;
                data.error = Some(error.to_wire());
                self.entry.update(|record, _| record.retry()).await;
                report::retry(&data);
                context
                    .reporter
                    .announce(&context.reporter.event(&EventKind::Retrying, data))
                    .await;
                Break(Outcome::Retry { attempts })
            }
        }
    }

    /// Bases go first, since they are quicker to make again. Says whether anything was freed.
    async fn make_room(&self, bytes: u64) -> bool {
        let filler = &self.context.filler;
        filler.make_room(bytes).await
            || (filler.lacks_room(bytes).await && snapshots::evict(self.context, bytes).await)
    }

    /// Fixes the verdict, which is a failure if there is an `error`.
    async fn decide(
        &mut self,
        mut data: EventData,
        error: Option<JobError>,
        watchdog: Watchdog<'_>,
    ) -> Step {
        let (context, job) = (self.context, self.job);
        data.duration_ms = Some(data.duration_ms.unwrap_or(0) + watchdog.elapsed_ms());
        data.warnings.get_or_insert_default();
        data.setup = match &error {
            Some(JobError::PreparerFailed { setup, .. }) => setup.clone(),
            _ => self.setup.reports(),
        };
        if let Some(error) = &error {
            verdict::turn_to_failure(
                &mut data,
                error,
                verdict::without_removal(job, self.entry.record(), error),
            );
        }
        self.entry
            .transact(Durability::Flushed, |record, tables| {
                verdict::decide(context, job, record, tables, data.clone())
            })
            .await;
        Continue(())
    }

    /// Has a failed job's container removed, and fixes the event that says how that went. Whatever
    /// cannot be done now is left to the reconciler.
    async fn remove_and_seal(&mut self, data: EventData) -> Step {
        let (context, job) = (self.context, self.job);
        self.entry.unlock_container();
        let removing = async {
            for sandbox in self.entry.ending_sandboxes().await {
                if let Err(error) = context.reconciler.settle(sandbox.row(), REMOVAL_PATIENCE).await
                {
                    tracing::warn!(container = sandbox.name(), %error, "cannot remove the container yet");
                }
            }
        };
        let _ = timeout(context.removal_time(job), self.timings.time(Phase::Compensate, removing))
            .await;
        self.entry
            .transact(Durability::Flushed, |record, tables| {
                verdict::seal(context, job, record, tables, data.clone())
            })
            .await;
        Continue(())
    }

    /// Ends the run without spending an attempt. A job that waits for others' work holds no place.
    async fn wait(&mut self, wait: Wait) -> Step {
        if wait.reason == WaitReason::Upload {
            let data = self.describe();
            producer::ask(self.context, &mut self.entry, self.sender, data).await;
        }
        let (reason, record) = (wait.reason, self.entry.record());
        let is_news = record.waiting_for() != Some(reason);
        if is_news {
            tracing::info!(
                waiting_for = reason.as_str(),
                container = self.job.container,
                "waiting"
            );
        }
        let is_placed = self.entry.own_sandbox().await.is_some_and(|sandbox| sandbox.has_place());
        let gives_up_place =
            is_placed && (reason.is_for_shared_work() || reason == WaitReason::Upload);
        if is_news
            || gives_up_place
            || self.context.ledger.now().since(record.updated_at) > WAIT_REFRESH
        {
            self.entry
                .transact(Durability::Cached, |record, tables| {
                    record.wait(Some(reason), tables.now);
                    gives_up_place
                        .then(|| change_sandbox(tables, record, Sandbox::give_up_place))
                        .transpose()
                })
                .await;
        }
        Break(Outcome::Waiting(wait))
    }

    /// The fields that every event has, as they stand.
    fn describe(&self) -> EventData {
        let (job, record) = (self.job, self.entry.record());
        let mut data =
            self.context.reporter.about(&job.id, job.metadata.as_ref(), record.attempts());
        data.container = record.container.clone();
        data
    }
}

/// The container is filled, and the job is to start it.
struct NeedsStart;
