"""The cases in which the kernel's tree leaves the client's machine, or comes back to it."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import longshore
from longshore.blocking import Sandbox

from . import contenders, trees
from .race import Samples, interleaved, report, report_memory
from .rig import DEST, GRANTED, IMAGE, PLAIN, USER, Rig, shell

JOB = longshore.Job(create=longshore.Create(image=IMAGE, user=USER, idle=True))
IN_MEMORY = contenders.IN_MEMORY.name


def clients(rig: Rig, stack: ExitStack) -> dict[str, longshore.blocking.Client]:
    os.environ["PATH"] = f"{rig.binary.parent}:{os.environ['PATH']}"
    os.environ["LONGSHORE_STATE_DIR"] = str(rig.scratch / "state")
    found = {it: stack.enter_context(longshore.blocking.connect(pools=[it])) for it in rig.workers}
    return found | {"local": stack.enter_context(longshore.blocking.local())}


def timed(work: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def upload(rig: Rig, rounds: int) -> Samples:
    """linux-source-6.1 with `box.upload`: at first, and again after one file has changed"""
    tree, shares = trees.linux(rig.scratch), list[float]()
    names = [IN_MEMORY, "local()"]
    names += [f"{when}, {pool}" for pool in (GRANTED, PLAIN) for when in ("first", "again")]
    seconds: Samples = {name: [] for name in names}

    def measure(name: str, pool: str, is_first_round: bool) -> None:
        with ours[pool].sandbox(JOB) as box:
            trees.warm(tree)
            began = time.perf_counter()
            if name == IN_MEMORY:
                contenders.IN_MEMORY.load(rig, [box.container.id], tree)
            else:
                [sent] = box.upload(tree, DEST).sources
                shares.extend([sent.uploaded_bytes / sent.bytes] if "again" in name else [])
            seconds[name].append(time.perf_counter() - began)
            trees.verify(box.container.id, tree, is_first_round, owner=True)

    rig.restart_workers()
    with ExitStack() as stack:
        ours = clients(rig, stack)
        for number, way in interleaved([IN_MEMORY, "local", GRANTED, PLAIN], rounds):
            if way in (GRANTED, PLAIN):
                rig.empty_cache()
                measure(f"first, {way}", way, number == 0)
                shell('echo >> "$1/kernel/fork.c"', tree)
                trees.on_host.cache_clear()
                measure(f"again, {way}", way, number == 0)
            else:
                measure("local()" if way == "local" else way, "local", number == 0)
    report(seconds)
    print(f"again, at most {max(shares):.4%} of the bytes travelled")
    memory = report_memory(rig, GRANTED, "uploads") | report_memory(rig, PLAIN, "uploads")
    return seconds | memory | {"share of the bytes, again": shares}


def download(rig: Rig, rounds: int) -> Samples:
    """linux-source-6.1 out of a sandbox"""
    tree, copy = trees.linux(rig.scratch), rig.scratch / "downloaded"

    def docker_cp(box: Sandbox, to: Path) -> None:
        shell('docker cp -q "$1" "$2"', f"{box.container.id}:{DEST}", to)

    def command(box: Sandbox, to: Path) -> None:
        shell(
            '"$1" download -q --pool "$2" "$3" "$4"', rig.binary, PLAIN, f"{box.job_id}:{DEST}", to
        )

    def client(box: Sandbox, to: Path) -> None:
        box.download(DEST, to)

    field = {
        "docker cp": (PLAIN, docker_cp),
        "box.download": (PLAIN, client),
        "box.download, local()": ("local", client),
        "longshore download": (PLAIN, command),
    }
    seconds: Samples = {name: [] for name in field}
    job = JOB.model_copy(update={"sources": [longshore.from_path(tree, DEST)]})
    rig.restart_workers()
    with ExitStack() as stack:
        ours = clients(rig, stack)
        boxes = {pool: stack.enter_context(ours[pool].sandbox(job)) for pool in (PLAIN, "local")}
        for number, name in interleaved(list(field), rounds):
            pool, work = field[name]
            shell("sync")
            seconds[name].append(timed(work, boxes[pool], copy))
            for check in (trees.SIZES, *([trees.CONTENT] if number == 0 else [])):
                assert trees.on_host.__wrapped__(copy, check) == trees.on_host(tree, check), name
            # On ext4, new files are slow to make where others have just been deleted.
            copy.rename(rig.scratch / f"downloaded.{number}.{time.time_ns()}")
    shell('rm -rf "$1".*', copy)
    report(seconds)
    return seconds | report_memory(rig, PLAIN, "downloads")
