"""Sends calls until they are answered. docs/calls.md has the rules."""

import asyncio
import json
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ._broker import RETRY_SECS, Broker
from ._errors import CallFailed, CommandLost, SandboxLost
from ._session import Incoming, TryAgain
from ._wire import calls_queue, uploads_queue

MAX_CALL_BYTES = 8 << 20
# How late an answer may be before its call is sent again.
SLACK_SECS = 1.5
# How long the pool may be silent or unavailable.
PATIENCE_SECS = 20.0


class Answer(NamedTuple):
    fields: dict[str, Any]
    data: bytes


class GuestChanged(Exception):
    """The call has reached no guest, and this one would take it."""

    def __init__(self, guest: str) -> None:
        self.guest = guest


async def call(
    broker: Broker,
    pool: str,
    fields: Mapping[str, Any],
    data: bytes = b"",
    silence: float | None = None,
    slack: float = SLACK_SECS,
) -> Answer:
    """The answer to any copy counts. Time without a broker is no silence of the pool's."""
    given = {name: value for name, value in fields.items() if value is not None}
    body = json.dumps(given, ensure_ascii=False, separators=(",", ":")).encode() + b"\n" + data
    if len(body) > MAX_CALL_BYTES:
        raise ValueError("the arguments and the environment are too large; pass the data as input")
    limit = fields.get("wait_ms", 0) / 1000 + slack
    silence = longest_silence = silence or PATIENCE_SECS
    is_upload = fields["call"] == "upload"
    queue = uploads_queue(pool) if is_upload else calls_queue(pool)
    correlation_id, sends, first_refusal = uuid.uuid4().hex, 0, None
    with broker.listen(correlation_id) as answers:
        while silence > 0:
            session, sends = await broker.session(), sends + 1
            try:
                async with asyncio.timeout(limit):
                    with suppress(TryAgain):
                        await session.publish_call(
                            queue, body, correlation_id, is_upload and bool(data)
                        )
                    message = await answers.get()
            except TimeoutError:
                silence -= limit
                continue
            if message is None:
                continue
            answer = _parse(message)
            match answer.fields.get("error"):
                case None:
                    return answer
                case {"code": "unavailable"} if (
                    time.monotonic() - (first_refusal := first_refusal or time.monotonic())
                    < PATIENCE_SECS
                ):
                    await asyncio.sleep(RETRY_SECS)
                # The time limit of the snapshot's job bounds this.
                case {"code": "snapshotting"}:
                    silence, first_refusal = longest_silence, None
                    await asyncio.sleep(RETRY_SECS)
                # If there was another copy, that may have reached the earlier guest.
                case {"code": "guest_changed"} if sends == 1:
                    raise GuestChanged(answer.fields["guest"])
                case error:
                    raise _exception(error["code"], error["message"], fields)
    reason = (
        f"no worker of pool {pool!r} answers calls; check that it has one that is up to date, "
        "and may read its calls queue"
    )
    raise _exception("unavailable", reason, fields)


def _parse(message: Incoming) -> Answer:
    line, _, data = message.body.partition(b"\n")
    return Answer(json.loads(line), data)


def _exception(code: str, message: str, fields: Mapping[str, Any]) -> Exception:
    match code:
        case "invalid_call":
            return ValueError(message)
        case "sandbox_lost":
            return SandboxLost(f"the sandbox of job {fields.get('job_id')!r} is lost: {message}")
        case "command_lost" | "guest_changed" | "unavailable" if fields["call"] == "command":
            return CommandLost(f"{message}. The command has no result, but it may have run")
    return CallFailed(code, message)
