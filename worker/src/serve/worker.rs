//! A worker: the core, between RabbitMQ and Docker, with the ledger on the disk.

use std::{
    fs, io,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use longshore_messages::Pool;
use tokio::net::TcpListener;

use super::{
    broker::{Address, Broker, Publisher},
    health::Health,
};
use crate::{
    clock,
    engine::Docker,
    file_lock::Guard,
    fill::Loader,
    ledger::{Ledger, LedgerError},
    outlet::{Outlet, Reporter},
    printable, process_name,
    schedule::{Core, Parts, Shutdown},
    settings::Settings,
    supervisor::Supervisor,
    telemetry::metrics,
};

pub struct Worker {
    pub broker: Address,
    pub engine: Docker,
    pub pool: Pool,
    pub settings: Settings,
    pub state_dir: PathBuf,
    pub listen: SocketAddr,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Ledger(#[from] LedgerError),
    #[error("{0}")]
    Intake(String),
    #[error(
        "cannot use standard input and output: {0}; they must be pipes, as a client's `local()` makes them"
    )]
    Pipe(io::Error),
    #[error("cannot listen on {0}: {1}; give each worker on a host its own --listen address")]
    Listen(SocketAddr, io::Error),
    #[error("cannot use the cache directory {}: {}; give --cache-dir a writable directory on a local disk", printable::path(.0), .1)]
    Cache(PathBuf, io::Error),
    #[error("cannot set up metrics: {0}")]
    Metrics(#[from] metrics_exporter_prometheus::BuildError),
    #[error("cannot set up publishing: {0}")]
    Publisher(#[from] deadpool::managed::BuildError),
}

impl Worker {
    /// Returns after a shutdown, or if the worker cannot start.
    pub async fn run(self, shutdown: Shutdown) -> Result<(), StartError> {
        let Self { broker: address, engine, pool, settings, state_dir, listen } = self;
        let (name, cache, rules) = (process_name::own(), settings.cache.clone(), settings.rules);
        let (ledger, _registration) = open_ledger(&state_dir, &settings)?;
        let (identity, grants) = (ledger.identity()?, settings.as_flags());
        let bound = TcpListener::bind(listen)
            .await
            .and_then(|listener| Ok((listener.local_addr()?, listener)));
        let (listen, listener) = bound.map_err(|error| StartError::Listen(listen, error))?;
        let exporter = metrics::install(&pool, rules.slots, rules.max_sandboxes)?;
        tracing::info!(worker = name, %pool, concurrency = rules.slots, %listen, broker = %address, engine = engine.address(), "starting");
        if let Some(other_grants) =
            ledger.locks().grants_in_use().into_iter().find(|other| *other != grants)
        {
            tracing::warn!(
                grants,
                other_grants,
                "another worker of this pool has different grants, so a job's verdict depends on who takes it; give all workers the same flags"
            );
        }

        let publisher =
            Arc::new(Publisher::new(address.clone(), pool.clone(), &name, rules.slots.into())?);
        let supervisor = Supervisor::default();
        let (core, loader) = assemble(
            engine,
            settings,
            Arc::new(ledger),
            publisher.clone(),
            (&supervisor, &shutdown),
        );
        let broker = Arc::new(Broker::new(address, Arc::clone(&publisher), name, identity));
        let health = Health {
            core: Arc::clone(&core),
            broker: Arc::clone(&broker),
            supervisor: supervisor.clone(),
            exporter,
        };
        supervisor.spawn("http", health.clone().serve(listener));
        supervisor.keep_running("health", health.keep_watching());
        supervisor.keep_running("cache", cache.keep_tidy());
        core.serve(broker).await.map_err(StartError::Intake)?;
        tokio::join!(publisher.close(), loader.close());
        tracing::info!("stopped");
        Ok(())
    }
}

/// Also prepares the cache. The process is listed among the pool's workers while it keeps the guard.
pub(super) fn open_ledger(
    state_dir: &Path,
    settings: &Settings,
) -> Result<(Ledger, Option<Guard>), StartError> {
    let cache = &settings.cache;
    cache.keep_floor();
    let ledger = Ledger::open(state_dir, &settings.pool, &process_name::own(), clock::system())?;
    cache.prepare().map_err(|error| StartError::Cache(cache.directory().to_owned(), error))?;
    let unusable = |error| LedgerError::from_io(state_dir, &error);
    settings.lists.iter().try_for_each(fs::create_dir_all).map_err(unusable)?;
    let registration =
        ledger.locks().register(&settings.as_flags(), ledger.now()).map_err(unusable)?;
    Ok((ledger, registration))
}

/// The core on Docker, whatever its intake is.
pub(super) fn assemble(
    engine: Docker,
    settings: Settings,
    ledger: Arc<Ledger>,
    outlet: Arc<dyn Outlet>,
    (supervisor, shutdown): (&Supervisor, &Shutdown),
) -> (Arc<Core>, Arc<Loader>) {
    let (pool, rules, allowed) =
        (settings.pool.clone(), settings.rules, settings.grants.containers.clone());
    let loader = Arc::new(Loader::new(engine.clone(), settings, supervisor.clone()));
    let core = Core::new(Parts {
        reporter: Reporter::new(outlet, &pool, &process_name::own(), clock::system()),
        pool,
        rules,
        allowed,
        ledger,
        engine: Arc::new(engine),
        guests: loader.guests(),
        filler: loader.clone(),
        supervisor: supervisor.clone(),
        shutdown: shutdown.clone(),
    });
    (core, loader)
}
