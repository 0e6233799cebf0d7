"""Builds a task's Dockerfile, which only a program that shares the worker's engine can do."""

import asyncio
import hashlib
import os
import re
from pathlib import Path
from weakref import WeakValueDictionary

import longshore

_turns = WeakValueDictionary[tuple[asyncio.AbstractEventLoop, str], asyncio.Lock]()


class Unsupported(longshore.LongshoreError, ValueError):
    """A task asks for something that Longshore cannot give it."""


def require_own_engine(dockerfile: Path, instead: str) -> None:
    if longshore.has_broker():
        raise Unsupported(
            f"a pool builds no images, so it cannot use {dockerfile}. Build that, push it to where "
            f"the workers pull from, and {instead}; or unset LONGSHORE_AMQP_URL"
        )


async def build(dockerfile: Path, context: Path) -> str:
    """Gives the image's name. The engine's cache makes a second build quick."""
    dockerfile, context = dockerfile.absolute(), context.absolute()
    digest = hashlib.sha256(os.fsencode(f"{dockerfile}\0{context}")).hexdigest()
    image = f"longshore-build:{digest[:24]}"
    async with _turns.setdefault((asyncio.get_running_loop(), image), asyncio.Lock()):
        command = ["docker", "build", "--force-rm", "-t", image, "-f", dockerfile, context]
        process = await asyncio.create_subprocess_exec(
            *map(str, command),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        try:
            output, _ = await process.communicate()
        finally:
            if process.returncode is None:
                process.terminate()
    if process.returncode:
        said = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", output[-4000:].decode(errors="replace"))
        raise RuntimeError(f"cannot build {dockerfile}:\n{said}")
    return image
