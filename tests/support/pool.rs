//! A pool with a name and a state directory of its own, and a producer for it.

use std::{path::PathBuf, process::Command};

use lapin::{BasicProperties, types::FieldTable};
use serde_json::{Value, json};

use crate::{Amqp, Engine, Json, Run, Tree, Worker, longshore, unique, wait_for, wait_until};

pub struct Pool {
    pub name: String,
    pub url: String,
    pub amqp: Amqp,
    pub state: Tree,
}

impl Pool {
    /// On the broker that all tests share.
    pub fn declared() -> Self {
        Self::on(
            &std::env::var("LONGSHORE_AMQP_URL")
                .expect("LONGSHORE_AMQP_URL is not set: run scripts/test"),
        )
    }

    pub fn on(url: &str) -> Self {
        let pool = Self {
            name: unique("test"),
            url: url.to_owned(),
            amqp: Amqp::connect(url).unwrap(),
            state: Tree::empty(),
        };
        pool.command(&["declare"]).run().ok();
        pool
    }

    pub fn reconnect(&mut self) {
        self.amqp = wait_for("the broker", || Amqp::connect(&self.url).ok());
    }

    /// `longshore`, pointed at this pool.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = longshore(arguments);
        command
            .env("LONGSHORE_AMQP_URL", &self.url)
            .env("LONGSHORE_POOL", &self.name)
            .env("LONGSHORE_STATE_DIR", self.state.path())
            .env("LONGSHORE_SOURCE_ROOT", std::env::temp_dir());
        command
    }

    pub fn worker_command(&self, flags: &[&str]) -> Command {
        let mut command = self.command(&["worker", "--log-format", "json"]);
        command.env("LONGSHORE_LISTEN", "127.0.0.1:0").args(flags);
        command
    }

    pub fn worker(&self, flags: &[&str]) -> Worker {
        Worker::ready(&mut self.worker_command(flags))
    }

    pub fn ledger_file(&self) -> PathBuf {
        self.state.path().join("ledger.db")
    }

    /// A connection of the test's own to the ledger.
    pub fn ledger(&self) -> rusqlite::Connection {
        rusqlite::Connection::open(self.ledger_file()).unwrap()
    }

    /// Whether `SELECT 1 FROM {rows}` finds something in the ledger.
    pub fn has_row(&self, rows: &str) -> bool {
        self.ledger().prepare(&format!("SELECT 1 FROM {rows}")).unwrap().exists([]).unwrap()
    }

    /// Makes every sandbox's deadline a thing of the past.
    pub fn end_every_lease(&self) {
        let update = "UPDATE sandboxes SET sandbox = json_set(sandbox, '$.deadline', 1), due_at = 1 WHERE due_at > 1";
        self.ledger().execute_batch(update).unwrap();
    }

    pub fn queue(&self, kind: &str) -> String {
        format!("longshore.{kind}.{}", self.name)
    }

    pub fn waiting(&self, kind: &str) -> u32 {
        self.amqp.depth(&self.queue(kind)).unwrap().0
    }

    pub fn publish(&self, job: &Value) {
        self.publish_raw(job.to_string().as_bytes(), BasicProperties::default());
    }

    pub fn publish_raw(&self, body: &[u8], properties: BasicProperties) {
        assert!(self.amqp.publish(&self.queue("jobs"), body, properties));
    }

    #[track_caller]
    pub fn next_result_bytes(&self) -> Vec<u8> {
        wait_for("a terminal event", || self.amqp.take(&self.queue("results"))).data
    }

    #[track_caller]
    pub fn next_result(&self) -> Value {
        serde_json::from_slice(&self.next_result_bytes()).unwrap()
    }

    /// Passes over the events of other jobs.
    #[track_caller]
    pub fn result_of(&self, job: &Value) -> Value {
        std::iter::repeat_with(|| self.next_result())
            .find(|event| event["subject"] == job["id"])
            .unwrap()
    }

    #[track_caller]
    pub fn run(&self, job: &Value) -> Value {
        self.publish(job);
        self.result_of(job)
    }

    /// A queue with this pool's events of one kind, or with `*` of all.
    pub fn subscribe(&self, kind: &str) -> String {
        self.amqp.private_queue(Some(&format!("{}.{kind}.#", self.name)), FieldTable::default())
    }

    #[track_caller]
    pub fn next_event(&self, subscription: &str) -> Value {
        serde_json::from_slice(&wait_for("an event", || self.amqp.take(subscription)).data).unwrap()
    }

    /// What `longshore status JOB_ID` says; `None` while it knows nothing of the job.
    pub fn status(&self, job: &Value) -> Option<Value> {
        let ran = self.command(&["status", "--json", job.text("/id")]).run();
        (ran.code == Some(0)).then(|| ran.json())
    }

    #[track_caller]
    pub fn wait_until_it_waits(&self, job: &Value, reason: &str) {
        wait_until(reason, || {
            self.status(job).is_some_and(|status| status["waiting_for"] == reason)
        });
    }

    #[track_caller]
    pub fn wait_until_nobody_consumes(&self) {
        wait_until("the worker's consumer to end", || {
            self.amqp.depth(&self.queue("jobs")).unwrap().1 == 0
        });
    }

    /// Stops the worker, and checks that it leaves no job behind, acknowledged or not.
    #[track_caller]
    pub fn assert_drained(&self, mut worker: Worker) {
        worker.stop();
        self.wait_until_nobody_consumes();
        assert_eq!(self.waiting("jobs"), 0);
    }

    #[track_caller]
    pub fn wait_for_a_postponed_job(&self) {
        wait_until("a postponed job", || self.amqp.depth(&self.delay_queues()[0]).unwrap().0 > 0);
    }

    pub fn parking_queue(&self) -> String {
        format!("{}.capacity", self.queue("delay"))
    }

    /// Sends a control message, and gives the queue that its answer will go to.
    pub fn send_control(&self, message: &Value) -> String {
        let inbox = self.amqp.private_queue(None, FieldTable::default());
        let properties = BasicProperties::default().with_reply_to(inbox.as_str().into());
        assert!(self.amqp.publish(
            &self.queue("control"),
            message.to_string().as_bytes(),
            properties
        ));
        inbox
    }

    #[track_caller]
    pub fn release(&self, job: &Value) -> Value {
        self.next_event(&self.send_control(&json!({"release": job["id"]})))
    }

    #[track_caller]
    pub fn renew(&self, job: &Value, ttl_secs: u64) -> Value {
        self.next_event(&self.send_control(&json!({"renew": job["id"], "ttl_secs": ttl_secs})))
    }

    pub fn delay_queues(&self) -> [String; 2] {
        ["1s", "5s"].map(|delay| format!("{}.{delay}", self.queue("delay")))
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let queues = ["jobs", "results", "dead", "control", "claim"].map(|kind| self.queue(kind));
        self.amqp.delete(&self.parking_queue());
        self.delay_queues().iter().chain(&queues).for_each(|queue| self.amqp.delete(queue));
        let volumes = Engine::default().volumes_of(&self.name);
        if !volumes.is_empty() {
            Engine::default().command(&["volume", "rm"]).args(volumes).run();
        }
    }
}
