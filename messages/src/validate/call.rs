//! The rules that a call's values must keep.

use super::{Checked, command, environment, id, is_word, require, snapshot_id, user};
use crate::{Call, CallKind, Program, Start};

/// A MiB of data, and room for the program and its flags.
const MAX_ARGUMENT_BYTES: usize = (1 << 20) + (64 << 10);

pub(crate) fn call(call: &Call) -> Checked {
    let is_about_sandbox =
        matches!(call.call, CallKind::Hello | CallKind::Command | CallKind::Logs);
    require(
        !is_about_sandbox || call.job_id.is_some() != call.container.is_some(),
        "job_id",
        "expected either this or `container`",
    )?;
    call.job_id.iter().try_for_each(|job_id| id(job_id))?;
    call.user.iter().try_for_each(|name| user("user", name))?;
    match call.call {
        CallKind::Command => {}
        CallKind::Upload => return super::upload::call(call),
        CallKind::RemoveSnapshot => {
            return snapshot_id("snapshot", call.snapshot.as_deref().unwrap_or_default());
        }
        _ => return Ok(()),
    }
    require(call.guest.is_some(), "guest", "expected the `guest` from the answer to `hello`")?;
    require(
        call.command_id.is_some()
            && call.command_id.iter().chain(&call.forget).all(|id| is_word(id, 64, "_.:-")),
        "command_id",
        "expected up to 64 letters, digits, `_`, `.`, `:` and `-`",
    )?;
    require(
        call.signal.is_none_or(|signal| (1..=64).contains(&signal)),
        "signal",
        "expected 1 to 64",
    )?;
    require(
        call.data.len() <= if call.input.is_some() { Call::MAX_DATA_BYTES } else { 0 },
        "input",
        "at most 128 KiB may follow the first line, and only with `input`",
    )?;
    call.start.iter().try_for_each(start)
}

fn start(start: &Start) -> Checked {
    let path = |field, path: &str| {
        require(
            !path.is_empty() && !path.contains('\0'),
            field,
            "expected a path, with no NUL character",
        )
    };
    environment("start.env", &start.env)?;
    start.cwd.iter().try_for_each(|cwd| path("start.cwd", cwd))?;
    match &start.program {
        Program::Argv(words) => {
            let bytes: usize = words.iter().map(String::len).sum();
            require(
                bytes <= MAX_ARGUMENT_BYTES,
                "start.argv",
                "the arguments total more than 1 MiB; pass the data as input",
            )?;
            command("start.argv", words)
        }
        Program::Read { path: file, .. } => path("start.read.path", file),
        Program::Download { path: top, exclude } => {
            require(
                exclude.iter().map(String::len).sum::<usize>() <= MAX_ARGUMENT_BYTES
                    && !exclude.concat().contains('\0'),
                "start.download.exclude",
                "expected at most 1 MiB of patterns, with no NUL character",
            )?;
            path("start.download.path", top)
        }
        Program::Connect { port } => {
            require(*port > 0, "start.connect.port", "expected 1 to 65535")
        }
        Program::Write { path: file, mode } => {
            require(
                mode.is_none_or(|mode| mode <= 0o7777),
                "start.write.mode",
                "expected permission bits, up to 4095",
            )?;
            path("start.write.path", file)
        }
    }
}
