"""Chooses the pool for a job."""

import asyncio
import hashlib
import json
import logging
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ._broker import RETRY_SECS, Broker, pool_not_found
from ._events import pool_of
from ._process import chance
from ._session import NoQueue, Session, TryAgain
from ._wire import capacity_queue, check_pool_name, jobs_queue

log = logging.getLogger("longshore")

# The queues are looked at no more often than this, however many jobs come.
LOOK_SECS = 0.5
REMEMBERED_JOBS = 100_000


@dataclass
class _Pool:
    name: str
    exists: bool = True
    has_workers: bool = True
    # This counts the jobs that waited at the last look, and those sent since.
    backlog: int = 0
    unanswered: int = 0
    chosen_at: float = 0.0


class Pools:
    def __init__(self, broker: Broker, names: Sequence[str]) -> None:
        if isinstance(names, str):
            raise TypeError(f"pools is a list of names: write pools=[{names!r}]")
        if not names:
            raise ValueError("pools is empty; name at least one")
        self._broker = broker
        # The order breaks ties, so that short-lived clients do not all take the first pool.
        shuffled = chance.sample(list(names), len(names))
        self._pools = {name: _Pool(check_pool_name(name)) for name in shuffled}
        self._homes = OrderedDict[str, str]()
        self._looking = asyncio.Lock()
        self._looked_at = 0.0

    async def check(self) -> None:
        await self._look()
        for pool in self._pools.values():
            if not pool.exists:
                raise pool_not_found(pool.name)

    async def assign(self, job: Mapping[str, Any], requested: str | None) -> str:
        """A job keeps its pool, since another pool would give it a second verdict."""
        job_id, create = job["id"], job.get("create")
        if isinstance(create, dict) and isinstance(create.get("snapshot"), str):
            requested = requested or self.of_snapshot(create["snapshot"])
        if create is not None:
            while self._home(job_id, requested) is None:
                await self._look()
                if self._home(job_id, requested) is None and (best := self._best(job)):
                    requested = best.name
                elif self._home(job_id, requested) is None:
                    await asyncio.sleep(LOOK_SECS)
        name = self._homes[job_id] = self.home(job_id, requested)
        self._homes.move_to_end(job_id)
        if len(self._homes) > REMEMBERED_JOBS:
            self._homes.popitem(last=False)
        pool = self._pools[name]
        pool.backlog, pool.unanswered = pool.backlog + 1, pool.unanswered + 1
        pool.chosen_at = time.monotonic()
        return name

    def names(self, job_id: str | None = None, requested: str | None = None) -> list[str]:
        """The pools that may have this job, or all."""
        home = self._home(job_id or "", requested)
        return [home] if home else sorted(self._pools)

    def of_snapshot(self, snapshot_id: str) -> str:
        """If that is none of these, any of them says that it has no such snapshot."""
        return name if (name := pool_of(snapshot_id)) in self._pools else min(self._pools)

    def note_answer(self, name: str) -> None:
        self._pools[name].unanswered -= 1

    def home(self, job_id: str, requested: str | None) -> str:
        """Gives the pool of a job whose container exists already."""
        if name := self._home(job_id, requested):
            return name
        raise ValueError(
            f"this client has several pools, and cannot know which has the container of job "
            f"{job_id!r}. Name it, as in pool=sandbox.pool"
        )

    def _home(self, job_id: str, requested: str | None) -> str | None:
        if requested is not None and requested not in self._pools:
            raise ValueError(f"{requested!r} is not among this client's {sorted(self._pools)}")
        only = next(iter(self._pools)) if len(self._pools) == 1 else None
        return requested or only or self._homes.get(job_id)

    def _best(self, job: Mapping[str, Any]) -> _Pool | None:
        working = (pool for pool in self._pools.values() if pool.has_workers)
        if job.get("snapshot") is not None:
            return min(working, key=lambda pool: _lot(job, pool), default=None)
        return min(working, key=lambda p: (p.backlog, p.unanswered, p.chosen_at), default=None)

    async def _look(self) -> None:
        async with self._looking:
            while not self._looked_at or time.monotonic() - self._looked_at >= LOOK_SECS:
                session = await self._broker.session()
                try:
                    for pool in self._pools.values():
                        await _look_at(pool, session)
                    self._looked_at = time.monotonic()
                except TryAgain:
                    await asyncio.sleep(RETRY_SECS)


def _lot(job: Mapping[str, Any], pool: _Pool) -> bytes:
    """All clients draw the same for one preparation, so that only one pool makes its snapshot."""
    sources = job.get("sources") or []
    origins = [{**each, "upload": None} if isinstance(each, dict) else each for each in sources]
    image = job["create"].get("image") if isinstance(job["create"], dict) else None
    what = json.dumps([pool.name, image, origins, job.get("setup")], sort_keys=True)
    return hashlib.sha256(what.encode()).digest()


async def _look_at(pool: _Pool, session: Session) -> None:
    had_workers = pool.has_workers
    try:
        jobs = await session.depth(jobs_queue(pool.name))
    except NoQueue:
        pool.exists = pool.has_workers = False
        return
    # A user who may not look at the queue can still spread its own jobs.
    pool.backlog = jobs.messages + await _parked(pool, session) if jobs else 0
    pool.exists, pool.has_workers = True, jobs is None or jobs.consumers > 0
    if had_workers and not pool.has_workers:
        log.warning("pool %s has no worker that takes jobs", pool.name)


async def _parked(pool: _Pool, session: Session) -> int:
    """Counts the jobs that wait because the pool has all the sandboxes that it may have."""
    try:
        parked = await session.depth(capacity_queue(pool.name))
    except NoQueue:
        return 0
    return parked.messages if parked else 0
