//! A worker's settings. `doctor` takes them all; other commands take a part.

use std::{env, net::SocketAddr, path::PathBuf, time::Duration};

use clap::{builder::BoolishValueParser, value_parser};
use tracing::level_filters::LevelFilter;

use super::{BrokerArgs, duration, time_limit};
use crate::{
    grants::{Containers, Grants, RequiredLabel},
    lifecycle::Settings,
    sandbox::Profiles,
    telemetry::logs,
    tree::{Limits, Roots, UnusableRoot},
};

#[derive(clap::Args)]
pub struct WorkerArgs {
    /// Imports that run at once
    #[arg(long, env = "LONGSHORE_CONCURRENCY", value_name = "N", default_value_t = 8, value_parser = value_parser!(u16).range(1..=512))]
    pub concurrency: u16,
    #[command(flatten)]
    pub state: StateArgs,
    #[command(flatten)]
    pub listen: ListenArgs,
    /// For jobs without timeout_secs. Keep it under the broker's consumer timeout
    #[arg(long, env = "LONGSHORE_JOB_TIMEOUT", value_name = "TIME", default_value = "25m", value_parser = time_limit)]
    job_timeout: Duration,
    /// How long running jobs may go on after SIGTERM or SIGINT, before they are requeued
    #[arg(long, env = "LONGSHORE_SHUTDOWN_GRACE", value_name = "TIME", default_value = "30s", value_parser = duration)]
    pub shutdown_grace: Duration,
    /// The form of the logs, which go to stderr
    #[arg(long, env = "LONGSHORE_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub log_format: logs::Format,
    /// error, warn, info or debug
    #[arg(long, env = "LONGSHORE_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    pub log_level: LevelFilter,
    #[command(flatten)]
    pub import: ImportLimitArgs,

    /// A directory that jobs may read under; repeatable, and at least one is needed
    #[arg(
        long,
        env = "LONGSHORE_SOURCE_ROOT",
        value_name = "DIR",
        value_delimiter = ',',
        help_heading = "Grants"
    )]
    pub source_root: Vec<PathBuf>,
    /// The label by which a container opts in to being filled and removed
    #[arg(
        long,
        env = "LONGSHORE_REQUIRE_LABEL",
        value_name = "KEY[=VALUE]",
        default_value = "longshore.managed=true",
        help_heading = "Grants"
    )]
    require_label: RequiredLabel,
    /// Images that jobs may create containers of, where * matches anything; repeatable
    #[arg(
        long,
        env = "LONGSHORE_ALLOW_IMAGE",
        value_name = "PATTERN",
        value_delimiter = ',',
        help_heading = "Grants"
    )]
    allow_image: Vec<String>,
    /// Let jobs mount sources writable, and copy into bind mounts
    #[arg(long, env = "LONGSHORE_ALLOW_HOST_WRITES", value_parser = BoolishValueParser::new(), help_heading = "Grants")]
    allow_host_writes: bool,

    #[command(flatten)]
    pub broker: BrokerArgs,
}

/// What the worker and the `import` command have in common.
#[derive(clap::Args)]
pub struct ImportLimitArgs {
    /// The most files in one job
    #[arg(long, env = "LONGSHORE_MAX_FILES", value_name = "N", default_value_t = 10_000_000)]
    max_files: u64,
    /// The most bytes in one job
    #[arg(long, env = "LONGSHORE_MAX_BYTES", value_name = "SIZE", default_value = "100GiB", value_parser = size)]
    max_bytes: u64,
    /// Fail an upload that has not moved for this long
    #[arg(long, env = "LONGSHORE_STALL_TIMEOUT", value_name = "TIME", default_value = "60s", value_parser = time_limit)]
    stall_timeout: Duration,
    /// The most tars that unpack one large tree side by side [default: two for each core, up to 8]
    #[arg(long, env = "LONGSHORE_STREAMS", value_name = "N", value_parser = value_parser!(u8).range(1..=32))]
    streams: Option<u8>,
    /// The directory of profiles for created containers, each NAME.json
    #[arg(long, env = "LONGSHORE_PROFILES", value_name = "DIR")]
    profiles: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct StateArgs {
    /// Holds the ledger; must persist, and be the same for all workers of a pool
    /// [default: /var/lib/longshore for root, else ~/.local/state/longshore]
    #[arg(long, env = "LONGSHORE_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct ListenArgs {
    /// Where the worker serves /metrics, /healthz and /readyz
    #[arg(
        long = "listen",
        env = "LONGSHORE_LISTEN",
        value_name = "IP:PORT",
        default_value = "127.0.0.1:9464"
    )]
    pub address: SocketAddr,
}

fn default_streams() -> usize {
    // Each stream spends much of its time waiting on the engine's relay, so two fit on a core.
    (2 * std::thread::available_parallelism().map_or(1, usize::from)).min(8)
}

fn size(text: &str) -> Result<u64, &'static str> {
    parse_size::parse_size(text).map_err(|_| "expected bytes, or a size such as 500MB or 20GiB")
}

impl WorkerArgs {
    pub fn grants(&self) -> Result<Grants, UnusableRoot> {
        Ok(Grants {
            roots: Roots::new(&self.source_root)?,
            containers: Containers::Labelled(self.require_label.clone()),
            images: self.allow_image.clone(),
            host_writes: self.allow_host_writes,
        })
    }

    pub fn settings(&self) -> Result<Settings, UnusableRoot> {
        Ok(self.import.settings(self.broker.pool.as_str(), self.grants()?, self.job_timeout))
    }
}

impl ImportLimitArgs {
    pub fn profiles(&self) -> Profiles {
        Profiles(self.profiles.clone())
    }

    pub fn limits(&self) -> Limits {
        Limits { files: self.max_files, bytes: self.max_bytes }
    }

    pub fn settings(&self, pool: &str, grants: Grants, job_timeout: Duration) -> Settings {
        Settings {
            pool: pool.to_owned(),
            grants,
            profiles: self.profiles(),
            limits: self.limits(),
            streams: self.streams.map_or_else(default_streams, usize::from),
            job_timeout,
            stall_timeout: self.stall_timeout,
        }
    }
}

impl StateArgs {
    pub fn directory(&self) -> PathBuf {
        let own = || {
            let state_home =
                env::var_os("XDG_STATE_HOME").filter(|home| !home.is_empty()).map(PathBuf::from);
            state_home.or_else(|| Some(env::home_dir()?.join(".local/state")))
        };
        self.state_dir.clone().unwrap_or_else(|| {
            let parent = own().filter(|_| !rustix::process::geteuid().is_root());
            parent.unwrap_or_else(|| "/var/lib".into()).join("longshore")
        })
    }
}
