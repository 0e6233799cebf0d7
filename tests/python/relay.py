"""A relay in front of the broker, which can lose a delivery or cut its connections."""

import asyncio
from contextlib import suppress
from urllib.parse import urlsplit

# The frame type of a method, and the class and the method of `basic.deliver`.
METHOD, DELIVER = 1, bytes([0, 60, 0, 60])
# A short delivery has a method, a header and one body.
FRAMES_IN_A_DELIVERY = 3


class Relay:
    def __init__(self, broker_url):
        self.broker = urlsplit(broker_url)
        self.connections, self.deliveries_to_lose, self.is_down = 0, 0, False
        self.writers, self.tasks = [], []
        # This gets the bytes on their way to the broker, and the number of their connection.
        self.on_bytes = None

    async def __aenter__(self):
        self.server = await asyncio.start_server(self.serve, "127.0.0.1", 0)
        port = self.server.sockets[0].getsockname()[1]
        self.url = self.broker.geturl().replace(f":{self.broker.port}", f":{port}")
        return self

    async def __aexit__(self, *_):
        self.server.close()
        self.cut()
        await asyncio.gather(*self.tasks)

    def cut(self):
        while self.writers:
            self.writers.pop().transport.abort()

    async def serve(self, from_client, to_client):
        self.tasks.append(asyncio.current_task())
        if self.is_down:
            return to_client.transport.abort()
        number = self.connections = self.connections + 1
        from_broker, to_broker = await asyncio.open_connection(
            self.broker.hostname, self.broker.port
        )
        self.writers += [to_client, to_broker]
        sending = self.up(from_client, to_broker, number)
        await asyncio.gather(sending, self.down(from_broker, to_client))

    async def up(self, reader, writer, number):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(await self.on_bytes(data, number) if self.on_bytes else data)
        writer.close()

    async def down(self, reader, writer):
        to_lose = 0
        with suppress(OSError, asyncio.IncompleteReadError):
            while head := await reader.readexactly(7):
                rest = await reader.readexactly(int.from_bytes(head[3:]) + 1)
                if head[0] == METHOD and rest.startswith(DELIVER) and self.deliveries_to_lose:
                    self.deliveries_to_lose -= 1
                    to_lose = FRAMES_IN_A_DELIVERY
                if to_lose:
                    to_lose -= 1
                else:
                    writer.write(head + rest)
        writer.close()
