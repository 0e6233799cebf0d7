"""Sends a job's trees from this machine when its pool asks for them. docs/calls.md has the steps."""

import asyncio
import errno
import functools
import logging
import os
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import zstandard

from ._broker import Broker, Request
from ._calls import Answer, call
from ._cutting import Batch, Part, Piece, Totals, cut
from ._errors import JobTooLarge, LongshoreError
from ._events import Progress
from ._jobs import Job, Source
from ._packed import Packed
from ._selection import Changed
from ._wire import AnyJob, encode

log = logging.getLogger("longshore")

# So many batches of a client are under way at a time, and the broker holds one call of each.
WINDOW, READERS = 4, 2
MAX_STEP_BYTES = 1 << 20
HEARTBEAT_SECS, REPORT_SECS = 1.0, 0.25
LEAST_SLACK_SECS, SILENCE_SECS = 5.0, 300.0
# A tree that changes while it is read gets this many more tries, as on a worker.
PAUSES = (0.2, 1.0)


@dataclass
class Tree:
    """One source on its way, and how far it has come."""

    id: str
    path: str
    parts: Callable[[], Iterator[Part]]
    totals: Totals = field(default=Totals(0, 0))
    read: Totals = field(default=Totals(0, 0))
    uploaded_bytes: int = 0


def trees_of(job: AnyJob, fields: dict[str, Any], is_local: bool) -> list[Tree]:
    """Decides how each source of this machine travels, and writes that into `fields`."""
    given = job.sources if isinstance(job, Job) else job.get("sources")
    if not isinstance(given, Sequence) or not isinstance(fields.get("sources"), list):
        return []
    trees, has_room = [], _fits(fields)
    for source, own in zip(fields["sources"], given, strict=True):
        packed = own._packed if isinstance(own, Source) else Packed()
        if packed.path and not has_room and source.pop("archive", None):
            source |= {"path": packed.path, "upload": {}}
        if not isinstance(source, dict) or source.get("upload") is None:
            continue
        # An archive travels as the file that it is, and the worker selects from its members.
        tree = {"path": source["archive"].get("path")} if source.get("archive") else source
        if not isinstance(tree.get("path"), str):
            raise TypeError("this client uploads only a `path` or an `archive.path`")
        if is_local and not packed.path:
            del source["upload"]
            continue
        source["upload"] = {"id": uuid.uuid4().hex}
        parts = packed.parts if packed.path else functools.partial(cut, tree)
        trees.append(Tree(source["upload"]["id"], tree["path"], parts))
    return trees


def _fits(fields: dict[str, Any]) -> bool:
    try:
        # The client still adds a few small fields.
        encode(fields | {"spare": " " * 1024})
    except JobTooLarge:
        return False
    return True


class Uploads:
    """What the uploads of one client share."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self.window, self.readers = asyncio.Semaphore(WINDOW), asyncio.Semaphore(READERS)
        # Jobs with the same tree take turns, so that only the first has to send it.
        self.turns = WeakValueDictionary[tuple[str, str], asyncio.Lock]()
        # How long the last pieces took. On a slow line, sending again too soon would choke it.
        self._round_trip = 0.0

    async def call(self, job: Request, step: dict[str, Any], data: bytes = b"") -> Answer:
        fields = {"call": "upload", "job_id": job.job_id, "upload": step, "zstd": bool(data)}
        began, slack = time.monotonic(), max(LEAST_SLACK_SECS, 1.5 * self._round_trip)
        answer = await call(self._broker, job.pool, fields, data, SILENCE_SECS, slack)
        if data:
            self._round_trip = time.monotonic() - began
        return answer


class Sender:
    """Serves one job, until it is stopped."""

    def __init__(self, uploads: Uploads, job: Request, trees: list[Tree]) -> None:
        self._uploads, self._job, self._trees = uploads, job, trees
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._reported_at = 0.0

    def answer(self, request: Progress) -> None:
        self._request = request
        for tree in self._trees:
            if tree.id not in self._tasks or self._tasks[tree.id].done():
                self._tasks[tree.id] = asyncio.create_task(self._serve(tree))

    def stop(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def _serve(self, tree: Tree) -> None:
        try:
            if await self._step(tree):
                await _first_of(self._show_life(tree), self._send(tree))
        except LongshoreError as error:
            # The pool asks again, or fails the job.
            log.warning("cannot upload a source of job %r: %s", self._job.job_id, error)

    async def _step(self, tree: Tree, data: bytes = b"", /, **fields: object) -> bool:
        """Says whether the pool wants more."""
        step = {"id": tree.id, "path": tree.path} | fields
        return bool((await self._uploads.call(self._job, step, data)).fields.get("wanted"))

    async def _show_life(self, tree: Tree) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECS)
            if not await self._step(tree):
                return

    async def _send(self, tree: Tree) -> None:
        turn = self._uploads.turns.setdefault((self._job.pool, tree.path), asyncio.Lock())
        async with turn, self._uploads.readers:
            for pause in (*PAUSES, None):
                try:
                    return await self._send_once(tree)
                except LongshoreError:
                    raise
                except Exception as error:  # noqa: BLE001
                    if pause is None or not isinstance(error, Changed):
                        await self._step(tree, error=_explain(error, tree.path))
                        return None
                    await asyncio.sleep(pause)

    async def _send_once(self, tree: Tree) -> None:
        parts, window = tree.parts(), self._uploads.window
        offers: set[asyncio.Task[None]] = set()
        try:
            while not isinstance(part := await asyncio.to_thread(next, parts), dict):
                if isinstance(part, Totals):
                    tree.totals = part
                    if not await self._step(tree, files=part.files, bytes=part.bytes):
                        return
                    continue
                for done in [each for each in offers if each.done()]:
                    offers.remove(done)
                    done.result()
                await window.acquire()
                offers.add(offer := asyncio.create_task(self._offer(tree, part)))
                offer.add_done_callback(lambda _: window.release())
            await asyncio.gather(*offers)
            await self._report(is_due=True)
            await self._step(tree, tree=part)
        finally:
            for offer in offers:
                offer.cancel()

    async def _offer(self, tree: Tree, batch: Batch) -> None:
        step = {"id": tree.id, "path": tree.path, "offer": [piece for piece, _ in batch.pieces]}
        lacking = (await self._uploads.call(self._job, step)).fields.get("lacking", [])
        for pieces, data in _in_steps([batch.pieces[index] for index in lacking]):
            compressed = await asyncio.to_thread(zstandard.compress, data, 1)
            await self._step(tree, compressed, pieces=pieces)
            tree.uploaded_bytes += len(data)
        tree.read = max(tree.read, batch.read)
        await self._report(is_due=time.monotonic() > self._reported_at + REPORT_SECS)

    async def _report(self, is_due: bool) -> None:
        if is_due:
            self._reported_at, trees = time.monotonic(), self._trees
            counts = {
                "files": sum(tree.read.files for tree in trees),
                "bytes": sum(tree.read.bytes for tree in trees),
                "total_files": sum(tree.totals.files for tree in trees),
                "total_bytes": sum(tree.totals.bytes for tree in trees),
                "uploaded_bytes": sum(tree.uploaded_bytes for tree in trees),
            }
            await self._job.report(self._request.model_copy(update=counts))


async def _first_of(*works: Awaitable[None]) -> None:
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*done)
    finally:
        for task in tasks:
            task.cancel()


def _in_steps(pieces: list[tuple[Piece, bytes]]) -> Iterator[tuple[list[Piece], bytes]]:
    while pieces:
        count = size = 0
        while count < len(pieces) and (size := size + len(pieces[count][1])) <= MAX_STEP_BYTES:
            count += 1
        taken, pieces = pieces[:count], pieces[count:]
        yield [piece for piece, _ in taken], b"".join(data for _, data in taken)


def _explain(error: Exception, top: str) -> dict[str, str]:
    """The error that the worker would give for a path of its own."""
    if not isinstance(error, OSError) or error.filename is None:
        return {"code": "source_unreadable", "message": _text(f"{top}: {error}"), "path": top}
    path = _text(os.path.normpath(os.fsdecode(error.filename)))
    if isinstance(error, Changed):
        code, words = "source_changed", f"{error.strerror}; stop what writes to it, or exclude it"
    elif isinstance(error, FileNotFoundError | NotADirectoryError):
        code, words, path = "source_not_found", "does not exist on this machine", top
    elif error.errno in (errno.ENAMETOOLONG, errno.EMFILE):
        code, words = "limit_exceeded", f"lies too deep ({error.strerror}); exclude it"
    else:
        advice = "; grant access, exclude it, or set `unreadable` to `skip`"
        code, words = "source_unreadable", f"cannot be read: {error.strerror}"
        words += advice if isinstance(error, PermissionError) else ""
    return {"code": code, "message": f"{path} {words}", "path": path}


def _text(text: str) -> str:
    return os.fsencode(text[:8000]).decode(errors="backslashreplace")
