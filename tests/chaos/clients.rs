//! Python programs that lease sandboxes from a pool of their own, which has too few places for them.

use std::{
    collections::HashMap,
    process::Command,
    time::{Duration, SystemTime},
};

use longshore_tests::*;
use rustix::process::Signal;

pub const PLACES: usize = 4;
/// This holds only some of their snapshots, so prepared ones are evicted and others refused.
pub const SNAPSHOT_SIZE: &str = "20MiB";

pub struct Clients {
    programs: Vec<Running>,
    /// What those that have ended had printed.
    output: String,
    started: usize,
    trees: Tree,
    pub link: Proxy,
    pub pool: Pool,
}

/// The time in which a live client had a container.
pub struct Use {
    pub container_id: String,
    pub from: SystemTime,
    pub until: SystemTime,
}

impl Clients {
    pub fn new(url: &str) -> Self {
        let (pool, link) = (Pool::on(url), Proxy::to_broker(url));
        Self {
            programs: Vec::new(),
            output: String::new(),
            started: 0,
            trees: Tree::empty(),
            link,
            pool,
        }
    }

    pub fn add_one(&mut self) {
        self.started += 1;
        let mut command = Command::new("python3");
        command.arg(repository().join("tests/chaos/client.py")).arg(self.started.to_string());
        command.arg(self.trees.directory(self.started.to_string()).place(self.started.to_string()));
        command
            .env("TMPDIR", self.trees.path())
            .env("PYTHONPATH", repository().join("messages/python/src"));
        command
            .env("LONGSHORE_AMQP_URL", &self.link.address)
            .env("LONGSHORE_POOL", &self.pool.name);
        let program = command.start();
        // A client gives up if its first connection fails.
        program.wait_until_it_says("connected");
        self.programs.push(program);
    }

    /// Kills the oldest, which leaves its sandboxes to their leases.
    pub fn kill_one(&mut self) {
        let mut victim = self.programs.remove(0);
        victim.signal(Signal::KILL);
        let ran = victim.finish();
        assert_eq!(ran.code, None, "{ran:#?}");
        self.output += &ran.stdout;
    }

    pub fn stop(&mut self) {
        for mut program in self.programs.drain(..) {
            program.signal(Signal::TERM);
            let ran = program.finish();
            ran.ok();
            self.output += &ran.stdout;
        }
    }

    /// How many commands have had a result, which their client has checked.
    pub fn commands(&self) -> usize {
        self.output.matches(r#"["ran""#).count()
    }

    /// How many uploaded trees have been downloaded again, and compared.
    pub fn round_trips(&self) -> usize {
        self.output.matches(r#"["copied""#).count()
    }

    /// How many sandboxes have been started from a snapshot, and compared with their parent.
    pub fn children(&self) -> usize {
        self.output.matches(r#"["inherited""#).count()
    }

    pub fn uses(&self) -> Vec<Use> {
        let (mut entered, mut uses) = (HashMap::new(), Vec::new());
        for line in self.output.lines() {
            let (word, container_id, ms): (String, String, u64) =
                serde_json::from_str(line).unwrap();
            let time = SystemTime::UNIX_EPOCH + Duration::from_millis(ms);
            match &*word {
                "in" => _ = entered.insert(container_id, time),
                "ran" | "copied" | "inherited" => {}
                _ => uses.push(Use { from: entered[&container_id], until: time, container_id }),
            }
        }
        uses
    }
}
