"""Frameworks start and end a sandbox in separate calls, where the client has one block."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from typing import Generic, Self, TypeVar

import longshore

T = TypeVar("T")
Opener = Callable[[], AbstractAsyncContextManager[longshore.Client]]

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


class SharedClient:
    """A share in the one client that an event loop has. That closes with its last share."""

    def __init__(self, opener: Opener = longshore.connect_or_local) -> None:
        self._key = asyncio.get_running_loop(), opener
        if self._key not in _clients or _clients[self._key][0].is_over:
            _clients[self._key] = Block(opener()), set()
        self._block, self._shares = _clients[self._key]
        self._shares.add(self)

    async def __aenter__(self) -> longshore.Client:
        try:
            return await self._block.value()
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
    tuple[asyncio.AbstractEventLoop, Opener], tuple[Block[longshore.Client], set[SharedClient]]
] = {}


class Held:
    """A sandbox whose lease is renewed until `release`, or until this program ends."""

    client: longshore.Client
    box: longshore.Sandbox

    def __init__(self, job: longshore.Job, opener: Opener) -> None:
        self._job, self._opener, self._stack = job, opener, AsyncExitStack()
        self._block = Block(self)

    @classmethod
    async def start(cls, job: longshore.Job, opener: Opener = longshore.connect_or_local) -> Self:
        held = cls(job, opener)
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
            self.client = await stack.enter_async_context(SharedClient(self._opener))
            ttl_secs = self._job.ttl_secs or (LOCAL_TTL_SECS if self.client.is_local else None)
            job = self._job.model_copy(update={"ttl_secs": ttl_secs})
            self.box = await stack.enter_async_context(self.client.sandbox(job))
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        # The calls that it mattered to have told of the loss.
        with suppress(longshore.SandboxLost):
            await self._stack.aclose()
