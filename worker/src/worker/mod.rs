//! The worker: takes jobs from the broker, and sees each through to its one verdict.

mod attempt;
mod delivery;
mod faults;
mod health;
mod http;
mod intake;
mod notices;
mod run;
mod sweep;

use std::{io, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use longshore_messages::Pool;
use tokio::{
    net::TcpListener,
    sync::{RwLock, Semaphore},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::health::Health;
use crate::{
    backoff::Backoff,
    broker::{Address, BrokerError, Publisher},
    engine::Engine,
    import::{Importer, Policy, report::Author},
    ledger::{Ledger, LedgerError},
    telemetry::metrics,
};

/// Time for aborted jobs to note that their attempt does not count, and to requeue.
const WIND_DOWN: Duration = Duration::from_secs(3);

pub struct Settings {
    pub broker: Address,
    pub engine: Engine,
    pub pool: Pool,
    pub policy: Policy,
    pub concurrency: u16,
    pub state_dir: PathBuf,
    pub listen: SocketAddr,
    pub shutdown_grace: Duration,
}

/// The two stages of a shutdown, which the caller sets off.
#[derive(Clone, Default)]
pub struct Shutdown {
    /// Take no more jobs, and let the running ones finish for the grace period.
    pub drain: CancellationToken,
    /// Stop the running ones and requeue them.
    pub abort: CancellationToken,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Ledger(#[from] LedgerError),
    #[error(transparent)]
    Broker(#[from] BrokerError),
    #[error("cannot listen on {0}: {1}; give each worker on a host its own --listen address")]
    Listen(SocketAddr, io::Error),
    #[error("cannot set up metrics: {0}")]
    Metrics(#[from] metrics_exporter_prometheus::BuildError),
    #[error("cannot set up publishing: {0}")]
    Publisher(#[from] deadpool::managed::BuildError),
}

struct Worker {
    author: Author,
    pool: Pool,
    concurrency: u16,
    importer: Importer,
    ledger: Ledger,
    publisher: Publisher,
    health: Health,
    shutdown: Shutdown,
    /// Bounds the whole process: a job whose connection is lost runs on, and keeps its slot.
    slots: Semaphore,
    /// Shared by running attempts; taken whole by a job that is suspected of killing its workers.
    company: RwLock<()>,
    deliveries: TaskTracker,
}

/// Returns after a shutdown, or if the worker cannot start.
pub async fn run(settings: Settings, shutdown: Shutdown) -> Result<(), StartError> {
    let Settings { broker, engine, pool, policy, concurrency, state_dir, listen, shutdown_grace } =
        settings;
    let ledger = Ledger::open(&state_dir, &pool)?;
    let identity = ledger.identity()?;
    let bound =
        TcpListener::bind(listen).await.and_then(|listener| Ok((listener.local_addr()?, listener)));
    let (listen, listener) = bound.map_err(|error| StartError::Listen(listen, error))?;
    let exporter = metrics::install(&pool, concurrency)?;
    let author = Author::this_process(pool.as_str());
    tracing::info!(worker = author.worker, %pool, concurrency, %listen, %broker, engine = engine.address(), "starting");

    let worker = Arc::new(Worker {
        publisher: Publisher::new(
            broker.clone(),
            pool.clone(),
            &author.worker,
            concurrency.into(),
        )?,
        importer: Importer::new(engine, policy),
        health: Health::default(),
        slots: Semaphore::new(concurrency.into()),
        company: RwLock::default(),
        deliveries: TaskTracker::new(),
        author,
        pool,
        concurrency,
        ledger,
        shutdown,
    });
    tokio::spawn(http::serve(listener, Arc::clone(&worker), exporter));
    tokio::spawn(health::watch_engine(Arc::clone(&worker)));
    tokio::spawn(sweep::keep_sweeping(Arc::clone(&worker)));

    let idle = CancellationToken::new();
    let drain = async {
        worker.drain(shutdown_grace).await;
        idle.cancel();
        Ok(())
    };
    tokio::try_join!(intake::run(&worker, &broker, &identity, &idle), drain)?;
    worker.publisher.close().await;
    tracing::info!("stopped");
    Ok(())
}

impl Worker {
    async fn drain(&self, grace: Duration) {
        self.shutdown.drain.cancelled().await;
        tracing::info!(
            running = self.jobs_in_flight(),
            ?grace,
            "shutting down; signal again to abort at once"
        );
        self.deliveries.close();
        let finishing = tokio::time::timeout(grace, self.deliveries.wait());
        self.shutdown.abort.run_until_cancelled(finishing).await;
        self.shutdown.abort.cancel();
        let _ = tokio::time::timeout(WIND_DOWN, self.deliveries.wait()).await;
    }

    fn jobs_in_flight(&self) -> usize {
        usize::from(self.concurrency) - self.slots.available_permits()
    }

    /// Repeats a step on the ledger until it works. While the disk is full a job waits here,
    /// unacknowledged, and loses nothing.
    async fn patiently<T>(&self, step: impl Fn(&Ledger) -> Result<T, LedgerError>) -> T {
        let mut waiting = None;
        loop {
            match step(&self.ledger) {
                Ok(done) => return done,
                Err(error) => tracing::error!(%error, "waiting for the ledger"),
            }
            let (backoff, _) =
                waiting.get_or_insert_with(|| (Backoff::new(), self.health.ledger_trouble()));
            backoff.pause().await;
        }
    }
}
