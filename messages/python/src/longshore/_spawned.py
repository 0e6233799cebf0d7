"""A command that runs while its caller goes on."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from types import TracebackType
from typing import Self

from ._commands import SIGKILL, Command, ExecResult, Piece

# `wait` reads no further than this ahead of someone who iterates over the output.
READ_AHEAD_BYTES = 1 << 20


class Process:
    """Get one from `Sandbox.spawn`. A command whose output nobody takes soon stands still.

    As a context manager it kills the command at the end of the block.
    """

    def __init__(self, command: Command, pieces: list[Piece], max_output: int) -> None:
        self._command, self._max_output = command, max_output
        self._unread, self._unread_bytes = deque(pieces), sum(len(data) for _, data in pieces)
        self._readers, self._is_truncated = 0, False
        self._has_read = asyncio.Event()
        self._reading, self._writing = asyncio.Lock(), asyncio.Lock()
        self._is_write_cut = False

    async def write(self, data: bytes | str) -> None:
        """Returns once the sandbox has the data. It raises `BrokenPipeError` if none is wanted."""
        async with self._writing:
            if self._is_write_cut:
                raise BrokenPipeError("an earlier write was cancelled halfway")
            self._is_write_cut = True
            is_taken = await self._command.write(as_bytes(data), is_last=False)
            self._is_write_cut = False
        if not is_taken:
            raise BrokenPipeError("the command has ended, or its input is closed")

    async def close_input(self) -> None:
        """On a terminal, this types Ctrl-D."""
        async with self._writing:
            # A cancelled write may have arrived all the same, and only an answer tells.
            await self._command.refresh_input()
            await self._command.write(b"", is_last=True)

    async def output(self) -> AsyncIterator[Piece]:
        """Gives `(stream, data)` until the command ends. `stream` is `stdout` or `stderr`."""
        self._readers += 1
        try:
            while self._unread or not self._command.end:
                if self._unread:
                    yield self._pop()
                else:
                    await self._fetch()
        finally:
            self._readers -= 1
            self._has_read.set()

    async def resize(self, rows: int, columns: int) -> None:
        await self._command.tell(resize={"rows": rows, "columns": columns})

    async def kill(self, signal: int = SIGKILL) -> None:
        """Signals the command, and all that it has started."""
        await self._command.tell(signal=int(signal))

    async def wait(self) -> ExecResult:
        """The result has the output that `output` has not given, up to `max_output` in all."""
        while not self._command.end:
            if self._readers and self._unread_bytes > READ_AHEAD_BYTES:
                self._has_read.clear()
                await self._has_read.wait()
                continue
            await self._fetch()
            while not self._readers and self._unread_bytes > self._max_output:
                self._drop(self._unread_bytes - self._max_output)
        stdout, stderr = (
            b"".join(data for stream, data in self._unread if stream == wanted)
            for wanted in ("stdout", "stderr")
        )
        return self._command.result(stdout, stderr, self._is_truncated)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._command.discard()

    async def _fetch(self) -> None:
        # Whoever holds the lock is fetching for everyone.
        is_being_fetched = self._reading.locked()
        async with self._reading:
            if not is_being_fetched and not self._command.end:
                for piece in await self._command.read():
                    self._unread.append(piece)
                    self._unread_bytes += len(piece[1])
                if self._command.end:
                    self._command.finish()

    def _pop(self) -> Piece:
        piece = self._unread.popleft()
        self._unread_bytes -= len(piece[1])
        self._has_read.set()
        return piece

    def _drop(self, count: int) -> None:
        stream, data = self._pop()
        self._is_truncated = True
        if rest := data[count:]:
            self._unread.appendleft((stream, rest))
            self._unread_bytes += len(rest)


def as_bytes(data: bytes | str) -> bytes:
    if isinstance(data, str):
        return data.encode()
    return data if isinstance(data, bytes) else bytes(memoryview(data))
