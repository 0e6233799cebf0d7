"""Keeps three sandboxes in use, one after another, until SIGTERM. It prints when it has had each."""

import asyncio
import json
import random
import signal
import sys
import time
from contextlib import suppress

import longshore

# Half of the sandboxes are used for longer, and so depend on their renewals.
TTL_SECS = 8


def say(word: str, sandbox: longshore.Sandbox) -> None:
    print(json.dumps([word, sandbox.container.id, time.time_ns() // 10**6]), flush=True)


async def work(client: longshore.Client, chance: random.Random) -> None:
    while True:
        job = longshore.Job(
            create=longshore.Create(image="longshore-test/gnu"),
            sources=[longshore.from_content("hello", "/hello")],
            ttl_secs=TTL_SECS,
        )
        # The blows also stop containers, and make jobs fail.
        with suppress(longshore.SandboxLost, longshore.JobFailed):
            async with client.sandbox(job) as sandbox:
                say("in", sandbox)
                try:
                    await asyncio.sleep(chance.uniform(1, 2 * TTL_SECS))
                finally:
                    say("out", sandbox)


async def main() -> None:
    chance = random.Random(sys.argv[1])
    async with longshore.connect() as client:
        print("connected", file=sys.stderr, flush=True)
        working = asyncio.gather(*(work(client, chance) for _ in range(3)))
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, working.cancel)
        with suppress(asyncio.CancelledError):
            await working


asyncio.run(main())
