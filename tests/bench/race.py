"""Timing contenders against each other, and printing the result."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from statistics import median
from typing import TypeVar

from . import trees
from .contenders import Contender
from .rig import Rig, shell

T = TypeVar("T")
Samples = dict[str, list[float]]


def interleaved(field: Sequence[T], rounds: int) -> Iterator[tuple[int, T]]:
    """Each round has every contender once, in a new order that is the same in every run.

    A contender's time depends on how much memory the one before it has just freed, so none may
    always follow the same one.
    """
    order = random.Random(0)
    for number in range(rounds):
        yield from ((number, each) for each in order.sample(field, len(field)))


def race(
    rig: Rig,
    tree: Path,
    field: list[Contender],
    rounds: int,
    reused: list[str] | None = None,
    prepare: Callable[[Path], None] = trees.warm,
) -> Samples:
    """Each run gets a fresh container, or else the `reused` ones, emptied."""
    seconds: Samples = {contender.name: [] for contender in field}
    for number, contender in interleaved(field, rounds):
        with nullcontext(reused) if reused else rig.containers() as ids:
            prepare(tree)
            began = time.perf_counter()
            contender.load(rig, ids, tree)
            seconds[contender.name].append(time.perf_counter() - began)
            for id in ids if contender.delivers else []:
                trees.verify(id, tree, number == 0, contender.sets_owner, empty=bool(reused))
            shell('rm -rf "$1.copy"', tree)
    report(seconds)
    return seconds


def report(seconds: Samples) -> None:
    first = median(next(iter(seconds.values())))
    print(f"{'':44}{'median s':>10}{'min':>10}{'max':>10}{'x first':>9}")
    for name, times in seconds.items():
        figures = "".join(f"{figure:10.3f}" for figure in (median(times), min(times), max(times)))
        print(f"{name:44}{figures}{median(times) / first:9.2f}", flush=True)


def report_memory(rig: Rig, pool: str, during: str) -> Samples:
    peak = rig.peak_memory_mib(pool)
    print(f"peak RSS, {pool}, {during}: {peak:.1f} MiB", flush=True)
    return {f"peak MiB, {pool}, {during}": [peak]}
