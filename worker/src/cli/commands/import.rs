//! `longshore import`: one attempt at each job, with no ledger, on the caller's own authority.

use std::{
    sync::{Mutex, PoisonError},
    time::Duration,
};

use longshore_messages::{Compensation, Event, Job, OnFailure};
use tokio_util::sync::CancellationToken;

use super::dry_run;
use crate::{
    cli::{
        args::{ImportLimitArgs, JobArgs},
        exit::{CliError, CommandResult, Exit},
        meter::Meter,
        output, signals, summary,
    },
    engine::Engine,
    grants::Grants,
    lifecycle::{Lifecycle, Observer, Outcome, Store},
    printable,
    sandbox::MANAGED_LABEL,
};

pub const EXAMPLES: &str = "\
Examples:
  longshore import . sandbox:/workspace --gitignore
  longshore import . sandbox:/workspace --exclude node_modules/ --dry-run
  longshore import ./app new-box:/app --image debian:12 --user 1000 -- sleep infinity
  longshore import --job job.json --json";

/// This stands in events and labels where a worker's pool would.
const POOL: &str = "local";
const WAIT_POLL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten, next_help_heading = "Limits and profiles")]
    settings: ImportLimitArgs,
}

pub async fn run(args: Args) -> CommandResult {
    let jobs = args.job.jobs()?;
    if args.job.dry_run {
        let exit = dry_run::list(&jobs, args.settings.limits(), args.job.json).await?;
        if exit == Exit::Done {
            show_plans(&args, &jobs).await;
        }
        return Ok(exit);
    }
    let interrupted = signals::interruption()?;
    let lifecycle = connect(&args, interrupted.clone()).await?;
    let mut exit = Exit::Done;
    for mut job in jobs {
        if interrupted.is_cancelled() {
            output::note(format_args!(
                "interrupted: {} and the jobs after it were not begun",
                job.id
            ));
            return Ok(Exit::NoVerdict);
        }
        if !args.job.states_on_failure(&job) && !may_remove_by_default(&lifecycle, &job).await {
            job.on_failure = OnFailure::Keep;
        }
        let body = carry_out(&lifecycle, &job, args.job.quiet).await?;
        let event = Event::parse(&body).map_err(CliError::unavailable)?;
        exit = exit.max(summary::print_verdict(&event, &body, args.job.json)?);
        if event.data.compensation == Some(Compensation::Pending) {
            output::note(format_args!(
                "nothing will try again: run `docker rm -f -v {}`",
                job.container
            ));
        }
    }
    Ok(exit)
}

async fn connect(args: &Args, interrupted: CancellationToken) -> Result<Lifecycle, CliError> {
    let engine = Engine::from_environment()?;
    engine.ping().await?;
    let settings = args.settings.settings(POOL, Grants::unrestricted(), Duration::MAX);
    Ok(Lifecycle::new(engine, settings, Store::default(), interrupted))
}

/// A slip in a job file must not cost a person a container that has nothing to do with us.
async fn may_remove_by_default(lifecycle: &Lifecycle, job: &Job) -> bool {
    if job.create.is_some() || job.on_failure == OnFailure::Keep {
        return true;
    }
    let found = lifecycle.engine().inspect(&job.container).await.ok().flatten();
    found.is_some_and(|container| container.label(MANAGED_LABEL) == Some("true"))
}

/// Gives the verdict's bytes.
async fn carry_out(lifecycle: &Lifecycle, job: &Job, is_quiet: bool) -> Result<Vec<u8>, CliError> {
    let (meter, mut has_waited) = (Mutex::new(Meter::new(is_quiet)), false);
    loop {
        match lifecycle.run(job, None, &meter).await {
            Outcome::Verdict { event, .. } => return Ok(event),
            Outcome::Waiting(_) => {
                if !std::mem::replace(&mut has_waited, true) && !is_quiet {
                    output::note("waiting for an earlier import's tar to end in the container");
                }
                tokio::time::sleep(WAIT_POLL).await;
            }
            // The other outcomes need a ledger.
            other => return Err(CliError::Unavailable(format!("no verdict: {other:?}"))),
        }
    }
}

impl Observer for Mutex<Meter> {
    const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

    async fn notify(&self, event: &Event) {
        self.lock().unwrap_or_else(PoisonError::into_inner).show(&event.data);
    }
}

/// A dry run needs no engine and no container, so it only notes what it can find out about them.
async fn show_plans(args: &Args, jobs: &[Job]) {
    let Ok(lifecycle) = connect(args, CancellationToken::new()).await else { return };
    for job in jobs.iter().filter(|job| job.create.is_none()) {
        match lifecycle.preview(job).await {
            Ok(plans) => plans.iter().for_each(|(dest, plan)| {
                output::note(printable::text(format!("plan for {dest}: {plan}")));
            }),
            Err(error) => {
                output::note(format_args!("no plan as things are now: {}", error.to_wire()))
            }
        }
    }
}
