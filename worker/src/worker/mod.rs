//! The worker: takes jobs from the broker, and sees each through to its one verdict.

mod control;
mod delivery;
mod health;
mod http;
mod intake;
mod parking;
mod waiting;

use std::{io, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use longshore_messages::Pool;
use tokio::{net::TcpListener, sync::Semaphore};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{health::BrokerHealth, waiting::WaitingRoom};
use crate::{
    engine::Engine,
    lifecycle::{self, Ledger, LedgerError, Lifecycle, Store},
    printable,
    serve::broker::{Address, BrokerError, Publisher},
    telemetry::metrics,
};

/// The time that aborted jobs get to note that their attempt does not count, and to requeue.
const WIND_DOWN: Duration = Duration::from_secs(3);
/// The longest that leases wait for a new worker to read the renewals that are queued.
const CATCH_UP: Duration = Duration::from_secs(10);

pub struct Settings {
    pub broker: Address,
    pub engine: Engine,
    pub pool: Pool,
    pub lifecycle: lifecycle::Settings,
    pub concurrency: u16,
    pub state_dir: PathBuf,
    pub listen: SocketAddr,
    pub shutdown_grace: Duration,
}

/// The two steps of a shutdown, which the caller sets off.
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
    #[error("cannot use the cache directory {}: {}; give --cache-dir a writable directory on a local disk", printable::path(.0), .1)]
    Cache(PathBuf, io::Error),
    #[error("cannot start the ledger's thread: {0}; raise the limit on processes")]
    Thread(io::Error),
    #[error("cannot set up metrics: {0}")]
    Metrics(#[from] metrics_exporter_prometheus::BuildError),
    #[error("cannot set up publishing: {0}")]
    Publisher(#[from] deadpool::managed::BuildError),
}

struct Worker {
    pool: Pool,
    concurrency: u16,
    has_sandbox_limit: bool,
    lifecycle: Lifecycle,
    publisher: Publisher,
    broker_health: BrokerHealth,
    shutdown: Shutdown,
    /// These bound the whole process: a job whose connection is lost runs on, and keeps its slot.
    slots: Arc<Semaphore>,
    waiting_room: WaitingRoom,
    deliveries: TaskTracker,
    /// This is set off once the worker has read the control queue, or has found the broker down.
    caught_up: CancellationToken,
}

/// Returns after a shutdown, or if the worker cannot start.
pub async fn run(settings: Settings, shutdown: Shutdown) -> Result<(), StartError> {
    let Settings {
        broker,
        engine,
        pool,
        lifecycle,
        concurrency,
        state_dir,
        listen,
        shutdown_grace,
    } = settings;
    let cache = lifecycle.cache.clone();
    cache.keep_floor();
    let ledger = Ledger::open(&state_dir, &pool)?;
    cache.prepare().map_err(|error| StartError::Cache(cache.directory().to_owned(), error))?;
    let (identity, grants) = (ledger.identity()?, lifecycle.as_flags());
    let max_sandboxes = lifecycle.max_sandboxes;
    let _registration = ledger.register_worker(&grants)?;
    let other_grants = ledger.grants_in_use().into_iter().find(|other| *other != grants);
    let bound =
        TcpListener::bind(listen).await.and_then(|listener| Ok((listener.local_addr()?, listener)));
    let (listen, listener) = bound.map_err(|error| StartError::Listen(listen, error))?;
    let exporter = metrics::install(&pool, concurrency, max_sandboxes)?;
    let store = Store::durable(ledger).map_err(StartError::Thread)?;
    let lifecycle = Lifecycle::new(engine, lifecycle, store, shutdown.abort.clone());
    let name = &lifecycle.author.worker;
    tracing::info!(worker = name, %pool, concurrency, %listen, %broker, engine = lifecycle.engine().address(), "starting");
    if let Some(other_grants) = other_grants {
        tracing::warn!(
            grants,
            other_grants,
            "another worker of this pool has different grants, so a job's verdict depends on who takes it; give all workers the same flags"
        );
    }

    let worker = Arc::new(Worker {
        publisher: Publisher::new(broker.clone(), pool.clone(), name, concurrency.into())?,
        broker_health: BrokerHealth::default(),
        slots: Arc::new(Semaphore::new(concurrency.into())),
        waiting_room: WaitingRoom::new(),
        deliveries: TaskTracker::new(),
        caught_up: CancellationToken::new(),
        has_sandbox_limit: max_sandboxes.is_some(),
        lifecycle,
        pool,
        concurrency,
        shutdown,
    });
    tokio::spawn(http::serve(listener, Arc::clone(&worker), exporter));
    tokio::spawn(health::watch_engine(Arc::clone(&worker)));
    tokio::spawn(cache.keep_tidy());
    let sweeper = Arc::clone(&worker);
    tokio::spawn(async move { sweeper.lifecycle.keep_sweeping().await });
    tokio::spawn(Arc::clone(&worker).keep_sandboxes());
    tokio::spawn(parking::keep_answering(Arc::clone(&worker)));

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
    async fn keep_sandboxes(self: Arc<Self>) {
        let expiring = async {
            // A producer that renewed in time must not lose its sandbox because no worker was up.
            let _ = tokio::time::timeout(CATCH_UP, self.caught_up.cancelled()).await;
            self.lifecycle.keep_expiring(&self.publisher).await;
        };
        let counting = self.lifecycle.keep_counting(&self.publisher);
        tokio::join!(expiring, counting, self.lifecycle.keep_tidying());
    }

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
}
