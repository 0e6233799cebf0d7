"""One command in a sandbox: its start, its input, its output and its end."""

import asyncio
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import zstandard

from ._broker import Broker
from ._calls import SLACK_SECS, Answer, GuestChanged, call
from ._errors import CallFailed, CommandLost, LongshoreError

Stream = Literal["stdout", "stderr"]
Piece = tuple[Stream, bytes]

CHUNK_BYTES = 128 << 10
LARGEST_READ_BYTES = 2 << 20
WAIT_MS = 2000
# A command that is known to run is worth waiting this long for a worker.
SILENCE_SECS = 300.0
# A sandbox may kill each of its guests in turn.
MAX_GUESTS = 5
# Past a time limit and this much more, an honest guest has only a little output left to give.
OVERTIME_SECS, OVERTIME_ANSWERS = 15.0, 100
CLOSE_SECS = 5.0
NOT_RUNNABLE, SIGKILL = 126, 9


@dataclass(frozen=True)
class ExecResult:
    """How a command ended. A signal gives the `exit_code` 128+n, so a timeout gives 137."""

    exit_code: int
    stdout_bytes: bytes = field(repr=False)
    stderr_bytes: bytes = field(repr=False)
    timed_out: bool
    out_of_memory: bool
    # This says that the beginning of a stream is missing.
    truncated: bool
    duration_ms: int

    @property
    def stdout(self) -> str:
        """Bytes that are not UTF-8 become U+FFFD."""
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


class Commands:
    """The commands of one client whose callers would want them killed when it closes."""

    def __init__(self, broker: Broker) -> None:
        self.broker = broker
        self._awaited: set[Command] = set()
        self._chores: set[asyncio.Task[Any]] = set()

    @contextmanager
    def awaiting(self, command: "Command") -> Iterator[None]:
        """The command is killed if the block is left in any way but its end."""
        self._awaited.add(command)
        try:
            yield
        except BaseException:
            self._abandon(command)
            raise
        self._awaited.discard(command)

    def _abandon(self, command: "Command") -> None:
        """Kills it in a task of its own, which outlives a caller that is cancelled."""
        if command in self._awaited:
            self._awaited.remove(command)
            task = asyncio.create_task(command.discard())
            self._chores.add(task)
            task.add_done_callback(self._chores.discard)

    async def close(self) -> None:
        for command in list(self._awaited):
            self._abandon(command)
        if self._chores:
            await asyncio.wait(self._chores, timeout=CLOSE_SECS)
        for task in self._chores:
            task.cancel()


@dataclass
class Guest:
    """What the client knows of the guest that serves one user of one sandbox."""

    commands: Commands
    pool: str
    job_id: str
    user: str | None
    name: str | None = None
    # The next start tells the guest that it need not keep these.
    finished: list[str] = field(default_factory=list)

    async def call(self, fields: dict[str, Any], *data: Any, **options: Any) -> Answer:
        whom = {"job_id": self.job_id, "user": self.user}
        return await call(self.commands.broker, self.pool, whom | fields, *data, **options)


class Command:
    def __init__(self, guest: Guest, start: dict[str, Any]) -> None:
        self._guest, self._start, self._id = guest, start, uuid.uuid4().hex
        self._guest_name: str | None = None
        self._output_offset = self.input_offset = 0
        self._overtime_at, self._answers_left = float("inf"), OVERTIME_ANSWERS
        self._read_bytes = CHUNK_BYTES
        self.is_input_closed = False
        self.end: dict[str, Any] | None = None

    async def start(self, first_input: bytes, is_last: bool, wait_ms: int) -> list[Piece]:
        """A short command takes this one call. `first_input` is at most one chunk."""
        guest, forget, self._guest.finished = self._guest, self._guest.finished, []
        fields = {"start": self._start, "forget": forget, "output_offset": 0, "wait_ms": wait_ms}
        fields["input"] = {"offset": 0, "last": is_last}
        for _ in range(MAX_GUESTS):
            try:
                guest.name = guest.name or (await guest.call({"call": "hello"})).fields["guest"]
                self._guest_name = guest.name
                answer = await guest.call(self._named(fields), first_input)
            except GuestChanged as changed:
                guest.name = changed.guest
            except CallFailed as error:
                if error.code != "no_such_user":
                    raise
                self.end, self.is_input_closed = {"exit_code": NOT_RUNNABLE}, True
                return [("stderr", f"{error}\n".encode())]
            else:
                limit = self._start.get("timeout_ms", float("inf")) / 1000
                self._overtime_at = time.monotonic() + limit + OVERTIME_SECS
                self._note_input(answer)
                return self._take_output(answer)
        raise CommandLost("something in the sandbox kills every guest. The command has not run")

    async def read(self, in_bulk: bool = False) -> list[Piece]:
        """The next output, which may be none. Only one task may be in here at a time."""
        is_overtime = time.monotonic() > self._overtime_at
        fields = {"output_offset": self._output_offset}
        answer = await (self._ask_for_much(fields) if in_bulk else self._ask(fields))
        pieces = self._take_output(answer)
        self._answers_left -= is_overtime
        if is_overtime and not self.end and not (pieces and self._answers_left):
            raise CommandLost("the sandbox has not ended the command at its time limit")
        return pieces

    async def write(self, data: bytes | memoryview, is_last: bool) -> bool:
        """Says whether the command has taken it all. Only one task may be in here at a time."""
        first, data = self.input_offset, memoryview(data)
        while self._wants_input() and (is_last or self.input_offset < first + len(data)):
            rest = data[self.input_offset - first :]
            place = {"offset": self.input_offset, "last": is_last and len(rest) <= CHUNK_BYTES}
            self._note_input(await self._ask({"input": place}, bytes(rest[:CHUNK_BYTES])))
        return self.input_offset >= first + len(data)

    async def refresh_input(self) -> None:
        if self._wants_input():
            self._note_input(await self._ask({}))

    async def tell(self, **fields: object) -> None:
        if not self.end:
            await self._ask(fields)

    async def discard(self) -> None:
        """Kills it, also if its start is still on the way."""
        if self._guest_name:
            with suppress(LongshoreError, ValueError):
                await self.tell(signal=SIGKILL)
            self._guest.finished.append(self._id)

    def finish(self) -> None:
        self._guest.finished.append(self._id)

    def result(self, stdout: bytes, stderr: bytes, truncated: bool) -> ExecResult:
        end = self.end or {}
        how = [end.get(name, False) for name in ("timed_out", "out_of_memory")]
        duration_ms = end.get("duration_ms", 0)
        return ExecResult(end["exit_code"], stdout, stderr, how[0], how[1], truncated, duration_ms)

    def _named(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {"call": "command", "guest": self._guest_name, "command_id": self._id} | fields

    async def _ask(self, fields: dict[str, Any], data: bytes = b"") -> Answer:
        named = self._named(fields | {"wait_ms": WAIT_MS})
        return await self._guest.call(named, data, silence=SILENCE_SECS)

    async def _ask_for_much(self, fields: dict[str, Any]) -> Answer:
        """Asks for more each time, for as long as the way to the pool keeps up."""
        began, compresses = time.monotonic(), not self._guest.commands.broker.is_local
        answer = await self._ask(fields | {"output_bytes": self._read_bytes, "zstd": compresses})
        is_quick = time.monotonic() - began < SLACK_SECS / 4
        wanted = self._read_bytes * 2 if is_quick else self._read_bytes // 2
        self._read_bytes = max(CHUNK_BYTES, min(wanted, LARGEST_READ_BYTES))
        if compresses and answer.data:
            return answer._replace(data=zstandard.decompress(answer.data))
        return answer

    def _wants_input(self) -> bool:
        return not self.is_input_closed and not self.end

    def _note_input(self, answer: Answer) -> None:
        self.input_offset = max(self.input_offset, answer.fields.get("input_offset", 0))
        self.is_input_closed |= answer.fields.get("input_closed", False)

    def _take_output(self, answer: Answer) -> list[Piece]:
        pieces, at = [], 0
        for stream, length in answer.fields.get("output", []):
            pieces.append((stream, answer.data[at : at + length]))
            at += length
        self._output_offset += at
        self.end = answer.fields.get("end")
        return pieces
