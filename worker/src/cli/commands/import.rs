//! `longshore import`: one attempt at each job, on the caller's own authority.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use longshore_messages::{Compensation, ContainerRef, ErrorCode, Event, Job, OnFailure};
use tokio_util::sync::CancellationToken;

use super::dry_run;
use crate::{
    cli::{
        args::{ImportLimitArgs, JobArgs},
        exit::{Exit, Outcome},
        meter::Meter,
        output, signals, summary,
    },
    engine::Engine,
    failure::Failure,
    import::{
        self, Filled, Importer, Journal,
        report::{self, Author},
    },
    progress::Progress,
};

pub const EXAMPLES: &str = "\
Examples:
  longshore import . sandbox:/workspace --gitignore
  longshore import . sandbox:/workspace --exclude node_modules/ --dry-run
  longshore import ./app new-box:/app --image debian:12 --user 1000 -- sleep infinity
  longshore import --job job.json --json";

/// Stands in events and labels where a worker's pool would.
const POOL: &str = "local";
const REDRAW: Duration = Duration::from_millis(100);
/// How long to look for a container whose creation was interrupted. No sweep comes after us.
const LATE_CREATION: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten, next_help_heading = "Limits and profiles")]
    settings: ImportLimitArgs,
}

pub async fn run(args: Args) -> Outcome {
    let jobs = args.job.jobs()?;
    if args.job.dry_run {
        return dry_run::list(&jobs, args.settings.limits(), args.job.json);
    }
    let engine = Engine::from_environment()?;
    engine.ping().await?;
    let importer = Importer::new(engine, args.settings.unrestricted_policy(POOL));
    let interrupted = signals::interruption()?;
    let mut exit = Exit::Done;
    for job in &jobs {
        if interrupted.is_cancelled() {
            output::note(format_args!(
                "interrupted: {} and the jobs after it were not begun",
                job.id
            ));
            return Ok(Exit::NoVerdict);
        }
        let event = Local::new(&importer, job).carry_out(&interrupted, args.job.quiet).await;
        exit = exit.max(summary::conclude(&event, &event.to_json(), args.job.json)?);
        if event.data.compensation == Some(Compensation::Pending) {
            output::note(format_args!(
                "nothing will try again: run `docker rm -f -v {}`",
                job.container
            ));
        }
    }
    Ok(exit)
}

/// A job without a ledger.
struct Local<'a> {
    importer: &'a Importer,
    job: &'a Job,
    container: Option<ContainerRef>,
    has_asked_to_create: bool,
}

impl<'a> Local<'a> {
    fn new(importer: &'a Importer, job: &'a Job) -> Self {
        Self { importer, job, container: None, has_asked_to_create: false }
    }

    async fn carry_out(mut self, interrupted: &CancellationToken, is_quiet: bool) -> Event {
        let (began, progress) = (Instant::now(), Arc::new(Progress::default()));
        let mut data =
            Author::this_process(POOL).about(&self.job.id, self.job.metadata.as_ref(), 1);
        let showing = async {
            let mut meter = Meter::new(is_quiet);
            loop {
                tokio::time::sleep(REDRAW).await;
                meter.show(&progress.describe(data.clone()));
            }
        };
        let outcome = tokio::select! {
            outcome = self.fill_and_start(&progress) => outcome,
            () = interrupted.cancelled() => Err(Failure::new(ErrorCode::Cancelled, "interrupted; what was copied so far is incomplete")),
            never = showing => never,
        };
        if let Err(failure) = &outcome {
            self.look_for_late_container(failure).await;
        }
        (data.container, data.owner) = (self.container.clone(), progress.owner());
        let mut data = report::verdict(data, outcome, began.elapsed());
        if data.error.is_some() {
            data.compensation = Some(match (&self.container, self.job.on_failure) {
                (Some(container), OnFailure::Remove) => self.importer.remove(container).await,
                _ => report::without_removal(&data),
            });
        }
        report::verdict_event(data)
    }

    async fn fill_and_start(&mut self, progress: &Arc<Progress>) -> Result<Filled, Failure> {
        let (importer, job) = (self.importer, self.job);
        let found = importer.identify(job).await?;
        // Without a ledger, a container that this job made before may well be finished and in use.
        if job.create.is_some() && found.is_some() {
            return Err(import::name_taken(&job.container));
        }
        self.container.clone_from(&found);
        let filled = importer.fill(job, found, progress, self).await?;
        if let (Some(container), true) = (&self.container, filled.needs_start) {
            importer.start(job, container).await?;
        }
        Ok(filled)
    }

    async fn look_for_late_container(&mut self, failure: &Failure) {
        let was_cut_short =
            matches!(failure.code, ErrorCode::Cancelled | ErrorCode::Timeout | ErrorCode::Expired);
        let began = Instant::now();
        while was_cut_short
            && self.has_asked_to_create
            && self.container.is_none()
            && began.elapsed() < LATE_CREATION
        {
            tokio::time::sleep(REDRAW).await;
            self.container =
                self.importer.find_created(&self.job.container, &self.job.id).await.ok().flatten();
        }
    }
}

impl Journal for Local<'_> {
    async fn will_create(&mut self) {
        self.has_asked_to_create = true;
    }

    async fn created(&mut self, container: ContainerRef) {
        self.container = Some(container);
    }

    async fn will_exec(&mut self, _: &[String]) {}
}
