//! A worker's settings. `doctor` takes them all; other commands take a part.

use std::{
    env,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use clap::{
    builder::{BoolishValueParser, OsStringValueParser, TypedValueParser},
    value_parser,
};
use tracing::level_filters::LevelFilter;

use super::{BrokerArgs, duration, time_limit, ttl};
use crate::{
    grants::{Containers, Grants, RequiredLabel, Urls},
    sandbox::{Profiles, Terms},
    settings::{IMPORT_POOL, Rules, Settings},
    source::{
        cache::Cache,
        origin::{Authority, Credentials},
        tree::{Limits, Roots, UnusableRoot},
        url::UrlPrefix,
    },
    telemetry::logs,
};

const MAX_ATTEMPTS: u32 = 5;
/// A program's jobs are cancelled when it ends, and get this long to notice.
const LOCAL_SHUTDOWN_GRACE: Duration = Duration::from_secs(2);
const CREATOR_GRACE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct WorkerArgs {
    #[command(flatten)]
    pace: PaceArgs,
    #[command(flatten)]
    pub state: StateArgs,
    #[command(flatten)]
    pub listen: ListenArgs,
    /// How long running jobs may go on after SIGTERM or SIGINT, before they are requeued
    #[arg(long, env = "LONGSHORE_SHUTDOWN_GRACE", value_name = "TIME", default_value = "30s", value_parser = duration)]
    shutdown_grace: Duration,
    /// The form of the logs, which go to stderr
    #[arg(long, env = "LONGSHORE_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub log_format: logs::Format,
    /// error, warn, info or debug
    #[arg(long, env = "LONGSHORE_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    pub log_level: LevelFilter,
    #[command(flatten)]
    pub import: ImportLimitArgs,
    #[command(flatten)]
    cache: CacheArgs,

    /// A directory that jobs may read under; repeatable
    #[arg(
        long,
        env = "LONGSHORE_SOURCE_ROOT",
        value_name = "DIR",
        value_delimiter = ',',
        value_parser = path_or_empty(),
        help_heading = "Grants"
    )]
    source_root: Vec<PathBuf>,
    /// URLs that jobs may fetch from, such as https://git.example/acme; repeatable
    #[arg(
        long,
        env = "LONGSHORE_ALLOW_URL",
        value_name = "PREFIX",
        value_delimiter = ',',
        value_parser = unless_empty(str::parse::<UrlPrefix>),
        hide_env_values = true,
        help_heading = "Grants"
    )]
    allow_url: Vec<Setting<UrlPrefix>>,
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
    /// Let the worker write into running containers from the host, which is the fastest way
    #[arg(long, env = "LONGSHORE_ALLOW_DIRECT", value_parser = BoolishValueParser::new(), help_heading = "Grants")]
    allow_direct: bool,

    /// The lease of a container that the pool creates, if its job gives none [default: --max-ttl]
    #[arg(long, env = "LONGSHORE_DEFAULT_TTL", value_name = "TIME", value_parser = unless_empty(ttl), help_heading = "Sandboxes")]
    default_ttl: Option<Setting<Duration>>,
    /// The longest lease, and renewal, of a container that the pool creates [default: no limit]
    #[arg(long, env = "LONGSHORE_MAX_TTL", value_name = "TIME", value_parser = unless_empty(ttl), help_heading = "Sandboxes")]
    max_ttl: Option<Setting<Duration>>,
    /// `create` jobs wait while the pool has this many containers of its own [default: no limit]
    #[arg(long, env = "LONGSHORE_MAX_SANDBOXES", value_name = "N", value_parser = unless_empty(positive), help_heading = "Sandboxes")]
    max_sandboxes: Option<Setting<u32>>,
    /// How long a lease outlasts its end while the broker is away, and no renewal can arrive
    #[arg(long, env = "LONGSHORE_LEASE_GRACE", value_name = "TIME", default_value = "30s", value_parser = duration, help_heading = "Sandboxes")]
    lease_grace: Duration,

    #[command(flatten)]
    pub broker: BrokerArgs,
}

#[derive(clap::Args)]
struct PaceArgs {
    /// Imports that run at once
    #[arg(long, env = "LONGSHORE_CONCURRENCY", value_name = "N", default_value_t = 8, value_parser = value_parser!(u16).range(1..=512))]
    concurrency: u16,
    /// For jobs without timeout_secs. Keep it under the broker's consumer timeout
    #[arg(long, env = "LONGSHORE_JOB_TIMEOUT", value_name = "TIME", default_value = "25m", value_parser = time_limit)]
    job_timeout: Duration,
}

#[derive(clap::Args)]
pub struct LocalArgs {
    /// Names the program. Given again after a crash, it carries on with the same sandboxes [default: a new one]
    #[arg(long, value_name = "UUID")]
    pub program: Option<uuid::Uuid>,
    /// `create` jobs wait while the program has this many containers [default: no limit]
    #[arg(long, value_name = "N", value_parser = positive)]
    max_sandboxes: Option<u32>,
    /// error, warn, info or debug
    #[arg(long, env = "LONGSHORE_LOG_LEVEL", value_name = "LEVEL", default_value = "error")]
    pub log_level: LevelFilter,
    #[command(flatten)]
    pace: PaceArgs,
    #[command(flatten)]
    pub state: StateArgs,
    #[command(flatten)]
    import: ImportLimitArgs,
    #[command(flatten)]
    cache: CacheArgs,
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
    /// Give up on an upload or a download that has not moved for this long
    #[arg(long, env = "LONGSHORE_STALL_TIMEOUT", value_name = "TIME", default_value = "60s", value_parser = time_limit)]
    stall_timeout: Duration,
    /// The most threads or tars that write one large tree side by side [default: two for each core, up to 8]
    #[arg(long, env = "LONGSHORE_STREAMS", value_name = "N", value_parser = value_parser!(u8).range(1..=32))]
    streams: Option<u8>,
    /// The most disk for snapshots. Overlays' unused bases get the rest, and the least recently used go
    #[arg(long, env = "LONGSHORE_SNAPSHOT_SIZE", value_name = "SIZE", default_value = "50GiB", value_parser = size)]
    snapshot_size: u64,
    /// The directory of profiles for created containers, each NAME.json
    #[arg(long, env = "LONGSHORE_PROFILES", value_name = "DIR")]
    profiles: Option<PathBuf>,
    /// A JSON file of logins for git servers and URLs, by URL prefix
    #[arg(long, env = "LONGSHORE_CREDENTIALS", value_name = "FILE", value_parser = path_or_empty())]
    credentials: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct StateArgs {
    /// Holds the ledger; must persist, and be the same for all workers of a pool
    /// [default: /var/lib/longshore for root, else ~/.local/state/longshore]
    #[arg(long, env = "LONGSHORE_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct CacheArgs {
    /// Holds fetched repositories, archives and files [default: `cache` in the state directory;
    /// for `import`, a temporary one]
    #[arg(long, env = "LONGSHORE_CACHE_DIR", value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// Past this size, the least recently used entries of the cache are deleted
    #[arg(long, env = "LONGSHORE_CACHE_SIZE", value_name = "SIZE", default_value = "20GiB", value_parser = size)]
    cache_size: u64,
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

/// An empty value counts as none, since that is what Compose passes on for a variable that is not set.
fn path_or_empty() -> impl TypedValueParser<Value = PathBuf> {
    OsStringValueParser::new().map(PathBuf::from)
}

/// It is `None` for an empty value.
type Setting<T> = Option<T>;

fn unless_empty<T>(
    parse: fn(&str) -> Result<T, &'static str>,
) -> impl Fn(&str) -> Result<Setting<T>, &'static str> + Clone {
    move |text| Some(text.trim()).filter(|text| !text.is_empty()).map(parse).transpose()
}

fn positive(text: &str) -> Result<u32, &'static str> {
    text.parse()
        .ok()
        .filter(|number| *number > 0)
        .ok_or("expected a number above 0; for no limit, leave it out")
}

pub fn size(text: &str) -> Result<u64, &'static str> {
    parse_size::parse_size(text).map_err(|_| "expected bytes, or a size such as 500MB or 20GiB")
}

impl WorkerArgs {
    pub fn grants(&self) -> Result<Grants, UnusableRoot> {
        Ok(Grants {
            roots: Roots::new(&self.source_roots())?,
            urls: Urls::Under(self.allow_url.iter().flatten().cloned().collect()),
            containers: Containers::Labelled(self.require_label.clone()),
            images: self.allow_image.clone(),
            host_writes: self.allow_host_writes,
            direct: self.allow_direct,
        })
    }

    pub fn settings(&self) -> Result<Settings, UnusableRoot> {
        let creates = self.allow_image.iter().any(|pattern| !pattern.is_empty());
        let rules = Rules {
            creator_grace: if creates { CREATOR_GRACE } else { Duration::ZERO },
            terms: self.terms(),
            lease_grace: self.lease_grace,
            max_sandboxes: self.max_sandboxes.flatten(),
            shutdown_grace: self.shutdown_grace,
            ..self.pace.rules(&self.import)
        };
        let pool = self.broker.pool.to_string();
        Ok(Settings {
            lists: Some(self.state.directory().join("written").join(&pool)),
            pool,
            rules,
            grants: self.grants()?,
            authority: Authority::Operator,
            takes_calls: true,
            ..self.import.callers_settings(self.cache())
        })
    }

    fn terms(&self) -> Terms {
        Terms { default_ttl: self.default_ttl.flatten(), max_ttl: self.max_ttl.flatten() }
    }

    pub fn check_terms(&self) -> Result<(), &'static str> {
        match self.terms() {
            Terms { default_ttl: Some(default), max_ttl: Some(max) } if default > max => {
                Err("--default-ttl is longer than --max-ttl; lower the one or raise the other")
            }
            _ => Ok(()),
        }
    }

    pub fn source_roots(&self) -> Vec<PathBuf> {
        self.source_root.iter().filter(|root| !root.as_os_str().is_empty()).cloned().collect()
    }

    pub fn cache(&self) -> Cache {
        self.cache.in_state_directory(&self.state)
    }
}

impl PaceArgs {
    fn rules(&self, import: &ImportLimitArgs) -> Rules {
        Rules {
            slots: self.concurrency,
            max_attempts: MAX_ATTEMPTS,
            job_timeout: self.job_timeout,
            ..import.rules()
        }
    }
}

impl LocalArgs {
    /// The cache lies in `shared`, and the rest in `state_dir`.
    pub fn settings(&self, shared: &Path, state_dir: &Path) -> Settings {
        let rules = Rules {
            creator_grace: CREATOR_GRACE,
            max_sandboxes: self.max_sandboxes,
            shutdown_grace: LOCAL_SHUTDOWN_GRACE,
            ..self.pace.rules(&self.import)
        };
        Settings {
            rules,
            takes_calls: true,
            lists: Some(state_dir.join("written")),
            ..self.import.callers_settings(self.cache.or_in(&shared.join("cache")))
        }
    }
}

impl CacheArgs {
    pub fn in_state_directory(&self, state: &StateArgs) -> Cache {
        self.or_in(&state.directory().join("cache"))
    }

    /// The cache in `--cache-dir`, or else in `default`.
    pub fn or_in(&self, default: &Path) -> Cache {
        Cache::new(self.cache_dir.as_deref().unwrap_or(default), self.cache_size)
    }
}

impl ImportLimitArgs {
    pub fn profiles(&self) -> Profiles {
        Profiles(self.profiles.clone())
    }

    pub fn credentials(&self) -> Credentials {
        Credentials(self.credentials.clone().filter(|file| !file.as_os_str().is_empty()))
    }

    fn limits(&self) -> Limits {
        Limits { files: self.max_files, bytes: self.max_bytes }
    }

    pub fn rules(&self) -> Rules {
        Rules { snapshot_bytes: self.snapshot_size, ..Rules::for_one_job(self.stall_timeout) }
    }

    fn streams(&self) -> usize {
        self.streams.map_or_else(default_streams, usize::from)
    }

    /// The settings of `import`, which acts on its caller's own authority.
    pub fn callers_settings(&self, cache: Cache) -> Settings {
        Settings {
            pool: IMPORT_POOL.to_owned(),
            grants: Grants::unrestricted(),
            authority: Authority::Caller,
            takes_calls: false,
            credentials: self.credentials(),
            cache,
            profiles: self.profiles(),
            limits: self.limits(),
            streams: self.streams(),
            rules: self.rules(),
            lists: None,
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
