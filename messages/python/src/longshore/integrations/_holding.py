"""Frameworks start and end a sandbox in separate calls, where the client has one block."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from typing import Generic, Self, TypeVar

import longshore

from ._preparing import Preparations, from_snapshot

T = TypeVar("T")
Opener = Callable[[], AbstractAsyncContextManager[longshore.Client]]
Shared = tuple[longshore.Client, Preparations]

# The frameworks' own providers keep all of a command's output. A sandbox is not trusted that far.
MAX_OUTPUT = 256 << 20
# A local sandbox goes with its program anyway, so a loop that is blocked need not cost it.
LOCAL_TTL_SECS = 7 * 86_400


class Block(Generic[T]):
    """Stays inside a context manager, in a task of its own, until it is told to leave.

    So the manager ends properly even if its user is cancelled, or forgets it until the loop ends.
    """

    def __init__(self, manager: AbstractAsyncContextManager[T]) -> None:
        self._entered: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._stay(manager))
        _staying.add(self._task)
        self._task.add_done_callback(_staying.discard)

    async def _stay(self, manager: AbstractAsyncContextManager[T]) -> None:
        try:
            async with manager as value:
                self._entered.set_result(value)
                await asyncio.Event().wait()
        except Exception as error:  # noqa: BLE001
            if not self._entered.done():
                self._entered.set_exception(error)
        finally:
            self._entered.cancel()

    @property
    def is_over(self) -> bool:
        return self._task.done() or self._task.cancelling() > 0

    async def value(self) -> T:
        return await asyncio.shield(self._entered)

    async def leave(self) -> None:
        if not self.is_over:
            self._task.cancel()
        await asyncio.wait([self._task])


# The loop itself keeps only weak references to its tasks.
_staying: set[asyncio.Task[None]] = set()


@asynccontextmanager
async def _opened(opener: Opener) -> AsyncIterator[Shared]:
    async with opener() as client:
        preparations = Preparations(client)
        try:
            yield client, preparations
        finally:
            await preparations.close()


class SharedClient:
    """A share in the one client that an event loop has. That closes with its last share."""

    def __init__(self, opener: Opener = longshore.connect_or_local) -> None:
        self._key = asyncio.get_running_loop(), opener
        if self._key not in _clients or _clients[self._key][0].is_over:
            _clients[self._key] = Block(_opened(opener)), set()
        self._block, self._shares = _clients[self._key]
        self._shares.add(self)

    async def __aenter__(self) -> longshore.Client:
        try:
            client, self.preparations = await self._block.value()
            return client
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        self._shares.discard(self)
        if not self._shares:
            if _clients.get(self._key, [None])[0] is self._block:
                del _clients[self._key]
            await self._block.leave()


_clients: dict[
    tuple[asyncio.AbstractEventLoop, Opener], tuple[Block[Shared], set[SharedClient]]
] = {}


class Held:
    """A sandbox whose lease is renewed until `release`, or until this program ends."""

    client: longshore.Client
    box: longshore.Sandbox
    is_prepared = False

    def __init__(self, job: longshore.Job, opener: Opener, shared: longshore.Job | None) -> None:
        self._job, self._opener, self._shared, self._stack = job, opener, shared, AsyncExitStack()
        self._block = Block(self)

    @classmethod
    async def start(
        cls,
        job: longshore.Job,
        opener: Opener = longshore.connect_or_local,
        *,
        shared: longshore.Job | None = None,
    ) -> Self:
        """Where it can, this has a snapshot of `shared` in place of the job's sources and set-up."""
        held = cls(job, opener, shared)
        try:
            await held._block.value()
        except BaseException:
            await held.release()
            raise
        return held

    async def release(self) -> None:
        await self._block.leave()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            self.client = await stack.enter_async_context(share := SharedClient(self._opener))
            ttl_secs = self._job.ttl_secs or (LOCAL_TTL_SECS if self.client.is_local else None)
            job = self._job.model_copy(update={"ttl_secs": ttl_secs})
            child = await self._child(stack, job, share.preparations)
            self.is_prepared = child is not None
            self.box = child or await stack.enter_async_context(self.client.sandbox(job))
            self._stack = stack.pop_all()
        return self

    async def _child(
        self, stack: AsyncExitStack, job: longshore.Job, preparations: Preparations
    ) -> longshore.Sandbox | None:
        """A snapshot that has been evicted is made once more."""
        if self._shared is None:
            return None
        snapshot_id = None
        for _ in range(2):
            if not (snapshot_id := await preparations.snapshot_of(self._shared, lost=snapshot_id)):
                break
            try:
                starting = self.client.sandbox(from_snapshot(job, snapshot_id))
                return await stack.enter_async_context(starting)
            except longshore.JobFailed as failure:
                if failure.code != "snapshot_not_found":
                    raise
        return None

    async def __aexit__(self, *_: object) -> None:
        # The calls that it mattered to have told of the loss.
        with suppress(longshore.SandboxLost):
            await self._stack.aclose()
