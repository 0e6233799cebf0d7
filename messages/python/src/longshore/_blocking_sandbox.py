"""A sandbox and a process for code without asyncio."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from pydantic import PrivateAttr

from . import _sandbox, _spawned
from ._commands import Piece
from ._events import Container, Verdict
from ._loop import Loop

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """The method of the asynchronous twin, with the same arguments."""

    @functools.wraps(method)
    def wait_for(self: Any, /, *arguments: P.args, **options: P.kwargs) -> T:
        if callback := options.get("on_output"):
            # On the client's own thread, a slow callback would hold up the renewals.
            options["on_output"] = functools.partial(asyncio.to_thread, callback)  # type: ignore[arg-type]
        loop, twin = self._twin()
        result: T = loop.call(method(twin, *arguments, **options))
        return result

    return wait_for


class Process:
    """It has the methods of `longshore.Process`."""

    def __init__(self, loop: Loop, process: _spawned.Process) -> None:
        self._loop, self._process = loop, process

    def _twin(self) -> tuple[Loop, _spawned.Process]:
        return self._loop, self._process

    write = _blocking(_spawned.Process.write)
    close_input = _blocking(_spawned.Process.close_input)
    resize = _blocking(_spawned.Process.resize)
    kill = _blocking(_spawned.Process.kill)
    wait = _blocking(_spawned.Process.wait)

    def output(self) -> Iterator[Piece]:
        """Gives `(stream, data)` until the command ends."""
        pieces = self._process.output()
        while piece := self._loop.call(_next(pieces)):
            yield piece

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._loop.call(self._process.__aexit__(kind, error, traceback))


async def _next(pieces: AsyncIterator[Piece]) -> Piece | None:
    return await anext(pieces, None)


def _spawning(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, _spawned.Process]],
) -> Callable[Concatenate[Any, P], Process]:
    @functools.wraps(method)
    def spawn(self: Any, /, *arguments: P.args, **options: P.kwargs) -> Process:
        return Process(self._twin()[0], _blocking(method)(self, *arguments, **options))

    return spawn


class Sandbox(Verdict):
    """It has the fields and the methods of `longshore.Sandbox`."""

    container: Container
    _route: _sandbox.Route = PrivateAttr(default_factory=_sandbox.Route)

    @classmethod
    def _around(cls, sandbox: _sandbox.Sandbox, loop: Loop) -> Self:
        own = cls.model_validate(dict(sandbox))
        own._route.twin = loop, sandbox
        return own

    def _twin(self) -> tuple[Loop, _sandbox.Sandbox]:
        if self._route.twin is None:
            raise _sandbox.detached()
        return self._route.twin

    def forward(self, port: int) -> AbstractContextManager[int]:
        """Gives a port of this machine's 127.0.0.1, which leads to `port` of the sandbox's."""
        loop, twin = self._twin()
        return loop.enter(twin.forward(port))

    exec = _blocking(_sandbox.Sandbox.exec)
    spawn = _spawning(_sandbox.Sandbox.spawn)
    read = _blocking(_sandbox.Sandbox.read)
    write = _blocking(_sandbox.Sandbox.write)
    upload = _blocking(_sandbox.Sandbox.upload)
    download = _blocking(_sandbox.Sandbox.download)
    snapshot = _blocking(_sandbox.Sandbox.snapshot)
    logs = _blocking(_sandbox.Sandbox.logs)
