//! Jobs from the command line: `SRC CONTAINER:DEST` or a file, with flags on top.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    time::Duration,
};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use longshore_messages::{
    Create, InvalidJob, Job, Metadata, Method, Network, OnFailure, Origin, SetupCommand, Symlinks,
    Timestamp, Transport, Unreadable,
};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{global_ignore::GlobalIgnore, source::OriginArgs, time_limit, ttl};
use crate::{cli::exit::CliError, printable};

const MAX_BATCH_BYTES: u64 = 64 << 20;

#[derive(clap::Args)]
pub struct JobArgs {
    /// What to load, and the absolute path that it gets in the container; one or more such pairs.
    /// SRC is a directory, a file, a git repository as URL#REF, or - for an archive on stdin.
    /// With --image or --snapshot, CONTAINER alone loads nothing
    #[arg(value_name = "SRC CONTAINER:DEST", required_unless_present = "job")]
    pairs: Vec<PathBuf>,
    /// Read a job, or several as JSON Lines, from a file; - is stdin. Flags override its fields
    #[arg(long, value_name = "FILE", conflicts_with = "pairs")]
    job: Option<PathBuf>,
    /// List what would be sent, and what left out and why; send nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Print the terminal event as JSON
    #[arg(long)]
    pub json: bool,
    /// Show no progress
    #[arg(short, long)]
    pub quiet: bool,
    #[command(flatten)]
    fields: FieldArgs,
    #[command(flatten)]
    origin: OriginArgs,
    #[command(flatten)]
    create: CreateArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Job fields")]
struct FieldArgs {
    /// The job's id [default: a new one]
    #[arg(long)]
    id: Option<String>,
    /// Who owns the files: uid, uid:gid, name or name:group [default: the container's user]
    #[arg(long)]
    owner: Option<String>,
    /// Leave out what matches, in gitignore syntax; repeatable
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
    /// Leave out what your git ignores; tracked files and .git still travel
    #[arg(long)]
    gitignore: bool,
    /// Delete what a directory's DEST held before, so that it equals the selection
    #[arg(long)]
    replace: bool,
    /// Give the new container a writable view of one shared copy of each directory
    #[arg(long, conflicts_with = "replace")]
    overlay: bool,
    /// Copy symlinks as links, or leave them out [default: preserve]
    #[arg(long, value_name = "ACTION", value_parser = choice::<Symlinks>(["preserve", "skip"]))]
    symlinks: Option<Symlinks>,
    /// What to do with entries that cannot be read [default: fail]
    #[arg(long, value_name = "ACTION", value_parser = choice::<Unreadable>(["fail", "skip"]))]
    unreadable: Option<Unreadable>,
    /// How the files get in [default: auto]
    #[arg(long, value_parser = choice::<Transport>(["auto", "direct", "archive", "exec", "guest"]))]
    transport: Option<Transport>,
    /// What becomes of the container [default: keep; remove with --image, or with --job if it opted in]
    #[arg(long, value_name = "ACTION", value_parser = choice::<OnFailure>(["keep", "remove"]))]
    on_failure: Option<OnFailure>,
    /// Fail if the import and its set-up take longer, such as 90 or 5m
    #[arg(long, value_name = "TIME", value_parser = time_limit)]
    timeout: Option<Duration>,
    /// Fail past this time (RFC 3339)
    #[arg(long, value_name = "TIME")]
    deadline: Option<Timestamp>,
    /// Start the container once it is filled [default with --image]
    #[arg(long, overrides_with = "no_start")]
    start: bool,
    /// Do not start the container
    #[arg(long)]
    no_start: bool,
    /// Start the container before it is filled
    #[arg(long, conflicts_with = "no_start")]
    start_first: bool,
    /// Run this in the new container once it is filled; repeatable. COMMAND is a line for `sh -c`,
    /// a JSON list of words, or an object such as {"command": ["pytest"], "check": false}
    #[arg(long, value_name = "COMMAND")]
    setup: Vec<String>,
    /// Have the pool remove the container this long after the verdict; not for `import`
    #[arg(long, value_name = "TIME", value_parser = ttl)]
    ttl: Option<Duration>,
    /// A JSON object that comes back in every event
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Metadata>(text))]
    metadata: Option<Metadata>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Creating the container")]
struct CreateArgs {
    /// Create CONTAINER from this image
    #[arg(long, group = "new")]
    image: Option<String>,
    /// Create it from this snapshot; not for `import`
    #[arg(long, value_name = "ID", group = "new")]
    snapshot: Option<String>,
    /// Take a snapshot of it, and remove it. Nothing runs if the pool has a snapshot from the same
    /// job. --ttl is then the snapshot's lease; not for `import`
    #[arg(long, requires = "new")]
    prepare: bool,
    /// With this profile of the operator's
    #[arg(long, value_name = "NAME", requires = "new")]
    profile: Option<String>,
    /// With this program in place of the image's entrypoint; "" clears that
    #[arg(long, value_name = "PROGRAM", requires = "new")]
    entrypoint: Option<String>,
    /// To run as this user
    #[arg(long, requires = "new")]
    user: Option<String>,
    /// With this working directory
    #[arg(long, value_name = "DIR", requires = "new")]
    workdir: Option<String>,
    /// With this variable; repeatable
    #[arg(long, value_name = "NAME=VALUE", requires = "new")]
    env: Vec<String>,
    /// With this label; repeatable
    #[arg(long, value_name = "KEY=VALUE", requires = "new")]
    label: Vec<String>,
    /// To run nothing of the image's, and stay up for `longshore exec`
    #[arg(long, requires = "new", conflicts_with_all = ["command", "entrypoint"])]
    idle: bool,
    /// With at most this much memory, such as 512m or 2GiB
    #[arg(long, value_name = "SIZE", requires = "new", value_parser = |text: &str| parse_size::Config::new().with_binary().parse_size(text))]
    memory: Option<u64>,
    /// With at most this many CPUs, such as 0.5
    #[arg(long, requires = "new")]
    cpus: Option<f64>,
    /// With at most this many processes and threads
    #[arg(long, requires = "new")]
    pids: Option<u32>,
    /// With no network
    #[arg(long, requires = "new", value_parser = choice::<Network>(["none"]))]
    network: Option<Network>,
    /// To run this command
    #[arg(last = true, value_name = "COMMAND", requires = "new")]
    command: Vec<String>,
}

/// Takes the words that the job's JSON has for `T`.
fn choice<T>(words: impl Into<PossibleValuesParser>) -> impl TypedValueParser<Value = T>
where
    T: DeserializeOwned + Clone + Send + Sync + 'static,
{
    words.into().try_map(|word| serde_json::from_value(word.into()))
}

impl JobArgs {
    /// At least one job, and all of them valid.
    pub fn jobs(&self) -> Result<Vec<Job>, CliError> {
        let jobs = match &self.job {
            Some(file) => Job::parse_all(&read_batch(file)?)?,
            None => self.plain_jobs()?,
        };
        self.origin.check_use(&jobs)?;
        if jobs.len() > 1 && self.fields.id.is_some() {
            return Err(CliError::usage(
                "--id would give every job of the batch one id, and each container has a job of its own; leave it out",
            ));
        }
        let mut global_ignore = GlobalIgnore::default();
        let finish = |job| {
            let mut job = self.fields.applied_to(job);
            for source in &mut job.sources {
                self.origin.apply_to(source);
                global_ignore.apply_to(source)?;
            }
            job.create = self.create.applied_to(job.create)?;
            if self.create.prepare {
                job.snapshot.get_or_insert_default();
            }
            if !self.fields.setup.is_empty() {
                job.setup = self
                    .fields
                    .setup
                    .iter()
                    .map(|text| setup_command(text))
                    .collect::<Result<_, _>>()?;
            }
            // The job goes through JSON, so that flags are checked and tidied as a message is.
            job.to_json()
                .and_then(|body| Job::parse(&body))
                .map_err(|invalid| self.explain(&invalid))
        };
        jobs.into_iter().map(finish).collect()
    }

    /// Whether the jobs' paths were typed as SRC. Those in a job file are the worker's.
    pub fn has_own_paths(&self) -> bool {
        self.job.is_none()
    }

    /// Names a field as the person typed it, who has written no JSON unless there is a job file.
    fn explain(&self, invalid: &InvalidJob) -> CliError {
        let Some(field) = invalid.field().filter(|_| self.job.is_none()) else {
            return invalid.clone().into();
        };
        let typed = match field.rsplit('.').next().unwrap_or(field) {
            _ if field.starts_with("setup") => format!("--{field}"),
            _ if field == "snapshot" => "--prepare".to_owned(),
            "path" | "url" => "SRC".to_owned(),
            "ref" => "REF".to_owned(),
            "dest" => "DEST".to_owned(),
            "container" => "CONTAINER".to_owned(),
            "command" => "COMMAND".to_owned(),
            "method" => "--overlay".to_owned(),
            "labels" => "--label".to_owned(),
            "sources" => "--exclude".to_owned(),
            other => format!("--{}", other.split('[').next().unwrap_or(other)),
        };
        let message = invalid.to_string().replacen(field, &typed, 1);
        CliError::Usage(
            message.replace("add `create`", "add --image").replace("`start`", "--no-start"),
        )
    }

    /// One job for each container, with its sources in the order given.
    fn plain_jobs(&self) -> Result<Vec<Job>, CliError> {
        if let ([name], true) = (&self.pairs[..], self.create.is_given()) {
            return Ok(vec![Job::new(uuid::Uuid::new_v4().to_string(), name.to_string_lossy())]);
        }
        let (pairs, []) = self.pairs.as_chunks::<2>() else {
            return Err(CliError::usage(
                "each SRC needs a CONTAINER:DEST after it, such as sandbox:/workspace",
            ));
        };
        if pairs.iter().filter(|[src, _]| src.as_os_str() == "-").count() > 1 {
            return Err(CliError::usage(
                "only one SRC can be `-`, since stdin can be read only once",
            ));
        }
        let mut jobs: Vec<Job> = Vec::new();
        for [src, target] in pairs {
            let split = target.to_str().and_then(|target| target.split_once(':'));
            let (container, dest) = split.ok_or_else(|| {
                CliError::Usage(format!(
                    "`{}` is not CONTAINER:DEST, such as sandbox:/workspace",
                    printable::path(target)
                ))
            })?;
            let source = self.origin.source(src, dest)?;
            match jobs.iter_mut().find(|job| job.container == container) {
                Some(job) => job.sources.push(source),
                None => {
                    let job = Job::new(uuid::Uuid::new_v4().to_string(), container).source(source);
                    // A typing error must not cost a person a container that they had before.
                    jobs.push(if self.create.is_given() { job } else { job.keep_on_failure() });
                }
            }
        }
        Ok(jobs)
    }
}

/// A shell's `{ a; }` and `[ -f x ]` are no JSON, so the three forms cannot be mistaken.
fn setup_command(text: &str) -> Result<SetupCommand, CliError> {
    // serde's own words are left out, since they may quote a secret.
    let malformed = |_| {
        CliError::usage(
            r#"--setup takes a shell's command line, a list such as ["make", "test"], or an object with `command` and any of `workdir`, `env`, `user`, `timeout_secs` and `check`"#,
        )
    };
    match serde_json::from_str(text) {
        Ok(list @ Value::Array(_)) => {
            serde_json::from_value::<Vec<String>>(list).map(SetupCommand::new).map_err(malformed)
        }
        Ok(object @ Value::Object(_)) => serde_json::from_value(object).map_err(malformed),
        Err(error) if text.starts_with("[\"") || text.starts_with("{\"") => Err(malformed(error)),
        _ => Ok(SetupCommand::new(["sh", "-c", text])),
    }
}

fn read_batch(file: &Path) -> Result<Vec<u8>, CliError> {
    let unreadable = |cause: &dyn std::fmt::Display| {
        CliError::Usage(format!("cannot read the job file {}: {cause}", printable::path(file)))
    };
    let reader: Box<dyn Read> = match file.to_str() {
        Some("-") => Box::new(io::stdin()),
        _ => Box::new(File::open(file).map_err(|error| unreadable(&error))?),
    };
    let mut bytes = Vec::new();
    reader.take(MAX_BATCH_BYTES + 1).read_to_end(&mut bytes).map_err(|error| unreadable(&error))?;
    if bytes.len() as u64 > MAX_BATCH_BYTES {
        return Err(unreadable(&"it is larger than 64 MiB; split the batch"));
    }
    Ok(bytes)
}

impl FieldArgs {
    fn applied_to(&self, job: Job) -> Job {
        let job = self.timeout.into_iter().fold(job, Job::timeout);
        let mut job = self.ttl.into_iter().fold(job, Job::ttl);
        job.start_first |= self.start_first;
        job.id = self.id.clone().unwrap_or(job.id);
        job.owner = self.owner.clone().or(job.owner);
        job.transport = self.transport.unwrap_or(job.transport);
        job.on_failure = self.on_failure.or(job.on_failure);
        job.deadline = self.deadline.or(job.deadline);
        job.metadata = self.metadata.clone().or(job.metadata);
        if self.start || self.no_start {
            job.start = Some(self.start);
        }
        for source in job.sources.iter_mut().filter(|source| source.method != Method::Mount) {
            let is_file = matches!(source.origin, Origin::File(_))
                || source.origin.path().is_some_and(|path| Path::new(path).is_file());
            if self.overlay && !is_file {
                source.method = Method::Overlay;
            }
            source.exclude.extend(self.exclude.iter().cloned());
            source.gitignore |= self.gitignore;
            source.replace |= self.replace && source.method == Method::Copy;
            source.symlinks = self.symlinks.unwrap_or(source.symlinks);
            source.unreadable = self.unreadable.unwrap_or(source.unreadable);
        }
        job
    }
}

impl CreateArgs {
    fn is_given(&self) -> bool {
        self.image.is_some() || self.snapshot.is_some()
    }

    fn applied_to(&self, own: Option<Create>) -> Result<Option<Create>, CliError> {
        if !self.is_given() {
            return Ok(own);
        }
        // Split here rather than by clap, whose error would quote what may be a secret.
        let pairs = |flag: &str, entries: &[String]| {
            let split = |entry: &String| {
                entry.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned()))
            };
            entries
                .iter()
                .map(split)
                .collect::<Option<Vec<_>>>()
                .ok_or_else(|| CliError::Usage(format!("{flag} takes NAME=VALUE")))
        };
        let mut create = own.unwrap_or_default();
        (create.image, create.snapshot) = (self.image.clone(), self.snapshot.clone());
        create.env.extend(pairs("--env", &self.env)?);
        create.labels.extend(pairs("--label", &self.label)?);
        create.profile = self.profile.clone().or(create.profile);
        if let Some(program) = &self.entrypoint {
            create.entrypoint =
                Some(if program.is_empty() { vec![] } else { vec![program.clone()] });
        }
        create.idle = self.idle.then_some(true).or(create.idle);
        create.memory = self.memory.or(create.memory);
        create.cpus = self.cpus.or(create.cpus);
        create.pids = self.pids.or(create.pids);
        create.network = self.network.or(create.network);
        create.user = self.user.clone().or(create.user);
        create.workdir = self.workdir.clone().or(create.workdir);
        create.command =
            Some(self.command.clone()).filter(|words| !words.is_empty()).or(create.command);
        Ok(Some(create))
    }
}
