"""Runs a set-up once for all the sandboxes that share it."""

import asyncio
import logging
from collections import defaultdict
from contextlib import suppress

import longshore

log = logging.getLogger("longshore")

# This matters only if the program is killed. Otherwise its snapshots go with its client.
TTL_SECS = 3600


class Preparations:
    def __init__(self, client: longshore.Client) -> None:
        self._client = client
        self._turns = defaultdict[longshore.Job, asyncio.Lock](asyncio.Lock)
        self._ids: dict[longshore.Job, str | None] = {}
        self._own: list[str] = []

    async def snapshot_of(self, job: longshore.Job, lost: str | None = None) -> str | None:
        """`None` if a sandbox from a snapshot would not be all that the job itself makes."""
        async with self._turns[job]:
            if job not in self._ids or (lost and self._ids[job] == lost):
                self._ids[job] = await self._prepare(job)
            return self._ids[job]

    async def _prepare(self, job: longshore.Job) -> str | None:
        try:
            snapshot = await self._client.prepare(job, ttl_secs=TTL_SECS)
        except longshore.JobFailed as failure:
            if failure.code not in ("snapshot_refused", "no_space"):
                raise
            log.info("each sandbox runs its own set-up: %s", failure)
            return None
        if not snapshot.cached:
            self._own.append(snapshot.id)
        if snapshot.left_out:
            log.info("each sandbox runs its own set-up, which leaves %s", snapshot.left_out)
        return None if snapshot.left_out else snapshot.id

    async def close(self) -> None:
        # Their leases end anyway.
        with suppress(longshore.LongshoreError):
            await asyncio.gather(*map(self._client.remove_snapshot, self._own))


def from_snapshot(job: longshore.Job, snapshot_id: str) -> longshore.Job:
    """The job without the work that its snapshot has done."""
    create = job.create and job.create.model_copy(update={"image": None, "snapshot": snapshot_id})
    return job.model_copy(update={"create": create, "sources": [], "setup": None})
