"""What can be done in a live sandbox."""

import asyncio
import errno
import inspect
import math
import os
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, Unpack

from pydantic import PrivateAttr

from ._attachment import Attachment
from ._broker import ProgressCallback
from ._commands import CHUNK_BYTES, WAIT_MS, Command, Commands, ExecResult, Guest, Piece, Stream
from ._download import DownloadResult, Writer, malformed, sandbox_error
from ._errors import BrokerError, CommandLost, FileTooLarge, JobFailed, SandboxLost
from ._events import Container, Snapshot, Verdict
from ._forwarding import forwarding
from ._jobs import Job, SnapshotRequest, Unreadable
from ._loop import Loop
from ._sources import TreeOptions, from_local
from ._spawned import Process, as_bytes
from ._wire import snapshot_in

MAX_OUTPUT = 10 << 20
MAX_FILE_BYTES = 100 << 20
FILE_TIMEOUT_SECS = 300.0
MAX_DOWNLOADED_FILES = 10_000_000
# These exit codes of a guest are Linux's numbers for errors.
EFBIG, LAST_ERRNO = 27, 125

Path = str | os.PathLike[str]
OutputCallback = Callable[[Stream, bytes], object]


def detached() -> BrokerError:
    return BrokerError("this copy has no client; get a sandbox with client.attach(job_id)")


class Route(Attachment):
    """The way to a sandbox's guests. It is no part of the verdict, so a pickled copy has none."""

    def __init__(
        self,
        commands: Commands | None = None,
        run: Callable[..., Awaitable[Verdict]] | None = None,
    ) -> None:
        self._commands, self.run = commands, run
        # A blocking sandbox passes its calls on to this one.
        self.twin: tuple[Loop, Sandbox] | None = None
        self._guests: dict[str | None, Guest] = {}

    def guest(self, verdict: Verdict, user: str | int | None) -> Guest:
        if self._commands is None:
            raise detached()
        name = None if user is None else str(user)
        return self._guests.setdefault(
            name, Guest(self._commands, verdict.pool, verdict.job_id, name)
        )


class Sandbox(Verdict):
    """The verdict of a job that succeeded, and the way into its container.

    Each method may raise `SandboxLost`, `CommandLost` or `CallFailed`. A relative path begins at
    the container's working directory. `user` is a name or a number, and may have `:GROUP`.
    """

    container: Container
    _route: Route = PrivateAttr(default_factory=Route)

    async def exec(
        self,
        argv: Sequence[Path],
        *,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        input: bytes | str = b"",
        timeout: float | None = None,
        on_output: OutputCallback | None = None,
        max_output: int = MAX_OUTPUT,
        merge_streams: bool = False,
    ) -> ExecResult:
        """Runs a command to its end, at most once.

        If `timeout` seconds pass, or this task is cancelled, the command is killed with all that it
        has started. Of each stream, the result keeps the last `max_output` bytes. `on_output` gets
        all of them as they come. `merge_streams` puts `stderr` into `stdout`, in their true order.
        """
        start = _start({"argv": _words(argv)}, timeout, cwd, env, merge_streams)
        return await self._run(user, start, as_bytes(input or b""), max_output, on_output)

    async def spawn(
        self,
        argv: Sequence[Path],
        *,
        tty: bool = False,
        size: tuple[int, int] = (24, 80),
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        timeout: float | None = None,
        max_output: int = MAX_OUTPUT,
        merge_streams: bool = False,
    ) -> Process:
        """Starts a command. With `tty` it has a terminal, whose `size` is its rows and columns."""
        start = _start({"argv": _words(argv)}, timeout, cwd, env, merge_streams)
        if tty:
            start["terminal"] = {"rows": size[0], "columns": size[1]}
        return await self._spawn(user, start, max_output)

    def forward(self, port: int) -> AbstractAsyncContextManager[int]:
        """Gives a port of this machine's 127.0.0.1, which leads to `port` of the sandbox's.

        The connections travel as calls do, so the sandbox needs no network.
        """
        if not 0 < port < 65536:
            raise ValueError("port must be 1 to 65535")
        return forwarding(lambda: self._spawn(None, _start({"connect": {"port": port}}, None), 0))

    async def read(
        self,
        path: Path,
        *,
        user: str | int | None = None,
        max_bytes: int = MAX_FILE_BYTES,
        timeout: float | None = FILE_TIMEOUT_SECS,
    ) -> bytes:
        """Gives a file's content. It raises what `open` would, or `FileTooLarge`."""
        start = _start({"read": {"path": os.fspath(path), "max_bytes": max_bytes}}, timeout)
        result = await self._run(user, start, b"", max(max_bytes, CHUNK_BYTES))
        if result.exit_code == EFBIG or result.truncated or len(result.stdout_bytes) > max_bytes:
            raise FileTooLarge(f"{path} has more than {max_bytes:,} bytes; raise max_bytes")
        return _checked(result, path).stdout_bytes

    async def write(
        self,
        path: Path,
        data: bytes | str,
        *,
        user: str | int | None = None,
        mode: int | None = None,
        timeout: float | None = FILE_TIMEOUT_SECS,
    ) -> None:
        """Writes a file in place, and makes its parents. Without `mode`, a file keeps its own."""
        start = _start({"write": {"path": os.fspath(path), "mode": mode}}, timeout)
        _checked(await self._run(user, start, as_bytes(data), CHUNK_BYTES), path)

    async def upload(
        self,
        local: Path,
        dest: str,
        *,
        gitignore: bool | None = None,
        unreadable: Unreadable | None = None,
        into_directory: bool | None = None,
        owner: str | None = None,
        on_progress: ProgressCallback | None = None,
        timeout: float | None = None,
        **options: Unpack[TreeOptions],
    ) -> Verdict:
        """Runs a job that loads `from_local` into this sandbox, and keeps that if it fails."""
        if self._route.run is None:
            raise detached()
        source = from_local(
            local,
            dest,
            gitignore=gitignore,
            unreadable=unreadable,
            into_directory=into_directory,
            **options,
        )
        job = Job(container=self.container.id, sources=[source], owner=owner, on_failure="keep")
        return await self._route.run(job, pool=self.pool, on_progress=on_progress, timeout=timeout)

    async def download(
        self,
        path: Path,
        local: Path,
        *,
        exclude: Sequence[str] = (),
        user: str | int | None = None,
        max_bytes: int | None = None,
        max_files: int = MAX_DOWNLOADED_FILES,
        allow_changes: bool = False,
        timeout: float | None = None,
    ) -> DownloadResult:
        """Makes `local` a copy of a directory or a file. What it held under other names stays.

        It raises what `open` would, or `FileTooLarge`. No write follows a symlink.
        With `allow_changes`, a file that is being written, such as a log, arrives as `cp` gives it.
        """
        writer = Writer(
            os.fspath(path), os.fspath(local), exclude, max_bytes, max_files, allow_changes
        )
        program = {"download": {"path": os.fspath(path), "exclude": list(exclude)}}
        guest = self._route.guest(self, user)
        command = Command(guest, _start(program, timeout))
        try:
            with guest.commands.awaiting(command):
                said = await _pass_output(command, writer)
        finally:
            await asyncio.to_thread(writer.close)
        await command.discard()
        if not writer.is_done:
            _checked(command.result(b"", said, False), path)
            raise malformed()
        return writer.result

    async def snapshot(
        self, *, ttl_secs: int | None = None, timeout: float | None = None
    ) -> Snapshot:
        """Keeps this sandbox's files as they are now, so that others can start from them.

        The sandbox is paused while they are read, and then runs on. The snapshot stays for
        `ttl_secs` after each use, by default a day. If it is refused, this raises `JobFailed`.
        """
        if self._route.run is None:
            raise detached()
        job = Job(container=self.container.id, snapshot=SnapshotRequest(ttl_secs=ttl_secs))
        try:
            return snapshot_in(await self._route.run(job, pool=self.pool, timeout=timeout))
        except JobFailed as failure:
            error = failure.verdict.error
            if error and (error.code == "container_not_found" or error.exit_code is not None):
                message = f"the sandbox of job {self.job_id!r} is lost: {error.message}"
                raise SandboxLost(message) from None
            raise

    async def logs(self) -> str:
        """The last MiB of what the container's own command has printed, also if that has ended."""
        answer = await self._route.guest(self, None).call({"call": "logs"})
        return answer.data.decode(errors="replace")

    async def _spawn(
        self, user: str | int | None, start: dict[str, Any], max_output: int
    ) -> Process:
        guest = self._route.guest(self, user)
        command = Command(guest, start)
        with guest.commands.awaiting(command):
            return Process(command, await command.start(b"", False, wait_ms=0), max_output)

    async def _run(
        self,
        user: str | int | None,
        start: dict[str, Any],
        data: bytes,
        max_output: int,
        on_output: OutputCallback | None = None,
    ) -> ExecResult:
        guest, tails = self._route.guest(self, user), _Tails(max_output)
        command, feeding = Command(guest, start), None
        with guest.commands.awaiting(command):
            try:
                pieces = await command.start(data[:CHUNK_BYTES], len(data) <= CHUNK_BYTES, WAIT_MS)
                if not command.is_input_closed:
                    feeding = asyncio.create_task(_feed(command, data))
                while True:
                    for piece in pieces:
                        tails.add(piece)
                        if on_output and inspect.isawaitable(pending := on_output(*piece)):
                            await pending
                    if command.end:
                        break
                    if feeding and feeding.done():
                        feeding.result()
                    pieces = await command.read()
            finally:
                if feeding:
                    feeding.cancel()
                    with suppress(asyncio.CancelledError, asyncio.InvalidStateError):
                        feeding.exception()
        command.finish()
        return command.result(tails.of("stdout"), tails.of("stderr"), tails.is_truncated)


class _Tails:
    """The end of each stream."""

    def __init__(self, limit: int) -> None:
        if limit < 0:
            raise ValueError("max_output must not be negative")
        self._limit, self.is_truncated = limit, False
        self._kept = {"stdout": bytearray(), "stderr": bytearray()}

    def add(self, piece: Piece) -> None:
        kept = self._kept[piece[0]]
        kept += piece[1]
        if len(kept) > self._limit:
            del kept[: len(kept) - self._limit]
            self.is_truncated = True

    def of(self, stream: Stream) -> bytes:
        return bytes(self._kept[stream])


async def _pass_output(command: Command, writer: Writer) -> bytes:
    """Asks for more while a thread writes. Gives the last thing that came on `stderr`."""
    pieces, said, moved_at = await command.start(b"", True, WAIT_MS), b"", time.monotonic()
    while True:
        said = next((data for stream, data in pieces if stream == "stderr"), said)
        data = b"".join(data for stream, data in pieces if stream == "stdout")
        reading = None if command.end else asyncio.create_task(command.read(in_bulk=True))
        try:
            if data:
                await asyncio.to_thread(writer.write, data)
                moved_at = time.monotonic()
            if not reading or writer.is_done:
                return said
            pieces = await reading
        finally:
            if reading and not reading.cancel() and not reading.cancelled():
                reading.exception()
        if time.monotonic() > moved_at + FILE_TIMEOUT_SECS:
            raise TimeoutError("the sandbox has stopped sending the download")


async def _feed(command: Command, data: bytes) -> None:
    await command.write(memoryview(data)[command.input_offset :], is_last=True)


def _words(argv: Sequence[Path]) -> list[str]:
    if isinstance(argv, str | bytes):
        raise TypeError('a command is a list of words; for a shell, write ["sh", "-c", "..."]')
    return [os.fspath(word) for word in argv]


def _start(
    program: dict[str, Any],
    timeout: float | None,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    merge_streams: bool = False,
) -> dict[str, Any]:
    start: dict[str, Any] = {"program": program, "env": dict(env or {})}
    if timeout is not None and timeout != math.inf:
        if not timeout > 0:
            raise ValueError("timeout must be more than 0 seconds, or None")
        start["timeout_ms"] = math.ceil(timeout * 1000)
    return start | {"cwd": os.fspath(cwd) if cwd else None, "merge_streams": merge_streams}


def _checked(result: ExecResult, path: Path) -> ExecResult:
    if result.timed_out:
        raise TimeoutError(f"{path} took too long; it may be large, or a pipe or a device")
    if 0 < result.exit_code <= LAST_ERRNO:
        raise sandbox_error(result.exit_code, os.fspath(path))
    if result.exit_code == LAST_ERRNO + 1:
        raise PermissionError(errno.EACCES, result.stderr.strip(), os.fspath(path))
    if result.exit_code:
        raise CommandLost(f"something in the sandbox killed the process that had {path} open")
    return result
