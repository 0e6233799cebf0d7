//! Answers one call. A worker keeps nothing of it: the guest has a command's state, and the caller
//! its offsets.

use std::{sync::Arc, time::Duration};

use longshore_messages::{
    Answer, Call, CallError, CallErrorCode as Code, CallKind, CommandEnd, Program, SnapshotInfo,
    Start, Stream, TerminalSize,
};
use tokio::time::timeout;

use super::{
    GuestError, Guests, compress, download,
    guests::Peer,
    link::{Link, Turn},
    listing,
    protocol::{self, Data, Greeting, Reply, Request},
};
use crate::{
    engine::{GUEST_PATH, Reason, Tail},
    job::Context,
    ledger::{Durability, Tables},
    printable,
    sandbox::{Cause, State},
    snapshot,
};

const LONGEST_WAIT_MS: u64 = 10_000;
/// How late a guest's reply may be.
const GUEST_TIME: Duration = Duration::from_secs(5);
/// Everything else, such as an exec on a busy host, gets this long.
const CALL_TIME: Duration = Duration::from_secs(20);
/// A caller sends its call again soon after this.
const REMOVAL_TIME: Duration = Duration::from_secs(1);
const LOG: Tail = Tail { lines: 20_000, bytes: 1 << 20 };

/// An answer, and what has to be held until it is sent.
type Answered = Result<(Answer, Option<Turn>), CallError>;

/// `is_fresh` says that no worker can have had this message before.
pub async fn answer(context: &Context, call: Call, is_fresh: bool) -> (Answer, Option<Turn>) {
    let answered = timeout(CALL_TIME, carry_out(context, call, is_fresh)).await;
    let late = || {
        Err(CallError::new(
            Code::Unavailable,
            "the container engine or the sandbox did not answer in time",
        ))
    };
    answered.unwrap_or_else(|_| late()).unwrap_or_else(|error| (error.into(), None))
}

async fn carry_out(context: &Context, call: Call, is_fresh: bool) -> Answered {
    let mut answer = Answer::default();
    match call.call {
        CallKind::Command => {
            let (peer, compresses) = (peer(context, &call).await?, call.zstd);
            let (mut answer, turn) = command(&context.guests, peer, call, is_fresh).await?;
            if compresses && !answer.data.is_empty() {
                answer.data = compress(&answer.data)?;
            }
            return Ok((answer, turn));
        }
        CallKind::Upload => answer = context.filler.receive(call).await?,
        CallKind::RemoveSnapshot => answer.snapshots = remove_snapshot(context, &call).await,
        CallKind::Hello => {
            answer.guest = Some(name_of(&*context.guests.link(&peer(context, &call).await?).await?))
        }
        CallKind::Logs => {
            let id = peer(context, &call).await?.container_id;
            (answer.data, answer.truncated) =
                match context.containers.engine().log_tail(&id, LOG).await {
                    Err(error) if error.reason() == Some(&Reason::NotFound) => {
                        Err(GuestError::Gone)
                    }
                    read => read.map_err(GuestError::from),
                }?;
        }
        _ => answer = listing::answer(context, &call).await?,
    }
    Ok((answer, None))
}

/// Gives the snapshot as it was. One that is slow to go is left to the reconciler.
async fn remove_snapshot(context: &Context, call: &Call) -> Vec<SnapshotInfo> {
    let id = call.snapshot.as_deref().unwrap_or_default();
    let ending = context.ledger.write(Durability::Flushed, |tables| {
        let known = snapshot::leases::describe(tables, tables.snapshot(id)?.as_slice())?;
        known
            .iter()
            .try_for_each(|it| snapshot::leases::end(tables, &it.id, snapshot::Cause::Removed))?;
        Ok(known)
    });
    let known = ending.await;
    if !known.is_empty() {
        let _ = timeout(REMOVAL_TIME, context.snapshots.settle(id)).await;
    }
    known
}

/// Only a container that this pool has created and handed out takes calls.
async fn peer(context: &Context, call: &Call) -> Result<Peer, CallError> {
    let find = |tables: &Tables<'_>| match (&call.job_id, &call.container) {
        (Some(job_id), _) => {
            tables.job(job_id)?.map_or(Ok(None), |record| tables.sandbox_of(&record))
        }
        (_, name) => Ok(tables
            .sandboxes_named(name.as_deref().unwrap_or_default())?
            .into_iter()
            .min_by_key(|it| it.state() != State::Live)),
    };
    let refuse = |why: &str| {
        let (pool, named) =
            (context.containers.pool(), call.job_id.as_ref().or(call.container.as_ref()));
        let (what, named) = (
            if call.job_id.is_some() { "job" } else { "container" },
            named.map(printable::text).unwrap_or_default(),
        );
        CallError::new(
            Code::NoSandbox,
            format!("pool `{pool}` has no sandbox for the {what} `{named}`: {why}"),
        )
    };
    let not_ours = || {
        refuse(
            "calls work only on containers that the pool has created; check the pool, and that a job's id and a container's name are not mixed up",
        )
    };
    let sandbox =
        context.ledger.read(find).await.filter(|sandbox| sandbox.is_own()).ok_or_else(not_ours)?;
    match sandbox.container().filter(|_| sandbox.state() == State::Live) {
        Some(container)
            if context.ledger.read(|tables| tables.is_paused_for_snapshot(&container.id)).await =>
        {
            Err(CallError::new(Code::Snapshotting, "the sandbox is paused for a snapshot"))
        }
        Some(container) => Ok(Peer::new(&container.id, call.user.as_deref())),
        None if sandbox.cause() == Some(Cause::Failed) => {
            let message = "the container is gone, since its job has failed; the verdict says why";
            Err(CallError::new(Code::SandboxLost, message))
        }
        None if sandbox.is_unfinished() => {
            Err(refuse("it is still being prepared; wait for the verdict"))
        }
        None => Err(GuestError::Gone.into()),
    }
}

fn name_of(link: &Link) -> String {
    let Greeting { address, instance } = link.greeting;
    format!("{address:x}.{instance:x}")
}

/// Passes the call on to the guest that it names, and to no other.
async fn command(guests: &Guests, peer: Peer, call: Call, is_fresh: bool) -> Answered {
    let (wanted, mut is_unsent) = (call.guest.clone().unwrap_or_default(), is_fresh);
    let mut request = request_of(call);
    let mut link = guests.link(&peer).await?;
    for _ in 0..2 {
        if name_of(&link) != wanted {
            break;
        }
        match exchange(guests, &peer, &link, request.clone()).await? {
            Some((reply, turn)) if !reply.is_outdated => {
                return answer_of(guests, &peer, reply, turn).await;
            }
            Some(_) => {}
            None => is_unsent = false,
        }
        link = guests.reopen(&peer, &link).await?;
    }
    if name_of(&link) == wanted {
        return Err(GuestError::HungUp.into());
    }
    // The user's accounts may have changed, while the earlier guest still runs the command.
    let address = wanted.split('.').next().and_then(|digits| u64::from_str_radix(digits, 16).ok());
    let earlier = Peer { address, ..peer.clone() };
    let had_start = request.start.take().is_some();
    if address != Some(link.greeting.address)
        && let Ok(link) = guests.link(&earlier).await
        && name_of(&link) == wanted
    {
        match exchange(guests, &earlier, &link, request).await?.ok_or(GuestError::HungUp)? {
            (reply, turn) if reply.is_known => return answer_of(guests, &peer, reply, turn).await,
            _ => {}
        }
    }
    let code = if is_unsent && had_start { Code::GuestChanged } else { Code::CommandLost };
    let mut answer = Answer::from(CallError::new(
        code,
        "the command's guest has gone: the container was restarted, or something in it killed the guest",
    ));
    answer.guest = Some(name_of(&link));
    Ok((answer, None))
}

/// `None` if the link has broken.
async fn exchange(
    guests: &Guests,
    peer: &Peer,
    link: &Arc<Link>,
    request: Request,
) -> Result<Option<(Reply, Turn)>, CallError> {
    // A call that queued here would cost memory for as long as the guest likes.
    if link.is_full() && request.input.as_ref().is_some_and(|input| !input.bytes.0.is_empty()) {
        return Err(CallError::new(Code::Unavailable, "the guest takes no more input for now"));
    }
    let Ok(asked) =
        timeout(Duration::from_millis(request.wait_ms) + GUEST_TIME, link.ask(request)).await
    else {
        guests.retire(peer, link).await;
        guests.usable(&peer.container_id).await?;
        return Err(CallError::new(
            Code::Unavailable,
            "the guest does not answer; something in the container may have stopped it, or takes all its CPU",
        ));
    };
    Ok(asked.ok())
}

fn request_of(call: Call) -> Request {
    let Call {
        command_id,
        start,
        input,
        output_offset,
        output_bytes,
        signal,
        resize,
        wait_ms,
        forget,
        data,
        ..
    } = call;
    Request {
        tag: 0,
        command_id: command_id.unwrap_or_default(),
        start: start.map(start_of),
        input: input.map(|input| protocol::Input {
            offset: input.offset,
            bytes: Data(data),
            is_last: input.last,
        }),
        output_offset,
        output_bytes: output_bytes.min(Call::MAX_OUTPUT_BYTES) as u32,
        signal,
        size: resize.map(size_of),
        wait_ms: wait_ms.min(LONGEST_WAIT_MS),
        forget,
    }
}

fn start_of(start: Start) -> protocol::Start {
    let own = |verb: &str, path, number: String| {
        vec![GUEST_PATH.to_owned(), verb.to_owned(), path, number]
    };
    protocol::Start {
        words: match start.program {
            Program::Argv(words) => words,
            Program::Read { path, max_bytes } => own("read", path, max_bytes.to_string()),
            Program::Write { path, mode } => {
                own("write", path, mode.map(|mode| mode.to_string()).unwrap_or_default())
            }
            Program::Connect { port } => {
                vec![GUEST_PATH.to_owned(), "connect".to_owned(), port.to_string()]
            }
            Program::Download { path, exclude } => {
                let words = [GUEST_PATH.to_owned(), "download".to_owned(), path];
                words.into_iter().chain(download::plain_names(exclude)).collect()
            }
            _ => Vec::new(),
        },
        env: start.env.iter().map(|(name, value)| format!("{name}={value}")).collect(),
        cwd: start.cwd.unwrap_or_default(),
        timeout_ms: start.timeout_ms,
        terminal: start.terminal.map(size_of),
        merges_streams: start.merge_streams,
        is_attached: false,
    }
}

fn size_of(TerminalSize { rows, columns }: TerminalSize) -> protocol::Size {
    protocol::Size { rows, columns }
}

async fn answer_of(guests: &Guests, peer: &Peer, reply: Reply, turn: Turn) -> Answered {
    let mut answer = Answer::default();
    match reply.end {
        _ if !reply.is_known => {
            return Err(CallError::new(
                Code::CommandLost,
                "the guest does not know the command: it has ended long ago, or was killed before it began",
            ));
        }
        Some(protocol::End {
            exit_code: Some(exit_code),
            timed_out,
            out_of_memory,
            duration_ms,
        }) => {
            let end = answer.end.insert(CommandEnd::default());
            (end.exit_code, end.timed_out) = (exit_code, timed_out);
            (end.out_of_memory, end.duration_ms) = (out_of_memory, duration_ms);
        }
        // Its output comes first, and the next call learns of the loss.
        Some(_) if reply.output.is_empty() => {
            drop(turn);
            guests.usable(&peer.container_id).await?;
            return Err(CallError::new(
                Code::CommandLost,
                "the command's exit code is lost: something killed the process that waited for it, or its user could not kill it",
            ));
        }
        _ => {}
    }
    (answer.input_offset, answer.input_closed) = (reply.input_offset, reply.is_input_closed);
    answer.data.reserve_exact(reply.output.iter().map(|piece| piece.bytes.0.len()).sum());
    for piece in reply.output {
        answer.output.push((
            if piece.is_stderr { Stream::Stderr } else { Stream::Stdout },
            piece.bytes.0.len(),
        ));
        answer.data.extend(piece.bytes.0);
    }
    Ok((answer, Some(turn)))
}

impl From<GuestError> for CallError {
    fn from(error: GuestError) -> Self {
        use GuestError::*;
        let code = match error {
            Gone | Stopped(_) => Code::SandboxLost,
            Missing => Code::NoGuest,
            NoSuchUser(_) => Code::NoSuchUser,
            Engine(_) | Paused | NotStarted(_) | HungUp => Code::Unavailable,
        };
        Self::new(code, error)
    }
}
