"""The client for code without asyncio. It has the methods and the arguments of `longshore.Client`.

A thread in the background keeps the connection and renews the leases, so the calling code may block
for as long as it likes. Any number of threads can share one client, but each process needs its own.
"""

import asyncio
import threading
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from ssl import SSLContext
from typing import Any, TypeVar

from . import _client
from ._broker import ProgressCallback
from ._errors import BrokerError, LongshoreError
from ._events import Lease, Sandbox, Verdict
from ._process import Process
from ._wire import AnyJob

__all__ = ["Client", "connect"]

_T = TypeVar("_T")


class _Loop:
    """An event loop on a thread of its own."""

    def __init__(self) -> None:
        self._process = Process()
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._stopping = asyncio.Event()
        self._is_stopped, self._lock = False, threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="longshore", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        with self._runner:
            self._runner.run(self._stopping.wait())

    def stop(self) -> None:
        if not self._process.is_this_one():
            return
        with self._lock:
            self._is_stopped = True
            self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    def call(self, work: Coroutine[Any, Any, _T]) -> _T:
        try:
            self._process.require()
            if threading.current_thread() is self._thread:
                raise RuntimeError("a progress callback must not call the client that calls it")
            with self._lock:
                if self._is_stopped:
                    raise BrokerError("the client is closed; use it only inside its `with` block")
                future = asyncio.run_coroutine_threadsafe(work, self._loop)
        except Exception:
            work.close()
            raise
        try:
            return future.result()
        finally:
            # After Ctrl-C, this calls the job off.
            future.cancel()

    @contextmanager
    def enter(self, manager: AbstractAsyncContextManager[_T]) -> Iterator[_T]:
        value = self.call(manager.__aenter__())
        try:
            yield value
        except BaseException:
            # The block's own exception is the one that its caller needs.
            with suppress(LongshoreError):
                self._leave(manager)
            raise
        self._leave(manager)

    def _leave(self, manager: AbstractAsyncContextManager[_T]) -> None:
        # A forked child that leaves the block must not end what its parent still uses.
        if self._process.is_this_one():
            self.call(manager.__aexit__(None, None, None))


@contextmanager
def connect(
    url: str | None = None,
    pools: Sequence[str] | None = None,
    *,
    ssl_context: SSLContext | None = None,
    resend_after: float = _client.RESEND_AFTER_SECS,
) -> Iterator["Client"]:
    """Connects to the broker, as `longshore.connect` does."""
    loop = _Loop()
    try:
        manager = _client.connect(url, pools, ssl_context=ssl_context, resend_after=resend_after)
        with loop.enter(manager) as client:
            yield Client(loop, client)
    finally:
        loop.stop()


class Client:
    """Get one from `connect`. A progress callback runs on the client's thread, so keep it short."""

    def __init__(self, loop: _Loop, client: _client.Client) -> None:
        self._loop, self._client = loop, client

    def run(
        self,
        job: AnyJob,
        *,
        pool: str | None = None,
        on_progress: ProgressCallback | None = None,
        timeout: float | None = None,
    ) -> Verdict:
        """Runs a job, and gives its verdict if it succeeded. Otherwise it raises `JobFailed`."""
        running = self._client.run(job, pool=pool, on_progress=on_progress, timeout=timeout)
        return self._loop.call(running)

    @contextmanager
    def sandbox(
        self,
        job: AnyJob,
        *,
        pool: str | None = None,
        on_progress: ProgressCallback | None = None,
        timeout: float | None = None,
    ) -> Iterator[Sandbox]:
        """Runs a job as `run` does, and keeps its container until the block ends in any way."""
        manager = self._client.sandbox(job, pool=pool, on_progress=on_progress, timeout=timeout)
        with self._loop.enter(manager) as sandbox:
            yield sandbox

    def renew(self, job_id: str, ttl_secs: int, *, pool: str | None = None) -> Lease:
        """Makes the job's container end in `ttl_secs`. It raises `SandboxLost` if that is gone."""
        return self._loop.call(self._client.renew(job_id, ttl_secs, pool=pool))

    def release(self, job_id: str, *, pool: str | None = None) -> Lease:
        """Removes the job's container now. A job that has no verdict yet fails as `cancelled`."""
        return self._loop.call(self._client.release(job_id, pool=pool))
