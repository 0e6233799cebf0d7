//! `longshore import`: the worker's core, with its intake and its ledger in memory. It makes one
//! attempt at each job, on the caller's own authority.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use async_trait::async_trait;
use longshore_messages::{Cancel, Compensation, Event, Job, Method};
use tokio::{
    sync::SetOnce,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::dry_run::DryRun;
use crate::{
    cli::{
        args::{CacheArgs, ImportLimitArgs, JobArgs},
        exit::{CliError, CommandResult, Exit},
        meter::Meter,
        output, signals, summary,
        temporary_cache::TemporaryCache,
    },
    clock,
    engine::{Docker, Engine},
    fill::Loader,
    job::WaitReason,
    ledger::Ledger,
    outlet::{Novelty, Outlet, Reporter, Sender},
    process_name,
    sandbox::{State, Upkeep},
    schedule::{Core, Parts, Shutdown},
    serve::memory::{Queue, Queues},
    settings::Settings,
    supervisor::Supervisor,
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

const GLANCE: Duration = Duration::from_millis(100);
/// How long the command stays for a container that is still to be removed, or may yet appear.
const LINGERING: Duration = Duration::from_secs(5);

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
    let (jobs, temporary) = (args.job.jobs()?, TemporaryCache::new());
    if jobs.iter().any(|job| job.ttl_secs.is_some()) && !args.job.dry_run {
        return Err(CliError::usage(
            "`import` ends with the verdict, so nothing would remove the container when its lease does; leave --ttl or `ttl_secs` out, or use `submit`",
        ));
    }
    let is_child = |job: &Job| job.create.as_ref().is_some_and(|create| create.snapshot.is_some());
    if jobs.iter().any(|job| job.snapshot.is_some() || is_child(job)) && !args.job.dry_run {
        return Err(CliError::usage(
            "`import` keeps no ledger, and so has no snapshots; use `submit`, or `local()` in Python",
        ));
    }
    let cache = args.cache.or_in(temporary.directory());
    let settings = args.settings.callers_settings(cache.clone());
    settings.credentials.check().map_err(CliError::usage)?;
    if args.job.dry_run {
        let (origins, limits, stall_timeout) =
            (settings.origins(), settings.limits, settings.rules.stall_timeout);
        // A dry run needs no engine. If there is one, it shows the plans too.
        let loader =
            connect().await.ok().map(|engine| Loader::new(engine, settings, Supervisor::default()));
        return DryRun { origins, limits, stall_timeout, as_json: args.job.json, loader }
            .run(&jobs)
            .await;
    }
    let (interrupted, engine) = (signals::interruption()?, Docker::from_environment()?);
    let loader = Arc::new(Loader::new(engine.clone(), settings.clone(), Supervisor::default()));
    let importer = Importer {
        engine,
        loader,
        settings,
        interrupted: interrupted.clone(),
        is_quiet: args.job.quiet,
    };
    let mut exit = Exit::Done;
    for mut job in jobs {
        if interrupted.is_cancelled() {
            output::note(format_args!(
                "interrupted: {} and the jobs after it were not begun",
                job.id
            ));
            return Ok(Exit::NoVerdict);
        }
        // The core would wait for an engine that is down.
        importer.engine.ping().await?;
        // The producer's machine is this one.
        job.sources.iter_mut().for_each(|source| source.upload = None);
        let body = importer.carry_out(&job).await?;
        let event = Event::parse(&body).map_err(CliError::unavailable)?;
        exit = exit.max(summary::print_verdict(&event, &body, args.job.json)?);
        if event.data.compensation == Some(Compensation::Pending) {
            output::note(format_args!(
                "nothing will try again: run `docker rm -f -v {}`",
                job.container
            ));
        }
        if let Err(error) = cache.tidy() {
            output::note(format_args!("warning: cannot tidy the cache: {error}"));
        }
    }
    Ok(exit)
}

async fn connect() -> Result<Docker, CliError> {
    let engine = Docker::from_environment()?;
    engine.ping().await?;
    Ok(engine)
}

struct Importer {
    engine: Docker,
    loader: Arc<Loader>,
    settings: Settings,
    interrupted: CancellationToken,
    is_quiet: bool,
}

impl Importer {
    /// Gives the verdict's bytes. Each job has a new ledger, so an id may be used again.
    async fn carry_out(&self, job: &Job) -> Result<Vec<u8>, CliError> {
        let (Settings { pool, rules, grants, .. }, name) = (&self.settings, process_name::own());
        let ledger = Arc::new(Ledger::temporary(pool, &name, clock::system())?);
        let terminal = Arc::new(Terminal {
            meter: Mutex::new(Some(Meter::new(self.is_quiet))),
            verdict: SetOnce::new(),
        });
        let (supervisor, tasks) = Supervisor::scoped();
        let core = Core::new(Parts {
            pool: pool.clone(),
            rules: *rules,
            allowed: grants.containers.clone(),
            ledger: Arc::clone(&ledger),
            engine: Arc::new(self.engine.clone()),
            guests: self.loader.guests(),
            filler: self.loader.clone(),
            reporter: Reporter::new(terminal.clone(), pool, &name, clock::system()),
            supervisor: supervisor.clone(),
            shutdown: Shutdown::default(),
        });
        let (queues, cancel) = (Queues::default(), Cancel::new(&job.id)?.to_json());
        queues.send(Queue::Jobs, &job.to_json()?, Sender::default());
        let intake = Arc::new(queues.connect());
        supervisor.spawn("core", async move { drop(core.serve(intake).await) });
        let attending = async {
            self.interrupted.run_until_cancelled(self.tell_of_wait(&ledger, job)).await;
            self.interrupted.cancelled().await;
            queues.send(Queue::Control, &cancel, Sender::default());
            std::future::pending::<Infallible>().await
        };
        let verdict = tokio::select! {
            verdict = terminal.verdict.wait() => verdict.clone(),
            never = attending => match never {},
            task = supervisor.death() => {
                return Err(CliError::Unavailable(format!("the task `{task}` has died; please report this as a bug")));
            }
        };
        let _ = timeout(LINGERING, until_nothing_is_ending(&ledger)).await;
        drop(tasks);
        if job.sources.iter().any(|source| source.method == Method::Overlay)
            && let Err(error) = self.loader.tidy(&ledger).await
        {
            output::note(format_args!("warning: cannot tidy the bases: {error}"));
        }
        self.loader.close().await;
        Ok(verdict)
    }

    async fn tell_of_wait(&self, ledger: &Ledger, job: &Job) {
        if self.is_quiet {
            return;
        }
        loop {
            sleep(GLANCE).await;
            let record = ledger.read(|tables| tables.job(&job.id)).await;
            return output::note(match record.and_then(|record| record.waiting_for()) {
                None => continue,
                Some(WaitReason::Fetch) => "waiting for another import to fetch the same source",
                Some(WaitReason::Pull) => "waiting for another import to pull the same image",
                Some(WaitReason::Base) => "waiting for another import to make the same base",
                Some(_) => "waiting for an earlier import's tar to end in the container",
            });
        }
    }
}

async fn until_nothing_is_ending(ledger: &Ledger) {
    let is_ending = |state| matches!(state, State::Ending | State::Awaited);
    while ledger
        .read(|tables| tables.present_sandboxes())
        .await
        .iter()
        .any(|it| is_ending(it.state()))
    {
        sleep(GLANCE).await;
    }
}

/// The outlet of one job.
struct Terminal {
    /// It is cleared from the screen with the verdict.
    meter: Mutex<Option<Meter>>,
    verdict: SetOnce<Vec<u8>>,
}

#[async_trait]
impl Outlet for Terminal {
    fn progress_interval(&self) -> Duration {
        GLANCE
    }

    async fn announce(&self, event: &Event, body: &[u8]) {
        let mut meter = self.meter.lock().unwrap_or_else(PoisonError::into_inner);
        if event.kind().is_terminal() {
            *meter = None;
            let _ = self.verdict.set(body.to_vec());
        }
        meter.iter_mut().for_each(|meter| meter.show(&event.data));
    }

    async fn reply(&self, _: &Sender, _: &Event, _: &[u8], _: Novelty) {}

    async fn answer(&self, _: &Sender, _: &[u8]) {}

    async fn store(&self, _: &Event, _: &[u8]) {}
}
