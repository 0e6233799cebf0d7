//! `longshore import`: one attempt at each job, with no ledger, on the caller's own authority.

use std::{
    sync::{Mutex, PoisonError},
    time::Duration,
};

use longshore_messages::{Compensation, Event, Job, Method, OnFailure};
use tokio_util::sync::CancellationToken;

use super::dry_run::DryRun;
use crate::{
    cli::{
        args::{CacheArgs, ImportLimitArgs, JobArgs, Reader},
        exit::{CliError, CommandResult, Exit},
        meter::Meter,
        output, signals, summary,
        temporary_cache::TemporaryCache,
    },
    engine::Engine,
    lifecycle::{Lifecycle, Observer, Outcome, Settings, Store, Wait},
    sandbox::MANAGED_LABEL,
};

pub const EXAMPLES: &str = "\
Examples:
  longshore import . sandbox:/workspace --gitignore
  longshore import . sandbox:/workspace --exclude node_modules/ --dry-run
  longshore import 'https://git.example/app.git#v2.1' sandbox:/work fix.patch sandbox:/tmp/
  longshore import --unpack https://files.example/app.tar.gz sandbox:/app --strip-components 1
  git archive HEAD | longshore import - sandbox:/workspace --replace
  longshore import ./app new-box:/app --image debian:12 --user 1000 -- sleep infinity
  longshore import ./app try-2:/app --image debian:12 --overlay -- sleep infinity
  longshore import --job job.json --json";

const WAIT_POLL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten, next_help_heading = "Limits, profiles, logins and the cache")]
    settings: ImportLimitArgs,
    #[command(flatten)]
    cache: CacheArgs,
}

pub async fn run(args: Args) -> CommandResult {
    let (jobs, temporary) = (args.job.jobs(Reader::ThisProcess)?, TemporaryCache::new());
    if jobs.iter().any(|job| job.ttl_secs.is_some()) && !args.job.dry_run {
        return Err(CliError::usage(
            "`import` ends with the verdict, so nothing would remove the container when its lease does; leave --ttl or `ttl_secs` out, or use `submit`",
        ));
    }
    let cache = args.cache.or_in(temporary.directory());
    let settings = args.settings.callers_settings(cache.clone());
    settings.credentials.check().map_err(CliError::usage)?;
    if args.job.dry_run {
        let (origins, limits, stall_timeout) =
            (settings.origins(), settings.limits, settings.stall_timeout);
        // A dry run needs no engine. If there is one, it shows the plans too.
        let lifecycle = connect(settings, CancellationToken::new()).await.ok();
        return DryRun { origins, limits, stall_timeout, as_json: args.job.json, lifecycle }
            .run(&jobs)
            .await;
    }
    let interrupted = signals::interruption()?;
    let lifecycle = connect(settings, interrupted.clone()).await?;
    let mut exit = Exit::Done;
    for mut job in jobs {
        if interrupted.is_cancelled() {
            output::note(format_args!(
                "interrupted: {} and the jobs after it were not begun",
                job.id
            ));
            return Ok(Exit::NoVerdict);
        }
        if job.on_failure.is_none() && !may_remove_by_default(&lifecycle, &job).await {
            job.on_failure = Some(OnFailure::Keep);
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
        if job.sources.iter().any(|source| source.method == Method::Overlay)
            && let Err(error) = lifecycle.tidy().await
        {
            output::note(format_args!("warning: cannot tidy the snapshots: {error}"));
        }
        if let Err(error) = cache.tidy() {
            output::note(format_args!("warning: cannot tidy the cache: {error}"));
        }
    }
    Ok(exit)
}

async fn connect(
    settings: Settings,
    interrupted: CancellationToken,
) -> Result<Lifecycle, CliError> {
    let engine = Engine::from_environment()?;
    engine.ping().await?;
    Ok(Lifecycle::new(engine, settings, Store::default(), interrupted))
}

/// A slip in a job file must not cost a person a container that has nothing to do with us.
async fn may_remove_by_default(lifecycle: &Lifecycle, job: &Job) -> bool {
    if job.create.is_some() {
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
            Outcome::Waiting(wait) => {
                if !std::mem::replace(&mut has_waited, true) && !is_quiet {
                    output::note(match wait {
                        Wait::Fetch => "waiting for another import to fetch the same source",
                        Wait::Snapshot => "waiting for another import to make the same snapshot",
                        _ => "waiting for an earlier import's tar to end in the container",
                    });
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
