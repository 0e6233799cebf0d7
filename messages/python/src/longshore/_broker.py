"""Requests that are sent again until they are answered, over a connection that is reopened."""

import asyncio
import hashlib
import inspect
import logging
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from ._errors import BrokerError, PoolNotFound
from ._events import Progress
from ._process import Process, chance
from ._session import Address, Incoming, NoQueue, Session, TryAgain
from ._wire import control_queue, decode, encode, jobs_queue

log = logging.getLogger("longshore")

ProgressCallback = Callable[[Progress], object]

RETRY_SECS = 0.2
LONGEST_RECONNECT_SECS = 2.0
LONGEST_RESEND_SECS = 900.0


@dataclass(eq=False)
class Request:
    """A job or a control message, and how far it has come."""

    pool: str
    queue: str
    job_id: str
    body: bytes = field(repr=False)
    resend_after: float
    on_progress: ProgressCallback | None = None
    # This is called when the pool asks for the job's uploads.
    on_upload: Callable[[Progress], None] | None = None
    correlation_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    sends: int = 0
    made_at: float = field(default_factory=time.monotonic)
    # The replies to it go to the queue of this session.
    session: Session | None = None
    is_stored: asyncio.Event = field(default_factory=asyncio.Event)
    reply: Incoming | None = None
    # This is set when the reply comes, or when the queue that it would have come to is lost.
    has_news: asyncio.Event = field(default_factory=asyncio.Event)

    async def report(self, progress: Progress) -> None:
        if self.on_progress and not self.reply:
            try:
                if inspect.isawaitable(result := self.on_progress(progress)):
                    await result
            except Exception:
                # A fault in a progress display should not cost the job.
                log.exception("the progress callback of job %r failed", self.job_id)


def pool_not_found(pool: str) -> PoolNotFound:
    return PoolNotFound(
        f"the broker has no pool {pool!r}. Check the name and the vhost. "
        f"A new pool needs a worker, or `longshore declare --pool {pool}`"
    )


class Broker:
    def __init__(self, address: Address) -> None:
        self._address, self.is_local = address, address.is_local
        self.process = Process()
        self._session: Session | None = None
        self._keeper: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()
        self._is_closed = False
        self._requests: dict[str, Request] = {}
        self._listeners: dict[str, asyncio.Queue[Incoming | None]] = {}
        self._watchers: dict[tuple[str, str], list[Request]] = {}

    async def open(self) -> None:
        """Tries only once, so that a wrong address or login is an error at once."""
        self._session = await self._address.open(self._receive)
        self._keeper = asyncio.create_task(self._keep_connected(self._session))

    async def close(self) -> None:
        self._is_closed = True
        if self._keeper:
            self._keeper.cancel()
            await asyncio.wait([self._keeper])
        self._announce_change()
        if self._session:
            await self._session.close()

    async def session(self) -> Session:
        """Waits for as long as the broker is away."""
        self.process.require()
        while not self._is_closed:
            if (
                self._session
                and self._keeper
                and (self._keeper.cancelling() or self._keeper.done())
            ):
                # `asyncio.run` cancels every task at its end, while sandboxes are still to release.
                self._session.lost.set()
                self._keeper = asyncio.create_task(self._keep_connected(self._session))
            if self._session and not self._session.lost.is_set():
                return self._session
            await self._changed.wait()
        raise BrokerError("the client is closed; use it only inside its `with` block")

    @contextmanager
    def listen(self, correlation_id: str) -> Iterator[asyncio.Queue[Incoming | None]]:
        """Gives the replies with this id, and `None` whenever one may have been lost."""
        self._listeners[correlation_id] = replies = asyncio.Queue[Incoming | None]()
        try:
            yield replies
        finally:
            del self._listeners[correlation_id]

    async def ask(self, request: Request) -> Incoming:
        """Sends the request until its reply comes. The pool gives a job one verdict regardless."""
        key = (request.pool, request.job_id)
        self._requests[request.correlation_id] = request
        if request.on_progress:
            self._watchers.setdefault(key, []).append(request)
        try:
            patience = request.resend_after
            while request.reply is None:
                await self._send(request, is_due=True)
                # Each wait is twice as long as the last, so that a backlog gets few duplicates.
                resend_at = time.monotonic() + patience * chance.uniform(1, 1.25)
                while await _has_lost_session(request, resend_at):
                    await self._send(request, is_due=False)
                patience = max(patience, min(2 * patience, LONGEST_RESEND_SECS))
            return request.reply
        finally:
            del self._requests[request.correlation_id]
            if request.on_progress:
                self._watchers[key].remove(request)
                if not self._watchers[key]:
                    del self._watchers[key]

    async def _send(self, request: Request, is_due: bool) -> None:
        is_job = request.queue == jobs_queue(request.pool)
        while request.reply is None:
            session = await self.session()
            if request.reply is not None:
                return
            request.has_news.clear()
            try:
                if request.on_progress:
                    await session.subscribe(request.pool)
                if is_job and request.sends and request.session is not session:
                    await _ask_for_verdict(request, session)
                request.session = session
                if is_due or not is_job or self.is_local:
                    request.sends += 1
                    await session.publish(request.queue, request.body, request.correlation_id)
            except NoQueue:
                raise pool_not_found(request.pool) from None
            except TryAgain:
                await asyncio.sleep(RETRY_SECS)
            else:
                request.is_stored.set()
                return

    async def _receive(self, message: Incoming) -> None:
        if message.topic is not None:
            pool, _, job_id = message.topic.split(".", 2)
            for watcher in list(self._watchers.get((pool, job_id), [])):
                # An upload reports its own progress, which knows the totals.
                if (progress := decode(message.body, Progress)).activity != "uploading":
                    await watcher.report(progress)
        elif replies := self._listeners.get(message.correlation_id or ""):
            replies.put_nowait(message)
        elif (request := self._requests.get(message.correlation_id or "")) and not request.reply:
            if request.on_upload and (news := decode(message.body, Progress)).kind == "progress":
                return request.on_upload(news)
            request.reply = message
            request.is_stored.set()
            request.has_news.set()

    async def _keep_connected(self, session: Session) -> None:
        while True:
            await session.lost.wait()
            log.warning("lost %s; connecting again", self._address)
            await session.close()
            self._session = session = await self._reconnect()
            log.info("connected to %s again", self._address)
            self._announce_change()

    async def _reconnect(self) -> Session:
        pause, last_reason = RETRY_SECS, ""
        while True:
            await asyncio.sleep(pause * chance.uniform(0.5, 1))
            try:
                return await self._address.open(self._receive)
            except BrokerError as error:
                if str(error) != last_reason:
                    log.warning("%s", error)
                pause, last_reason = min(2 * pause, LONGEST_RECONNECT_SECS), str(error)

    def _announce_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
        for request in self._requests.values():
            request.has_news.set()
        for replies in self._listeners.values():
            replies.put_nowait(None)


async def _has_lost_session(request: Request, until: float) -> bool:
    """Gives `False` once the reply has come, or the time is over."""
    with suppress(TimeoutError):
        async with asyncio.timeout(until - time.monotonic()):
            await request.has_news.wait()
    return request.reply is None and request.has_news.is_set() and time.monotonic() < until


async def _ask_for_verdict(job: Request, session: Session) -> None:
    """The job itself would queue behind all others, while its sandbox's lease runs out."""
    message = {"verdict": job.job_id, "sha256": hashlib.sha256(job.body).hexdigest()}
    await session.publish(control_queue(job.pool), encode(message), job.correlation_id)
