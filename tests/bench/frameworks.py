"""The cases in which a framework's own Docker provider is the peer. Ours goes through the broker."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from statistics import median
from typing import Any

from agents.sandbox import Manifest
from agents.sandbox.entries import LocalDir
from agents.sandbox.sandboxes.docker import DockerSandboxClient, DockerSandboxClientOptions
from inspect_ai.util import SandboxEnvironment
from inspect_ai.util._sandbox.docker.docker import DockerSandboxEnvironment

from longshore.integrations.inspect_ai import LongshoreSandboxEnvironment
from longshore.integrations.openai_agents import (
    LongshoreSandboxClient,
    LongshoreSandboxClientOptions,
)

from . import trees
from .calling import compare
from .race import Samples, report
from .rig import PLAIN, Rig, shell

IMAGE = "longshore-test/debian"
# This is what Inspect writes for a task that has no Compose file.
COMPOSE = f"""services:
  default:
    image: {IMAGE}
    x-local: true
    command: tail -f /dev/null
    init: true
    network_mode: none
    stop_grace_period: 1s
"""
# A peer that has taken this many times as long is stopped, or it would need twenty minutes.
PATIENCE = 120
TEXT = "x" * 1024


def inspect(rig: Rig, rounds: int) -> Samples:
    """a sample's start, and 10 each of `exec`, `write_file` and `read_file`"""
    if int(rig.engine.version()["Version"].split(".")[0]) < 24:
        print("left out: Inspect's Docker provider needs BENCH_ENGINE=docker28")
        return {}
    os.environ["LONGSHORE_POOL"] = PLAIN
    (compose := rig.scratch / "compose.yaml").write_text(COMPOSE)
    providers: dict[str, tuple[type[SandboxEnvironment], str]] = {
        "longshore": (LongshoreSandboxEnvironment, IMAGE),
        "docker": (DockerSandboxEnvironment, str(compose)),
    }
    boxes: dict[str, SandboxEnvironment] = {}

    async def start(name: str) -> None:
        provider, config = providers[name]
        boxes[name] = (await provider.sample_init("bench", config, {}))["default"]
        assert (await boxes[name].exec(["true"])).success

    async def exec(name: str) -> None:
        assert (await boxes[name].exec(["echo", "hello"])).stdout == "hello\n"

    async def write_file(name: str) -> None:
        await boxes[name].write_file("file", TEXT)

    async def read_file(name: str) -> None:
        assert await boxes[name].read_file("file") == TEXT

    async def measure() -> Samples:
        seconds: Samples = {}
        for provider, config in providers.values():
            await provider.task_init("bench", config)
        try:
            for work in (start, exec, write_file, read_file):
                field = {f"{work.__name__}, {name}": _bound(work, name) for name in providers}
                seconds |= await compare(rounds, 1 if work is start else 10, field)
        finally:
            for provider, config in providers.values():
                await provider.task_cleanup("bench", config, True)
        return seconds

    return asyncio.run(measure())


def _bound(work: Callable[[str], Awaitable[None]], name: str) -> Callable[[], Awaitable[None]]:
    return lambda: work(name)


def local_dir(rig: Rig, rounds: int) -> Samples:
    """a session of openai-agents with a `LocalDir` of 2,000 files"""
    os.environ["LONGSHORE_POOL"] = PLAIN
    os.chdir(rig.scratch)
    tree, check = trees.generated(rig.scratch, 2000, 4096), trees.CONTENT
    manifest = Manifest(root="/home/agent", entries={"tree": LocalDir(src=tree)})

    async def load(client: Any, options: object, limit: float | None = None) -> float:
        began = time.perf_counter()
        session = await client.create(options=options, manifest=manifest)
        try:
            await asyncio.wait_for(session.start(), limit)
            seconds = time.perf_counter() - began
            found = await session.exec(f"cd tree; export LC_ALL=C; {check}")
            assert found.stdout.decode() == shell(f'cd "$1"; export LC_ALL=C; {check}', tree)
            return seconds
        except TimeoutError:
            took = time.perf_counter() - began
            arrived = (await session.exec("find tree -type f | wc -l")).stdout.decode().strip()
            print(f"the peer was stopped with {arrived} files loaded, so its time is a lower bound")
            return took
        finally:
            await client.delete(session)

    def ours() -> float:
        rig.empty_cache()
        return asyncio.run(
            load(LongshoreSandboxClient(), LongshoreSandboxClientOptions(image=IMAGE))
        )

    seconds = {"longshore": [ours() for _ in range(rounds)]}
    peer = DockerSandboxClient(rig.engine), DockerSandboxClientOptions(image=IMAGE)
    seconds["docker"] = [asyncio.run(load(*peer, PATIENCE * median(seconds["longshore"])))]
    report(seconds)
    return seconds
