"""The cases in which each contender makes its container too."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path

from . import trees
from .race import Samples, interleaved, report
from .rig import DEST, GRANTED, IMAGE, PLAIN, USER, Job, Rig, job, shell

DOCKER_RUN = f'docker run -d --name "$1" --user {USER} {IMAGE}'
BARE = "a bare docker run"


def creating(name: str, source: Path | Job, **fields: object) -> Job:
    return job(name, source, create={"image": IMAGE, "user": USER}, **fields)


def overlay_of(tree: Path) -> Job:
    return {"path": str(tree), "method": "overlay"}


def create(rig: Rig, rounds: int) -> Samples:
    """a new, running container with linux-source-6.1"""
    tree, bare = trees.linux(rig.scratch), rig.scratch / "linux.git"
    trees.commit(tree, bare)
    commit = shell('git -C "$1" rev-parse HEAD', bare).strip()
    git = {"git": {"url": f"{rig.web.url}/{bare.name}", "ref": commit}, "method": "overlay"}

    def copy(transport: str, **fields: object) -> Callable[[str], object]:
        return lambda name: rig.run([creating(name, tree, **fields)], transport=transport)

    def overlay(source: Job, pool: str, **report: object) -> Callable[[str], object]:
        return lambda name: rig.run([creating(name, source)], pool, transport="overlay", **report)

    def first_overlay(pool: str) -> Callable[[str], object]:
        # A base belongs to its owner, so a new group makes a new one of the same files.
        groups = iter(range(2000, 3000))
        return lambda name: rig.run(
            [creating(name, overlay_of(tree), owner=f"1000:{next(groups)}")], pool, cached=False
        )

    loads = {
        "docker run, docker cp": lambda name: shell(
            f'{DOCKER_RUN}; docker cp -q "$2" "$1:{DEST}"', name, tree
        ),
        "longshore, start_first": copy("direct", start_first=True),
        "longshore, filled before its start": copy("archive"),
        "a first overlay": first_overlay(GRANTED),
        "a first overlay, without the grant": first_overlay(PLAIN),
    }
    again = {
        "an overlay again, from a path": overlay(overlay_of(tree), GRANTED, cached=True),
        "an overlay again, from a commit": overlay(git, GRANTED, cached=True),
        "the path, without the grant": overlay(overlay_of(tree), PLAIN, cached=True),
        "the commit, without the grant": overlay(git, PLAIN, cached=True),
        BARE: lambda name: shell(DOCKER_RUN, name),
    }
    for source in (overlay_of(tree), git):
        for pool in rig.workers:
            with rig.names() as [name]:
                overlay(source, pool)(name)

    seconds: Samples = {name: [] for name in loads | again}
    # The quick ones vary the most, so each has three runs to a round.
    for number, contender in interleaved([*loads, *again, *again, *again], rounds):
        with rig.names() as [name]:
            trees.warm(tree)
            began = time.perf_counter()
            (loads | again)[contender](name)
            seconds[contender].append(time.perf_counter() - began)
            is_first = len(seconds[contender]) == 1
            if "commit" in contender and is_first:
                trees.verify_checkout(name, tree)
            elif (
                "commit" not in contender and contender != BARE and (is_first or contender in loads)
            ):
                trees.verify(name, tree, content=number == 0, owner=False)
    rig.remove_bases()
    report(seconds)
    return seconds


def disk_used(rig: Rig) -> int:
    shell("sync")
    return shutil.disk_usage(rig.engine.info()["DockerRootDir"]).used


def disk(rig: Rig, _rounds: int) -> Samples:
    """the disk space of 50 sandboxes with an overlay of linux-source-6.1, asked for at once"""
    tree = trees.linux(rig.scratch)
    one_copy, before = int(shell('du -s -B1 "$1"', tree).split()[0]), disk_used(rig)
    with rig.names(50) as names:
        began = time.perf_counter()
        rig.run([creating(name, overlay_of(tree)) for name in names], transport="overlay")
        seconds, copies = time.perf_counter() - began, (disk_used(rig) - before) / one_copy
        trees.verify(names[-1], tree, content=True, owner=True)
    rig.remove_bases()
    print(f"{seconds:.1f} s, and {copies:.3f} times the space of one copy", flush=True)
    return {"seconds": [seconds], "copies": [copies]}
