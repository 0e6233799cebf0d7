"""A session with RabbitMQ. Only this file uses aio-pika."""

import asyncio
import logging
import time
import uuid
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from ssl import SSLContext
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aio_pika
import aiormq
from aio_pika import exceptions
from aio_pika.abc import AbstractChannel, AbstractConnection, AbstractIncomingMessage
from aiormq.exceptions import ChannelAccessRefused
from yarl import URL

from ._errors import BrokerError
from ._session import Depth, Incoming, NoQueue, Receiver, TryAgain
from ._wire import EVENTS_EXCHANGE, PROGRESS_KINDS

log = logging.getLogger("longshore")
T = TypeVar("T")

CONNECT_SECS = 10
CLOSE_SECS = 3
# A dead broker is noticed after about three of these.
HEARTBEAT_SECS = 15


@dataclass(frozen=True)
class BrokerAddress:
    """Where the broker is. It prints without its login."""

    url: str = field(repr=False)
    ssl_context: SSLContext | None
    is_local = False

    def __post_init__(self) -> None:
        if not self._is_valid():
            raise ValueError(
                "the broker's address must look like amqp://USER:PASSWORD@HOST:5672/VHOST. "
                "In a password, write / as %2f, ? as %3f and # as %23"
            )
        if self.ssl_context and urlsplit(self.url).scheme != "amqps":
            raise ValueError("ssl_context needs an address that begins with amqps://")

    def _is_valid(self) -> bool:
        # Python's own error is dropped, because it may quote a part of the password.
        with suppress(ValueError):
            parts = urlsplit(self.url)
            has_host = bool(parts.hostname) and parts.port != 0
            after_host = parts.path + parts.query + parts.fragment
            return parts.scheme in ("amqp", "amqps") and has_host and "@" not in after_host
        return False

    def __str__(self) -> str:
        parts = urlsplit(self.url)
        return f"the broker at {parts.netloc.rpartition('@')[2]}{parts.path}"

    async def open(self, receive: Receiver) -> "BrokerSession":
        connection = self.connection()
        opening = asyncio.create_task(BrokerSession.on(self, connection, receive))
        try:
            await asyncio.wait([opening], timeout=CONNECT_SECS)
            if not opening.done() or opening.cancelled():
                raise TimeoutError("it did not answer in time")
            return opening.result()
        except BaseException as error:
            opening.cancel()
            await _close(connection)
            if not isinstance(error, Exception):
                raise
            raise BrokerError(
                f"cannot use {self}: {_describe(error)}. "
                "Check the address, the login and the user's permissions"
            ) from None

    def connection(self) -> AbstractConnection:
        return aio_pika.Connection(
            _with_heartbeat(self.url),
            ssl_context=self.ssl_context,
            client_properties={"connection_name": "longshore python"},
        )


class BrokerSession:
    """A connection with a channel for publishing, and a private queue for all that comes back."""

    def __init__(
        self,
        address: BrokerAddress,
        connection: AbstractConnection,
        channel: AbstractChannel,
        call_channel: aiormq.abc.AbstractChannel,
        reply_queue: str,
    ) -> None:
        self._address, self._call_channel = address, call_channel
        # On the first connection, the pieces of an upload would hold up renewals and calls.
        self._bulk_connection: AbstractConnection | None = None
        self._bulk_channel: asyncio.Task[aiormq.abc.AbstractChannel] | None = None
        self._connection, self._channel, self._reply_queue = connection, channel, reply_queue
        self._calls: set[asyncio.Task[Any]] = set()
        self._subscriptions: dict[str, asyncio.Task[None]] = {}
        self._hidden_queues: set[str] = set()
        self.lost = asyncio.Event()

    @classmethod
    async def on(
        cls, address: BrokerAddress, connection: AbstractConnection, receive: Receiver
    ) -> "BrokerSession":
        async def on_message(message: AbstractIncomingMessage) -> None:
            topic = message.routing_key if message.exchange == EVENTS_EXCHANGE else None
            is_repeated = bool(message.headers.get("x-longshore-repeated"))
            await receive(Incoming(message.body, message.correlation_id, topic, is_repeated))

        await connection.connect()
        channel = await connection.channel(publisher_confirms=True, on_return_raises=True)
        # The broker names the queue, since the least permissions allow only `amq.gen-*`.
        underlay = await channel.get_underlay_channel()
        name = (await underlay.queue_declare("", exclusive=True)).queue or ""
        unconfirmed = await connection.channel(publisher_confirms=False)
        session = cls(address, connection, channel, await unconfirmed.get_underlay_channel(), name)
        unconfirmed.close_callbacks.add(session._end)
        connection.close_callbacks.add(session._end)
        channel.close_callbacks.add(session._end)
        underlay.on_consumer_cancel_callbacks.add(session._end)
        queue = await channel.get_queue(name, ensure=False)
        # aiormq would draw a missing tag, or a missing message id, from the program's `random`.
        await queue.consume(on_message, no_ack=True, consumer_tag="replies")
        return session

    def _end(self, *_: object) -> None:
        self.lost.set()

    async def close(self) -> None:
        self._end()
        await asyncio.gather(*map(_close, filter(None, [self._connection, self._bulk_connection])))
        for call in self._calls:
            call.cancel()

    async def publish(self, queue: str, body: bytes, correlation_id: str) -> None:
        now = time.time()
        message = aio_pika.Message(
            body,
            content_type="application/json",
            delivery_mode=aio_pika.DeliveryMode.PERSISTENT,
            reply_to=self._reply_queue,
            correlation_id=correlation_id,
            message_id=uuid.uuid4().hex,
            timestamp=int(now),
            headers={"timestamp_in_ms": int(now * 1000)},
        )

        async def publish() -> None:
            try:
                await self._channel.default_exchange.publish(message, queue, mandatory=True)
            except exceptions.PublishError:
                raise NoQueue from None
            except (ChannelAccessRefused, exceptions.ChannelPreconditionFailed) as error:
                raise BrokerError(
                    f"the broker refused a message for {queue}: {error}. "
                    "Check the user's permissions and the broker's max_message_size"
                ) from None

        await _outcome(self._start(publish()))

    async def publish_call(
        self, queue: str, body: bytes, correlation_id: str, is_bulk: bool
    ) -> None:
        channel = self._call_channel
        if is_bulk:
            self._bulk_channel = self._bulk_channel or self._start(self._open_bulk_channel())
            channel = await _outcome(self._bulk_channel)
        properties = aiormq.spec.Basic.Properties(
            reply_to=self._reply_queue, correlation_id=correlation_id, message_id=correlation_id
        )
        sending = channel.basic_publish(body, routing_key=queue, properties=properties)
        await _outcome(self._start(sending))

    async def _open_bulk_channel(self) -> aiormq.abc.AbstractChannel:
        self._bulk_connection = connection = self._address.connection()
        try:
            async with asyncio.timeout(CONNECT_SECS):
                await connection.connect()
                channel = await connection.channel(publisher_confirms=False)
        except BaseException:
            self._end()
            raise
        channel.close_callbacks.add(self._end)
        connection.close_callbacks.add(self._end)
        return await channel.get_underlay_channel()

    async def depth(self, queue: str) -> Depth | None:
        async def look() -> Depth | None:
            try:
                # An error closes its channel, so each look has a channel of its own.
                async with self._connection.channel(publisher_confirms=False) as channel:
                    found = (await channel.declare_queue(queue, passive=True)).declaration_result
                    return Depth(found.message_count or 0, found.consumer_count or 0)
            except exceptions.ChannelNotFoundEntity:
                raise NoQueue from None
            except ChannelAccessRefused:
                self._hidden_queues.add(queue)
                return None

        return None if queue in self._hidden_queues else await _outcome(self._start(look()))

    async def subscribe(self, pool: str) -> None:
        async def bind() -> None:
            try:
                async with self._connection.channel(publisher_confirms=False) as channel:
                    queue = await channel.get_queue(self._reply_queue, ensure=False)
                    for kind in PROGRESS_KINDS:
                        await queue.bind(EVENTS_EXCHANGE, f"{pool}.{kind}.#")
            except (ChannelAccessRefused, exceptions.ChannelNotFoundEntity) as error:
                log.warning("jobs of pool %s will run without progress events: %s", pool, error)

        if pool not in self._subscriptions:
            self._subscriptions[pool] = self._start(bind())
        try:
            await _outcome(self._subscriptions[pool])
        except TryAgain:
            self._end()
            raise

    def _start(self, call: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Gives a call a task of its own, because cancelling it would close the shared channel."""
        task = asyncio.create_task(call)
        self._calls.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, call: asyncio.Task[Any]) -> None:
        self._calls.discard(call)
        if not call.cancelled() and call.exception():
            log.debug("a call to the broker failed: %r", call.exception())


async def _outcome(call: asyncio.Task[T]) -> T:
    """A lost connection shows as many exceptions, even as `CancelledError`. Here it is one."""
    await asyncio.wait([call])
    if call.cancelled():
        raise TryAgain
    if (error := call.exception()) and not isinstance(error, NoQueue | BrokerError):
        raise TryAgain from error
    return call.result()


def _describe(error: Exception) -> str:
    # aiormq drops the broker's reason, and says only which frame it had expected.
    if "Connection.OpenOk" in str(error):
        return "it refused the vhost, which is missing or not open to this user"
    return str(error).rstrip(".") or type(error).__name__


async def _close(connection: AbstractConnection) -> None:
    # A broker with an alarm reads nothing, so it would never answer.
    closing = asyncio.create_task(connection.close())
    closing.add_done_callback(lambda task: task.cancelled() or task.exception())
    await asyncio.wait([closing], timeout=CLOSE_SECS)
    closing.cancel()


def _with_heartbeat(url: str) -> URL:
    parsed = URL(url)
    return parsed if "heartbeat" in parsed.query else parsed.update_query(heartbeat=HEARTBEAT_SECS)
