//! `longshore exec` and `longshore logs`

use std::{convert::Infallible, time::Duration};

use longshore_messages::{Call, CallErrorCode, CallKind, CommandEnd, Program, Start, Stream};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    signal::unix::{SignalKind, signal},
    time::timeout,
};

use crate::{
    call::{Caller, RemoteCommand},
    cli::{
        args::{BrokerArgs, time_limit},
        exit::{CliError, CommandResult, Exit},
        output,
        terminal::{self, RawMode},
    },
    printable,
    serve::broker::Calling,
};

pub const EXAMPLES: &str = "\
Examples:
  longshore exec task-17 -- pytest -x
  longshore exec -it task-17 -- sh
  longshore exec -i --container box-17 -- patch -p1 < fix.patch

Exit status: the command's own; 125 if there is none, 126 if it cannot be run, 127 if it is missing.";

/// As with `docker run`, this is the status for a failure that is not the command's.
const OWN_FAILURE: u8 = 125;
const NOT_RUNNABLE: u8 = 126;
const SIGINT: u8 = 2;
const SIGKILL: u8 = 9;
const SIGPIPE: u8 = 13;
const SIGTERM: u8 = 15;
/// How long this stays to see a command killed, when it has to end itself.
const KILL_TIME: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(
    override_usage = "longshore exec [OPTIONS] <JOB_ID | --container NAME> [--] <COMMAND>..."
)]
pub struct Args {
    /// The sandbox's job
    #[arg(value_name = "JOB_ID")]
    first_word: String,
    /// The program and its arguments
    #[arg(trailing_var_arg = true, required_unless_present = "container")]
    command: Vec<String>,
    /// The sandbox's container, in place of its job
    #[arg(long, value_name = "NAME")]
    container: Option<String>,
    /// Pass standard input on
    #[arg(short, long)]
    interactive: bool,
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    /// Run as this user: uid, uid:gid, name or name:group [default: the container's]
    #[arg(short, long)]
    user: Option<String>,
    /// Run in this directory [default: the container's]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<String>,
    /// Add this variable; NAME alone passes yours on; repeatable
    #[arg(short, long, value_name = "NAME=VALUE")]
    env: Vec<String>,
    /// Kill the command and all that it has started after this long, such as 90 or 5m
    #[arg(long, value_name = "TIME", value_parser = time_limit)]
    timeout: Option<Duration>,
    #[command(flatten)]
    broker: BrokerArgs,
}

#[derive(clap::Args)]
pub struct LogsArgs {
    /// The sandbox's job
    #[arg(required_unless_present = "container", conflicts_with = "container")]
    job_id: Option<String>,
    /// The sandbox's container, in place of its job
    #[arg(long, value_name = "NAME")]
    container: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    broker: BrokerArgs,
}

pub async fn logs(args: LogsArgs) -> CommandResult {
    let mut call = Call::new(CallKind::Logs);
    (call.job_id, call.container) = (args.job_id, args.container);
    let answer = args.broker.ask(&call).await?;
    if args.json {
        let logs =
            json!({"logs": String::from_utf8_lossy(&answer.data), "truncated": answer.truncated});
        return output::either(true, &logs, "").map(|()| Exit::Done);
    } else if answer.truncated {
        output::note("warning: this is only the end of the log");
    }
    for line in answer.data.split_inclusive(|byte| *byte == b'\n') {
        let cells =
            Vec::from_iter(line.trim_ascii_end().split(|byte| *byte == b'\t').map(printable::text));
        output::line(cells.join("\t"))?;
    }
    Ok(Exit::Done)
}

pub async fn run(args: Args) -> CommandResult {
    let running = async {
        let caller = args.broker.caller().await?;
        let status = execute(&caller, &args).await;
        caller.0.close().await;
        status
    };
    Ok(Exit::With(running.await.unwrap_or_else(|error| {
        error.report();
        OWN_FAILURE
    })))
}

async fn execute(caller: &Caller<Calling>, args: &Args) -> Result<u8, CliError> {
    let (mut whom, mut words) = (Call::default(), args.command.clone());
    (whom.container, whom.user) = (args.container.clone(), args.user.clone());
    match args.container {
        Some(_) => words.insert(0, args.first_word.clone()),
        None => whom.job_id = Some(args.first_word.clone()),
    }
    let mut start = Start::new(Program::Argv(words));
    start.cwd.clone_from(&args.workdir);
    start.timeout_ms = args.timeout.map(|limit| limit.as_millis().try_into().unwrap_or(u64::MAX));
    start.terminal = args.tty.then(terminal::size);
    start.env.extend(args.env.iter().filter_map(|entry| match entry.split_once('=') {
        Some((name, value)) => Some((name.to_owned(), value.to_owned())),
        None => Some((entry.clone(), std::env::var(entry).ok()?)),
    }));
    // Until the guest is found, Ctrl-C ends this as it would any program.
    whom.guest = match caller.ask(&whom).await {
        Err(error) if error.code == CallErrorCode::NoSuchUser => {
            CliError::from(error).report();
            return Ok(NOT_RUNNABLE);
        }
        greeted => greeted?.guest,
    };
    let signals = Signals::listen().map_err(CliError::unavailable)?;
    let command = caller.start(&whom, uuid::Uuid::new_v4().to_string(), start).await?;
    let raw_mode = (args.tty && args.interactive).then(RawMode::enter);
    let ended = tokio::select! {
        ended = show_output(&command) => ended?,
        signal = signals.pass_on(&command, args.tty) => Err(signal),
        Err(error) = pass_input(&command, args) => {
            let _ = timeout(KILL_TIME, command.signal(SIGKILL)).await;
            return Err(error);
        }
    };
    drop(raw_mode);
    match ended {
        Ok(CommandEnd { timed_out: true, .. }) => {
            output::note("the command was killed at its --timeout")
        }
        Ok(CommandEnd { out_of_memory: true, .. }) => {
            output::note("the container ran out of memory")
        }
        Ok(_) => {}
        Err(_) => drop(timeout(KILL_TIME, command.signal(SIGKILL)).await),
    }
    Ok(ended.map_or_else(|signal| 128 + signal, |end| end.exit_code))
}

/// Gives SIGPIPE if the output's reader has gone.
async fn show_output(
    command: &RemoteCommand<'_, Calling>,
) -> Result<Result<CommandEnd, u8>, CliError> {
    let (mut stdout, mut stderr) = (tokio::io::stdout(), tokio::io::stderr());
    loop {
        let answer = command.read().await?;
        for (stream, bytes) in answer.pieces() {
            let written = match stream {
                Stream::Stdout => stdout.write_all(bytes).await.and(stdout.flush().await),
                Stream::Stderr => stderr.write_all(bytes).await.and(stderr.flush().await),
            };
            if written.is_err() {
                return Ok(Err(SIGPIPE));
            }
        }
        if let Some(end) = answer.end {
            return Ok(Ok(end));
        }
    }
}

async fn pass_input(command: &RemoteCommand<'_, Calling>, args: &Args) -> Result<(), CliError> {
    let (mut stdin, mut buffer) = (tokio::io::stdin(), vec![0; Call::MAX_DATA_BYTES]);
    let unreadable = |error| CliError::Unavailable(format!("cannot read standard input: {error}"));
    loop {
        let count =
            if args.interactive { stdin.read(&mut buffer).await.map_err(unreadable)? } else { 0 };
        if !command.write(&buffer[..count], count == 0).await? {
            return Ok(());
        }
    }
}

/// SIGINT, SIGTERM, SIGHUP and SIGWINCH.
struct Signals([tokio::signal::unix::Signal; 4]);

impl Signals {
    fn listen() -> std::io::Result<Self> {
        use SignalKind as Kind;
        Ok(Self([
            signal(Kind::interrupt())?,
            signal(Kind::terminate())?,
            signal(Kind::hangup())?,
            signal(Kind::window_change())?,
        ]))
    }

    /// The command gets the first Ctrl-C. This returns with a signal that is to end both.
    async fn pass_on(self, command: &RemoteCommand<'_, Calling>, has_terminal: bool) -> u8 {
        let [mut interrupt, mut terminate, mut hangup, mut resize] = self.0;
        let interrupting = async {
            interrupt.recv().await;
            let passing = async {
                let _ = command.signal(SIGINT).await;
                std::future::pending::<Infallible>().await
            };
            tokio::select! {
                _ = interrupt.recv() => {}
                never = passing => match never {},
            }
        };
        let resizing = async {
            while resize.recv().await.is_some() {
                let _ = command.resize(terminal::size()).await;
            }
        };
        tokio::select! {
            () = interrupting => SIGINT,
            _ = terminate.recv() => SIGTERM,
            _ = hangup.recv() => SIGTERM,
            () = resizing, if has_terminal => SIGTERM,
        }
    }
}
