//! `longshore submit`

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use longshore_messages::{Activity, Control, Event, EventKind, Job, Pool, VerdictRequest};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::{
    sync::OnceCell,
    time::{Instant, interval},
};

use super::dry_run::DryRun;
use crate::{
    backoff::Backoff,
    call::Uploader,
    cli::{
        args::{BrokerArgs, JobArgs, time_limit},
        exit::{CliError, CommandResult, Exit},
        meter::Meter,
        output,
        own_sources::{OwnSources, STALL_TIMEOUT},
        signals, summary,
    },
    serve::broker::{BrokerError, Calling, Client, Inbox, Message},
    source::tree::Limits,
};

pub const EXAMPLES: &str = "\
Examples:
  longshore submit . sandbox:/workspace --gitignore --owner agent
  longshore submit --as-file 'https://git.example/app.git#main' box:/work fix.patch box:/tmp/
  tar -cz src | longshore submit - sandbox:/workspace
  longshore submit /srv/repos/app box:/app --image sandbox/rust --ttl 15m --setup 'make -C /app'
  longshore submit --job job.json --json
  generate-jobs | longshore submit --job - --no-wait

A SRC that exists here is uploaded, unless a worker can read the very same. Any other is the worker's.
Sending the same job again is safe: it gets the verdict that it had.";

const GLANCE: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    /// End once the broker has the job, and the pool has what it needs from this machine
    #[arg(long)]
    no_wait: bool,
    /// Stop waiting for verdicts after this long; the jobs go on
    #[arg(long, value_name = "TIME", value_parser = time_limit, conflicts_with = "no_wait")]
    wait_timeout: Option<Duration>,
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten)]
    broker: BrokerArgs,
}

/// One run of the command.
struct Submission<'a> {
    args: &'a Args,
    jobs: &'a [Job],
    own: &'a OwnSources,
    /// It has a connection of its own, which is opened when a tree is wanted.
    uploader: OnceCell<Uploader<Calling>>,
}

/// For each id, how many messages have no terminal event yet.
type Awaited<'a> = HashMap<&'a str, usize>;

pub async fn run(args: Args) -> CommandResult {
    let (mut jobs, mut own) = (args.job.jobs()?, OwnSources::new());
    if args.job.dry_run {
        if jobs.iter().flat_map(|job| &job.sources).any(|source| source.origin.path().is_none()) {
            output::note(
                "note: a dry run fetches with your own access, and not with the pool's grants and logins",
            );
        }
        let listing = DryRun {
            origins: own.origins.clone(),
            limits: Limits::NONE,
            stall_timeout: STALL_TIMEOUT,
            as_json: args.job.json,
            loader: None,
        };
        return listing.run(&jobs).await;
    }
    if args.job.has_own_paths() {
        jobs.iter_mut().try_for_each(|job| own.adopt(job))?;
    }

    let (client, pool) = (args.broker.connect("submit").await?, &args.broker.pool);
    let has_workers = match client.depth(&pool.jobs_queue()).await {
        // Newer brokers let a mere producer not even look. Publishing still finds a missing pool.
        Err(error) if error.is_access_refused() => true,
        depth => depth?.consumers > 0,
    };
    if !has_workers {
        output::note(format_args!(
            "warning: pool `{pool}` has no worker taking jobs; they wait in the queue until one does"
        ));
    }
    let submission = Submission { args: &args, jobs: &jobs, own: &own, uploader: OnceCell::new() };
    let outcome = if args.no_wait {
        submission.queue(&client).await
    } else {
        submission.follow(&client).await
    };
    client.close().await;
    if let Some(uploader) = submission.uploader.into_inner() {
        uploader.caller.0.close().await;
    }
    outcome
}

fn has_upload(job: &Job) -> bool {
    job.sources.iter().any(|source| source.upload.is_some())
}

impl<'a> Submission<'a> {
    async fn uploader(&self) -> Result<&Uploader<Calling>, BrokerError> {
        self.uploader
            .get_or_try_init(async || self.args.broker.caller().await.map(Uploader::new))
            .await
    }

    async fn upload(&self, job: &Job) -> Result<(), CliError> {
        Ok(self.own.upload(self.uploader().await?, job).await?)
    }

    async fn queue(&self, client: &Client) -> CommandResult {
        let (args, interrupted) = (self.args, signals::interruption()?);
        for job in self.jobs {
            let uploading =
                async { if has_upload(job) { self.upload_ahead(job).await } else { Ok(()) } };
            let uploaded = interrupted.run_until_cancelled(uploading).await;
            uploaded.ok_or_else(|| {
                CliError::Unavailable(format!(
                    "interrupted: {} and the jobs after it were not queued",
                    job.id
                ))
            })??;
            client.submit(&job.id, &job.to_json()?, None).await?;
            let queued =
                json!({"job_id": job.id, "pool": args.broker.pool.as_str(), "queued": true});
            match output::either(args.job.json, &queued, format_args!("{} queued", job.id)) {
                // The rest of the batch must still go out.
                Ok(()) | Err(CliError::ClosedPipe) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(Exit::Done)
    }

    /// For a job that will not be able to ask for its trees.
    async fn upload_ahead(&self, job: &Job) -> Result<(), CliError> {
        let (uploader, mut meter) = (self.uploader().await?, Meter::new(self.args.job.quiet));
        if uploader.caller.0.lacks_workers().await || !uploader.is_heard(&job.id).await {
            output::note(format_args!(
                "warning: no worker takes an upload now, so {} fails unless its SRC is under a worker's --source-root; to avoid that, leave --no-wait out",
                job.id
            ));
            return Ok(());
        }
        let (mut uploading, mut glances) = (std::pin::pin!(self.upload(job)), interval(GLANCE));
        loop {
            tokio::select! {
                uploaded = &mut uploading => return uploaded,
                _ = glances.tick() => self.own.progress().iter().for_each(|data| meter.show(data)),
            }
        }
    }

    async fn follow(&self, client: &Client) -> CommandResult {
        let (args, interrupted) = (self.args, signals::interruption()?);
        let mut awaited = Awaited::new();
        let exchange = async {
            let inbox = self.inbox(client).await?;
            for job in self.jobs {
                *awaited.entry(&job.id).or_default() += 1;
                client.submit(&job.id, &job.to_json()?, Some(&inbox)).await?;
            }
            self.receive(inbox, &mut awaited).await
        };
        let outcome = tokio::select! {
            outcome = exchange => outcome,
            () = interrupted.cancelled() => Err(CliError::unavailable("interrupted before the verdict")),
            () = tokio::time::sleep(args.wait_timeout.unwrap_or(Duration::MAX)) => Err(CliError::unavailable("no verdict within --wait-timeout")),
        };
        outcome.map_err(|error| {
            CliError::Unavailable(format!("{error}\n{}", what_now(&awaited, &args.broker.pool)))
        })
    }

    async fn inbox(&self, client: &Client) -> Result<Inbox, BrokerError> {
        let (inbox, pool) = (client.inbox().await?, &self.args.broker.pool);
        if let [only] = self.jobs {
            // Progress is a courtesy, which a producer without access to the exchange goes without.
            for kind in [EventKind::Progress, EventKind::Retrying] {
                let _ = client.subscribe(&inbox, &format!("{pool}.{kind}.{}", only.id)).await;
            }
        }
        Ok(inbox)
    }

    async fn receive(&self, mut inbox: Inbox, awaited: &mut Awaited<'a>) -> CommandResult {
        let (mut meter, mut exit, mut reconnected) =
            (Meter::new(self.args.job.quiet), Exit::Done, None);
        let (mut uploads, mut uploading, mut glances) =
            (FuturesUnordered::new(), HashSet::new(), interval(GLANCE));
        let mut unanswered: usize = awaited.values().sum();
        while unanswered > 0 {
            let delivery = tokio::select! {
                delivery = inbox.next() => delivery,
                // The job asks again if an upload has failed.
                Some(job_id) = uploads.next() => {
                    uploading.remove(job_id);
                    continue;
                }
                _ = glances.tick(), if !uploads.is_empty() => {
                    self.own.progress().iter().for_each(|data| meter.show(data));
                    continue;
                }
            };
            let delivery = match delivery {
                // A job that needs this machine would fail without it.
                Err(_) if self.uploader.initialized() => {
                    let client;
                    (client, inbox) = self.reconnect(awaited).await?;
                    reconnected = Some(client);
                    continue;
                }
                delivery => delivery?,
            };
            let Ok(event) = Event::parse(delivery.body()) else { continue };
            match event.kind() {
                EventKind::Progress if event.data.activity == Some(Activity::Uploading) => {
                    let asking =
                        self.jobs.iter().find(|job| Some(&*job.id) == delivery.correlation_id());
                    if let Some(job) = asking.filter(|job| uploading.insert(&*job.id)) {
                        uploads.push(self.upload(job).map(|_| job.id.as_str()));
                    }
                }
                EventKind::Progress => meter.show(&event.data),
                EventKind::Retrying => meter.around(|| output::note(summary::one_line(&event))),
                // A verdict may come twice.
                _ => {
                    if let Some(count @ 1..) =
                        delivery.correlation_id().and_then(|id| awaited.get_mut(id))
                    {
                        (*count, unanswered) = (*count - 1, unanswered - 1);
                        meter = Meter::new(self.args.job.quiet);
                        exit = exit.max(self.print_verdict(
                            &event,
                            &delivery,
                            reconnected.is_none(),
                        )?);
                    }
                }
            }
        }
        Ok(exit)
    }

    fn print_verdict(
        &self,
        event: &Event,
        delivery: &Message,
        was_sent_once: bool,
    ) -> CommandResult {
        let exit = summary::print_verdict(event, delivery.body(), self.args.job.json)?;
        if delivery.is_repeated_verdict() && was_sent_once {
            output::note(format_args!(
                "note: this verdict is from {}, and was repeated because the id is known; to run the job again, give it a new id",
                event.time
            ));
        }
        Ok(exit)
    }

    /// Tries for as long as a pool waits for its producer by default.
    async fn reconnect(&self, awaited: &Awaited<'_>) -> Result<(Client, Inbox), CliError> {
        let (began, mut backoff) = (Instant::now(), Backoff::new());
        let resume = async || {
            let client = self.args.broker.connect("submit").await?;
            let inbox = self.inbox(&client).await?;
            for job in self.jobs.iter().filter(|job| awaited.get(&*job.id) > Some(&0)) {
                let body = job.to_json()?;
                let request =
                    VerdictRequest::new(&job.id)?.of_message(hex::encode(Sha256::digest(&body)));
                client.control(&Control::Verdict(request), Some(&inbox)).await?;
                client.submit(&job.id, &body, Some(&inbox)).await?;
            }
            Ok::<_, CliError>((client, inbox))
        };
        loop {
            match resume().await {
                Err(_) if began.elapsed() < STALL_TIMEOUT => backoff.pause().await,
                resumed => return resumed,
            }
        }
    }
}

fn what_now(awaited: &Awaited<'_>, pool: &Pool) -> String {
    let open: Vec<_> = awaited.iter().filter(|(_, count)| **count > 0).map(|(id, _)| *id).collect();
    let (subject, id) = match open.as_slice() {
        [id] => (format!("Job {id}"), *id),
        many => (summary::count(many.len() as u64, "job"), "JOB_ID"),
    };
    format!(
        "{subject} may still run. To stop one: longshore cancel {id} --pool {pool}\n\
         For its verdict: longshore status {id} --pool {pool} on the pool's host, or submit it again with the same id"
    )
}
