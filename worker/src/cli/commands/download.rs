//! `longshore download`

use std::{io, path::PathBuf, time::Duration};

use bytes::Bytes;
use futures_util::stream;
use indicatif::HumanBytes;
use longshore_messages::{Call, Program, Start};
use tokio::{
    sync::mpsc,
    time::{Instant, timeout},
};
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::{
    blocking,
    call::{Caller, Download, DownloadError, Downloaded, RemoteCommand},
    cli::{
        args::{BrokerArgs, size},
        exit::{CliError, CommandResult, Exit},
        meter::Meter,
        output, signals, summary,
    },
    printable,
    serve::broker::Calling,
    source::tree::Limits,
};

pub const EXAMPLES: &str = "\
Examples:
  longshore download task-17:/work/out ./out
  longshore download --container box-17 /work ./work --exclude node_modules/ --max-bytes 1GiB

DEST becomes a copy of the directory. What it held under other names stays.";

const SIGKILL: u8 = 9;
const KILL_TIME: Duration = Duration::from_secs(3);
/// A sandbox that sends nothing for this long never will.
const STALL: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
pub struct Args {
    /// The sandbox's job, and the directory or file in it. With --container, only the path
    #[arg(value_name = "JOB_ID:PATH")]
    source: String,
    /// Where it goes. A file goes inside a directory
    dest: PathBuf,
    /// The sandbox's container, in place of its job
    #[arg(long, value_name = "NAME")]
    container: Option<String>,
    /// Leave out what matches, in gitignore syntax; repeatable
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
    /// Read as this user: uid, uid:gid, name or name:group [default: the container's]
    #[arg(short, long)]
    user: Option<String>,
    /// Fail if the files have more bytes [default: no limit]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max_bytes: Option<u64>,
    /// Fail if there are more entries
    #[arg(long, value_name = "N", default_value_t = 10_000_000)]
    max_files: u64,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Show no progress
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    broker: BrokerArgs,
}

pub async fn run(args: Args) -> CommandResult {
    let mut whom = Call::default();
    (whom.container, whom.user) = (args.container.clone(), args.user.clone());
    let path = match &args.container {
        Some(_) => args.source.trim_start_matches(':'),
        None => {
            // An id may have a colon too.
            let colon = args.source.find(":/").or(args.source.rfind(':'));
            let colon =
                colon.ok_or(CliError::usage("expected JOB_ID:PATH, such as task-17:/work/out"))?;
            whom.job_id = Some(args.source[..colon].to_owned());
            &args.source[colon + 1..]
        }
    };
    let caller = args.broker.caller().await?;
    let copied = copy(&caller, &whom, path, &args).await;
    caller.0.close().await;
    match copied? {
        Ok(done) => {
            let skipped = if done.skipped > 0 {
                format!(", {} skipped", summary::count(done.skipped, "special file"))
            } else {
                String::new()
            };
            let (files, bytes) = (summary::count(done.files, "file"), HumanBytes(done.bytes));
            output::either(
                args.json,
                &serde_json::json!(done),
                format_args!("{files}, {bytes}{skipped}, into {}", printable::path(&args.dest)),
            )
            .map(|()| Exit::Done)
        }
        Err(error) => {
            output::note(format_args!("error: {error}"));
            Ok(Exit::Failed)
        }
    }
}

async fn copy(
    caller: &Caller<Calling>,
    whom: &Call,
    path: &str,
    args: &Args,
) -> Result<Result<Downloaded, DownloadError>, CliError> {
    let start =
        Start::new(Program::Download { path: path.to_owned(), exclude: args.exclude.clone() });
    let command = caller.start(whom, uuid::Uuid::new_v4().to_string(), start).await?;
    let download = Download {
        path: path.into(),
        local: args.dest.clone(),
        exclude: args.exclude.clone(),
        limits: Limits { files: args.max_files, bytes: args.max_bytes.unwrap_or(u64::MAX) },
    };
    let (interrupted, (chunks, mut arriving)) = (signals::interruption()?, mpsc::channel(2));
    let input =
        SyncIoBridge::new(StreamReader::new(stream::poll_fn(move |task| arriving.poll_recv(task))));
    // The writer ends only with its input, so that it always removes what is half made.
    let (written, ended) = tokio::join!(
        blocking::run(
            move |_| download.write(io::BufReader::with_capacity(Call::MAX_DATA_BYTES, input))
        ),
        interrupted.run_until_cancelled(receive(&command, chunks, args.quiet)),
    );
    if !matches!(ended, Some(Ok(Some(_)))) {
        let _ = timeout(KILL_TIME, command.signal(SIGKILL)).await;
    }
    Ok(match (written, ended.ok_or(CliError::unavailable("interrupted"))??) {
        (Err(DownloadError::Malformed), Some(errno @ 1..=125)) => {
            Err(DownloadError::Unreadable(path.into(), io::Error::from_raw_os_error(errno.into())))
        }
        (written, _) => written,
    })
}

/// Gives the exit code, or `None` if the writer wants no more.
async fn receive(
    command: &RemoteCommand<'_, Calling>,
    chunks: mpsc::Sender<io::Result<Bytes>>,
    is_quiet: bool,
) -> Result<Option<u8>, CliError> {
    let (mut meter, mut window, mut bytes, mut moved_at) =
        (Meter::new(is_quiet), Call::MAX_DATA_BYTES, 0, Instant::now());
    loop {
        let answer = command.read_much(&mut window).await?;
        let length = answer.data.len() as u64;
        let is_wanted = chunks.send(Ok(answer.data.into())).await.is_ok();
        if answer.end.is_some() || !is_wanted {
            return Ok(answer.end.map(|end| end.exit_code));
        } else if length > 0 {
            (bytes, moved_at) = (bytes + length, Instant::now());
            meter.show_text("download", format!("{} so far", HumanBytes(bytes)));
        } else if moved_at.elapsed() > STALL {
            return Err(CliError::unavailable(
                "the sandbox has stopped sending; something in it may have stopped the download",
            ));
        }
    }
}
