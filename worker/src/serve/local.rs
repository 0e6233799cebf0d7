//! `longshore local`: the core, between one program and Docker.
//!
//! All such processes of one user and engine are the workers of one pool, and share its ledger and its
//! cache. So one program can attach to another's sandbox, and cleans up if that one's worker was killed too.

use std::{
    fs, io,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use rustix::process::getppid;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{
    memory::Queues,
    pipe::Pipe,
    worker::{self, StartError},
};
use crate::{
    engine::Docker,
    job::Context,
    ledger::{Durability, Key},
    sandbox::{State, Upkeep, leases},
    schedule::Shutdown,
    settings::Settings,
    supervisor::Supervisor,
};

const GLANCE: Duration = Duration::from_millis(100);
/// How long this stays for containers that are being removed, and for one that may yet appear.
const REMOVAL_TIME: Duration = Duration::from_secs(60);
const APPEARANCE_TIME: Duration = Duration::from_secs(5);

pub struct Local {
    pub engine: Docker,
    pub settings: Settings,
    pub state_dir: PathBuf,
    /// The program gives the same one if it has to start this again.
    pub program: String,
}

impl Local {
    /// Returns once the program has ended, or `stop` is cancelled, and its sandboxes are gone.
    pub async fn run(self, stop: CancellationToken) -> Result<(), StartError> {
        let Self { engine, settings, state_dir, program } = self;
        // A child that the program has forked keeps the pipe open.
        let parent = getppid();
        let (pipe, replies) = Pipe::of_this_process().map_err(StartError::Pipe)?;
        let (ledger, _registration) = worker::open_ledger(&state_dir, &settings)?;
        let ledger = Arc::new(ledger.for_program(&program));
        let _program_lock = loop {
            match ledger.lock(Key::Program(&program)).await {
                Some(lock) => break lock,
                None => sleep(GLANCE).await,
            }
        };

        let (supervisor, shutdown, queues) =
            (Supervisor::default(), Shutdown::default(), Queues::default());
        supervisor.keep_running("cache", settings.cache.clone().keep_tidy());
        let (core, loader) = worker::assemble(
            engine,
            settings,
            Arc::clone(&ledger),
            Arc::new(replies),
            (&supervisor, &shutdown),
        );
        let (reading, writing) = pipe.serve(queues.clone());
        supervisor.spawn("pipe", writing);

        let context = core.context();
        let attending = async {
            tokio::select! {
                () = reading => {}
                () = stop.cancelled() => {}
                _ = supervisor.death() => {}
                () = async { while getppid() == parent { sleep(GLANCE).await } } => {}
            }
            ledger.write(Durability::Flushed, |tables| leases::end_program(tables, &program)).await;
            shutdown.drain.cancel();
        };
        let (served, (), ()) = tokio::join!(
            core.serve(Arc::new(queues.connect())),
            attending,
            clean_up_after_the_dead(context)
        );
        // A job may have begun meanwhile.
        clean_up_after(context, &program).await;
        let _ = timeout(REMOVAL_TIME, settle_snapshots(context)).await;
        let _ = timeout(APPEARANCE_TIME, loader.tidy(&ledger)).await;
        loader.close().await;
        served.map_err(StartError::Intake)
    }
}

/// No other process may come for a long time.
async fn settle_snapshots(context: &Context) {
    for id in context.ledger.read(|tables| tables.due_snapshots()).await {
        let _ = context.snapshots.settle(&id).await;
    }
}

async fn clean_up_after_the_dead(context: &Context) {
    for program in context.ledger.read(|tables| tables.programs()).await {
        if let Some(_unheld) = context.ledger.lock(Key::Program(&program)).await {
            clean_up_after(context, &program).await;
        }
    }
}

async fn clean_up_after(context: &Context, program: &str) {
    let Context { ledger, reconciler, .. } = context;
    let ended =
        ledger.write(Durability::Flushed, |tables| leases::end_program(tables, program)).await;
    let removing =
        join_all(ended.iter().map(|sandbox| reconciler.settle(sandbox.row(), REMOVAL_TIME)));
    let _ = timeout(REMOVAL_TIME, removing).await;

    let has_open_request = async || {
        let left = ledger.read(|tables| tables.sandboxes_of_program(program)).await;
        left.iter()
            .any(|it| it.state() == State::Ending || ledger.now().since(it.since()) < REMOVAL_TIME)
    };
    let _ = timeout(APPEARANCE_TIME, async {
        while has_open_request().await {
            sleep(GLANCE).await
        }
    })
    .await;
    ledger.write(Durability::Cached, |tables| tables.forget_program(program)).await;
}

/// Where the pool keeps its files: in `usual`, or among the temporary ones for a user who has no home.
pub fn directory(usual: &Path) -> io::Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let take = |path: PathBuf| {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        // Whoever can write there decides what this user's containers get.
        let found = path.symlink_metadata()?;
        if found.uid() != user || found.mode() & 0o022 != 0 {
            return Err(io::Error::other(format!("others can change {}", path.display())));
        }
        Ok(rustix::fs::access(&path, rustix::fs::Access::WRITE_OK).map(|()| path)?)
    };
    take(usual.join("local"))
        .or_else(|_| take(std::env::temp_dir().join(format!("longshore-{user}"))))
}
