mod compensation;
mod concurrency;
mod crashes;
mod duplicates;
mod grants;
mod interruptions;
mod ledger;
mod messages;
mod outages;
mod retries;
mod shutdown;
mod waiting;

use longshore_tests::*;

/// A pool whose workers reach the engine through a proxy, with a tree and a sandbox for a job.
pub struct Rig {
    pub pool: Pool,
    pub proxy: Proxy,
    pub tree: Tree,
    pub sandbox: Sandbox,
}

impl Rig {
    pub fn new() -> Self {
        Self::on(Pool::declared(), &Engine::default())
    }

    pub fn on(pool: Pool, engine: &Engine) -> Self {
        Self {
            pool,
            proxy: Proxy::to_engine(engine),
            tree: Tree::bulky(),
            sandbox: engine.run(GNU, &[]),
        }
    }

    pub fn worker_command(&self, flags: &[&str]) -> std::process::Command {
        let mut command = self.pool.worker_command(flags);
        command.env("DOCKER_HOST", &self.proxy.address);
        command
    }

    #[track_caller]
    pub fn worker(&self, flags: &[&str]) -> Worker {
        Worker::ready(&mut self.worker_command(flags))
    }

    pub fn job(&self) -> Value {
        job(&self.sandbox.name, &self.tree, "/app")
    }

    /// Publishes the job, and returns once its upload hangs halfway. `self.proxy.mend()` frees it.
    #[track_caller]
    pub fn stall(&self, job: &Value) {
        // The guest, which a `create` job may upload first, is smaller.
        self.proxy.inject("", Fault::HoldAfter(2 << 20));
        self.pool.publish(job);
        self.proxy.wait_until_holding(1);
    }

    #[track_caller]
    pub fn assert_filled(&self) {
        self.sandbox.listing("/app").assert_is(&self.tree.expected(0, 0));
    }
}
