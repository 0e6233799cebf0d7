//! The rules that a job's values must keep.

mod call;
mod origin;
mod upload;

use std::collections::{BTreeMap, HashSet};

use serde_json::Value;

pub(crate) use self::call::call;
use crate::{Create, InvalidJob, Job, Metadata, Method, Origin, SetupCommand, Source, text};

const MAX_SOURCES: usize = 256;
const MAX_SETUP_COMMANDS: usize = 32;
/// Ten years.
const MAX_TTL_SECONDS: u64 = 315_360_000;
/// This is the engine's own minimum.
const MIN_MEMORY_BYTES: u64 = 6 << 20;
const MIN_PROCESSES: u32 = 16;
const MAX_PATTERNS: usize = 10_000;
const MAX_PATH_BYTES: usize = 4095;
const MAX_METADATA_BYTES: usize = 16 << 10;
/// Leaves room for the event around it, within the 128 levels that JSON readers commonly take.
const MAX_METADATA_DEPTH: usize = 100;
/// The largest id that every engine takes.
const MAX_NUMERIC_ID: u32 = i32::MAX as u32;

type Checked = Result<(), InvalidJob>;

fn require(holds: bool, field: &str, problem: &str) -> Checked {
    if holds { Ok(()) } else { Err(InvalidJob::new(field, problem)) }
}

pub(crate) fn job(job: &Job) -> Checked {
    version(job.version.map(u64::from))?;
    id(&job.id)?;
    require(
        is_word(&job.container, 255, "_.-"),
        "container",
        "expected a container's name or id: up to 255 letters, digits, `_`, `.` and `-`, beginning with a letter or digit",
    )?;
    require(
        (usize::from(job.create.is_none() && job.snapshot.is_none())..=MAX_SOURCES)
            .contains(&job.sources.len()),
        "sources",
        "expected 1 to 256 sources; only a job with `create` or `snapshot` may have none",
    )?;
    patterns(job.sources.iter().map(|each| each.exclude.len() + each.global_ignore.len()).sum())?;
    let mut mount_points = HashSet::new();
    for (index, each) in job.sources.iter().enumerate() {
        let field = |name: &str| format!("sources[{index}].{name}");
        source(each, &field)?;
        if each.method != Method::Copy {
            let problem =
                "a mount or an overlay can only be added to a new container: add `create`, or copy";
            require(job.create.is_some(), &field("method"), problem)?;
            // Several files can go inside one directory.
            let inside = each.dest.ends_with('/').then_some(each.origin.path());
            let is_first = mount_points.insert((&each.dest, inside));
            require(is_first, &field("dest"), "two mounts have this dest")?;
        }
    }
    require(job.timeout_secs != Some(0), "timeout_secs", "expected at least 1")?;
    job.owner.iter().try_for_each(|owner| user("owner", owner))?;
    job.metadata.iter().try_for_each(metadata)?;
    job.ttl_secs.into_iter().try_for_each(|seconds| ttl("ttl_secs", seconds))?;
    let mut snapshot_ttl = job.snapshot.iter().filter_map(|request| request.ttl_secs);
    snapshot_ttl.try_for_each(|seconds| ttl("snapshot.ttl_secs", seconds))?;
    require(
        !job.prepares() || job.starts(),
        "snapshot",
        "needs a running container; leave `start` out",
    )?;
    require(
        job.starts() || !job.start_first,
        "start_first",
        "contradicts `\"start\": false`; leave one of them out",
    )?;
    job.create.iter().try_for_each(create)?;
    setup(job)
}

pub(crate) fn ttl(field: &str, seconds: u64) -> Checked {
    let problem = "expected whole seconds, from 1 to 315360000 (ten years)";
    require((1..=MAX_TTL_SECONDS).contains(&seconds), field, problem)
}

pub(crate) fn sha256(field: &str, digits: &str) -> Checked {
    let is_digest = digits.len() == 64 && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    require(is_digest, field, "expected 64 hexadecimal digits")
}

pub(crate) fn size(bytes: usize, limit: usize) -> Checked {
    require(
        bytes <= limit,
        "",
        "a job is at most 1 MiB; split it into several, or give large content by `url`",
    )
}

pub(crate) fn patterns(count: usize) -> Checked {
    let problem = "a job has at most 10,000 patterns in `exclude` and `global_ignore`; use wildcards, or `gitignore`";
    require(count <= MAX_PATTERNS, "sources", problem)
}

pub(crate) fn version(version: Option<u64>) -> Checked {
    let problem = "only version 1 is known here; upgrade Longshore, or write version 1";
    require(matches!(version, None | Some(1)), "version", problem)
}

pub(crate) fn id(id: &str) -> Checked {
    require(
        is_word(id, 128, "_.:-"),
        "id",
        "expected up to 128 letters, digits, `_`, `.`, `:` and `-`, beginning with a letter or digit",
    )
}

pub(crate) fn metadata(metadata: &Metadata) -> Checked {
    require(
        metadata.values().all(|value| nests_within(value, MAX_METADATA_DEPTH)),
        "metadata",
        "nested more than 100 levels deep",
    )?;
    require(
        text::to_json(metadata).len() <= MAX_METADATA_BYTES,
        "metadata",
        "larger than 16 KiB; store it elsewhere and send its key",
    )
}

fn nests_within(value: &Value, levels: usize) -> bool {
    let fits = |inner| levels > 0 && nests_within(inner, levels - 1);
    match value {
        Value::Array(items) => items.iter().all(fits),
        Value::Object(entries) => entries.values().all(fits),
        _ => true,
    }
}

fn source(source: &Source, field: &dyn Fn(&str) -> String) -> Checked {
    origin::origin(source, field)?;
    absolute_path(&field("dest"), &source.dest)?;
    let mut names = source.dest.split('/');
    require(
        names.clone().any(|name| !matches!(name, "" | ".")),
        &field("dest"),
        "cannot be `/`; name a directory below it",
    )?;
    require(
        names.all(|name| name != ".." && name.len() <= 255),
        &field("dest"),
        "cannot hold `..`, or a name of more than 255 bytes",
    )?;
    for (name, patterns) in [("exclude", &source.exclude), ("global_ignore", &source.global_ignore)]
    {
        for (index, pattern) in patterns.iter().enumerate() {
            require(
                pattern.len() <= MAX_PATH_BYTES && !pattern.contains(['\n', '\r', '\0']),
                &field(&format!("{name}[{index}]")),
                "expected one pattern on one line, of at most 4095 bytes",
            )?;
        }
    }
    let problem = "only applies with `gitignore`; set that, or use `exclude`";
    require(source.global_ignore.is_empty() || source.gitignore, &field("global_ignore"), problem)?;
    let problem = "only applies to a copy; a mount or an overlay hides what was at its dest";
    require(!source.replace || source.method == Method::Copy, &field("replace"), problem)?;
    match source.method {
        Method::Copy => {
            require(!source.writable, &field("writable"), "only applies to `\"method\": \"mount\"`")
        }
        Method::Overlay => {
            let problem = "only applies to `\"method\": \"mount\"`; an overlay is always writable";
            require(!source.writable, &field("writable"), problem)?;
            require(
                !matches!(source.origin, Origin::File(_)),
                &field("method"),
                "an overlay needs a directory; copy a file",
            )
        }
        Method::Mount => [
            ("exclude", source.exclude.is_empty()),
            ("gitignore", !source.gitignore),
            ("into_directory", !source.into_directory),
            ("symlinks", source.symlinks == Default::default()),
            ("unreadable", source.unreadable == Default::default()),
        ]
        .into_iter()
        .try_for_each(|(name, unset)| {
            require(unset, &field(name), "a mount shows the whole tree; to select from it, copy it")
        }),
    }
}

fn absolute_path(field: &str, path: &str) -> Checked {
    require(path.starts_with('/'), field, "expected an absolute path, beginning with `/`")?;
    require(path.len() <= MAX_PATH_BYTES, field, "longer than 4095 bytes")?;
    require(!path.contains('\0'), field, "holds a NUL character")
}

fn user(field: &str, user: &str) -> Checked {
    let usable = |part: &str| {
        if part.bytes().all(|byte| byte.is_ascii_digit()) {
            part.parse().is_ok_and(|id: u32| id <= MAX_NUMERIC_ID)
        } else {
            let forbidden = |c: char| c.is_control() || c.is_whitespace() || c == '/';
            part.len() <= 255 && !part.starts_with(['-', '+']) && !part.contains(forbidden)
        }
    };
    require(
        user.split(':').count() <= 2 && user.split(':').all(usable),
        field,
        "expected `uid`, `uid:gid`, `name` or `name:group`, with numbers up to 2147483647",
    )
}

fn create(create: &Create) -> Checked {
    require(
        create.image.is_some() != create.snapshot.is_some(),
        "create",
        "expected either `image` or `snapshot`",
    )?;
    require(
        create.image.iter().all(|image| {
            image.len() <= 512 && image.split('/').all(|part| is_word(part, 512, "_.-:@"))
        }),
        "create.image",
        "expected an image's name, such as `debian:12`",
    )?;
    create.snapshot.iter().try_for_each(|id| snapshot_id("create.snapshot", id))?;
    require(
        create.profile.iter().all(|name| is_word(name, 64, "_.-")),
        "create.profile",
        "expected a profile's name: up to 64 letters, digits, `_`, `.` and `-`",
    )?;
    let mut entrypoint = create.entrypoint.iter().filter(|words| !words.is_empty());
    entrypoint.try_for_each(|words| command("create.entrypoint", words))?;
    create.command.iter().try_for_each(|words| command("create.command", words))?;
    require(
        !create.is_idle()
            || (create.command.is_none() && create.entrypoint.iter().all(Vec::is_empty)),
        "create.idle",
        "an idle container runs no `command` and no `entrypoint`; leave those out, or start the program in `setup`",
    )?;
    require(
        create.memory.is_none_or(|bytes| (MIN_MEMORY_BYTES..=i64::MAX as u64).contains(&bytes)),
        "create.memory",
        r#"expected at least 6 MiB; a number counts bytes, so give a unit, as in "512MiB""#,
    )?;
    require(
        create.cpus.is_none_or(|cpus| (0.01..=1e6).contains(&cpus)),
        "create.cpus",
        "expected at least 0.01",
    )?;
    require(
        create.pids.is_none_or(|count| count >= MIN_PROCESSES),
        "create.pids",
        "expected at least 16, since starting a command takes several for a moment",
    )?;
    environment("create.env", &create.env)?;
    require(
        create.labels.keys().all(|key| !key.is_empty() && !key.starts_with("longshore.")),
        "create.labels",
        "a key is empty or begins with `longshore.`, which is kept for the workers",
    )?;
    create.user.iter().try_for_each(|name| user("create.user", name))?;
    create.workdir.iter().try_for_each(|path| absolute_path("create.workdir", path))
}

fn snapshot_id(field: &str, id: &str) -> Checked {
    require(is_word(id, 128, "_.-"), field, "expected a snapshot's id, as its verdict gives it")
}

fn setup(job: &Job) -> Checked {
    if job.setup.is_empty() {
        return Ok(());
    }
    let problem = "commands can only run in a new container; add `create`";
    require(job.create.is_some(), "setup", problem)?;
    require(job.starts(), "setup", "commands need a running container; leave `start` out")?;
    let problem = "expected at most 32 commands; join some in a script";
    require(job.setup.len() <= MAX_SETUP_COMMANDS, "setup", problem)?;
    job.setup.iter().enumerate().try_for_each(|(index, each)| setup_command(index, each))
}

fn setup_command(index: usize, setup: &SetupCommand) -> Checked {
    let field = |name: &str| format!("setup[{index}].{name}");
    command(&field("command"), &setup.command)?;
    environment(&field("env"), &setup.env)?;
    require(setup.timeout_secs != Some(0), &field("timeout_secs"), "expected at least 1")?;
    setup.user.iter().try_for_each(|name| user(&field("user"), name))?;
    setup.workdir.iter().try_for_each(|path| absolute_path(&field("workdir"), path))
}

fn command(field: &str, words: &[String]) -> Checked {
    let is_usable = !words.is_empty() && !words.concat().contains('\0');
    require(is_usable, field, "expected at least one word, and no NUL character")
}

fn environment(field: &str, variables: &BTreeMap<String, String>) -> Checked {
    require(
        variables.iter().all(|(name, value)| {
            !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0')
        }),
        field,
        "a name is empty or holds `=`, or an entry holds a NUL character",
    )
}

fn is_word(text: &str, max_bytes: usize, punctuation: &str) -> bool {
    text.len() <= max_bytes
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}
