//! The command line: what it takes (`args`), what it does (`commands`), and what it shows.

mod args;
mod commands;
mod exit;
mod meter;
mod output;
mod own_sources;
mod signals;
mod summary;
mod table;
mod temporary_cache;
mod terminal;

use std::process::ExitCode;

use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::{
    commands::Command,
    exit::{CliError, Exit},
};
use crate::printable;

const EXAMPLES: &str = "\
Examples:
  longshore import . sandbox:/workspace --gitignore     fill a container, with no broker
  longshore worker --source-root /srv/repos             take jobs from RabbitMQ
  longshore submit /srv/repos/app sandbox:/workspace    send a job and wait for its verdict
  longshore exec -it task-17 -- sh                      run a command in a job's sandbox
  longshore download task-17:/workspace/out ./out       copy files out of it
  longshore doctor --source-root /srv/repos             find out what is wrong

Exit status: 0 done, 1 the job or a check failed, 2 wrong usage or an invalid job,
3 no verdict could be had.";

/// Loads source trees into containers, with a verdict that can be trusted.
#[derive(Parser)]
#[command(name = "longshore", version, after_help = EXAMPLES, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

/// Runs the `longshore` command with this process's arguments.
pub fn run() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return report_usage(&error).into(),
    };
    #[allow(deprecated, reason = "ring is what bollard brings, and one provider must be chosen")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    allow_many_open_files();
    let outcome =
        tokio::runtime::Runtime::new().map_err(CliError::unavailable).and_then(|runtime| {
            let outcome = runtime.block_on(cli.command.run());
            // Left to the end of the process. Shutting it down would wait for a read from a hung file
            // system, and make lapin's thread panic if that is just connecting.
            std::mem::forget(runtime);
            outcome
        });
    outcome.unwrap_or_else(CliError::report).into()
}

fn report_usage(error: &clap::Error) -> Exit {
    // clap quotes a misplaced argument, which may be a URL with its password.
    let rendered = error.to_string();
    let arguments = std::env::args_os().map(|argument| argument.to_string_lossy().into_owned());
    let urls = arguments.filter(|argument| argument.contains("://") && argument.contains('@'));
    let shown = urls.fold(rendered.clone(), |text, url| text.replace(&url, "<URL>"));
    match printable::without_url_secrets(&shown) {
        shown if shown != rendered && error.use_stderr() => output::note(shown.trim_end()),
        _ => drop(error.print()),
    }
    if error.use_stderr() { Exit::Usage } else { Exit::Done }
}

/// A walk holds descriptors for every level of its tree, and the usual soft limit is 1024.
fn allow_many_open_files() {
    let limit = getrlimit(Resource::Nofile);
    let _ =
        setrlimit(Resource::Nofile, Rlimit { current: limit.maximum.or(Some(10_240)), ..limit });
}
