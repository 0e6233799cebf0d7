//! What the tests share. They know Longshore only as a user does: by its binary, its messages
//! and its files. `scripts/test` starts the broker and builds the images that they need.

mod amqp;
mod command;
mod engine;
mod guest;
mod listing;
mod pool;
mod proxy;
mod services;
mod tree;
mod web;
mod worker;

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime},
};

pub use amqp::Amqp;
pub use command::{
    Ran, Run, Running, binary, import, import_job, is_root, longshore, longshore_at_full_privilege,
    wrapped,
};
pub use engine::{BARE, BUSYBOX, Engine, GNU, Sandbox};
pub use guest::GuestVolume;
pub use listing::{Entry, Kind, Listing};
pub use pool::Pool;
pub use proxy::{Fault, Proxy, UPLOAD};
pub use serde_json::{Value, json};
pub use services::{Certificates, PrivateBroker, PrivateEngine, Registry, SshServer, free_port};
pub use tree::Tree;
pub use web::{Answer, Settings, WebServer};
pub use worker::{Worker, http_get};

/// Generous, since it only ever ends a test that has failed.
const DEADLINE: Duration = Duration::from_secs(90);

#[track_caller]
pub fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        let looked_at = Instant::now();
        if let Some(found) = look() {
            return found;
        }
        assert!(began.elapsed() < DEADLINE, "gave up waiting for {what}");
        // A look that starts a program would otherwise take half a core from the other tests.
        let pause = (3 * looked_at.elapsed()).min(Duration::from_millis(250));
        std::thread::sleep(pause.max(Duration::from_millis(25)));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

pub fn unique(prefix: &str) -> String {
    format!("{prefix}-{}", &uuid::Uuid::new_v4().simple().to_string()[..12])
}

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().to_owned()
}

/// A job that copies one source.
pub fn job(container: &str, path: impl AsRef<Path>, dest: &str) -> Value {
    json!({"id": unique("job"), "container": container, "sources": [{"path": path.as_ref(), "dest": dest}]})
}

/// A job with one source of another origin than `path`.
pub fn job_from(container: &str, origin: &str, fields: Value, dest: &str) -> Value {
    json!({"id": unique("job"), "container": container, "sources": [{origin: fields, "dest": dest}]})
}

/// A job that creates a container, with one small file in it.
pub fn creating(sandbox: &Sandbox) -> Value {
    job_from(&sandbox.name, "file", json!({"text": "hello\n"}), "/hello")
        .with("create", json!({"image": BUSYBOX}))
}

/// A set-up command.
pub fn shell(script: &str) -> Value {
    json!({"command": ["sh", "-c", script]})
}

pub fn base64(bytes: impl AsRef<[u8]>) -> String {
    base64::Engine::encode(&base64::engine::general_purpose::STANDARD, bytes)
}

pub trait Json: Sized {
    /// Sets a field of the job.
    fn with(self, field: &str, value: impl Into<Value>) -> Self;
    /// Sets a field of the job's first source.
    fn with_source(self, field: &str, value: impl Into<Value>) -> Self;
    fn text(&self, pointer: &str) -> &str;
    /// The event's kind.
    fn kind(&self) -> &str;
    fn warning_codes(&self) -> Vec<&str>;
    /// Gives the first source's report.
    fn assert_succeeded(&self) -> &Value;
    fn assert_failed(&self, code: &str, compensation: &str);
    fn assert_released(&self, reason: &str, compensation: &str);
    fn time(&self, pointer: &str) -> SystemTime;
}

impl Json for Value {
    fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self[field] = value.into();
        self
    }

    fn with_source(mut self, field: &str, value: impl Into<Value>) -> Self {
        self["sources"][0][field] = value.into();
        self
    }

    #[track_caller]
    fn text(&self, pointer: &str) -> &str {
        let Some(text) = self.pointer(pointer).and_then(Value::as_str) else {
            panic!("no {pointer} in {self}")
        };
        text
    }

    fn kind(&self) -> &str {
        self.text("/type").strip_prefix("longshore.import.").unwrap()
    }

    fn warning_codes(&self) -> Vec<&str> {
        self["data"]["warnings"]
            .as_array()
            .unwrap()
            .iter()
            .map(|warning| warning.text("/code"))
            .collect()
    }

    #[track_caller]
    fn assert_succeeded(&self) -> &Value {
        assert_eq!(self.kind(), "succeeded", "{self}");
        &self["data"]["sources"][0]
    }

    #[track_caller]
    fn assert_failed(&self, code: &str, compensation: &str) {
        assert_eq!(self.kind(), "failed", "{self}");
        let found = (self.text("/data/error/code"), self.text("/data/compensation"));
        assert_eq!(found, (code, compensation), "{self}");
    }

    #[track_caller]
    fn assert_released(&self, reason: &str, compensation: &str) {
        assert_eq!(self.kind(), "released", "{self}");
        let found = (self.text("/data/reason"), self.text("/data/compensation"));
        assert_eq!(found, (reason, compensation), "{self}");
    }

    #[track_caller]
    fn time(&self, pointer: &str) -> SystemTime {
        humantime::parse_rfc3339(self.text(pointer)).unwrap()
    }
}
