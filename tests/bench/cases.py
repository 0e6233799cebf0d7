"""What is measured. Each case prints its table, and gives its measurements."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from statistics import median

from . import contenders as ways
from . import trees
from .contenders import Contender
from .rig import DEST, JOBS_QUEUE, Rig, job, shell

Samples = dict[str, list[float]]


def race(
    rig: Rig,
    tree: Path,
    field: list[Contender],
    rounds: int,
    reused: list[str] | None = None,
    prepare: Callable[[Path], None] = trees.warm,
) -> Samples:
    """Each round runs every contender once, and begins one contender further on.

    Each run gets a fresh container, or else the `reused` ones, emptied.
    """
    seconds: Samples = {contender.name: [] for contender in field}
    for number in range(rounds):
        shift = number % len(field)
        for contender in field[shift:] + field[:shift]:
            with nullcontext(reused) if reused else rig.containers() as ids:
                prepare(tree)
                began = time.perf_counter()
                contender.load(rig, ids, tree)
                seconds[contender.name].append(time.perf_counter() - began)
                for id in ids if contender.delivers else []:
                    trees.verify(id, tree, number == 0, contender.sets_owner, empty=bool(reused))
    report(seconds)
    return seconds


def report(seconds: Samples) -> None:
    first = median(next(iter(seconds.values())))
    print(f"{'':32}{'median s':>10}{'min':>10}{'max':>10}{'x first':>9}")
    for name, times in seconds.items():
        figures = "".join(f"{figure:10.3f}" for figure in (median(times), min(times), max(times)))
        print(f"{name:32}{figures}{median(times) / first:9.2f}", flush=True)


def report_memory(rig: Rig, during: str) -> Samples:
    peak = rig.peak_memory_mib()
    print(f"peak RSS, {during}: {peak:.1f} MiB", flush=True)
    return {f"peak MiB, {during}": [peak]}


def tree(rig: Rig, rounds: int) -> Samples:
    """linux-source-6.1, warm cache"""
    ours = [ways.LONGSHORE, ways.LONGSHORE_ARCHIVE]
    peers = [ways.PIPE, ways.DOCKER_CP, ways.DOCKER_CP_CHOWN, ways.IN_MEMORY, ways.FLOOR]
    rig.restart_worker()
    seconds = race(rig, trees.linux(rig.scratch), ours + peers, rounds)
    report_memory(rig, "this tree")
    return seconds


def cold(rig: Rig, rounds: int) -> Samples:
    """linux-source-6.1, its content dropped from the page cache"""
    field = [ways.LONGSHORE, ways.PIPE, ways.DOCKER_CP]
    return race(rig, trees.linux(rig.scratch), field, rounds, prepare=trees.chill)


def big_file(rig: Rig, rounds: int) -> Samples:
    """one file of 2 GiB"""
    source = trees.generated(rig.scratch, 1, 2 << 30)
    return race(rig, source, [ways.LONGSHORE, ways.DOCKER_CP], rounds)


def small_jobs(rig: Rig, rounds: int) -> Samples:
    """200 jobs of 50 files, each into its own container, 8 at a time"""
    field = [ways.LONGSHORE, ways.DOCKER_CP, ways.DOCKER_CP_CHOWN]
    with rig.containers(200) as ids:
        return race(rig, trees.generated(rig.scratch, 50, 4096), field, rounds, reused=ids)


def tiny(rig: Rig, rounds: int) -> Samples:
    """one job of one file, on an idle worker"""
    source = trees.generated(rig.scratch, 1, 100)
    seconds = race(rig, source, [ways.LONGSHORE, ways.BARE_UPLOAD], 10 * rounds)
    ours, bare = map(median, seconds.values())
    print(f"over a bare upload: {1000 * (ours - bare):.1f} ms")
    return seconds


def per_file(rig: Rig, rounds: int) -> Samples:
    """100 files, against one upload for each"""
    source = trees.generated(rig.scratch, 100, 4096)
    return race(rig, source, [ways.LONGSHORE, ways.PER_FILE], rounds)


def switch(rig: Rig, rounds: int) -> Samples:
    """both transports around the size at which `auto` changes from one to the other"""
    field = [
        ways.longshore("exec", transport="exec"),
        ways.longshore("archive", transport="archive"),
    ]
    seconds: Samples = {}
    for files in (500, 1000, 2000, 4000):
        print(f"{files} files")
        raced = race(rig, trees.generated(rig.scratch, files, 8192), field, rounds)
        seconds |= {f"{name}, {files} files": times for name, times in raced.items()}
    return seconds


def streams(rig: Rig, rounds: int) -> Samples:
    """linux-source-6.1 through `longshore import`, with more and more exec streams"""
    script = '"{}" import -q --streams {} "$2" "$1:/workspace"'
    field = [
        ways.peer(f"{count} streams", ways.command(script.format(rig.binary, count)))
        for count in (1, 2, 4)
    ]
    return race(rig, trees.linux(rig.scratch), field, rounds)


def memory(rig: Rig, _rounds: int) -> Samples:
    """8 times linux-source-6.1 at once; then a worker that finds 100,000 jobs queued"""
    source = trees.linux(rig.scratch)
    rig.restart_worker()
    with rig.containers(8) as ids:
        ways.LONGSHORE.load(rig, ids, source)
        for id in ids:
            trees.verify(id, source, content=False, owner=True)
    peaks = report_memory(rig, "8 large jobs")

    rig.stop_worker()
    rig.publish([job("no-such-container", source) for _ in range(100_000)], reply=False)
    while rig.queued() < 100_000:
        time.sleep(0.5)
    rig.start_worker()
    while rig.queued() > 95_000:
        time.sleep(0.5)
    peaks |= report_memory(rig, "5,000 of 100,000 queued jobs")
    rig.stop_worker()
    rig.channel.queue_delete(JOBS_QUEUE)
    rig.declare()
    rig.start_worker()
    return peaks


def scale(rig: Rig, rounds: int) -> Samples:
    """100,000 empty files, then 1,000,000"""
    results: Samples = {}
    for files in (100_000, 1_000_000):
        source = trees.generated(rig.scratch, files, 0)
        rig.restart_worker()
        results |= race(rig, source, [ways.longshore(f"{files} files")], rounds)
        results |= report_memory(rig, f"{files} files")
    return results


def git(rig: Rig, rounds: int) -> Samples:
    """linux-source-6.1/arch from a git server: a first job, and one for a cached commit"""
    bare, clone = rig.scratch / "arch.git", rig.scratch / "clone"
    trees.commit(trees.linux(rig.scratch) / "arch", bare)
    url, commit = f"{rig.web.url}/{bare.name}", shell('git -C "$1" rev-parse HEAD', bare).strip()
    by_hand = 'git clone -q --depth 1 "$1" "$2"; "$3" import -q "$2" "$4"'
    from_git = {"git": {"url": url, "ref": commit}}
    loads: dict[str, Callable[[str], object]] = {
        "git clone, longshore import": lambda id: shell(
            by_hand, url, clone, rig.binary, f"{id}:{DEST}"
        ),
        "a first git job": lambda id: rig.run([job(id, from_git)]),
        "a job for the clone's path": lambda id: rig.run([job(id, clone)]),
        "a cached commit": lambda id: rig.run([job(id, from_git)]),
    }
    seconds: Samples = {name: [] for name in loads}
    for _ in range(rounds):
        rig.empty_cache()
        shell('rm -rf "$1"', clone)
        for name, load in loads.items():
            with rig.containers() as [id]:
                shell("sync")
                requests, began = rig.web.request_count(), time.perf_counter()
                load(id)
                seconds[name].append(time.perf_counter() - began)
                assert name != "a cached commit" or rig.web.request_count() == requests
                trees.verify_checkout(id, clone)
    report(seconds)
    return seconds | report_memory(rig, "these jobs")


def archive(rig: Rig, rounds: int) -> Samples:
    """a tar of 2 GiB from a URL, never cached"""
    source = trees.generated(rig.scratch, 512, 4 << 20)
    shell('[ -e "$1.tar" ] || tar -C "$1" -cf "$1.tar" .', source)
    origin = {"archive": {"url": f"{rig.web.url}/{source.name}.tar"}}
    fetching = Contender(
        "longshore", lambda _, ids, __: rig.run([job(ids[0], origin)]), sets_owner=True
    )
    rig.restart_worker()
    seconds = race(rig, source, [fetching], rounds, prepare=lambda _: rig.empty_cache())
    return seconds | report_memory(rig, "this archive")


CASES: dict[str, Callable[[Rig, int], Samples]] = {
    case.__name__: case
    for case in (
        tree,
        cold,
        big_file,
        small_jobs,
        tiny,
        per_file,
        switch,
        streams,
        memory,
        scale,
        git,
        archive,
    )
}
