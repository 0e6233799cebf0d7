"""What the client needs of its way to the pools, which is a broker or a pipe."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, Protocol


class TryAgain(Exception):
    """The connection was lost, or the broker could not take a message just now."""


class NoQueue(Exception):
    """The queue does not exist."""


class Depth(NamedTuple):
    messages: int
    consumers: int


class Incoming(NamedTuple):
    """A reply has a `correlation_id`, and an event from the exchange has a `topic`."""

    body: bytes
    correlation_id: str | None
    topic: str | None
    is_repeated: bool


Receiver = Callable[[Incoming], Coroutine[Any, Any, None]]


class Session(Protocol):
    """One connection, from its opening to its loss."""

    lost: asyncio.Event

    async def close(self) -> None: ...

    async def publish(self, queue: str, body: bytes, correlation_id: str) -> None:
        """Returns once the message is stored."""

    async def publish_call(
        self, queue: str, body: bytes, correlation_id: str, is_bulk: bool
    ) -> None:
        """It is neither stored nor confirmed, since the caller asks again."""

    async def depth(self, queue: str) -> Depth | None:
        """Gives `None` if the user may not look at the queue."""

    async def subscribe(self, pool: str) -> None:
        """Also receives the pool's progress events, if the user may read them."""


class Address(Protocol):
    """As a string, it names the other end for the log."""

    @property
    def is_local(self) -> bool:
        """Whether the pool is a child, which reads this machine's files and keeps no queue."""

    async def open(self, receive: Receiver) -> Session:
        """Tries once, and raises `BrokerError`."""
