"""Commands that go on between a model's turns."""

import asyncio
import codecs
import time
from contextlib import suppress

from agents.sandbox.errors import PtySessionNotFoundError
from agents.sandbox.session.pty_types import (
    PTY_PROCESSES_MAX,
    PtyExecUpdate,
    allocate_pty_process_id,
    process_id_to_prune_from_meta,
    truncate_text_by_tokens,
)

import longshore

# With this much output that no turn has taken, a command stands still.
MAX_UNREAD_BYTES = 32 << 20


class Terminal:
    def __init__(self, process: longshore.Process, has_input: bool) -> None:
        self.process, self.has_input, self.used_at = process, has_input, time.monotonic()
        self._unread, self._has_room = bytearray(), asyncio.Event()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.reading = asyncio.create_task(self._read())

    async def _read(self) -> int:
        async for _, data in self.process.output():
            self._unread += data
            while len(self._unread) > MAX_UNREAD_BYTES:
                self._has_room.clear()
                await self._has_room.wait()
        return (await self.process.wait()).exit_code

    async def take(self, wait_ms: int) -> str:
        """What it has printed by its end, or by the end of that wait."""
        await asyncio.wait([self.reading], timeout=wait_ms / 1000)
        text = self._decoder.decode(self._unread, final=self.reading.done())
        self._unread, self.used_at = bytearray(), time.monotonic()
        self._has_room.set()
        return text

    async def close(self) -> None:
        self.reading.cancel()
        await asyncio.gather(self.reading, return_exceptions=True)
        with suppress(longshore.LongshoreError):
            await self.process.kill()


class Terminals:
    """One session's, by the numbers that the model knows them by."""

    def __init__(self) -> None:
        self._open: dict[int, Terminal] = {}

    async def add(self, terminal: Terminal) -> int:
        uses = [(key, it.used_at, it.reading.done()) for key, it in self._open.items()]
        number = allocate_pty_process_id(set(self._open))
        self._open[number] = terminal
        if len(uses) >= PTY_PROCESSES_MAX and (oldest := process_id_to_prune_from_meta(uses)):
            await self._open.pop(oldest).close()
        return number

    def __getitem__(self, number: int) -> Terminal:
        if number not in self._open:
            raise PtySessionNotFoundError(session_id=number)
        return self._open[number]

    async def update(self, number: int, wait_ms: int, max_tokens: int | None) -> PtyExecUpdate:
        terminal = self[number]
        text, tokens = truncate_text_by_tokens(await terminal.take(wait_ms), max_tokens)
        if not terminal.reading.done():
            return PtyExecUpdate(number, text.encode(), None, tokens)
        self._open.pop(number, None)
        if terminal.reading.cancelled():
            raise PtySessionNotFoundError(session_id=number)
        return PtyExecUpdate(None, text.encode(), terminal.reading.result(), tokens)

    async def close(self) -> None:
        terminals, self._open = self._open, {}
        await asyncio.gather(*(each.close() for each in terminals.values()))
