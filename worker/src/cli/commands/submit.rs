//! `longshore submit`

use std::{collections::HashMap, time::Duration};

use longshore_messages::{Event, EventKind, Job, Pool};
use serde_json::json;

use super::dry_run::DryRun;
use crate::{
    cli::{
        args::{BrokerArgs, JobArgs, Reader, time_limit},
        exit::{CliError, CommandResult, Exit},
        meter::Meter,
        output, signals, summary,
        temporary_cache::TemporaryCache,
    },
    grants::Grants,
    serve::broker::{Client, Inbox},
    source::{
        cache::Cache,
        origin::{Authority, Credentials, Origins},
        tree::Limits,
    },
};

pub const EXAMPLES: &str = "\
Examples:
  longshore submit /srv/repos/app sandbox:/workspace --owner agent
  longshore submit --as-file 'https://git.example/app.git#main' box:/work fix.patch box:/tmp/
  tar -cz src | longshore submit - sandbox:/workspace
  longshore submit /srv/repos/app box:/app --image sandbox/rust --ttl 15m --setup 'make -C /app'
  longshore submit --job job.json --json
  generate-jobs | longshore submit --job - --no-wait

Sending the same job again is safe: it gets the verdict that it had.";

/// The pool's own setting is not known here.
const DRY_RUN_STALL_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    /// End once the broker has the job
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

pub async fn run(args: Args) -> CommandResult {
    let jobs = args.job.jobs(Reader::Worker)?;
    if args.job.dry_run {
        if jobs.iter().flat_map(|job| &job.sources).any(|source| source.origin.path().is_none()) {
            output::note(
                "note: a dry run fetches with your own access, and not with the pool's grants and logins",
            );
        }
        let temporary = TemporaryCache::new();
        let cache = Cache::new(temporary.directory(), 0);
        let origins =
            Origins::new(Grants::unrestricted(), Authority::Caller, Credentials::default(), cache);
        let listing = DryRun {
            origins,
            limits: Limits::NONE,
            stall_timeout: DRY_RUN_STALL_TIMEOUT,
            as_json: args.job.json,
            loader: None,
        };
        return listing.run(&jobs).await;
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
    let outcome = if args.no_wait {
        queue(&client, &jobs, &args).await
    } else {
        follow(&client, &jobs, &args).await
    };
    client.close().await;
    outcome
}

async fn queue(client: &Client, jobs: &[Job], args: &Args) -> CommandResult {
    for job in jobs {
        client.submit(&job.id, &job.to_json()?, None).await?;
        let queued = json!({"job_id": job.id, "pool": args.broker.pool.as_str(), "queued": true});
        match output::either(args.job.json, &queued, format_args!("{} queued", job.id)) {
            // The rest of the batch must still go out.
            Ok(()) | Err(CliError::ClosedPipe) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(Exit::Done)
}

/// For each id, how many messages have no terminal event yet.
type Awaited<'a> = HashMap<&'a str, usize>;

async fn follow(client: &Client, jobs: &[Job], args: &Args) -> CommandResult {
    let pool = &args.broker.pool;
    let mut inbox = client.inbox().await?;
    if let [only] = jobs {
        // Progress is a courtesy, which a producer without access to the exchange goes without.
        for kind in [EventKind::Progress, EventKind::Retrying] {
            let _ = client.subscribe(&inbox, &format!("{pool}.{kind}.{}", only.id)).await;
        }
    }
    let interrupted = signals::interruption()?;
    let mut awaited = Awaited::new();
    let exchange = async {
        for job in jobs {
            *awaited.entry(&job.id).or_default() += 1;
            client.submit(&job.id, &job.to_json()?, Some(&inbox)).await?;
        }
        receive(&mut inbox, &mut awaited, &args.job).await
    };
    let outcome = tokio::select! {
        outcome = exchange => outcome,
        () = interrupted.cancelled() => Err(CliError::unavailable("interrupted before the verdict")),
        () = tokio::time::sleep(args.wait_timeout.unwrap_or(Duration::MAX)) => Err(CliError::unavailable("no verdict within --wait-timeout")),
    };
    outcome.map_err(|error| CliError::Unavailable(format!("{error}\n{}", what_now(&awaited, pool))))
}

async fn receive(inbox: &mut Inbox, awaited: &mut Awaited<'_>, args: &JobArgs) -> CommandResult {
    let (mut meter, mut exit) = (Meter::new(args.quiet), Exit::Done);
    let mut unanswered: usize = awaited.values().sum();
    while unanswered > 0 {
        let delivery = inbox.next().await?;
        let Ok(event) = Event::parse(delivery.body()) else { continue };
        match event.kind() {
            EventKind::Progress => meter.show(&event.data),
            EventKind::Retrying => meter.around(|| output::note(summary::one_line(&event))),
            // A verdict may come twice.
            _ => {
                let count = delivery.correlation_id().and_then(|id| awaited.get_mut(id));
                if let Some(count @ 1..) = count {
                    (*count, unanswered) = (*count - 1, unanswered - 1);
                    meter = Meter::new(args.quiet);
                    exit = exit.max(summary::print_verdict(&event, delivery.body(), args.json)?);
                    if delivery.is_repeated_verdict() {
                        output::note(format_args!(
                            "note: this verdict is from {}, and was repeated because the id is known; to run the job again, give it a new id",
                            event.time
                        ));
                    }
                }
            }
        }
    }
    Ok(exit)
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
