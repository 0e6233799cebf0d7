"""Leads the connections to a port of this machine into a sandbox."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from ._commands import CHUNK_BYTES
from ._errors import LongshoreError
from ._spawned import Process

log = logging.getLogger("longshore")

Connect = Callable[[], Awaitable[Process]]


@asynccontextmanager
async def forwarding(connect: Connect) -> AsyncIterator[int]:
    """Each connection gets a process whose input and output are the other end."""
    connections: set[asyncio.Task[None]] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connections.add(task := asyncio.create_task(_serve(connect, reader, writer)))
        task.add_done_callback(connections.discard)

    server = await asyncio.start_server(accept, "127.0.0.1", 0)
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()
        for task in connections:
            task.cancel()
        await asyncio.gather(*connections, return_exceptions=True)


async def _serve(
    connect: Connect, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    try:
        async with await connect() as process:
            sending = asyncio.create_task(_send(reader, process))
            try:
                async for stream, data in process.output():
                    if stream == "stdout":
                        writer.write(data)
                        await writer.drain()
            finally:
                sending.cancel()
    except LongshoreError as error:
        log.warning("a forwarded connection has ended: %s", error)
    except ConnectionError:
        pass
    finally:
        writer.close()


async def _send(reader: asyncio.StreamReader, process: Process) -> None:
    # The output tells how the other end has fared.
    with suppress(LongshoreError):
        with suppress(ConnectionError):
            while data := await reader.read(CHUNK_BYTES):
                await process.write(data)
        await process.close_input()
