"""Runs the asynchronous client for code that blocks."""

import asyncio
import threading
from collections.abc import Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from typing import Any, TypeVar

from ._errors import BrokerError, LongshoreError
from ._process import Process

T = TypeVar("T")


class Loop:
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

    def call(self, work: Coroutine[Any, Any, T]) -> T:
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
    def enter(self, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
        value = self.call(manager.__aenter__())
        try:
            yield value
        except BaseException:
            # The block's own exception is the one that its caller needs.
            with suppress(LongshoreError):
                self._leave(manager)
            raise
        self._leave(manager)

    def _leave(self, manager: AbstractAsyncContextManager[T]) -> None:
        # A forked child that leaves the block must not end what its parent still uses.
        if self._process.is_this_one():
            self.call(manager.__aexit__(None, None, None))
