//! `longshore cache list|prune`

use std::io;

use indicatif::HumanBytes;
use longshore_messages::Timestamp;
use serde_json::{Value, json};

use crate::{
    cli::{
        args::{CacheArgs, StateArgs, size},
        exit::{CliError, CommandResult, Exit},
        output,
    },
    printable,
    source::cache::{Cache, Listed},
};

pub const EXAMPLES: &str = "\
Examples:
  longshore cache list
  longshore cache prune --keep 5GiB

Both are safe while workers run.";

const SHOWN_DIGITS: usize = 12;

#[derive(clap::Args)]
pub struct Args {
    action: Action,
    /// With `prune`, keep this much of what was used most recently
    #[arg(long, value_name = "SIZE", default_value = "0", value_parser = size)]
    keep: u64,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    state: StateArgs,
    #[command(flatten)]
    cache: CacheArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Action {
    /// Show the entries, the most recently used first
    List,
    /// Delete the entries that no job is using
    Prune,
}

pub fn run(args: &Args) -> CommandResult {
    let cache = args.cache.in_state_directory(&args.state);
    let done = match args.action {
        Action::List => list(&cache),
        Action::Prune => prune(&cache, args.keep),
    };
    let (json, text) = done.map_err(|error| {
        CliError::Unavailable(format!(
            "cannot use the cache in {}: {error}; run this as the workers' user, with their --state-dir or --cache-dir",
            printable::path(cache.directory())
        ))
    })?;
    output::either(args.json, &json, text).map(|()| Exit::Done)
}

fn list(cache: &Cache) -> io::Result<(Value, String)> {
    let (listed, mut entries, mut lines) = (cache.list()?, Vec::new(), Vec::new());
    for Listed { key, manifest, bytes, last_used } in listed.iter().rev() {
        let (kind, is_in_use) = (<&str>::from(manifest.kind), cache.is_in_use(key));
        let last_used = Timestamp::from(*last_used);
        entries.push(json!({
            "kind": kind,
            "source": manifest.source,
            "version": manifest.version,
            "bytes": bytes,
            "last_used": last_used,
            "in_use": is_in_use,
        }));
        let version: String =
            manifest.version.iter().flat_map(|id| id.chars()).take(SHOWN_DIGITS).collect();
        let (size, note) =
            (HumanBytes(*bytes).to_string(), if is_in_use { " (in use)" } else { "" });
        let source = &manifest.source;
        lines.push(printable::text(format!(
            "{last_used} {size:>11} {kind:10} {version:SHOWN_DIGITS$} {source}{note}"
        )));
    }
    if !lines.is_empty() {
        lines.insert(
            0,
            format!(
                "{:24} {:>11} {:10} {:SHOWN_DIGITS$} source",
                "last used", "size", "kind", "version"
            ),
        );
    }
    let directory = printable::path(cache.directory());
    lines.push(format!("{} in {directory}", amount(&listed)));
    Ok((
        json!({"directory": directory, "bytes": total(&listed), "entries": entries}),
        lines.join("\n"),
    ))
}

fn prune(cache: &Cache, keep: u64) -> io::Result<(Value, String)> {
    let (evicted, kept) = cache.prune(keep)?;
    let json = json!({"pruned": evicted.len(), "freed_bytes": total(&evicted), "kept": kept.len(), "kept_bytes": total(&kept)});
    Ok((json, format!("pruned {}; kept {}", amount(&evicted), amount(&kept))))
}

fn total(entries: &[Listed]) -> u64 {
    entries.iter().map(|entry| entry.bytes).sum()
}

fn amount(entries: &[Listed]) -> String {
    let noun = if entries.len() == 1 { "entry" } else { "entries" };
    format!("{} {noun}, {}", entries.len(), HumanBytes(total(entries)))
}
