"""Keeps three sandboxes in use, one after another, until SIGTERM. It prints when it has had each.

It fails if a command runs twice or has a wrong result, or if a tree comes back changed.
"""

import asyncio
import itertools
import json
import random
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import longshore

# Half of the sandboxes are used for longer, and so depend on their renewals.
TTL_SECS = 8


def say(word: str, sandbox: longshore.Sandbox) -> None:
    print(json.dumps([word, sandbox.container.id, time.time_ns() // 10**6]), flush=True)


def content_of(tree: Path) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in tree.iterdir()}


async def check_tree(sandbox: longshore.Sandbox, tree: Path) -> None:
    with (
        tempfile.TemporaryDirectory() as copy,
        suppress(longshore.CommandLost, longshore.CallFailed),
    ):
        await sandbox.download("/tree", copy)
        assert content_of(Path(copy)) == content_of(tree)
        say("copied", sandbox)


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


async def work(client: longshore.Client, chance: random.Random, tree: Path) -> None:
    tree.mkdir()
    while True:
        # Each upload has new pieces, and some that the pool has had.
        for name in chance.sample(range(8), 3):
            (tree / str(name)).write_bytes(chance.randbytes(chance.randrange(1 << 20)))
        job = longshore.Job(
            create=longshore.Create(image="longshore-test/gnu", idle=chance.random() < 0.5),
            sources=[longshore.from_local(tree, "/tree")],
            ttl_secs=TTL_SECS,
        )
        # The blows also stop containers, and make jobs fail.
        with suppress(longshore.SandboxLost, longshore.JobFailed, TimeoutError):
            async with client.sandbox(job) as sandbox:
                say("in", sandbox)
                try:
                    async with asyncio.timeout(chance.uniform(1, 2 * TTL_SECS)):
                        await check_tree(sandbox, tree)
                        await run_commands(sandbox, chance)
                finally:
                    say("out", sandbox)


async def main() -> None:
    chance = random.Random(sys.argv[1])
    async with longshore.connect() as client:
        print("connected", file=sys.stderr, flush=True)
        working = asyncio.gather(*(work(client, chance, Path(sys.argv[2], it)) for it in "abc"))
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, working.cancel)
        with suppress(asyncio.CancelledError):
            await working


asyncio.run(main())
