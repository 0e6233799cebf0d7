"""What is measured. Each case prints its table, and gives its measurements."""

import time
from collections.abc import Callable

from . import contenders as ways
from . import trees
from .calling import calls, first_command, own_jobs, printing
from .contenders import Contender
from .creating import create, disk
from .frameworks import inspect, local_dir
from .idle import idle
from .race import Samples, race, report, report_memory
from .rig import DEST, GRANTED, PLAIN, Rig, job, jobs_queue, shell
from .snapshots import snapshots
from .uploading import download, upload


def tree(rig: Rig, rounds: int) -> Samples:
    """linux-source-6.1, warm cache"""
    ours = [ways.DIRECT, ways.WITHOUT_GRANT, ways.ARCHIVE]
    peers = [ways.PIPE, ways.DOCKER_CP, ways.IN_MEMORY, ways.HOST_COPY, ways.HOST_PARALLEL_COPY]
    return race(rig, trees.linux(rig.scratch), ours + peers, rounds)


def cold(rig: Rig, rounds: int) -> Samples:
    """linux-source-6.1, its content dropped from the page cache"""
    field = [ways.DIRECT, ways.WITHOUT_GRANT, ways.DOCKER_CP]
    return race(rig, trees.linux(rig.scratch), field, rounds, prepare=trees.chill)


def big_file(rig: Rig, rounds: int) -> Samples:
    """one file of 2 GiB"""
    source = trees.generated(rig.scratch, 1, 2 << 30)
    return race(rig, source, [ways.DIRECT, ways.WITHOUT_GRANT, ways.DOCKER_CP], rounds)


def small_jobs(rig: Rig, rounds: int) -> Samples:
    """200 jobs of 50 files, each into its own container, 8 at a time"""
    field = [ways.DIRECT, ways.WITHOUT_GRANT, ways.BARE_UPLOAD, ways.DOCKER_CP]
    with rig.containers(200) as ids:
        return race(rig, trees.generated(rig.scratch, 50, 4096), field, rounds, reused=ids)


def tiny(rig: Rig, rounds: int) -> Samples:
    """one job of 50 files, on an idle worker"""
    field = [ways.DIRECT, ways.WITHOUT_GRANT, ways.BARE_UPLOAD, ways.DOCKER_CP]
    return race(rig, trees.generated(rig.scratch, 50, 4096), field, 10 * rounds)


def per_file(rig: Rig, rounds: int) -> Samples:
    """100 files, against one upload for each"""
    source = trees.generated(rig.scratch, 100, 4096)
    return race(rig, source, [ways.WITHOUT_GRANT, ways.PER_FILE], rounds)


def switch(rig: Rig, rounds: int) -> Samples:
    """both transports around the size at which `auto` changes from one to the other"""
    field = [
        ways.longshore("exec", PLAIN, transport="exec"),
        ways.longshore("archive", PLAIN, transport="archive"),
    ]
    seconds: Samples = {}
    for files in (500, 1000, 2000, 4000):
        print(f"{files} files")
        raced = race(rig, trees.generated(rig.scratch, files, 8192), field, rounds)
        seconds |= {f"{name}, {files} files": times for name, times in raced.items()}
    return seconds


def streams(rig: Rig, rounds: int) -> Samples:
    """linux-source-6.1 through `longshore import`, with more and more threads or tars"""
    script = '"{}" import -q --transport {} --streams {} "$2" "$1:/workspace"'
    field = [
        ways.peer(f"{way}, {count}", ways.command(script.format(rig.binary, way, count)))
        for way in ("direct", "exec")
        for count in (1, 2, 4)
    ]
    return race(rig, trees.linux(rig.scratch), field, rounds)


def memory(rig: Rig, _rounds: int) -> Samples:
    """8 times linux-source-6.1 at once; then a worker that finds 100,000 jobs queued"""
    source = trees.linux(rig.scratch)
    rig.restart_workers()
    peaks: Samples = {}
    for pool, way in ((GRANTED, ways.DIRECT), (PLAIN, ways.WITHOUT_GRANT)):
        with rig.containers(8) as ids:
            way.load(rig, ids, source)
            for id in ids:
                trees.verify(id, source, content=False, owner=True)
        peaks |= report_memory(rig, pool, "8 large jobs")

    rig.stop_workers()
    rig.publish([job("no-such-container", source) for _ in range(100_000)], PLAIN, reply=False)
    while rig.depth(PLAIN).message_count < 100_000:
        time.sleep(0.5)
    rig.start_workers()
    while rig.depth(PLAIN).message_count > 95_000:
        time.sleep(0.5)
    peaks |= report_memory(rig, PLAIN, "5,000 of 100,000 queued jobs")
    rig.stop_workers()
    rig.channel.queue_delete(jobs_queue(PLAIN))
    rig.declare()
    rig.start_workers()
    return peaks


def scale(rig: Rig, rounds: int) -> Samples:
    """100,000 empty files, then 1,000,000"""
    results: Samples = {}
    for files in (100_000, 1_000_000):
        source = trees.generated(rig.scratch, files, 0)
        rig.restart_workers()
        field = [ways.longshore(f"{pool}, {files} files", pool) for pool in rig.workers]
        results |= race(rig, source, field, rounds)
        for pool in rig.workers:
            results |= report_memory(rig, pool, f"{files} files")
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
    return seconds | report_memory(rig, GRANTED, "these jobs")


def archive(rig: Rig, rounds: int) -> Samples:
    """a tar of 2 GiB from a URL, never cached"""
    source = trees.generated(rig.scratch, 512, 4 << 20)
    shell('[ -e "$1.tar" ] || tar -C "$1" -cf "$1.tar" .', source)
    origin = {"archive": {"url": f"{rig.web.url}/{source.name}.tar"}}
    fetching = Contender(
        "longshore", lambda _, ids, __: rig.run([job(ids[0], origin)]), sets_owner=True
    )
    rig.restart_workers()
    seconds = race(rig, source, [fetching], rounds, prepare=lambda _: rig.empty_cache())
    return seconds | report_memory(rig, GRANTED, "this archive")


CASES: dict[str, Callable[[Rig, int], Samples]] = {
    case.__name__: case
    for case in (
        tree,
        create,
        disk,
        snapshots,
        cold,
        big_file,
        small_jobs,
        tiny,
        own_jobs,
        upload,
        download,
        calls,
        first_command,
        printing,
        inspect,
        local_dir,
        per_file,
        switch,
        streams,
        memory,
        scale,
        idle,
        git,
        archive,
    )
}
