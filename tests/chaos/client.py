"""Keeps three sandboxes in use, one after another, until SIGTERM. It prints when it has had each.

It fails if a command runs twice or has a wrong result, or if a tree comes back changed, also
from the child of a snapshot.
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


async def check_tree(sandbox: longshore.Sandbox, tree: Path, word: str) -> None:
    with (
        tempfile.TemporaryDirectory() as copy,
        suppress(longshore.CommandLost, longshore.CallFailed),
    ):
        await sandbox.download("/tree", copy)
        assert content_of(Path(copy)) == content_of(tree)
        say(word, sandbox)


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


async def snapshot_of(
    client: longshore.Client, job: longshore.Job, chance: random.Random
) -> longshore.Job:
    """Gives a job for a child of it."""
    if chance.random() < 0.5:
        snapshot = await client.prepare(job)
    else:
        async with client.sandbox(job) as parent:
            snapshot = await parent.snapshot(ttl_secs=TTL_SECS)
    return longshore.Job(create=longshore.Create(snapshot=snapshot.id), ttl_secs=TTL_SECS)


async def work(client: longshore.Client, chance: random.Random, tree: Path) -> None:
    tree.mkdir()
    while True:
        # Each upload has new pieces, and some that the pool has had.
        for name in chance.sample(range(8), 3):
            (tree / str(name)).write_bytes(chance.randbytes(chance.randrange(1 << 20)))
        job = longshore.Job(
            create=longshore.Create(image="longshore-test/gnu", idle=chance.random() < 0.5),
            sources=[
                longshore.from_local(tree, "/tree", method=chance.choice(["copy", "overlay"]))
            ],
            ttl_secs=TTL_SECS,
        )
        # The blows also stop containers, and make jobs fail.
        with suppress(longshore.SandboxLost, longshore.JobFailed, TimeoutError):
            if is_child := tree.name != "a":
                job = await snapshot_of(client, job, chance)
            async with client.sandbox(job) as sandbox:
                say("in", sandbox)
                try:
                    async with asyncio.timeout(chance.uniform(1, 2 * TTL_SECS)):
                        await check_tree(sandbox, tree, "inherited" if is_child else "copied")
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
