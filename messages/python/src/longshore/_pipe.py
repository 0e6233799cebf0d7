"""A session with `longshore local`, which runs as a child of this process."""

import asyncio
import json
import logging
import shutil
import socket
import subprocess
import uuid
from contextlib import suppress
from importlib import metadata

from ._errors import BrokerError
from ._session import Depth, Incoming, Receiver, TryAgain

log = logging.getLogger("longshore")

POOL = "local"
# The child needs no more than this to remove its sandboxes, unless the engine hangs.
CLOSE_SECS = 90
BUFFER_BYTES = 4 << 20


class Child:
    """How to start the child. One that is started again carries on with the same sandboxes."""

    is_local = True

    def __init__(self, flags: list[str]) -> None:
        self._flags = ["local", f"--program={uuid.uuid4()}", *flags]

    def __str__(self) -> str:
        return "the local worker"

    async def open(self, receive: Receiver) -> "PipeSession":
        (ours, its), (our_log, its_log) = socket.socketpair(), socket.socketpair()
        try:
            with its, its_log:
                process = self._start(its, its_log)
        except OSError as error:
            ours.close()
            our_log.close()
            raise BrokerError(f"cannot start {self}: {error}") from None
        reader, writer = await asyncio.open_unix_connection(sock=ours, limit=BUFFER_BYTES)
        lines, log_writer = await asyncio.open_unix_connection(sock=our_log)
        try:
            if await reader.readline():
                return PipeSession(process, (reader, writer), (lines, log_writer), receive)
            said = (await lines.read()).decode(errors="replace").strip().removeprefix("error: ")
            process.wait()
            raise BrokerError(f"cannot start {self}: {said or 'it has ended without a word'}")
        except BaseException:
            writer.close()
            log_writer.close()
            raise

    def _start(self, pipe: socket.socket, log: socket.socket) -> subprocess.Popen[bytes]:
        # In a session of its own, it outlives a kill of this process's whole group.
        return subprocess.Popen(
            [_program(), *self._flags],
            stdin=pipe.fileno(),
            stdout=pipe.fileno(),
            stderr=log.fileno(),
            start_new_session=True,
        )


def _program() -> str:
    """A virtual environment that was never activated is not on the `PATH`."""
    with suppress(metadata.PackageNotFoundError):
        for file in metadata.files("longshore-worker") or []:
            if file.name == "longshore" and (found := shutil.which(str(file.locate()))):
                return found
    if found := shutil.which("longshore"):
        return found
    raise FileNotFoundError(
        "the program `longshore` is missing; install the wheel longshore-worker, or put it on PATH"
    )


Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class PipeSession:
    def __init__(
        self, process: subprocess.Popen[bytes], pipe: Streams, lines: Streams, receive: Receiver
    ) -> None:
        self._process, self._writer, self._log_writer = process, pipe[1], lines[1]
        self._reading = asyncio.create_task(self._read(pipe[0], receive))
        self._logging = asyncio.create_task(_log(lines[0]))
        self._deliveries: set[asyncio.Task[None]] = set()
        self.lost = asyncio.Event()

    async def _read(self, reader: asyncio.StreamReader, receive: Receiver) -> None:
        with suppress(OSError, EOFError):
            while True:
                header = json.loads(await reader.readuntil())
                body = await reader.readexactly(header["bytes"])
                message = Incoming(
                    body, header["correlation_id"], header["topic"], header["repeated"]
                )
                # A progress callback may take its time.
                task = asyncio.create_task(receive(message))
                self._deliveries.add(task)
                task.add_done_callback(self._deliveries.discard)
        self.lost.set()

    async def close(self) -> None:
        """The child takes the end of its input for the end of this program."""
        self.lost.set()
        try:
            with suppress(OSError):
                if not self._writer.is_closing():
                    self._writer.write_eof()
            await asyncio.wait([self._reading], timeout=CLOSE_SECS)
            if self._reading.done():
                self._process.wait()
        finally:
            for task in (self._reading, self._logging):
                task.cancel()
            self._writer.close()
            self._log_writer.close()

    async def publish(self, queue: str, body: bytes, correlation_id: str) -> None:
        if self.lost.is_set():
            raise TryAgain
        kind = queue.split(".")[1]
        header = {"queue": kind, "correlation_id": correlation_id, "bytes": len(body)}
        try:
            self._writer.write(json.dumps(header).encode() + b"\n" + body)
            await self._writer.drain()
        except OSError:
            raise TryAgain from None

    async def publish_call(
        self, queue: str, body: bytes, correlation_id: str, is_bulk: bool
    ) -> None:
        await self.publish(queue, body, correlation_id)

    async def depth(self, queue: str) -> Depth | None:
        return None

    async def subscribe(self, pool: str) -> None:
        """The child sends all progress events."""


async def _log(lines: asyncio.StreamReader) -> None:
    with suppress(OSError, ValueError):
        async for line in lines:
            log.warning("%s", line.decode(errors="replace").rstrip())
