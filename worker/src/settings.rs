//! All that the core is told by whoever starts it.

use std::{path::PathBuf, time::Duration};

use crate::{
    grants::Grants,
    sandbox::{Profiles, Terms},
    source::{
        cache::Cache,
        origin::{Authority, Credentials, Origins},
        tree::Limits,
    },
};

/// For `import` and `local`, this stands in events and labels where a worker's pool would.
pub const IMPORT_POOL: &str = "local";

#[derive(Clone)]
pub struct Settings {
    /// The name in events, and in the labels of created containers.
    pub pool: String,
    pub rules: Rules,
    pub grants: Grants,
    pub authority: Authority,
    /// Whether it stays after a verdict, so that its sandboxes can be called.
    pub takes_calls: bool,
    pub credentials: Credentials,
    pub cache: Cache,
    pub profiles: Profiles,
    pub limits: Limits,
    /// The most threads or exec streams for one large tree.
    pub streams: usize,
    /// Where attempts list what they write, for the next one. `None` if jobs get only one.
    pub lists: Option<PathBuf>,
}

/// The settings of the control path.
#[derive(Clone, Copy)]
pub struct Rules {
    /// How many jobs run at once.
    pub slots: u16,
    /// A job that gets only one attempt does not wait out an outage either.
    pub max_attempts: u32,
    /// The time limit for a job that names none.
    pub job_timeout: Duration,
    pub stall_timeout: Duration,
    /// How long a job gives a `create` job for its container to show up. Two jobs that are published
    /// together may reach different workers, in either order.
    pub creator_grace: Duration,
    pub terms: Terms,
    /// How long a lease outlasts its end while producers cannot reach the pool.
    pub lease_grace: Duration,
    /// The most containers of its own that the pool may have.
    pub max_sandboxes: Option<u32>,
    /// The most that its snapshots may take. The bases that no container uses get what those leave.
    pub snapshot_bytes: u64,
    /// How long running jobs go on after a shutdown has begun.
    pub shutdown_grace: Duration,
}

impl Rules {
    /// For a process that ends with its job's verdict.
    pub fn for_one_job(stall_timeout: Duration) -> Self {
        Self {
            slots: 1,
            max_attempts: 1,
            job_timeout: Duration::MAX,
            stall_timeout,
            creator_grace: Duration::ZERO,
            terms: Terms::default(),
            lease_grace: Duration::ZERO,
            max_sandboxes: None,
            snapshot_bytes: u64::MAX,
            shutdown_grace: Duration::ZERO,
        }
    }
}

impl Settings {
    /// The grants and the rules for sandboxes, which all workers of a pool should agree on.
    pub fn as_flags(&self) -> String {
        let seconds = |ttl: Option<Duration>| ttl.map(|ttl| ttl.as_secs());
        let rules = [
            ("default-ttl", seconds(self.rules.terms.default_ttl)),
            ("max-ttl", seconds(self.rules.terms.max_ttl)),
            ("max-sandboxes", self.rules.max_sandboxes.map(u64::from)),
        ];
        let flags =
            rules.iter().filter_map(|(flag, value)| Some(format!(" --{flag} {}", (*value)?)));
        self.grants.to_string() + &flags.collect::<String>()
    }

    pub fn origins(&self) -> Origins {
        Origins::new(
            self.grants.clone(),
            self.authority,
            self.credentials.clone(),
            self.cache.clone(),
        )
    }
}
