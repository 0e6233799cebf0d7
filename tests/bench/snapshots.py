"""The case in which sandboxes start from a snapshot, through the worker that has no grant."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from typing import Literal

import longshore

from . import trees
from .creating import BARE, DOCKER_RUN, disk_used
from .race import Samples, interleaved, report
from .rig import DEST, IMAGE, PLAIN, USER, Rig, shell

PACKAGES = "/tmp/packages"
# 5,000 files of 8 KiB, a hundred to a directory.
INSTALLING = f"""for number in $(seq 50); do
    mkdir -p {PACKAGES}/$number; cd {PACKAGES}/$number
    for name in $(seq 100); do head -c 8192 /dev/urandom > $name; done
done"""
COMMIT = "docker commit"

Method = Literal["overlay", "copy"]


@contextmanager
def timed(seconds: Samples, name: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    seconds.setdefault(name, []).append(time.perf_counter() - began)


def snapshots(rig: Rig, rounds: int) -> Samples:
    """a snapshot of linux-source-6.1 and 5,000 new files, its children, and the disk that 20 take"""
    tree = trees.linux(rig.scratch)
    seconds: Samples = {}

    async def measure(client: longshore.Client, method: Method) -> Samples:
        job = longshore.Job(
            create=longshore.Create(image=IMAGE, user=USER, idle=True),
            sources=[longshore.from_path(tree, DEST, method=method)],
            setup=[longshore.SetupCommand(command=["sh", "-c", INSTALLING])],
        )
        taking: Samples = {COMMIT: [], "a snapshot": []}
        async with client.sandbox(job) as box:
            for _, name in interleaved(list(taking), rounds):
                shell("sync")
                with timed(taking, name):
                    if name == COMMIT:
                        made = (
                            await asyncio.to_thread(shell, 'docker commit "$1"', box.container.id)
                        ).strip()
                    else:
                        made = (await box.snapshot()).id
                # The engine would take less time over a layer that it has already.
                await box.exec(["touch", f"{PACKAGES}/{time.time()}"])
                if name == COMMIT:
                    shell('docker rmi "$1"', made)
                else:
                    await client.remove_snapshot(made)
        report(taking)

        prepared = await client.prepare(job)
        starting: Samples = {BARE: [], "a child": [], "prepare again": []}
        child = longshore.Job(create=longshore.Create(snapshot=prepared.id))
        shell("sync")
        for _, name in interleaved(list(starting), 3 * rounds):
            with rig.names() as [container], timed(starting, name):
                if name == BARE:
                    shell(DOCKER_RUN, container)
                elif name == "a child":
                    await client.run(child.model_copy(update={"container": container}))
                else:
                    assert (await client.prepare(job)).cached
        report(starting)

        one_copy, before = int(shell('du -s -B1 "$1"', tree).split()[0]), disk_used(rig)
        async with AsyncExitStack() as stack:
            children = [await stack.enter_async_context(client.sandbox(child)) for _ in range(20)]
            share = (disk_used(rig) - before) / one_copy
            trees.verify(children[-1].container.id, tree, content=True, owner=True)
            found = await children[-1].exec(["find", PACKAGES, "-size", "8k"])
            assert len(found.stdout.split()) == 5000
        await client.remove_snapshot(prepared.id)
        print(f"20 children add {share:.2%} of the tree to the disk", flush=True)
        return taking | starting | {"share of 20 children": [share]}

    async def both() -> None:
        async with longshore.connect(pools=[PLAIN]) as client:
            methods: list[Method] = ["overlay", "copy"]
            for method in methods:
                print(f"the tree as {method}", flush=True)
                found = await measure(client, method)
                seconds.update({f"{name}, {method}": samples for name, samples in found.items()})

    asyncio.run(both())
    rig.remove_bases()
    return seconds
