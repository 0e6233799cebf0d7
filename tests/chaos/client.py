"""Keeps three sandboxes in use, one after another, until SIGTERM. It prints when it has had each.

It fails if a command runs twice, or has a wrong result.
"""

import asyncio
import itertools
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


async def run_commands(sandbox: longshore.Sandbox, chance: random.Random) -> None:
    for number in itertools.count():
        lines, code = chance.choice([1, 30_000]), chance.randrange(100)
        # It prints the numbers of the commands that have run twice.
        script = (
            f"echo {number} >> /runs; cat; sleep 1; seq {lines}; sort /runs | uniq -d; exit {code}"
        )
        with suppress(longshore.CommandLost, longshore.CallFailed):
            result = await sandbox.exec(["sh", "-c", script], input="0\n")
            assert result.stdout.split() == list(map(str, range(lines + 1))), result.stdout[-99:]
            assert result.exit_code == code, result
            say("ran", sandbox)


async def work(client: longshore.Client, chance: random.Random) -> None:
    while True:
        job = longshore.Job(
            create=longshore.Create(image="longshore-test/gnu", idle=chance.random() < 0.5),
            sources=[longshore.from_content("hello", "/hello")],
            ttl_secs=TTL_SECS,
        )
        # The blows also stop containers, and make jobs fail.
        with suppress(longshore.SandboxLost, longshore.JobFailed, TimeoutError):
            async with client.sandbox(job) as sandbox:
                say("in", sandbox)
                try:
                    async with asyncio.timeout(chance.uniform(1, 2 * TTL_SECS)):
                        await run_commands(sandbox, chance)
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
