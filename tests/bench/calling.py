"""The cases in which the Python client uses sandboxes, through the worker that has no grant."""

import asyncio
import io
import tarfile
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, contextmanager

import longshore

from . import contenders, trees
from .race import Samples, interleaved, race, report, report_memory
from .rig import IMAGE, PLAIN, USER, Rig, shell

COMMAND, SAID = ["echo", "hello"], b"hello\n"
FILE, CONTENT = "/tmp/file", bytes(range(256)) * 4
PRINTING_SECS = 20


@contextmanager
def sandboxes(rig: Rig, count: int) -> Iterator[list[str]]:
    """Idle ones with a file loaded. Each has its job's id as its name."""
    create, source = (
        {"image": IMAGE, "user": USER, "idle": True},
        {"file": {"text": ""}, "dest": FILE},
    )
    with rig.names(count) as names:
        rig.run(
            [{"id": it, "container": it, "create": create, "sources": [source]} for it in names],
            PLAIN,
        )
        yield names


async def compare(
    rounds: int, times: int, field: dict[str, Callable[[], Awaitable[None]]]
) -> Samples:
    """Each run does its work `times` times in a row."""
    seconds: Samples = {name: [] for name in field}
    for work in field.values():
        await work()
    for _, name in interleaved(list(field), rounds):
        began = time.perf_counter()
        for _ in range(times):
            await field[name]()
        seconds[name].append(time.perf_counter() - began)
    report(seconds)
    return seconds


def calls(rig: Rig, rounds: int) -> Samples:
    """50 short commands; 20 in each of 8 sandboxes at once; 50 writes and reads of 1 KiB"""

    async def measure(names: list[str]) -> Samples:
        async with longshore.connect(pools=[PLAIN]) as client:
            boxes = [await client.attach(name) for name in names]
            containers = [rig.engine.containers.get(name) for name in names]

            async def exec(index: int = 0, times: int = 1) -> None:
                for _ in range(times):
                    assert (await boxes[index].exec(COMMAND)).stdout_bytes == SAID

            async def exec_run(index: int = 0, times: int = 1) -> None:
                for _ in range(times):
                    assert containers[index].exec_run(COMMAND) == (0, SAID)

            async def exec_in_all() -> None:
                await asyncio.gather(*(exec(index, 20) for index in range(len(names))))

            async def exec_run_in_all() -> None:
                with ThreadPoolExecutor(len(names)) as threads:
                    list(
                        threads.map(
                            lambda index: asyncio.run(exec_run(index, 20)), range(len(names))
                        )
                    )

            async def write_and_read() -> None:
                await boxes[0].write(FILE, CONTENT)
                assert await boxes[0].read(FILE) == CONTENT

            async def put_and_get_archive() -> None:
                entry, packed = tarfile.TarInfo(FILE), io.BytesIO()
                entry.size, entry.uid = len(CONTENT), 1000
                with tarfile.open(fileobj=packed, mode="w") as archive:
                    archive.addfile(entry, io.BytesIO(CONTENT))
                containers[0].put_archive("/", packed.getvalue())
                assert CONTENT in b"".join(containers[0].get_archive(FILE)[0])

            return (
                await compare(rounds, 50, {"exec": exec, "docker-py's exec_run": exec_run})
                | await compare(
                    rounds, 1, {"exec in 8": exec_in_all, "exec_run in 8": exec_run_in_all}
                )
                | await compare(
                    rounds,
                    50,
                    {"write, read": write_and_read, "docker-py's archives": put_and_get_archive},
                )
            )

    with sandboxes(rig, 8) as names:
        return asyncio.run(measure(names))


def first_command(rig: Rig, rounds: int) -> Samples:
    """from asking for a sandbox to its first command's result"""

    async def measure(names: list[str]) -> Samples:
        async def docker() -> None:
            script = 'docker run -d --name "$1" "$2" >/dev/null; docker exec "$1" "${@:3}"'
            assert shell(script, names.pop(), IMAGE, *COMMAND) == SAID.decode()

        async def ours() -> None:
            job = longshore.Job(
                container=names.pop(), create=longshore.Create(image=IMAGE, idle=True)
            )
            box = await stack.enter_async_context(client.sandbox(job))
            assert (await box.exec(COMMAND)).stdout_bytes == SAID

        async with longshore.connect(pools=[PLAIN]) as client, AsyncExitStack() as stack:
            return await compare(
                5 * rounds, 1, {"docker run, docker exec": docker, "sandbox, exec": ours}
            )

    with rig.names(2 * (5 * rounds + 1)) as names:
        return asyncio.run(measure(list(names)))


def own_jobs(rig: Rig, rounds: int) -> Samples:
    """50 jobs of 50 files, each into a sandbox of the pool's own, 8 at a time"""
    field = [contenders.WITHOUT_GRANT, contenders.DOCKER_CP]
    with sandboxes(rig, 50) as names:
        return race(rig, trees.generated(rig.scratch, 50, 4096), field, rounds, reused=names)


def printing(rig: Rig, _rounds: int) -> Samples:
    """100 sandboxes that each print without end, to a client that reads all it can"""

    async def read_all(names: list[str]) -> None:
        async with longshore.connect(pools=[PLAIN]) as client:
            boxes = [await client.attach(name) for name in names]
            results = await asyncio.gather(
                *(box.exec(["yes"], timeout=PRINTING_SECS, max_output=1024) for box in boxes)
            )
            assert all(result.timed_out and result.truncated for result in results)

    rig.restart_workers()
    with sandboxes(rig, 100) as names:
        asyncio.run(read_all(names))
        return report_memory(rig, PLAIN, "100 printing sandboxes")
